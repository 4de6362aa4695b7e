"""Reserves the pages for a batch's next tokens, all or none. The sequences get them only at the commit."""

from typing import NamedTuple

import numpy as np

from hal._cache.copies import copy_pages, zero_slots
from hal._cache.eviction import compaction
from hal._cache.lists import NO_PAGES, PageLists, runs
from hal._cache.pool import Pool
from hal._cache.questions import Demand
from hal._cache.sharing import Sharing, locate_tails, may_copy, spent_state
from hal._cache.steps.batch import Batch
from hal._core.arithmetic import cdiv


class Reservation(NamedTuple):
    lists: PageLists
    """The batch's lanes, joined, with room for the new tokens."""
    changed: np.ndarray
    """bool [seqs]: whose lists differ from those in the block table."""
    kv_lens: np.ndarray
    """[seqs, lanes], with the new tokens."""

    def slots(self, spans: np.ndarray, batch: Batch) -> np.ndarray:
        """[lanes, tokens]: the new tokens' slots in the first lanes, which have these `spans`."""
        owners, offsets = batch.by_token
        numbers, spans = owners * self.kv_lens.shape[1] + np.arange(len(spans))[:, None], spans[:, None]
        from_end = batch.counts[owners] - offsets
        columns, within = np.divmod(self.kv_lens.ravel()[numbers] - from_end, spans)
        slots: np.ndarray = self.lists.at(numbers, columns) * spans + within
        return slots


def reserve(pool: Pool, batch: Batch) -> Reservation:
    geometry, sequences = pool.geometry, batch.sequences
    held = batch.starts[:, None].repeat(len(geometry.spans), axis=1)
    if len(geometry.evictable):
        _evict_if_due(pool, batch)
        for entries, sequence in zip(held, sequences, strict=True):
            entries -= sequence.evicted
    kv_lens, spent = held + batch.counts[:, None], NO_PAGES
    lists = batch.steady.lists if batch.steady else pool.table.joined(sequences)
    if geometry.states:
        first_kept = np.zeros_like(held)
        first_kept[:, geometry.state_lanes] = geometry.first_columns(batch.starts + batch.counts)[
            :, geometry.state_lanes
        ]
        spent, lists = spent_state(pool, lists, first_kept), lists.clipped(first_kept.ravel())
    growth = cdiv(kv_lens, geometry.spans) - lists.end.reshape(held.shape)
    copied, tails = _shared_pages(pool, batch, lists, held)
    needed = int(growth.sum()) + len(copied)
    recycled = _recycled(pool, spent, growth, needed)
    pool.table.require(needed - len(recycled), "This step")

    taken, changed = pool.table.take(needed - len(recycled)), growth.any(1)
    if len(copied) or len(tails):
        originals, copies = lists.pages[copied], taken[: len(copied)]
        copy_pages(pool.storage.shelves, originals, pool.storage.shelves, copies)
        changed[lists.coordinates()[0][copied] // held.shape[1]] = True
        lists = lists.replaced(copied, copies)
        pool.allocator.unpublish(lists.pages[tails])  # truncation may have cut into a published page
    new_pages = taken[len(copied) :]
    if len(recycled):
        pool.allocator.unpublish(recycled)
        new_pages = _with_recycled(pool, new_pages, recycled, growth)
    reserved = Reservation(lists.extended(growth.ravel(), new_pages), changed, kv_lens)
    if len(tails) and pool.backend.capabilities.reads_whole_blocks:
        _zero_dropped_tokens(pool, batch, reserved)
    return reserved


def _zero_dropped_tokens(pool: Pool, batch: Batch, reserved: Reservation) -> None:
    """Zeroes the unused slots of last pages, where truncated, rejected or abandoned tokens may have left a NaN."""
    geometry = pool.geometry
    places = np.flatnonzero([sequence.may_share for sequence in batch.sequences])
    for place in places.tolist():
        batch.sequences[place].finish_loading()
    for layer, lanes in enumerate(geometry.lanes):
        span, numbers = geometry.span_of(layer), geometry.list_numbers(places, lanes).ravel()
        lengths = reserved.kv_lens.ravel()[numbers]
        owners, offsets = runs(-lengths % span)
        columns, within = np.divmod(lengths[owners] + offsets, span)
        zero_slots(pool.storage, layer, reserved.lists.at(numbers[owners], columns) * np.int64(span) + within)


def _evict_if_due(pool: Pool, batch: Batch) -> None:
    """Carries out evictions that had to wait for room, but only if the step then fits."""
    if due := [sequence for sequence in batch.sequences if sequence.due is not None]:
        demands = [Demand(pool, sequence) for sequence in batch.sequences]
        pool.table.require(sum(max(0, demand.eviction_cost) for demand in demands), compaction.WHAT)
        pool.table.require(sum(map(Demand.pages, demands, batch.q_lens)), "This step")
        for sequence in due:
            sequence.finish_loading()
            if sequence.due is not None:
                compaction.Compaction(pool, sequence, sequence.due).apply()


def _shared_pages(pool: Pool, batch: Batch, lists: PageLists, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices in `lists.pages` of the pages to copy, and of the partly filled ones that may be shared."""
    sequences = batch.sequences
    places = [place for place in batch.unusual if may_copy(sequences[place], batch.q_lens[place])]
    if not places:
        return NO_PAGES, NO_PAGES
    sharing, starts, lanes = Sharing(pool), lists.offsets[:: held.shape[1]], np.arange(held.shape[1])
    copied, tails = [], []
    # A page's last holder writes in place. If that is the one with most tokens, an abandoned step harms no other.
    for place in sorted(places, key=lambda place: sequences[place].length):
        own = lists.select(lanes + place * len(lanes))
        copied.append(starts[place] + sharing.to_copy(sequences[place], own, held[place], batch.q_lens[place]))
        tails.append(starts[place] + locate_tails(pool, own, held[place]))
        if len(copied[-1]):
            sequences[place].finish_loading()
    return np.concatenate(copied), np.concatenate(tails)


def _recycled(pool: Pool, spent: np.ndarray, growth: np.ndarray, needed: int) -> np.ndarray:
    """Chooses the obsolete states' pages that will take new states. A saved prefix's are spared if there is room."""
    if not len(spent):
        return spent
    unpublished = spent[~pool.allocator.published[spent]]
    usable = unpublished if needed - len(unpublished) <= pool.allocator.available else spent
    return usable[: growth[:, pool.geometry.state_lanes].sum()]


def _with_recycled(pool: Pool, fresh: np.ndarray, recycled: np.ndarray, growth: np.ndarray) -> np.ndarray:
    """Merges fresh and recycled pages in order. Only state lanes get recycled ones, as they wait for the commit."""
    lanes = np.repeat(np.arange(growth.size) % growth.shape[1], growth.ravel())
    recycling = np.zeros(len(lanes), dtype=bool)
    recycling[np.flatnonzero(lanes >= pool.geometry.state_lanes.start)[: len(recycled)]] = True
    pages = np.empty(len(lanes), dtype=np.int32)
    pages[recycling], pages[~recycling] = recycled, fresh
    return pages
