"""Each key's squared attention probability, recomputed from the LSE. A program owns its keys: it needs no atomics."""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.logits import LOG2E, dot_keys, hold_queries, to_logits, visible
from hal_backends._gpu.kernels.records import (
    BAD_REPLAY,
    SPAN_BEGIN,
    SPAN_END,
    SPAN_QUERIES,
    SPAN_SIZE,
    SPAN_TABLE,
    SPAN_TOKEN,
)
from hal_backends._gpu.kernels.rows import blocks_exist, cache_rows, token_rows


@triton.jit
def _chosen_range(chosen: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Narrows queries [begin, end) to those from the first chosen to the last."""
    first, last = end, begin
    for start in range(begin, end, 1024):
        step = start + tl.arange(0, 1024)
        picked = tl.load(chosen + step, mask=step < end, other=0) != 0
        first = tl.minimum(first, tl.min(tl.where(picked, step, end), 0))
        last = tl.maximum(last, tl.max(tl.where(picked, step + 1, begin), 0))
    return first, last


@triton.jit(do_not_specialize=["seqs", "width", "tokens", "num_blocks", "window"])
def score(
    scores: tl.tuple,
    q: tl.tuple,
    lse: tl.tensor,
    chosen: tl.tensor,
    key: tl.tuple,
    key_scales: tl.tuple,
    slopes: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    flags: tl.tensor,
    seqs: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    num_blocks: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    F: tl.constexpr,
    A: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """scores: [seqs, heads, width]. Grid: (sequences x heads, programs that take turns at a head's tiles of keys)."""
    seq, kv_head = tl.program_id(0) // F.heads, tl.program_id(0) % F.heads
    span = spans + (tl.program_id(0) // F.list_heads).to(tl.int64) * SPAN_SIZE
    first_token, q_len = tl.load(span + SPAN_TOKEN), tl.load(span + SPAN_QUERIES)
    table, begin, end = tables + tl.load(span + SPAN_TABLE), tl.load(span + SPAN_BEGIN), tl.load(span + SPAN_END)
    if (q_len == 0) | (begin + tl.program_id(1) * T.keys >= end):
        return
    if (seq >= seqs) | (end > width) | (first_token + q_len > tokens):
        tl.store(flags + BAD_REPLAY, 1)
        return
    if F.scales == "layer":
        scale *= tl.load(key_scales[0])
    first_step, last_step = tl.zeros_like(q_len), q_len
    if chosen is not None:
        first_step, last_step = _chosen_range(chosen + first_token, first_step, last_step)
    first_position = end - q_len
    for start in range(begin + tl.program_id(1) * T.keys, end, tl.num_programs(1) * T.keys):
        stop = tl.minimum(start + T.keys, end)
        index = start + tl.arange(0, T.keys)
        live = (index < stop) & blocks_exist(table, start, stop, num_blocks, flags, F)
        block, offset = tl.load(table + index // F.block_size, mask=live, other=0), index % F.block_size
        keys = cache_rows(key, block, offset, kv_head)
        low = tl.maximum(first_step, start - first_position) if A.causal else first_step
        high = last_step.to(tl.int64)
        if A.window:
            high = tl.minimum(high, (stop - 1 - first_position).to(tl.int64) + window)
        squares = tl.zeros(index.shape, tl.float32)
        for first_row in range(low.to(tl.int64) * A.group, high * A.group, T.rows):
            row = first_row + tl.arange(0, T.rows)
            step, head = (row // A.group).to(tl.int32), kv_head * A.group + (row % A.group).to(tl.int32)
            token, counted = first_token + step, step < high
            if chosen is not None:
                counted &= tl.load(chosen + token, mask=counted, other=0) != 0
            dots, _ = dot_keys(hold_queries(token_rows(q, token, head), counted, F, T), keys, live, F, T)
            if F.scales == "token":
                dots *= tl.load(cache_rows(key_scales, block, offset, kv_head), mask=live, other=0.0)[None, :]
            distance = (first_position + step)[:, None] - index[None, :]
            logits = to_logits(dots, scale, softcap, slopes, head, distance, A)
            norm = tl.load(lse + token.to(tl.int64) * (F.heads * A.group) + head, mask=counted, other=0.0)
            squared = tl.exp2(2 * (logits - norm[:, None] * LOG2E))
            squares += tl.sum(tl.where(visible(live, distance, window, A) & counted[:, None], squared, 0.0), 0)
        target = cache_rows(scores, seq, kv_head, index)
        tl.store(target, tl.load(target, mask=live) + squares, mask=live)
