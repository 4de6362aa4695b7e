"""Recurrent state. A sequence's state after one token is a run of bytes, which fills one column of the state lanes."""

import numpy as np
import torch

from hal._cache.copies import index_on
from hal._cache.geometry import Geometry
from hal._cache.lists import NO_PAGES, PageLists
from hal._cache.packing import ALIGNMENT
from hal._cache.storage import PoolStorage
from hal._core import memory
from hal._core.arithmetic import cdiv, round_up

State = dict[str, torch.Tensor]
"""One recurrent layer's fields, by name."""


class StateLayout:
    """Where each field lies in a state's bytes. The bytes fill the state's pages on each shelf in turn."""

    def __init__(self, geometry: Geometry, storage: PoolStorage) -> None:
        self._geometry, self._fields, self._storage = geometry, geometry.states, storage
        sizes = [sum(round_up(field.nbytes, ALIGNMENT) for field in fields) for fields in geometry.states]
        self._layer_starts = np.cumsum([0, *sizes]).tolist()
        pages = len(geometry.state_lanes)
        self._shelf_starts = np.cumsum([0, *(pages * shelf[0].nbytes for shelf in storage.shelves)]).tolist()

    def pages(self, lists: PageLists, length: int, place: int = 0) -> np.ndarray:
        """The pages of the state after `length` tokens, for the sequence at `place`. Length 0 has none."""
        lanes = self._geometry.list_numbers(np.array([place]), self._geometry.state_lanes)[0]
        return lists.at(lanes, np.array(length - 1)) if length else NO_PAGES

    def blank(self) -> torch.Tensor:
        """A flat, zeroed uint8 tensor that is as large as all of one state's pages."""
        return memory.zeros((self._shelf_starts[-1],), torch.uint8, self._storage.device)

    def fields(self, whole: torch.Tensor, layer: int) -> State:
        """Views of one layer's fields in what `blank` gave."""
        return self._carve(whole[self._layer_starts[layer] :], layer)

    def read(self, pages: np.ndarray, layer: int) -> State:
        """A copy of one layer's fields, which reads only the pages that hold them. Without pages they are zero."""
        start, stop = self._layer_starts[layer : layer + 2]
        if not len(pages):
            return self._carve(torch.zeros(stop - start, dtype=torch.uint8, device=self._storage.device), layer)
        pieces = []
        for shelf, shelf_start in zip(self._storage.shelves, self._shelf_starts, strict=False):
            size, begin, end = shelf.shape[1] * shelf.itemsize, max(0, start - shelf_start), stop - shelf_start
            if end > 0 and begin < size * len(pages):
                wanted = index_on(pages[begin // size : cdiv(end, size)], shelf.device)
                held = shelf.index_select(0, wanted).view(torch.uint8).flatten()
                pieces.append(held[begin % size : end - begin // size * size])
        return self._carve(torch.cat(pieces), layer)

    def write(self, pages: np.ndarray, whole: torch.Tensor) -> None:
        index = index_on(pages, whole.device)
        for shelf, start in zip(self._storage.shelves, self._shelf_starts, strict=False):
            piece = whole[start : start + len(pages) * shelf.shape[1] * shelf.itemsize]
            word = torch.uint8 if start % shelf.itemsize else shelf.dtype  # wider words are faster, if they are aligned
            shelf.view(word).index_copy_(0, index, piece.view(word).view(len(pages), -1))

    def _carve(self, data: torch.Tensor, layer: int) -> State:
        views, start = {}, 0
        for field in self._fields[layer]:
            views[field.name] = data[start : start + field.nbytes].view(field.dtype).view(field.shape)
            start += round_up(field.nbytes, ALIGNMENT)
        return views
