"""Intel's detection and tiles, and its list of kernels."""

import dataclasses

import torch

from hal_backends._gpu.backend import TritonBackend
from hal_backends._gpu.tiled import TritonKernel
from hal_backends._gpu.tiles import Chip, Setting
from hal_backends._gpu.vendors import Library
from hal_backends.xpu._ipex import Ipex, IpexKernel, find_ipex
from hal_backends.xpu._vllm_kernels import VllmKernels

_XE = Chip(
    shared_bytes=64 << 10,
    fp8=("float8_e4m3fn", "float8_e5m2"),
    narrow=Setting(16, 32, 4, 1),
    wide=Setting(64, 32, 8, 2),
    quantised=Setting(64, 32, 8, 1),
    large=Setting(32, 32, 8, 1),
    latent=Setting(16, 16, 8, 1),
)


class XpuBackend(TritonBackend):
    """Intel's GPUs, on the Triton kernels, or on IPEX where that is installed and fits. It has only the NHD layout.

    A plan tries these kernels in order:

    - `vllm-xpu-kernels` (0.1.16) runs only if `HAL_KERNEL` names it. It takes contiguous caches in 16 bits, or in fp8
        with `"layer"` scales, with heads of 64, 96, 128, 192 or 256 and a block size that is a multiple of 16. It takes
        windows. For a shape that its wheel was not built for, it warns and computes slowly in torch.
    - `ipex` (XPU builds 2.8 to 2.10, of a project that is archived) takes causal attention on contiguous 16-bit caches,
        with heads of 64 or 128 and a block size that is a multiple of 64. It takes windows and a softcap.
    - `triton` takes everything that the backend declares.

    Neither library gives the LSE or key scores, or gets a `capacity`, sinks, ALiBi, per-head paging, `value_dtype`,
    `rotate`, or any mask rule but a window. They check no block id, so they get only tables and lengths that are on the
    host. They read whole blocks, so if a NaN reaches their output, Triton computes the step again.

    Attributes:
        chips: The tile sizes, shared memory and fp8 formats of each known chip, by its name.
        default_arch: The chip that the backend assumes when there is no device.
        triton_fix: A sentence that says how to install Triton for these GPUs.
    """

    name = "xpu"
    device_type = "xpu"
    chips = {"xe": _XE}  # noqa: RUF012 (a ClassVar of the base)
    archs = ("xe",)
    default_arch = "xe"
    triton_fix = (
        "Install torch 2.10 or newer for XPU, which brings its own. The stock triton package has no XPU target."
    )
    capabilities = dataclasses.replace(TritonBackend.capabilities, layouts=("NHD",))

    def __init__(self, device: str | torch.device | None = None, arch: str | None = None) -> None:
        super().__init__(device, arch)
        self._ipex = Library(lambda: find_ipex(self.device))
        self.kernels = VllmKernels(), IpexKernel(self._ipex), TritonKernel()

    def missing_device(self) -> str | None:
        """Returns why `device` is not an Intel GPU and how to mend that, or None if it is one."""
        if not torch.xpu.is_available() or self.device.index >= torch.xpu.device_count():
            return (
                f"torch finds no Intel GPU at {self.device}. "
                "Install Intel's GPU driver, and torch's XPU build as pytorch.org describes."
            )
        return None

    def device_arch(self) -> str:
        """Returns `xe`, since all of Intel's GPUs share one set of tiles."""
        return self.default_arch

    def unavailable(self) -> str | None:
        if (reason := super().unavailable()) or self.emulated:
            return reason
        from triton.backends import backends

        return None if "intel" in backends else f"This Triton cannot compile for Intel GPUs. {self.triton_fix}"

    @property
    def ipex(self) -> Ipex | None:
        """IPEX's paged attention, or None if it cannot be used."""
        return self._ipex.found

    def describe(self) -> dict[str, str]:
        if self.ipex is None:
            return super().describe() | {"ipex": f"not used: {self._ipex.why_missing}"}
        return super().describe() | {"kernels": "IPEX where it fits, else Triton", "ipex": self.ipex.version}
