"""Addressing of rows, and their number formats."""

import triton
import triton.language as tl


@triton.jit
def cache_rows(cache: tl.tuple, block: tl.tensor, offset: tl.tensor, head: tl.tensor) -> tl.tensor:
    return cache[0] + head.to(tl.int64) * cache[3] + (block.to(tl.int64) * cache[1] + offset.to(tl.int64) * cache[2])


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
def _widen(stored: tl.tensor, DTYPE: tl.constexpr, TRUNCATE: tl.constexpr) -> tl.tensor:
    if TRUNCATE and DTYPE.is_bf16() and not stored.dtype.is_bf16():
        upper = stored.to(tl.float32).to(tl.int32, bitcast=True) >> 16
        widened = upper.to(tl.int16).to(DTYPE, bitcast=True)
    else:
        widened = stored.to(DTYPE)
    return widened


@triton.jit
def load_stored(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    DTYPE: tl.constexpr,
    TRUNCATE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """As `load_columns`, for a cache: the stored numbers, unscaled. Every float DTYPE holds them exactly."""
    if F.dtype == "int4":
        pairs = load_columns(rows, live, first // 2, WIDTH // 2, LIMIT // 2).to(tl.int32)
        stored = tl.interleave(((pairs << 28) >> 28).to(tl.int8), ((pairs << 24) >> 28).to(tl.int8))
    elif F.dtype == "float8_e5m2":
        # It is the upper byte of a float16 on every chip, infinities and NaN included.
        byte = load_columns(rows, live, first, WIDTH, LIMIT).to(tl.uint8, bitcast=True)
        stored = (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        stored = load_columns(rows, live, first, WIDTH, LIMIT)
    return _widen(stored, DTYPE, TRUNCATE)


@triton.jit
def largest_magnitude(rows: tl.tensor) -> tl.tensor:
    """Each float32 row's largest magnitude. It compares bits to keep a NaN, which a float maximum would drop."""
    return tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)


@triton.jit
def encode(scaled: tl.tensor, LARGEST: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """The int32 code of the nearest stored number, saturating.

    Chips and compilers differ in how they round to fp8, so this rounds by a float32 addition, on which all agree.
    """
    bits = scaled.to(tl.int32, bitcast=True)
    nan = (bits & 0x7FFFFFFF) > 0x7F800000
    size = tl.where(nan, 0.0, tl.minimum(tl.abs(scaled), LARGEST))
    if F.dtype == "int8" or F.dtype == "int4":
        steps = (size + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
        code = tl.where(bits < 0, -steps, steps)
    else:
        MANTISSA: tl.constexpr = 2 if F.dtype == "float8_e5m2" else 3
        LEAST_NORMAL: tl.constexpr = 113 if F.dtype == "float8_e5m2" else 121 if F.dtype == "float8_e4m3fn" else 120
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, LEAST_NORMAL)
        anchor = (exponent + (23 - MANTISSA)) << 23  # a float whose last place is the format's step
        steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
        code = steps + ((exponent - LEAST_NORMAL) << MANTISSA)
        if F.dtype == "float8_e4m3fnuz":
            code = tl.where(nan, 0x80, tl.where((bits < 0) & (code != 0), code | 0x80, code))
        else:
            code = tl.where(nan, 0x7F, code) | tl.where(bits < 0, 0x80, 0)
    return code
