"""A pool's counters."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TierStats:
    hit_tokens: int
    """Prompt tokens that this tier supplied, beyond those that nearer tiers had."""
    nbytes: int
    """The bytes that it holds. For a store, which others share, they are those that this cache has written."""


@dataclass(frozen=True, kw_only=True)
class CacheStats:
    """What `KVCache.stats` saw. Blocks are the pool's own, of `block_bytes` each."""

    num_blocks: int
    used_blocks: int
    free_blocks: int
    cached_blocks: int
    """Free blocks that still hold a prefix."""
    block_bytes: int
    nbytes: int
    """All the pool's tensors, scales included."""
    used_bytes: int
    host_bytes: int
    """Reclaimed prefixes and offloaded requests."""
    prompt_tokens: int
    """Of every request added so far."""
    hit_tokens: int
    tiers: dict[str, TierStats] = field(default_factory=dict, hash=False)
    """For "device", and for "host" and "store" if the cache has them."""

    @property
    def hit_rate(self) -> float:
        """The share of prompt tokens that were found in the cache."""
        return self.hit_tokens / max(1, self.prompt_tokens)
