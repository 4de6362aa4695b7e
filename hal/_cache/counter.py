"""Counts the layers that a background copy has finished."""

import contextlib
import threading
from collections.abc import Callable

import torch

from hal._core import values
from hal._core.errors import HalError, summarise


class LayerCounter:
    """Progress of `KVCache.restore`. Layers arrive in order."""

    def __init__(self, _layers: int) -> None:
        self._layers, self._done = _layers, 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    @property
    def done(self) -> int:
        """How many layers have arrived."""
        return self._done

    def wait(self, layer: int | None = None) -> None:
        """Returns once `layer`, by default the last, has arrived."""
        last = self._layers - 1
        layer = last if layer is None else values.integer("layer", layer, least=0, most=last)
        if not self._reaches(layer):
            assert self._error is not None
            raise HalError(f"Restoring layer {self._done} failed ({summarise(self._error)}). Free the request.")

    def _reaches(self, layer: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._done > layer or self._error is not None)
            return self._done > layer

    def _start(self, load: Callable[[int], None], device: torch.device) -> None:
        stream = None
        if device.type != "cpu":
            stream = torch.Stream(device)
            stream.wait_stream(torch.accelerator.current_stream(device))  # the blocks' last owner may still be read
        threading.Thread(target=self._run, args=(load, stream), name="hal-restore").start()

    def _run(self, load: Callable[[int], None], stream: torch.Stream | None) -> None:
        try:
            with stream or contextlib.nullcontext():
                for layer in range(self._layers):
                    load(layer)
                    if stream is not None:
                        stream.synchronize()
                    with self._changed:
                        self._done += 1
                        self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
