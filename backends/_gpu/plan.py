"""What the kernels of a GPU plan share: its constants, its step's work on the device, and the rules of graphs."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

import hal
from hal_backends._arithmetic import cdiv
from hal_backends._gpu.buffers import Buffers, Lists
from hal_backends._gpu.layouts import CacheShape, Options
from hal_backends._gpu.proof import Proven, usual_dtype
from hal_backends._gpu.runtime import Runtime, triton_kernels
from hal_backends._gpu.schedule import Scheduler, Sizes, Tiling
from hal_backends._gpu.tiles import Chip, Tile, attention_tiles

_DECODE_PROGRAMS = 4  # for each processor: about two waves, so that a ragged tail is short
_SETTLED_AT_ONCE = 128


class Gpu(Protocol):
    """What kernels need of their backend."""

    chip: Chip
    runtime: Runtime

    @property
    def flags(self) -> torch.Tensor: ...

    def watch_flags(self) -> None: ...

    def require_select(self, plan: hal.BasePlan, call: hal.SelectCall) -> None: ...

    def launch_tiled(
        self, kernel: Any, grid: Callable[[Tile], tuple[int, ...]], args: tuple[object, ...], tile: Tile
    ) -> None: ...


class Uploaded(NamedTuple):
    """A step's work on the device."""

    step: hal.Step
    sizes: Sizes
    buffers: Buffers


class GpuPlan(hal.BasePlan):
    bounds_block_ids = True

    def __init__(
        self, backend: Any, spec: hal.CacheSpec, attention: hal.AttentionSpec, capacity: hal.Capacity | None = None
    ) -> None:
        super().__init__(backend, spec, attention, capacity)
        self.gpu: Gpu = backend
        if backend.proves_kernels:
            served = dataclasses.replace(attention, band=None)  # kernels see only the key ranges that it gives
            self.kernels = [Proven(kernel, spec, served) for kernel in self.kernels]
        self.format, self.options = CacheShape.of(spec), Options.of(spec, attention)
        rules = attention.window or 0, attention.chunk or 0, attention.top_k or 0
        self.constants = spec.block_size, float(self.scale), float(attention.softcap or 1.0), *rules
        """The arguments of the kernels that compute logits, before their compile-time ones."""
        runtime, heads, usual = self.gpu.runtime, self.format.list_heads, usual_dtype(spec)
        self.tiles = attention_tiles(self.gpu.chip, self.format, self.options)
        self.no_partials = torch.empty(1, dtype=torch.float32, device=runtime.device)
        self.scheduler = Scheduler(
            attention,
            self.options.group,
            spec.num_kv_heads // heads,
            Tiling(
                self.tiles[False, usual].rows, cdiv(_DECODE_PROGRAMS * runtime.processors, heads), runtime.least_keys
            ),
            Tiling(self.tiles[True, usual].rows, cdiv(runtime.processors, heads), 4 * runtime.least_keys),
        )
        self._uploaded: Uploaded | None = None
        self._kept_buffers: Buffers | None = None
        self._planning_stream = 0
        self._capturing = self._captured = False
        self._rehearsed: set[tuple[object, ...]] = set()

    def update(self, meta: hal.ForwardMeta) -> None:
        self.refuse_capture()
        if self._captured and self.capacity is None:
            raise hal.HalError(
                "A graph holds this plan's buffers, which an update would move. Plan with capacity= before capturing."
            )
        self.gpu.watch_flags()
        super().update(meta)
        self._planning_stream = self.gpu.runtime.stream_handle()

    def on_planning_stream(self) -> bool:
        return self.gpu.runtime.stream_handle() == self._planning_stream

    def refuse_capture(self) -> None:
        self.gpu.runtime.refuse_capture("Planning", "Plan before the capture, and update between replays.")

    def attend(self, call: hal.AttentionCall) -> None:
        self._note_capture()
        super().attend(call)

    def _note_capture(self) -> None:
        self._capturing = self.gpu.runtime.capturing()
        self._captured |= self._capturing

    def upload(self, step: hal.Step) -> Uploaded:
        """Schedules `step` and queues its work lists for the device, once however many kernels ask."""
        if self._uploaded is None or self._uploaded.step is not step:
            self.refuse_capture()
            work = self.scheduler.work(step)
            buffers = self._buffers_for(step, work.sizes)
            self._uploaded = None  # if Ctrl-C lands below, the buffers hold neither step
            with buffers.uploading(work, step):
                if step.device_kv_lens is not None:
                    self._settle(buffers.lists, work.sizes, step.device_kv_lens)
            self._uploaded = Uploaded(step, work.sizes, buffers)
        return self._uploaded

    def work_for(self, uploaded: Uploaded, call: hal.AttentionCall) -> tuple[Lists, Sizes]:
        """The work lists, ready on the current stream, and how many records of each the grids must cover.

        A graph's grids must cover any step that fits its q. The first call of each kind uses them too, so that it
        compiles every kernel that the capture will need. Any other call launches only its own step's work.
        """
        sizes = uploaded.sizes
        if not self._capturing:
            uploaded.buffers.await_upload()
        if self.capacity is not None:
            kind = call.q.dtype, call.lse is None, call.scores is None, call.indices is not None and call.indices.ndim
            if self._capturing or kind not in self._rehearsed:
                self._rehearsed.add(kind)
                sizes = self.scheduler.most(self.capacity, len(call.q))
        return uploaded.buffers.lists, sizes

    def _buffers_for(self, step: hal.Step, sizes: Sizes) -> Buffers:
        runtime, capacity, ranged = self.gpu.runtime, self.capacity, self.attention.key_ranges
        if capacity is None:
            return Buffers(runtime, sizes, ranged * step.tokens, len(step.block_ids))
        if self._kept_buffers is None:
            sizes = self.scheduler.most(capacity, capacity.tokens)
            block_ids = sizes.spans * cdiv(capacity.kv_len, self.spec.block_size)
            self._kept_buffers = Buffers(runtime, sizes, ranged * capacity.tokens, block_ids)
        return self._kept_buffers

    def _settle(self, lists: Lists, sizes: Sizes, lengths: torch.Tensor) -> None:
        over_keys = not self.options.top_k
        shared = lengths.contiguous(), self.gpu.flags, self.attention.chunk or 0
        for items, count, counts_keys in (
            (lists.narrow, sizes.narrow, over_keys),
            (lists.wide, sizes.wide, over_keys),
            (lists.spans, sizes.spans, True),
        ):
            if count:
                grid = (cdiv(count, _SETTLED_AT_ONCE),)
                self.gpu.runtime.launch(
                    triton_kernels().settle, grid, (items, *shared, counts_keys, _SETTLED_AT_ONCE), {}
                )
