"""Which queries score a sequence's keys, and how the scores add up from step to step."""

import torch
from torch.nn import functional

from hal._cache.eviction.policy import Eviction


def first_scoring_query(policy: Eviction, prompt_length: int, start: int, end: int) -> int:
    """Of a step's positions from `start` to `end`, those from this one on score the keys."""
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
    policy: Eviction,
    earlier: torch.Tensor | None,
    step: torch.Tensor,
    positions: torch.Tensor | None,
    ends_prompt: bool,
) -> torch.Tensor:
    """Running scores [heads, entries] with one step's added. `positions` is given if the step was in the prompt."""
    # Pooling once, at the prompt's end, makes the result independent of chunking. Continual eviction cannot wait.
    if positions is not None and policy.when == "continual":
        return _max_pool(step, positions, policy.pool_width) + resized(earlier, step)
    total = step + resized(earlier, step)
    return _max_pool(total, positions, policy.pool_width) if positions is not None and ends_prompt else total


def resized(scores: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    """Scores with the shape of `like`. Entries that are newer than they are score 0."""
    if scores is None:
        return torch.zeros_like(like, dtype=torch.float32)
    return functional.pad(scores, (0, like.shape[1] - scores.shape[1]))


def _max_pool(scores: torch.Tensor, positions: torch.Tensor, width: int) -> torch.Tensor:
    """Over neighbouring tokens, which after an eviction are not neighbouring entries."""
    columns = positions + 1  # padding goes to column 0, and scores 0
    by_token = scores.new_zeros(len(scores), int(columns.max()) + 1).scatter_(1, columns, scores)
    reach = min(width // 2, by_token.shape[1])
    pooled = functional.max_pool1d(by_token, 2 * reach + 1, stride=1, padding=reach)
    return pooled.gather(1, columns).masked_fill(positions < 0, 0.0)
