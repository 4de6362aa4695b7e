"""From softmax states to outputs.

A row's state is a weighted mean of values, a top logit, and a total weight, which is relative to the top. Unlike a sum,
a mean cannot overflow. The partial states of split tiles lie in one float32 buffer: the means [rows, heads of a block
list, value_dim], and from `stats_at` on the tops and totals [rows, heads of a block list, 2].
"""

import triton
import triton.language as tl

from hal_backends._gpu.kernels.logits import LARGEST, LOG2E, at_most, offset_of, weight_of
from hal_backends._gpu.kernels.records import (
    HEAD,
    MEMBER,
    MERGE_ROWS,
    MERGE_SIZE,
    PARTIAL,
    RECORDS,
    ROWS,
    SPLITS,
    STEP_TOKENS,
    STRIDE,
    TOKEN,
    record_at,
)
from hal_backends._gpu.kernels.rows import token_rows


@triton.jit
def inverse_of(total: tl.tensor) -> tl.tensor:
    return 1.0 / tl.where(total == 0, 1.0, total)


@triton.jit
def finish(
    means: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tuple,
    lse: tl.tensor,
    lse_errors: tl.tensor,
    sinks: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    F: tl.constexpr,
    A: tl.constexpr,
) -> None:
    if sinks is not None:
        given = tl.load(sinks + head)
        sink = at_most(given, LARGEST)  # an infinite one takes all the weight
        new_top = tl.maximum(top, sink)
        kept = total * weight_of(top - offset_of(new_top))
        top, total = new_top, kept + weight_of(sink - offset_of(new_top))
        means *= (kept * inverse_of(total))[:, None]
    target = token_rows(out, token, head)[:, None] + column[None, :]
    tl.store(target, means.to(target.dtype.element_ty), mask=live[:, None] & (column < F.values.dim)[None, :])
    if lse is not None:
        place = token.to(tl.int64) * (F.heads * A.group) + head
        natural = top + tl.log2(total) * (1 / LOG2E)
        if sinks is not None:
            natural = tl.where(natural < given, given, natural)
        tl.store(lse + place, natural, mask=live & (tl.program_id(2) == 0))
        if lse_errors is not None:  # only with a mask, whose huge numbers can leave no room for log(total)
            error = tl.log2(total) * (1 / LOG2E) - (natural - top)
            error = tl.where(tl.abs(error) < 32, error, 0.0)  # the LSE may be infinite
            tl.store(lse_errors + place, error, mask=live & (tl.program_id(2) == 0))


@triton.jit(do_not_specialize=["stats_at", "tokens"])
def merge(
    out: tl.tuple,
    lse: tl.tensor,
    lse_errors: tl.tensor,
    sinks: tl.tensor,
    merges: tl.tensor,
    partials: tl.tensor,
    stats_at: tl.tensor,
    tokens: tl.tensor,
    AT_ONCE: tl.constexpr,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
    A: tl.constexpr,
) -> None:
    """Joins the splits of tiles, AT_ONCE at a time.

    Grid: (programs that take turns at records x heads of a block list, 1, parts of the value).
    """
    records = tl.where(tl.load(merges + STEP_TOKENS) > tokens, 0, tl.load(merges + RECORDS))
    row, column = tl.arange(0, MERGE_ROWS), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    for turn in range(tl.program_id(0), records * F.list_heads, tl.num_programs(0)):
        task = tl.cast(turn, tl.int32)
        record, list_head = record_at(merges, task // F.list_heads, MERGE_SIZE), task % F.list_heads
        member, live = tl.load(record + MEMBER) + row, row < tl.load(record + ROWS)
        first, stride, splits = tl.load(record + PARTIAL), tl.load(record + STRIDE), tl.load(record + SPLITS)
        means, total = tl.zeros([MERGE_ROWS, WIDTH], tl.float32), tl.zeros([MERGE_ROWS], tl.float32)
        top = total - float("inf")
        for start in range(0, splits, AT_ONCE):
            split = start + tl.arange(0, AT_ONCE)
            place = (first + row[:, None] + split[None, :] * stride).to(tl.int64) * F.list_heads + list_head
            present = live[:, None] & (split < splits)[None, :]
            tops = tl.load(partials + stats_at + 2 * place, mask=present, other=-float("inf"))
            totals = tl.load(partials + stats_at + 2 * place + 1, mask=present, other=0.0)
            wanted = present[:, :, None] & (column < F.values.dim)[None, None, :]
            parts = tl.load(partials + place[:, :, None] * F.values.dim + column[None, None, :], mask=wanted, other=0.0)
            new_top = tl.maximum(top, tl.max(tops, 1))
            shift = offset_of(new_top)
            shares, kept = totals * weight_of(tops - shift[:, None]), total * weight_of(top - shift)
            top, total = new_top, kept + tl.sum(shares, 1)
            shares *= inverse_of(total)[:, None]
            means = means * (kept * inverse_of(total))[:, None] + tl.sum(parts * shares[:, :, None], 1)
        token = tl.load(record + TOKEN) + member // A.group
        head = (tl.load(record + HEAD) + list_head) * A.group + member % A.group
        finish(means, top, total, out, lse, lse_errors, sinks, token, head, live, column, F, A)
