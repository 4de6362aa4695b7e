"""The pool's ends of `hal.transfer`: a sequence pinned for reading, and pages reserved for one that is arriving."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from collections.abc import Sequence as Items

import numpy as np
import torch

from hal._cache import evict
from hal._cache.eviction import scores
from hal._cache.eviction.policy import Eviction
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._cache.step import CacheStep
from hal._cache.storage import index_on
from hal._core import memory, values
from hal._core.errors import HalError
from hal.transfer._convert import is_exact
from hal.transfer._manifest import Manifest
from hal.transfer._match import LayerMatch, match
from hal.transfer._rows import Rows
from hal.transfer._side import Shards, Side
from hal.transfer._source import Source
from hal.transfer._target import Target


def slot_mappings(pool: Pool, sequence: Sequence) -> list[torch.Tensor]:
    """Each layer's slots on the host, [entries] or [entries, kv_heads]. Layers with one table get one tensor."""
    by_row: dict[int, torch.Tensor] = {}
    for rows in pool.geometry.rows:
        if rows.start not in by_row:
            slots = sequence.slots(pool.geometry, rows)
            by_row[rows.start] = torch.from_numpy(slots.T if pool.geometry.per_head else slots[0])
    return [by_row[rows.start] for rows in pool.geometry.rows]


class _BySlot:
    """A sequence's scores and positions laid out by slot, as a transfer takes them. The pool keeps them by entry."""

    def __init__(self, pool: Pool, sequence: Sequence) -> None:
        self._geometry, device = pool.geometry, pool.backend.device
        first = next(iter(self._geometry.score_rows))
        shape = pool.storage.layers[first].key.shape[:2]
        self.scores, self.positions = (memory.zeros(shape, dtype, device) for dtype in (torch.float32, torch.int32))
        self.slots = index_on(sequence.slots(self._geometry, self._geometry.evictable), device)

    def put(self, column: torch.Tensor, by_entry: torch.Tensor, rows: slice) -> None:
        held = self.slots[rows] >= 0
        column.view(-1)[self.slots[rows][held]] = by_entry[held].to(column.dtype)

    def get(self, column: torch.Tensor, padding: int) -> torch.Tensor:
        return column.view(-1)[self.slots].masked_fill(self.slots < 0, padding)

    def side(self, pool: Pool, shard: Shards) -> Side:
        scored = [layer in self._geometry.score_rows for layer in range(len(pool.storage.layers))]
        running, positions = ([each if has else None for has in scored] for each in (self.scores, self.positions))
        return Side(pool.backend, pool.storage.layers, shard, scores=running, positions=positions)


class _PoolSource(Source):
    """It may be made while a step is open, and read as that step's layers finish."""

    def __init__(
        self, pool: Pool, sequence: Sequence, step: CacheStep | None, place: int, shard: Shards, model: str | None
    ) -> None:
        self._pool, self._step, self._start = pool, step, sequence.length
        self._step_scores = None
        if step is not None:
            tokens = step._tokens[place]
            if not isinstance(tokens, int) and len(sequence.tokens) >= sequence.length:
                sequence.tokens[sequence.length :] = tokens
            sequence.length += step.q_lens[place]
            self._step_scores = step._scores.by_sequence.get(place)
        if sequence.policy and sequence.policy.when != "continual" and sequence.length < sequence.prompt_length:
            raise HalError(
                "The request is within its prompt, and its eviction needs the prompt's end. Run the rest of it first."
            )
        self._sequence = sequence
        self._by_slot = None
        if sequence.scores is not None or self._step_scores is not None:
            self._by_slot = _BySlot(pool, sequence)
            self._positions = index_on(sequence.token_positions(pool.geometry), pool.backend.device)
            self._by_slot.put(self._by_slot.positions, self._positions, slice(None))
        self._unscored = set(pool.geometry.score_rows)
        side = self._by_slot.side(pool, shard) if self._by_slot else Side(pool.backend, pool.storage.layers, shard)
        super().__init__(
            side,
            slot_mappings(pool, sequence),
            sequence.length,
            [int(sequence.first[rows.start]) for rows in pool.geometry.rows],
            model=model,
            token_ids=tuple(sequence.tokens[: sequence.length]),
            adapter=sequence.adapter,
            salt=sequence.salt,
        )

    def read(self, index: int, heads: range, entries: range | None, out: Rows) -> None:
        if self._step is not None and self._step._abandoned:
            raise HalError("The step that was being sent has been abandoned. Run it again, and send it again.")
        if self._by_slot is not None and index in self._unscored:
            rows = self._pool.geometry.score_rows[index]
            self._by_slot.put(self._by_slot.scores, self._scores(rows), rows)
            self._unscored.discard(index)
        super().read(index, heads, entries, out)

    def _scores(self, rows: slice) -> torch.Tensor:
        sequence, positions = self._sequence, self._positions[rows]
        earlier = None if sequence.scores is None else sequence.scores[rows]
        if self._step_scores is None or sequence.policy is None:
            return scores.resized(earlier, positions)
        in_prompt, ends_prompt = self._start < sequence.prompt_length, sequence.length >= sequence.prompt_length
        return scores.add_step(
            sequence.policy, earlier, self._step_scores[rows], positions if in_prompt else None, ends_prompt
        )


@contextlib.contextmanager
def sending(
    pool: Pool, step: CacheStep | None, request: Hashable, shard: Shards, model: str | None
) -> Iterator[Source]:
    with pool.lock:
        sequence = pool.resident(request)
        sequence.finish_loading()
        pinned = pool.share(sequence)
        if request not in (pool.stepping or ()):
            step = None
    try:
        yield _PoolSource(pool, pinned, step, 0 if step is None else step.requests.index(request), shard, model)
    finally:
        with pool.lock:
            pool.allocator.release(pinned.pages())


@contextlib.contextmanager
def receiving(
    pool: Pool, request: Hashable, manifests: Items[Manifest], shard: Shards, model: str | None, policy: Eviction | None
) -> Iterator[Target]:
    side = Side(pool.backend, pool.storage.layers, shard)
    matches = match(side, manifests, model)
    with pool.lock:
        pool.require_new(request)
        sequence = _describe(pool, manifests[0], matches, policy)
        # Converted numbers are not what this pool would compute, so no other request may hit them.
        sequence.publishes &= all(
            is_exact(theirs, ours.spec, scales)
            for each in manifests
            for theirs, ours, scales in zip(each.layers, side.layers, side.scales, strict=True)
        )
        scored = all(each.layers[layer].scores for each in manifests for layer in pool.geometry.score_rows)
        if policy is not None and not scored:
            _require_scoreless_start(sequence, policy)
        spans = pool.geometry.spans
        ends = -(-sequence.entries() // spans)
        pool.allocator.require(int((ends - sequence.first // spans).sum()), "Importing this sequence")
        columns = np.arange(ends.max())
        live = (columns >= (sequence.first // spans)[:, None]) & (columns < ends[:, None])
        sequence.table = np.full(live.shape, -1, dtype=np.int32)
        sequence.table[live] = pool.allocator.take(int(live.sum()))
        pool.arriving[request] = sequence
    try:
        by_slot = _BySlot(pool, sequence) if policy is not None and scored else None
        yield Target(by_slot.side(pool, shard) if by_slot else side, manifests, matches, slot_mappings(pool, sequence))
        if by_slot is not None:
            sequence.scores = by_slot.get(by_slot.scores, 0)
            if sequence.evicted is not None:
                sequence.positions = by_slot.get(by_slot.positions, -1).cpu().numpy()
        with pool.lock:
            if pool.arriving.get(request) is not sequence:
                raise HalError(f"Request {values.show(request)} was freed while it was arriving, so it was dropped.")
            if sequence.publishes:
                pool.prefixes.publish(sequence)
            evict.note_if_due(pool, sequence)
            evict.try_if_due(pool, sequence)
            pool.sequences[request] = pool.arriving.pop(request)
    except BaseException:
        with pool.lock:
            if pool.arriving.get(request) is sequence:
                del pool.arriving[request]
            pool.allocator.release(sequence.pages())
        raise


def _require_scoreless_start(sequence: Sequence, policy: Eviction) -> None:
    if policy.when == "prompt" and sequence.evicted is None and sequence.length > policy.evict_to_tokens:
        raise HalError(
            "The source has no scores from its prompt to evict by. "
            "Give the sending side the eviction too, or use when='continual' here."
        )
    if policy.when != "prompt" and sequence.evicted is not None:
        raise HalError(
            "The source was evicted from and has dropped its scores, so eviction cannot go on. "
            "Use when='continual' or 'manual' on the sending side too."
        )


def _describe(pool: Pool, manifest: Manifest, matches: list[LayerMatch], policy: Eviction | None) -> Sequence:
    """A sequence without pages that has what the source has, or a refusal if attention would miss a key."""
    geometry, length = pool.geometry, manifest.num_tokens
    if length is None:
        raise HalError("The source does not say its num_tokens, so positions cannot go on. Export it with num_tokens=.")
    sequence = pool.blank(manifest.token_ids or (), manifest.adapter, manifest.salt, policy)
    first, evicted = geometry.first_columns(length) * geometry.spans, np.zeros_like(sequence.first)
    for layer, (found, rows) in enumerate(zip(matches, geometry.rows, strict=True)):
        needed = max(0, length + 1 - int(geometry.windows[rows.start]))
        if found.first_position > needed:
            raise HalError(
                f"Layer {layer} attends from token {needed} on, but the source's first_position is "
                f"{found.first_position}. Use the same window on both sides."
            )
        if set(found.lengths) != {length - found.first_position}:
            if layer not in geometry.score_rows or geometry.attentions[layer].alibi:
                raise HalError(
                    f"The source has evicted from layer {layer}: it has lengths {list(found.lengths)} for {length} "
                    "tokens. That needs a cache with per_head=True, and no window or ALiBi in that layer."
                )
            evicted[rows] = length - np.array(found.lengths)
        first[rows] = np.maximum(first[rows], found.first_position)
    sequence = dataclasses.replace(sequence, length=length, prompt_length=length, first=first)
    if evicted.any():
        sequence.evicted, sequence.evicted_at, sequence.publishes = evicted, length, False
    return sequence
