"""The libraries that move a channel's bytes between processes."""
