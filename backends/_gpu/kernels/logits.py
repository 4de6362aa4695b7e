"""A tile of logits, as attention and key scoring both compute it.

Logits are kept in base 2, which saves a multiplication for each. With a mask they are natural: a float mask often holds
the lowest finite number, which in base 2 would overflow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_backends._gpu.kernels.rows import load_columns, load_stored
from hal_backends._gpu.kernels.sight import Sight

LOG2E = tl.constexpr(1.4426950408889634)


class Scaling(NamedTuple):
    """What turns dot products into logits. `slopes` is None without ALiBi."""

    scale: tl.tensor
    softcap: tl.tensor
    slopes: tl.tensor


@triton.jit
def from_natural(logit: tl.tensor, A: tl.constexpr) -> tl.tensor:
    return logit if A.mask else logit * LOG2E


@triton.jit
def weight_of(excess: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The exponential of a difference of logits."""
    return tl.exp2(excess * LOG2E if A.mask else excess)


@triton.jit
def offset_of(top: tl.tensor) -> tl.tensor:
    """What to subtract from logits: a row that has seen nothing must not compute -inf + inf."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def hold_queries(rows: tl.tensor, live: tl.tensor, F: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """What `dot_keys` needs of a tile of queries. Their columns stay on the chip unless they are streamed."""
    main = rows
    tail = rows
    if not T.streamed:
        main = load_columns(rows, live, 0, T.main, F.key_dim)
        if T.tail > 0:
            tail = load_columns(rows, live, T.main, T.tail, F.key_dim)
    return rows, live, main, tail


@triton.jit
def dot_keys(
    queries: tl.tuple, rows: tl.tensor, live: tl.tensor, F: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Dot products [queries, keys] with the stored keys, and the keys' leading T.main columns unless streamed."""
    DTYPE: tl.constexpr = queries[0].dtype.element_ty
    if T.streamed:
        main = rows
        dots = tl.zeros([queries[0].shape[0], rows.shape[0]], tl.float32)
        for first in tl.range(0, F.key_dim, T.main, num_stages=1):
            part = load_columns(queries[0], queries[1], first, T.main, F.key_dim)
            keys = load_stored(rows, live, first, T.main, F.key_dim, DTYPE, T.truncate, F)
            dots = tl.dot(part, tl.trans(keys), dots, input_precision="ieee")
    else:
        main = load_stored(rows, live, 0, T.main, F.key_dim, DTYPE, T.truncate, F)
        dots = tl.dot(queries[2], tl.trans(main), input_precision="ieee")
        if T.tail > 0:
            tail = load_stored(rows, live, T.main, T.tail, F.key_dim, DTYPE, T.truncate, F)
            dots = tl.dot(queries[3], tl.trans(tail), dots, input_precision="ieee")
    return dots, main


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near 0, and a cap multiplies that error.
    square = x * x
    series = tl.fma(square, tl.fma(square, tl.fma(square, 62 / 2835, -17 / 315), 2 / 15), -1 / 3)
    return tl.where(square < 0.09, tl.fma(x * square, series, x), 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2E)) + 1.0))


@triton.jit
def to_logits(dots: tl.tensor, scaling: Scaling, sight: Sight, index: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """dots [rows, keys], scaled, capped and biased by ALiBi."""
    if A.softcap:
        logits = _tanh(dots * (scaling.scale / scaling.softcap)) * from_natural(scaling.softcap, A)
    else:
        logits = dots * from_natural(scaling.scale, A)
    if scaling.slopes is not None:
        distance = tl.abs(sight.position[:, None] - index[None, :]).to(tl.float32)
        logits -= from_natural(tl.load(scaling.slopes + sight.head), A)[:, None] * distance
    return logits
