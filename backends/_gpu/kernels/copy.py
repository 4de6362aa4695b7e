"""Write, with quantisation, and read. A program takes ROWS of the (token, head) rows, WIDTH columns at a time."""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.records import BAD_SLOT
from hal_backends._gpu.kernels.rows import (
    cache_rows,
    encode,
    fixed_scale,
    largest_magnitude,
    load_columns,
    load_stored,
    token_rows,
)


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


@triton.jit
def _write_rows(
    source: tl.tensor,
    cache: tl.tuple,
    scales: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    F: tl.constexpr,
) -> None:
    target = cache_rows(cache, place[0], place[1], place[2])[:, None]
    if F.scales == "token":
        top = tl.zeros(live.shape, tl.int32)
        for first in range(0, DIM, WIDTH):
            part = largest_magnitude(load_columns(source, live, first, WIDTH, DIM).to(tl.float32))
            top = tl.maximum(top, part.to(tl.int32, bitcast=True))
        scale = tl.div_rn(top.to(tl.float32, bitcast=True), LARGEST)
        tl.store(cache_rows(scales, place[0], place[1], place[2]), scale, mask=live)
        divisor = tl.where(scale == 0, 1.0, scale)[:, None]
    elif F.scales == "fixed":
        divisor = fixed_scale(scales, place[2])[:, None]
    for first in range(0, DIM, WIDTH):
        rows = load_columns(source, live, first, WIDTH, DIM)
        if F.scales != "none":
            code = encode(tl.div_rn(rows.to(tl.float32), divisor), LARGEST, F)
            if F.dtype == "int4":
                even, odd = tl.split(tl.reshape(code, [live.shape[0], WIDTH // 2, 2]))
                code = (even & 0xF) | (odd << 4)
            rows = code.to(tl.uint8).to(target.dtype.element_ty, bitcast=True)
        PACKING: tl.constexpr = 2 if F.dtype == "int4" else 1
        column = (first // PACKING + tl.arange(0, WIDTH // PACKING))[None, :]
        tl.store(target + column, rows, mask=live[:, None] & (column < DIM // PACKING))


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
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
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
    _write_rows(token_rows(key, token, head), key_cache, key_scales, place, live, F.key_dim, WIDTH, LARGEST, F)
    if not F.mla:
        source = token_rows(value, token, head)
        _write_rows(source, value_cache, value_scales, place, live, F.value_dim, WIDTH, LARGEST, F)


@triton.jit
def _read_rows(
    target: tl.tensor,
    cache: tl.tuple,
    scales: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    wanted: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> None:
    source = cache_rows(cache, place[0], place[1], place[2])
    for first in range(0, DIM, WIDTH):
        rows = load_stored(source, live, first, WIDTH, DIM, target.dtype.element_ty, False, F)
        if F.scales != "none":
            rows *= tl.load(cache_rows(scales, place[0], place[1], place[2]), mask=live, other=0.0)[:, None]
        column = (first + tl.arange(0, WIDTH))[None, :]
        tl.store(target[:, None] + column, rows, mask=wanted[:, None] & (column < DIM))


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
    WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Fills contiguous `key` and `value`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot, live = _slots_of(slots, row, count, num_slots, flags, F)
    wanted = row // F.list_heads < count
    size = F.block_size if F.block_size else block_size
    place = slot // size, slot % size, row % F.heads
    _read_rows(key + row * F.key_dim, key_cache, key_scales, place, live, wanted, F.key_dim, WIDTH, F)
    if not F.mla:
        _read_rows(value + row * F.value_dim, value_cache, value_scales, place, live, wanted, F.value_dim, WIDTH, F)
