"""Intel's detection and tiles."""

import dataclasses
from functools import cached_property

import torch

from hal_backends._gpu.backend import TritonBackend
from hal_backends._gpu.tiles import Chip, Setting
from hal_backends.xpu._ipex import Ipex, IpexPlan, find_ipex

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
    name = "xpu"
    device_type = "xpu"
    plan_class = IpexPlan
    chips = {"xe": _XE}  # noqa: RUF012 (a ClassVar of the base)
    archs = ("xe",)
    default_arch = "xe"
    triton_fix = (
        "Install torch 2.10 or newer for XPU, which brings its own. The stock triton package has no XPU target."
    )
    capabilities = dataclasses.replace(TritonBackend.capabilities, layouts=("NHD",))

    def missing_device(self) -> str | None:
        if not torch.xpu.is_available() or self.device.index >= torch.xpu.device_count():
            return (
                f"torch finds no Intel GPU at {self.device}. "
                "Install Intel's GPU driver, and torch's XPU build as pytorch.org describes."
            )
        return None

    def device_arch(self) -> str:
        return self.default_arch

    def unavailable(self) -> str | None:
        if (reason := super().unavailable()) or self.emulated:
            return reason
        from triton.backends import backends

        return None if "intel" in backends else f"This Triton cannot compile for Intel GPUs. {self.triton_fix}"

    @cached_property
    def ipex(self) -> Ipex | str:
        """IPEX's paged attention, or why it is not used."""
        return find_ipex(self.device)

    def describe(self) -> dict[str, str]:
        if isinstance(self.ipex, str):
            return super().describe() | {"ipex": f"not used: {self.ipex}"}
        return super().describe() | {"kernels": "IPEX where it fits, else Triton", "ipex": self.ipex.version}
