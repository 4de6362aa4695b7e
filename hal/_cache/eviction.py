"""The options of per-head eviction, and the choice of what to keep."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
import torch

from hal._core import values
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError

Scorer = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_MOMENTS = ("prompt", "continual", "manual")
_RECENT = 32


@dataclass(frozen=True)
class Eviction:
    """How the pool compresses one request's cache, by dropping the entries that get the least attention.

    An entry is one KV head's key and value for one token. Under tensor parallelism, each rank evicts among its own
    heads. The method is that of KV-Compress (arXiv 2410.00161):

    1. A key's score is its squared attention probability, summed over its query group and over the prompt's last
        `queries`. It then takes the highest score among `pool_width` tokens, so that neighbours stay together.
    2. Each head sorts its entries by score, and cuts them into bundles that would each free one block. The first is as
        large as the head's partly filled last block. The `recent` tokens are never in a bundle.
    3. A bundle costs as much as its highest score. The cheapest bundles of all heads and layers are dropped until the
        budget is met, and the remaining entries move into the holes.

    Shared blocks are copied before they change. If there is no room for the copies, the eviction waits until the start
    of the request's next step.

    Each entry's score and position take 8 bytes of its block, in every per-head pool that can evict. Writing them
    changes the block, so two requests that both keep scores stop sharing blocks at their next step.

    Args:
        evict_to_tokens: The budget. A request keeps this many entries for each layer and KV head on average, and
            heads that need more take them from heads that need fewer.
        when: "prompt" evicts once, after the whole prompt. "continual" evicts after every step that ends over the
            budget, so it needs room only for the budget and one step. "manual" evicts only in `KVCache.compress`. With
            "continual" every step adds to the scores, and with "manual" every query after the prompt does. Before a
            chat's next turn, call `KVCache.extend_prompt`. For "continual", `hal.hf` runs a prompt in pieces as long as
            the budget, though at least 32 tokens and at most half of `max_batch_tokens`.
        slack: With "continual", how many tokens a request may grow past the budget before it is cut back.
        recent: How many of the latest tokens every head keeps. By default it is 32, or half the budget if that is less.
        queries: How many of the prompt's last queries score the keys.
        pool_width: Each of the prompt's keys takes the highest score among this many tokens around it. It must be odd.
        equal_heads: Whether to hold each head to the budget by itself.
        scorer: A function `scorer(layer, scores, positions, slots)` that returns the scores to use instead, of which
            the highest are kept. All its tensors are `[kv_heads, entries]`. A shorter head's positions and slots are
            padded with -1. It may ask the pool questions, but may not change it.

    Raises:
        HalError: If an option is out of range, or `slack` is given without "continual".
    """

    evict_to_tokens: int
    _: KW_ONLY
    when: Literal["prompt", "continual", "manual"] = "prompt"
    slack: int = 0
    recent: int | None = None
    queries: int = 32
    pool_width: int = 7
    equal_heads: bool = False
    scorer: Scorer | None = None

    def __post_init__(self) -> None:
        for name, least in (("evict_to_tokens", 1), ("slack", 0), ("queries", 1), ("pool_width", 1)):
            object.__setattr__(self, name, values.integer(name, getattr(self, name), least=least))
        if self.recent is not None:
            object.__setattr__(self, "recent", values.integer("recent", self.recent, most=self.evict_to_tokens))
        values.flag("equal_heads", self.equal_heads)
        if not isinstance(self.when, str) or self.when not in _MOMENTS:
            raise HalError(f"when must be 'prompt', 'continual' or 'manual', not {values.show(self.when)}.")
        if self.slack and self.when != "continual":
            raise HalError("slack applies to continual eviction alone. Drop it, or pass when='continual'.")
        if self.pool_width % 2 == 0:
            raise HalError(f"pool_width must be odd, to be centred on a token, not {self.pool_width}. 1 is no pooling.")
        if self.scorer is not None and not callable(self.scorer):
            raise HalError(f"scorer must be a function of (layer, scores, positions, slots), not {self.scorer!r}.")


def protected(policy: Eviction) -> int:
    """How many of the latest tokens every head keeps."""
    return policy.recent or min(_RECENT, cdiv(policy.evict_to_tokens, 2))


def over_budget(policy: Eviction, entries: np.ndarray, slack: int) -> bool:
    """Whether heads with these numbers of entries exceed the budget by more than `slack` tokens."""
    return bool((entries.max() if policy.equal_heads else entries.mean()) > policy.evict_to_tokens + slack)


def choose(
    policy: Eviction, scores: torch.Tensor, positions: torch.Tensor, num_tokens: int, block_size: int
) -> torch.Tensor:
    """Which entries to keep, bool [heads, entries], given their scores and positions (-1 after a head's last)."""
    held = positions >= 0
    lengths = held.sum(1)
    ranked = scores.nan_to_num(torch.finfo(torch.float32).max)
    ranked = ranked.masked_fill(~held | (positions >= num_tokens - protected(policy)), math.inf)
    ranked, order = ranked.sort(dim=1, stable=True)

    # Entries go in bundles that each free one block, so a head's first bundle is as large as its partly filled block.
    bundles = torch.arange(cdiv(scores.shape[1], block_size), device=scores.device)
    ends = ((lengths - 1) % block_size + 1)[:, None] + bundles * block_size
    sizes = ends.clamp(max=block_size)
    prices = ranked.gather(1, (ends - 1).clamp(max=scores.shape[1] - 1)).masked_fill(ends > lengths[:, None], math.inf)
    if policy.equal_heads:
        taken = lengths[:, None] - (ends - sizes) > policy.evict_to_tokens
    else:
        taken = _cheapest(prices, sizes, lengths.sum() - policy.evict_to_tokens * len(scores))
    evicted = (sizes * (taken & prices.isfinite())).sum(1)
    kept = torch.arange(scores.shape[1], device=scores.device) >= evicted[:, None]
    return torch.empty_like(held).scatter_(1, order, kept) & held


def _cheapest(prices: torch.Tensor, sizes: torch.Tensor, excess: torch.Tensor) -> torch.Tensor:
    """The cheapest bundles [heads, bundles] that hold `excess` entries. Ties are spread evenly over the heads."""
    order = prices.T.flatten().argsort(stable=True)
    sorted_sizes = sizes.T.flatten()[order]
    taken = sorted_sizes.cumsum(0) - sorted_sizes < excess
    return torch.empty_like(taken).scatter_(0, order, taken).view(-1, len(prices)).T
