"""Addressing of rows."""

import triton
import triton.language as tl


@triton.constexpr_function
def constant(field: object) -> object:
    """A record within a compile-time constant, as an argument. Triton 3.6 cannot pass one on as it is."""
    return field


@triton.jit
def cache_rows(cache: tl.tuple, block: tl.tensor, offset: tl.tensor, head: tl.tensor) -> tl.tensor:
    return cache[0] + head.to(tl.int64) * cache[3] + (block.to(tl.int64) * cache[1] + offset.to(tl.int64) * cache[2])


@triton.jit
def stored_rows(cache: tl.tuple, block: tl.tensor, offset: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """As `cache_rows`, in a way that shows the compiler how many bytes of a row it may load at once."""
    STEP: tl.constexpr = S.alignment * 8 // cache[0].dtype.element_ty.primitive_bitwidth
    if S.alignment < 16:
        first = tl.multiple_of(cache[0] + head.to(tl.int64) * (cache[3] // STEP) * STEP, tl.constexpr(S.alignment))
        rows = first + (block.to(tl.int64) * (cache[1] // STEP) + offset.to(tl.int64) * (cache[2] // STEP)) * STEP
    else:
        rows = cache_rows(cache, block, offset, head)
    return rows


@triton.jit
def token_rows(tensor: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tensor[0] + (token.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[2])


@triton.jit
def fixed_scale(scales: tl.tuple, head: tl.tensor) -> tl.tensor:
    """The scale of a whole KV head. That of a whole layer has strides of 0."""
    return tl.load(scales[0] + head * scales[3])


@triton.jit
def load_columns(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """[rows, WIDTH] from column `first`, a multiple of WIDTH. Zero past LIMIT and in rows that are not `live`."""
    column = first + tl.arange(0, WIDTH)
    mask = live[:, None]
    if LIMIT % WIDTH != 0:
        mask = mask & (column < LIMIT)[None, :]
    return tl.load(rows[:, None] + column[None, :], mask=mask, other=0.0)


@triton.jit
def largest_magnitude(rows: tl.tensor) -> tl.tensor:
    """Of float32, along the last axis. It compares bits to keep a NaN, which a float maximum would drop."""
    return tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, len(rows.shape) - 1).to(tl.float32, bitcast=True)


@triton.constexpr_function
def copied_width(dim: int) -> int:
    """The columns that are written, read or turned at once. They are whole groups."""
    return min(max(1 << (dim - 1).bit_length(), 16), 128)
