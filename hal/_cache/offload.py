"""Moves a whole sequence to host memory and back, bit for bit."""

from collections.abc import Hashable

import numpy as np

from hal._cache.host import HostPages
from hal._cache.lists import PageLists
from hal._cache.loading import LayerCounter, Loading
from hal._cache.pool import Pool
from hal._cache.sequence import Offloaded
from hal._core import values
from hal._core.errors import HalError


def offload(pool: Pool, request: Hashable) -> None:
    sequence = pool.settled(request)
    lists = pool.table[sequence]
    saved = Offloaded(HostPages(pool.storage, len(lists.pages)), lists)
    saved.host.put(dict(_by_lanes(lists, lanes) for lanes in (*pool.geometry.lanes, pool.geometry.state_lanes)))

    def record() -> None:
        sequence.offloaded = saved
        pool.table.drop(sequence)

    pool.apply(record)


def restore(pool: Pool, request: Hashable, background: bool) -> LayerCounter:
    sequence, geometry = pool.find(request), pool.geometry
    if sequence.offloaded is None:
        raise HalError(f"Request {values.show(request)} is not offloaded, so there is nothing to restore.")
    values.flag("background", background)
    host, lists = sequence.offloaded
    pool.table.require(len(lists.pages), "Restoring this request")
    lists = lists._replace(pages=pool.table.take(len(lists.pages)))
    loaded: set[tuple[range, int]] = set()

    def load(layer: int) -> None:
        if layer == 0:
            host.get(dict([_by_lanes(lists, geometry.state_lanes)]))
        # Layers may share a shelf, and a step may already be writing to the part that an earlier one loaded.
        lanes = geometry.lanes[layer]
        shelves = [shelf for shelf in pool.storage.shelves_of[layer] if (lanes, shelf) not in loaded]
        host.get(dict([_by_lanes(lists, lanes)]), shelves)
        loaded.update((lanes, shelf) for shelf in shelves)

    loading = Loading(len(geometry.lanes), load)
    if not background:
        for layer in range(loading.layers):
            load(layer)
        loading.done = loading.layers

    def record() -> None:
        pool.table.assign([sequence], lists)
        sequence.offloaded, sequence.published, sequence.may_share = None, 0, True
        if background:
            sequence.loading = loading
            loading.start(pool.backend.device)

    pool.apply(record)
    return LayerCounter(loading)


def _by_lanes(lists: PageLists, lanes: range) -> tuple[bytes, np.ndarray]:
    """The key under which the host keeps a group of lanes, and their pages."""
    offsets = lists.offsets
    return str(lanes).encode(), lists.pages[offsets[lanes.start] : offsets[lanes.stop]]
