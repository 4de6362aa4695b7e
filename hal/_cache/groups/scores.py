"""Eviction's scores: which queries add to them, where they lie, and which entries they let survive."""

import numpy as np
import torch
from torch.nn import functional

from hal._cache.buffers import Buffers, index_on
from hal._cache.eviction import Eviction, choose, over_budget
from hal._cache.tables import BlockTable
from hal._core.errors import HalError
from hal._core.fields import SCORE_FIELDS
from hal._core.tensors import require_dense


class Scores:
    """One request's score fields, as tensors [lists, entries] in which shorter lists are padded."""

    def __init__(
        self, buffers: Buffers, lists: dict[int, range], table: BlockTable, counts: np.ndarray, length: int
    ) -> None:
        """counts [lists] are each list's entries, once the request has `length` tokens."""
        self._lists = {layer: slice(own.start, own.stop) for layer, own in lists.items()}
        self._size, self.counts, self.length = table.size, counts, length
        self._slots = index_on(table.slots(counts, range(table.width)), buffers.device)
        self._held = self._slots >= 0
        # Padding repeats a list's first entry, so that reading and writing need no mask.
        self._index = self._slots.where(self._held, self._slots[:, :1])
        self._scores, self._positions = (buffers.by_slot(next(iter(lists)), field) for field in SCORE_FIELDS)

    def read(self, unscored: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores, and int64 positions padded with -1. The last `unscored` tokens have none yet, and score 0."""
        device = self._slots.device
        behind = index_on(self.counts, device)[:, None] - torch.arange(self._slots.shape[1], device=device)
        stored = behind > unscored
        positions = self._positions[self._index].long().where(stored, self.length - behind)
        return self._scores[self._index].where(stored, 0.0), positions.where(self._held, -1)

    def write(self, scores: torch.Tensor, positions: torch.Tensor, lists: slice = slice(None)) -> None:
        for field, given in ((self._scores, scores), (self._positions, positions)):
            field[self._index[lists]] = given.where(self._held[lists], given[:, :1]).to(field.dtype)

    def survivors(self, policy: Eviction, scores: torch.Tensor, positions: torch.Tensor) -> np.ndarray | None:
        """[lists, entries]: the old index of each entry that remains, or -1. It is None if they all remain.

        A survivor within its list's new length stays where it is, and the others fill the holes.
        """
        if not over_budget(policy, self.counts, 0):
            return None
        if policy.scorer is not None:
            scores = self._user_scores(policy, scores, positions)
        keep = choose(policy, scores, positions, self.length, self._size).cpu().numpy()
        return close_holes(keep) if keep.sum() < self.counts.sum() else None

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
        for layer, own in self._lists.items():
            given = policy.scorer(layer, scores[own].clone(), positions[own].clone(), self._slots[own].clone())
            given, wanted = require_dense("The scorer's result", given), tuple(ranked[own].shape)
            if given.shape != wanted:
                raise HalError(f"The scorer gave shape {tuple(given.shape)}, but must give a tensor of shape {wanted}.")
            ranked[own] = given.detach()
        return ranked


class Gathering:
    """One request's scores during a step. They reach its pages on commit, or sooner if it is being sent."""

    def __init__(self, stored: Scores, policy: Eviction, prompt: int, start: int, has_scores: bool, queries: slice):
        """start: its length before the step. queries: those of the step's that score its keys."""
        self._stored, self._policy, self._prompt, self._start, self.queries = stored, policy, prompt, start, queries
        self._earlier, self._positions = stored.read(stored.length - start * has_scores)
        with torch.inference_mode(False):
            self._gathered = torch.zeros(self._earlier.shape, dtype=torch.float32, device=self._earlier.device)
        self._stored_early = False

    def add(self, lists: range, scores: torch.Tensor) -> None:
        width = min(self._gathered.shape[1], scores.shape[1])
        self._gathered[lists.start : lists.stop, :width] += scores[:, :width]

    def totals(self, lists: slice = slice(None)) -> torch.Tensor:
        positions = self._positions[lists] if self._start < self._prompt else None
        ends_prompt = self._stored.length >= self._prompt
        return add_step(self._policy, self._earlier[lists], self._gathered[lists], positions, ends_prompt)

    def store(self, totals: torch.Tensor, lists: slice = slice(None)) -> None:
        self._stored.write(totals, self._positions[lists], lists)

    def store_early(self, lists: range) -> None:
        self._stored_early, own = True, slice(lists.start, lists.stop)
        self.store(self.totals(own), own)

    def undo(self) -> None:
        if self._stored_early:
            self.store(self._earlier)

    def outcome(self, totals: torch.Tensor) -> tuple[np.ndarray | None, bool]:
        return self._stored.outcome(self._policy, self._prompt, totals, self._positions)


def start_scores(buffers: Buffers, layer: int, slots: np.ndarray, positions: np.ndarray) -> None:
    """Gives the new entries at `slots` [lists, tokens] their `positions` [tokens] and a score of 0."""
    index, (scores, stored) = index_on(slots, buffers.device), (buffers.by_slot(layer, each) for each in SCORE_FIELDS)
    scores[index], stored[index] = 0, index_on(positions, buffers.device).to(stored.dtype)


def close_holes(keep: np.ndarray) -> np.ndarray:
    lengths = keep.sum(1)
    indices = np.arange(keep.shape[1])
    inside = indices < lengths[:, None]
    moved: np.ndarray = np.where(inside, indices, -1)
    moved[inside & ~keep] = (keep & ~inside).nonzero()[1]
    return moved[:, : lengths.max()]


def first_scoring_query(policy: Eviction, prompt_length: int, start: int, end: int) -> int:
    """The position of the first query that scores keys in a step from `start` to `end`, or `end` if none does."""
    first = prompt_length - policy.queries
    if policy.when == "prompt" and (start >= prompt_length or prompt_length <= policy.evict_to_tokens):
        return end
    if policy.when == "continual" and end > policy.evict_to_tokens + policy.slack:
        first = min(first, end - policy.queries)
    return min(max(first, start), end)


def longest_hit(policy: Eviction, prompt_length: int) -> int:
    """The most tokens that may come from the prefix cache: no query that could score is skipped."""
    first = first_scoring_query(policy, prompt_length, 0, prompt_length)
    if policy.when == "continual":
        return min(first, max(policy.evict_to_tokens + policy.slack - policy.queries, 0))
    return first


def add_step(
    policy: Eviction, earlier: torch.Tensor, step: torch.Tensor, positions: torch.Tensor | None, ends_prompt: bool
) -> torch.Tensor:
    """Adds a step's scores [heads, entries] to the earlier ones. `positions` is given if the step was in the prompt."""
    # Pooling once, at the prompt's end, makes the result independent of chunking. Continual eviction cannot wait.
    if positions is not None and policy.when == "continual":
        return _max_pool(step, positions, policy.pool_width) + earlier
    total = step + earlier
    return _max_pool(total, positions, policy.pool_width) if positions is not None and ends_prompt else total


def _max_pool(scores: torch.Tensor, positions: torch.Tensor, width: int) -> torch.Tensor:
    """Takes the maximum over neighbouring tokens, which after an eviction are not neighbouring entries."""
    ascending, order = positions.long().sort(1)
    # Gaps that the pooling cannot reach across are closed up, so its cost follows the entries and not the tokens.
    gaps = ascending.diff(dim=1, prepend=torch.full_like(ascending[:, :1], -1)).clamp(max=width // 2 + 1)
    columns = torch.empty_like(order).scatter_(1, order, gaps.cumsum(1))  # padding goes to column 0, and scores 0
    by_token = scores.new_zeros(len(scores), int(columns.max()) + 1).scatter_(1, columns, scores)
    reach = min(width // 2, by_token.shape[1])
    pooled = functional.max_pool1d(by_token, 2 * reach + 1, stride=1, padding=reach)
    return pooled.gather(1, columns).masked_fill(positions < 0, 0.0)
