"""Rows that the pool did not see a step write. Their pages may have been another request's."""

from collections.abc import Iterable

import numpy as np

from hal._cache.batch import Batch
from hal._cache.buffers import Part
from hal._cache.pool import Pool


def scrub(pool: Pool, batch: Batch) -> None:
    """Zeroes whatever others left in the step's unwritten slots, and in the rest of its pages."""
    if batch.is_scrubbed:
        return
    unwritten = batch.unwritten
    for group in pool.geometry.attention_groups:
        if len(unwritten) == len(pool.geometry.parts):  # its new pages hold nothing yet, and whole ones are quicker
            new = group.slots[group.slots % group.size == 0] // group.size
            pool.blocks.zero(new[pool.blocks.stale[new]])
        if (found := group.stale_slots(pool.blocks)) is None:
            continue
        batch.wait_for_restores()
        for part in pool.geometry.parts:
            if (lists := group.lists.get(part[0])) is not None:
                own = np.concatenate([each[lists.start : lists.stop] for each in found[part not in unwritten :]], 1)
                pool.buffers.zero_slots(part, own[own >= 0])
        pool.blocks.stale[group.slots // group.size] = False
    batch.is_scrubbed = True


def find_incomplete(pool: Pool, batch: Batch, parts: Iterable[Part]) -> None:
    """Notes the requests that lack some of these parts. Rows written by hand show by no longer being zero."""
    if pool.planner.capacity is not None and not pool.planner.on_host and batch.unwritten == pool.geometry.parts:
        return  # a graph ran the whole step, and looking would make the host wait for it
    for part in parts:
        if not len(slots := pool.planner.work(part[0]).slots):
            continue  # the step gives this layer no new entry
        scrub(pool, batch)
        if not batch.given_slots and pool.planner.capacity is None:
            batch.incomplete.update(batch.requests)
        if all(request.barred or request in batch.incomplete for request in batch.requests):
            return
        owners = np.arange(len(batch.requests))[pool.geometry.group_of[part[0]].new_entries(batch)[0]]
        blank = owners[pool.buffers.all_zero(part, slots)]
        batch.incomplete.update(batch.requests[index] for index in np.unique(blank).tolist())
