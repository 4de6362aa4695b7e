"""Reference-counted pages, of which some are published under a key and linger until their room is needed."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from hal._core.errors import OutOfBlocksError

Evicted = list[tuple[bytes, np.ndarray]]


class Allocator:
    """No call's cost depends on the number of pages. `spill` sees evicted keys while their pages are still intact."""

    def __init__(self, num_pages: int, spill: Callable[[Evicted], None] | None = None) -> None:
        self.num_pages = self.available = num_pages
        self.refs = np.zeros(num_pages, dtype=np.int32)
        self.published = np.zeros(num_pages, dtype=bool)
        self.index: dict[bytes, np.ndarray] = {}
        self._key_of = np.full(num_pages, None, dtype=object)
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently released first
        self._blank = np.arange(num_pages, dtype=np.int32)[::-1].copy()
        self._num_blank = num_pages
        self._spill = spill

    @property
    def cached(self) -> int:
        """Available pages that still hold a prefix."""
        return self.available - self._num_blank

    def require(self, count: int, what: str) -> None:
        if count > self.available:
            raise OutOfBlocksError(
                f"{what} needs {count:,} blocks, but {self.available:,} of {self.num_pages:,} are free. "
                "Free or offload a request, take fewer tokens, or give the cache more memory."
            )

    def take(self, count: int) -> np.ndarray:
        """`count` pages with one reference each. The caller has checked that they are available."""
        evicted: Evicted = []
        while self._num_blank < count:
            key, _ = self._idle.popitem(last=False)
            if not self.refs[self.index[key]].all():  # else it is in use again, and its release will queue it anew
                evicted.append((key, self._forget(key)))
        if evicted and self._spill is not None:
            self._spill(evicted)
        self._num_blank -= count
        self.available -= count
        pages = self._blank[self._num_blank : self._num_blank + count][::-1].copy()
        self.refs[pages] = 1
        return pages

    def retain(self, pages: np.ndarray) -> None:
        """Adds a reference to distinct pages that are held or published."""
        self.available -= int((self.refs[pages] == 0).sum())
        self.refs[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        """Drops a reference to distinct pages. Of the published ones, the first given is the first evicted."""
        self.refs[pages] -= 1
        unused = pages[self.refs[pages] == 0]
        self.available += len(unused)
        published = self.published[unused]
        self._push(unused[~published])
        for key in dict.fromkeys(self._key_of[unused[published]].tolist()):
            self._idle[key] = None
            self._idle.move_to_end(key)

    def publish(self, offered: list[tuple[bytes, np.ndarray]]) -> None:
        """Lets others find held pages, as many under each key, which from now on must not be written.

        The first to use a key keeps it.
        """
        if new := [(key, pages) for key, pages in offered if self.index.setdefault(key, pages) is pages]:
            table = np.array([pages for _, pages in new])
            self.published[table] = True
            self._key_of[table] = np.array([key for key, _ in new], dtype=object)[:, None]

    def unpublish(self, pages: np.ndarray) -> None:
        for key in set(self._key_of[pages].tolist()) - {None}:
            self._forget(key)

    def unpublish_all(self) -> None:
        for key in list(self.index):
            self._forget(key)

    def _forget(self, key: bytes) -> np.ndarray:
        pages = self.index.pop(key)
        self._idle.pop(key, None)
        self.published[pages] = False
        self._key_of[pages] = None
        self._push(pages[self.refs[pages] == 0])
        return pages

    def _push(self, pages: np.ndarray) -> None:
        self._blank[self._num_blank : self._num_blank + len(pages)] = pages
        self._num_blank += len(pages)
