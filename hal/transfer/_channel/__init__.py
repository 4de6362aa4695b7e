"""Channels, and the protocol by which their ranks move a sequence."""
