"""Compiles the CUDA C++ kernels with NVRTC, and launches them through CuPy."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

import hal
from hal_backends._gpu.runtime import Runtime
from hal_backends._gpu.vendors import release
from hal_backends.cuda._launches import SOURCES, THREADS, Launch, Program


def _require_cupy(arch: str) -> None:
    try:
        import cupy
    except ImportError:
        raise hal.UnavailableError(
            "CuPy is missing. Run `pip install 'cupy-cuda13x>=14' 'nvidia-cuda-nvrtc>=13,<14'`."
        ) from None
    if release(cupy) < (14, 0):
        raise hal.UnavailableError(f"CuPy {cupy.__version__} is older than 14.")
    try:
        cupy.cuda.runtime.getDeviceCount()  # raises if the driver is older than CuPy's CUDA
        supported = cupy.cuda.nvrtc.getSupportedArchs()
    except Exception as error:
        raise hal.UnavailableError(f"CuPy cannot use this driver or find NVRTC ({error}).") from error
    if int(arch.removeprefix("sm_")) not in supported:
        raise hal.UnavailableError(f"NVRTC cannot compile for {arch}.")


@functools.cache
def compile_program(program: Program, arch: str) -> bytes:
    """The cubin. It needs no GPU, and no header but its own."""
    from cupy.cuda import nvrtc

    headers = sorted(SOURCES.glob("*.cuh"))
    source = SOURCES / f"{program.name}.cu"
    unit = nvrtc.createProgram(
        source.read_text(), source.name, [h.read_bytes() for h in headers], [h.name.encode() for h in headers]
    )
    try:
        nvrtc.compileProgram(unit, [f"-arch={arch}", "-std=c++17", *(f"-D{define}" for define in program.defines)])
        return bytes(nvrtc.getCUBIN(unit)) + b"\0"  # CuPy drops its last byte, as if it ended a string
    except nvrtc.NVRTCError as error:
        raise hal.UnavailableError(
            f"NVRTC failed on {source.name} for {arch}: {nvrtc.getProgramLog(unit)} "
            "Install an NVRTC that matches CuPy, or uninstall CuPy to run on Triton alone."
        ) from error
    finally:
        nvrtc.destroyProgram(unit)


@functools.cache
def _loaded(program: Program, arch: str, device_index: int) -> Any:
    """The function on the current device, which is `device_index`. It is never unloaded: a graph may hold it."""
    import cupy

    module = cupy.cuda.Module()
    module.load(compile_program(program, arch))
    return module.get_function(f"hal_{program.name}")


def find_cupy(runtime: Runtime, arch: str) -> "CupyLauncher":
    """Raises a `hal.UnavailableError` if CuPy cannot run kernels on `arch` here."""
    _require_cupy(arch)
    return CupyLauncher(runtime, arch)


@functools.lru_cache(maxsize=256)
def _stream(handle: int, device_index: int) -> Any:
    """CuPy's view of one of torch's streams on the current device, which is `device_index`. It owns nothing."""
    import cupy

    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


@functools.cache
def _struct_of(size: int) -> np.dtype[np.void]:
    return np.dtype(f"V{size}")


class CupyLauncher:
    def __init__(self, runtime: Runtime, arch: str) -> None:
        self._runtime, self._arch = runtime, arch

    def launch(self, launch: Launch) -> None:
        runtime, device_index = self._runtime, self._runtime.device.index
        by_value = np.frombuffer(launch.args, _struct_of(len(launch.args)))
        # CuPy follows the thread's current device. Its own guard would leave a context on the previous one.
        with runtime.selected():
            function = _loaded(launch.program, self._arch, device_index)
            function((launch.blocks,), (THREADS,), (by_value,), stream=_stream(runtime.stream_handle(), device_index))

    def describe(self) -> dict[str, str]:
        import cupy

        return {"cupy": cupy.__version__, "nvrtc": "{}.{}".format(*cupy.cuda.nvrtc.getVersion())}
