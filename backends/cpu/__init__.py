"""Native kernels for x86-64 and aarch64 processors."""

import hal
from hal_backends.cpu._backend import CpuBackend

__all__ = ["CpuBackend"]


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [CpuBackend]
