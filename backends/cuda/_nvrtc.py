"""Compiles the CUDA C++ kernels with NVRTC, and launches them through CuPy."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

import hal
from hal_backends._gpu.backend import release
from hal_backends._gpu.runtime import Runtime
from hal_backends.cuda._kernels import SOURCES, THREADS, Kernel, Launch


def cupy_problem(arch: str) -> str | None:
    """Why CuPy cannot run kernels on `arch` here, or None if it can."""
    try:
        import cupy
    except ImportError:
        return 'CuPy is missing: pip install ".[cuda]" in kv-hal\'s folder brings it'
    try:
        if release(cupy) < (14, 0):
            return f"CuPy {cupy.__version__} is older than 14"
        cupy.cuda.runtime.getDeviceCount()  # raises if the driver is older than CuPy's CUDA
        if int(arch.removeprefix("sm_")) not in cupy.cuda.nvrtc.getSupportedArchs():
            return f"this NVRTC cannot compile for {arch}"
    except Exception as error:
        return f"CuPy cannot use this driver or find NVRTC ({error})"
    return None


@functools.cache
def compile_kernel(kernel: Kernel, arch: str) -> bytes:
    """The cubin. It needs no GPU, and no header but its own."""
    from cupy.cuda import nvrtc

    headers = sorted(SOURCES.glob("*.cuh"))
    source = SOURCES / f"{kernel.name}.cu"
    program = nvrtc.createProgram(
        source.read_text(), source.name, [h.read_bytes() for h in headers], [h.name.encode() for h in headers]
    )
    try:
        nvrtc.compileProgram(program, [f"-arch={arch}", "-std=c++17", *(f"-D{define}" for define in kernel.defines)])
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops its last byte, as if it ended a string
    except nvrtc.NVRTCError as error:
        raise hal.UnavailableError(
            f"NVRTC failed on {source.name} for {arch}: {nvrtc.getProgramLog(program)} "
            "Install an NVRTC that matches CuPy, or uninstall CuPy to run on Triton alone."
        ) from error
    finally:
        nvrtc.destroyProgram(program)


@functools.cache
def _loaded(kernel: Kernel, arch: str, device_index: int) -> Any:
    """The function on the current device, which is `device_index`. It is never unloaded: a graph may hold it."""
    import cupy

    module = cupy.cuda.Module()
    module.load(compile_kernel(kernel, arch))
    return module.get_function(f"hal_{kernel.name}")


class CupyLauncher:
    def __init__(self, runtime: Runtime, arch: str) -> None:
        self._runtime, self._arch = runtime, arch

    def launch(self, launch: Launch) -> None:
        import cupy

        # CuPy follows the thread's current device. Its own guard would leave a context on the previous one.
        with self._runtime.selected():
            function = _loaded(launch.kernel, self._arch, self._runtime.device.index)
            handle = self._runtime.stream().cuda_stream
            # Older torch streams lack the protocol.
            stream = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
            by_value = np.frombuffer(launch.args, dtype=f"V{len(launch.args)}")
            function((launch.blocks,), (THREADS,), (by_value,), stream=stream)

    def describe(self) -> dict[str, str]:
        import cupy

        return {"cupy": cupy.__version__, "nvrtc": "{}.{}".format(*cupy.cuda.nvrtc.getVersion())}
