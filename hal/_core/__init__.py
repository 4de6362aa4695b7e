"""Specs, fields, formats, layers and batches: the plain data that every other package shares."""
