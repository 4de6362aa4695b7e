"""Copies pages, and single entries, bit for bit and with all their fields."""

from collections.abc import Sequence

import numpy as np
import torch

from hal._cache.buffers import Buffers, as_words, index_on

_Read = tuple[list[torch.Tensor], tuple[torch.Tensor, torch.Tensor | None] | None]
_PIECE_BYTES = 8 << 20  # bounds the temporary copy


def copy_pages(
    source: Sequence[torch.Tensor], source_pages: np.ndarray, target: Sequence[torch.Tensor], target_pages: np.ndarray
) -> None:
    """Copies between two lists of buffers, of which one may be on the host and the other on a device."""
    if not len(source_pages) or not source:
        return
    read, write = index_on(source_pages, source[0].device), index_on(target_pages, target[0].device)
    for theirs, ours in zip(source, target, strict=True):
        piece = max(1, _PIECE_BYTES // theirs[0].nbytes)
        for reading, writing in zip(read.split(piece), write.split(piece), strict=True):
            ours.index_copy_(0, writing, _gather(theirs, reading, ours.device))


def _gather(buffer: torch.Tensor, pages: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Some pages of the buffer, on `device`. They cross the bus from or to pinned memory, which is faster."""
    if buffer.device == device:
        return buffer.index_select(0, pages)
    pinned = torch.empty((len(pages), buffer.shape[1]), dtype=buffer.dtype, pin_memory=True)
    if buffer.is_cpu:
        return torch.index_select(buffer, 0, pages, out=pinned).to(device, non_blocking=True)
    return pinned.copy_(buffer.index_select(0, pages))


class EntryMove:
    """Copies some slots of a layer to others when it is called.

    If the sources may be overwritten, `lift` reads them beforehand. Either way, a second call does no harm.
    """

    def __init__(self, buffers: Buffers, layer: int, sources: np.ndarray, targets: np.ndarray) -> None:
        self._buffers, self._layer, self._cache = buffers, layer, buffers.layers[layer]
        self._sources, self._targets = sources, targets
        tensors = list(buffers.extras[layer].values())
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
            self._buffers.backend.write(self._cache, *rows, self._buffers.slot_mapping(self._layer, self._targets))

    def _read(self) -> _Read:
        index, rows = self._index(self._sources), None
        if self._cache.own_layout:  # only the backend knows where in a block a slot's numbers lie
            mapping = self._buffers.slot_mapping(self._layer, self._sources)
            rows = self._buffers.backend.read(self._cache, mapping, dtype=self._buffers.row_dtype(self._layer))
        return [tensor[index] for tensor in self._tensors], rows

    def _index(self, slots: np.ndarray) -> tuple[torch.Tensor, ...]:
        return tuple(index_on(part, self._buffers.device) for part in np.divmod(slots, self._cache.spec.block_size))
