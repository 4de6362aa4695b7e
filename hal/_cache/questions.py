"""Answers a scheduler's questions. Nothing here changes the pool."""

import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from hal._cache.buffers import index_on
from hal._cache.pool import Pool
from hal._cache.prefixes import DEVICE
from hal._cache.request import Request
from hal._cache.tables import pages_of
from hal._core import values
from hal._core.arithmetic import cdiv
from hal._store.stats import StoreStats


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
    store: StoreStats | None = None
    """What the pool has done with its prefix store, if it has one."""

    @property
    def hit_rate(self) -> float:
        """The share of prompt tokens that were found in the cache."""
        return self.hit_tokens / max(1, self.prompt_tokens)


def stats(pool: Pool, store: StoreStats | None) -> CacheStats:
    blocks, size = pool.blocks, pool.geometry.page_bytes
    used = blocks.num_pages - blocks.available
    held = {DEVICE: (used + blocks.cached) * size} | {tier.name: tier.nbytes for tier in pool.prefixes.tiers}
    offloaded = sum(each.offloaded[0].nbytes for each in pool.requests.values() if each.offloaded is not None)
    return CacheStats(
        num_blocks=blocks.num_pages,
        used_blocks=used,
        free_blocks=blocks.available,
        cached_blocks=blocks.cached,
        block_bytes=size,
        nbytes=pool.geometry.bytes_for(blocks.num_pages),
        used_bytes=used * size,
        host_bytes=held.get("host", 0) + offloaded,
        prompt_tokens=pool.prompt_tokens,
        hit_tokens=pool.hit_tokens.total(),
        tiers={name: TierStats(hit_tokens=pool.hit_tokens[name], nbytes=nbytes) for name, nbytes in held.items()},
        store=store,
    )


def demand(pool: Pool, request: Request, at_worst: bool = False) -> Callable[[int], int]:
    """For a number of tokens, the free pages that the request's next step takes, with its restore and any eviction.

    The answer is negative if an eviction frees more than the step takes.
    """
    tables = pool.tables(request)
    restored = 0 if request.offloaded is None else len(pages_of(tables))
    pairs = zip(pool.groups, tables, strict=True)
    demands = [group.demand(pool.blocks, request, table, at_worst) for group, table in pairs]
    return lambda tokens: restored + sum([pages(tokens) for pages in demands])


def blocks_needed(pool: Pool, name: Hashable, tokens: int) -> int:
    return max(0, demand(pool, pool.find(name), at_worst=True)(values.integer("tokens", tokens, least=0)))


def room(pool: Pool, name: Hashable, reserved: int) -> int:
    pages, free = demand(pool, pool.find(name)), pool.blocks.available - values.integer("reserved", reserved, 0, 2**62)
    if free < max(0, at_once := pages(0)):
        return 0
    groups = pool.geometry.attention_groups
    most_columns = (free - at_once) // sum(group.width for group in groups) + 1
    return bisect.bisect_right(range(1, most_columns * max(group.span for group in groups) + 1), free, key=pages)


def block_table(pool: Pool, name: Hashable, layer: int) -> torch.Tensor:
    request, group, size = _loaded(pool, name), pool.geometry.group_of[layer], pool.geometry.specs[layer].block_size
    lists = group.lists[layer]
    counts = torch.from_numpy(cdiv(group.lengths(request, request.length)[lists.start : lists.stop, None], size))
    table = torch.from_numpy(group.tables[request].blocks(lists, size))[:, : counts.max()]
    table = table.where(torch.arange(table.shape[1]) < counts, -1)
    return table if pool.geometry.per_head else table[0]


def slots(pool: Pool, name: Hashable, layer: int) -> torch.Tensor:
    by_list = pool.geometry.group_of[layer].slots_of(_loaded(pool, name), layer)
    return index_on(by_list.T if pool.geometry.per_head else by_list[0], pool.backend.device)


def _loaded(pool: Pool, name: Hashable) -> Request:
    """Finds a request and waits for its restore, since a caller that learns its slots may use them at once."""
    request = pool.find(name)
    request.require_resident(name)
    if request.loading is not None:
        request.loading.wait()
    return request
