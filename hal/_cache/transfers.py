"""The pool's ends of `hal.transfer`: requests that leave it, and requests that arrive."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from hal._cache.batch import Batch
from hal._cache.eviction import Eviction
from hal._cache.lifecycle import new_request
from hal._cache.pool import Lease, Pool
from hal._cache.request import Request
from hal._cache.tables import NO_PAGES, BlockTable
from hal._core import values
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError, UnsupportedError
from hal.transfer._channel.endpoint import Endpoint
from hal.transfer._channel.protocol import Progress
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import ModelRule, arrives_exact, match
from hal.transfer._rows.side import Shards, Side
from hal.transfer._rows.source import Source
from hal.transfer._rows.target import Target
from hal.transfer._snapshot.snapshot import Snapshot, take


def side_of(pool: Pool, shard: Shards, request: Request | None) -> Side:
    """The pool's tensors, with those of the groups' own fields that travel with the request."""
    geometry, extras = pool.geometry, []
    for layer, (group, tensors) in enumerate(zip(geometry.group_of, pool.buffers.extras, strict=True)):
        own = () if request is None else group.sent_fields(request)
        extras.append({field: tensors[field] for field in (*own, *geometry.token_fields[layer])})
    return Side(pool.backend, pool.buffers.layers, shard, extras, geometry.states)


def _slot_mappings(pool: Pool, request: Request, skipped: Sequence[int] = ()) -> list[torch.Tensor]:
    """Each layer's slots on the host, [entries] or [entries, kv_heads]. Layers with the same lists get one tensor.

    skipped: for each group, how many leading entries to leave out, as slot -1.
    """
    known: dict[object, torch.Tensor] = {}
    for layer, group in enumerate(pool.geometry.group_of):
        if (group, group.lists[layer]) not in known:
            slots = group.slots_of(request, layer)
            slots[:, : skipped[pool.groups.index(group)] if skipped else 0] = -1
            known[group, group.lists[layer]] = torch.from_numpy(slots.T if pool.geometry.per_head else slots[0])
    return [known[group, group.lists[layer]] for layer, group in enumerate(pool.geometry.group_of)]


class _PoolSource(Source):
    """With a `batch`, `request` is what the one at `index` becomes, and is read as that step's layers finish."""

    def __init__(
        self, pool: Pool, request: Request, shard: Shards, model: str | None, batch: Batch | None, index: int | None
    ) -> None:
        for group in pool.groups:
            group.require_can_leave(request)
        self._batch, self._index = batch, index
        readers = [group.sent_states(pool.blocks, request, index) for group in pool.groups]
        super().__init__(
            side_of(pool, shard, request),
            _slot_mappings(pool, request),
            request.length,
            [group.tables[request].start for group in pool.geometry.group_of],
            model=request.model if model is None else model,
            # Without its tokens no receiver can offer it as a prefix, whatever that receiver's release.
            token_ids=None if request.barred else tuple(request.tokens[: request.length]),
            adapter=request.adapter,
            salt=request.salt,
            read_states=lambda: [state for read in readers for state in read()],
        )

    def require_whole(self) -> None:
        if (batch := self._batch) is None or self._index is None:
            return
        if batch.abandoned:
            raise HalError("The step that was being sent has been abandoned. Run it again, and send it again.")
        if batch.requests[self._index] in batch.incomplete:
            raise HalError(
                "The step that was being sent left a layer or a token field unwritten. Write each layer's fields "
                "before it is attended, and attend every layer."
            )


def export(pool: Pool, name: Hashable, shard: Shards, model: str | None) -> Snapshot:
    return take(_PoolSource(pool, pool.settled(name), shard, model, None, None))


class Sending:
    """Holds a fork of a request while a channel reads it, so the request itself may go on or be freed.

    With the open step's `batch`, the fork has that step's tokens too.
    """

    def __init__(self, pool: Pool, name: Hashable, shard: Shards, model: str | None, batch: Batch | None) -> None:
        self._pool, self._name, self._shard, self._model, self._batch = pool, name, shard, model, batch

    def __enter__(self) -> Source:
        try:
            return self._pool.run(self._fork)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._pool.run(Pool.end_lease, id(self))

    def _fork(self, pool: Pool) -> Source:
        batch = self._batch
        request = pool.settled(self._name) if batch is None else pool.find(self._name)
        request.finish_loading()
        pool.last, request.steady = None, False
        twin = request.copy()
        pool.leases[id(self)] = Lease(weakref.ref(self), partial(pool.forget, twin))
        if batch is None:
            for group in pool.groups:
                group.fork(pool.blocks, request, twin)
            return _PoolSource(pool, twin, self._shard, self._model, None, None)
        batch.require_open()
        if (index := batch.index_of(self._name)) in batch.parents:
            raise UnsupportedError("A draft tree cannot be sent during its step. Send the request after the commit.")
        if not isinstance(tokens := batch.tokens[index], int) and len(twin.tokens) >= twin.length:
            twin.tokens[twin.length :] = tokens
        twin.length += batch.q_lens[index]
        batch.sent.append(request)
        for group in pool.groups:
            group.fork_step(pool.blocks, batch, index, twin)
        return _PoolSource(pool, twin, self._shard, self._model, batch, index)


@contextlib.contextmanager
def streaming(pool: Pool, endpoint: Endpoint, name: Hashable, shard: Shards, model: str | None) -> Iterator[None]:
    """Sends a request during the step that ends its prompt: one that is open, or one that opens in the block."""
    joined: list[Batch] = []
    progress: list[Progress] = []

    def watch(batch: Batch) -> None:
        if joined or name not in batch.names:
            return
        index = batch.index_of(name)
        if batch.ends[index] >= batch.requests[index].prompt_length:
            joined.append(batch)
            progress.append(held.enter_context(endpoint.stream(partial(Sending, pool, name, shard, model, batch))))
            batch.on_layer.append(progress[0].ready)
            held.callback(batch.on_layer.remove, progress[0].ready)

    with contextlib.ExitStack() as held:
        try:
            pool.on_step.append(watch)
            pool.ask(Pool.find, name)
            if (current := pool.batch) is not None:
                watch(current)
            yield
            if not progress:
                raise HalError(
                    f"No step in the block ended the prompt of request {values.show(name)}. "
                    "Run the prompt inside the block, or use send_sequence."
                )
        except Exception as error:
            if not joined:
                endpoint.refuse(error)
            raise
        finally:
            pool.on_step[:] = [each for each in pool.on_step if each is not watch]
        if not joined[0].is_open and not joined[0].abandoned:  # committed, so every layer is stored
            progress[0].all_ready()


class Arrival:
    """Holds pages for a request while its data lands. Only a clean exit makes it visible."""

    def __init__(
        self,
        pool: Pool,
        name: Hashable,
        shard: Shards,
        model: str | None,
        eviction: Eviction | None,
        manifests: Sequence[Manifest],
    ) -> None:
        self._pool, self._name, self._shard, self._model = pool, name, shard, model
        self._eviction, self._manifests = eviction, manifests

    def __enter__(self) -> Target:
        try:
            self._request, self._target = self._pool.run(self._reserve)
        except BaseException:
            self._pool.run(Pool.end_lease, id(self))
            raise
        return self._target

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._pool.run(self._admit)
        finally:
            self._pool.run(Pool.end_lease, id(self))

    def _reserve(self, pool: Pool) -> tuple[Request, Target]:
        manifests, first, side = self._manifests, self._manifests[0], side_of(pool, self._shard, None)
        by_default = None if first.model is None else pool.model  # a source may name the pool's model, or none
        matches = match(side, manifests, by_default if self._model is None else self._model)
        pool.require_new(self._name)
        if first.num_tokens is None:
            raise HalError(
                "The source does not say its num_tokens, so positions cannot go on. Export it with num_tokens=."
            )
        request = new_request(pool, first.token_ids or (), first.adapter, first.salt, self._eviction)
        request.length = request.prompt_length = first.num_tokens
        # Others may hit only what this pool's own model would compute for the same tokens.
        rule = self._model if isinstance(self._model, ModelRule) else pool.model and ModelRule(pool.model)
        request.barred = (first.token_ids is None and request.length > 0) or not arrives_exact(side, manifests, rule)
        request.barred |= pool.changed_unnamed and not isinstance(self._model, ModelRule)
        pool.leases[id(self)] = Lease(weakref.ref(self), partial(_turn_away, pool, self._name, request))
        starts = [group.arrive(request, manifests, matches) for group in pool.groups]
        tables, shared_entries = _tables_for(pool, request, starts)
        pool.assign(request, tables)
        pool.arriving[self._name] = request
        side = side_of(pool, self._shard, request)
        return request, Target(side, manifests, matches, _slot_mappings(pool, request, shared_entries))

    def _admit(self, pool: Pool) -> None:
        name, request = self._name, self._request
        if pool.arriving.get(name) is not request:
            raise HalError(f"Request {values.show(name)} was freed while it was arriving, so it was dropped.")
        for group in pool.groups:
            group.admit(pool.blocks, request, self._target.states)

        def record() -> None:
            pool.leases.pop(id(self), None)
            pool.requests[name] = request
            pool.arriving.pop(name, None)
            if pool.blocks.prefix_caching:
                pool.prefixes.publish([request], [[table] for table in pool.tables(request)])

        pool.apply(record, deferred=[partial(group.catch_up, pool.blocks, request) for group in pool.groups])


def _turn_away(pool: Pool, name: Hashable, request: Request) -> None:
    if pool.arriving.get(name) is request:
        del pool.arriving[name]
    pool.forget(request)


def _tables_for(pool: Pool, request: Request, starts: list[int]) -> tuple[list[BlockTable], list[int]]:
    """Each group's table, and the entry up to which that is a prefix which the pool already holds."""
    blocks = pool.blocks
    shares = blocks.prefix_caching and not request.barred and not any(x.sent_fields(request) for x in pool.groups)
    empty = [BlockTable(group.size, group.width, start) for group, start in zip(pool.groups, starts, strict=True)]
    held, missing = [], []
    for group, table in zip(pool.groups, empty, strict=True):
        held.append(pool.prefixes.held_run(request, group, table) if shares else [])
        counts = cdiv(group.lengths(request, request.length), group.size) - table.first - len(held[-1])
        missing.append(np.arange(counts.max())[:, None] < counts)
    shared = np.concatenate([NO_PAGES, *(pages for found in held for pages in found)])
    needed = sum(int(each.sum()) for each in missing) + int((blocks.holders[shared] == 0).sum())
    blocks.require(needed, "Importing this sequence")
    blocks.pin(shared)
    tables, entries = [], []
    for table, found, lacks in zip(empty, held, missing, strict=True):
        pages = np.full(lacks.shape, -1, np.int32)
        pages[lacks] = blocks.take(int(lacks.sum()))
        tables.append(table.with_pages(np.concatenate([*found, pages.ravel()])))
        entries.append((table.first + len(found)) * table.size if found else 0)
    return tables, entries
