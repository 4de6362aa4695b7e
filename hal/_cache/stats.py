"""A pool's counters."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TierStats:
    """The counters of one place that keeps prefixes."""

    hit_tokens: int
    """The prompt tokens that this tier supplied, beyond those that nearer tiers had."""
    nbytes: int
    """The bytes that it holds. For a prefix store, which others share, only this pool's writes count."""


@dataclass(frozen=True, kw_only=True)
class CacheStats:
    """What `KVCache.stats` returns. Its blocks are the pool's pages, each of which serves a group of layers."""

    num_blocks: int
    """All of the pool's blocks."""
    used_blocks: int
    """The blocks that requests, the open step or transfers hold."""
    free_blocks: int
    """The other blocks."""
    cached_blocks: int
    """The free blocks that still keep a prefix."""
    block_bytes: int
    """The size of one block."""
    nbytes: int
    """The size of all the pool's tensors, including scales."""
    used_bytes: int
    """The size of the used blocks."""
    host_bytes: int
    """The host memory that reclaimed prefixes and offloaded requests take."""
    prompt_tokens: int
    """The tokens in the prompts of all requests that were added so far."""
    hit_tokens: int
    """How many of those tokens were already stored."""
    tiers: dict[str, TierStats] = field(default_factory=dict, hash=False)
    """The `hit_tokens` and `nbytes` of "device", and of "host" and "store" if the pool has them."""

    @property
    def hit_rate(self) -> float:
        """The share of prompt tokens that were found in the cache."""
        return self.hit_tokens / max(1, self.prompt_tokens)
