"""Who holds each page. Nothing else changes that."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from hal._cache.allocator import Allocator, Keyed
from hal._cache.lists import NO_PAGES, PageLists
from hal._core.errors import OutOfBlocksError


class BlockTable:
    """The pages of every holder: a sequence, a copy of one that is being sent, or the open step.

    The lists are the record, and the allocator's counts follow from them. If a call is cut short, `recount` mends the
    counts, and the call can be made again. `on_take` sees taken pages, and the prefixes that they held, still intact.
    """

    def __init__(self, allocator: Allocator, on_take: Callable[[np.ndarray, Keyed], None]) -> None:
        self._allocator, self._on_take = allocator, on_take
        self._lists: dict[Hashable, PageLists] = {}
        self._loose: list[np.ndarray] = []  # held only until the running operation ends

    def __getitem__(self, holder: Hashable) -> PageLists:
        return self._lists[holder]

    def holders(self) -> list[Hashable]:
        return list(self._lists)

    def joined(self, holders: Sequence[Hashable]) -> PageLists:
        return PageLists.join(list(map(self._lists.__getitem__, holders)))

    def require(self, count: int, what: str) -> None:
        available, total = self._allocator.available, self._allocator.num_pages
        if count > available:
            raise OutOfBlocksError(
                f"{what} needs {count:,} blocks, but {available:,} of {total:,} are free. "
                "Free or offload a request, take fewer tokens, or give the cache more memory."
            )

    def take(self, count: int) -> np.ndarray:
        """`count` available pages. They go back at `drop_loose`, unless they have been assigned by then."""
        if not count:
            return NO_PAGES
        pages, reclaimed = self._allocator.take(count)
        self._loose.append(pages)
        self._on_take(pages, reclaimed)
        return pages

    def borrow(self, pages: np.ndarray) -> None:
        """Keeps published pages from being reclaimed until `drop_loose`."""
        self._loose.append(pages)
        self._allocator.retain(pages)

    def drop_loose(self) -> None:
        while self._loose:
            self._release(PageLists.of(self._loose.pop()))

    def assign(self, holders: Sequence[Hashable], lists: PageLists) -> None:
        """Replaces the holders' lists. `lists` has equally many for each, of pages that are held or published."""
        earlier = PageLists.join([self._lists[holder] for holder in holders if holder in self._lists])
        self._lists.update(zip(holders, lists.split(len(holders)), strict=True))
        self._allocator.retain(lists.pages)
        self._release(earlier)

    def drop(self, holder: Hashable) -> None:
        if (lists := self._lists.pop(holder, None)) is not None:
            self._release(lists)

    def recount(self) -> None:
        held = [NO_PAGES, *self._loose, *(lists.pages for lists in self._lists.values())]
        self._allocator.rebuild(np.concatenate(held))

    def _release(self, lists: PageLists) -> None:
        unheld = self._allocator.release(lists.pages)
        if unheld.any():
            # A prefix is useless without its start, so its last pages are the first to be reclaimed.
            columns = lists.coordinates()[1][unheld]
            self._allocator.shelve(lists.pages[unheld][np.argsort(columns, kind="stable")[::-1]])
