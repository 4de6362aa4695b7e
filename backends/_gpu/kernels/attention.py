"""Paged attention for prefill, decode and anything between: one program for each work item and KV head."""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.logits import dot_keys, hold_queries, to_logits, visible
from hal_backends._gpu.kernels.merge import finish, offset_of
from hal_backends._gpu.kernels.records import (
    BAD_REPLAY,
    BEGIN,
    END,
    HEAD,
    ITEM_SIZE,
    LANE,
    PARTIAL,
    POSITION,
    ROWS,
    TABLE,
    TOKEN,
)
from hal_backends._gpu.kernels.rows import blocks_exist, cache_rows, load_stored, token_rows


@triton.jit
def _sweep(
    state: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    queries: tl.tuple,
    tile: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    key_scales: tl.tuple,
    value_scales: tl.tuple,
    slopes: tl.tensor,
    numbers: tl.tuple,
    MASKED: tl.constexpr,
    F: tl.constexpr,
    A: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Online softmax over keys [begin, end). Unless MASKED, they are whole tiles that every row sees."""
    sums, top, total, unit = state
    table, kv_head, head, position, first_column = tile
    scale, softcap, window = numbers
    DTYPE: tl.constexpr = queries[0].dtype.element_ty
    for start in range(begin, end, T.keys):
        index = start + tl.arange(0, T.keys)
        live = index < end if MASKED else tl.full(index.shape, 1, tl.int1)
        block = tl.load(table + index // F.block_size, mask=live, other=0)
        offset = index % F.block_size
        dots, leading = dot_keys(queries, cache_rows(key, block, offset, kv_head), live, F, T)
        if F.scales == "token":
            dots *= tl.load(cache_rows(key_scales, block, offset, kv_head), mask=live, other=0.0)[None, :]
        distance = position[:, None] - index[None, :]
        logits = to_logits(dots, scale, softcap, slopes, head, distance, A)
        if MASKED:
            logits = tl.where(visible(live, distance, window, A), logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        shift = offset_of(new_top)
        weights = tl.exp2(logits - shift[:, None])
        keep = tl.exp2(top - shift)
        total = total * keep + tl.sum(weights, 1)
        top = new_top
        if F.scales == "token":
            weights *= tl.load(cache_rows(value_scales, block, offset, kv_head), mask=live, other=0.0)[None, :]
            if DTYPE.is_fp16():
                # A weight times a scale can leave float16's range, so sums count in units of the largest so far.
                new_unit = tl.maximum(tl.maximum(unit * keep, tl.max(tl.abs(weights), 1)), 1e-30)
                weights *= (1.0 / new_unit)[:, None]
                keep *= unit / new_unit
                unit = new_unit
        if F.mla and not T.streamed and T.values == T.main:
            values = leading
        else:
            rows = cache_rows(value, block, offset, kv_head)
            values = load_stored(rows, live, first_column, T.values, F.value_dim, DTYPE, T.truncate, F)
        sums = tl.dot(weights.to(DTYPE), values, sums * keep[:, None], input_precision="ieee")
    return sums, top, total, unit


@triton.jit(do_not_specialize=["tokens", "num_blocks", "window"])
def attend(
    q: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    key: tl.tuple,
    value: tl.tuple,
    key_scales: tl.tuple,
    value_scales: tl.tuple,
    sinks: tl.tensor,
    slopes: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    partial_sums: tl.tensor,
    partial_stats: tl.tensor,
    flags: tl.tensor,
    tokens: tl.tensor,
    num_blocks: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    F: tl.constexpr,
    A: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Grid: (items x heads of a block list, parts of an item's rows, parts of the value's columns)."""
    item = items + (tl.program_id(0) // F.list_heads).to(tl.int64) * ITEM_SIZE
    count = tl.load(item + ROWS)
    if tl.program_id(1) * T.rows >= count:
        return
    list_head = tl.program_id(0) % F.list_heads
    kv_head = tl.load(item + HEAD) + list_head
    first_token, lane, first_position = tl.load(item + TOKEN), tl.load(item + LANE), tl.load(item + POSITION)
    last_step = (lane + count - 1) // A.group
    if first_token + last_step >= tokens:  # a replayed graph whose plan has outgrown the captured q
        tl.store(flags + BAD_REPLAY, 1)
        return
    row = tl.program_id(1) * T.rows + tl.arange(0, T.rows)
    live = row < count
    step, head = (lane + row) // A.group, kv_head * A.group + (lane + row) % A.group
    queries = hold_queries(token_rows(q, first_token + step, head), live, F, T)

    table, begin, end = tables + tl.load(item + TABLE), tl.load(item + BEGIN), tl.load(item + END)
    end = tl.where(blocks_exist(table, begin, end, num_blocks, flags, F), end, begin)
    if F.scales == "layer":
        scale *= tl.load(key_scales[0])
    first_column = tl.program_id(2) * T.values
    column = first_column + tl.arange(0, T.values)
    tile, numbers = (table, kv_head, head, first_position + step, first_column), (scale, softcap, window)
    zeros = tl.zeros(row.shape, tl.float32)
    state = tl.zeros([row.shape[0], column.shape[0]], tl.float32), zeros - float("inf"), zeros, zeros + 1.0
    if T.unmasked:
        if A.window:
            expired = tl.maximum(tl.maximum(first_position + last_step + 1, window) - window - begin, 0)
            edge = tl.minimum(begin + tl.cdiv(expired, T.keys) * T.keys, end)
            state = _sweep(
                state, begin, edge, queries, tile, key, value, key_scales, value_scales, slopes, numbers, True, F, A, T
            )
            begin = edge
        seen_by_all = tl.minimum(end, first_position + 1) if A.causal else end
        edge = begin + tl.maximum(seen_by_all - begin, 0) // T.keys * T.keys
        state = _sweep(
            state, begin, edge, queries, tile, key, value, key_scales, value_scales, slopes, numbers, False, F, A, T
        )
        begin = edge
    sums, top, total, unit = _sweep(
        state, begin, end, queries, tile, key, value, key_scales, value_scales, slopes, numbers, True, F, A, T
    )
    if F.scales == "layer":
        sums *= tl.load(value_scales[0])
    elif F.scales == "token":
        sums *= unit[:, None]

    partial = tl.load(item + PARTIAL)
    if partial < 0:
        finish(sums, top, total, out, lse, sinks, first_token + step, head, live, column, F, A)
    else:
        place = (partial + row).to(tl.int64) * F.list_heads + list_head
        wanted = live[:, None] & (column < F.value_dim)[None, :]
        tl.store(partial_sums + place[:, None] * F.value_dim + column[None, :], sums, mask=wanted)
        tl.store(partial_stats + 2 * place, top, mask=live & (first_column == 0))
        tl.store(partial_stats + 2 * place + 1, total, mask=live & (first_column == 0))
