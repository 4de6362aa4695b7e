"""Counts a step's tokens as stored. Everything that can fail comes before the first change."""

import array
from functools import partial

import numpy as np

from hal._cache.copies import EntryMove
from hal._cache.eviction.compaction import compact_if_due
from hal._cache.eviction.gathering import SequenceScores
from hal._cache.lists import PageLists
from hal._cache.pool import Pool, Steady, Task, writing
from hal._cache.sequence import Sequence
from hal._cache.steps.opened import OpenStep
from hal._cache.steps.trees import is_empty
from hal._cache.tokens import NewTokens
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError


def commit(pool: Pool, step: OpenStep, accepted: object) -> None:
    step.require_open()
    batch, geometry = step.batch, pool.geometry
    if step.trees is None and not is_empty(accepted):
        raise HalError("accepted was passed, but this step has no draft tree. Pass parents= to cache.step.")
    step.scores.require_all()
    for states in step.states:
        states.require_latest()
    step.wait_for_restores()
    paths = {} if step.trees is None else step.trees.paths(accepted)
    counts, writes = batch.counts.copy(), list[Task]()
    for place, path in paths.items():
        counts[place] = len(path)
        writes += _path_moves(pool, step, place, path)
    lists, changed = _kept_lists(pool, step, counts)
    for place, states in enumerate(step.states):
        writes += states.writes(lists, place)
    for scores in step.scores.by_place.values():
        writes += _score_tasks(scores)

    sequences, ends = batch.sequences, batch.starts + counts
    filled = (ends // geometry.hash_unit > batch.starts // geometry.hash_unit).nonzero()[0].tolist()
    tasks: list[Task] = [*writes, partial(_advance, step, ends.tolist(), paths)]
    if pool.prefix_caching and (filled or batch.unusual):  # a restored sequence publishes its pages again
        offering = {place: sequences[place] for place in (*filled, *batch.unusual)}
        tasks.append(partial(pool.prefixes.publish, offering, step.reserved.lists))
    if len(places := changed.nonzero()[0]):
        theirs = lists
        if len(places) < len(sequences):
            theirs = lists.select(geometry.list_numbers(places, range(len(geometry.spans))).ravel())
        tasks.append(partial(pool.table.assign, [sequences[place] for place in places.tolist()], theirs))
    tasks.append(step.close)
    if pool.prefix_caching and geometry.expiring_kinds:
        tasks += [partial(pool.prefixes.demote_passed, sequences[place], int(batch.starts[place])) for place in filled]
    evictions = [partial(compact_if_due, pool, scores.sequence) for scores in step.scores.by_place.values()]
    pool.apply(*tasks, follow_ups=[*evictions, *(states.save_prefixes for states in step.states)])
    if not (batch.unusual or paths or step.sent or step.states):
        pool.steady = Steady(sequences, ends, lists)


def _path_moves(pool: Pool, step: OpenStep, place: int, path: list[int]) -> list[Task]:
    """Moves the accepted drafts to the slots straight after the sequence's earlier tokens."""
    sources, targets = np.array(path, dtype=np.int64), np.arange(len(path))
    moved = sources != targets
    if not moved.any():
        return []
    geometry, batch, tasks = pool.geometry, step.batch, []
    first_token = int(batch.counts[:place].sum())
    slots = step.reserved.slots(geometry.spans, batch)[:, first_token:]
    for layer, lanes in enumerate(geometry.lanes):
        own = slots[lanes.start : lanes.stop]
        move = EntryMove(pool.storage, layer, own[:, sources[moved]].ravel(), own[:, targets[moved]].ravel())
        move.lift()
        tasks.append(writing(batch.sequences[place], move))
    return tasks


def _kept_lists(pool: Pool, step: OpenStep, counts: np.ndarray) -> tuple[PageLists, np.ndarray]:
    """Returns the batch's lists without expired pages or rejected drafts, and bool [seqs] for whose have changed."""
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


def _advance(step: OpenStep, ends: list[int], paths: dict[int, list[int]]) -> None:
    batch, sequences = step.batch, step.batch.sequences
    if batch.tokens.single_ids is not None and not paths:
        for sequence, end, token in zip(sequences, ends, batch.tokens.single_ids, strict=True):
            sequence.length, known = end, len(sequence.tokens)
            if known == end - 1:
                sequence.tokens.append(token)
            elif known >= end:
                sequence.tokens[end - 1] = token
    else:
        for place, (sequence, start, end) in enumerate(zip(sequences, batch.starts.tolist(), ends, strict=True)):
            sequence.length = end
            _record_ids(sequence, start, batch.tokens[place], paths.get(place))
    for sequence in map(sequences.__getitem__, batch.unusual):
        sequence.loading, sequence.may_share = None, False
        if sequence.length >= sequence.prompt_length:
            sequence.hit = 0
    for sequence in sequences if step.unfinished_layers else ():
        sequence.barred = True
    for sequence in (*step.sent, *map(sequences.__getitem__, paths)):
        sequence.may_share = True  # a transfer holds its pages too, or the last of them hold rejected drafts


def _record_ids(sequence: Sequence, start: int, ids: NewTokens, path: list[int] | None) -> None:
    if isinstance(ids, int):
        if path is not None:
            del sequence.tokens[start:]  # drafts that were only counted need not be the prompt's tokens
    elif len(sequence.tokens) >= start:
        sequence.tokens[start : sequence.length] = ids if path is None else array.array("q", [ids[at] for at in path])
