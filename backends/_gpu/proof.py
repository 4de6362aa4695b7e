"""A kernel must agree with plain torch on its device before it is used. Each verdict lasts as long as the process.

That holds for vendors' libraries, for a subclass's own kernels, `store` and `load`, and in emulation too. `allocate`
and `wrap` prove a write, and a plan proves each kernel that accepts its step. Whatever selects other compiled code,
such as another dtype, a `read`, `select` or another `Variant`, is proved at its first call. A pair of specs is
meant to take under a second beyond compiling. The conformance suite turns them off, to report a kernel's own fault.
"""

import contextvars
import copy
import dataclasses
import functools
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

import hal
from hal_backends._gpu.operands import once_for_each_layer
from hal_backends._proof import attempt, samples
from hal_backends._proof.samples import Variant
from hal_backends._proof.selection_samples import selections

_ADVICE = "Report this, with the output of hal-conformance. HAL_BACKEND=reference is slow but needs no kernel."

_logger = logging.getLogger(__name__)
_lock = threading.RLock()
_records: weakref.WeakKeyDictionary[type, dict[Hashable, "Proofs"]] = weakref.WeakKeyDictionary()

on_trial: contextvars.ContextVar[str | None] = contextvars.ContextVar("on_trial", default=None)
"""The kernel whose samples this thread is running. A hook that is set on an instance calls that, not its copy."""


class _DeclinedError(Exception):
    """The kernel took none of the samples, for the reason given."""


class Proofs:
    """The verdicts on one kind of backend's kernels on one device. Each is None, or says what is wrong.

    A sample runs on a copy of the backend with error flags of its own, and on tensors of its own.
    """

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, str | None] = {}
        self._warned: set[Hashable] = set()

    @staticmethod
    def of(backend: hal.Backend) -> "Proofs":
        return _records.setdefault(type(backend), {}).setdefault((backend.device, backend.arch), Proofs())

    def write(self, backend: Any, name: str, cache: "Cache", dtype: torch.dtype, index: torch.dtype) -> str | None:
        """The verdict on the kernel `name` for writing rows of `dtype` to slots of dtype `index`."""
        if (key := ("write", name, cache.key, dtype, index)) not in self._verdicts:
            self._prove(key, backend, name, cache, lambda twin: _rows(twin, cache, dtype, index, write=True))
        return self._verdicts[key]

    def read(self, backend: Any, name: str, cache: "Cache", index: torch.dtype) -> str | None:
        if (key := ("read", name, cache.key, index)) not in self._verdicts:
            dtype = usual_dtype(cache.spec)
            self._prove(key, backend, name, cache, lambda twin: _rows(twin, cache, dtype, index, write=False))
        return self._verdicts[key]

    def attention(self, backend: Any, proven: "Proven", variant: Variant) -> str | None:
        if (key := (proven.key, variant)) not in self._verdicts:
            self._prove(key, backend, proven.name, proven.cache, lambda twin: proven.compare(twin, variant))
        return self._verdicts[key]

    def select(self, backend: Any, name: str, plan: hal.BasePlan, call: hal.SelectCall) -> str | None:
        cache, mask = cache_of(call.layer), None if call.mask is None else call.mask.dtype
        variant = Variant(call.q.dtype, call.layer.spec.layout, plan.step.device_kv_lens is not None, mask)
        if (key := ("select", name, cache.key, _key_of(plan.attention), variant)) not in self._verdicts:
            self._prove(key, backend, name, cache, lambda twin: _selections(twin, cache, plan.attention, variant))
        return self._verdicts[key]

    def _prove(
        self, key: Hashable, backend: Any, name: str, cache: "Cache", compare: Callable[[Any], str | None]
    ) -> None:
        if backend.runtime.capturing():
            raise hal.HalError(
                f"The {name} kernel must be compared with plain torch before its first call of this kind, "
                "which a graph cannot capture. Run the step once before capturing it."
            )
        with _lock:
            if key in self._verdicts:
                return
            twin = copy.copy(backend)
            twin.isolate()
            trial = on_trial.set(name)
            try:
                with torch.inference_mode():
                    fault = compare(twin)
                if fault and _ADVICE not in fault:
                    fault = f"{fault} {_ADVICE}"
                self._verdicts[key] = fault
            except _DeclinedError as declined:
                fault, self._verdicts[key] = None, str(declined)
            finally:
                on_trial.reset(trial)
            _logger.debug("Compared %s with plain torch: %s", key, self._verdicts[key] or "it agrees")
            if fault and (subject := (name, cache.spec.geometry)) not in self._warned:
                self._warned.add(subject)
                message = f"The {name} kernel of {backend.name} is passed over on {backend.device}. {fault}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)


class Cache:
    """A sample's cache spec, with a key that is quicker to look up."""

    def __init__(self, spec: hal.CacheSpec) -> None:
        self.spec = samples.sample_cache(spec)
        self.key = repr(self.spec)


_cache_for = functools.lru_cache(maxsize=256)(Cache)


@once_for_each_layer
def cache_of(layer: hal.LayerCache) -> Cache:
    return _cache_for(layer.spec)


def usual_dtype(spec: hal.CacheSpec) -> torch.dtype:
    """The dtype of rows and queries that is proved ahead of the first call. Any other is proved when it comes."""
    return spec.storage_dtype if spec.verbatim else torch.bfloat16


class Proven(hal.Kernel[Any, Any]):
    """A kernel for one pair of specs, which also declines whatever it has got wrong in a sample."""

    def __init__(self, kernel: hal.Kernel[Any, Any], spec: hal.CacheSpec, attention: hal.AttentionSpec) -> None:
        self._kernel, self._attention, self.cache = kernel, attention, _cache_for(spec)
        self.name, self.opt_in = kernel.name, kernel.opt_in
        self.key: tuple[object, ...] = type(kernel), kernel.name, self.cache.key, _key_of(attention)

    def unsupported(
        self, spec: hal.CacheSpec, attention: hal.AttentionSpec, capacity: hal.Capacity | None
    ) -> str | None:
        return self._kernel.unsupported(spec, attention, capacity)

    def unsupported_step(self, plan: Any, step: hal.Step) -> str | None:
        if reason := self._kernel.unsupported_step(plan, step):
            return reason
        spec, attention = plan.spec, plan.attention
        dtype = getattr(torch, attention.dtype) if attention.dtype else usual_dtype(spec)
        layout = spec.layout or plan.backend.capabilities.layouts[0]
        variant = Variant(dtype, layout, step.device_kv_lens is not None, torch.bool if attention.mask else None)
        fault: str | None = plan.backend.proofs.attention(plan.backend, self, variant)
        return fault

    def unsupported_call(self, plan: Any, call: hal.AttentionCall) -> str | None:
        if reason := self._kernel.unsupported_call(plan, call):
            return reason
        mask, device_lengths = None if call.mask is None else call.mask.dtype, plan.step.device_kv_lens is not None
        results = call.lse is not None, call.scores is not None
        by_head = call.indices is not None and call.indices.ndim == 3
        variant = Variant(call.q.dtype, call.layer.spec.layout, device_lengths, mask, *results, by_head)
        fault: str | None = plan.backend.proofs.attention(plan.backend, self, variant)
        return fault

    def plan(self, plan: Any, step: hal.Step) -> Any:
        return self._kernel.plan(plan, step)

    def run(self, plan: Any, state: Any, call: hal.AttentionCall) -> None:
        self._kernel.run(plan, state, call)

    def compare(self, twin: Any, variant: Variant) -> str | None:
        """What is wrong with its write, if it has one, or with its attention."""
        twin.kernels, spec = (self._kernel, _Idle()), self.cache.spec
        if self.name in twin.writers():
            cache = _cache_for(dataclasses.replace(spec, layout=variant.layout))
            if fault := twin.proofs.write(twin, self.name, cache, variant.dtype, torch.int64):
                return str(fault)
        declined: list[str] = []

        def attend(batch: samples.Batch) -> str | None:
            plan = type(twin).plan(twin, batch.spec, batch.attention, batch.meta)  # never the original's
            fault = batch.fault(plan)
            if plan.kernel == self.name:
                return fault
            declined.append(plan.passed_over[self.name])
            return None

        count = 0
        for batch in samples.batches(twin.device, spec, self._attention, variant, twin.runtime.least_keys):
            if fault := attempt(twin, batch.name, functools.partial(attend, batch)):
                return fault
            count += 1
        if len(declined) == count:
            raise _DeclinedError(declined[0])
        return None


class _Idle(hal.Kernel[Any, Any]):
    """Takes the samples that a kernel declines, which tells that apart from an error of the kernel's."""

    name = "idle"

    def run(self, plan: Any, state: Any, call: hal.AttentionCall) -> None:
        pass


def _rows(twin: Any, cache: Cache, dtype: torch.dtype, index: torch.dtype, *, write: bool) -> str | None:
    rows = samples.Rows(twin.device, cache.spec, dtype, index, twin.runtime.copied_rows)
    what, compare = ("a write", rows.write_fault) if write else ("a read", rows.read_fault)
    return attempt(twin, what, lambda: compare(twin))


def _selections(twin: Any, cache: Cache, attention: hal.AttentionSpec, variant: Variant) -> str | None:
    def select(batch: samples.Batch) -> str | None:
        return batch.fault(type(twin).plan(twin, batch.spec, batch.attention, batch.meta))

    twin.kernels, served = (_Idle(),), dataclasses.replace(attention, band=None)
    batches = selections(twin.device, cache.spec, served, variant, twin.runtime.least_keys)
    return next(filter(None, (attempt(twin, each.name, functools.partial(select, each)) for each in batches)), None)


@functools.lru_cache(maxsize=256)
def _key_of(attention: hal.AttentionSpec) -> str:
    return repr(samples.sample_attention(attention, 1 << 12))
