"""Finds and publishes full pages by a chained hash of all the tokens up to their end."""

import contextlib
import json
from collections.abc import Callable, Iterable
from hashlib import sha256

import numpy as np

from hal._cache.allocator import Allocator, Keyed
from hal._cache.geometry import Geometry, Kind
from hal._cache.lists import PageLists
from hal._cache.retention import Recurrent
from hal._cache.sequence import Sequence
from hal._cache.table import BlockTable
from hal._cache.tiers import Tier
from hal._core.arithmetic import cdiv


class Prefixes:
    """The prefixes in the pool's own pages, and those that have gone from there to the `tier`."""

    def __init__(self, geometry: Geometry, allocator: Allocator, tier: Tier | None) -> None:
        self._geometry, self._allocator, self.tier = geometry, allocator, tier
        self._paged_kinds = [kind for kind in geometry.kinds if not isinstance(kind.retention, Recurrent)]
        self._returning: list[bytes] = []

    def key(self, sequence: Sequence, kind: Kind, column: int) -> bytes:
        """The key of one column of a kind's lanes. The sequence's tokens are known up to that column's end."""
        unit, digests = self._geometry.hash_unit, sequence.digests
        units = (column + 1) * kind.span // unit
        while (known := len(digests)) <= units:
            if known:
                digests.append(sha256(digests[-1] + sequence.tokens[(known - 1) * unit : known * unit]).digest())
            else:
                digests.append(sha256(json.dumps([sequence.adapter, sequence.salt]).encode()).digest())
        return digests[units] + kind.tag

    # Giving.

    def publish(self, sequences: dict[int, Sequence], lists: PageLists) -> None:
        """Offers the full pages that some sequences have not offered yet. They are keyed by their places in `lists`."""
        offering = [
            (place, sequence, min(sequence.length, len(sequence.tokens)))
            for place, sequence in sequences.items()
            if not sequence.barred
        ]
        for kind in self._paged_kinds:
            keys, places, columns = [], [], []
            for place, sequence, end in offering:
                first = sequence.published // kind.span
                if kind.retention.expires:
                    first = max(first, self._first_whole_column(sequence, kind, lists, place))
                for column in range(first, end // kind.span):
                    keys.append(self.key(sequence, kind, column))
                    places.append(place)
                    columns.append(column)
            if keys:
                numbers = self._geometry.list_numbers(np.array(places), kind.lanes)
                self._allocator.publish(keys, lists.at(numbers, np.array(columns)[:, None]))
        for _, sequence, end in offering:
            sequence.published = end

    def _first_whole_column(self, sequence: Sequence, kind: Kind, lists: PageLists, place: int) -> int:
        held, received = lists.first[place * len(self._geometry.spans) + kind.lanes[0]], sequence.received_from
        return max(int(held), 0 if isinstance(received, int) else cdiv(int(received[kind.lanes].max()), kind.span))

    def demote_passed(self, sequence: Sequence, start: int) -> None:
        """After a step from `start`, marks the expired pages that no likely hit needs as the first to be reclaimed."""
        before, now = self._resumable(sequence, start), self._resumable(sequence, sequence.length)
        for kind in self._geometry.expiring_kinds:
            if isinstance(kind.retention, Recurrent):
                passed = self._columns(kind, before)
            else:
                passed = range(self._columns(kind, before).start, self._columns(kind, now).start)
            wanted = [self._columns(kind, point) for point in (now, *sequence.resume_points)]
            unwanted = (column for column in passed if not any(column in columns for columns in wanted))
            self._allocator.demote(self.key(sequence, kind, column) for column in unwanted)

    def refresh_resume_points(self, sequence: Sequence) -> None:
        """What a finished request has already let go of should last as long as the pages that it still holds."""
        latest = self._resumable(sequence, sequence.length)
        for point in (*(point for point in sequence.resume_points if point <= latest), latest):
            for kind in self._geometry.expiring_kinds:
                self._allocator.refresh(self._keys(sequence, kind, reversed(self._columns(kind, point))))

    def save_reclaimed(self, reclaimed: Keyed) -> None:
        if reclaimed and self.tier is not None:
            with contextlib.suppress(Exception):  # a tier is only a help, so its failure must not fail a step
                self.tier.put(reclaimed, keep=[key for key in self._returning if key in self.tier])

    def clear(self) -> None:
        self._allocator.unpublish_all()
        if self.tier is not None:
            self.tier.clear()

    # Finding.

    def attach(self, table: BlockTable, sequence: Sequence, most: int) -> PageLists:
        """Moves a new sequence to the end of its longest known prefix of up to `most` tokens, and gives its pages."""
        index, tier = self._allocator.index, self.tier
        known = index.__contains__ if tier is None else (lambda key: key in index or key in tier)
        lasting = [kind for kind in self._geometry.kinds if not kind.retention.expires]
        branch = self._longest(sequence, lasting, known, most)
        length = self._longest(sequence, self._geometry.expiring_kinds, known, branch)
        if not self._fits(sequence, length):
            length = self._longest(sequence, self._geometry.kinds, index.__contains__, length)
        lists = self._gather(table, sequence, length)
        sequence.length = sequence.published = sequence.hit = length
        # Others will go on from where this prompt left a known one, from the same prompt, or from its next turn.
        points = length, branch, most, sequence.prompt_length
        sequence.resume_points = tuple({self._resumable(sequence, point) for point in points})
        del sequence.digests[length // self._geometry.hash_unit + 1 :]  # steps may yet give other tokens
        return lists

    def held_run(self, sequence: Sequence, kind: Kind, first: int) -> list[np.ndarray]:
        """The pool's pages for the sequence's columns from `first` on, up to the first that it lacks."""
        found: list[np.ndarray] = []
        for key in self._keys(sequence, kind, range(first, len(sequence.tokens) // kind.span)):
            if key not in self._allocator.index:
                break
            found.append(self._allocator.index[key])
        return found

    def _resumable(self, sequence: Sequence, length: int) -> int:
        unit = self._geometry.resume_unit
        return min(length, len(sequence.tokens)) // unit * unit

    def _columns(self, kind: Kind, length: int) -> range:
        """The columns that a hit of `length` tokens needs. A saved state has no earlier ones beside it."""
        margin = 0 if isinstance(kind.retention, Recurrent) else self._geometry.max_truncate
        return range(kind.first_column(length, margin), length // kind.span)

    def _keys(self, sequence: Sequence, kind: Kind, columns: Iterable[int]) -> Iterable[bytes]:
        return (self.key(sequence, kind, column) for column in columns)

    def _longest(self, sequence: Sequence, kinds: list[Kind], known: Callable[[bytes], bool], most: int) -> int:
        """The greatest length up to `most` from which all these kinds of layer can go on."""
        length = self._resumable(sequence, most)
        while True:
            gaps = (
                column * kind.span
                for kind in kinds
                for column in self._columns(kind, length)
                if not known(self.key(sequence, kind, column))
            )
            if (gap := next(gaps, None)) is None:
                return length
            length = self._resumable(sequence, gap)

    def _needed(self, sequence: Sequence, length: int) -> list[tuple[Kind, int, bytes]]:
        kinds = self._geometry.kinds
        return [(kind, at, self.key(sequence, kind, at)) for kind in kinds for at in self._columns(kind, length)]

    def _fits(self, sequence: Sequence, length: int) -> bool:
        """Whether there is room for the pages that must come back from the tier."""
        index, holders = self._allocator.index, self._allocator.holders
        if self.tier is None:
            return True
        needed = self._needed(sequence, length)
        taken = sum((holders[index[key]] == 0).sum() if key in index else len(kind.lanes) for kind, _, key in needed)
        return bool(taken <= self._allocator.available)

    def _gather(self, table: BlockTable, sequence: Sequence, length: int) -> PageLists:
        index, needed = self._allocator.index, self._needed(sequence, length)
        if absent := {key: kind for kind, _, key in needed if key not in index}:
            table.borrow(np.array([page for *_, key in needed for page in index.get(key, ())], dtype=np.int32))
            self._bring_back(table, absent)
        first, end = np.zeros((2, len(self._geometry.spans)), dtype=np.int64)
        for kind in self._geometry.kinds:
            first[kind.lanes], end[kind.lanes] = self._columns(kind, length).start, length // kind.span
        lists = PageLists(first, end, np.empty((end - first).sum(), dtype=np.int32))
        for kind in self._geometry.kinds:
            if columns := self._columns(kind, length):
                places = lists.places(kind.lanes, np.array(columns)[:, None])
                lists.pages[places] = [index[key] for key in self._keys(sequence, kind, columns)]
        return lists

    def _bring_back(self, table: BlockTable, absent: dict[bytes, Kind]) -> None:
        assert self.tier is not None
        self._returning = list(absent)  # or what `take` reclaims could push them out of the tier
        counts = [len(kind.lanes) for kind in absent.values()]
        returned = dict(zip(absent, np.split(table.take(sum(counts)), np.cumsum(counts[:-1], dtype=int)), strict=True))
        self._returning = []
        self.tier.get(returned)
        for key, pages in returned.items():
            self._allocator.publish([key], pages[None])
