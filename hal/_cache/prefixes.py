"""Publishes full pages, and finds a new request's longest prefix among them and in the tiers."""

from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from hal._cache.allocator import Allocator, Keyed
from hal._cache.geometry import Geometry, Kind
from hal._cache.keys import Column, Keys
from hal._cache.lists import PageLists
from hal._cache.retention import Recurrent
from hal._cache.sequence import Sequence
from hal._cache.table import BlockTable
from hal._cache.tiers import Found, Tier
from hal._core.arithmetic import cdiv

DEVICE = "device"
_TRIES = 3  # after a failure a tier offers a shorter prefix, which may be damaged too


class Prefixes:
    """`tiers` are in the order in which they are asked, the nearest first."""

    def __init__(self, geometry: Geometry, allocator: Allocator) -> None:
        self._geometry, self._allocator = geometry, allocator
        self.tiers: list[Tier] = []
        self.keys = Keys(geometry)
        self._returning: list[bytes] = []

    # Publishing and reclaiming.

    def publish(self, sequences: dict[int, Sequence], lists: PageLists) -> None:
        """Publishes the full pages that these sequences have not offered yet. Each is given by its place in `lists`."""
        offering = [
            (place, sequence, min(sequence.length, len(sequence.tokens)))
            for place, sequence in sequences.items()
            if not sequence.barred
        ]
        for kind in self._geometry.attention_kinds:
            keys, places, columns = [], [], []
            for place, sequence, end in offering:
                first = sequence.published // kind.span
                if kind.retention.expires:
                    first = max(first, self._first_whole_column(sequence, kind, lists, place))
                for column in range(first, end // kind.span):
                    keys.append(self.keys.of(sequence, kind, column))
                    places.append(place)
                    columns.append(column)
            if keys:
                numbers = self._geometry.list_numbers(np.array(places), kind.lanes)
                self.publish_pages(keys, lists.at(numbers, np.array(columns)[:, None]))
        for _, sequence, end in offering:
            sequence.published = end

    def publish_pages(self, keys: list[bytes], pages: np.ndarray) -> None:
        """Publishes pages [keys, lanes] of one kind, and tells the tiers."""
        new = self._allocator.publish(keys, pages)
        for tier in self.tiers:
            tier.on_publish(new)

    def _first_whole_column(self, sequence: Sequence, kind: Kind, lists: PageLists, place: int) -> int:
        held, received = lists.first[place * len(self._geometry.spans) + kind.lanes[0]], sequence.received_from
        return max(int(held), 0 if isinstance(received, int) else cdiv(int(received[kind.lanes].max()), kind.span))

    def demote_passed(self, sequence: Sequence, start: int) -> None:
        """After a step from `start`, marks the expired pages that no likely hit needs as the first to be reclaimed."""
        keys = self.keys
        before, now = keys.resumable(sequence, start), keys.resumable(sequence, sequence.length)
        for kind in self._geometry.expiring_kinds:
            if isinstance(kind.retention, Recurrent):
                passed = keys.columns(kind, before)
            else:
                passed = range(keys.columns(kind, before).start, keys.columns(kind, now).start)
            wanted = [keys.columns(kind, point) for point in (now, *sequence.resume_points)]
            unwanted = (column for column in passed if not any(column in columns for columns in wanted))
            self._allocator.demote(self._keys_of(sequence, kind, unwanted))

    def on_free(self, sequence: Sequence) -> None:
        """Marks the expired pages that a likely hit needs as just used, so that they last as long as the others."""
        latest = self.keys.resumable(sequence, sequence.length)
        for point in (*(point for point in sequence.resume_points if point <= latest), latest):
            for kind in self._geometry.expiring_kinds:
                self._allocator.refresh(self._keys_of(sequence, kind, reversed(self.keys.columns(kind, point))))
        for tier in self.tiers:
            tier.on_free(sequence)

    def on_reclaim(self, pages: Keyed, worth_saving: Collection[bytes]) -> None:
        for tier in self.tiers if pages else ():
            tier.on_reclaim(pages, worth_saving, self._returning)

    def clear(self) -> None:
        self._allocator.unpublish_all()
        for tier in self.tiers:
            tier.clear()

    # Finding.

    def attach(self, table: BlockTable, sequence: Sequence, most: int) -> tuple[PageLists, Counter[str]]:
        """Moves a new sequence to the end of its longest known prefix of up to `most` tokens.

        Returns its pages, which are loose in the table, and how many tokens each tier added to the hit.
        """
        keys, geometry, known = self.keys, self._geometry, self._allocator.index.__contains__
        branch = keys.longest(sequence, geometry.lasting_kinds, known, most)
        length = keys.longest(sequence, geometry.expiring_kinds, known, branch)
        lists, hits = self._lists(keys.needed(sequence, length), {}, length), Counter({DEVICE: length})
        for tier in self.tiers:
            bound: int | None = most
            for _ in range(_TRIES):
                if bound is None or bound <= length:
                    break
                found = tier.find(sequence, bound)
                branch = max(branch, found.lasting_length)
                if found.length <= length:
                    break
                fetched, bound = self._fetch(table, sequence, found, lists)
                if fetched is not None:
                    lists, hits[tier.name], length = fetched, found.length - length, found.length
        sequence.length = sequence.published = sequence.hit = length
        # Later requests are likely to resume where this prompt left a known prefix, or at its end.
        points = length, branch, most, sequence.prompt_length
        sequence.resume_points = tuple({keys.resumable(sequence, point) for point in points})
        del sequence.digests[length // geometry.hash_unit + 1 :]  # later steps may run other tokens
        return lists, hits

    def held_run(self, sequence: Sequence, kind: Kind, first: int) -> list[np.ndarray]:
        """The pool's pages for the sequence's columns from `first` on, up to the first that it lacks."""
        found: list[np.ndarray] = []
        for key in self._keys_of(sequence, kind, range(first, len(sequence.tokens) // kind.span)):
            if key not in self._allocator.index:
                break
            found.append(self._allocator.index[key])
        return found

    def _keys_of(self, sequence: Sequence, kind: Kind, columns: Iterable[int]) -> Iterable[bytes]:
        return (self.keys.of(sequence, kind, column) for column in columns)

    def _fetch(
        self, table: BlockTable, sequence: Sequence, found: Found, fallback: PageLists
    ) -> tuple[PageLists | None, int | None]:
        """Loads a tier's prefix into the pool, without reclaiming the `fallback` pages.

        Returns its lists and None. If that fails, it returns None and a shorter length to try, if there is one.
        """
        index, needed = self._allocator.index, self.keys.needed(sequence, found.length)
        absent = [column for column in needed if column.key not in index]
        present = [page for column in needed if column.key in index for page in index[column.key]]
        table.drop_loose()
        table.borrow(np.concatenate([fallback.pages, np.array(present, dtype=np.int32)]))
        counts = [len(column.kind.lanes) for column in absent]
        if sum(counts) > self._allocator.available:
            return None, None
        self._returning = [column.key for column in absent if column.key]
        wanted = list(zip(absent, np.split(table.take(sum(counts)), np.cumsum(counts)), strict=False))
        self._returning = []
        if (shorter := found.fill(wanted)) is not None:
            return None, shorter
        for column, pages in wanted:
            if column.key is not None:
                self._allocator.publish([column.key], pages[None])
        taken = {(column.kind.tag, column.number): pages for column, pages in wanted}
        return self._lists(needed, taken, found.length), None

    def _lists(self, needed: list[Column], taken: dict[tuple[bytes, int], np.ndarray], length: int) -> PageLists:
        first, end = np.zeros((2, len(self._geometry.spans)), dtype=np.int64)
        for kind in self._geometry.kinds:
            columns = self.keys.columns(kind, length)
            first[kind.lanes], end[kind.lanes] = columns.start, columns.stop
        lists, index = PageLists(first, end, np.empty((end - first).sum(), dtype=np.int32)), self._allocator.index
        for kind in self._geometry.kinds:
            if own := [column for column in needed if column.kind is kind]:
                indices = lists.locate(kind.lanes, np.array([column.number for column in own])[:, None])
                lists.pages[indices] = [index[key] if key else taken[kind.tag, number] for _, number, key in own]
        return lists
