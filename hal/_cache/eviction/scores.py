"""Which queries score a sequence's keys, and how the scores add up from step to step."""

import torch
from torch.nn import functional

from hal._cache.policy import Eviction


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
