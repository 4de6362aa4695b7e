"""A cache for every layer of a model within one byte budget.

Inside this package the unit of allocation is a *page*, which users know as one of the pool's blocks. A sequence has
one *row* of pages for each group of layers that share a block table, or for each head of each layer.
"""
