"""The prefix store: keyed records in a folder or on a Redis server. docs/prefix-store.md defines their format."""
