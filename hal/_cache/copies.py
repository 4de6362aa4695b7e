"""Copies pages, and single entries, bit for bit and with all their fields."""

from collections.abc import Sequence

import numpy as np
import torch

from hal._backend.capabilities import input_dtypes
from hal._cache.storage import PoolStorage, as_words
from hal._core.dtypes import FLOATS, storage_dtype

_Read = tuple[list[torch.Tensor], tuple[torch.Tensor, torch.Tensor | None] | None]
_PIECE_BYTES = 8 << 20  # bounds the temporary copy


def index_on(indices: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(indices.astype(np.int64)).to(device)


def copy_pages(
    source: Sequence[torch.Tensor], source_pages: np.ndarray, target: Sequence[torch.Tensor], target_pages: np.ndarray
) -> None:
    """Copies between two lists of shelves, of which one may be on the host and the other on a device."""
    if not len(source_pages) or not source:
        return
    read, write = index_on(source_pages, source[0].device), index_on(target_pages, target[0].device)
    for theirs, ours in zip(source, target, strict=True):
        piece = max(1, _PIECE_BYTES // theirs[0].nbytes)
        for reading, writing in zip(read.split(piece), write.split(piece), strict=True):
            ours.index_copy_(0, writing, _gather(theirs, reading, ours.device))


def _gather(shelf: torch.Tensor, pages: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Some pages of the shelf, on `device`. They cross the bus from or to pinned memory, which is faster."""
    if shelf.device == device:
        return shelf.index_select(0, pages)
    pinned = torch.empty((len(pages), shelf.shape[1]), dtype=shelf.dtype, pin_memory=True)
    if shelf.is_cpu:
        return torch.index_select(shelf, 0, pages, out=pinned).to(device, non_blocking=True)
    return pinned.copy_(shelf.index_select(0, pages))


def zero_pages(storage: PoolStorage, pages: np.ndarray) -> None:
    """Zero bytes are finite numbers in every format and layout."""
    index = index_on(pages, storage.device)
    for shelf in storage.shelves:
        shelf.index_fill_(0, index, 0)


def zero_slots(storage: PoolStorage, layer: int, slots: np.ndarray) -> None:
    cache = storage.layers[layer]
    spec, mapping = cache.spec, _slot_mapping(storage, layer, slots)
    dtype = _row_dtype(storage, layer)
    key, value = (
        torch.zeros((len(mapping), spec.num_kv_heads, width), dtype=dtype, device=storage.device)
        for width in (spec.head_dim, spec.value_dim)
    )
    storage.backend.write(cache, key, None if cache.value is None else value, mapping)


class EntryMove:
    """Copies some slots of a layer to others when it is called.

    If the sources may be overwritten, `lift` reads them beforehand. Either way, a second call does no harm.
    """

    def __init__(self, storage: PoolStorage, layer: int, sources: np.ndarray, targets: np.ndarray) -> None:
        self._storage, self._layer, self._cache = storage, layer, storage.layers[layer]
        self._sources, self._targets = sources, targets
        tensors = list(storage.extras[layer].values())
        if not self._cache.own_layout:
            standard = self._cache.block_tensors().values()
            tensors += standard if self._cache.spec.per_head else map(self._cache.as_nhd, standard)
        self._tensors = [as_words(tensor) for tensor in tensors]
        self._lifted: _Read | None = None

    def lift(self) -> None:
        self._lifted = self._read()

    def __call__(self) -> None:
        fields, rows = self._lifted or self._read()
        index = self._index(self._targets)
        for tensor, entries in zip(self._tensors, fields, strict=True):
            tensor[index] = entries
        if rows is not None:
            self._storage.backend.write(self._cache, *rows, _slot_mapping(self._storage, self._layer, self._targets))

    def _read(self) -> _Read:
        index, rows = self._index(self._sources), None
        if self._cache.own_layout:  # only the backend knows where in a block a slot's numbers lie
            mapping = _slot_mapping(self._storage, self._layer, self._sources)
            rows = self._storage.backend.read(self._cache, mapping, dtype=_row_dtype(self._storage, self._layer))
        return [tensor[index] for tensor in self._tensors], rows

    def _index(self, slots: np.ndarray) -> tuple[torch.Tensor, ...]:
        return tuple(index_on(part, self._storage.device) for part in np.divmod(slots, self._cache.spec.block_size))


def _slot_mapping(storage: PoolStorage, layer: int, slots: np.ndarray) -> torch.Tensor:
    """Flat slots as `write` takes them. With per-head paging, any head reaches any slot."""
    spec = storage.layers[layer].spec
    if spec.per_head:
        slots = np.pad(slots, (0, -len(slots) % spec.num_kv_heads), constant_values=-1).reshape(-1, spec.num_kv_heads)
    return index_on(slots, storage.device)


def _row_dtype(storage: PoolStorage, layer: int) -> torch.dtype:
    """The most precise dtype in which the layer's rows can be written."""
    names = input_dtypes(storage.backend.capabilities, storage.layers[layer].spec)
    return storage_dtype(min(names, key=FLOATS.index))
