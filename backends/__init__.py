"""The built-in backends. Each is a plugin, found through its entry point like any other."""
