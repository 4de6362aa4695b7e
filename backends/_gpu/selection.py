"""`select` by the Triton kernels. It holds one number for each query and key, and takes the queries in turns.

In a graph, that memory is sized for the capacity, but the work follows the real lengths.
"""

import math

import torch

import hal
from hal_backends._arithmetic import cdiv, round_up
from hal_backends._gpu.buffers import Lists
from hal_backends._gpu.operands import by_token, format_of, mask_operand, triton_operands
from hal_backends._gpu.plan import GpuPlan
from hal_backends._gpu.runtime import triton_kernels
from hal_backends._gpu.tiled import turn
from hal_backends._gpu.tiles import rating_tile

_TURN_WORDS = 1 << 25  # 128 MiB of costs and rotated queries. Finalists take at most half as much again.
_RATE_PROGRAMS = 8  # for each processor


class SelectingPlan(GpuPlan):
    """Its launches depend on the step only through the work lists, so a graph can replay them."""

    def select_keys(self, call: hal.SelectCall) -> None:
        self._note_capture()
        self.gpu.require_select(self, call)
        buffers, (tokens, heads, dim) = self.upload(self.step).buffers, call.q.shape
        if not self._capturing:
            buffers.await_upload()
        longest = self.capacity.kv_len if self.capacity and self._capturing else int(self.step.kv_lens.max())
        width = max(min(longest, self.attention.window or longest, self.attention.chunk or longest), 1)
        turned = self.spec.rotate * heads * dim
        queries = cdiv(tokens, cdiv(tokens, max(_TURN_WORDS // (width + turned), 1)))
        # Few queries would leave most processors idle, so parts of their keys first send finalists to a second round.
        top_k = call.out.shape[1]
        parts = max(min(math.isqrt(width // (2 * top_k)), self.gpu.runtime.processors // queries), 1)
        finalists = parts * top_k * (parts > 1)
        lengths = [round_up(queries * words, 4) for words in (width, 2, finalists, finalists, turned)]
        scratch = call.out.new_empty(sum(lengths))  # for each call, so that several streams do not share it
        costs, extents, final_costs, final_positions, rotated = scratch.split_with_sizes(lengths)
        for first in range(0, tokens, queries):
            q, out = call.q[first : first + queries], call.out[first : first + queries]
            if self.spec.rotate:
                given, q = q, rotated[: q.numel()].view(torch.float32).view(q.shape)
                turn(self.gpu.runtime, given, q, self.format.keys, back=False)
            self._rate(call, buffers.lists, q, first, (costs, extents, width))
            share = cdiv(width, parts)
            if finalists:
                self._choose((len(q), parts), costs, None, extents, width, share, final_costs, final_positions, top_k)
                self._choose((len(q), 1), final_costs, final_positions, extents, finalists, share, None, out, top_k)
            else:
                self._choose((len(q), 1), costs, None, extents, width, share, None, out, top_k)

    def _rate(
        self,
        call: hal.SelectCall,
        lists: Lists,
        q: torch.Tensor,
        first: int,
        results: tuple[torch.Tensor, torch.Tensor, int],
    ) -> None:
        gpu, cache = self.gpu, triton_operands(call.layer, self.gpu.chip.fp8)
        block_size, scale, _, window, chunk, _ = self.constants
        args = (
            *(*results, by_token(q), call.weights[first:], lists.spans, first, len(call.q), *mask_operand(call.mask)),
            *(cache.key, cache.key_scales, call.layer.num_blocks, lists.block_ids, lists.key_ranges, gpu.flags),
            *(block_size, scale, window, chunk, format_of(call.layer), self.options),
        )
        parts = min(cdiv(_RATE_PROGRAMS * gpu.runtime.processors, len(q)), cdiv(results[2], gpu.runtime.least_keys))
        tile = rating_tile(gpu.chip, self.format, self.options, call.q.dtype)
        gpu.launch_tiled(triton_kernels().rate, lambda _: (len(q), parts), args, tile)

    def _choose(self, grid: tuple[int, int], *args: object) -> None:
        runtime = self.gpu.runtime
        options = {"num_warps": 8, **self.gpu.chip.options}
        runtime.launch(triton_kernels().choose, grid, (*args, 8 * runtime.least_keys), options)
