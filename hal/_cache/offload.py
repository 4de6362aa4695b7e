"""Moves a whole sequence to host memory and back, bit for bit."""

import numpy as np
import torch

from hal._cache.counter import LayerCounter
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._cache.storage import index_on, raw_tensors


def offload(pool: Pool, sequence: Sequence) -> None:
    saved = []
    for index, layer in enumerate(pool.storage.layers):
        blocks = _blocks(pool, sequence.table, index)
        saved.append([tensor.index_select(0, blocks).cpu() for tensor in raw_tensors(layer)])
    pool.allocator.release(sequence.pages())
    sequence.offloaded = saved
    if sequence.scores is not None:
        sequence.scores = sequence.scores.cpu()


def restore(pool: Pool, sequence: Sequence, background: bool) -> LayerCounter:
    saved, table, device = sequence.offloaded, sequence.table.copy(), pool.backend.device
    assert saved is not None
    count = int((table >= 0).sum())
    pool.allocator.require(count, "Restoring this request")
    table[table >= 0] = pages = pool.allocator.take(count)

    def load(index: int) -> None:
        blocks = _blocks(pool, table, index)
        for tensor, host in zip(raw_tensors(pool.storage.layers[index]), saved[index], strict=True):
            tensor.index_copy_(0, blocks, host.to(device))

    counter = LayerCounter(len(saved))
    try:
        if sequence.scores is not None:
            sequence.scores = sequence.scores.to(device)
        if background:
            counter._start(load, device)
            sequence.loading = counter
        else:
            for index in range(len(saved)):
                load(index)
            counter._done = len(saved)
    except BaseException:
        pool.allocator.release(pages)
        raise
    sequence.table, sequence.offloaded, sequence.published = table, None, 0
    return counter


def _blocks(pool: Pool, table: np.ndarray, layer: int) -> torch.Tensor:
    pages = table[pool.geometry.rows[layer]]
    return index_on(pool.geometry.blocks(layer, pages[pages >= 0]), pool.backend.device)
