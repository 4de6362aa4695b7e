"""The two phases of a step: taking its pages, and the commit that gives them to its requests."""

from functools import partial

from hal._cache.batch import Batch
from hal._cache.groups.base import Deferred
from hal._cache.groups.compaction import WHAT
from hal._cache.pool import Pool
from hal._cache.questions import demand
from hal._cache.request import Task
from hal._cache.trees import Trees, is_empty
from hal._cache.unwritten import find_incomplete
from hal._core.errors import HalError


def reserve(pool: Pool, batch: Batch) -> None:
    """Takes the batch's pages in every group, or in none if they do not all fit."""
    blocks, needed, groups = pool.blocks, 0, [group for group in pool.groups if not group.advance(batch)]
    if not groups:
        return
    for group in groups:
        if group.behind(batch):
            _catch_up(pool, batch)
    for group in groups:
        needed += group.needs(blocks, batch)
    blocks.require(needed, "This step")
    for group in groups:
        group.reserve(blocks, batch)


def _catch_up(pool: Pool, batch: Batch) -> None:
    """Carries out the work that had to wait for room, but only if the step then fits."""
    demands = [demand(pool, request) for request in batch.requests]
    pool.blocks.require(sum(max(0, pages(0)) for pages in demands), WHAT)
    pool.blocks.require(sum(pages(tokens) for pages, tokens in zip(demands, batch.q_lens, strict=True)), "This step")
    for group in pool.groups:
        for request in group.behind(batch):
            request.finish_loading()
            pool.apply(*group.catch_up(pool.blocks, request))


def commit(pool: Pool, batch: Batch, trees: Trees | None, accepted: object) -> None:
    """Everything that can fail comes before the first change."""
    blocks = pool.blocks
    batch.require_open()
    ends, paths = batch.ends, {}
    if trees is not None:
        ends, paths = ends.copy(), trees.paths(accepted)
        ends[[*paths]] = batch.starts[[*paths]] + [len(path) for path in paths.values()]
    elif not is_empty(accepted):
        raise HalError("accepted was passed, but this step has no draft tree. Pass parents= to cache.step.")
    batch.wait_for_restores()
    if batch.given_slots or pool.geometry.takes_indices:  # only then can an index on the device be the caller's own
        pool.backend.check_errors()
    if batch.failed:
        batch.incomplete.update(batch.requests)
    if batch.unwritten:
        find_incomplete(pool, batch, batch.unwritten)

    tasks: list[Task] = [partial(batch.advance, ends.tolist(), paths)]
    assignments: list[Task] = []
    deferred: list[Deferred] = []
    for group in pool.groups:
        writes, tables, later = group.commit(blocks, batch, ends, paths)
        tasks += writes
        deferred += later
        if tables:
            assignments.append(partial(group.assign, blocks, tables))
    unit, stays_steady = pool.geometry.hash_unit, len(tasks) == 1 and not (batch.unsteady or batch.sent or paths)
    filled = (ends // unit > batch.starts // unit).nonzero()[0].tolist() if blocks.prefix_caching else []
    # A restored request publishes its pages again.
    if offering := [*{*filled, *batch.unsteady}] if batch.unsteady and blocks.prefix_caching else filled:
        own = [[group.step_tables[index] for index in offering] for group in pool.groups]
        tasks.append(partial(pool.prefixes.publish, [batch.requests[index] for index in offering], own))
    tasks += *assignments, partial(pool.close, batch)
    for index in filled if pool.prefixes.expiring else ():
        tasks.append(partial(pool.prefixes.demote_passed, batch.requests[index], int(batch.starts[index])))
    pool.apply(*tasks, deferred=deferred)
    pool.last = batch if stays_steady else None
