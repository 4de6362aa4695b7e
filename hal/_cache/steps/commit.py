"""Counts a step's tokens as stored. All that can fail comes before the first change."""

import array
from functools import partial

import numpy as np

from hal._cache.copies import EntryMove
from hal._cache.eviction.compaction import compact_if_due
from hal._cache.eviction.gathering import SequenceScores
from hal._cache.lists import PageLists
from hal._cache.pool import Pool, Task, writing
from hal._cache.sequence import Sequence
from hal._cache.steps.opened import OpenStep
from hal._cache.tokens import NewTokens
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError


def commit(pool: Pool, step: OpenStep, accepted: object) -> None:
    step.require_open()
    batch, geometry = step.batch, pool.geometry
    if step.trees is None and accepted:
        raise HalError("accepted was passed, but this step has no draft tree. Pass parents= to cache.step.")
    step.scores.require_all()
    step.wait_for_restores()
    counts, tokens, writes = batch.counts.copy(), batch.tokens.copy(), list[Task]()
    for place, path in ({} if step.trees is None else step.trees.paths(accepted)).items():
        drafts, counts[place] = tokens[place], len(path)
        tokens[place] = len(path) if isinstance(drafts, int) else array.array("q", [drafts[token] for token in path])
        writes += _path_moves(pool, step, place, path)
    lists, changed = _kept_lists(pool, step, counts)
    for place, states in enumerate(step.states):
        writes += states.writes(lists, place)
    for scores in step.scores.by_place.values():
        writes += _score_tasks(scores)

    sequences, starts = batch.sequences, batch.starts.tolist()
    tasks: list[Task] = [*writes, partial(_advance, step, starts, (batch.starts + counts).tolist(), tokens)]
    if pool.prefix_caching:
        tasks.append(partial(pool.prefixes.publish, sequences, step.reserved.lists))
    if len(places := np.flatnonzero(changed)):
        if len(places) < len(sequences):
            lists = lists.select(geometry.list_numbers(places, range(len(geometry.spans))).ravel())
        tasks.append(partial(pool.table.assign, [sequences[place] for place in places.tolist()], lists))
    tasks.append(step.close)
    if pool.prefix_caching and geometry.expiring_kinds:
        unit = geometry.resume_unit
        crossed = np.flatnonzero((batch.starts + counts) // unit > batch.starts // unit).tolist()
        tasks += [partial(pool.prefixes.demote_passed, sequences[place], starts[place]) for place in crossed]
    evictions = [partial(compact_if_due, pool, scores.sequence) for scores in step.scores.by_place.values()]
    pool.apply(*tasks, follow_ups=[*evictions, *(states.save_prefixes for states in step.states)])


def _path_moves(pool: Pool, step: OpenStep, place: int, path: list[int]) -> list[Task]:
    """Moves the accepted drafts to the slots straight after the sequence's earlier tokens."""
    sources, targets = np.array(path, dtype=np.int64), np.arange(len(path))
    moved = sources != targets
    if not moved.any():
        return []
    geometry, batch, tasks = pool.geometry, step.batch, []
    first_token = int(batch.counts[:place].sum())
    slots = step.reserved.slots(geometry.spans, batch.counts)[:, first_token:]
    for layer, lanes in enumerate(geometry.lanes):
        own = slots[lanes.start : lanes.stop]
        move = EntryMove(pool.storage, layer, own[:, sources[moved]].ravel(), own[:, targets[moved]].ravel())
        move.lift()
        tasks.append(writing(batch.sequences[place], move))
    return tasks


def _kept_lists(pool: Pool, step: OpenStep, counts: np.ndarray) -> tuple[PageLists, np.ndarray]:
    """The batch's lists without expired pages and those of rejected drafts, and whose lists have changed."""
    geometry, batch, reserved = pool.geometry, step.batch, step.reserved
    if not geometry.expiring_kinds and step.trees is None:
        return reserved.lists, reserved.changed
    first = geometry.first_columns(batch.starts + counts)
    for place, states in enumerate(step.states):
        first[place, geometry.state_lanes] = np.maximum(first[place, geometry.state_lanes], states.first_column())
    end = cdiv(reserved.kv_lens - (batch.counts - counts)[:, None], geometry.spans)
    shrinks = (first.ravel() > reserved.lists.first) | (end.ravel() < reserved.lists.end)
    if not shrinks.any():
        return reserved.lists, reserved.changed
    return reserved.lists.clipped(first.ravel(), end.ravel()), reserved.changed | shrinks.reshape(end.shape).any(1)


def _score_tasks(scores: SequenceScores) -> list[Task]:
    totals = scores.totals()
    due, has_scores = scores.outcome(totals)

    def record() -> None:
        scores.sequence.due, scores.sequence.has_scores = due, has_scores

    return [writing(scores.sequence, partial(scores.store, totals)), record]


def _advance(step: OpenStep, starts: list[int], ends: list[int], tokens: list[NewTokens]) -> None:
    sequences = step.batch.sequences
    for sequence, start, end, ids in zip(sequences, starts, ends, tokens, strict=True):
        sequence.length, sequence.loading, sequence.may_share = end, None, False
        if not isinstance(ids, int) and len(sequence.tokens) >= start:
            sequence.tokens[start:end] = ids
    for place in () if step.trees is None else step.trees.parents:
        _after_drafts(sequences[place], tokens[place], starts[place])
    for sequence in step.sent:
        sequence.may_share = True


def _after_drafts(sequence: Sequence, ids: NewTokens, start: int) -> None:
    sequence.may_share = True  # its last pages may hold rejected drafts
    if isinstance(ids, int):
        del sequence.tokens[start:]  # drafts that were only counted need not be the prompt's tokens
