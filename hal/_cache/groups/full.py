"""Full attention, from which the other kinds of attention layer derive."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from hal._backend.plan import Plan
from hal._cache.batch import Batch
from hal._cache.blocks import BlockPool
from hal._cache.buffers import Buffers
from hal._cache.copies import EntryMove, copy_pages
from hal._cache.groups.base import CacheGroup, Deferred
from hal._cache.request import Request, Task
from hal._cache.tables import NO_PAGES, BlockTable
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal._core.layer import LayerCache
from hal._core.specs import AttentionSpec, CacheSpec
from hal._store.prefixes import StoredPrefixes, StoredPrompt
from hal._store.records import Record
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import LayerMatch


@dataclass
class Tally:
    """What the requests so far in a batch have decided about the pages that they share."""

    at_worst: bool = False
    leaving: Counter[int] = field(default_factory=Counter)
    """By page, the holders that will copy it. Its last holder needs no copy."""
    writers: Counter[int] | None = None
    """By page, the holders that keep fields of their own in it."""


class FullAttention(CacheGroup):
    """Keeps every entry.

    During a step, it has these arrays. A first axis of 1 stands for lists that are all alike.

    Attributes:
        kv_lens: [1 or width, seqs], each list's entries with the new ones.
        columns: [1 or width, seqs], the columns that those fill.
        pages: [width, columns that are held]: the batch's tables, one after another.
        origins: [seqs], where each request's column 0 would be in `pages`.
        slots: [width, new entries].
        advanced: whether they are the last step's, with one more entry in each list.
    """

    kv_lens: np.ndarray
    slots: np.ndarray
    grows_evenly: ClassVar[bool] = True
    """Each token adds one entry to every list, and a step does nothing else."""
    scored_queries: torch.Tensor | None = None
    """bool [tokens]: the open step's queries whose attention `attend` must gather, if there are any."""

    def __init__(
        self, layers: dict[int, tuple[CacheSpec, AttentionSpec]], lists: dict[int, range], size: int, max_truncate: int
    ) -> None:
        super().__init__(lists, max(own.stop for own in lists.values()), size, max_truncate)
        self.attentions = {layer: attention for layer, (_, attention) in layers.items()}
        self._committed: list[BlockTable] = []
        """The last batch's tables, as its commit left them."""
        self._changed: list[int] = []
        self._may_advance = False
        self._list_numbers = np.arange(self.width)[:, None]

    @classmethod
    def planned(cls, spec: CacheSpec, attention: AttentionSpec) -> AttentionSpec:
        """What a backend is asked for, to give such a layer's attention."""
        return attention

    def key_ranges(self, positions: np.ndarray) -> np.ndarray | None:
        """[tokens, 2]: the entries that queries at these positions see, if `planned` leaves that to the group."""
        return None

    def slots_of(self, request: Request, layer: int) -> np.ndarray:
        """[the layer's lists, entries], with -1 where there is no entry."""
        return self.tables[request].slots(self.lengths(request, request.length), self.lists[layer])

    def save(self, buffers: Buffers, store: StoredPrefixes, names: list[Record], pages: np.ndarray) -> None:
        store.save(self.number, names, self._slots_in(pages))

    def load(self, buffers: Buffers, stored: StoredPrompt, tokens: range, pages: np.ndarray) -> None:
        stored.load(self.number, tokens, self._slots_in(pages))

    def _slots_in(self, pages: np.ndarray) -> Callable[[int], np.ndarray]:
        """For a layer, its slots [lists, entries] in `pages` [columns, width]."""
        slots = (pages.T[:, :, None].astype(np.int64) * self.size + np.arange(self.size)).reshape(self.width, -1)
        by_lists = {own: slots[own.start : own.stop] for own in self.lists.values()}
        return lambda layer: by_lists[self.lists[layer]]

    # Sharing.

    def _may_copy(self, request: Request, tokens: int) -> bool:
        return not request.steady

    def _to_copy(
        self, blocks: BlockPool, request: Request, table: BlockTable, held: np.ndarray, tokens: int, tally: Tally
    ) -> np.ndarray:
        """The flat indices in `table.pages` of the pages to copy before `tokens` follow `held` [width] entries."""
        tails = table.tails(held)
        pages = table.pages.ravel()[tails]
        others = blocks.holders[pages] - [tally.leaving[page] for page in pages.tolist()] > 1
        shared: np.ndarray = tails[others | blocks.published[pages] if tally.at_worst else others]
        return shared

    def demand(self, blocks: BlockPool, request: Request, table: BlockTable, at_worst: bool) -> Callable[[int], int]:
        held = self.lengths(request, request.length)

        def pages(tokens: int) -> int:
            count = self._growth(request, held, tokens)
            if tokens and request.offloaded is None and self._may_copy(request, tokens):
                count += len(self._to_copy(blocks, request, table, held, tokens, Tally(at_worst)))
            return count

        return pages

    def _growth(self, request: Request, held: np.ndarray, tokens: int) -> int:
        new = self.entries(request.length + tokens) - self.entries(request.length)
        return int((cdiv(held + new, self.size) - cdiv(held, self.size)).sum())

    # The open step.

    def _step_lengths(self, batch: Batch, lengths: np.ndarray) -> np.ndarray:
        """[1 or width, seqs]: each list's entries when the requests have `lengths` [seqs] tokens."""
        return self.entries(lengths)[None]

    def _careful(self, batch: Batch) -> list[int]:
        """The indices of the requests that might write to a shared page."""
        return batch.unsteady

    def advance(self, batch: Batch) -> bool:
        self.advanced = batch.advances and self._may_advance and 0 not in (self.kv_lens % self.size).tolist()[0]
        if self.advanced:
            self.step_tables, self._changed = self._committed, []
            self._held, self.kv_lens, self.slots = self.kv_lens, self.kv_lens + 1, self.slots + 1
        return self.advanced

    def needs(self, blocks: BlockPool, batch: Batch) -> int:
        size, tables = self.size, self.tables
        self.step_tables = self._committed if batch.repeats else [tables[request] for request in batch.requests]
        self._held, self.kv_lens = self._step_lengths(batch, batch.starts), self._step_lengths(batch, batch.ends)
        self.columns = (self.kv_lens + (size - 1)) // size
        self._new_pages = self.columns - (self._held + (size - 1)) // size
        self._growing = (self._new_pages[0] if len(self.columns) == 1 else self._new_pages.any(0)).nonzero()[0]
        self._count = int(self._new_pages.sum()) * (self.width // len(self.columns)) if len(self._growing) else 0
        self._copies: dict[int, np.ndarray] = {}
        if not (careful := self._careful(batch)):
            return self._count
        tally = Tally()
        # A page's last holder writes in place. If that is the one with most tokens, an abandoned step harms no other.
        for index in sorted(careful, key=lambda index: batch.requests[index].length):
            request, table = batch.requests[index], self.step_tables[index]
            held = self.lengths(request, request.length)
            self._copies[index] = self._to_copy(blocks, request, table, held, batch.q_lens[index], tally)
            tally.leaving.update(table.pages.ravel()[self._copies[index]].tolist())
        return self._count + tally.leaving.total()

    def reserve(self, blocks: BlockPool, batch: Batch) -> None:
        tables = self.step_tables
        self._changed = []
        if self._copies:
            self._copy_shared(blocks, batch)
        if self._count:
            growing = self._growing.tolist()
            self._grow(growing, blocks.take(self._count))
            self._changed += growing
        joined = np.frombuffer(bytearray().join([table.data for table in tables]), np.int32)
        self.pages = joined.reshape(-1, self.width).T
        last = self.columns[0] if len(self.columns) == 1 else self.columns.max(0, initial=0)
        self.first: np.ndarray | int = 0
        if self.expires:
            self.first = np.array([table.start for table in tables], np.int64) // self.size
        self.stops = (last - self.first if self.expires else last).cumsum()
        self.origins = self.stops - last
        owners, offsets = self.new_entries(batch)
        self.slots = self._slots(owners, self._held[:, owners] + offsets)

    def new_entries(self, batch: Batch) -> tuple[np.ndarray | slice, np.ndarray | int]:
        """An index that gives each new entry's request, and each one's offset among that request's new entries."""
        return batch.by_token()

    def _slots(self, owners: np.ndarray | slice, entries: np.ndarray) -> np.ndarray:
        """[width, n]: where `entries` [1 or width, n] of the requests `owners` [n] lie."""
        columns, within = np.divmod(entries, self.size)
        columns += self.origins[owners]
        pages = self.pages.take(columns[0], 1) if len(columns) == 1 else self.pages[self._list_numbers, columns]
        slots: np.ndarray = pages.astype(np.int64) * self.size + within
        return slots

    def _copy_shared(self, blocks: BlockPool, batch: Batch) -> None:
        tables, originals, tails = self.step_tables, [NO_PAGES], [NO_PAGES]
        copies, taken = blocks.take(sum(map(len, self._copies.values()))), 0
        for index, shared in self._copies.items():
            request, pages = batch.requests[index], tables[index].pages.ravel()
            if len(shared):
                request.finish_loading()
                originals.append(pages[shared])
                pages = pages.copy()
                pages[shared], taken = copies[taken : taken + len(shared)], taken + len(shared)
                tables[index] = tables[index].with_pages(pages)
                self._changed.append(index)
            tails.append(pages[tables[index].tails(self.lengths(request, request.length))])
        copy_pages(blocks.buffers.tensors, np.concatenate(originals), blocks.buffers.tensors, copies)
        # Truncation may have cut into a published page, and have left its tokens there, as an abandoned step does.
        blocks.unpublish(unfilled := np.concatenate(tails))
        blocks.stale[unfilled] = True

    def _grow(self, growing: list[int], pages: np.ndarray) -> None:
        tables, data, start = self.step_tables, pages.tobytes(), 0
        for index, count in zip(growing, self._new_pages[0, self._growing].tolist(), strict=True):
            stop = start + count * self.width * pages.itemsize
            own, start = data[start:stop], stop
            if count > 1:  # a list is read faster if its pages are neighbours
                own = np.frombuffer(own, np.int32).reshape(self.width, count).T.tobytes()
            tables[index] = tables[index].extended(own)

    def attend(self, layer: int, plan: Plan, q: torch.Tensor, cache: LayerCache, **options: Any) -> Any:
        return plan.run(q, cache, **options)

    def stale_slots(self, blocks: BlockPool) -> tuple[np.ndarray, np.ndarray] | None:
        """The slots that may hold rows of others, padded with -1: the step's own, and those after them in its pages.

        Both are [width, n]. It returns None if there is no such slot.
        """
        if not np.count_nonzero(stale := blocks.stale[self.slots // self.size]):
            return None
        written = np.flatnonzero((self.kv_lens > self._held).any(0))
        last = self._slots(written, self.kv_lens[:, written] - 1)[:, :, None]
        after = last + np.arange(1, self.size)
        unused = (after // self.size == last // self.size) & blocks.stale[last // self.size]
        return np.where(stale, self.slots, -1), np.where(unused, after, -1).reshape(self.width, -1)

    def commit(
        self, blocks: BlockPool, batch: Batch, ends: np.ndarray, paths: dict[int, list[int]]
    ) -> tuple[list[Task], dict[Request, BlockTable], list[Deferred]]:
        tables, changed = self.step_tables.copy(), [*self._changed, *paths]
        writes: list[Task] = []
        for index, path in paths.items():
            writes += self._path_moves(blocks, batch, index, path)
            tables[index] = tables[index].cut(self.lengths(batch.requests[index], int(ends[index])))
        if self.expires:
            first = self.first_column(ends)
            for index in (first > self.first).nonzero()[0].tolist():
                tables[index] = tables[index].from_column(int(first[index]))
                changed.append(index)
        self._committed, self._may_advance = tables, self.grows_evenly and len(changed) == len(self._changed)
        return writes, {batch.requests[index]: tables[index] for index in changed}, []

    def _path_moves(self, blocks: BlockPool, batch: Batch, index: int, path: list[int]) -> list[Task]:
        """Moves the accepted drafts to the slots straight after the request's earlier tokens."""
        sources, targets = np.array(path, dtype=np.int64), np.arange(len(path))
        moved, tasks = sources != targets, []
        slots = self.slots[:, int(batch.counts[:index].sum()) :]
        for layer, lists in self.lists.items() if moved.any() else ():
            own = slots[lists.start : lists.stop]
            move = EntryMove(blocks.buffers, layer, own[:, sources[moved]].ravel(), own[:, targets[moved]].ravel())
            move.lift()
            tasks.append(batch.requests[index].writing(move))
        return tasks

    def block_ids(self, layer: int, block_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A layer's lists in the open step as a plan takes them, each request's in turn.

        Returns their block ids back to back, where each list ends in those, and where its column 0 would be.
        """
        lists, repeat = self.lists[layer], self.size // block_size
        if len(lists) == repeat == len(self.columns) == 1:
            return np.ascontiguousarray(self.pages[lists.start]), self.stops, self.origins
        ids: np.ndarray = self.pages[lists.start : lists.stop]
        if repeat > 1:
            ids = ids[:, :, None] * repeat + np.arange(repeat, dtype=np.int32)
        end = cdiv(self.layer_lengths(layer), block_size)
        counts = (end.T - self.first * repeat).T.ravel()
        stops = counts.cumsum()
        sources = (self.origins[:, None] + np.arange(len(lists)) * ids.shape[1]) * repeat + end
        indices = (sources.ravel() - stops).repeat(counts)
        return ids.ravel()[indices + np.arange(len(indices))], stops, stops - end.ravel()

    def layer_lengths(self, layer: int) -> np.ndarray:
        """[seqs, the layer's lists]: their entries with the open step's."""
        lists = self.lists[layer]
        if len(self.kv_lens) > 1:
            return self.kv_lens[lists.start : lists.stop].T
        return self.kv_lens.T if len(lists) == 1 else self.kv_lens.T.repeat(len(lists), 1)

    # Transfers.

    def arrive(self, request: Request, manifests: Sequence[Manifest], matches: Sequence[LayerMatch]) -> int:
        needed, entries = self.first_needed(request.length), self.entries(request.length)
        for layer in self.lists:
            found = matches[layer]
            if found.first_position > needed:
                raise HalError(
                    f"Layer {layer} attends from token {needed} on, but the source's first_position is "
                    f"{found.first_position}. Use the same window or chunk on both sides."
                )
            if set(found.lengths) != {entries - found.first_position} and not self._takes_evicted(layer):
                raise HalError(
                    f"The source has evicted from layer {layer}: it has lengths {list(found.lengths)} for "
                    f"{request.length} tokens. That needs a cache with per_head=True, and no window, ALiBi or mask in "
                    "that layer."
                )
        return max(self.first_column(request.length) * self.size, *(matches[x].first_position for x in self.lists))

    def _takes_evicted(self, layer: int) -> bool:
        return False
