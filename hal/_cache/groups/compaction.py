"""Moves the entries that survive an eviction together, and frees the emptied pages. Shared pages are copied first."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hal._cache.blocks import BlockPool
from hal._cache.copies import EntryMove
from hal._cache.tables import BlockTable

WHAT = "Evicting from a request that shares its blocks"


class Compaction:
    """The moves and pages that an eviction needs.

    sources: [lists, entries], the old index of each entry that remains, or -1.
    """

    def __init__(self, blocks: BlockPool, old: BlockTable, sources: np.ndarray) -> None:
        self._blocks, self._old, self._sources = blocks, old.pages, sources
        self.lengths: np.ndarray = (sources >= 0).sum(1)
        self.table = old.cut(self.lengths)
        """The pages that it keeps, of which it must copy the `shared_written` ones."""
        kept, self._moved = self.table.pages, (sources >= 0) & (sources != np.arange(sources.shape[1]))
        lists, entries = self._moved.nonzero()
        self._written = np.zeros(kept.shape, dtype=bool)
        self._written[entries // old.size, lists] = True
        self.shared_written = self._written & (blocks.holders[kept] > 1)
        dropped = np.concatenate([self._old[: len(kept)][kept < 0], self._old[len(kept) :].ravel()])
        self._freed = dropped[(dropped >= 0) & (blocks.holders[dropped] == 1)]
        self.cost = int(self.shared_written.sum()) - len(self._freed)
        """How many more pages the pool has in use afterwards. Usually it is negative."""

    def prepare(self, lists: dict[int, range]) -> tuple[BlockTable, list[Callable[[], None]]]:
        """Takes the pages for its copies. Returns the new table, and the writes that fill it."""
        blocks, pages = self._blocks, self.table.pages.copy()
        blocks.require(self.cost, WHAT)
        # Published pages are copied too, to spare the prefix, unless room is so short that freed pages must be reused.
        replaced = self.shared_written | (self._written & blocks.published[pages])
        reused = self._freed[:0]
        if replaced.sum() > blocks.available:
            replaced = self.shared_written
            reused = self._freed[: replaced.sum()]
        pages[replaced] = np.concatenate([reused, blocks.take(int(replaced.sum()) - len(reused))])
        moves = self._moves(lists, pages, replaced)
        for move in moves if len(reused) else ():
            move.lift()
        return self.table.with_pages(pages), [partial(blocks.unpublish, pages[self._written]), *moves]

    def _moves(self, lists: dict[int, range], pages: np.ndarray, replaced: np.ndarray) -> list[EntryMove]:
        """One move for each layer, which bounds the temporary copy."""
        size, (numbers, targets) = self.table.size, (self._sources >= 0).nonzero()
        copied = self._moved[numbers, targets] | replaced[targets // size, numbers]
        numbers, targets = numbers[copied], targets[copied]
        read, write = (
            side[entries // size, numbers].astype(np.int64) * size + entries % size
            for side, entries in ((self._old, self._sources[numbers, targets]), (pages, targets))
        )
        moves = []
        for layer, own in lists.items():
            start, stop = np.searchsorted(numbers, (own.start, own.stop))
            if start < stop:
                moves.append(EntryMove(self._blocks.buffers, layer, read[start:stop], write[start:stop]))
        return moves
