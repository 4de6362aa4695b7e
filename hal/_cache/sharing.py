"""Finds the pages that a step must copy before it writes to them."""

from collections import Counter

import numpy as np

from hal._cache.eviction.gathering import writes_scores
from hal._cache.lists import PageLists
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence


class Sharing:
    """Decides for one sequence after another. A page's last holder needs no copy.

    If it is `wary`, it allows for other requests that would begin to keep scores in the same step.
    """

    def __init__(self, pool: Pool, wary: bool = False) -> None:
        self._pool, self._wary = pool, wary
        self._leaving: Counter[int] = Counter()
        self._scorers: Counter[int] | None = None

    def to_copy(self, sequence: Sequence, lists: PageLists, entries: np.ndarray, tokens: int) -> np.ndarray:
        """Where in `lists.pages` the pages lie that the sequence must copy to add `tokens` to its `entries` [lanes]."""
        holders = self._pool.allocator.holders
        places = tail_places(self._pool, lists, entries)
        staying = holders[lists.pages[places]] - [self._leaving[page] for page in lists.pages[places].tolist()]
        places = places[staying > 1]
        if writes_scores(sequence, tokens):
            places = np.union1d(places, self._scored_by_others(sequence, lists, places))
        self._leaving.update(lists.pages[places].tolist())
        return places

    def _scored_by_others(self, sequence: Sequence, lists: PageLists, copied: np.ndarray) -> np.ndarray:
        """Only holders that keep scores mind if the score fields of a page change."""
        evictable = np.isin(lists.coordinates()[0], self._pool.geometry.evictable)
        shared = np.flatnonzero(evictable & (self._pool.allocator.holders[lists.pages] > 1))
        contested = []
        for place, page in zip(shared.tolist(), lists.pages[shared].tolist(), strict=True):
            scorers = self._count_scorers()
            scorers[page] -= self._scores(sequence)
            if scorers[page] > 0:
                contested.append(place)
            elif place not in copied:
                scorers[page] += 1
        return np.array(contested, dtype=np.int64)

    def _scores(self, sequence: Sequence) -> bool:
        may_begin = sequence.policy is not None and sequence.length < sequence.prompt_length
        return sequence.has_scores or (self._wary and may_begin)

    def _count_scorers(self) -> Counter[int]:
        if self._scorers is None:
            table = self._pool.table
            scoring = [holder for holder in table.holders() if isinstance(holder, Sequence) and self._scores(holder)]
            self._scorers = Counter(table.joined(scoring).pages.tolist())
        return self._scorers


def may_copy(sequence: Sequence, tokens: int) -> bool:
    """Whether `Sharing` need look at the sequence. Its first scores go into pages that it may have hit."""
    return sequence.may_share or (not sequence.has_scores and writes_scores(sequence, tokens))


def tail_places(pool: Pool, lists: PageLists, entries: np.ndarray) -> np.ndarray:
    """Where in one sequence's `lists.pages` its partly filled pages lie."""
    columns, filled = np.divmod(entries, pool.geometry.spans)
    lanes = np.flatnonzero(filled)
    return lists.places(lanes, columns[lanes])


def spent_state(pool: Pool, lists: PageLists, first_kept: np.ndarray) -> np.ndarray:
    """The pages of recurrent states that a step leaves behind, and that may take its new ones as nobody shares them.

    first_kept: [seqs, lanes], for the sequences whose joined `lists` these are.
    """
    geometry = pool.geometry
    numbers = geometry.list_numbers(np.arange(len(first_kept)), geometry.state_lanes).ravel()
    pages = lists.select(numbers).clipped(end=first_kept.ravel()[numbers]).pages
    unshared: np.ndarray = pages[pool.allocator.holders[pages] == 1]
    return unshared
