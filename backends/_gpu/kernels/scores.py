"""Each key's squared attention probability, recomputed from the LSE. A program owns its keys: it needs no atomics.

It visits every key, so `top_k` does not make it cheaper.
"""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.logits import Shaping, dot_keys, hold_queries, to_logits, weight_of
from hal_backends._gpu.kernels.records import (
    BAD_REPLAY,
    BEGIN,
    END,
    ITEM_SIZE,
    KEYS,
    POSITION,
    ROWS,
    TABLE,
    TOKEN,
    is_idle,
    record_at,
)
from hal_backends._gpu.kernels.rows import cache_rows, constant, stored_rows, token_rows
from hal_backends._gpu.kernels.sight import Rules, apply_rules, sight_of
from hal_backends._gpu.kernels.tables import Table, blocks_exist, indices_of, locate


@triton.jit
def _chosen_range(chosen: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Narrows queries [begin, end) to those from the first chosen to the last."""
    first, last = end, begin
    for start in range(begin, end, 1024):
        query = start + tl.arange(0, 1024)
        picked = tl.load(chosen + query, mask=query < end, other=0) != 0
        first = tl.minimum(first, tl.min(tl.where(picked, query, end), 0))
        last = tl.maximum(last, tl.max(tl.where(picked, query + 1, begin), 0))
    return first, last


@triton.jit
def _is_picked(sorted_rows: tl.tensor, top_k: tl.tensor, live: tl.tensor, index: tl.tensor) -> tl.tensor:
    """[rows, keys]: whether each key is among the row's sorted indices, by bisection."""
    place = tl.zeros([sorted_rows.shape[0], index.shape[0]], tl.int32)
    left = top_k
    while left > 1:
        half = left // 2
        middle = tl.load(sorted_rows[:, None] + place + half, mask=live[:, None], other=0)
        place += tl.where(middle <= index[None, :], half, 0)
        left -= half
    return tl.load(sorted_rows[:, None] + place, mask=live[:, None], other=-1) == index[None, :]


@triton.jit(
    do_not_specialize=["seqs", "width", "tokens", "mask_width", "num_blocks", "block_size", "window", "chunk", "top_k"]
)
def score(
    scores: tl.tuple,
    seqs: tl.tensor,
    width: tl.tensor,
    q: tl.tuple,
    lse: tl.tensor,
    lse_errors: tl.tensor,
    chosen: tl.tensor,
    spans: tl.tensor,
    tokens: tl.tensor,
    slopes: tl.tensor,
    mask: tl.tuple,
    mask_width: tl.tensor,
    sorted_indices: tl.tensor,
    key: tl.tuple,
    key_scales: tl.tuple,
    num_blocks: tl.tensor,
    block_ids: tl.tensor,
    key_ranges: tl.tensor,
    flags: tl.tensor,
    block_size: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    top_k: tl.tensor,
    F: tl.constexpr,
    A: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """scores: [seqs, heads, width]. Grid: (sequences x heads, programs that take turns at a head's tiles of keys)."""
    seq, kv_head, number = tl.program_id(0) // F.heads, tl.program_id(0) % F.heads, tl.program_id(0) // F.list_heads
    span = record_at(spans, number, ITEM_SIZE)
    first_token, q_len, first_position = tl.load(span + TOKEN), tl.load(span + ROWS), tl.load(span + POSITION)
    keys, begin, end = tl.load(span + KEYS), tl.load(span + BEGIN), tl.load(span + END)
    if is_idle(spans, number, tokens, flags) | (q_len == 0) | (tl.program_id(1) * T.keys >= end - begin):
        return
    if (seq >= seqs) | (end > width):
        tl.store(flags + BAD_REPLAY, 1)
        return
    table = Table(block_ids + tl.load(span + TABLE), F.block_size if F.block_size else block_size, num_blocks)
    rules = Rules(window, chunk, key_ranges, mask, mask_width)
    first_query, last_query = tl.zeros_like(q_len), q_len
    if chosen is not None:
        first_query, last_query = _chosen_range(chosen + first_token, first_query, last_query)
    for start in range(begin + tl.program_id(1) * T.keys, end, tl.num_programs(1) * T.keys):
        stop = start + tl.minimum(end - start, T.keys)
        index = start + tl.arange(0, T.keys)
        live = (index < stop) & blocks_exist(table, start, stop, flags)
        block, offset = locate(table, index, live)
        key_rows = stored_rows(key, block, offset, kv_head, constant(F.keys))
        # Queries [low, high) are near enough to see one of these keys.
        low = tl.maximum(first_query, start - first_position) if A.causal else first_query
        high = last_query.to(tl.int64)
        if A.window:
            high = tl.minimum(high, (stop - 1 - first_position).to(tl.int64) + window)
        if A.chunk:
            high = tl.minimum(high, (stop - 1 - first_position).to(tl.int64) + chunk)
        squares = tl.zeros(index.shape, tl.float32)
        for first_row in range(low.to(tl.int64) * A.group, high * A.group, T.rows):
            row = first_row + tl.arange(0, T.rows)
            query, head = (row // A.group).to(tl.int32), kv_head * A.group + (row % A.group).to(tl.int32)
            token, counted = first_token + query, query < high
            if chosen is not None:
                counted &= tl.load(chosen + token, mask=counted, other=0) != 0
            queries = hold_queries(token_rows(q, token, head), counted, scale, key_scales, kv_head, F, T)
            dots, _ = dot_keys(queries, key_rows, live, F, T)
            if F.keys.scales == "token":
                scales = tl.load(cache_rows(key_scales, block, offset, kv_head), mask=live, other=0.0)
                dots *= (scales * queries.key_power)[None, :]
            sight = sight_of(rules, counted, token, head, first_position + query, keys, A)
            logits = to_logits(dots, queries.factor, Shaping(softcap, slopes), sight, index, A)
            logits = apply_rules(logits, sight, index, live, A)
            seen = counted[:, None] & (logits != -float("inf"))
            if A.top_k:
                seen &= _is_picked(indices_of(sorted_indices, token, kv_head, top_k, F, A), top_k, counted, index)
            place = token.to(tl.int64) * (F.heads * A.group) + head
            excess = logits - tl.load(lse + place, mask=counted, other=0.0)[:, None]
            if lse_errors is not None:
                excess -= tl.load(lse_errors + place, mask=counted, other=0.0)[:, None]
            # The LSE was rounded, which for a huge logit could put a probability far above 1.
            squared = weight_of(2 * tl.where(excess > 0, 0.0, excess))
            squares += tl.sum(tl.where(seen, squared, 0.0), 0)
        target = cache_rows(scores, seq, kv_head, index)
        tl.store(target, tl.load(target, mask=live) + squares, mask=live)
