"""Checks a `KVCache`'s arguments, and allocates it."""

from typing import NamedTuple

from hal._backend.backend import Backend
from hal._cache.allocator import Allocator
from hal._cache.geometry import Geometry
from hal._cache.host import HostPages
from hal._cache.pool import Pool
from hal._cache.storage import PoolStorage, Scales
from hal._cache.store_tier import StoreTier
from hal._cache.tiers import HostTier
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.sizes import parse_bytes
from hal._store.records import Records, checked_timeout
from hal.transfer._rows.side import Shards

_MOST_BLOCKS = 2**29


class StoreOptions(NamedTuple):
    place: object
    model: str | None
    shard: Shards
    limit: int | str | None
    timeout: float


def build_pool(
    backend: Backend,
    geometry: Geometry,
    memory: int | str,
    host_memory: int | str,
    prefix_caching: bool,
    scales: tuple[Scales, Scales],
    store: StoreOptions,
) -> tuple[Pool, StoreTier | None]:
    memory, host_memory = parse_bytes("memory", memory), parse_bytes("host_memory", host_memory, least=0)
    if values.flag("prefix_caching", prefix_caching):
        _require_keys_follow_from_tokens(geometry)
    elif host_memory or store.place is not None:
        name = "host_memory" if host_memory else "prefix_store"
        raise HalError(f"{name} holds prefixes, but prefix_caching is off. Drop one of them.")
    records = _records(store)
    pages = _pages(geometry, "memory", memory, geometry.fixed_bytes)
    host_pages = _pages(geometry, "host_memory", host_memory, 0) if host_memory else 0
    storage, allocator = PoolStorage(backend, geometry, pages, *scales), Allocator(pages)
    pool, store_tier = Pool(geometry, storage, allocator, prefix_caching), None
    if host_pages:
        pool.prefixes.tiers.append(
            HostTier(geometry, pool.prefixes.keys, allocator.index, HostPages(storage, host_pages))
        )
    if records is not None and store.model is not None:
        store_tier = StoreTier(pool, records, store.shard)
        store_tier.use_for(store.model)
        pool.prefixes.tiers.append(store_tier)
    return pool, store_tier


def checked_model(model: str | None) -> str | None:
    if model is not None and not values.instance("model", model, str).strip():
        raise HalError("model is empty. Pass a text that identifies the weights, such as their name and revision.")
    return model


def _records(store: StoreOptions) -> Records | None:
    checked_timeout(store.timeout)
    if store.place is None:
        if store.limit is not None:
            raise HalError("store_limit was passed without a prefix_store. Pass one too, or drop it.")
        return None
    if store.model is None:
        raise HalError(
            "A prefix_store needs model=, or another model could hit this one's keys. "
            "Pass a text that identifies the weights, such as their name and revision."
        )
    return Records(store.place, store.limit, store.timeout)


def _require_keys_follow_from_tokens(geometry: Geometry) -> None:
    if not all(attention.causal for attention in geometry.attentions):
        reason = "Without a causal mask, a prefix's keys depend on what follows."
    elif any(attention.mask or attention.key_ranges for attention in geometry.attentions):
        reason = "With masks or key ranges of your own, a prefix's keys do not follow from its tokens alone."
    else:
        return
    raise UnsupportedError(f"{reason} Pass prefix_caching=False.")


def _pages(geometry: Geometry, name: str, memory: int, fixed: int) -> int:
    pages, least = (memory - fixed) // geometry.page_bytes, geometry.peak_pages(1, 1)
    if pages < least:
        needed = least * geometry.page_bytes + fixed
        raise HalError(f"{name} is {memory:,} bytes, but one block of every layer takes {needed:,}. Give it more.")
    if pages > _MOST_BLOCKS:
        raise HalError(
            f"{name} is {memory:,} bytes, which is over {_MOST_BLOCKS:,} blocks. Use less, or larger blocks."
        )
    return pages
