"""Paged attention for prefill, decode and anything between: one program for each work item and KV head."""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_backends._gpu.kernels.decoding import load_stored
from hal_backends._gpu.kernels.logits import (
    LOG2E,
    Queries,
    Shaping,
    at_most,
    dot,
    dot_keys,
    exponent_of,
    hold_queries,
    offset_of,
    power_of_two,
    rounded,
    to_logits,
)
from hal_backends._gpu.kernels.records import (
    BEGIN,
    END,
    HEAD,
    ITEM_SIZE,
    KEYS,
    LONGEST,
    MEMBER,
    PARTIAL,
    POSITION,
    ROWS,
    TABLE,
    TOKEN,
    is_idle,
    record_at,
)
from hal_backends._gpu.kernels.rows import cache_rows, constant, fixed_scale, stored_rows, token_rows
from hal_backends._gpu.kernels.sight import Rules, Sight, apply_rules, seen_by_all, seen_by_any, sight_of
from hal_backends._gpu.kernels.states import finish, inverse_of
from hal_backends._gpu.kernels.tables import Picks, Table, blocks_exist, indices_of, locate, picked_keys, picks_exist


class Source(NamedTuple):
    """Where a program's keys and values come from. `picks` is None without top_k."""

    table: Table
    picks: Picks | None
    kv_head: tl.tensor
    key: tl.tuple
    value: tl.tuple
    key_scales: tl.tuple
    value_scales: tl.tuple


class Weighing(NamedTuple):
    """A key's weight is exp((its logit - the top one) * its row's `factor`), halved `headroom` times.

    If nothing shapes them, dot products stand for logits. Their factor is applied here, which saves a multiplication.
    """

    shaping: Shaping
    factor: tl.tensor
    headroom: tl.tensor


@triton.jit
def _queries_of(item: tl.tensor, row: tl.tensor, kv_head: tl.tensor, A: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's token and head."""
    member = tl.load(item + MEMBER) + row
    return tl.load(item + TOKEN) + member // A.group, kv_head * A.group + member % A.group


@triton.jit
def _sweep(
    state: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    queries: Queries,
    sight: Sight,
    source: Source,
    weighing: Weighing,
    MASKED: tl.constexpr,
    F: tl.constexpr,
    A: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Online softmax over keys [begin, end). Unless MASKED, they are whole tiles that every row sees."""
    sums, top, total, unit = state
    # Where there is an unmasked loop, the masked one gets only the few edge tiles, unless a mask or a range adds more.
    SHORT: tl.constexpr = MASKED and T.unmasked and not (A.mask or A.key_ranges)
    for start in tl.range(begin, end, T.keys, num_stages=1 if SHORT else T.stages, disable_licm=T.crowded):
        index = start + tl.arange(0, T.keys)
        if A.top_k:
            index, live = picked_keys(source.picks, index, end)
        else:
            live = index < end if MASKED else tl.full(index.shape, 1, tl.int1)
        block, offset = locate(source.table, index, live)
        dots, leading = dot_keys(
            queries, stored_rows(source.key, block, offset, source.kv_head, constant(F.keys)), live, F, T
        )
        if F.keys.scales == "token":
            scales = cache_rows(source.key_scales, block, offset, source.kv_head)
            dots *= (tl.load(scales, mask=live, other=0.0) * queries.key_power)[None, :]
        logits = dots
        if A.softcap or A.mask or weighing.shaping.slopes is not None:
            logits = to_logits(dots, queries.factor, weighing.shaping, sight, index, A)
        if MASKED:
            logits = apply_rules(logits, sight, index, live, A)
        new_top = tl.maximum(top, tl.max(logits, 1))
        shift = offset_of(new_top)
        rate = at_most(weighing.factor, 2.0**127) * LOG2E
        weights = tl.exp2(tl.fma(logits - shift[:, None], rate[:, None], -weighing.headroom.to(tl.float32)))
        keep = tl.exp2((top - shift) * rate)
        total = tl.fma(total, keep, tl.sum(weights, 1))
        top = new_top
        if F.values.scales == "token":
            scales = cache_rows(source.value_scales, block, offset, source.kv_head)
            weights *= tl.load(scales, mask=live, other=0.0)[None, :]
            if T.casts.dtype == "float16":
                # A weight times a scale can leave float16's range, so sums count in units of the largest so far.
                new_unit = tl.maximum(tl.maximum(unit * keep, tl.max(tl.abs(weights), 1)), 1e-30)
                weights *= (1.0 / new_unit)[:, None]
                keep *= unit / new_unit
                unit = new_unit
        if F.mla and not T.streamed and T.values == T.main:
            values = leading
        else:
            rows = stored_rows(source.value, block, offset, source.kv_head, constant(F.values))
            values = load_stored(
                rows, live, tl.program_id(2) * T.values, T.values, constant(F.values), constant(T.casts)
            )
        sums = dot(rounded(weights, T.split_weights, T), values, sums * keep[:, None])
    return sums, top, total, unit


@triton.jit(
    do_not_specialize=["stats_at", "tokens", "mask_width", "num_blocks", "block_size", "window", "chunk", "top_k"]
)
def attend(
    q: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    lse_errors: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    partials: tl.tensor,
    stats_at: tl.tensor,
    tokens: tl.tensor,
    slopes: tl.tensor,
    mask: tl.tuple,
    mask_width: tl.tensor,
    sorted_indices: tl.tensor,
    key: tl.tuple,
    value: tl.tuple,
    key_scales: tl.tuple,
    value_scales: tl.tuple,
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
    """Grid: (items x heads of a block list, parts of an item's rows, parts of the value's columns)."""
    number, list_head = tl.program_id(0) // F.list_heads, tl.program_id(0) % F.list_heads
    item = record_at(items, number, ITEM_SIZE)
    count = tl.load(item + ROWS)
    if is_idle(items, number, tokens, flags) | (tl.program_id(1) * T.rows >= count):
        return
    kv_head, first_token, keys = tl.load(item + HEAD) + list_head, tl.load(item + TOKEN), tl.load(item + KEYS)
    row = tl.program_id(1) * T.rows + tl.arange(0, T.rows)
    live = row < count
    token, head = _queries_of(item, row, kv_head, A)
    rules = Rules(window, chunk, key_ranges, mask, mask_width)
    sight = sight_of(rules, live, token, head, tl.load(item + POSITION) + (token - first_token), keys, A)

    table = Table(block_ids + tl.load(item + TABLE), F.block_size if F.block_size else block_size, num_blocks)
    begin, end = tl.load(item + BEGIN), tl.load(item + END)
    if A.top_k:
        low, high = seen_by_any(sight)
        picks = Picks(indices_of(sorted_indices, first_token, kv_head, top_k, F, A), low, high)
        longest = keys if F.list_heads == F.heads else tl.load(item + LONGEST)
        end = tl.where(picks_exist(picks, table, longest, begin, end, flags), end, begin)
    else:
        picks = None
        if A.key_ranges:  # the host cannot narrow an item to its ranges if the lengths are on the device
            low, high = seen_by_any(sight)
            end = tl.minimum(end, high)
            begin = tl.minimum(tl.maximum(begin, low), end)
        end = tl.where(blocks_exist(table, begin, end, flags), end, begin)
    queries = hold_queries(token_rows(q, token, head), live, scale, key_scales, kv_head, F, T)
    source = Source(table, picks, kv_head, key, value, key_scales, value_scales)
    # With weights that add up to less than 1, no sum of values overflows. Stored numbers and float16 are too small to.
    headroom = tl.zeros_like(end)
    if not (F.values.scales == "fixed" and F.values.fits_float16) and T.casts.dtype != "float16":
        headroom = exponent_of(tl.maximum(end - begin, 1).to(tl.float32)) + 1
    SHAPED: tl.constexpr = A.softcap or A.mask or slopes is not None
    factor = tl.full(row.shape, 1.0, tl.float32) if SHAPED else queries.factor
    weighing = Weighing(Shaping(softcap, slopes), factor, headroom)

    zeros, column = tl.zeros(row.shape, tl.float32), tl.program_id(2) * T.values + tl.arange(0, T.values)
    state = tl.zeros([row.shape[0], column.shape[0]], tl.float32), zeros - float("inf"), zeros, zeros + 1.0
    if T.unmasked:
        low, high = seen_by_all(sight, A)
        if A.window or A.chunk or A.key_ranges:
            edge = begin + tl.minimum(tl.cdiv(tl.maximum(low - begin, 0), T.keys) * T.keys, end - begin)
            state = _sweep(state, begin, edge, queries, sight, source, weighing, True, F, A, T)
            begin = edge
        edge = begin + tl.maximum(tl.minimum(end, high) - begin, 0) // T.keys * T.keys
        state = _sweep(state, begin, edge, queries, sight, source, weighing, False, F, A, T)
        begin = edge
    sums, top, total, unit = _sweep(state, begin, end, queries, sight, source, weighing, True, F, A, T)
    means = sums * inverse_of(total)[:, None]
    if F.values.scales == "fixed":
        means *= fixed_scale(value_scales, kv_head)
    elif F.values.scales == "token":
        means *= unit[:, None]
    top, total = top * factor, total * power_of_two(headroom)

    # What the loops did not need is found again, to spare registers in them.
    partial, live = tl.load(item + PARTIAL), row < tl.load(item + ROWS)
    if partial < 0:
        token, head = _queries_of(item, row, tl.load(item + HEAD) + list_head, A)
        finish(means, top, total, out, lse, lse_errors, sinks, token, head, live, column, F, A)
    else:
        place = (partial + row).to(tl.int64) * F.list_heads + list_head
        wanted = live[:, None] & (column < F.values.dim)[None, :]
        tl.store(partials + place[:, None] * F.values.dim + column[None, :], means, mask=wanted)
        tl.store(partials + stats_at + 2 * place, top, mask=live & (tl.program_id(2) == 0))
        tl.store(partials + stats_at + 2 * place + 1, total, mask=live & (tl.program_id(2) == 0))
