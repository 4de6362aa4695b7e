"""The pool behind `KVCache`. docs/architecture.md describes its parts and its words.

A *page* is the unit of allocation, which the public counters call a block. A sequence has one *lane* of pages for each
group of layers that share a block table, or for each head of each layer. A page's index in its lane is its *column*.
"""
