"""Applies a sequence's eviction policy to its pages. Other owners of a page never see a change."""

import contextlib

import numpy as np
import torch

from hal._cache.eviction import moves, scores
from hal._cache.eviction.policy import Eviction, choose
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._cache.storage import index_on, raw_tensors
from hal._core.errors import HalError, OutOfBlocksError


def over_budget(pool: Pool, sequence: Sequence, policy: Eviction, slack: int) -> bool:
    entries = sequence.entries()[pool.geometry.evictable]
    return bool((entries.max() if policy.equal_heads else entries.mean()) > policy.evict_to_tokens + slack)


def add_scores(pool: Pool, sequence: Sequence, step_scores: torch.Tensor, start: int) -> None:
    """Takes in the scores of a step that began at `start`, and notes whether an eviction is now due."""
    assert sequence.policy is not None
    positions = None
    if start < sequence.prompt_length:
        positions = index_on(sequence.token_positions(pool.geometry), step_scores.device)
    ends_prompt = sequence.length >= sequence.prompt_length
    sequence.scores = scores.add_step(sequence.policy, sequence.scores, step_scores, positions, ends_prompt)
    note_if_due(pool, sequence)


def note_if_due(pool: Pool, sequence: Sequence) -> None:
    if (policy := sequence.policy) is not None and sequence.scores is not None:
        if policy.when == "continual":
            sequence.due = over_budget(pool, sequence, policy, policy.slack)
        else:
            sequence.due = policy.when == "prompt" and sequence.length >= sequence.prompt_length


def try_if_due(pool: Pool, sequence: Sequence) -> None:
    """If shared pages cannot be copied yet, it stays due, and the sequence takes no step until they can."""
    if sequence.due and sequence.offloaded is None:
        assert sequence.policy is not None
        with contextlib.suppress(OutOfBlocksError):
            compress(pool, sequence, sequence.policy)


def compress(pool: Pool, sequence: Sequence, policy: Eviction) -> int:
    """Returns how many pages fewer the sequence holds."""
    geometry, before = pool.geometry, int((sequence.table >= 0).sum())
    sequence.finish_loading()
    if over_budget(pool, sequence, policy, 0):
        positions = sequence.token_positions(geometry)
        on_device = index_on(positions, pool.backend.device)
        running = scores.resized(sequence.scores, on_device)
        ranked = running if policy.scorer is None else _user_scores(pool, sequence, policy, running, on_device)
        keep = choose(policy, ranked, on_device, sequence.length, int(geometry.spans[geometry.evictable[0]]))
        sources = moves.sources(keep.cpu().numpy())
        if (sources >= 0).sum() < (positions >= 0).sum():
            _compact(pool, sequence, sources)
            sequence.positions = np.where(sources < 0, -1, np.take_along_axis(positions, sources, 1)).astype(np.int32)
            index = index_on(sources, running.device)
            sequence.scores = running.gather(1, index.clamp(min=0)).masked_fill(index < 0, 0.0)
    sequence.due = False
    if policy.when == "prompt":
        sequence.scores = sequence.positions = None
    return before - int((sequence.table >= 0).sum())


def _user_scores(
    pool: Pool, sequence: Sequence, policy: Eviction, running: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    assert policy.scorer is not None
    slots = index_on(sequence.slots(pool.geometry, pool.geometry.evictable), running.device)
    ranked = torch.empty_like(running)
    for layer, rows in pool.geometry.score_rows.items():
        given = policy.scorer(layer, running[rows].clone(), positions[rows].clone(), slots[rows])
        if not isinstance(given, torch.Tensor) or given.shape != ranked[rows].shape:
            found = f"shape {tuple(given.shape)}" if isinstance(given, torch.Tensor) else f"a {type(given).__name__}"
            raise HalError(f"The scorer gave {found}, but must give a tensor of shape {tuple(ranked[rows].shape)}.")
        ranked[rows] = given.detach()
    return ranked


def _compact(pool: Pool, sequence: Sequence, sources: np.ndarray) -> None:
    """sources [evictable rows, entries] is the old index of each entry that remains, or -1."""
    geometry, allocator = pool.geometry, pool.allocator
    span = int(geometry.spans[geometry.evictable[0]])
    old = sequence.table[geometry.evictable]
    lengths = (sources >= 0).sum(1)
    heads, indices = ((sources >= 0) & (sources != np.arange(sources.shape[1]))).nonzero()
    written = np.zeros(old.shape, dtype=bool)
    written[heads, indices // span] = True
    shared = allocator.refs[old] > 1
    dropped = (old >= 0) & (np.arange(old.shape[1]) >= -(-lengths // span)[:, None])
    replaced = written & (shared | allocator.published[old])
    costs = (replaced & shared).sum(1) - (dropped & ~shared).sum(1)
    allocator.require(int(costs.sum()), "Evicting from a request that shares its blocks")

    table = sequence.table = sequence.table.copy()  # so that even after an interrupt, `free` releases the right pages
    indices = np.arange(sources.shape[1])
    copied = (sources >= 0) & ((sources != indices) | replaced[:, indices // span])
    # Layer by layer bounds the temporary copy. Those that free most go first, so that no later one runs short.
    for layer, rows in sorted(geometry.score_rows.items(), key=lambda item: costs[item[1]].sum()):
        pages = table[geometry.rows[layer]]
        heads, targets = copied[rows].nonzero()
        tensors = raw_tensors(pool.storage.layers[layer]) if len(heads) else []
        read = _places(pool, layer, pages, heads, sources[rows][heads, targets])
        survivors = [tensor[read] for tensor in tensors]
        given_up = dropped[rows] | replaced[rows]
        allocator.release(pages.T[::-1][given_up.T[::-1]])
        pages[given_up] = -1
        pages[replaced[rows]] = allocator.take(int(replaced[rows].sum()))
        write = _places(pool, layer, pages, heads, targets)
        for tensor, entries in zip(tensors, survivors, strict=True):
            tensor[write] = entries
    sequence.evicted = np.zeros(len(table), dtype=np.int64)
    sequence.evicted[geometry.evictable] = sequence.length - lengths
    sequence.table = table[:, : (-(-sequence.entries() // geometry.spans)).max()].copy()
    sequence.evicted_at, sequence.publishes = sequence.length, False


def _places(
    pool: Pool, layer: int, pages: np.ndarray, heads: np.ndarray, indices: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """The block and offset of some entries of a layer whose heads have these pages."""
    columns, offsets = np.divmod(indices, pool.geometry.specs[layer].block_size)
    blocks = pool.geometry.blocks(layer, pages)[heads, columns]
    return index_on(blocks, pool.backend.device), index_on(offsets, pool.backend.device)
