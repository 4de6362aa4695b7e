"""Reads and writes a sequence's score fields, and chooses the entries that survive."""

import numpy as np
import torch

from hal._backend.capabilities import missing_feature
from hal._cache.copies import index_on
from hal._cache.eviction import moves
from hal._cache.lists import PageLists
from hal._cache.policy import Eviction, choose, over_budget
from hal._cache.pool import Pool
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import SCORE_FIELDS
from hal._core.specs import AttentionSpec
from hal._core.tensors import require_dense


def needs_positions(attention: AttentionSpec) -> bool:
    """Whether the attention assumes that a key's index is its token's position, which eviction makes untrue."""
    return attention.alibi or attention.mask or attention.key_ranges or attention.top_k is not None


def check_policy(pool: Pool, policy: Eviction | None) -> None:
    if policy is None:
        return
    values.instance("eviction", policy, Eviction)
    geometry, backend, reason = pool.geometry, pool.backend, None
    attentions = [geometry.attentions[layer] for layer in geometry.score_lanes]
    if not geometry.per_head:
        reason = "Eviction needs per-head paging. Build the cache from specs with per_head=True."
    elif not attentions:
        reason = "Every layer has a window or a chunk, which needs its keys in order. Drop eviction."
    elif any(map(needs_positions, attentions)):
        reason = "ALiBi, masks, key ranges and top_k need each key's position, which eviction loses. Drop eviction."
    elif not all(attention.causal for attention in attentions):
        reason = "Eviction needs causal attention. Drop eviction."
    elif not geometry.score_span:
        reason = "Eviction shares one budget among layers, so those without a window must be of one block shape."
    elif not backend.capabilities.scores:
        reason = missing_feature(backend.name, backend.capabilities, "scores")
    if reason:
        raise UnsupportedError(reason)


class Entries:
    """One sequence's evictable entries, as tensors [evictable lanes, entries] in which shorter lanes are padded."""

    def __init__(self, pool: Pool, lists: PageLists, counts: np.ndarray, length: int) -> None:
        """counts [lanes] are each lane's entries, once the sequence has `length` tokens."""
        self._geometry = geometry = pool.geometry
        self.counts, self.length = counts[geometry.evictable], length
        slots = geometry.slots(lists, geometry.evictable, self.counts * 0, self.counts)
        self._slots = index_on(slots, pool.backend.device)
        self._held = self._slots >= 0
        # Padding repeats a lane's first entry, so that reading and writing need no mask.
        self._index = self._slots.where(self._held, self._slots[:, :1])
        self._scores, self._positions = pool.storage.by_slot(next(iter(geometry.score_lanes)), SCORE_FIELDS)

    def read(self, unscored: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores, and int64 positions padded with -1. The last `unscored` tokens have none yet, and score 0."""
        device = self._slots.device
        behind = index_on(self.counts, device)[:, None] - torch.arange(self._slots.shape[1], device=device)
        stored = behind > unscored
        positions = self._positions[self._index].long().where(stored, self.length - behind)
        return self._scores[self._index].where(stored, 0.0), positions.where(self._held, -1)

    def write(self, scores: torch.Tensor, positions: torch.Tensor, lanes: slice = slice(None)) -> None:
        for field, given in ((self._scores, scores), (self._positions, positions)):
            field[self._index[lanes]] = given.where(self._held[lanes], given[:, :1]).to(field.dtype)

    def survivors(self, policy: Eviction, scores: torch.Tensor, positions: torch.Tensor) -> np.ndarray | None:
        """What `moves.sources` gives for the entries to keep, or None if that is all of them."""
        if not over_budget(policy, self.counts, 0):
            return None
        if policy.scorer is not None:
            scores = self._user_scores(policy, scores, positions)
        keep = choose(policy, scores, positions, self.length, self._geometry.score_span).cpu().numpy()
        return moves.sources(keep) if keep.sum() < self.counts.sum() else None

    def outcome(
        self, policy: Eviction, prompt_length: int, scores: torch.Tensor, positions: torch.Tensor
    ) -> tuple[np.ndarray | None, bool]:
        """Decides whether the policy evicts by itself at this length.

        Returns the survivors or None, and whether the scores are still needed afterwards.
        """
        ends_prompt = policy.when == "prompt" and self.length >= prompt_length
        if ends_prompt or (policy.when == "continual" and over_budget(policy, self.counts, policy.slack)):
            survivors = self.survivors(policy, scores, positions)
            return survivors, survivors is not None or not ends_prompt
        return None, True

    def _user_scores(self, policy: Eviction, scores: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        assert policy.scorer is not None
        ranked = torch.empty_like(scores)
        for layer, lanes in self._geometry.score_lanes.items():
            given = policy.scorer(layer, scores[lanes].clone(), positions[lanes].clone(), self._slots[lanes].clone())
            wanted = tuple(ranked[lanes].shape)
            if not isinstance(given, torch.Tensor) or given.shape != wanted:
                found = f"shape {tuple(given.shape)}" if isinstance(given, torch.Tensor) else values.show(given)
                raise HalError(f"The scorer gave {found}, but must give a tensor of shape {wanted}.")
            ranked[lanes] = require_dense("The scorer's result", given).detach()
        return ranked
