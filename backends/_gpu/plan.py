"""A step on a GPU: at most one launch each for decode, prefill, the merge of splits and key scores."""

from typing import TYPE_CHECKING, NamedTuple

import torch

import hal
from hal_backends._gpu.buffers import Buffers, Lists
from hal_backends._gpu.layouts import Format, Options
from hal_backends._gpu.operands import by_token, cache_operands
from hal_backends._gpu.schedule import Scheduler, Sizes, Tiling
from hal_backends._gpu.tiles import Tile, choose_tile, power_of_two

if TYPE_CHECKING:
    from hal_backends._gpu.backend import TritonBackend

_DECODE_PROGRAMS = 4  # for each processor: about two waves, so that a ragged tail is short
_SCORE_PROGRAMS = 8
_MERGED_AT_ONCE = 16


class Partials(NamedTuple):
    """The softmax states of split tiles, as `kernels.merge` lays them out."""

    sums: torch.Tensor
    stats: torch.Tensor


class TritonPlan(hal.BasePlan):
    bounds_block_ids = True
    backend: "TritonBackend"

    def __init__(
        self, backend: hal.Backend, spec: hal.CacheSpec, attention: hal.AttentionSpec, capacity: hal.Capacity | None
    ) -> None:
        super().__init__(backend, spec, attention, capacity)
        self.format, self.options = Format.of(spec), Options.of(spec, attention)
        self._numbers = float(self.scale), float(attention.softcap or 1.0), attention.window or 0
        chip, runtime = self.backend.chip, self.backend.runtime
        self._tiles = {
            (wide, single): choose_tile(chip, self.format, self.options.group, wide=wide, single=single)
            for wide in (False, True)
            for single in (False, True)
        }
        single, heads = spec.dtype == "float32", self.format.list_heads
        self.scheduler = Scheduler(
            self.options.group,
            spec.num_kv_heads // heads,
            attention.causal,
            attention.window,
            Tiling(
                self._tiles[False, single].rows, -(-_DECODE_PROGRAMS * runtime.processors // heads), runtime.least_keys
            ),
            Tiling(self._tiles[True, single].rows, -(-runtime.processors // heads), 4 * runtime.least_keys),
        )
        self._captured = False
        self.buffers: Buffers

    def update(self, meta: hal.ForwardMeta) -> None:
        self.backend.runtime.refuse_capture("Planning", "Plan before the capture, and update between replays.")
        if self._captured and self.capacity is None:
            raise hal.HalError(
                "A graph holds this plan's buffers, which an update would move. Plan with capacity= before capturing."
            )
        super().update(meta)

    def schedule(self, step: hal.Step) -> None:
        work, runtime = self.scheduler.work(step), self.backend.runtime
        if self.capacity is None:
            sizes = Sizes(len(work.narrow), len(work.wide), len(work.merges), len(work.spans), work.partial_rows)
            buffers = Buffers(runtime, sizes, step.block_tables.numel())
        elif hasattr(self, "buffers"):
            buffers = self.buffers
        else:
            sizes = self.scheduler.most(self.capacity)
            buffers = Buffers(runtime, sizes, sizes.spans * -(-self.capacity.kv_len // self.spec.block_size))
        buffers.upload(work, step.block_tables)
        self.buffers = buffers

    def attend(self, call: hal.AttentionCall) -> None:
        if self.backend.runtime.capturing():
            self._captured = True
        else:
            self.buffers.await_upload()
        self.launch(call, self.buffers.lists)

    def launch(self, call: hal.AttentionCall, lists: Lists) -> None:
        """Nothing here depends on the step but through `lists` and the shapes of the call."""
        # Scratch is taken for each run, so that runs on several streams do not share it.
        rows = max(self.buffers.sizes.partial_rows, 1) * self.format.list_heads
        sums = call.q.new_empty((rows, self.spec.value_dim), dtype=torch.float32)
        partials = Partials(sums, sums.new_empty((rows, 2)))
        if len(lists.wide):
            self._attend_tiles(call, lists.wide, lists.tables, partials, wide=True)
        if len(lists.narrow):
            self.decode(call, lists, partials)
        if len(lists.merges):
            self._merge(call, lists.merges, partials)
        if call.scores is not None:
            self._score(call, call.scores, lists)

    def decode(self, call: hal.AttentionCall, lists: Lists, partials: Partials) -> None:
        self._attend_tiles(call, lists.narrow, lists.tables, partials, wide=False)

    def _attend_tiles(
        self, call: hal.AttentionCall, items: torch.Tensor, tables: torch.Tensor, partials: Partials, *, wide: bool
    ) -> None:
        from hal_backends._gpu.kernels.attention import attend

        rows = (self.scheduler.wide if wide else self.scheduler.narrow).rows
        tensors = by_token(call.q), by_token(call.out), call.lse, *cache_operands(call.layer)
        work = items, tables, *partials, self.backend.flags, len(call.q), call.layer.num_blocks
        args = *tensors, call.sinks, call.alibi_slopes, *work, *self._numbers, self.format, self.options

        def grid(tile: Tile) -> tuple[int, ...]:
            return len(items) * self.format.list_heads, -(-rows // tile.rows), -(-self.spec.value_dim // tile.values)

        self.backend.launch_tiled(attend, grid, args, self._tiles[wide, call.q.dtype == torch.float32])

    def _merge(self, call: hal.AttentionCall, merges: torch.Tensor, partials: Partials) -> None:
        from hal_backends._gpu.kernels.merge import merge

        width = min(power_of_two(self.spec.value_dim), 128)
        grid = len(merges) * self.format.list_heads, 1, -(-self.spec.value_dim // width)
        args = by_token(call.out), call.lse, call.sinks, merges, *partials, len(call.q), _MERGED_AT_ONCE, width
        self.backend.runtime.launch(merge, grid, (*args, self.format, self.options), {"num_warps": 8})

    def _score(self, call: hal.AttentionCall, scores: torch.Tensor, lists: Lists) -> None:
        from hal_backends._gpu.kernels.scores import score

        cache, (seqs, _, width) = cache_operands(call.layer), scores.shape
        chosen = None if call.score_queries is None else call.score_queries.view(torch.uint8)
        tensors = (scores, *scores.stride()), by_token(call.q), call.lse, chosen, cache.key, cache.key_scales
        work = lists.spans, lists.tables, self.backend.flags, seqs, width, len(call.q), call.layer.num_blocks
        args = *tensors, call.alibi_slopes, *work, *self._numbers, self.format, self.options
        heads = len(lists.spans) * self.format.list_heads
        turns = -(-_SCORE_PROGRAMS * self.backend.runtime.processors // (seqs * self.spec.num_kv_heads))

        def grid(tile: Tile) -> tuple[int, ...]:
            return heads, max(min(turns, -(-width // tile.keys)), 1)

        # The tile of a lone head: queries are read again for each tile of keys, so few are held at once.
        tile = choose_tile(self.backend.chip, self.format, 1, wide=False, single=call.q.dtype == torch.float32)
        # A whole latent row of each query and key spills registers on Triton 3.6.
        self.backend.launch_tiled(score, grid, args, tile.frugal() if tile.main > 256 else tile)
