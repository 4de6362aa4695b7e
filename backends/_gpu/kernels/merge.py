"""From softmax states to outputs.

A state is a row's weighted sum of values, its top logit in base 2, and its total weight. Weights are relative to
the top logit. Partial states lie in `partial_sums` [rows, heads of a block list, value_dim] and `partial_stats`
[rows, heads of a block list, 2].
"""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.logits import LOG2E
from hal_backends._gpu.kernels.records import HEAD, LANE, MERGE_ROWS, MERGE_SIZE, PARTIAL, ROWS, SPLITS, STRIDE, TOKEN
from hal_backends._gpu.kernels.rows import token_rows


@triton.jit
def offset_of(top: tl.tensor) -> tl.tensor:
    """What to subtract from logits: a row that has seen nothing must not compute -inf + inf."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def finish(
    sums: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tuple,
    lse: tl.tensor,
    sinks: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    F: tl.constexpr,
    A: tl.constexpr,
) -> None:
    keep = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2E
        new_top = tl.maximum(top, sink)
        keep = tl.exp2(top - offset_of(new_top))
        total = total * keep + tl.exp2(sink - offset_of(new_top))
        top = new_top
    result = sums * (keep / tl.where(total == 0, 1.0, total))[:, None]
    target = token_rows(out, token, head)[:, None] + column[None, :]
    tl.store(target, result.to(target.dtype.element_ty), mask=live[:, None] & (column < F.value_dim)[None, :])
    if lse is not None:
        place = token.to(tl.int64) * (F.heads * A.group) + head
        tl.store(lse + place, (top + tl.log2(total)) * (1 / LOG2E), mask=live & (tl.program_id(2) == 0))


@triton.jit(do_not_specialize=["tokens"])
def merge(
    out: tl.tuple,
    lse: tl.tensor,
    sinks: tl.tensor,
    merges: tl.tensor,
    partial_sums: tl.tensor,
    partial_stats: tl.tensor,
    tokens: tl.tensor,
    AT_ONCE: tl.constexpr,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
    A: tl.constexpr,
) -> None:
    """Joins the splits of a tile, AT_ONCE at a time. Grid: (records x heads of a block list, 1, parts of the value)."""
    record = merges + (tl.program_id(0) // F.list_heads).to(tl.int64) * MERGE_SIZE
    count = tl.load(record + ROWS)
    if count == 0:
        return
    list_head = tl.program_id(0) % F.list_heads
    row = tl.arange(0, MERGE_ROWS)
    lane = tl.load(record + LANE) + row
    token = tl.load(record + TOKEN) + lane // A.group
    head = (tl.load(record + HEAD) + list_head) * A.group + lane % A.group
    live = (row < count) & (token < tokens)
    column = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    first, stride, splits = tl.load(record + PARTIAL), tl.load(record + STRIDE), tl.load(record + SPLITS)
    sums, total = tl.zeros([MERGE_ROWS, WIDTH], tl.float32), tl.zeros([MERGE_ROWS], tl.float32)
    top = total - float("inf")
    for start in range(0, splits, AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)
        place = (first + row[:, None] + split[None, :] * stride).to(tl.int64) * F.list_heads + list_head
        present = live[:, None] & (split < splits)[None, :]
        tops = tl.load(partial_stats + 2 * place, mask=present, other=-float("inf"))
        totals = tl.load(partial_stats + 2 * place + 1, mask=present, other=0.0)
        wanted = present[:, :, None] & (column < F.value_dim)[None, None, :]
        parts = tl.load(partial_sums + place[:, :, None] * F.value_dim + column[None, None, :], mask=wanted, other=0.0)
        new_top = tl.maximum(top, tl.max(tops, 1))
        shares, keep = tl.exp2(tops - offset_of(new_top)[:, None]), tl.exp2(top - offset_of(new_top))
        sums = sums * keep[:, None] + tl.sum(parts * shares[:, :, None], 1)
        total = total * keep + tl.sum(totals * shares, 1)
        top = new_top
    finish(sums, top, total, out, lse, sinks, token, head, live, column, F, A)
