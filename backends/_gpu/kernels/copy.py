"""Write, with quantisation, and read. A program takes ROWS of the (token, head) rows."""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.decoding import load_stored
from hal_backends._gpu.kernels.encoding import store_rows
from hal_backends._gpu.kernels.records import BAD_SLOT
from hal_backends._gpu.kernels.rows import cache_rows, constant, copied_width, stored_rows, token_rows


@triton.jit
def _slots_of(
    slots: tl.tensor, row: tl.tensor, count: tl.tensor, num_slots: tl.tensor, flags: tl.tensor, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's slot, and whether it is in the cache. Any other but padding raises the flag."""
    entry = row // F.list_heads
    slot = tl.load(slots + entry, mask=entry < count, other=-1).to(tl.int64)
    wild = (slot < -1) | (slot >= num_slots)
    tl.store(flags + BAD_SLOT + tl.zeros_like(row), 1, mask=wild)
    return slot, (slot >= 0) & (slot < num_slots)


@triton.jit(do_not_specialize=["count", "scanned", "num_slots", "block_size"])
def write(
    key: tl.tuple,
    value: tl.tuple,
    key_cache: tl.tuple,
    value_cache: tl.tuple,
    key_scales: tl.tuple,
    value_scales: tl.tuple,
    slots: tl.tensor,
    count: tl.tensor,
    scanned: tl.tensor,
    num_slots: tl.tensor,
    block_size: tl.tensor,
    flags: tl.tensor,
    ROWS: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """slots: [count]. If a slot repeats among the first `scanned`, only its last row is written, so none is torn."""
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    row = first_row + tl.arange(0, ROWS)
    slot, live = _slots_of(slots, row, count, num_slots, flags, F)
    for start in range(tl.minimum(first_row // F.list_heads, scanned).to(tl.int32), scanned, 128):
        entry = start + tl.arange(0, 128)
        other = tl.load(slots + entry, mask=entry < scanned, other=-1)
        later = (other[None, :] == slot[:, None]) & (entry[None, :] > (row // F.list_heads)[:, None])
        live &= tl.max(later.to(tl.int32), 1) == 0
    token, head = row // F.heads, row % F.heads
    size = F.block_size if F.block_size else block_size
    place = slot // size, slot % size, head
    store_rows(token_rows(key, token, head), key_cache, key_scales, place, live, constant(F.keys))
    if not F.mla:
        store_rows(token_rows(value, token, head), value_cache, value_scales, place, live, constant(F.values))


@triton.jit
def _read_rows(
    target: tl.tensor,
    cache: tl.tuple,
    scales: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    wanted: tl.tensor,
    S: tl.constexpr,
    C: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = copied_width(S.dim)
    source = stored_rows(cache, place[0], place[1], place[2], S)
    for first in range(0, S.dim, WIDTH):
        rows = load_stored(source, live, first, WIDTH, S, C)
        if S.scales != "none":
            rows *= tl.load(cache_rows(scales, place[0], place[1], place[2]), mask=live, other=0.0)[:, None]
        column = (first + tl.arange(0, WIDTH))[None, :]
        tl.store(target[:, None] + column, rows, mask=wanted[:, None] & (column < S.dim))


@triton.jit(do_not_specialize=["count", "num_slots", "block_size"])
def read(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tuple,
    value_cache: tl.tuple,
    key_scales: tl.tuple,
    value_scales: tl.tuple,
    slots: tl.tensor,
    count: tl.tensor,
    num_slots: tl.tensor,
    block_size: tl.tensor,
    flags: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Fills contiguous `key` and `value` with rows that are still rotated."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot, live = _slots_of(slots, row, count, num_slots, flags, F)
    wanted = row // F.list_heads < count
    size = F.block_size if F.block_size else block_size
    place = slot // size, slot % size, row % F.heads
    _read_rows(key + row * F.keys.dim, key_cache, key_scales, place, live, wanted, constant(F.keys), C)
    if not F.mla:
        _read_rows(value + row * F.values.dim, value_cache, value_scales, place, live, wanted, constant(F.values), C)
