"""Lets a thread send each layer as soon as the forward pass has written it."""

import threading

import torch

from hal._core import values
from hal._core.errors import HalError


class Progress:
    """Which layers the forward pass has written. It marks them, and the sending thread waits for them.

    streamed: False if they were all written before the transfer began.
    """

    def __init__(self, layers: int, device: torch.device, streamed: bool) -> None:
        self._layers, self._device, self.streamed = layers, device, streamed
        self._written: dict[int, torch.Event | None] = {}
        self._aborted, self._changed = False, threading.Condition()

    def ready(self, layer: int) -> None:
        self._mark(values.integer("layer", layer, least=0, most=self._layers - 1))

    def all_ready(self) -> None:
        for layer in range(self._layers):
            self._mark(layer)

    def finish(self) -> None:
        """Marks the end of the caller's block, which counts as one more layer because the block may fail until then."""
        if missing := [layer for layer in range(self._layers) if layer not in self._written]:
            raise HalError(f"The block ended before layer {missing[0]} was ready. Run every layer inside it.")
        self._mark(self._layers)

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            self._changed.notify_all()

    def wait(self, layer: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._aborted or layer in self._written)
            if self._aborted:
                raise HalError(
                    "Its forward pass failed before the sequence was whole. Run it again, and send it again."
                )
            event = self._written[layer]
        if event is not None:
            torch.accelerator.current_stream(self._device).wait_event(event)

    def _mark(self, layer: int) -> None:
        event = None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device).record_event()
        with self._changed:
            self._written.setdefault(layer, event)
            self._changed.notify_all()


class LayerStream:
    """Tells a channel which layers may leave. `Channel.stream` yields one."""

    def __init__(self, _progress: Progress) -> None:
        self._progress = _progress

    def ready(self, layer: int) -> None:
        """Says that a layer's writes have been issued on the current stream. It does not wait for them.

        Args:
            layer: The layer's index in the list that `stream` was given.

        Raises:
            HalError: If there is no such layer.
        """
        self._progress.ready(layer)
