"""Launches, uploads and streams, through the GPU's driver. The emulator has a subclass that needs no driver."""

import contextlib
import functools
import importlib
from collections.abc import Mapping
from typing import Any

import torch

import hal

# Fused with the multiplication before it, `logit - top` is not 0 for the top logit, and a large one overflows.
COMPILER_OPTIONS = {"enable_fp_fusion": False}
_ALREADY_SELECTED = contextlib.nullcontext()


@functools.cache
def triton_kernels() -> Any:
    """The package of kernels. It imports Triton, which a backend that is only asked questions does without."""
    kernels = importlib.import_module("hal_backends._gpu.kernels")
    for name in kernels.__all__:
        kernel = getattr(kernels, name)
        # Half of a launch's time goes to checking that the global constants are unchanged. Once the kernel's hash
        # has taken them in, nothing else needs that list.
        if kernel.cache_key:
            kernel.used_global_vals = {}
    return kernels


class Runtime:
    least_keys = 256
    """The shortest range of keys that is worth a decode program."""
    copied_rows = 16
    """Rows that one program writes or reads."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._driver: Any = getattr(torch, device.type)

    @functools.cached_property
    def processors(self) -> int:
        properties = self._driver.get_device_properties(self.device)
        return int(properties.gpu_subslice_count if self.device.type == "xpu" else properties.multi_processor_count)

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """Makes the device the current one, which is where Triton launches."""
        index = self.device.index
        return _ALREADY_SELECTED if self._driver.current_device() == index else self._driver.device(index)

    def stream(self) -> Any:
        return self._driver.current_stream(self.device)

    def stream_handle(self) -> int:
        """The driver's handle of `stream()`, which is much quicker to get than the stream itself."""
        return int(self._triton_driver.get_current_stream(self.device.index))

    @functools.cached_property
    def _triton_driver(self) -> Any:
        from triton.runtime import driver

        return driver.active

    def capturing(self) -> bool:
        """Whether the current stream is recording a graph."""
        ask = getattr(self._driver, "is_current_stream_capturing", None)
        with self.selected():
            return ask is not None and bool(ask())

    def synchronize(self) -> None:
        self._driver.synchronize(self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], options: Mapping[str, int]) -> None:
        """Queues a Triton kernel on the current stream."""
        with self.selected():
            kernel[grid](*args, **options, **COMPILER_OPTIONS)

    def staging(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory to upload from without waiting. torch does not reuse it until the copy is done."""
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)

    def refuse_capture(self, what: str, fix: str) -> None:
        if self.capturing():
            raise hal.HalError(f"{what} reads host memory, which a replayed graph would not do again. {fix}")


class StreamOrder:
    """Orders a buffer's uploads and readers when they are on different streams, without holding up the host."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._written: Any = None
        self._users: dict[int, Any] = {}
        """By handle, the streams that have touched the buffer since the last write."""

    def before_write(self, buffer: torch.Tensor) -> None:
        """Makes the current stream wait for the buffer's other users, before it is overwritten."""
        handle = self._runtime.stream_handle()
        for other_handle, other in self._users.items():
            if other_handle != handle:
                stream = self._runtime.stream()
                stream.wait_stream(other)
                buffer.record_stream(stream)

    def after_write(self) -> None:
        stream = self._runtime.stream()
        self._written = None if stream is None else stream.record_event()
        self._users = {self._runtime.stream_handle(): stream}

    def before_read(self, buffer: torch.Tensor) -> None:
        handle = self._runtime.stream_handle()
        if handle not in self._users:
            stream = self._users[handle] = self._runtime.stream()
            stream.wait_event(self._written)
            buffer.record_stream(stream)
