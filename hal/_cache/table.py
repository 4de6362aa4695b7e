"""Records who holds each page. Only this module changes that."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from hal._cache.allocator import Allocator, Taken
from hal._cache.lists import NO_PAGES, Packed, PageLists
from hal._core.errors import OutOfBlocksError


class BlockTable:
    """The pages of every holder, which is a sequence, a copy of one that is being sent, or the open step.

    The allocator's counts follow from these lists, so `recount` can mend them after a call was cut short. `on_take` is
    called with newly taken pages while the prefixes that they held are still intact.
    """

    def __init__(self, allocator: Allocator, on_take: Callable[[Taken], None]) -> None:
        self._allocator, self._on_take = allocator, on_take
        self._lists: dict[Hashable, Packed] = {}
        self._loose: list[np.ndarray] = []  # held only until the running operation ends
        self._set_aside: dict[Hashable, list[np.ndarray]] = {}

    def __getitem__(self, holder: Hashable) -> PageLists:
        return PageLists.join([self._lists[holder]])

    def holders(self) -> list[Hashable]:
        return list(self._lists)

    def joined(self, holders: Sequence[Hashable]) -> PageLists:
        return PageLists.join(map(self._lists.__getitem__, holders))

    def require(self, count: int, what: str) -> None:
        available, total = self._allocator.available, self._allocator.num_pages
        if count > available:
            raise OutOfBlocksError(
                f"{what} needs {count:,} blocks, but {available:,} of {total:,} are free. "
                "Free or offload a request, take fewer tokens, or give the cache more memory."
            )

    def take(self, count: int) -> np.ndarray:
        """Takes `count` available pages. They go back at `drop_loose`, unless they have been assigned by then."""
        if not count:
            return NO_PAGES
        taken = self._allocator.take(count)
        self._loose.append(taken.pages)
        self._on_take(taken)
        return taken.pages

    def borrow(self, pages: np.ndarray) -> None:
        """Keeps published pages from being reclaimed until `drop_loose`."""
        self._loose.append(pages)
        self._allocator.retain(pages)

    def set_aside(self, holder: Hashable) -> None:
        """Keeps the loose pages for a holder, beyond the running operation, until it is dropped."""
        if self._loose:
            self._set_aside[holder] = self._loose
            self._loose = []

    def drop_loose(self) -> None:
        while self._loose:
            self._release(self._loose.pop())

    def assign(self, holders: Sequence[Hashable], lists: PageLists) -> None:
        """Replaces the holders' lists. `lists` has equally many for each, and its pages are held or published."""
        earlier = PageLists.join(filter(None, map(self._lists.get, holders)))
        self._lists.update(zip(holders, lists.split(len(holders)), strict=True))
        self._allocator.retain(lists.pages)
        self._release(earlier.pages, earlier)

    def drop(self, holder: Hashable) -> None:
        if (packed := self._lists.pop(holder, None)) is not None:
            lists = PageLists.join([packed])
            self._release(lists.pages, lists)
        for pages in self._set_aside.pop(holder, ()):
            self._release(pages)

    def recount(self) -> None:
        if any(pages is self._loose for pages in self._set_aside.values()):  # `set_aside` was cut short
            self._loose = []
        aside = (pages for listed in self._set_aside.values() for pages in listed)
        self._allocator.rebuild(np.concatenate([PageLists.join(self._lists.values()).pages, *self._loose, *aside]))

    def _release(self, pages: np.ndarray, lists: PageLists | None = None) -> None:
        """Releases pages. A prefix is useless without its start, so its last pages will be reclaimed first."""
        if len(unheld := self._allocator.release(pages)):
            if lists is not None:
                unheld = unheld[lists.coordinates()[1][unheld].argsort(kind="stable")]
            self._allocator.make_available(pages[unheld[::-1]])
