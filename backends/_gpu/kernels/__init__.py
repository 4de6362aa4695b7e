"""Triton kernels. Importing any module here imports Triton.

A tensor reaches a kernel as a tuple of its pointer and its outer strides. A cache or a table of "token" scales has
strides by (block, slot, head); q, out and new rows have strides by (token, head). An index is widened to 64 bits
before it meets a stride.
"""

from hal_backends._gpu.kernels.attention import attend
from hal_backends._gpu.kernels.copy import read, write
from hal_backends._gpu.kernels.lengths import settle
from hal_backends._gpu.kernels.rotation import turn
from hal_backends._gpu.kernels.scores import score
from hal_backends._gpu.kernels.selection import choose, rate
from hal_backends._gpu.kernels.states import merge

__all__ = ["attend", "choose", "merge", "rate", "read", "score", "settle", "turn", "write"]
