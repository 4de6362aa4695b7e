"""NVIDIA's detection and tiles, and its list of kernels."""

from dataclasses import replace

import torch

import hal
from hal_backends._gpu.backend import TritonBackend
from hal_backends._gpu.tiled import TritonKernel
from hal_backends._gpu.tiles import Chip, Setting
from hal_backends._gpu.vendors import Library
from hal_backends.cuda import _launches
from hal_backends.cuda._decode import CudaDecode
from hal_backends.cuda._flashinfer import FlashInfer
from hal_backends.cuda._nvrtc import find_cupy

_FP8 = "float8_e4m3fn", "float8_e5m2"

_AMPERE = Chip(
    shared_bytes=163 << 10,
    fp8=("float8_e5m2",),
    narrow=Setting(16, 64, 4, 5),
    wide=Setting(128, 32, 8, 5),
    quantised=Setting(128, 16, 8, 5),
    large=Setting(64, 32, 8, 5),
    latent=Setting(32, 32, 8, 5),
    options={"maxnreg": 255},  # or ptxas spills to fit one more block
)
_SMALL = replace(_AMPERE, shared_bytes=99 << 10, fp8=_FP8, large=Setting(64, 32, 8, 2), latent=Setting(16, 32, 8, 2))
_HOPPER = replace(
    _AMPERE,
    shared_bytes=227 << 10,
    fp8=_FP8,
    wide=Setting(128, 64, 8, 5),
    quantised=Setting(128, 64, 8, 5),
    latent=Setting(64, 32, 8, 5),
)
_BLACKWELL = replace(_HOPPER, wide=_AMPERE.wide, quantised=_AMPERE.wide, latent=_AMPERE.latent)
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


class CudaBackend(TritonBackend):
    """NVIDIA's GPUs from sm_80 on. It decodes and writes in CUDA C++ if it finds CuPy, and uses Triton otherwise.

    A plan tries these kernels in order. Only the last has `value_dtype`, `rotate`, `chunk`, `key_ranges`, `mask`,
    `top_k` and `select`.

    - `flashinfer` (0.6 or 0.7) runs only if `HAL_KERNEL` names it. It takes 16-bit caches with heads of 64, 128 or 256,
        or MLA rows of 512 + 64. It gives the LSE, and takes windows and a softcap except with MLA. It checks no block
        id, so it gets only tables and lengths that are on the host. It never gets a `capacity`, sinks, ALiBi, key
        scores or per-head paging. If a NaN just behind a window reaches its output, Triton computes the step again.
    - `cuda-cpp` takes sequences with few 16-bit queries, and leaves the step's others to Triton. Heads may be up to 128
        wide and query groups up to 16, and rows must be aligned to 16 bytes. It reads 16-bit caches, int8 and the
        chip's own e4m3fn and e5m2, but not MLA. It also writes aligned rows of plain floats, integers, e4m3fn or e5m2.
        NVRTC compiles it, and CuPy launches it on torch's current stream.
    - `triton` takes everything that the backend declares.

    Attributes:
        chips: The tile sizes, shared memory and fp8 formats of each known chip, by its name.
        default_arch: The chip that the backend assumes when there is no device.
        triton_fix: A sentence that says how to install Triton for these GPUs.
    """

    name = "cuda"
    device_type = "cuda"
    chips = _CHIPS
    archs = tuple(_CHIPS)
    default_arch = "sm_90"
    triton_fix = "Run `pip install 'triton>=3.6' 'cupy-cuda13x>=14' 'nvidia-cuda-nvrtc>=13,<14'`."
    capabilities = replace(TritonBackend.capabilities, sends_from_device=True)

    def __init__(self, device: str | torch.device | None = None, arch: str | None = None) -> None:
        super().__init__(device, arch)
        self._launcher = Library(self._find_launcher)
        if self.emulated:
            self._launcher.require()  # or the Triton kernels would pass for the CUDA C++
        self.kernels = FlashInfer(), CudaDecode(self._launcher, self.chip.fp8), TritonKernel()

    def missing_device(self) -> str | None:
        """Returns why `device` is not an NVIDIA GPU and how to mend that, or None if it is one."""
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
        """Returns the name of the device's chip, such as `sm_90`."""
        return "sm_{}{}".format(*torch.cuda.get_device_capability(self.device))

    def chip_of(self, arch: str) -> Chip | None:
        """Returns the settings for the chip that `arch` names. One newer than the table gets the most modest ones."""
        return self.chips.get(arch, _SMALL if int(arch.removeprefix("sm_")) > 90 else None)

    @property
    def launcher(self) -> _launches.Launcher | None:
        """What launches the CUDA C++ kernels, or None if CuPy cannot be used."""
        return self._launcher.found

    def describe(self) -> dict[str, str]:
        if self.launcher is None:
            return super().describe() | {"kernels": f"Triton alone, as {self._launcher.why_missing}"}
        kernels = "CUDA C++ for decode and write, Triton for the rest"
        return super().describe() | {"kernels": kernels} | self.launcher.describe()

    def writers(self) -> tuple[str, ...]:
        """Returns the names of the kernels that can write, in the order in which `write_rows` tries them."""
        return (CudaDecode.name, *super().writers()) if self.launcher else super().writers()

    def write_fault(self, name: str, layer: hal.LayerCache, dtype: torch.dtype, index: torch.dtype) -> str | None:
        """Returns why the kernel `name` may not write rows of `dtype` to slots of dtype `index`, or None if it may."""
        unknown = name == CudaDecode.name and _launches.unknown_format(layer.spec)
        return unknown or super().write_fault(name, layer, dtype, index)

    def write_rows(
        self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor, scanned: int
    ) -> None:
        """Launches the CUDA C++ kernel that does the work of `store`, or the Triton one where that cannot serve."""
        launcher = self._launcher.found
        usable = launcher and not self.write_fault(CudaDecode.name, layer, key.dtype, slots.dtype)
        if launcher and usable and (launch := _launches.write(layer, key, value, slots, scanned, self.flags)):
            launcher.launch(launch)
        else:
            super().write_rows(layer, key, value, slots, scanned)

    def _find_launcher(self) -> _launches.Launcher:
        if self.emulated:
            from hal_backends.cuda._host import HostLauncher

            return HostLauncher()
        return find_cupy(self.runtime, self.arch)
