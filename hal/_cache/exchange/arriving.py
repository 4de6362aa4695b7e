"""Imports and receives sequences."""

import weakref
from collections.abc import Hashable
from collections.abc import Sequence as Items
from functools import partial

import numpy as np

from hal._cache.eviction.compaction import compact_if_due
from hal._cache.eviction.ranking import Entries, needs_positions
from hal._cache.exchange.sides import side_of, slot_mappings
from hal._cache.lifecycle import new_sequence
from hal._cache.lists import PageLists
from hal._cache.policy import Eviction
from hal._cache.pool import Lease, Pool
from hal._cache.retention import Recurrent
from hal._cache.sequence import Sequence
from hal._core import values
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import LayerMatch, arrives_exact, match
from hal.transfer._rows.side import Shards
from hal.transfer._rows.target import Target


class Arrival:
    """Holds pages for a sequence while its data lands. Only a clean exit makes the request visible."""

    def __init__(
        self,
        pool: Pool,
        request: Hashable,
        shard: Shards,
        model: str | None,
        policy: Eviction | None,
        manifests: Items[Manifest],
    ) -> None:
        self._pool, self._request, self._shard, self._model = pool, request, shard, model
        self._policy, self._manifests = policy, manifests

    def __enter__(self) -> Target:
        try:
            self._sequence, self._target = self._pool.run(self._reserve)
        except BaseException:
            self._pool.run(Pool.end_lease, id(self))
            raise
        return self._target

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._pool.run(self._admit)
        finally:
            self._pool.run(Pool.end_lease, id(self))

    def _reserve(self, pool: Pool) -> tuple[Sequence, Target]:
        manifests, policy = self._manifests, self._policy
        side = side_of(pool, self._shard, with_scores=False)
        matches = match(side, manifests, self._model)
        pool.require_new(self._request)
        sequence = _described(pool, manifests[0], matches, policy)
        # Converted numbers are not what this pool would compute, so no other request may hit them.
        sequence.barred |= not arrives_exact(side, manifests, self._model)
        if policy is not None:
            layers = pool.geometry.score_lanes
            sequence.has_scores = all(each.layers[layer].scores for each in manifests for layer in layers)
            if sequence.has_scores:
                side = side_of(pool, self._shard, with_scores=True)
            else:
                _require_scoreless_start(sequence, policy)
        lists, shared_until = _pages_for(pool, sequence)
        pool.leases[id(self)] = Lease(weakref.ref(self), partial(_turn_away, pool, self._request, sequence))
        pool.table.assign([sequence], lists)
        pool.arriving[self._request] = sequence
        return sequence, Target(side, manifests, matches, slot_mappings(pool, sequence, shared_until))

    def _admit(self, pool: Pool) -> None:
        request, sequence = self._request, self._sequence
        if pool.arriving.get(request) is not sequence:
            raise HalError(f"Request {values.show(request)} was freed while it was arriving, so it was dropped.")
        lists = pool.table[sequence]
        if pool.geometry.states and sequence.length:
            whole = pool.state.blank()
            for layer, state in enumerate(self._target.states):
                for name, view in pool.state.fields(whole, layer).items():
                    view.copy_(state[name])
            pool.state.write(pool.state.pages(lists, sequence.length), whole)
        if sequence.policy is not None and sequence.has_scores:
            entries = Entries(pool, lists, pool.entries(sequence), sequence.length)
            sequence.due, sequence.has_scores = entries.outcome(sequence.policy, sequence.length, *entries.read())

        def record() -> None:
            pool.leases.pop(id(self), None)
            pool.sequences[request] = sequence
            pool.arriving.pop(request, None)
            if pool.prefix_caching:
                pool.prefixes.publish({0: sequence}, lists)

        pool.apply(record, follow_ups=[partial(compact_if_due, pool, sequence)])


def _turn_away(pool: Pool, request: Hashable, sequence: Sequence) -> None:
    if pool.arriving.get(request) is sequence:
        del pool.arriving[request]
    pool.table.drop(sequence)


def _pages_for(pool: Pool, sequence: Sequence) -> tuple[PageLists, np.ndarray]:
    """Its lists, and [lanes] the entry up to which they are a prefix that the pool already holds."""
    geometry = pool.geometry
    first, end = sequence.received_from // geometry.spans, cdiv(pool.entries(sequence), geometry.spans)
    lists = PageLists(first, end, np.full((end - first).sum(), -1, dtype=np.int32))
    shared_until = np.zeros_like(end)
    if pool.prefix_caching and not (sequence.barred or sequence.has_scores):
        for kind in geometry.attention_kinds:
            start = int(first[kind.lanes].max())
            if (first[kind.lanes] == start).all() and (found := pool.prefixes.held_run(sequence, kind, start)):
                lists.pages[lists.locate(kind.lanes, start + np.arange(len(found))[:, None])] = found
                shared_until[kind.lanes] = (start + len(found)) * kind.span
    shared, missing = lists.pages[lists.pages >= 0], lists.pages < 0
    pool.table.require(int(missing.sum() + (pool.allocator.holders[shared] == 0).sum()), "Importing this sequence")
    pool.table.borrow(shared)
    return lists.replaced(missing, pool.table.take(int(missing.sum()))), shared_until


def _require_scoreless_start(sequence: Sequence, policy: Eviction) -> None:
    if policy.when == "prompt" and not sequence.evicted_at and sequence.length > policy.evict_to_tokens:
        raise HalError(
            "The source has no scores from its prompt to evict by. "
            "Give the sending side the eviction too, or use when='continual' here."
        )
    if policy.when != "prompt" and sequence.evicted_at:
        raise HalError(
            "The source was evicted from and has dropped its scores, so eviction cannot go on. "
            "Use when='continual' or 'manual' on the sending side too."
        )


def _described(pool: Pool, manifest: Manifest, matches: list[LayerMatch], policy: Eviction | None) -> Sequence:
    """A sequence without pages that has what the source has, or a refusal if attention would miss a key."""
    geometry, length = pool.geometry, manifest.num_tokens
    if length is None:
        raise HalError("The source does not say its num_tokens, so positions cannot go on. Export it with num_tokens=.")
    sequence = new_sequence(pool, manifest.token_ids or (), manifest.adapter, manifest.salt, policy)
    first = geometry.first_columns(np.array([length]))[0] * geometry.spans
    first[geometry.state_lanes] = Recurrent().first_needed(length)  # only the latest state travels
    evicted = np.zeros_like(first)
    for layer, (found, lanes) in enumerate(zip(matches, geometry.lanes, strict=True)):
        needed, attention = geometry.retentions[layer].first_needed(length), geometry.attentions[layer]
        if found.first_position > needed:
            raise HalError(
                f"Layer {layer} attends from token {needed} on, but the source's first_position is "
                f"{found.first_position}. Use the same window or chunk on both sides."
            )
        if set(found.lengths) != {length - found.first_position}:
            if layer not in geometry.score_lanes or needs_positions(attention):
                raise HalError(
                    f"The source has evicted from layer {layer}: it has lengths {list(found.lengths)} for {length} "
                    "tokens. That needs a cache with per_head=True, and no window, ALiBi or mask in that layer."
                )
            evicted[lanes] = length - np.array(found.lengths)
        first[lanes] = np.maximum(first[lanes], found.first_position)
    sequence.length, sequence.prompt_length, sequence.received_from = length, length, first
    sequence.barred = manifest.token_ids is None and length > 0
    if evicted.any():
        sequence.evicted, sequence.evicted_at, sequence.barred = evicted, length, True
    return sequence
