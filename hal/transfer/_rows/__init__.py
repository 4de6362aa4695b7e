"""Rows that depend on no layout: their description, and the copies between them and a cache."""
