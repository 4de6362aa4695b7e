"""Finds a vendor's optional library, chooses the work that it may take, and checks its output."""

import functools
import re
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

import hal
from hal_backends._gpu.plan import GpuPlan, Uploaded
from hal_backends._gpu.runtime import StreamOrder
from hal_backends._gpu.tiled import TiledRun

_Found = TypeVar("_Found")
_DENSE_ENTRIES = 1 << 20  # a dense table of up to this many is never too wasteful
_DENSE_WASTE = 16


class Library(Generic[_Found]):
    """Something optional, which is looked for once, when it is first needed."""

    def __init__(self, find: Callable[[], _Found]) -> None:
        """`find` raises a `hal.UnavailableError` that says why there is none."""
        self._find = find

    @functools.cached_property
    def why_missing(self) -> str | None:
        try:
            self._thing = self._find()
        except hal.UnavailableError as error:
            return str(error)
        return None

    @property
    def found(self) -> _Found | None:
        return None if self.why_missing else self._thing

    def require(self) -> _Found:
        if self.why_missing:
            raise hal.UnavailableError(self.why_missing)
        return self._thing


def release(module: Any) -> tuple[int, ...]:
    """A library's major and minor version."""
    return tuple(map(int, re.findall(r"\d+", module.__version__)[:2]))


def first_reason(*checks: tuple[object, str]) -> str | None:
    """Of (condition, reason) pairs, the first reason whose condition holds."""
    return next((reason for condition, reason in checks if condition), None)


def rule_in_use(attention: hal.AttentionSpec) -> str | None:
    """Why a kernel that knows only causality and windows must refuse this attention, or None."""
    rules = [name for name in ("chunk", "key_ranges", "mask", "top_k") if getattr(attention, name)]
    return f"It has no {' or '.join(rules)}." if rules else None


def spec_beyond_vendors(spec: hal.CacheSpec, attention: hal.AttentionSpec, capacity: hal.Capacity | None) -> str | None:
    """Why no vendor's library may take these specs, or None."""
    return rule_in_use(attention) or first_reason(
        (capacity, "It takes lengths by value, which a replayed graph could not update, so it has no capacity."),
        (spec.per_head, "It has no per-head paging."),
        (spec.value_dtype or spec.rotate, "It has no value_dtype or rotate."),
        (attention.alibi, "It takes no ALiBi slopes."),
        (attention.scale is not None and attention.scale <= 0, "It needs a positive scale."),
    )


def step_beyond_vendors(step: hal.Step) -> str | None:
    """Why no vendor's library may take this step, or None."""
    q_lens, kv_lens = step.q_lens.numpy(), step.kv_lens.numpy().ravel()
    return first_reason(
        (step.device_kv_lens is not None, "It needs the lengths on the host."),
        (
            not ((q_lens > 0) & (kv_lens >= q_lens)).all(),
            "It needs a query in each sequence, and a key for each query.",
        ),
        (step.blocks_needed == 0, "It bounds no block id, so it needs tables on the host, where they are checked."),
        (kv_lens.sum(dtype=np.int64) >= 2**31, "It counts keys in 32 bits."),
    )


def call_beyond_vendors(call: hal.AttentionCall, alignment: int) -> str | None:
    """Why no vendor's library may take this run, or None. Every row must start on `alignment` bytes."""
    tensors = call.q, call.out, *call.layer.block_tensors().values()
    offsets = [n for t in tensors for n in (t.data_ptr(), *(stride * t.element_size() for stride in t.stride()[:-1]))]
    return first_reason(
        (call.scores is not None, "It gives no key scores."),
        (any(offset % alignment for offset in offsets), f"It needs every row to start on {alignment} bytes."),
        (any(_span(tensor) >= 2**31 for tensor in tensors), "Some of its offsets are 32 bits wide."),
    )


def _span(tensor: torch.Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class DenseBatch(NamedTuple):
    """A step's int32 tensors on the device, as FlashAttention takes them, and the Triton kernels' work lists."""

    q_starts: torch.Tensor
    keys: torch.Tensor
    """Each sequence's length, or their running sum from 0."""
    tables: torch.Tensor
    most_queries: int
    most_keys: int
    left_window: int
    """The keys before its own that a query sees, or -1 for all."""
    order: StreamOrder
    uploaded: Uploaded

    @staticmethod
    def why_not(plan: GpuPlan, step: hal.Step) -> str | None:
        entries = len(step.q_lens) * step.max_kv_len // plan.spec.block_size
        if entries > max(_DENSE_ENTRIES, _DENSE_WASTE * len(step.block_ids)):
            return "It needs dense block tables, which for these lengths would be nearly all padding."
        return step_beyond_vendors(step)

    @classmethod
    def upload(cls, plan: GpuPlan, step: hal.Step, *, cumulative_keys: bool = False) -> "DenseBatch":
        plan.refuse_capture()
        runtime, window, order = plan.gpu.runtime, plan.attention.window, StreamOrder(plan.gpu.runtime)
        q_lens, kv_lens = step.q_lens.numpy(), step.kv_lens.numpy().ravel()
        keys = np.cumsum([0, *kv_lens]) if cumulative_keys else kv_lens
        parts = step.block_tables.numpy().ravel(), np.cumsum([0, *q_lens]), keys
        staged = runtime.staging(sum(map(len, parts)), torch.int32)
        np.concatenate(parts, out=staged.numpy(), casting="same_kind")
        tables, q_starts, lengths = staged.to(runtime.device, non_blocking=True).split([len(part) for part in parts])
        order.after_write()
        left_window = window - 1 if window and window < step.max_kv_len else -1
        tables = tables.view(len(q_lens), -1)
        return cls(q_starts, lengths, tables, int(q_lens.max()), step.max_kv_len, left_window, order, plan.upload(step))

    def attend(
        self, plan: GpuPlan, call: hal.AttentionCall, compute: Callable[[torch.Tensor, torch.Tensor], object]
    ) -> None:
        """Calls `compute` with a contiguous q and out, in a library that reads whole blocks."""
        runtime, work = plan.gpu.runtime, plan.work_for(self.uploaded, call)
        if not runtime.capturing():
            self.order.before_read(self.tables)
        with runtime.selected(), torch.inference_mode():
            out = call.out.contiguous()
            compute(call.q.detach().contiguous(), out)
            if out is not call.out:
                call.out.copy_(out)
            redo_if_spoilt(TiledRun(plan, call, *work))


def redo_if_spoilt(run: TiledRun) -> None:
    """Computes the step again with the Triton kernels if a library's output is not finite.

    A library that reads slots which no query sees lets a NaN in one reach its output. If the output is finite, the work
    lists are multiplied by 0 on the device, so the kernels do nothing and the host need not wait to find out.
    """
    spoilt = ~run.call.out.isfinite().all()
    narrow, wide, merges = (records * spoilt for records in run.lists[:3])
    run.lists = run.lists._replace(narrow=narrow, wide=wide, merges=merges)
    run.launch()
