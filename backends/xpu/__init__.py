"""Intel GPUs, on the Triton kernels, and on IPEX's paged attention where that is installed and fits."""

import hal
from hal_backends.xpu._backend import XpuBackend

__all__ = ["XpuBackend"]


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [XpuBackend]
