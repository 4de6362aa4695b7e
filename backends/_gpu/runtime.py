"""Every call to a GPU's driver: launches, uploads and streams. The emulator replaces this class and nothing else."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

import hal

COMPILER_OPTIONS = {"enable_fp_fusion": True}  # the default changes between Triton's releases


class Runtime:
    least_keys = 256
    """The shortest range of keys that is worth a decode program."""
    copied_rows = 16
    """Rows that one program writes or reads."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._driver: Any = getattr(torch, device.type)

    @cached_property
    def processors(self) -> int:
        properties = self._driver.get_device_properties(self.device)
        return int(properties.gpu_subslice_count if self.device.type == "xpu" else properties.multi_processor_count)

    def selected(self) -> AbstractContextManager[object]:
        """Makes the device the current one, which is where Triton launches."""
        guard: AbstractContextManager[object] = self._driver.device(self.device.index)
        return guard

    def stream(self) -> Any:
        return self._driver.current_stream(self.device)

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
        self._writer: Any = None
        self._written: Any = None
        self._readers: list[Any] = []

    def before_write(self, buffer: torch.Tensor) -> None:
        """For a buffer that is written again."""
        stream = self._runtime.stream()
        for other in (self._writer, *self._readers):
            if other is not None and other != stream:
                stream.wait_stream(other)
                buffer.record_stream(stream)

    def after_write(self) -> None:
        self._writer, self._readers = self._runtime.stream(), []
        self._written = None if self._writer is None else self._writer.record_event()

    def before_read(self, buffer: torch.Tensor) -> None:
        stream = self._runtime.stream()
        if stream != self._writer and stream not in self._readers:
            stream.wait_event(self._written)
            buffer.record_stream(stream)
            self._readers.append(stream)
