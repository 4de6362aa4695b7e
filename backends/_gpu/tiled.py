"""Attention by the Triton kernels: at most one launch each for prefill, decode, the merge of splits and key scores."""

from collections.abc import Callable

import torch

import hal
from hal_backends._gpu.arithmetic import cdiv
from hal_backends._gpu.buffers import Lists
from hal_backends._gpu.operands import by_token, cache_operands, mask_operand
from hal_backends._gpu.plan import GpuPlan, Uploaded
from hal_backends._gpu.runtime import triton_kernels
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


class TiledRun:
    """The launches of one call. They depend on the step only through the work lists, so a graph can replay them."""

    __slots__ = "call", "indices", "lists", "lse_errors", "partials", "plan", "sizes", "stats_at", "tokens"

    def __init__(self, plan: GpuPlan, call: hal.AttentionCall, lists: Lists, sizes: Sizes) -> None:
        self.plan, self.call, self.lists, self.sizes, self.tokens = plan, call, lists, sizes, call.q.shape[0]
        # Sorted, a repeated index lies beside its twin, and the order in which they came cannot change the sums.
        self.indices = None if call.indices is None else call.indices.sort().values
        rows = sizes.partial_rows * plan.format.list_heads
        self.stats_at = rows * plan.format.value_dim
        # Scratch is taken for each run, so that runs on several streams do not share it.
        self.partials = call.q.new_empty(self.stats_at + 2 * rows, dtype=torch.float32) if rows else plan.no_partials
        masked_scores = call.scores is not None and call.mask is not None
        self.lse_errors = call.q.new_empty(call.q.shape[:2], dtype=torch.float32) if masked_scores else None
        """What rounding took from each LSE. Key scores need it where a float mask has made the logits huge."""

    def launch(self, decode: Callable[["TiledRun"], None] | None = None) -> None:
        """Launches the step's kernels. If `decode` is given, it computes the narrow items in place of Triton."""
        sizes = self.sizes
        if sizes.wide:
            self._attend(self.lists.wide, sizes.wide, wide=True)
        if sizes.narrow and decode:
            decode(self)
        elif sizes.narrow:
            self._attend(self.lists.narrow, sizes.narrow, wide=False)
        if sizes.merges:
            self._merge()
        if self.call.scores is not None:
            self._score(self.call.scores)

    def _attend(self, items: torch.Tensor, count: int, *, wide: bool) -> None:
        plan, call, lists, cache = self.plan, self.call, self.lists, self.plan.format
        args = (
            *(by_token(call.q), by_token(call.out), call.lse, self.lse_errors, call.sinks),
            *(items, self.partials, self.stats_at, self.tokens),
            *(call.alibi_slopes, *mask_operand(call.mask), self.indices),
            *(*cache_operands(call.layer), call.layer.num_blocks),
            *(lists.block_ids, lists.key_ranges, plan.gpu.flags, *plan.constants),
        )
        rows = (plan.scheduler.wide if wide else plan.scheduler.narrow).rows

        def grid(tile: Tile) -> tuple[int, ...]:
            return count * cache.list_heads, cdiv(rows, tile.rows), cdiv(cache.value_dim, tile.values)

        plan.gpu.launch_tiled(triton_kernels().attend, grid, args, plan.tiles[wide, call.q.dtype == torch.float32])

    def _merge(self) -> None:
        plan, call, cache, runtime = self.plan, self.call, self.plan.format, self.plan.gpu.runtime
        width = min(power_of_two(cache.value_dim), 128)
        programs = min(self.sizes.merges * cache.list_heads, _MERGE_PROGRAMS * runtime.processors)
        args = (
            *(by_token(call.out), call.lse, self.lse_errors, call.sinks),
            *(self.lists.merges, self.partials, self.stats_at, self.tokens),
            *(_MERGED_AT_ONCE, width, cache, plan.options),
        )
        options = {"num_warps": 8, **plan.gpu.chip.options}
        runtime.launch(triton_kernels().merge, (programs, 1, cdiv(cache.value_dim, width)), args, options)

    def _score(self, scores: torch.Tensor) -> None:
        plan, call, lists, gpu = self.plan, self.call, self.lists, self.plan.gpu
        cache, (seqs, kv_heads, width) = cache_operands(call.layer), scores.shape
        chosen = None if call.score_queries is None else call.score_queries.view(torch.uint8)
        args = (
            *((scores, *scores.stride()), seqs, width),
            *(by_token(call.q), call.lse, self.lse_errors, chosen, lists.spans, self.tokens),
            *(call.alibi_slopes, *mask_operand(call.mask), self.indices),
            *(cache.key, cache.key_scales, call.layer.num_blocks),
            *(lists.block_ids, lists.key_ranges, gpu.flags, *plan.constants),
        )
        turns = cdiv(_SCORE_PROGRAMS * gpu.runtime.processors, seqs * kv_heads)

        def grid(tile: Tile) -> tuple[int, ...]:
            return self.sizes.spans * plan.format.list_heads, max(min(turns, cdiv(width, tile.keys)), 1)

        tile = scoring_tile(gpu.chip, plan.format, plan.options, single=call.q.dtype == torch.float32)
        gpu.launch_tiled(triton_kernels().score, grid, args, tile)
