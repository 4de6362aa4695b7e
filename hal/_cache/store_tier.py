"""The prefix store as one of a pool's tiers."""

import functools
import itertools
from collections import ChainMap, deque
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from hal._cache.blocks import Keyed, Origin
from hal._cache.groups.base import CacheGroup
from hal._cache.pool import Pool
from hal._cache.prefixes import Found, Wanted, columns_of_hit, resumable
from hal._cache.request import Request
from hal._cache.transfers import side_of
from hal._core.prefix_keys import Prompt, digest
from hal._store.prefixes import LayerGroup, Missing, StoredPrefixes, StoredPrompt, require_shard
from hal._store.records import Record, Records
from hal._store.schema import Schema
from hal.transfer._rows.side import Shards

_NOTHING = Found(0, lambda _: 0)


class StoreTier:
    """Copies each published column to the write queue. When that is full, the column waits in the pool's own pages.

    So does a column that a request uses, and that the store has lost. A later commit, `free` or `flush` queues them.
    """

    name = "store"

    def __init__(self, pool: Pool, records: Records, shard: Shards) -> None:
        # It keeps only the pool's parts, because a reference cycle would delay the freeing of the pool's memory.
        self._geometry, self._index, self._buffers = pool.geometry, pool.blocks.index, pool.buffers
        self._requests, self.label = pool.requests, ""
        self.records, self._side, self._shard = records, side_of(pool, shard, None), shard
        self.require_shard()
        self._groups = [
            LayerGroup(tuple(sorted(x.lists)), x.span, functools.partial(_first_needed, x) if not x.lasts else None)
            for x in pool.groups
        ]
        self._store: StoredPrefixes | None = None
        self.older_layouts: list[Callable[[str, StoredPrefixes], StoredPrefixes]] = []
        """Each makes a reader of what an earlier release stored for a model, if its layers were others then."""
        self._readers: list[StoredPrefixes] = []
        self._waiting: dict[bytes, Record] = {}
        self._lost: deque[tuple[bytes, Record]] = deque()  # what the queue's thread has found to be missing
        self._losses_seen = 0

    @property
    def nbytes(self) -> int:
        return self.records.stats().bytes_written

    def use_for(self, model: str) -> None:
        schema = Schema(model, self._side, [(each.window, each.chunk) for each in self._geometry.attentions])
        self._store = StoredPrefixes(self.records, schema, self._groups, self._geometry.hash_unit, self.label or model)
        self._readers = [self._store, *(reader(model, self._store) for reader in self.older_layouts)]

    def clear(self) -> None:
        """Stops using the store until `use_for` names the new model."""
        self._store, self._waiting, self._lost = None, {}, deque()  # late answers go to the old queue

    def require_shard(self) -> None:
        require_shard(self._shard)

    # Reading.

    def find(self, request: Request, most: int) -> Found:
        if self._store is not None and not self.records.resting and most >= self._geometry.hash_unit:
            with self.records.reporting():
                unit = 1 if self._side.states else self._geometry.resume_unit  # a state may lie within a block
                found = (reader.find(request, most, unit) for reader in self._readers)
                stored, length, lasting = max(found, key=lambda each: each[1])
                return Found(length, functools.partial(self._fill, stored, length), lasting)
        return _NOTHING

    def _fill(self, stored: StoredPrompt, length: int, wanted: Wanted) -> int | None:
        assert self._store is not None
        with self.records.reporting():
            try:
                for group, tokens, pages in _runs(wanted, length):
                    group.load(self._buffers, stored, tokens, pages)
            except Missing as missing:
                return missing.token
            if stored.writer != self._store.writer:  # `on_add` marks this pool's own
                stored.touch(length)
            return None
        return 0

    # Writing.

    def on_add(self, request: Request, known: int) -> None:
        if (store := self._store) is None or self.records.resting:
            return
        with self.records.reporting():
            unit, held = self._geometry.hash_unit, dict[bytes, Record]()
            for group in self._geometry.groups:
                ends = {digest(request, unit, end) + group.tag: end for end in range(unit, known + 1, unit)}
                held |= _records(store, request, group, {key: end for key, end in ends.items() if key in self._index})
            lacking = self.records.lacking(list(held.values()))
            self._waiting |= {key: record for key, record in held.items() if record in lacking}
            self._touch(request, request.length, known)

    def on_publish(self, keys: dict[bytes, Origin]) -> None:
        if (store := self._store) is None:
            return
        for request, own in itertools.groupby(keys.items(), lambda each: each[1][0]):
            ends = {key: end for key, (_, end) in own}
            self._waiting |= _records(store, request, self._group_of(next(iter(ends))), ends)
        self._enqueue(self._index)

    def on_reclaim(self, pages: Keyed, worth_saving: Collection[bytes], keep: Collection[bytes]) -> None:
        if self._lost or any(key in self._waiting for key in pages):
            self._enqueue(ChainMap(pages, self._index))
        for key in pages if self._waiting else ():
            if self._waiting.pop(key, None) and self._store is not None:
                self._store.drop(self._group_of(key).number, 1)

    def on_free(self, request: Request) -> None:
        self._enqueue(self._index)
        self._check(request)

    def flush(self, locked: Callable[[Callable[[], None]], object]) -> None:
        """`locked` runs a call under the pool's lock, which is free while this waits."""

        def enqueue() -> None:
            self._enqueue(self._index)

        for begin in (enqueue, self._check_after_losses):
            locked(begin)
            while self.records.drain() and (self._waiting or self._lost):
                locked(enqueue)

    def _group_of(self, key: bytes) -> CacheGroup:
        return next(group for group in self._geometry.groups if key.endswith(group.tag))

    def _check_after_losses(self) -> None:
        """The store may have lost the start of a request that is still running, and so refused the rest."""
        stats = self.records.stats()
        before, self._losses_seen = self._losses_seen, stats.records_dropped + stats.errors
        for request in self._requests.values() if self._losses_seen != before else ():
            if not request.barred:
                self._check(request)

    def _check(self, request: Request) -> None:
        """As `on_add`, but it does not wait for the answer."""
        if self._store is None or self.records.resting:
            return
        with self.records.reporting():
            length = resumable(self._geometry, request, request.length)
            self._touch(request, length, length, self._lost)

    def _touch(
        self, request: Request, length: int, known: int, lost: deque[tuple[bytes, Record]] | None = None
    ) -> None:
        """Marks what a hit of `length` needs as used, and the lasting groups up to `known`."""
        assert self._store is not None
        needed, used = columns_of_hit(self._geometry, request, length), dict[bytes, Record]()
        for group in self._geometry.groups:
            if group.lasts:
                ends = {group.key(request, x): (x + 1) * group.span for x in range(known // group.span)}
            else:
                ends = {x.key: group.key_end(x.number, length) for x in needed if x.group is group and x.key}
            used |= _records(self._store, request, group, ends)
        named = {record.name: (key, record) for key, record in used.items() if key not in self._waiting}

        def on_gone(names: list[str]) -> None:
            if lost is not None:
                lost.extend(named[name] for name in names if name in named)

        self.records.touch(list(used.values()), self._store.member, on_gone)

    def _enqueue(self, pages: Mapping[bytes, np.ndarray]) -> None:
        """Copies waiting columns, their starts first, as far as the queue has room."""
        while self._lost:
            key, record = self._lost.popleft()
            if key in pages:
                self._waiting[key] = record
        if (store := self._store) is None or not self._waiting or not (self.records.has_room or self.records.resting):
            return
        for group in (self._geometry.groups[number] for number in store.save_order):
            own, count = [key for key in self._waiting if key.endswith(group.tag)], store.batch_size(group.number)
            dropped = [self._waiting.pop(key) for key in own if key not in pages or self.records.resting]
            store.drop(group.number, len(dropped))
            keys = sorted((key for key in own if key in self._waiting), key=lambda key: self._waiting[key].end)
            for batch in (keys[at : at + count] for at in range(0, len(keys), count)):
                if not self.records.has_room:
                    return
                records = [self._waiting.pop(key) for key in batch]
                with self.records.reporting(writing=True):
                    group.save(self._buffers, store, records, np.array([pages[key] for key in batch]))


def _first_needed(group: CacheGroup, length: int) -> int:
    return group.hit_columns(length).start * group.span


def _records(store: StoredPrefixes, request: Prompt, group: CacheGroup, ends: dict[bytes, int]) -> dict[bytes, Record]:
    return dict(zip(ends, store.own(request, group.number, list(ends.values())), strict=True))


def _runs(wanted: Wanted, length: int) -> Iterator[tuple[CacheGroup, range, np.ndarray]]:
    """Each run of neighbouring columns of one group: its tokens up to `length`, and its pages [columns, width]."""
    for _, run in itertools.groupby(enumerate(wanted), lambda x: (x[1][0].group.number, x[1][0].number - x[0])):
        columns, pages = zip(*(each for _, each in run), strict=True)
        group, first = columns[0].group, columns[0].number
        yield group, range(first * group.span, min(length, (first + len(columns)) * group.span)), np.array(pages)
