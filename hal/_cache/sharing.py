"""Finds the pages that a step must copy before it writes to them."""

from collections import Counter

import numpy as np

from hal._cache.eviction.gathering import writes_scores
from hal._cache.lists import PageLists
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence


class Sharing:
    """Decides which shared pages to copy, for one sequence after another. A page's last holder needs no copy.

    With `worst_case`, it assumes that every other request that could begin to keep scores in this step does so.
    """

    def __init__(self, pool: Pool, worst_case: bool = False) -> None:
        self._pool, self._worst_case = pool, worst_case
        self._leaving: Counter[int] = Counter()
        self._scorers: Counter[int] | None = None

    def to_copy(self, sequence: Sequence, lists: PageLists, entries: np.ndarray, tokens: int) -> np.ndarray:
        """The indices in `lists.pages` of the pages to copy before `tokens` are added to its `entries` [lanes]."""
        holders = self._pool.allocator.holders
        indices = locate_tails(self._pool, lists, entries)
        staying = holders[lists.pages[indices]] - [self._leaving[page] for page in lists.pages[indices].tolist()]
        indices = indices[staying > 1]
        if writes_scores(sequence, tokens):
            indices = np.union1d(indices, self._scored_by_others(sequence, lists, indices))
        self._leaving.update(lists.pages[indices].tolist())
        return indices

    def _scored_by_others(self, sequence: Sequence, lists: PageLists, copied: np.ndarray) -> np.ndarray:
        """The indices of the pages in which another holder keeps scores. Other holders do not mind a change."""
        evictable = np.isin(lists.coordinates()[0], self._pool.geometry.evictable)
        shared = np.flatnonzero(evictable & (self._pool.allocator.holders[lists.pages] > 1))
        contested = []
        for index, page in zip(shared.tolist(), lists.pages[shared].tolist(), strict=True):
            scorers = self._count_scorers()
            scorers[page] -= self._scores(sequence)
            if scorers[page] > 0:
                contested.append(index)
            elif index not in copied:
                scorers[page] += 1
        return np.array(contested, dtype=np.int64)

    def _scores(self, sequence: Sequence) -> bool:
        may_begin = sequence.policy is not None and sequence.length < sequence.prompt_length
        return sequence.has_scores or (self._worst_case and may_begin)

    def _count_scorers(self) -> Counter[int]:
        if self._scorers is None:
            table = self._pool.table
            scoring = [holder for holder in table.holders() if isinstance(holder, Sequence) and self._scores(holder)]
            self._scorers = Counter(table.joined(scoring).pages.tolist())
        return self._scorers


def may_copy(sequence: Sequence, tokens: int) -> bool:
    """Whether its next step might write to a shared page. Its first scores go into all its pages, even those it hit."""
    return sequence.may_share or (not sequence.has_scores and writes_scores(sequence, tokens))


def locate_tails(pool: Pool, lists: PageLists, entries: np.ndarray) -> np.ndarray:
    """The indices in one sequence's `lists.pages` of its partly filled pages."""
    columns, filled = np.divmod(entries, pool.geometry.spans)
    lanes = np.flatnonzero(filled)
    return lists.locate(lanes, columns[lanes])


def spent_state(pool: Pool, lists: PageLists, first_kept: np.ndarray) -> np.ndarray:
    """The unshared pages of the recurrent states that a step makes obsolete. The step's new states may reuse them.

    first_kept: [seqs, lanes], the first column that each of the joined `lists` keeps.
    """
    geometry = pool.geometry
    numbers = geometry.list_numbers(np.arange(len(first_kept)), geometry.state_lanes).ravel()
    pages = lists.select(numbers).clipped(end=first_kept.ravel()[numbers]).pages
    unshared: np.ndarray = pages[pool.allocator.holders[pages] == 1]
    return unshared
