"""The one writer of stored rows. It takes the steps of `Format.encode` in their order, and so gives the same bits.

S is a `Rows`, R one of its `Run`s, and N a `Numbers`.
"""

import triton
import triton.language as tl

from hal_backends._gpu.formats import Casts
from hal_backends._gpu.kernels.decoding import decode, float_type
from hal_backends._gpu.kernels.rotation import load_turned
from hal_backends._gpu.kernels.rows import (
    cache_rows,
    constant,
    copied_width,
    fixed_scale,
    largest_magnitude,
    load_columns,
    stored_rows,
)

_EXACTLY = tl.constexpr(Casts("float32"))
_WHOLE = tl.constexpr(1.5 * 2**23)  # adding it rounds to a whole number, which the sum's last bits hold


@triton.jit
def _saturated(numbers: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """A clamp that keeps a NaN."""
    least, most = (
        tl.full([], LEAST, tl.float32),
        tl.full([], MOST, tl.float32),
    )  # a subnormal literal would be a float64
    return tl.where(numbers > most, most, tl.where(numbers < least, least, numbers))


@triton.jit
def _encode(numbers: tl.tensor, N: tl.constexpr, BELOW: tl.constexpr = 0) -> tl.tensor:
    """The int32 codes of the nearest stored numbers, saturating. An integer may go BELOW minus its largest.

    Chips and compilers differ in how they round to small floats, but all agree on a float32 addition, which this uses.
    """
    bits = numbers.to(tl.int32, bitcast=True)
    nan = (bits & 0x7FFFFFFF) > 0x7F800000
    if N.integer:
        whole = tl.where(nan, 0.0, _saturated(numbers, -N.largest - BELOW, N.largest)) + _WHOLE
        codes = whole.to(tl.int32, bitcast=True) - 0x4B400000
    elif N.bits == 32:
        codes = bits
    elif N.mantissa == 0:
        codes = (bits >> 23) & 0xFF
    elif N.bits == 16:
        finite = tl.where(tl.abs(numbers) == float("inf"), numbers, _saturated(numbers, -N.largest, N.largest))
        codes = finite.to(float_type(N.name)).to(tl.int16, bitcast=True).to(tl.int32)
    else:
        SIGN: tl.constexpr = 1 << (N.bits - 1)
        LEAST_NORMAL: tl.constexpr = 128 - N.bias
        size = tl.where(nan, 0.0, tl.minimum(tl.abs(numbers), N.largest))
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, LEAST_NORMAL)
        anchor = (exponent + (23 - N.mantissa)) << 23  # a float whose last place is the format's step
        steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
        codes = steps + ((exponent - LEAST_NORMAL) << N.mantissa)
        negative = (bits < 0) & (codes != 0) if N.nan == SIGN else bits < 0  # there, NaN has the place of -0
        codes = tl.where(nan, N.nan, codes) | tl.where(negative, SIGN, 0)
    return codes


@triton.jit
def _store_codes(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, codes: tl.tensor, LIMIT: tl.constexpr, BITS: tl.constexpr
) -> None:
    """Stores int32 `codes` [rows, width] from column `first`, of the LIMIT numbers that begin at `rows`."""
    ELEMENT: tl.constexpr = rows.dtype.element_ty
    HELD: tl.constexpr = ELEMENT.primitive_bitwidth
    if BITS < HELD:
        even, odd = tl.split(tl.reshape(codes, [codes.shape[0], codes.shape[1] // 2, 2]))
        codes = (even & 0xF) | (odd << 4)
    if BITS == 4 * HELD:
        codes = tl.interleave(codes, codes >> 16)
    if BITS > HELD:
        codes = tl.interleave(codes, codes >> 8)
    column = (first // 2 if BITS < HELD else first * (BITS // HELD)) + tl.arange(0, codes.shape[1])[None, :]
    elements = codes.to(tl.uint8 if HELD == 8 else tl.uint16 if HELD == 16 else tl.uint32).to(ELEMENT, bitcast=True)
    tl.store(rows[:, None] + column, elements, mask=live[:, None] & (column < LIMIT * BITS // HELD))


@triton.jit
def _load_given(source: tl.tensor, live: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if len(S.turned) > 0:
        numbers = load_turned(source, live, first, S, False)
    else:
        numbers = load_columns(source, live, first, copied_width(S.dim), S.dim).to(tl.float32)
    return numbers


@triton.jit
def _nonzero(scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 1.0, scale)


@triton.jit
def _token_scales(source: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What each row is divided by, and its scale."""
    WIDTH: tl.constexpr = copied_width(S.dim)
    top, above, below = (
        tl.zeros(live.shape, tl.int32),
        tl.zeros(live.shape, tl.float32),
        tl.zeros(live.shape, tl.float32),
    )
    for first in range(0, S.dim, WIDTH):
        numbers = _load_given(source, live, first, S)
        top = tl.maximum(top, largest_magnitude(numbers).to(tl.int32, bitcast=True))
        if S.fitted:
            above, below = tl.maximum(above, tl.max(numbers, 1)), tl.maximum(below, tl.max(-numbers, 1))
    unit = tl.div_rn(top.to(tl.float32, bitcast=True), S.largest)
    scale = unit
    if S.fitted:
        upright = tl.maximum(tl.div_rn(above, S.largest), tl.div_rn(below, S.largest + 1))
        mirrored = tl.maximum(tl.div_rn(below, S.largest), tl.div_rn(above, S.largest + 1))
        unit = tl.where(top > 0x7F800000, unit, tl.where(upright <= mirrored, upright, -mirrored))
        squares, products = tl.zeros_like(unit), tl.zeros_like(unit)
        for first in range(0, S.dim, WIDTH):
            exact = tl.div_rn(_load_given(source, live, first, S), _nonzero(unit)[:, None])
            squares += tl.sum(exact * exact, 1)
            products += tl.sum(exact * _encode(exact, constant(S.runs[0].numbers), 1).to(tl.float32), 1)
        scale = unit * tl.div_rn(squares, tl.maximum(products, 1.0))
    return _nonzero(unit), scale


@triton.jit
def _encode_groups(groups: tl.tensor, R: tl.constexpr, FIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For [rows, groups, R.group]: the numbers' codes, the scales' codes, and each group's squared error."""
    largest = largest_magnitude(groups)
    wanted = largest
    if FIT.rounding < 0:  # before the division, which could round up
        wanted = (wanted.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    wanted = _saturated(tl.div_rn(wanted, FIT.divisor), FIT.least, FIT.most)
    if FIT.rounding > 0:
        wanted = ((wanted.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    scale_codes = _encode(tl.where(largest != largest, largest, wanted), constant(R.scale))
    scales = decode(scale_codes, constant(R.scale), _EXACTLY).to(tl.float32)[:, :, None]
    codes = _encode(tl.div_rn(groups, scales), constant(R.numbers))
    errors = decode(codes, constant(R.numbers), _EXACTLY).to(tl.float32) * scales - groups
    return codes, scale_codes, tl.sum(errors * errors, 2)


@triton.jit
def _store_run(
    source: tl.tensor, target: tl.tensor, live: tl.tensor, divisor: tl.tensor, S: tl.constexpr, R: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = copied_width(S.dim)
    COUNT: tl.constexpr = R.end - R.start
    for first in range(0, COUNT, WIDTH):
        numbers = _load_given(source, live, R.start + first, S)
        if S.scales != "none":
            numbers = tl.div_rn(numbers, divisor[:, None])
        if R.group > 0:
            groups = tl.reshape(numbers, [live.shape[0], WIDTH // R.group, R.group])
            codes, scales, error = _encode_groups(groups, R, constant(R.fits[0]))
            if len(R.fits) > 1:
                other_codes, other_scales, other_error = _encode_groups(groups, R, constant(R.fits[1]))
                codes = tl.where((other_error < error)[:, :, None], other_codes, codes)
                scales = tl.where(other_error < error, other_scales, scales)
            _store_codes(target + R.scales_offset, live, first // R.group, scales, COUNT // R.group, R.scale.bits)
            codes = tl.reshape(codes, [live.shape[0], WIDTH])
        else:
            codes = _encode(numbers, constant(R.numbers), 1 if S.fitted else 0)
        _store_codes(target + R.offset, live, first, codes, COUNT, R.numbers.bits)


@triton.jit
def store_rows(
    source: tl.tensor, cache: tl.tuple, scales: tl.tuple, place: tl.tuple, live: tl.tensor, S: tl.constexpr
) -> None:
    """Stores the rows at `source` that are `live`, each at its `place`: a block, an offset and a head."""
    target = stored_rows(cache, place[0], place[1], place[2], S)
    if source.dtype == target.dtype and len(S.turned) == 0:
        for first in range(0, S.dim, copied_width(S.dim)):
            column = (first + tl.arange(0, copied_width(S.dim)))[None, :]
            rows = load_columns(source, live, first, copied_width(S.dim), S.dim)
            tl.store(target[:, None] + column, rows, mask=live[:, None] & (column < S.dim))
    else:
        divisor = None
        if S.scales == "token":
            divisor, scale = _token_scales(source, live, S)
        elif S.scales == "fixed":
            divisor = fixed_scale(scales, place[2])
        for run in tl.static_range(len(S.runs)):
            _store_run(source, target, live, divisor, S, constant(S.runs[run]))
        if S.scales == "token":  # until the first store, the compiler shares what the passes over a row compute
            tl.store(cache_rows(scales, place[0], place[1], place[2]), scale, mask=live)
