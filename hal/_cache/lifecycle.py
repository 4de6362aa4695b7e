"""Adds, forks, truncates, compresses, offloads and frees requests."""

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import partial

import numpy as np

from hal._cache.eviction import Eviction
from hal._cache.groups.evicting import no_running_scores
from hal._cache.host import HostPages, LayerCounter, Loading
from hal._cache.pool import Pool
from hal._cache.request import Request, Task
from hal._cache.tables import BlockTable, pages_of
from hal._cache.tokens import token_array
from hal._core import values
from hal._core.errors import HalError


def new_request(
    pool: Pool, tokens: object, adapter: str | None, salt: str | None, eviction: Eviction | None
) -> Request:
    """Checks a request's arguments, and makes one that holds no page and is not yet in the pool."""
    for name, text in (("adapter", adapter), ("salt", salt)):
        if text is not None:
            values.instance(name, text, str)
    pool.geometry.require_can_evict(pool.backend, eviction)
    ids = token_array(tokens)
    return Request(ids, adapter, salt, pool.model, len(ids), eviction)


def add(
    pool: Pool, name: Hashable, tokens: object, adapter: str | None, salt: str | None, eviction: Eviction | None
) -> int:
    pool.require_new(name)
    request = new_request(pool, tokens, adapter, salt, eviction)
    if eviction is not None and not request.prompt_length:
        raise HalError("Eviction scores keys by the prompt's last queries. Pass the prompt's tokens to add.")
    tables, hits = [BlockTable(group.size, group.width) for group in pool.groups], Counter[str]()
    if pool.blocks.prefix_caching and request.prompt_length:
        tables, hits = pool.prefixes.attach(request)
    counted = pool.prompt_tokens + request.prompt_length, pool.hit_tokens + hits

    def record() -> None:
        pool.assign(request, tables)
        pool.requests[name] = request
        pool.prompt_tokens, pool.hit_tokens = counted

    pool.apply(record)
    return request.length


def fork(pool: Pool, parent: Hashable, child: Hashable) -> None:
    pool.require_new(child)
    request = pool.settled(parent)
    request.steady = False
    twin = request.copy()
    forks = (partial(group.fork, pool.blocks, request, twin) for group in pool.groups)
    pool.apply(*forks, partial(pool.requests.__setitem__, child, twin))


def free(pool: Pool, name: Hashable) -> None:
    if holds(pool.arriving, name):
        del pool.arriving[name]
        return  # data may still land in its pages, so the transfer releases them
    request = pool.find(name)
    pool.require_idle(name)
    if request.loading is not None:
        request.loading.reaches(request.loading.layers - 1)
    if pool.blocks.prefix_caching and not request.barred:
        pool.prefixes.on_free(request)
    pool.apply(partial(pool.forget, request), partial(pool.requests.pop, name, None))


def truncate(pool: Pool, name: Hashable, length: int) -> None:
    request = pool.settled(name)
    length = values.integer("length", length, least=0, most=request.length)
    if length == request.length:
        if request.hit:  # the caller gives up the rest of the prompt
            del request.tokens[length:]
            request.hit = 0
        return
    prompt = min(request.prompt_length, length) if request.length >= request.prompt_length else request.prompt_length

    def record() -> None:
        request.length, request.prompt_length, request.hit, request.steady = length, prompt, 0, False
        request.published = min(request.published, length)
        del request.tokens[length:], request.digests[length // pool.geometry.hash_unit + 1 :]

    pool.apply(*[group.truncate(pool.blocks, request, length, prompt) for group in pool.groups], record)


def extend_prompt(pool: Pool, name: Hashable, tokens: int) -> None:
    request = pool.settled(name)
    if request.eviction is None or request.eviction.when != "manual":
        raise HalError(f"Request {values.show(name)} has one prompt. Add it with hal.Eviction(tokens, when='manual').")
    pool.apply(partial(setattr, request, "prompt_length", request.length + values.integer("tokens", tokens, least=0)))


def compress(pool: Pool, name: Hashable, evict_to_tokens: int | None) -> int:
    request, group = pool.settled(name), pool.geometry.evicting
    if group is None:
        raise no_running_scores(name)
    before = len(pages_of(pool.tables(request)))
    pool.apply(*group.compress(pool.blocks, request, name, evict_to_tokens))
    return before - len(pages_of(pool.tables(request)))


def reset_prefixes(pool: Pool, *afterwards: Task) -> None:
    def bar_all() -> None:
        for request in (*pool.requests.values(), *pool.arriving.values()):
            request.barred = True

    pool.apply(bar_all, pool.prefixes.clear, *afterwards)


def offload(pool: Pool, name: Hashable) -> None:
    request = pool.settled(name)
    tables = pool.tables(request)
    host = HostPages(pool.buffers, len(pages_of(tables)))
    host.put({key: pages for key, pages, _ in _pieces(pool, tables)})

    def record() -> None:
        request.offloaded, request.steady = (host, tables), False
        pool.release(request)

    pool.apply(record)


def restore(pool: Pool, name: Hashable, background: bool) -> LayerCounter:
    request = pool.find(name)
    if request.offloaded is None:
        raise HalError(f"Request {values.show(name)} is not offloaded, so there is nothing to restore.")
    values.flag("background", background)
    host, tables = request.offloaded[0], []
    pool.blocks.require(len(pages_of(request.offloaded[1])), "Restoring this request")
    for table in request.offloaded[1]:
        pages = table.pages.copy()
        pages[pages >= 0] = pool.blocks.take(int((pages >= 0).sum()))
        tables.append(table.with_pages(pages))
    # Layers may share a buffer, and a step may already be writing to the part that an earlier one loaded.
    loads: list[list[tuple[bytes, np.ndarray, set[int]]]] = [[] for _ in pool.geometry.specs]
    for key, pages, layers in _pieces(pool, tables):
        loaded: set[int] = set()
        for layer in layers:
            loads[layer].append((key, pages, {*pool.buffers.tensors_of[layer]} - loaded))
            loaded.update(pool.buffers.tensors_of[layer])
        if not layers:  # a step may read it before it attends any layer
            loads[0].append((key, pages, {*range(len(pool.buffers.tensors))}))

    def load(layer: int) -> None:
        for key, pages, tensors in loads[layer]:
            host.get({key: pages}, tensors)

    loading = Loading(len(loads), load)
    if not background:
        for layer in range(loading.layers):
            load(layer)
        loading.done = loading.layers

    def record() -> None:
        pool.assign(request, tables)
        request.offloaded, request.published = None, 0
        if background:
            request.loading = loading
            loading.start(pool.backend.device)

    pool.apply(record)
    return LayerCounter(loading)


def _pieces(pool: Pool, tables: list[BlockTable]) -> list[tuple[bytes, np.ndarray, list[int]]]:
    """For the lists that the same layers read: their key on the host, their pages, and those layers in order."""
    pieces = []
    for group, table in zip(pool.groups, tables, strict=True):
        readers: dict[range, list[int]] = {} if group.lists else {range(group.width): []}
        for layer in sorted(group.lists):
            readers.setdefault(group.lists[layer], []).append(layer)
        for lists, layers in readers.items():
            pages = table.pages[:, lists.start : lists.stop]
            pieces.append((group.tag + b"%d" % lists.start, pages[pages >= 0], layers))
    return pieces


def holds(requests: Mapping[Hashable, object], name: Hashable) -> bool:
    try:
        return name in requests
    except TypeError:  # it cannot be hashed
        return False
