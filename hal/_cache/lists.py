"""Ragged lists of pages. They never change: each operation returns new ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NO_PAGES = np.empty(0, dtype=np.int32)


def runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 1], each item's run [0, 0, 1] and its offset in that run [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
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
    def of(pages: np.ndarray) -> "PageLists":
        """A single list."""
        return PageLists(np.zeros(1, dtype=np.int64), np.array([len(pages)]), pages)

    @staticmethod
    def join(parts: Sequence["PageLists"]) -> "PageLists":
        if len(parts) < 2:
            return parts[0] if parts else PageLists.empty(0)
        first, end, pages = zip(*parts, strict=True)
        return PageLists(np.concatenate(first), np.concatenate(end), np.concatenate(pages))

    def split(self, count: int) -> list["PageLists"]:
        """The inverse of joining `count` parts with equally many lists. A part keeps no other's pages in memory."""
        first, end = self.first.reshape(count, -1), self.end.reshape(count, -1)
        bounds = [0, *(end - first).sum(1).cumsum().tolist()]
        pages = [self.pages[bounds[part] : bounds[part + 1]].copy() for part in range(count)]
        return list(map(PageLists, first, end, pages))

    @property
    def offsets(self) -> np.ndarray:
        """[lists + 1]: where each list starts in `pages`, and then where the last one ends."""
        return np.concatenate(([0], (self.end - self.first).cumsum()))

    def places(self, lists: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where some columns of some lists lie in `pages`. The two arrays are broadcast together."""
        counts = self.end - self.first
        found: np.ndarray = (counts.cumsum() - self.end)[lists] + columns
        return found

    def at(self, lists: np.ndarray, columns: np.ndarray) -> np.ndarray:
        found: np.ndarray = self.pages[self.places(lists, columns)]
        return found

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The list and the column of each of `pages`."""
        lists, offsets = runs(self.end - self.first)
        return lists, self.first[lists] + offsets

    def select(self, lists: np.ndarray) -> "PageLists":
        return self._cut(lists, self.first[lists], self.end[lists])

    def clipped(self, first: np.ndarray | int = 0, end: np.ndarray | None = None) -> "PageLists":
        """Without the columns before `first`, and those from `end` on."""
        kept_first = np.maximum(self.first, first)
        kept_end = np.maximum(self.end if end is None else np.minimum(self.end, end), kept_first)
        return self._cut(np.arange(len(self.first)), kept_first, kept_end)

    def extended(self, counts: np.ndarray, pages: np.ndarray) -> "PageLists":
        """With `counts[i]` of the new `pages` after list i."""
        if not len(pages):
            return self
        inserted = np.insert(self.pages, np.repeat(self.offsets[1:], counts), pages)
        return PageLists(self.first, self.end + counts, inserted)

    def replaced(self, places: np.ndarray, pages: np.ndarray) -> "PageLists":
        changed = self.pages.copy()
        changed[places] = pages
        return PageLists(self.first, self.end, changed)

    def _cut(self, lists: np.ndarray, first: np.ndarray, end: np.ndarray) -> "PageLists":
        counts = end - first
        shifts = self.places(lists, first) - (counts.cumsum() - counts)
        return PageLists(first, end, self.pages[np.repeat(shifts, counts) + np.arange(counts.sum())])
