"""The prefix store as one of a pool's tiers. It turns the pool's pages into the plain slots that the store takes."""

import functools
import itertools
from collections.abc import Collection, Iterator

import numpy as np

from hal._cache.allocator import Keyed
from hal._cache.geometry import Kind
from hal._cache.keys import Keys
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._cache.tiers import Found, Wanted
from hal._store.prefixes import LayerGroup, Missing, StoredPrefixes, StoredPrompt
from hal._store.records import Records
from hal._store.schema import LayerSlots, Schema
from hal.transfer._rows.side import Shards, Side

_NOTHING = Found(0, lambda _: 0)


class StoreTier:
    """Copies each published column to the write queue. When that is full, the column waits in the pool's own pages."""

    name = "store"

    def __init__(self, pool: Pool, records: Records, shard: Shards) -> None:
        # It keeps only the pool's parts, because a reference cycle would delay the freeing of the pool's memory.
        self._geometry, self._index, self._records = pool.geometry, pool.allocator.index, records
        self._keys, self._state = pool.prefixes.keys, pool.state
        geometry, storage = pool.geometry, pool.storage
        pairs = zip(geometry.token_fields, storage.extras, strict=True)
        extras = [{field: tensors[field] for field in fields} for fields, tensors in pairs]
        self._side = Side(storage.backend, storage.layers, shard, extras, geometry.states)
        self._groups = [
            LayerGroup(
                tuple(layer for layer, lanes in enumerate(geometry.lanes) if lanes.start in kind.lanes),
                kind.span,
                functools.partial(_first_needed, self._keys, kind) if kind.retention.expires else None,
            )
            for kind in geometry.kinds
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

    def _slots(self, kind: Kind, pages: np.ndarray) -> LayerSlots:
        """Each layer's slots in the columns `pages` [columns, the kind's lanes]."""
        slots = (pages.T[:, :, None].astype(np.int64) * kind.span + np.arange(kind.span)).reshape(len(kind.lanes), -1)
        of_lanes = functools.cache(lambda lanes: slots[np.searchsorted(kind.lanes, lanes)])
        return lambda layer: of_lanes(self._geometry.lanes[layer])

    # Reading.

    def find(self, sequence: Sequence, most: int) -> Found:
        if self._store is not None and not self._records.resting and most >= self._geometry.hash_unit:
            with self._records.reporting():
                stored, length, lasting = self._store.find(sequence, most, self._geometry.resume_unit)
                return Found(length, functools.partial(self._fill, stored, length), lasting)
        return _NOTHING

    def _fill(self, stored: StoredPrompt, length: int, wanted: Wanted) -> int | None:
        assert self._store is not None
        with self._records.reporting():
            try:
                for kind, tokens, pages in _runs(wanted, length):
                    if self._groups[kind.number].layers:
                        stored.load(kind.number, tokens, self._slots(kind, pages))
                    else:
                        whole, layers = self._state.blank(), range(len(self._geometry.states))
                        stored.load_state(kind.number, length, [self._state.fields(whole, x) for x in layers])
                        self._state.write(pages[0], whole)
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

    def on_free(self, sequence: Sequence) -> None:
        if self._store is None or self._records.resting:
            return
        self.enqueue_waiting()
        with self._records.reporting():
            needed, named = self._keys.needed(sequence, self._keys.resumable(sequence, sequence.length)), []
            for kind in self._geometry.kinds:
                keys = {x.number * kind.span: x.key for x in needed if x.kind is kind and x.key}
                named += list(zip(keys, _names(self._store, kind, keys.values()), strict=True))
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
        for kind in self._geometry.kinds:
            keys, count = [key for key in pages if key.endswith(kind.tag)], store.batch_size(kind.number)
            for batch in (keys[at : at + count] for at in range(0, len(keys), count)):
                if not self._records.has_room:
                    return
                with self._records.reporting():
                    names, own = _names(store, kind, batch), np.array([pages[key] for key in batch])
                    if self._groups[kind.number].layers:
                        store.save(kind.number, names, self._slots(kind, own))
                    else:
                        layers = range(len(self._geometry.states))
                        states = ([self._state.read(each, layer) for layer in layers] for each in own)
                        store.save_states(kind.number, names, states)
                for key in batch:
                    self._waiting.pop(key, None)


def _first_needed(keys: Keys, kind: Kind, length: int) -> int:
    return keys.columns(kind, length).start * kind.span


def _names(store: StoredPrefixes, kind: Kind, keys: Collection[bytes]) -> list[str]:
    return store.names(kind.number, [key.removesuffix(kind.tag) for key in keys])


def _runs(wanted: Wanted, length: int) -> Iterator[tuple[Kind, range, np.ndarray]]:
    """Each run of neighbouring columns of one kind: its tokens up to `length`, and its pages [columns, lanes]."""
    for _, run in itertools.groupby(enumerate(wanted), lambda x: (x[1][0].kind.number, x[1][0].number - x[0])):
        columns, pages = zip(*(each for _, each in run), strict=True)
        kind, first = columns[0].kind, columns[0].number
        yield kind, range(first * kind.span, min(length, (first + len(columns)) * kind.span)), np.array(pages)
