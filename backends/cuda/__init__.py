"""NVIDIA GPUs: CUDA C++ for decode and the cache write, and the Triton kernels for the rest."""

import hal
from hal_backends.cuda._backend import CudaBackend

__all__ = ["CudaBackend"]


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [CudaBackend]
