"""The prefix store as one of a pool's tiers."""

import functools
import itertools
from collections.abc import Collection, Iterator

import numpy as np

from hal._cache.blocks import Keyed
from hal._cache.groups.base import CacheGroup
from hal._cache.pool import Pool
from hal._cache.prefixes import Found, Wanted, columns_of_hit, resumable
from hal._cache.request import Request
from hal._cache.transfers import side_of
from hal._store.prefixes import LayerGroup, Missing, StoredPrefixes, StoredPrompt, require_shard
from hal._store.records import Records
from hal._store.schema import Schema
from hal.transfer._rows.side import Shards

_NOTHING = Found(0, lambda _: 0)


class StoreTier:
    """Copies each published column to the write queue. When that is full, the column waits in the pool's own pages."""

    name = "store"

    def __init__(self, pool: Pool, records: Records, shard: Shards) -> None:
        # It keeps only the pool's parts, because a reference cycle would delay the freeing of the pool's memory.
        self._geometry, self._index, self._buffers = pool.geometry, pool.blocks.index, pool.buffers
        self._records, self._side, self._shard = records, side_of(pool, shard, None), shard
        self.require_shard()
        self._groups = [
            LayerGroup(tuple(sorted(x.lists)), x.span, functools.partial(_first_needed, x) if not x.lasts else None)
            for x in pool.groups
        ]
        self._store: StoredPrefixes | None = None
        self._waiting: dict[bytes, None] = {}

    @property
    def nbytes(self) -> int:
        return self._records.bytes_written

    def use_for(self, model: str) -> None:
        schema = Schema(model, self._side, [(each.window, each.chunk) for each in self._geometry.attentions])
        self._store = StoredPrefixes(self._records, schema, self._groups, self._geometry.hash_unit)

    def clear(self) -> None:
        """Stops using the store until `use_for` names the new model."""
        self._store = None
        self._waiting.clear()

    def require_shard(self) -> None:
        require_shard(self._shard)

    # Reading.

    def find(self, request: Request, most: int) -> Found:
        if self._store is not None and not self._records.resting and most >= self._geometry.hash_unit:
            with self._records.reporting():
                stored, length, lasting = self._store.find(request, most, self._geometry.resume_unit)
                return Found(length, functools.partial(self._fill, stored, length), lasting)
        return _NOTHING

    def _fill(self, stored: StoredPrompt, length: int, wanted: Wanted) -> int | None:
        assert self._store is not None
        with self._records.reporting():
            try:
                for group, tokens, pages in _runs(wanted, length):
                    group.load(self._buffers, stored, tokens, pages)
            except Missing as missing:
                return missing.token
            stored.touch()
            if stored.writer != self._store.writer:  # this pool's later records need a start under its own names
                self._waiting.update((column.key, None) for column, _ in wanted if column.key)
            return None
        return 0

    # Writing.

    def on_publish(self, keys: Collection[bytes]) -> None:
        if self._store is not None and not self._records.resting:
            self._waiting.update(dict.fromkeys(keys))
            self.enqueue_waiting()

    def on_reclaim(self, pages: Keyed, worth_saving: Collection[bytes], keep: Collection[bytes]) -> None:
        if leaving := {key: own for key, own in pages.items() if key in self._waiting}:
            self._enqueue(leaving)
            for key in leaving:
                self._waiting.pop(key, None)

    def on_free(self, request: Request) -> None:
        if self._store is None or self._records.resting:
            return
        self.enqueue_waiting()
        with self._records.reporting():
            needed = columns_of_hit(self._geometry, request, resumable(self._geometry, request, request.length))
            named: list[tuple[int, str]] = []
            for group in self._geometry.groups:
                keys = {x.number * group.span: x.key for x in needed if x.group is group and x.key}
                named += zip(keys, _names(self._store, group, keys.values()), strict=True)
            self._records.touch([name for _, name in sorted(named)])

    def enqueue_waiting(self) -> bool:
        """Copies waiting columns as far as the queue has room. Says whether any still wait."""
        if self._waiting and self._records.has_room:
            self._waiting = {key: None for key in self._waiting if key in self._index}
            self._enqueue({key: self._index[key] for key in self._waiting})
        return bool(self._waiting)

    def drain(self) -> bool:
        """Waits for the queue, and says whether the store kept up."""
        return self._records.drain()

    def _enqueue(self, pages: Keyed) -> None:
        if (store := self._store) is None:
            return
        for group in self._geometry.groups:
            keys, count = [key for key in pages if key.endswith(group.tag)], store.batch_size(group.number)
            for batch in (keys[at : at + count] for at in range(0, len(keys), count)):
                if not self._records.has_room:
                    return
                with self._records.reporting():
                    own = np.array([pages[key] for key in batch])
                    group.save(self._buffers, store, _names(store, group, batch), own)
                for key in batch:
                    self._waiting.pop(key, None)


def _first_needed(group: CacheGroup, length: int) -> int:
    return group.hit_columns(length).start * group.span


def _names(store: StoredPrefixes, group: CacheGroup, keys: Collection[bytes]) -> list[str]:
    return store.names(group.number, [key.removesuffix(group.tag) for key in keys])


def _runs(wanted: Wanted, length: int) -> Iterator[tuple[CacheGroup, range, np.ndarray]]:
    """Each run of neighbouring columns of one group: its tokens up to `length`, and its pages [columns, width]."""
    for _, run in itertools.groupby(enumerate(wanted), lambda x: (x[1][0].group.number, x[1][0].number - x[0])):
        columns, pages = zip(*(each for _, each in run), strict=True)
        group, first = columns[0].group, columns[0].number
        yield group, range(first * group.span, min(length, (first + len(columns)) * group.span)), np.array(pages)
