"""Checks a `KVCache`'s arguments, and allocates it."""

from hal._backend.backend import Backend
from hal._cache.geometry import Geometry
from hal._cache.pool import Pool
from hal._cache.sizes import parse_bytes
from hal._cache.storage import PoolStorage, Scales
from hal._cache.tiers import HostTier
from hal._core import values
from hal._core.errors import HalError, UnsupportedError

_MOST_BLOCKS = 2**29


def build_pool(
    backend: Backend,
    geometry: Geometry,
    memory: int | str,
    host_memory: int | str,
    prefix_caching: bool,
    k_scales: Scales,
    v_scales: Scales,
) -> Pool:
    memory, host_memory = parse_bytes("memory", memory), parse_bytes("host_memory", host_memory, least=0)
    if values.flag("prefix_caching", prefix_caching):
        _require_keys_follow_from_tokens(geometry)
    elif host_memory:
        raise HalError("host_memory holds reclaimed prefixes, but prefix_caching is off. Drop one of them.")
    pages = _pages(geometry, "memory", memory, geometry.fixed_bytes)
    host_pages = _pages(geometry, "host_memory", host_memory, 0) if host_memory else 0
    storage = PoolStorage(backend, geometry, pages, k_scales, v_scales)
    return Pool(backend, geometry, storage, HostTier(storage, host_pages) if host_pages else None, prefix_caching)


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
