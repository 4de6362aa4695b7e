"""The prefix store: a tier in a folder or on a Redis server, which outlives the process. See docs/prefix-store.md."""
