"""Snapshots, in memory and in files."""
