"""A tile of logits, as attention and key scoring both compute it.

A query meets a key's stored numbers before any scale. So it is first multiplied by a power of two that brings its dot
products near its logits, and none overflows or vanishes on the way to a logit that would not.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_backends._gpu.kernels.decoding import float_type, load_stored
from hal_backends._gpu.kernels.rows import constant, fixed_scale, largest_magnitude, load_columns
from hal_backends._gpu.kernels.sight import Sight

LOG2E = tl.constexpr(1.4426950408889634)
_TINIEST, LARGEST = tl.constexpr(2.0**-126), tl.constexpr((2 - 2.0**-23) * 2.0**127)
# The range of a shifted query's exponent. Its small elements stay normal, and its products with stored numbers finite.
_LEAST, _MOST = tl.constexpr(-40), tl.constexpr(90)


class Shaping(NamedTuple):
    """What changes logits after their scale. `slopes` is None without ALiBi."""

    softcap: tl.tensor
    slopes: tl.tensor


class Queries(NamedTuple):
    """A tile of queries. Their `main` and `tail` columns stay on the chip, times `power`, unless they are streamed.

    A dot product times its key's token scale and its row's `factor`, which is positive, is a logit. float16 has no room
    for a shift, so there `power` only keeps the query in range, and `key_power` shifts the token scales.
    """

    rows: tl.tensor
    live: tl.tensor
    main: tl.tuple
    tail: tl.tuple
    power: tl.tensor
    key_power: tl.tensor
    factor: tl.tensor


@triton.jit
def weight_of(excess: tl.tensor) -> tl.tensor:
    """The exponential of a difference of logits. A logit itself could overflow in base 2."""
    return tl.exp2(excess * LOG2E)


@triton.jit
def offset_of(top: tl.tensor) -> tl.tensor:
    """What to subtract from logits: a row that has seen nothing must not compute -inf + inf."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def at_most(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """A minimum that keeps a NaN."""
    return tl.where(x > limit, limit, x)


@triton.jit
def _normal(exponent: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(exponent, -126), 126)


@triton.jit
def exponent_of(x: tl.tensor) -> tl.tensor:
    return _normal((x.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((_normal(exponent) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def rounded(numbers: tl.tensor, SPLIT: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """Operands whose sum stands for float32 `numbers`: their nearest, and if SPLIT the nearest to what that leaves."""
    nearest = numbers.to(float_type(T.casts.dtype))
    return (nearest, (numbers - nearest.to(tl.float32)).to(nearest.dtype)) if SPLIT else (nearest,)


@triton.jit
def dot(terms: tl.tuple, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    for term in tl.static_range(len(terms)):
        sums = tl.dot(terms[term], right, sums, input_precision="ieee")
    return sums


@triton.jit
def _times(columns: tl.tensor, power: tl.tensor, T: tl.constexpr) -> tl.tuple:
    return rounded(columns.to(tl.float32) * power[:, None], T.split_queries, T)


@triton.jit
def _as_loaded(terms: tl.tuple, rows: tl.tensor, never: tl.tensor) -> tl.tuple:
    """The same numbers, from a load that reads nothing. Only what a load gives does `wgmma` take from shared memory."""
    nowhere = rows.to(tl.pointer_type(terms[0].dtype))[:, None] + tl.arange(0, terms[0].shape[1])[None, :]
    return [tl.load(nowhere, mask=never[:, None], other=term) for term in terms]


@triton.jit
def hold_queries(
    rows: tl.tensor,
    live: tl.tensor,
    scale: tl.tensor,
    key_scales: tl.tuple,
    kv_head: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> Queries:
    # The product of the scales may be out of range, so its exponent is kept apart.
    exponent = exponent_of(tl.cast(scale, tl.float32))
    mantissa = scale * power_of_two(-exponent)
    if F.keys.scales == "fixed":
        fixed = fixed_scale(key_scales, kv_head)
        exponent += exponent_of(fixed)
        mantissa *= fixed * power_of_two(-exponent_of(fixed))
    zeros = tl.zeros(live.shape, tl.float32)
    power = zeros + tl.where(mantissa < 0, -1.0, tl.where(mantissa == 0, 0.0, 1.0))

    main = rows
    tail = rows
    if not T.streamed:
        main = load_columns(rows, live, 0, T.main, F.keys.dim)
        if T.tail > 0:
            tail = load_columns(rows, live, T.main, T.tail, F.keys.dim)
    HALF: tl.constexpr = T.casts.dtype == "float16"
    shift = tl.minimum(exponent, 0) if HALF and F.keys.scales == "token" else tl.zeros_like(exponent)
    key_power = power_of_two(shift) if HALF else 1.0
    if T.split_queries or not HALF:
        size = zeros
        if T.streamed:
            for first in tl.range(0, F.keys.dim, T.main, num_stages=1):
                part = load_columns(rows, live, first, T.main, F.keys.dim)
                size = tl.maximum(size, largest_magnitude(part.to(tl.float32)))
        else:
            size = largest_magnitude(main.to(tl.float32))
            if T.tail > 0:
                size = tl.maximum(size, largest_magnitude(tail.to(tl.float32)))
        if HALF:  # a rotated query may have left float16's range
            own = tl.minimum(tl.maximum(-exponent_of(size), 0), 14 - exponent_of(size))
        else:
            own = _normal(tl.minimum(tl.maximum(exponent, _LEAST - exponent_of(size)), _MOST - exponent_of(size)))
        power *= power_of_two(own)
        shift += own
    if not T.streamed:
        main = _times(main, power, T)
        if T.tail > 0:
            tail = _times(tail, power, T)
        if T.rows >= 64:
            never = power > LARGEST  # the compiler cannot tell
            main = _as_loaded(main, rows, never)
            if T.tail > 0:
                tail = _as_loaded(tail, rows, never)
    factor = tl.abs(mantissa) * power_of_two(exponent - shift)
    factor = tl.where(factor < _TINIEST, _TINIEST, at_most(factor, LARGEST))
    return Queries(rows, live, main, tail, power, key_power, zeros + factor)


@triton.jit
def dot_keys(
    queries: Queries, rows: tl.tensor, live: tl.tensor, F: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Dot products [queries, keys] with the stored keys, and the keys' leading T.main columns unless streamed."""
    dots = tl.zeros([queries.rows.shape[0], rows.shape[0]], tl.float32)
    if T.streamed:
        main = rows
        for first in tl.range(0, F.keys.dim, T.main, num_stages=1):
            part = _times(load_columns(queries.rows, queries.live, first, T.main, F.keys.dim), queries.power, T)
            dots = dot(
                part, tl.trans(load_stored(rows, live, first, T.main, constant(F.keys), constant(T.casts))), dots
            )
    else:
        main = load_stored(rows, live, 0, T.main, constant(F.keys), constant(T.casts))
        dots = dot(queries.main, tl.trans(main), dots)
        if T.tail > 0:
            dots = dot(
                queries.tail,
                tl.trans(load_stored(rows, live, T.main, T.tail, constant(F.keys), constant(T.casts))),
                dots,
            )
    return dots, main


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near 0, and a cap multiplies that error.
    square = x * x
    series = tl.fma(square, tl.fma(square, tl.fma(square, 62 / 2835, -17 / 315), 2 / 15), -1 / 3)
    return tl.where(square < 0.09, tl.fma(x * square, series, x), 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2E)) + 1.0))


@triton.jit
def to_logits(
    dots: tl.tensor, factor: tl.tensor, shaping: Shaping, sight: Sight, index: tl.tensor, A: tl.constexpr
) -> tl.tensor:
    """dots [rows, keys], scaled, capped and biased by ALiBi."""
    if A.softcap:
        logits = _tanh(dots * at_most(factor / shaping.softcap, LARGEST)[:, None]) * shaping.softcap
    else:
        logits = dots * factor[:, None]
    if shaping.slopes is not None:
        distance = tl.abs(sight.position[:, None] - index[None, :]).to(tl.float32)
        logits -= tl.load(shaping.slopes + sight.head)[:, None] * distance
    return logits
