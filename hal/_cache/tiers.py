"""Where prefixes go when they leave the device."""

import contextlib
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

import numpy as np

from hal._cache.allocator import Keyed
from hal._cache.geometry import Geometry
from hal._cache.host import HostPages
from hal._cache.keys import Column, Keys
from hal._cache.sequence import Sequence

Wanted = list[tuple[Column, np.ndarray]]
"""Columns that the pool lacks, each with the pages that it has taken for them."""


class Found(NamedTuple):
    """A prefix that a tier can supply.

    `fill` copies it into the pool's pages and returns None. If that fails, it returns a shorter length to try.
    """

    length: int
    fill: Callable[[Wanted], int | None]
    lasting_length: int = 0
    """The hit that the layers which keep every token would allow. The prompt leaves the known prefixes there."""


class Tier(Protocol):
    """Keeps prefixes outside the pool. Its calls never raise, because a failure must cost no more than a miss."""

    name: str

    @property
    def nbytes(self) -> int:
        """The bytes that the pool has put there."""

    def find(self, sequence: Sequence, most: int) -> Found:
        """The longest prefix of up to `most` tokens that it can supply."""

    def on_publish(self, keys: Collection[bytes]) -> None:
        """These keys are now in the pool's index."""

    def on_reclaim(self, pages: Keyed, worth_saving: Collection[bytes], keep: Collection[bytes]) -> None:
        """These pages are about to be overwritten. The tier must not drop the keys in `keep` to save them."""

    def on_free(self, sequence: Sequence) -> None:
        """A request has ended, so its prefixes have just been used."""

    def clear(self) -> None:
        """The pool's prefixes are stale."""


class HostTier:
    """Keeps the prefixes that the pool reclaims in host memory."""

    name = "host"

    def __init__(self, geometry: Geometry, keys: Keys, index: Keyed, pages: HostPages) -> None:
        self._geometry, self._keys, self._index, self._pages = geometry, keys, index, pages

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes

    def find(self, sequence: Sequence, most: int) -> Found:
        def known(key: bytes) -> bool:
            return key in self._index or key in self._pages

        lasting = self._keys.longest(sequence, self._geometry.lasting_kinds, known, most)
        return Found(self._keys.longest(sequence, self._geometry.expiring_kinds, known, lasting), self._fill, lasting)

    def on_publish(self, keys: Collection[bytes]) -> None:
        """The host gets a copy only when the pool lets go of its own."""

    def on_reclaim(self, pages: Keyed, worth_saving: Collection[bytes], keep: Collection[bytes]) -> None:
        with contextlib.suppress(Exception):
            self._pages.put({key: pages[key] for key in worth_saving}, [key for key in keep if key in self._pages])

    def on_free(self, sequence: Sequence) -> None:
        """The host's copies were marked as used when they came back."""

    def clear(self) -> None:
        self._pages.clear()

    def _fill(self, wanted: Wanted) -> int | None:
        try:
            self._pages.get({column.key: pages for column, pages in wanted if column.key})
        except Exception:
            return 0
        return None
