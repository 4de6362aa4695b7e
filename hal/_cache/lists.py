"""Ragged lists of pages. They never change: each operation returns new ones."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

NO_PAGES = np.empty(0, dtype=np.int32)

Packed = tuple[bytes, bytes, bytes]
"""The arrays of a `PageLists` as bytes, of which hundreds can be joined or cut in microseconds."""


def runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the items of runs that have these lengths.

    For counts [2, 1], it returns each item's run, [0, 0, 1], and its offset in that run, [0, 1, 0].
    """
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class PageLists(NamedTuple):
    """The lanes of one sequence, or those of several sequences one after another.

    List i has pages for the columns from `first[i]` up to `end[i]`. Earlier columns have expired, and take no memory.
    """

    first: np.ndarray
    """int64 [lists]"""
    end: np.ndarray
    """int64 [lists]"""
    pages: np.ndarray
    """int32: the lists' pages, back to back."""

    @staticmethod
    def empty(count: int) -> "PageLists":
        nowhere = np.zeros(count, dtype=np.int64)
        return PageLists(nowhere, nowhere, NO_PAGES)

    @staticmethod
    def join(parts: Iterable[Packed]) -> "PageLists":
        first, end, pages = map(bytearray().join, zip((b"", b"", b""), *parts, strict=True))
        return PageLists(np.frombuffer(first, np.int64), np.frombuffer(end, np.int64), np.frombuffer(pages, np.int32))

    def split(self, count: int) -> Iterator[Packed]:
        """The inverse of joining `count` parts with equally many lists."""
        first, end, pages = (array.tobytes() for array in self)
        width = len(first) // count
        stops = (self.end - self.first).cumsum()[len(self.first) // count - 1 :: len(self.first) // count]
        start = 0
        for at, stop in zip(range(0, len(first), width), (stops * self.pages.itemsize).tolist(), strict=True):
            yield first[at : at + width], end[at : at + width], pages[start:stop]
            start = stop

    @property
    def offsets(self) -> np.ndarray:
        """[lists + 1]: where each list starts in `pages`, and then where the last one ends."""
        offsets = np.zeros(len(self.first) + 1, dtype=np.int64)
        (self.end - self.first).cumsum(out=offsets[1:])
        return offsets

    def locate(self, lists: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns the indices in `pages` of these columns of these lists. The two arrays are broadcast together."""
        counts = self.end - self.first
        found: np.ndarray = (counts.cumsum() - self.end)[lists] + columns
        return found

    def at(self, lists: np.ndarray, columns: np.ndarray) -> np.ndarray:
        found: np.ndarray = self.pages[self.locate(lists, columns)]
        return found

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The list and the column of each of `pages`."""
        lists, offsets = runs(self.end - self.first)
        return lists, self.first[lists] + offsets

    def select(self, lists: np.ndarray) -> "PageLists":
        return self._cut(lists, self.first[lists], self.end[lists])

    def clipped(self, first: np.ndarray | int = 0, end: np.ndarray | None = None) -> "PageLists":
        """Returns the lists without the columns before `first`, and without those from `end` on."""
        kept_first = np.maximum(self.first, first)
        kept_end = np.maximum(self.end if end is None else np.minimum(self.end, end), kept_first)
        return self._cut(np.arange(len(self.first)), kept_first, kept_end)

    def extended(self, counts: np.ndarray, pages: np.ndarray) -> "PageLists":
        """Returns the lists with `counts[i]` of the new `pages` added to list i."""
        if not len(pages):
            return self
        indices = (self.end - self.first).cumsum().repeat(counts) + np.arange(len(pages))
        is_old = np.ones(len(self.pages) + len(pages), dtype=bool)
        is_old[indices] = False
        joined = np.empty(len(is_old), dtype=np.int32)
        joined[indices], joined[is_old] = pages, self.pages
        return PageLists(self.first, self.end + counts, joined)

    def replaced(self, indices: np.ndarray, pages: np.ndarray) -> "PageLists":
        changed = self.pages.copy()
        changed[indices] = pages
        return PageLists(self.first, self.end, changed)

    def _cut(self, lists: np.ndarray, first: np.ndarray, end: np.ndarray) -> "PageLists":
        counts = end - first
        indices = (self.locate(lists, first) - (counts.cumsum() - counts)).repeat(counts)
        return PageLists(first, end, self.pages[indices + np.arange(len(indices))])
