"""Moves the entries that survive an eviction together, and frees the emptied pages. Shared pages are copied first."""

import contextlib
import dataclasses
from collections.abc import Hashable

import numpy as np

from hal._cache.copies import EntryMove
from hal._cache.eviction.ranking import Entries
from hal._cache.lists import PageLists
from hal._cache.pool import Pool, writing
from hal._cache.sequence import Sequence
from hal._core import values
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError, OutOfBlocksError

WHAT = "Evicting from a request that shares its blocks"


class Compaction:
    """The moves and pages that an eviction needs. Nothing changes until `apply`.

    sources: [evictable lanes, entries], the old index of each entry that remains, or -1.
    """

    def __init__(self, pool: Pool, sequence: Sequence, sources: np.ndarray) -> None:
        self._pool, self._sequence, self._sources = pool, sequence, sources
        geometry, self._old = pool.geometry, pool.table[sequence]
        self.entries = entries_after(pool, sequence, sources)
        ends = cdiv(self.entries, geometry.spans)
        self.lists = self._old.clipped(end=ends)
        """The pages that it keeps, of which it must copy the `shared_written` ones."""
        self._moved = (sources >= 0) & (sources != np.arange(sources.shape[1]))
        self._written = np.zeros(len(self.lists.pages), dtype=bool)
        self._written[self._locate(self.lists, *self._moved.nonzero())] = True
        self.shared_written = self._written & (pool.allocator.holders[self.lists.pages] > 1)
        lanes, columns = self._old.coordinates()
        self._freed = self._old.pages[(columns >= ends[lanes]) & (pool.allocator.holders[self._old.pages] == 1)]
        self.cost = int(self.shared_written.sum()) - len(self._freed)
        """How many more pages the pool has in use afterwards. Usually it is negative."""

    def apply(self) -> None:
        pool, sequence, allocator = self._pool, self._sequence, self._pool.allocator
        pool.table.require(self.cost, WHAT)
        # Published pages are copied too, to spare the prefix, unless room is so short that freed pages must be reused.
        replaced = self.shared_written | (self._written & allocator.published[self.lists.pages])
        recycled = self._freed[:0]
        if replaced.sum() > allocator.available:
            replaced = self.shared_written
            recycled = self._freed[: replaced.sum()]
        fresh = pool.table.take(int(replaced.sum()) - len(recycled))
        lists = self.lists.replaced(replaced, np.concatenate([recycled, fresh]))
        moves = self._moves(lists, replaced)
        for move in moves if len(recycled) else ():
            move.lift()
        overwritten, evicted = lists.pages[self._written], sequence.length - self.entries

        def record() -> None:
            sequence.evicted, sequence.evicted_at, sequence.barred = evicted, sequence.length, True
            sequence.due, sequence.may_share = None, True
            sequence.has_scores = sequence.policy is not None and sequence.policy.when != "prompt"
            pool.table.assign([sequence], lists)

        pool.apply(lambda: allocator.unpublish(overwritten), *(writing(sequence, move) for move in moves), record)

    def _locate(self, lists: PageLists, lanes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        geometry = self._pool.geometry
        return lists.locate(geometry.evictable[lanes], entries // geometry.score_span)

    def _moves(self, lists: PageLists, replaced: np.ndarray) -> list[EntryMove]:
        """One move for each layer, which bounds the temporary copy."""
        geometry, span = self._pool.geometry, self._pool.geometry.score_span
        lanes, targets = (self._sources >= 0).nonzero()
        copied = self._moved[lanes, targets] | replaced[self._locate(lists, lanes, targets)]
        lanes, targets = lanes[copied], targets[copied]
        sources = self._sources[lanes, targets]
        read, write = (
            side.pages[self._locate(side, lanes, entries)].astype(np.int64) * span + entries % span
            for side, entries in ((self._old, sources), (lists, targets))
        )
        moves = []
        for layer, own in geometry.score_lanes.items():
            start, stop = np.searchsorted(lanes, (own.start, own.stop))
            if start < stop:
                moves.append(EntryMove(self._pool.storage, layer, read[start:stop], write[start:stop]))
        return moves


def entries_after(pool: Pool, sequence: Sequence, sources: np.ndarray) -> np.ndarray:
    """[lanes]: each lane's length once only the survivors remain."""
    entries = pool.entries(sequence)
    entries[pool.geometry.evictable] = (sources >= 0).sum(1)
    return entries


def compact_if_due(pool: Pool, sequence: Sequence) -> None:
    """If shared pages cannot be copied yet, the eviction stays due, and the sequence's next step begins with it."""
    if sequence.due is not None:
        with contextlib.suppress(OutOfBlocksError):
            Compaction(pool, sequence, sequence.due).apply()


def compress(pool: Pool, request: Hashable, evict_to_tokens: int | None) -> int:
    sequence = pool.settled(request)
    policy = sequence.policy
    if policy is None or policy.when == "prompt":
        raise HalError(
            f"Request {values.show(request)} keeps no running scores. "
            "Add it with eviction=hal.Eviction(tokens, when='manual') or 'continual'."
        )
    if not sequence.has_scores or (policy.when == "manual" and sequence.length < sequence.prompt_length):
        raise HalError(f"Request {values.show(request)} has no scores yet. Run the rest of its prompt first.")
    if evict_to_tokens is not None:
        policy = dataclasses.replace(policy, evict_to_tokens=evict_to_tokens)
    before = pool.table[sequence]
    entries = Entries(pool, before, pool.entries(sequence), sequence.length)
    if (sources := entries.survivors(policy, *entries.read())) is not None:
        Compaction(pool, sequence, sources).apply()
    sequence.due = None
    return len(before.pages) - len(pool.table[sequence].pages)
