"""Moves work that the host scheduled for upper bounds on the lengths to the lengths that the device holds."""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.records import (
    BAD_LENGTH,
    BEGIN,
    END,
    ITEM_SIZE,
    KEYS,
    LIST,
    POSITION,
    RECORDS,
    record_at,
)
from hal_backends._gpu.kernels.sight import chunk_start


@triton.jit(do_not_specialize=["chunk"])
def settle(
    items: tl.tensor,
    lengths: tl.tensor,
    flags: tl.tensor,
    chunk: tl.tensor,
    OVER_KEYS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Shifts each item by the gap between its list's bound and its real length. `chunk` is 0 for none.

    OVER_KEYS says that BEGIN and END count keys, and not columns of indices.
    """
    number = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    item, live = record_at(items, number, ITEM_SIZE), number < tl.load(items + RECORDS)
    bound = tl.load(item + KEYS, mask=live, other=0)
    length = tl.load(lengths + tl.load(item + LIST, mask=live, other=0), mask=live, other=0)
    wild = (length < 0) | (length > bound)
    tl.store(flags + BAD_LENGTH + tl.zeros_like(number), 1, mask=wild)
    lack = bound - tl.where(wild, 0, length)
    position = tl.load(item + POSITION, mask=live, other=0) - lack
    begin, end = tl.load(item + BEGIN, mask=live, other=0) - lack, tl.load(item + END, mask=live, other=0) - lack
    tl.debug_barrier()  # several threads may hold one item, and none may read what another has shifted
    tl.store(item + KEYS, bound - lack, mask=live)
    tl.store(item + POSITION, position, mask=live)
    if OVER_KEYS:
        first_key = tl.where(chunk > 0, chunk_start(position, tl.maximum(chunk, 1)), 0)
        tl.store(item + BEGIN, tl.maximum(begin, first_key), mask=live)
        tl.store(item + END, tl.maximum(end, first_key), mask=live)
