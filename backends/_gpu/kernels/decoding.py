"""The one reader of stored rows. S is a `Rows`, R one of its `Run`s, N a `Numbers`, and C a `Casts`.

Four-bit floats, and any fp8 that the chip cannot convert, are decoded with integer arithmetic.
"""

import triton
import triton.language as tl

from hal_backends._gpu.formats import Casts, Numbers
from hal_backends._gpu.kernels.rows import constant, load_columns

_FLOATS = {
    "float32": tl.float32,
    "float16": tl.float16,
    "bfloat16": tl.bfloat16,
    "float8_e4m3fn": tl.float8e4nv,
    "float8_e4m3fnuz": tl.float8e4b8,
}


@triton.constexpr_function
def float_type(name: str) -> tl.dtype:
    return _FLOATS[name]


@triton.constexpr_function
def _is_converted(numbers: Numbers, casts: Casts) -> bool:
    return numbers.bits > 8 or numbers.name in casts.fp8


@triton.jit
def decode(codes: tl.tensor, N: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The numbers that unsigned `codes` stand for, in some dtype that holds them exactly."""
    if N.integer:
        numbers = (
            ((codes.to(tl.int32) << (32 - N.bits)) >> (32 - N.bits)).to(tl.int8) if N.bits < 8 else codes.to(tl.int8)
        )
    elif N.bits == 8 and N.bias == 15:
        # It is the upper byte of a float16 on every chip, infinities and NaN included.
        numbers = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif _is_converted(N, C):
        numbers = codes.to(float_type(N.name), bitcast=True)
    elif N.mantissa == 0:
        bits = tl.maximum(codes.to(tl.int32) << 23, 1 << 22)  # the least is a subnormal float32
        numbers = tl.where(codes == N.nan, 0x7FC00000, bits).to(tl.float32, bitcast=True)
    else:
        # With its fields in a float16's, it only has the wrong bias, even if it is subnormal.
        SIGN: tl.constexpr = 1 << (N.bits - 1)
        wide = codes.to(tl.uint16)
        bits = ((wide & (SIGN - 1)) << (10 - N.mantissa)) | ((wide & SIGN) << (16 - N.bits))
        if N.nan != 0:
            bits = tl.where((wide if N.nan == SIGN else wide & (SIGN - 1)) == N.nan, 0x7E00, bits)
        numbers = bits.to(tl.float16, bitcast=True) * (1 << (15 - N.bias))
    return numbers


@triton.jit
def _load_numbers(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """As `load_columns`, for numbers that lie side by side from `rows` on."""
    ELEMENT: tl.constexpr = rows.dtype.element_ty
    if ELEMENT.primitive_bitwidth > 8:
        numbers = load_columns(rows, live, first, WIDTH, LIMIT)
    elif N.bits == 4:
        pairs = load_columns(rows, live, first // 2, WIDTH // 2, (LIMIT + 1) // 2)
        numbers = decode(tl.interleave(pairs & 0xF, pairs >> 4), N, C)
    else:
        # Wider numbers are joined from bytes, since the row need not be aligned for them.
        SIZE: tl.constexpr = N.bits // 8
        codes = load_columns(rows, live, first * SIZE, WIDTH * SIZE, LIMIT * SIZE).to(tl.uint8, bitcast=True)
        if SIZE > 1:
            low, high = tl.split(tl.reshape(codes, [live.shape[0], WIDTH * SIZE // 2, 2]))
            codes = low.to(tl.uint16) | (high.to(tl.uint16) << 8)
        if SIZE > 2:
            low, high = tl.split(tl.reshape(codes, [live.shape[0], WIDTH, 2]))
            codes = low.to(tl.uint32) | (high.to(tl.uint32) << 16)
        numbers = decode(codes, N, C)
    return numbers


@triton.jit
def _load_run(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    DTYPE: tl.constexpr = float_type(C.dtype)
    COUNT: tl.constexpr = R.end - R.start
    numbers = _load_numbers(rows + R.offset, live, first - R.start, WIDTH, COUNT, constant(R.numbers), C)
    if R.group > 0:
        GROUPS: tl.constexpr = (WIDTH + R.group - 1) // R.group
        group = (first - R.start) // R.group
        scales = _load_numbers(
            rows + R.scales_offset, live, group, GROUPS, (COUNT + R.group - 1) // R.group, constant(R.scale), C
        )
        groups = tl.reshape(numbers, [live.shape[0], GROUPS, WIDTH // GROUPS]).to(tl.float32)
        numbers = tl.reshape(groups * scales.to(tl.float32)[:, :, None], [live.shape[0], WIDTH])
    if C.truncate and S.fits_bfloat16 and DTYPE.is_bf16() and not numbers.dtype.is_bf16():
        upper = numbers.to(tl.float32).to(tl.int32, bitcast=True) >> 16
        numbers = upper.to(tl.int16).to(DTYPE, bitcast=True)
    return numbers.to(DTYPE)


@triton.jit
def load_stored(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, S: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """As `load_columns`, for a cache: the stored numbers, times their groups' scales but no other."""
    if len(S.runs) == 1:
        numbers = _load_run(rows, live, first, WIDTH, S, constant(S.runs[0]), C)
    else:
        numbers = tl.zeros([live.shape[0], WIDTH], float_type(C.dtype))
        for run in tl.static_range(len(S.runs)):
            if first >= S.runs[run].start and first < S.runs[run].end:
                numbers = _load_run(rows, live, first, WIDTH, S, constant(S.runs[run]), C)
    return numbers
