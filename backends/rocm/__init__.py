"""AMD GPUs, on the Triton kernels."""

import hal
from hal_backends.rocm._backend import RocmBackend

__all__ = ["RocmBackend"]


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [RocmBackend]
