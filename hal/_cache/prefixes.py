"""Finds and publishes full pages by a chained hash of all the tokens up to their end."""

import hashlib
import json
import math

import numpy as np
import torch

from hal._cache.allocator import Allocator, Evicted
from hal._cache.geometry import Geometry
from hal._cache.sequence import Sequence
from hal._cache.storage import Storage, copy_pages
from hal._core import memory


def extend_digests(sequence: Sequence, unit: int, length: int) -> None:
    """Makes `digests[i]` the SHA-256 of the adapter, the salt and the first i * unit tokens, up to `length`."""
    digests = sequence.digests
    if not digests:
        digests.append(hashlib.sha256(json.dumps([sequence.adapter, sequence.salt]).encode()).digest())
    for start in range((len(digests) - 1) * unit, length - unit + 1, unit):
        digests.append(hashlib.sha256(digests[-1] + sequence.tokens[start : start + unit].tobytes()).digest())


class Prefixes:
    """The device's allocator, with a second one behind it in host memory for the prefixes that it evicts."""

    def __init__(self, geometry: Geometry, storage: Storage, num_pages: int, host_pages: int) -> None:
        self._geometry, self._pages = geometry, storage.pages
        self._tags = [number.to_bytes(4, "little") for number in range(len(geometry.kinds))]
        host = _Host(storage.pages, host_pages)
        self.host, self._host_pages = host.allocator, host.pages
        self.device = Allocator(num_pages, host.spill if host_pages else None)

    def publish(self, *sequences: Sequence) -> None:
        unit = self._geometry.unit
        ends = [min(sequence.length, len(sequence.tokens)) // unit * unit for sequence in sequences]
        for sequence, end in zip(sequences, ends, strict=True):
            extend_digests(sequence, unit, end)
        for (rows, _, span), tag in zip(self._geometry.kinds, self._tags, strict=True):
            offered: list[tuple[bytes, np.ndarray]] = []
            for sequence, end in zip(sequences, ends, strict=True):
                start = sequence.published // span
                if self._geometry.windowed:
                    start = max(start, -(-int(sequence.first[rows].max()) // span))
                for column in range(start, end // span):
                    offered.append(
                        (sequence.digests[(column + 1) * span // unit] + tag, sequence.table[:, column][rows])
                    )
            self.device.publish(offered)
        for sequence, end in zip(sequences, ends, strict=True):
            sequence.published = end

    def attach(self, sequence: Sequence, most: int) -> None:
        """Gives an empty sequence its longest known prefix of at most `most` tokens."""
        extend_digests(sequence, self._geometry.unit, most)
        keys = [
            [digest + tag for digest in sequence.digests[span // self._geometry.unit :: span // self._geometry.unit]]
            for (_, _, span), tag in zip(self._geometry.kinds, self._tags, strict=True)
        ]
        tiers = [self.device.index, self.host.index]
        if not self._attach(sequence, keys, self._longest(keys, tiers, most)):
            self._attach(sequence, keys, self._longest(keys, tiers[:1], most))

    def _longest(self, keys: list[list[bytes]], tiers: list[dict[bytes, np.ndarray]], most: int) -> int:
        """Every kind of layer must be able to resume at the one length."""
        geometry = self._geometry
        ends = np.arange(0, most + 1, math.lcm(*(kind.span for kind in geometry.kinds)))
        usable = np.ones(len(ends), dtype=bool)
        for (_, window, span), listed in zip(geometry.kinds, keys, strict=True):
            missing = np.cumsum([0, *(key not in tiers[0] and key not in tiers[-1] for key in listed)])
            usable &= missing[ends // span] == missing[np.maximum(ends + 1 - window, 0) // span]
        return int(ends[usable][-1])

    def _attach(self, sequence: Sequence, keys: list[list[bytes]], length: int) -> bool:
        """False, with nothing changed, if the pages that are on the host do not fit."""
        geometry = self._geometry
        first = np.maximum(length + 1 - geometry.windows, 0) // geometry.spans
        table = np.full((len(first), length // geometry.spans.min()), -1, dtype=np.int32)
        on_host, spilled = table.copy(), []
        for (rows, _, span), listed in zip(geometry.kinds, keys, strict=True):
            for column in range(first[rows[0]], length // span):
                if (key := listed[column]) in self.device.index:
                    table[rows, column] = self.device.index[key]
                else:
                    on_host[rows, column] = self.host.index[key]
                    spilled.append((key, rows, column))
        found, wanted = table[table >= 0], on_host[on_host >= 0]
        if len(wanted) + (self.device.refs[found] == 0).sum() > self.device.available:
            return False
        self.device.retain(found)
        if spilled:
            self.host.retain(wanted)  # or what `take` spills could overwrite them
            table[on_host >= 0] = taken = self.device.take(len(wanted))
            copy_pages(self._host_pages, wanted, self._pages, taken)
            self.host.release(wanted[::-1])
            for key, rows, column in spilled:
                self.device.publish([(key, table[rows, column])])
        sequence.table, sequence.first = table, first * geometry.spans
        sequence.length = sequence.published = length
        return True


class _Host:
    def __init__(self, device_pages: list[torch.Tensor], count: int) -> None:
        self._device_pages = device_pages
        self.allocator = Allocator(count)
        self.pages = [memory.zeros((count, *like.shape[1:]), like.dtype, torch.device("cpu")) for like in device_pages]

    def spill(self, evicted: Evicted) -> None:
        sources: dict[int, int] = {}  # by host page: a later key may take the page of an earlier one
        for key, pages in evicted:
            if key not in self.allocator.index and len(pages) <= self.allocator.available:
                places = self.allocator.take(len(pages))
                self.allocator.publish([(key, places)])
                self.allocator.release(places)
                sources.update(zip(places.tolist(), pages.tolist(), strict=True))
        try:
            copy_pages(self._device_pages, np.array([*sources.values()]), self.pages, np.array([*sources]))
        except BaseException:
            self.allocator.unpublish(np.array([*sources]))
            raise
