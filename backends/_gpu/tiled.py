"""Attention by the Triton kernels: at most one launch each for prefill, decode, the merge of splits and key scores.

Over a rotated cache, one more turns the queries first, and one turns the outputs back. Both work in float32, and a
turned query meets the keys as two 16-bit terms, which costs a second dot product but keeps the LSE accurate.
"""

import dataclasses
from collections.abc import Callable

import torch

import hal
from hal_backends._arithmetic import cdiv, round_up
from hal_backends._gpu.buffers import Lists
from hal_backends._gpu.formats import Rows
from hal_backends._gpu.operands import by_token, format_of, mask_operand, triton_operands
from hal_backends._gpu.plan import GpuPlan, Uploaded
from hal_backends._gpu.runtime import Runtime, triton_kernels
from hal_backends._gpu.schedule import Sizes
from hal_backends._gpu.tiles import Tile, power_of_two, scoring_tile

_MERGE_PROGRAMS = 4  # for each processor
_SCORE_PROGRAMS = 8
_MERGED_AT_ONCE = 16


class TritonKernel(hal.Kernel[GpuPlan, Uploaded]):
    """The kernel that serves everything its backend declares, and so comes last in each list of kernels."""

    name = "triton"

    def plan(self, plan: GpuPlan, step: hal.Step) -> Uploaded:
        return plan.upload(step)

    def run(self, plan: GpuPlan, state: Uploaded, call: hal.AttentionCall) -> None:
        TiledRun(plan, call, *plan.work_for(state, call)).launch()


def turn(
    runtime: Runtime,
    source: torch.Tensor,
    target: torch.Tensor,
    rows: Rows,
    *,
    back: bool,
    work: torch.Tensor | None = None,
) -> None:
    """Rotates [tokens, heads, dim] into `target`, or `back`. With a `work` list, it takes only that step's tokens."""
    (tokens, heads, _), at_once = source.shape, runtime.copied_rows
    args = by_token(source), by_token(target), work, tokens, heads, at_once, rows, back
    runtime.launch(triton_kernels().turn, (cdiv(tokens * heads, at_once),), args, {})


class TiledRun:
    """The launches of one call. They depend on the step only through the work lists, so a graph can replay them."""

    __slots__ = (
        "call",
        "dtype",
        "given",
        "indices",
        "lists",
        "lse_errors",
        "options",
        "partials",
        "plan",
        "sizes",
        "stats_at",
        "tokens",
    )

    def __init__(self, plan: GpuPlan, call: hal.AttentionCall, lists: Lists, sizes: Sizes) -> None:
        self.plan, self.call, self.lists, self.sizes, self.tokens = plan, call, lists, sizes, call.q.shape[0]
        self.dtype = call.q.dtype
        # Sorted, a repeated index lies beside its twin, and the order in which they came cannot change the sums.
        self.indices = None if call.indices is None else call.indices.sort().values
        by_head = call.indices is not None and call.indices.ndim == 3
        self.options = dataclasses.replace(plan.options, head_indices=True) if by_head else plan.options
        rows = sizes.partial_rows * plan.format.list_heads
        self.stats_at = rows * plan.format.values.dim
        self.given: hal.AttentionCall | None = None
        """For a rotated cache, the caller's own call. The kernels get one whose q and out are float32 scratch."""
        # Scratch is taken for each run, so that runs on several streams do not share it.
        size = self.stats_at + 2 * rows
        if plan.spec.rotate:
            lengths = [round_up(length, 4) for length in (call.q.numel(), call.out.numel(), size + 1)]
            q, out, self.partials = call.q.new_empty(sum(lengths), dtype=torch.float32).split_with_sizes(lengths)
            q, out = q[: call.q.numel()].view(call.q.shape), out[: call.out.numel()].view(call.out.shape)
            self.given, self.call = call, dataclasses.replace(call, q=q, out=out)
        else:
            self.partials = call.q.new_empty(size, dtype=torch.float32) if rows else plan.no_partials
        masked_scores = call.scores is not None and call.mask is not None
        self.lse_errors = call.q.new_empty(call.q.shape[:2], dtype=torch.float32) if masked_scores else None
        """What rounding took from each LSE. Key scores need it where a float mask has made the logits huge."""

    def launch(self, decode: Callable[["TiledRun"], None] | None = None) -> None:
        """Launches the step's kernels. If `decode` is given, it computes the narrow items in place of Triton."""
        sizes, given, runtime, cache = self.sizes, self.given, self.plan.gpu.runtime, self.plan.format
        if given:
            turn(runtime, given.q, self.call.q, cache.keys, back=False)
        if sizes.wide:
            self._attend(self.lists.wide, sizes.wide, wide=True)
        if sizes.narrow and decode:
            decode(self)
        elif sizes.narrow:
            self._attend(self.lists.narrow, sizes.narrow, wide=False)
        if sizes.merges:
            self._merge()
        if given:
            turn(runtime, self.call.out, given.out, cache.values, back=True, work=self.lists.merges)
        if self.call.scores is not None:
            self._score(self.call.scores)

    def _attend(self, items: torch.Tensor, count: int, *, wide: bool) -> None:
        plan, call, lists, cache = self.plan, self.call, self.lists, self.plan.format
        args = (
            *(by_token(call.q), by_token(call.out), call.lse, self.lse_errors, call.sinks),
            *(items, self.partials, self.stats_at, self.tokens),
            *(call.alibi_slopes, *mask_operand(call.mask), self.indices),
            *(*triton_operands(call.layer, plan.gpu.chip.fp8), call.layer.num_blocks),
            *(lists.block_ids, lists.key_ranges, plan.gpu.flags, *plan.constants, format_of(call.layer), self.options),
        )
        rows = (plan.scheduler.wide if wide else plan.scheduler.narrow).rows

        def grid(tile: Tile) -> tuple[int, ...]:
            return count * cache.list_heads, cdiv(rows, tile.rows), cdiv(cache.values.dim, tile.values)

        plan.gpu.launch_tiled(triton_kernels().attend, grid, args, plan.tiles[wide, self.dtype])

    def _merge(self) -> None:
        plan, call, cache, runtime = self.plan, self.call, self.plan.format, self.plan.gpu.runtime
        width = min(power_of_two(cache.values.dim), 128)
        programs = min(self.sizes.merges * cache.list_heads, _MERGE_PROGRAMS * runtime.processors)
        args = (
            *(by_token(call.out), call.lse, self.lse_errors, call.sinks),
            *(self.lists.merges, self.partials, self.stats_at, self.tokens),
            *(_MERGED_AT_ONCE, width, cache, plan.options),
        )
        options = {"num_warps": 8, **plan.gpu.chip.options}
        runtime.launch(triton_kernels().merge, (programs, 1, cdiv(cache.values.dim, width)), args, options)

    def _score(self, scores: torch.Tensor) -> None:
        plan, call, lists, gpu = self.plan, self.call, self.lists, self.plan.gpu
        cache, (seqs, kv_heads, width) = triton_operands(call.layer, gpu.chip.fp8), scores.shape
        chosen = None if call.score_queries is None else call.score_queries.view(torch.uint8)
        args = (
            *((scores, *scores.stride()), seqs, width),
            *(by_token(call.q), call.lse, self.lse_errors, chosen, lists.spans, self.tokens),
            *(call.alibi_slopes, *mask_operand(call.mask), self.indices),
            *(cache.key, cache.key_scales, call.layer.num_blocks),
            *(lists.block_ids, lists.key_ranges, gpu.flags, *plan.constants, format_of(call.layer), self.options),
        )
        turns = cdiv(_SCORE_PROGRAMS * gpu.runtime.processors, seqs * kv_heads)

        def grid(tile: Tile) -> tuple[int, ...]:
            return self.sizes.spans * plan.format.list_heads, max(min(turns, cdiv(width, tile.keys)), 1)

        tile = scoring_tile(gpu.chip, plan.format, plan.options, self.dtype)
        gpu.launch_tiled(triton_kernels().score, grid, args, tile)
