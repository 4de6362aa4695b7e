"""A cache for every layer of a model within one byte budget. docs/architecture.md describes its parts.

A *page* is the unit of allocation, which users know as one of the pool's blocks. A sequence has one *lane* of pages
for each group of layers that share a block table, or for each head of each layer. A page's number in its lane is its
*column*.
"""
