"""Checks a `KVCache`'s arguments, chooses its backend and allocates it."""

from collections.abc import Iterable

from hal._backend.backend import Backend
from hal._backend.registry import get_backend
from hal._cache.geometry import Geometry, checked_layers
from hal._cache.packing import LayerSpec
from hal._cache.pool import Pool
from hal._cache.prefixes import Prefixes
from hal._cache.sizes import parse_bytes
from hal._cache.storage import Scales, Storage
from hal._core import values
from hal._core.errors import HalError, UnsupportedError

_MOST_BLOCKS = 2**29


def build_pool(
    layers: Iterable[LayerSpec],
    memory: int | str,
    backend: Backend | str | None,
    prefix_caching: bool,
    host_memory: int | str,
    max_truncate: int,
    k_scales: Scales,
    v_scales: Scales,
) -> Pool:
    pairs = checked_layers(layers)
    memory, host_memory = parse_bytes("memory", memory), parse_bytes("host_memory", host_memory, least=0)
    if values.flag("prefix_caching", prefix_caching) and not all(attention.causal for _, attention in pairs):
        raise UnsupportedError(
            "Without a causal mask, a prefix's keys depend on what follows. Pass prefix_caching=False."
        )
    if host_memory and not prefix_caching:
        raise HalError("host_memory holds evicted prefixes, but prefix_caching is off. Drop one of them.")
    chosen = _backend_for(pairs, backend)
    geometry = Geometry(pairs, chosen.capabilities.strided, max_truncate)
    pages = _pages(geometry, "memory", memory, geometry.fixed_bytes)
    host_pages = _pages(geometry, "host_memory", host_memory, 0) if host_memory else 0
    storage = Storage(chosen, geometry, pages, k_scales, v_scales)
    return Pool(chosen, geometry, storage, Prefixes(geometry, storage, pages, host_pages), prefix_caching)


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


def _backend_for(layers: list[LayerSpec], backend: Backend | str | None) -> Backend:
    distinct = list(dict.fromkeys(layers))
    if backend is None:
        # The layer that is hardest to serve decides.
        candidates = [get_backend(spec=spec, attention=attention) for spec, attention in distinct]
        backend = min(candidates, key=lambda each: (any(each.unsupported(*pair) for pair in distinct), -each.priority))
    elif isinstance(backend, str):
        backend = get_backend(backend)
    values.instance("backend", backend, Backend)
    for pair in distinct:
        if reasons := backend.unsupported(*pair):
            raise UnsupportedError(f"Layer {layers.index(pair)}: {' '.join(reasons)}")
    return backend
