"""NVIDIA's detection and tiles, and the choice between CUDA C++ and Triton."""

from dataclasses import replace
from functools import cached_property
from typing import Self

import torch

import hal
from hal_backends._gpu.backend import TritonBackend
from hal_backends._gpu.buffers import Lists
from hal_backends._gpu.plan import Partials, TritonPlan
from hal_backends._gpu.tiles import Chip, Setting
from hal_backends.cuda import _kernels
from hal_backends.cuda._nvrtc import CupyLauncher, cupy_problem

_FP8 = "float8_e4m3fn", "float8_e5m2"

_AMPERE = Chip(
    shared_bytes=163 << 10,
    fp8=("float8_e5m2",),
    narrow=Setting(16, 64, 4, 3),
    wide=Setting(128, 32, 8, 3),
    quantised=Setting(128, 16, 8, 3),
    large=Setting(64, 32, 8, 2),
    latent=Setting(32, 32, 8, 2),
    options={"maxnreg": 255},  # or ptxas spills to fit one more block
)
_SMALL = replace(_AMPERE, shared_bytes=99 << 10, fp8=_FP8, latent=Setting(16, 32, 8, 2))
_HOPPER = replace(
    _AMPERE,
    shared_bytes=227 << 10,
    fp8=_FP8,
    wide=Setting(128, 64, 8, 3),
    quantised=Setting(128, 64, 8, 3),
    latent=Setting(32, 32, 8, 3),
)
_BLACKWELL = replace(_HOPPER, wide=_AMPERE.wide, quantised=_AMPERE.wide)
_CHIPS = {
    "sm_80": _AMPERE,
    "sm_86": replace(_SMALL, fp8=_AMPERE.fp8),
    "sm_87": _AMPERE,
    "sm_89": _SMALL,
    "sm_90": _HOPPER,
    "sm_100": _BLACKWELL,
    "sm_103": _BLACKWELL,
    "sm_120": _SMALL,
    "sm_121": _SMALL,
}


class CudaPlan(TritonPlan):
    backend: "CudaBackend"

    def decode(self, call: hal.AttentionCall, lists: Lists, partials: Partials) -> None:
        launcher = self.backend.launcher
        if isinstance(launcher, str) or not _kernels.can_decode(self, call):
            super().decode(call, lists, partials)
        else:
            launcher.launch(_kernels.decode(self, call, lists, partials))


class CudaBackend(TritonBackend):
    name = "cuda"
    device_type = "cuda"
    plan_class = CudaPlan
    chips = _CHIPS
    archs = tuple(_CHIPS)
    default_arch = "sm_90"
    triton_fix = 'Install the extra: pip install ".[cuda]" in kv-hal\'s folder.'
    capabilities = replace(TritonBackend.capabilities, sends_from_device=True)

    def missing_device(self) -> str | None:
        if hasattr(torch, "corex"):
            return "This torch drives an Iluvatar GPU, which only presents as CUDA. Use the iluvatar backend."
        if torch.version.hip:
            return "This torch drives an AMD GPU, which only presents as CUDA. Use the rocm backend."
        if not torch.version.cuda:
            return f"This torch is not built for CUDA. Install torch's CUDA build. {self.triton_fix}"
        if not torch.cuda.is_available() or self.device.index >= torch.cuda.device_count():
            return (
                f"torch finds no NVIDIA GPU at {self.device}. "
                "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
            )
        return None

    def device_arch(self) -> str:
        return "sm_{}{}".format(*torch.cuda.get_device_capability(self.device))

    def chip_of(self, arch: str) -> Chip | None:
        """A chip newer than the table gets the settings that ask least of it."""
        return self.chips.get(arch, _SMALL if int(arch.removeprefix("sm_")) > 90 else None)

    @cached_property
    def launcher(self) -> _kernels.Launcher | str:
        """What runs the CUDA C++ kernels, or why nothing can."""
        return cupy_problem(self.arch) or CupyLauncher(self.runtime, self.arch)

    def describe(self) -> dict[str, str]:
        if isinstance(self.launcher, str):
            return super().describe() | {"kernels": f"Triton alone, as {self.launcher}"}
        kernels = "CUDA C++ for decode and write, Triton for the rest"
        return super().describe() | {"kernels": kernels} | self.launcher.describe()

    @classmethod
    def emulator(cls, arch: str | None = None) -> Self:
        from hal_backends.cuda._host import HostLauncher

        backend = super().emulator(arch)
        backend.launcher = HostLauncher()
        return backend

    def write_rows(
        self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor, scanned: int
    ) -> None:
        if isinstance(self.launcher, str) or not _kernels.can_write(layer, key, value):
            super().write_rows(layer, key, value, slots, scanned)
        else:
            self.launcher.launch(_kernels.write(layer, key, value, slots, scanned, self.flags))
