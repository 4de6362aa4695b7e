"""Copies of the pool's pages in host memory, and their return layer by layer."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable

import numpy as np
import torch

from hal._cache.blocks import Keyed
from hal._cache.buffers import Buffers
from hal._cache.copies import copy_pages
from hal._cache.tables import NO_PAGES
from hal._core import memory, values
from hal._core.errors import HalError, summarise


class HostPages:
    """Keeps up to `capacity` pages under keys. It drops the least recently used ones to make room."""

    def __init__(self, buffers: Buffers, capacity: int) -> None:
        self._buffers, self._capacity = buffers, capacity
        host = torch.device("cpu")
        self._tensors = [memory.zeros((capacity, each.shape[1]), each.dtype, host) for each in buffers.tensors]
        self._page_bytes = sum(each[0].nbytes for each in buffers.tensors)
        self._held: OrderedDict[bytes, np.ndarray] = OrderedDict()  # least recently used first
        self._blank: list[int] | None = None  # None while it may disagree with `_held`

    @property
    def nbytes(self) -> int:
        return (self._capacity - len(self._blank_pages())) * self._page_bytes

    def __contains__(self, key: bytes) -> bool:
        return key in self._held

    def put(self, pages: Keyed, keep: Collection[bytes] = ()) -> None:
        """Copies pages out of the pool, as far as they fit without dropping the keys in `keep`."""
        self._touch(keep)
        room = self._capacity - sum(len(self._held[key]) for key in keep)
        accepted: Keyed = {}
        for key in reversed(pages):  # the last are the most recently used
            if key not in self._held and len(pages[key]) <= room:
                accepted[key] = pages[key]
                room -= len(pages[key])
        blank, self._blank = self._blank_pages(), None
        sources = _joined(reversed(accepted.values()))
        while len(blank) < len(sources):
            blank += self._held.popitem(last=False)[1].tolist()
        targets = {key: np.array([blank.pop() for _ in accepted[key]], dtype=np.int32) for key in reversed(accepted)}
        copy_pages(self._buffers.tensors, sources, self._tensors, _joined(targets.values()))
        self._held.update(targets)
        self._blank = blank

    def get(self, pages: Keyed, tensors: Iterable[int] | None = None) -> None:
        """Fills the pool's pages. With only some `tensors`, one layer can arrive before the others."""
        numbers = range(len(self._tensors)) if tensors is None else list(tensors)
        source, target = ([side[number] for number in numbers] for side in (self._tensors, self._buffers.tensors))
        copy_pages(source, _joined(self._held[key] for key in pages), target, _joined(pages.values()))
        self._touch(reversed(pages))  # a prefix's start outlives its end

    def clear(self) -> None:
        self._blank = None
        self._held.clear()

    def _touch(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._held.move_to_end(key)

    def _blank_pages(self) -> list[int]:
        if self._blank is None:
            self._blank = np.setdiff1d(np.arange(self._capacity), _joined(self._held.values()))[::-1].tolist()
        return self._blank


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([NO_PAGES, *parts])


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
