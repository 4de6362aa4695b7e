"""Restores a request layer by layer, and counts the layers that have arrived."""

import contextlib
import threading
from collections.abc import Callable

import torch

from hal._core import values
from hal._core.errors import HalError, summarise


class Loading:
    """Calls `load` for each layer in turn. Starting or running it a second time does no harm."""

    def __init__(self, layers: int, load: Callable[[int], None]) -> None:
        self.layers, self.done = layers, 0
        self._load: Callable[[int], None] | None = load
        self._error: str | None = None
        self._running, self._changed = threading.Lock(), threading.Condition()

    def run(self, stream: torch.Stream | None = None) -> None:
        with self._running, stream or contextlib.nullcontext():
            try:
                while self._load is not None and self.done < self.layers:
                    self._load(self.done)
                    if stream is not None:
                        stream.synchronize()
                    with self._changed:
                        self.done += 1
                        self._changed.notify_all()
            except Exception as error:
                with self._changed:
                    self._error = summarise(error)
                    self._changed.notify_all()
            self._load = None  # which frees the host's copy

    def start(self, device: torch.device) -> None:
        stream = None
        if device.type != "cpu":
            stream = torch.Stream(device)
            stream.wait_stream(torch.accelerator.current_stream(device))  # the pages' last holder may still be read
        try:
            threading.Thread(target=self.run, args=(stream,), name="hal-restore").start()
        except RuntimeError:  # the system has no thread to spare
            self.run(stream)

    def reaches(self, layer: int) -> bool:
        """Waits until the layer has arrived or the restore has failed, and says whether it arrived."""
        if self.done <= layer:
            with self._changed:
                self._changed.wait_for(lambda: self.done > layer or self._error is not None)
        return self.done > layer

    def wait(self, layer: int | None = None) -> None:
        if not self.reaches(self.layers - 1 if layer is None else layer):
            raise HalError(f"Restoring layer {self.done} failed ({self._error}). Free the request.")


class LayerCounter:
    """The progress of `KVCache.restore`, whose layers arrive in order. Any thread may use it."""

    def __init__(self, _loading: Loading) -> None:
        self._loading = _loading

    @property
    def done(self) -> int:
        """How many layers have arrived."""
        return self._loading.done

    def wait(self, layer: int | None = None) -> None:
        """Waits until a layer has arrived.

        Args:
            layer: The layer's index. By default it is the last.

        Raises:
            HalError: If there is no such layer, or the restore has failed.
        """
        last = self._loading.layers - 1
        self._loading.wait(last if layer is None else values.integer("layer", layer, least=0, most=last))
