"""An indexer's choice of keys. `rate` gives each key a cost, and `choose` finds the least costs by radix selection.

A *cost* is a score's bits, arranged so that as unsigned numbers the best is least, and a hidden key is greatest.
A query's *extent* is its first visible position, to which column 0 of its costs belongs, and their number.
"""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.logits import Queries, dot_keys, hold_queries
from hal_backends._gpu.kernels.records import (
    ITEM_SIZE,
    KEYS,
    POSITION,
    RECORDS,
    STEP_TOKENS,
    TABLE,
    TOKEN,
    is_idle,
    record_at,
)
from hal_backends._gpu.kernels.rows import cache_rows, constant, stored_rows, token_rows
from hal_backends._gpu.kernels.sight import Rules, apply_rules, seen_by_any, sight_of
from hal_backends._gpu.kernels.tables import Table, blocks_exist, locate

_HIDDEN = tl.constexpr(-1)
_SIGN = tl.constexpr(-(2**31))


@triton.jit
def _span_of(spans: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last span that begins at or before `token`, by bisection."""
    left = tl.load(spans + RECORDS)
    place = left - left
    while left > 1:
        half = left // 2
        place += tl.where(tl.load(record_at(spans, place + half, ITEM_SIZE) + TOKEN) <= token, half, 0)
        left -= half
    return record_at(spans, place, ITEM_SIZE)


@triton.jit
def _hold_heads(
    q: tl.tuple,
    weights: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    key_scales: tl.tuple,
    F: tl.constexpr,
    A: tl.constexpr,
    T: tl.constexpr,
) -> tuple[Queries, tl.tensor]:
    """A tile of the program's heads, and their factors after the ReLU, which is where the scale's sign belongs."""
    query, head = tl.program_id(0), first + tl.arange(0, T.rows)
    live = head < A.group
    queries = hold_queries(token_rows(q, query, head), live, tl.abs(scale), key_scales, query * 0, F, T)
    gains = tl.load(weights + query.to(tl.int64) * A.group + head, mask=live, other=0.0) * queries.factor
    return queries, tl.where(scale < 0, -gains, gains)


@triton.jit
def _scores(
    queries: Queries,
    gains: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """What a tile of heads adds to the score of each key. Every key's terms are added in the same order."""
    dots, _ = dot_keys(queries, rows, live, F, T)
    if F.keys.scales == "token":
        dots *= (tl.load(scales, mask=live, other=0.0) * queries.key_power)[None, :]
    terms = tl.where(dots < 0, 0.0, dots) * gains[:, None]  # a maximum would drop a NaN
    return tl.sum(tl.where(queries.live[:, None], terms, 0.0), 0)


@triton.jit
def _costs(scores: tl.tensor) -> tl.tensor:
    """A NaN costs what -inf does, and -0 what 0 does."""
    bits = scores.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, _SIGN + 0x7F800000, tl.where((bits < 0) & (size > 0), bits, 0x7FFFFFFF - size))


@triton.jit(
    do_not_specialize=["width", "first_token", "tokens", "mask_width", "num_blocks", "block_size", "window", "chunk"]
)
def rate(
    costs: tl.tensor,
    extents: tl.tensor,
    width: tl.tensor,
    q: tl.tuple,
    weights: tl.tensor,
    spans: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    mask: tl.tuple,
    mask_width: tl.tensor,
    key: tl.tuple,
    key_scales: tl.tuple,
    num_blocks: tl.tensor,
    block_ids: tl.tensor,
    key_ranges: tl.tensor,
    flags: tl.tensor,
    block_size: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    F: tl.constexpr,
    A: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """costs: [queries, width]. It, `extents`, q and `weights` begin at `first_token`. Grid: (queries, parts)."""
    query, part = tl.program_id(0), tl.program_id(1)
    token, zero, extent = first_token + query, query * 0, extents + 2 * query
    if is_idle(spans, zero, tokens, flags) | (token >= tl.load(spans + STEP_TOKENS)):
        tl.store(extent + 1, 0)
        return
    span, one = _span_of(spans, token), tl.zeros([1], tl.int32)
    position = tl.load(span + POSITION) + (token - tl.load(span + TOKEN))
    rules = Rules(window, chunk, key_ranges, mask, mask_width)
    sight = sight_of(rules, one == 0, one + token, one, one + position, tl.load(span + KEYS), A)
    low, high = seen_by_any(sight)
    low = tl.minimum(low, high)
    tl.store(extent, low, mask=part == 0)
    tl.store(extent + 1, high - low, mask=part == 0)
    share = ((high - low) // (tl.num_programs(1) * T.keys) + 1) * T.keys
    if part.to(tl.int64) * share >= high - low:
        return
    begin = low + part * share
    end = begin + tl.minimum(share, high - begin)

    table = Table(block_ids + tl.load(span + TABLE), F.block_size if F.block_size else block_size, num_blocks)
    readable = tl.where(blocks_exist(table, begin, end, flags), end, begin)
    targets = costs + (query.to(tl.int64) * width - low)
    if A.group <= T.rows:
        queries, gains = _hold_heads(q, weights, zero, scale, key_scales, F, A, T)
    # In a loop from `begin`, Triton loses sight of the rows' alignment, and loads a number at a time.
    for done in tl.range(0, end - begin, T.keys, num_stages=T.stages):
        index = begin + done + tl.arange(0, T.keys)
        live = index < readable
        block, offset = locate(table, index, live)
        rows = stored_rows(key, block, offset, zero, constant(F.keys))
        scales = cache_rows(key_scales, block, offset, zero) if F.keys.scales == "token" else rows
        if A.group <= T.rows:
            scores = _scores(queries, gains, rows, scales, live, F, T)
        else:
            scores = tl.zeros(index.shape, tl.float32)
            for first in tl.range(0, A.group, T.rows, num_stages=1):
                some, their_gains = _hold_heads(q, weights, first, scale, key_scales, F, A, T)
                scores += _scores(some, their_gains, rows, scales, live, F, T)
        if A.mask:
            bias = tl.sum(apply_rules(tl.zeros([1, index.shape[0]], tl.float32), sight, index, live, A), 0)
            scores += bias
            live &= bias != -float("inf")
        tl.store(targets + index, tl.where(live, _costs(scores), _HIDDEN), mask=index < end)


@triton.jit
def _threshold(costs: tl.tensor, count: tl.tensor, top_k: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tuple:
    """The cost of the last of the best `top_k`, found a byte at a time, and how many of them have just that cost."""
    digits, found, wanted = tl.arange(0, 256), count * 0, top_k
    known = found
    for byte in range(4):
        shift, counts = 24 - 8 * byte, tl.zeros([256], tl.int32)
        for start in range(0, count, AT_ONCE):
            column = start + tl.arange(0, AT_ONCE)
            cost = tl.load(costs + column, mask=column < count, other=_HIDDEN)
            counts += tl.histogram(cost >> shift & 255, 256, mask=(cost & known) == found)
        taken = tl.cumsum(counts, 0) < wanted
        wanted -= tl.sum(tl.where(taken, counts, 0), 0)
        found |= tl.min(tl.where(taken, 255, digits), 0) << shift
        known |= (count * 0 + 255) << shift
    return found, wanted


@triton.jit(do_not_specialize=["width", "share", "top_k"])
def choose(
    costs: tl.tensor,
    positions: tl.tensor,
    extents: tl.tensor,
    width: tl.tensor,
    share: tl.tensor,
    best_costs: tl.tensor,
    best: tl.tensor,
    top_k: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """Fills best [queries, parts, top_k] from each part's `share` of costs [queries, width], in order of position.

    With several parts it fills `best_costs` too. A second launch, with one part, takes the two as `positions` and
    `costs`. Grid: (queries, parts).
    """
    query, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    count, row = tl.load(extents + 2 * query + 1), query * width + part * share
    count = tl.cdiv(count, share) * top_k if positions is not None else tl.minimum(count - part * share, share)
    # Their signs are flipped, so that costs compare as signed numbers.
    limit, ties = count * 0 + (_HIDDEN ^ _SIGN), count * 0
    if count > top_k:
        limit, ties = _threshold(costs + row, count, top_k, AT_ONCE)
        limit, ties = limit ^ _SIGN, tl.where(limit == _HIDDEN, 0, ties)

    target, filled = (query * tl.num_programs(1) + part) * top_k, count * 0
    for start in range(0, count, AT_ONCE):
        column = start + tl.arange(0, AT_ONCE)
        cost = tl.load(costs + row + column, mask=column < count, other=_HIDDEN)
        tied = ((cost ^ _SIGN) == limit).to(tl.int32)
        taken = ((cost ^ _SIGN) < limit) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))
        place = target + (filled - 1 + tl.cumsum(taken.to(tl.int32), 0))
        if positions is not None:
            position = tl.load(positions + row + column, mask=taken)
        else:
            position = tl.load(extents + 2 * query) + part * share + column
        tl.store(best + place, position, mask=taken)
        if best_costs is not None:
            tl.store(best_costs + place, cost, mask=taken)
        ties -= tl.sum(tied, 0)
        filled += tl.sum(taken.to(tl.int32), 0)
    for start in range(filled, top_k, AT_ONCE):
        column = start + tl.arange(0, AT_ONCE)
        tl.store(best + target + column, -1, mask=column < top_k)
        if best_costs is not None:
            tl.store(best_costs + target + column, _HIDDEN, mask=column < top_k)
