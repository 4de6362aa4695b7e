"""Layers that keep one entry for each group of tokens."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import numpy as np

from hal._cache.batch import Batch
from hal._cache.blocks import BlockPool
from hal._cache.buffers import Buffers
from hal._cache.copies import EntryMove
from hal._cache.groups.base import Deferred, Known, Length
from hal._cache.groups.full import FullAttention
from hal._cache.request import Request, Task
from hal._cache.tables import BlockTable, runs
from hal._core.arithmetic import cdiv
from hal._core.errors import UnsupportedError
from hal._core.prefix_keys import key_end
from hal._core.specs import AttentionSpec, CacheSpec
from hal._store.prefixes import StoredPrompt


class Compressed(FullAttention):
    """A query sees the entries of the groups that end at or before it.

    A page may span thousands of tokens, so a hit can end within one. Wherever a recurrent state would be saved, the
    entries of the unfilled page are published as a copy.
    """

    lasts, hit_unit = False, 1

    grows_evenly = False

    def __init__(
        self, layers: dict[int, tuple[CacheSpec, AttentionSpec]], lists: dict[int, range], size: int, max_truncate: int
    ) -> None:
        super().__init__(layers, lists, size, max_truncate)
        self._ratio = next(iter(layers.values()))[0].tokens_per_entry
        self.span = size * self._ratio

    @classmethod
    def planned(cls, spec: CacheSpec, attention: AttentionSpec) -> AttentionSpec:
        rules = [
            name for name in ("window", "chunk", "band", "alibi", "mask", "key_ranges") if getattr(attention, name)
        ]
        if unserved := rules + ["causal=False"] * (not attention.causal) + ["per_head"] * spec.per_head:
            raise UnsupportedError(f"A layer with tokens_per_entry above 1 cannot have {unserved[0]}. Drop that.")
        return dataclasses.replace(attention, causal=False, key_ranges=True)

    def entries(self, length: Length) -> Length:
        return length // self._ratio

    def new_entries(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        return runs(self.entries(batch.ends) - self.entries(batch.starts))

    def key_ranges(self, positions: np.ndarray) -> np.ndarray:
        ranges = np.zeros((len(positions), 2), np.int64)
        ranges[:, 1] = self.entries(positions + 1)
        return ranges

    def refuses_tree(self, request: Request, tokens: int) -> str | None:
        return "A compressed layer pools tokens in one order."

    # Prefixes.

    def hit_columns(self, length: int) -> range:
        return range(cdiv(self.entries(length), self.size))

    def key_end(self, column: int, length: int) -> int:
        return key_end(column, self.span, self._ratio, self.hash_unit, length)

    def gaps(self, request: Request, known: Known, length: int) -> Iterator[int]:
        # The unfilled page is the likeliest to be missing.
        return self._gaps(request, known, length, reversed(self.hit_columns(length)))

    def passing_keys(self, request: Request, length: int) -> list[bytes]:
        column, filled = divmod(self.entries(length), self.size)
        return [self.key(request, column, length)] if filled else []

    def passed_keys(self, request: Request, before: int, now: int) -> list[bytes]:
        points = (point for point in (now, *request.resume_points) if point <= now)
        wanted = {key for point in points for key in self.passing_keys(request, point)}
        return [key for key in self.passing_keys(request, before) if key not in wanted]

    def load(self, buffers: Buffers, stored: StoredPrompt, tokens: range, pages: np.ndarray) -> None:
        buffers.zero_pages(pages[-1])  # it may be saved again whole
        super().load(buffers, stored, tokens, pages)

    def commit(
        self, blocks: BlockPool, batch: Batch, ends: np.ndarray, paths: dict[int, list[int]]
    ) -> tuple[list[Task], dict[Request, BlockTable], list[Deferred]]:
        writes, tables, deferred = super().commit(blocks, batch, ends, paths)
        if blocks.prefix_caching:
            # The first step after a hit may have written to the very page that was hit.
            passing = (ends // self.resume_unit > batch.starts // self.resume_unit).nonzero()[0].tolist()
            for index in {*passing, *batch.unsteady}:
                deferred.append(partial(self._publish_unfilled, blocks, batch.requests[index], batch.starts[index]))
        return writes, tables, deferred

    def _publish_unfilled(self, blocks: BlockPool, request: Request, start: int) -> list[Task]:
        end = -1 if request.barred else min(request.length, len(request.tokens))
        for length in {*request.resume_points, end // self.resume_unit * self.resume_unit}:
            for key in self.passing_keys(request, length) if start <= length <= end else ():
                if key not in blocks.index and self.width <= blocks.available:
                    pages = self._copy_unfilled(blocks, self.tables[request], length)
                    blocks.publish([key], pages[None], [(request, self.key_end(self.hit_columns(length)[-1], length))])
        return []

    def _copy_unfilled(self, blocks: BlockPool, table: BlockTable, length: int) -> np.ndarray:
        """New pages [width], which hold nothing but the entries that were in the last column at `length` tokens."""
        (column, filled), copies = divmod(self.entries(length), self.size), blocks.take(self.width)
        blocks.zero(copies)
        sources, targets = self._slots_in(table.pages[column, None]), self._slots_in(copies[None])
        for layer in self.lists:
            EntryMove(blocks.buffers, layer, sources(layer)[0, :filled], targets(layer)[0, :filled])()
        return copies
