"""Counts each page's holders, and keeps published pages until their room is needed."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hal._cache.lists import NO_PAGES

Keyed = dict[bytes, np.ndarray]
"""For a prefix's key, its last page in each lane of one kind."""


class Taken(NamedTuple):
    pages: np.ndarray
    reclaimed: Keyed
    """The prefixes that were reclaimed to get them."""
    worth_saving: list[bytes]
    """The keys of those prefixes that had not been demoted."""


class Allocator:
    """Hands out pages: blank ones first, and then those of prefixes that nobody holds.

    `index` finds published pages by their key. `rebuild` can work out everything else from it and the block table, and
    is the only call whose cost depends on the number of pages.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.index: Keyed = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently released first
        self._demoted: OrderedDict[bytes, None] = OrderedDict()  # these are reclaimed before the idle ones
        self.rebuild(NO_PAGES)

    def rebuild(self, held: np.ndarray) -> None:
        """Starts afresh from `held`, which lists each page once for each of its holders."""
        self.holders = np.bincount(held, minlength=self.num_pages)
        self.available = int((self.holders == 0).sum())
        self.published = np.zeros(self.num_pages, dtype=bool)
        self._key_of = np.full(self.num_pages, None, dtype=object)
        for key, pages in self.index.items():
            self.published[pages], self._key_of[pages] = True, key
        self._demoted = OrderedDict.fromkeys(key for key in self._demoted if key in self.index)
        queued = (*self._idle, *self.index)
        self._idle = OrderedDict.fromkeys(key for key in queued if key in self.index and key not in self._demoted)
        self._blank, self._num_blank = np.empty(self.num_pages, dtype=np.int32), 0
        self._add_blank(np.flatnonzero((self.holders == 0) & ~self.published)[::-1])

    @property
    def cached(self) -> int:
        """Available pages that still hold a prefix."""
        return self.available - self._num_blank

    def take(self, count: int) -> Taken:
        """Gives `count` available pages one holder each, and reclaims prefixes if too few are blank."""
        reclaimed: Keyed = {}
        worth_saving = []
        while self._num_blank < count:
            demoted = bool(self._demoted)
            key, _ = (self._demoted or self._idle).popitem(last=False)
            if self.holders[self.index[key]].all():
                continue  # it is in use again, and its release will queue it anew
            reclaimed[key] = self._forget(key)
            if not demoted:
                worth_saving.append(key)
        self._num_blank -= count
        self.available -= count
        pages = self._blank[self._num_blank : self._num_blank + count][::-1].copy()
        self.holders[pages] = 1
        return Taken(pages, reclaimed, worth_saving)

    def retain(self, pages: np.ndarray) -> None:
        """Adds a holder to pages that are held or published. A page may be named several times."""
        pages = pages.astype(np.intp)  # numpy would convert them for each use
        self.available -= len(set(pages[self.holders[pages] == 0].tolist()))
        np.add.at(self.holders, pages, 1)

    def release(self, pages: np.ndarray) -> np.ndarray:
        """Removes a holder from each page. Returns the indices in `pages` of those that now have none."""
        pages = pages.astype(np.intp)
        np.subtract.at(self.holders, pages, 1)
        unheld: np.ndarray = (self.holders[pages] == 0).nonzero()[0]
        return unheld

    def make_available(self, pages: np.ndarray) -> None:
        """Takes back pages that have no holder. Published ones will be reclaimed in the given order."""
        pages = np.array([*dict.fromkeys(pages.tolist())], dtype=np.int32)
        self.available += len(pages)
        published = self.published[pages]
        self._add_blank(pages[~published])
        self.refresh(dict.fromkeys(self._key_of[pages[published]].tolist()))

    def publish(self, keys: list[bytes], pages: np.ndarray) -> list[bytes]:
        """Lets others find these pages [keys, lanes], which must not be written again. Returns the new keys."""
        new = [self.index.setdefault(key, own) is own for key, own in zip(keys, pages, strict=True)]
        if not all(new):
            keys, pages = list(itertools.compress(keys, new)), pages[new]
        self.published[pages] = True
        self._key_of[pages] = np.array(keys, dtype=object)[:, None]
        return keys

    def refresh(self, keys: Iterable[bytes]) -> None:
        """Makes these prefixes the last to be reclaimed."""
        for key in keys:
            if key in self.index:
                self._demoted.pop(key, None)
                self._idle[key] = None
                self._idle.move_to_end(key)

    def demote(self, keys: Iterable[bytes]) -> None:
        """Makes these prefixes the first to be reclaimed, until they are used again."""
        for key in keys:
            if key in self._idle:
                del self._idle[key]
                self._demoted[key] = None

    def unpublish(self, pages: np.ndarray) -> None:
        for key in set(self._key_of[pages].tolist()) - {None}:
            self._forget(key)

    def unpublish_all(self) -> None:
        for key in list(self.index):
            self._forget(key)

    def _forget(self, key: bytes) -> np.ndarray:
        pages = self.index.pop(key)
        self._idle.pop(key, None)
        self._demoted.pop(key, None)
        self.published[pages], self._key_of[pages] = False, None
        self._add_blank(pages[self.holders[pages] == 0])
        return pages

    def _add_blank(self, pages: np.ndarray) -> None:
        self._blank[self._num_blank : self._num_blank + len(pages)] = pages
        self._num_blank += len(pages)
