"""The pool behind `KVCache`. docs/architecture.md describes its parts.

A *page* is the unit of allocation, which the public counters call a block. A page's index in its block table is its
*column*.
"""
