"""Block tables. They never change: each operation returns a new one, so forks may share them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hal._core.arithmetic import cdiv

NO_PAGES = np.empty(0, dtype=np.int32)


class BlockTable(NamedTuple):
    """One request's pages in one cache group: `width` lists side by side, with `size` entries in a page."""

    size: int
    width: int
    start: int = 0
    """The first entry that it holds. Earlier columns take no memory."""
    data: bytes = b""
    """`pages` as bytes, of which hundreds can be joined in microseconds."""

    @property
    def first(self) -> int:
        """The first column that it holds."""
        return self.start // self.size

    @property
    def pages(self) -> np.ndarray:
        """int32 [columns from `first` on, width]. A list that is shorter than the others is padded with -1."""
        return np.frombuffer(self.data, np.int32).reshape(-1, self.width)

    def with_pages(self, pages: np.ndarray) -> "BlockTable":
        return BlockTable(self.size, self.width, self.start, pages.astype(np.int32, copy=False).tobytes())

    def extended(self, data: bytes) -> "BlockTable":
        return BlockTable(self.size, self.width, self.start, self.data + data)

    def from_column(self, column: int) -> "BlockTable":
        if column <= self.first:
            return self
        return BlockTable(
            self.size, self.width, column * self.size, self.data[(column - self.first) * 4 * self.width :]
        )

    def cut(self, lengths: np.ndarray) -> "BlockTable":
        """Keeps the pages that lists of `lengths` [width] need."""
        counts = np.maximum(cdiv(lengths, self.size) - self.first, 0)
        pages = self.pages[: counts.max()]
        return self.with_pages(np.where(np.arange(len(pages))[:, None] < counts, pages, -1))

    def tails(self, lengths: np.ndarray) -> np.ndarray:
        """The flat indices in `pages` of the pages that lists of `lengths` [width] fill only in part."""
        lists = np.flatnonzero(lengths % self.size)
        indices: np.ndarray = (lengths[lists] // self.size - self.first) * self.width + lists
        return indices

    def blocks(self, lists: range, block_size: int) -> np.ndarray:
        """int32 [lists, blocks from column 0 on]: the ids of a layer whose blocks divide these pages, or -1."""
        pages, repeat = self.pages[:, lists.start : lists.stop].T[:, :, None], self.size // block_size
        ids = np.where(pages >= 0, pages * repeat + np.arange(repeat, dtype=np.int32), -1).reshape(len(lists), -1)
        return np.pad(ids, ((0, 0), (self.first * repeat, 0)), constant_values=-1)

    def slots(self, lengths: np.ndarray, lists: range) -> np.ndarray:
        """int64 [lists, entries]: the slots of some lists, with -1 for an entry that one does not hold."""
        lengths, pages = lengths[lists.start : lists.stop, None], self.pages[:, lists.start : lists.stop].T
        slots = np.full((len(lists), lengths.max()), -1)
        entries = np.arange(self.start, slots.shape[1])
        held = pages[:, entries // self.size - self.first] * np.int64(self.size) + entries % self.size
        slots[:, self.start :] = np.where(entries < lengths, held, -1)
        return slots


def pages_of(tables: Iterable[BlockTable]) -> np.ndarray:
    """Every page of these tables, each table's in the order of its columns."""
    return pages_in([table.data for table in tables])


def pages_in(data: list[bytes]) -> np.ndarray:
    pages = np.frombuffer(b"".join(data), np.int32)
    held: np.ndarray = pages[pages >= 0]
    return held


def runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the items of runs that have these lengths.

    For counts [2, 1], it returns each item's run, [0, 0, 1], and its offset in that run, [0, 1, 0].
    """
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
