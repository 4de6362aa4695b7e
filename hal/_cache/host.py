"""Copies of the pool's pages in host memory."""

from collections import OrderedDict
from collections.abc import Collection, Iterable

import numpy as np
import torch

from hal._cache.allocator import Keyed
from hal._cache.copies import copy_pages
from hal._cache.lists import NO_PAGES
from hal._cache.storage import PoolStorage
from hal._core import memory


class HostPages:
    """Keeps up to `capacity` pages under keys. It drops the least recently used ones to make room."""

    def __init__(self, storage: PoolStorage, capacity: int) -> None:
        self._storage, self._capacity = storage, capacity
        host = torch.device("cpu")
        self._shelves = [memory.zeros((capacity, shelf.shape[1]), shelf.dtype, host) for shelf in storage.shelves]
        self._page_bytes = sum(shelf[0].nbytes for shelf in storage.shelves)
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
        copy_pages(self._storage.shelves, sources, self._shelves, _joined(targets.values()))
        self._held.update(targets)
        self._blank = blank

    def get(self, pages: Keyed, shelves: Iterable[int] | None = None) -> None:
        """Fills the pool's pages. With only some `shelves`, one layer can arrive before the others."""
        numbers = range(len(self._shelves)) if shelves is None else list(shelves)
        source, target = ([side[number] for number in numbers] for side in (self._shelves, self._storage.shelves))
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
