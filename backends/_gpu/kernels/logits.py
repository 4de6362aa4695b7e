"""A tile of logits, as attention and key scoring both compute it."""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.rows import load_columns, load_stored

LOG2E = tl.constexpr(1.4426950408889634)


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
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2E)) + 1.0))


@triton.jit
def to_logits(
    dots: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    slopes: tl.tensor,
    head: tl.tensor,
    distance: tl.tensor,
    A: tl.constexpr,
) -> tl.tensor:
    """Scaled, capped and biased, in base 2."""
    logits = _tanh(dots * (scale / softcap)) * softcap * LOG2E if A.softcap else dots * (scale * LOG2E)
    if slopes is not None:
        logits -= (tl.load(slopes + head) * LOG2E)[:, None] * tl.abs(distance).to(tl.float32)
    return logits


@triton.jit
def visible(live: tl.tensor, distance: tl.tensor, window: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """[queries, keys], given the keys that are `live` and each query's distance past each key."""
    seen = live[None, :]
    if A.causal:
        seen = seen & (distance >= 0)
    if A.window:
        seen = seen & (distance < window)
    return seen
