"""Hands out pages, counts their holders, and keeps published ones until their room is needed."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import compress

import numpy as np

from hal._cache.buffers import Buffers
from hal._cache.tables import NO_PAGES
from hal._core.errors import OutOfBlocksError
from hal._core.prefix_keys import Prompt

Keyed = dict[bytes, np.ndarray]
"""For a prefix's key, its last column of pages in one cache group."""
Origin = tuple[Prompt, int]
"""The request that made a key, and how many of its tokens the key covers."""


class BlockPool:
    """Blank pages are handed out first, and then those of prefixes that nobody holds.

    `recount` works out all else from `index` and the block tables. No other call's cost depends on the pool's size.
    """

    def __init__(self, buffers: Buffers, prefix_caching: bool) -> None:
        self.buffers, self.num_pages, self.prefix_caching = buffers, buffers.num_pages, prefix_caching
        self.index: Keyed = {}
        self.loose: list[np.ndarray] = []
        """Pages that only the running operation holds."""
        self.stale = np.zeros(self.num_pages, dtype=bool)
        """Whether a page's unused slots may hold another request's rows, or dropped ones."""
        self.on_publish: list[Callable[[dict[bytes, Origin]], None]] = []
        self.on_reclaim: list[Callable[[Keyed, Collection[bytes], Collection[bytes]], None]] = []
        """Called while reclaimed pages are intact, with the keys that are worth saving and those that `take` spares."""
        self._used = np.zeros(self.num_pages, dtype=bool)
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently released first
        self._demoted: OrderedDict[bytes, None] = OrderedDict()  # these are reclaimed before the idle ones
        self.recount(NO_PAGES)

    def recount(self, held: np.ndarray) -> None:
        """Starts afresh from `held`, which lists each page once for each of its holders, apart from `loose`."""
        self.holders = np.bincount(np.concatenate([held, *self.loose]), minlength=self.num_pages)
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

    # Holding.

    def require(self, count: int, what: str) -> None:
        if count > self.available:
            raise OutOfBlocksError(
                f"{what} needs {count:,} blocks, but {self.available:,} of {self.num_pages:,} are free. "
                "Free or offload a request, take fewer tokens, or give the cache more memory."
            )

    def take(self, count: int, spared: Collection[bytes] = ()) -> np.ndarray:
        """Takes `count` available pages, as loose ones. No tier may drop the `spared` keys to save what they held."""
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
        index = pages.astype(np.intp)  # numpy would convert them for each use
        self.holders[index], self.stale[index], self._used[index] = 1, self._used[index], True
        self.loose.append(pages)
        for save in self.on_reclaim if reclaimed else ():
            save(reclaimed, worth_saving, spared)
        if self.buffers.backend.capabilities.reads_whole_blocks:
            self.zero(pages)
        return pages

    def zero(self, pages: np.ndarray) -> None:
        if len(pages):
            self.buffers.zero_pages(pages)
            self.stale[pages] = False

    def pin(self, pages: np.ndarray) -> None:
        """Makes published pages loose, which keeps them from being reclaimed during this operation."""
        self.loose.append(pages)
        self.retain(pages)

    def drop_loose(self) -> None:
        while self.loose:
            self.release(self.loose.pop())

    def retain(self, pages: np.ndarray) -> None:
        """Adds a holder to pages that are held or published. A page may be named several times."""
        pages = pages.astype(np.intp)
        self.available -= len(set(pages[self.holders[pages] == 0].tolist()))
        np.add.at(self.holders, pages, 1)

    def release(self, pages: np.ndarray) -> None:
        """Removes a holder from each page. A prefix is useless without its start, so the last are reclaimed first."""
        pages = pages.astype(np.intp)
        np.subtract.at(self.holders, pages, 1)
        if len(unheld := pages[self.holders[pages] == 0]):
            unheld = np.array([*dict.fromkeys(unheld[::-1].tolist())])
            self.available += len(unheld)
            published = self.published[unheld]
            self._add_blank(unheld[~published])
            self.refresh(dict.fromkeys(self._key_of[unheld[published]].tolist()))

    # Prefixes.

    def publish(self, keys: list[bytes], pages: np.ndarray, origins: Sequence[Origin] = ()) -> None:
        """Lets others find these pages [keys, width], which must not be written again. A tier's have no `origins`."""
        new = [self.index.setdefault(key, own) is own for key, own in zip(keys, pages, strict=True)]
        if not all(new):
            keys, pages, origins = [*compress(keys, new)], pages[new], [*compress(origins, new)]
        self.published[pages] = True
        self._key_of[pages] = np.array(keys, dtype=object)[:, None]
        for tell in self.on_publish if origins else ():
            tell(dict(zip(keys, origins, strict=True)))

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
