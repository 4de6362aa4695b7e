"""What the cpu backend declares, and how it writes and reads rows."""

import platform
from typing import Any

import torch

import hal
from hal_backends.cpu import _native
from hal_backends.cpu._kernel import CpuPlan, NativeKernel
from hal_backends.cpu._layers import FORMATS, NO_STRIDES, address, addresses
from hal_backends.cpu._paths import Paths


class CpuBackend(hal.Backend):
    """Reads blocks in place, on torch's threads. `isa`, or else HAL_CPU_ISA, forces an instruction set.

    A run whose only options are `write` and `out` is one native call, which checks the tensors itself. That needs a
    torch with DLPack's C exchange API, which 2.8 lacks. Any other run is checked in Python, and gives the same bits.

    Sequences that begin with the same blocks share the reads of them, which changes no bit. That applies to those with
    fewer than 32 queries for each KV head, or fewer than 16 where `amx` multiplies in tiles. It does not apply with a
    mask or `top_k`, or between sequences whose windows or chunks begin at different keys.

    `amx` and the sets with `bf16` in their names differ from the next only for bfloat16 queries. `amx` is passed over
    if Linux declines its tiles. A set that has run only in emulation is compared with plain torch at the first write,
    plan or `select` of each kind, and the verdict lasts for the process. `describe`, and so `hal backends`, tries every
    format at one size. `hal-conformance` turns these proofs off, so it tests the set that its report names.
    """

    name = "cpu"
    priority = 10
    device_type = "cpu"
    plan_class = CpuPlan
    proves_kernels = True
    capabilities = hal.Capabilities(
        dtypes=tuple(_native.Format.__members__),
        layouts=("HND", "NHD"),
        head_dim_multiple=8,
        max_head_dim=576,
        mla=True,
        value_head_dim=True,
        per_head=True,
        strided=True,
        non_causal=True,
        window=True,
        softcap=True,
        sinks=True,
        alibi=True,
        lse=True,
        scores=True,
        batch_invariant=True,
        sends_from_device=True,
        chunk=True,
        key_ranges=True,
        mask=True,
        top_k=True,
        head_indices=True,
        select=True,
        head_scales=True,
        copies_views=True,
        value_dtype=True,
        rotate=True,
    )

    def __init__(
        self, device: str | torch.device | None = None, arch: str | None = None, *, isa: str | None = None
    ) -> None:
        super().__init__(device, arch)
        self._paths = Paths(isa, _without_proofs)
        self.kernels = (NativeKernel(self._paths, _has_own_hooks),)

    def unavailable(self) -> str | None:
        return self._paths.unavailable() or super().unavailable()

    def describe(self) -> dict[str, str]:
        facts = self._paths.describe(self.proves_kernels)
        device = "emulated" if hasattr(_native, "emulated") else _processor()
        return {"device": device, **facts, "threads": str(torch.get_num_threads()), **super().describe()}

    def check_slots(self, layer: hal.LayerCache, slots: torch.Tensor) -> torch.Tensor:
        """The native module checks its own copy of them."""
        return (slots if slots.is_cpu else slots.cpu()).contiguous()

    def store(self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor) -> None:
        self._copy_rows(True, layer, slots, key, value)

    def load(self, layer: hal.LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None) -> None:
        self._copy_rows(False, layer, slots, key, value)

    def _copy_rows(
        self, inward: bool, layer: hal.LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None
    ) -> None:
        self._paths.choose(self.proves_kernels, "rows", layer.spec)[layer].copy_rows(
            inward,
            addresses(layer),
            slots.data_ptr(),
            slots.dtype is torch.int64,
            slots.numel(),
            FORMATS[key.dtype],
            key.data_ptr(),
            key.stride(),
            address(value),
            NO_STRIDES if value is None else value.stride(),
            torch.get_num_threads(),
        )


def _without_proofs(isa: str) -> CpuBackend:
    backend = CpuBackend(isa=isa)
    backend.proves_kernels = False
    return backend


def _hooks(backend: Any, plan: Any, kernel: Any) -> list[object]:
    writing = backend.write, backend.check_slots, backend.store
    methods = *writing, plan.update, plan.schedule, plan.run, plan.attend, kernel.plan, kernel.run
    return [getattr(method, "__func__", method) for method in methods]


_OWN_HOOKS = _hooks(CpuBackend, CpuPlan, NativeKernel)


def _has_own_hooks(plan: hal.BasePlan, kernel: NativeKernel) -> bool:
    """The shortcut does the work of these methods, so it would pass by a plugin that has replaced one."""
    return _hooks(plan.backend, plan, kernel) == _OWN_HOOKS


def _processor() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()
