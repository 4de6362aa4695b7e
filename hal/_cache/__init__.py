"""The pool behind `KVCache`. pool.py says how each of its operations survives an interrupt.

A *page* is the unit of allocation, which the public counters call a block. A page's index in its block table is its
*column*. The pages that an operation takes are *loose*: they go back when it ends, unless it gave them to a holder.

A step asks each cache group what it needs, takes those pages if all fit, and hands each group's tables to its plans.
The pool made those tables itself, so a plan does not check them again. A decode step that needs no new page only
advances the last step's slots and plans. No request changes before the commit. An open step or a transfer holds pages
from one call to a later one, and the pool ends it if the program drops the object that could.
"""
