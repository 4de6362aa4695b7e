"""Publishes full pages, and finds a new request's longest prefix among them and in the tiers."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from hal._cache.blocks import BlockPool, Keyed, Origin
from hal._cache.geometry import Geometry
from hal._cache.groups.base import CacheGroup, Known
from hal._cache.host import HostPages
from hal._cache.request import Request
from hal._cache.tables import NO_PAGES, BlockTable, pages_of
from hal._core.prefix_keys import longest_without_gap

DEVICE = "device"
_TRIES = 3  # after a failure a tier offers a shorter prefix, which may be damaged too
_log = logging.getLogger(__name__)


class Column(NamedTuple):
    """One page of each of a group's lists."""

    group: CacheGroup
    number: int
    key: bytes | None
    """None if the hit ends before the tokens that its key would cover."""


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

    def find(self, request: Request, most: int) -> Found:
        """The longest prefix of up to `most` tokens that it can supply."""

    def on_add(self, request: Request, known: int) -> None:
        """A request has got its hit. The pool may hold keys of its first `known` tokens."""

    def on_publish(self, keys: dict[bytes, Origin]) -> None:
        """These keys are now in the pool's index."""

    def on_reclaim(self, pages: Keyed, worth_saving: Collection[bytes], keep: Collection[bytes]) -> None:
        """These pages are about to be overwritten. The tier must not drop the keys in `keep` to save them."""

    def on_free(self, request: Request) -> None:
        """A request has ended, so its prefixes have just been used."""

    def clear(self) -> None:
        """The pool's prefixes are stale."""


def resumable(geometry: Geometry, request: Request, length: int) -> int:
    """Rounds a length down to one at which a hit could end."""
    return min(length, len(request.tokens)) // geometry.resume_unit * geometry.resume_unit


def columns_of_hit(geometry: Geometry, request: Request, length: int) -> list[Column]:
    def key(group: CacheGroup, column: int) -> bytes | None:
        end = group.key_end(column, length)
        return group.key(request, column, length) if end <= length and end % geometry.hash_unit == 0 else None

    return [
        Column(group, column, key(group, column)) for group in geometry.groups for column in group.hit_columns(length)
    ]


def longest_known(geometry: Geometry, request: Request, known: Known, most: int) -> tuple[int, int]:
    """The longest hit of up to `most` tokens whose keys are all `known`, and where the prompt leaves known prefixes."""

    def gaps(groups: list[CacheGroup], length: int) -> Iterator[int]:
        for group in reversed(groups):  # a missing state rules out a length without a look at whole windows
            yield from group.gaps(request, known, length)

    # Where no layer keeps every token, the windows' old pages are the best witnesses.
    first = [x for x in geometry.groups if x.lasts] or [x for x in geometry.attention_groups if x.expires]
    lasting = longest_without_gap(most, geometry.resume_unit, partial(gaps, first))
    others = [group for group in geometry.groups if not group.lasts]
    return longest_without_gap(lasting, geometry.resume_unit, partial(gaps, others)), lasting


class Prefixes:
    """`tiers` are in the order in which they are asked, the nearest first."""

    def __init__(self, geometry: Geometry, blocks: BlockPool) -> None:
        self._geometry, self._blocks = geometry, blocks
        self.expiring = [group for group in geometry.groups if not group.lasts]
        self.tiers: list[Tier] = []

    def add_tier(self, tier: Tier) -> None:
        self.tiers.append(tier)
        self._blocks.on_publish.append(tier.on_publish)
        self._blocks.on_reclaim.append(tier.on_reclaim)

    # Publishing and reclaiming.

    def publish(self, requests: Sequence[Request], tables: Sequence[Sequence[BlockTable]]) -> None:
        """Publishes the full pages that these requests have not offered yet. tables: by group, and then by request."""
        ends = [0 if request.barred else min(request.length, len(request.tokens)) for request in requests]
        # The lasting groups come first, as a store takes no window whose start it lacks.
        for group, own in sorted(zip(self._geometry.groups, tables, strict=True), key=lambda each: not each[0].lasts):
            keys, pages, origins, nbytes = [], [], [], 4 * group.width
            for request, table, end in zip(requests, own, ends, strict=True):
                for column in group.full_columns(table, request.published, end):
                    keys.append(group.key(request, column))
                    origins.append((request, (column + 1) * group.span))
                    pages.append(table.data[(at := (column - table.first) * nbytes) : at + nbytes])
            if keys:
                self._blocks.publish(keys, np.frombuffer(b"".join(pages), np.int32).reshape(-1, group.width), origins)
        for request, end in zip(requests, ends, strict=True):
            request.published = end

    def demote_passed(self, request: Request, start: int) -> None:
        """After a step from `start`, marks the expired pages that no likely hit needs as the first to be reclaimed."""
        before, now = (resumable(self._geometry, request, length) for length in (start, request.length))
        for group in self.expiring:
            self._blocks.demote(group.passed_keys(request, before, now))

    def on_free(self, request: Request) -> None:
        """Marks the expired pages that a likely hit needs as just used, so that they last as long as the others."""
        latest = resumable(self._geometry, request, request.length)
        for point in (*(point for point in request.resume_points if point <= latest), latest):
            for group in self.expiring:
                self._blocks.refresh(group.passing_keys(request, point))
        for tier in self.tiers:
            tier.on_free(request)

    def clear(self) -> None:
        self._blocks.unpublish_all()
        for tier in self.tiers:
            tier.clear()

    # Finding.

    def attach(self, request: Request) -> tuple[list[BlockTable], Counter[str]]:
        """Moves a new request to the end of its longest known prefix.

        Returns each group's table, whose pages are loose or published, and how many tokens each tier added to the hit.
        """
        geometry = self._geometry
        most = max(0, min(group.longest_hit(request) for group in geometry.groups))
        length, branch = longest_known(geometry, request, self._blocks.index.__contains__, most)
        tables, hits = self._tables(columns_of_hit(geometry, request, length), [], length), Counter({DEVICE: length})
        for tier in self.tiers:
            bound: int | None = most
            for _ in range(_TRIES):
                if bound is None or bound <= length:
                    break
                found = tier.find(request, bound)
                branch = max(branch, found.lasting_length)
                if found.length <= length:
                    break
                fetched, bound = self._fetch(request, found, tables)
                if fetched is not None:
                    tables, hits[tier.name], length = fetched, found.length - length, found.length
        request.length = request.published = request.hit = length
        # Later requests are likely to resume where this prompt left a known prefix, or at its end.
        points = length, branch, most, request.prompt_length
        request.resume_points = tuple({resumable(geometry, request, point) for point in points})
        for tier in self.tiers:
            tier.on_add(request, max(length, branch))
        del request.digests[length // geometry.hash_unit + 1 :]  # later steps may run other tokens
        return tables, hits

    def held_run(self, request: Request, group: CacheGroup, table: BlockTable) -> list[np.ndarray]:
        """The pool's pages for a table's first columns, up to the first that it lacks."""
        found: list[np.ndarray] = []
        for column in range(table.first, group.full_columns(table, 0, len(request.tokens)).stop):
            if (pages := self._blocks.index.get(group.key(request, column))) is None:
                break
            found.append(pages)
        return found

    def _fetch(
        self, request: Request, found: Found, fallback: Iterable[BlockTable]
    ) -> tuple[list[BlockTable] | None, int | None]:
        """Loads a tier's prefix into the pool, without reclaiming the `fallback` pages.

        Returns its tables and None. If that fails, it returns None and a shorter length to try, if there is one.
        """
        blocks, needed = self._blocks, columns_of_hit(self._geometry, request, found.length)
        absent = [column for column in needed if column.key not in blocks.index]
        present = [blocks.index[column.key] for column in needed if column.key in blocks.index]
        earlier = len(blocks.loose)
        blocks.pin(np.concatenate([pages_of(fallback), *present]))
        for _ in range(earlier):  # such as what a failed attempt took
            blocks.release(blocks.loose.pop(0))
        counts = [column.group.width for column in absent]
        if sum(counts) > blocks.available:
            return None, None
        taken = blocks.take(sum(counts), spared=[column.key for column in absent if column.key])
        wanted = list(zip(absent, np.split(taken, np.cumsum(counts)), strict=False))
        if (shorter := found.fill(wanted)) is not None:
            return None, shorter
        for column, pages in wanted:
            if column.key is not None:
                blocks.publish([column.key], pages[None])
        return self._tables(needed, wanted, found.length), None

    def _tables(self, needed: list[Column], taken: Wanted, length: int) -> list[BlockTable]:
        index, unfilled = self._blocks.index, {column: pages for column, pages in taken if column.key is None}
        tables = []
        for group in self._geometry.groups:
            own = [index[column.key] if column.key else unfilled[column] for column in needed if column.group is group]
            table = BlockTable(group.size, group.width, group.hit_columns(length).start * group.size)
            tables.append(table.with_pages(np.concatenate([NO_PAGES, *own])))
        return tables


class HostTier:
    """Keeps the prefixes that the pool reclaims in host memory."""

    name = "host"

    def __init__(self, geometry: Geometry, index: Keyed, pages: HostPages) -> None:
        self._geometry, self._index, self._pages = geometry, index, pages

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes

    def find(self, request: Request, most: int) -> Found:
        length, lasting = longest_known(self._geometry, request, lambda x: x in self._index or x in self._pages, most)
        return Found(length, self._fill, lasting)

    def on_add(self, request: Request, known: int) -> None:
        """The host needs no copy of what the pool has."""

    def on_publish(self, keys: dict[bytes, Origin]) -> None:
        """The host gets a copy only when the pool lets go of its own."""

    def on_reclaim(self, pages: Keyed, worth_saving: Collection[bytes], keep: Collection[bytes]) -> None:
        try:
            self._pages.put({key: pages[key] for key in worth_saving}, [key for key in keep if key in self._pages])
        except Exception:
            _log.warning("Reclaimed prefixes could not be copied to the host, and are lost.", exc_info=True)

    def on_free(self, request: Request) -> None:
        """The host's copies were marked as used when they came back."""

    def clear(self) -> None:
        self._pages.clear()

    def _fill(self, wanted: Wanted) -> int | None:
        try:
            self._pages.get({column.key: pages for column, pages in wanted if column.key})
        except Exception:
            _log.warning("A prefix could not be copied back from the host, and is computed again.", exc_info=True)
            return 0
        return None
