"""The pool as users see it. Each call is one operation of the package's other modules, run through the `Pool`."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch

from hal._backend.backend import Backend
from hal._backend.registry import backend_for
from hal._cache import lifecycle, offload, questions
from hal._cache.build import StoreOptions, build_pool, checked_model
from hal._cache.declared import States, TokenFields, checked_layers
from hal._cache.eviction.compaction import compress
from hal._cache.exchange.arriving import Arrival
from hal._cache.exchange.leaving import Sending, Streaming, export
from hal._cache.geometry import Geometry
from hal._cache.loading import LayerCounter
from hal._cache.packing import LayerSpec
from hal._cache.policy import Eviction
from hal._cache.pool import Pool
from hal._cache.stats import CacheStats
from hal._cache.step import CacheStep
from hal._cache.stepper import Stepper
from hal._cache.steps.trees import ByRequest
from hal._cache.storage import Scales
from hal._cache.tokens import TokenIds
from hal._core import values
from hal._core.layer import LayerCache
from hal._core.meta import Capacity
from hal._core.tensors import Indices
from hal.transfer._channel import Channel, endpoint_of
from hal.transfer._manifest import Manifest
from hal.transfer._side import Shards
from hal.transfer._snapshot import Snapshot, fill, snapshot_list


class KVCache:
    """Every layer's cache within `memory` (bytes, or a text like "40GiB"), and each request's blocks.

    layers: a (CacheSpec, AttentionSpec) for each layer that stores keys.
    backend: a backend or its name. By default the best one that serves every layer.
    host_memory: room on the host for prefixes that the pool reclaims.
    max_truncate: windows, chunks and recurrent layers keep enough for `truncate` to go back this many tokens.
    k_scales, v_scales: each layer's "layer" scale.
    capacity: the largest step, if plans, slots and positions must keep their buffers in place.
    token_fields: by layer, what else it stores for each token, such as a sparse indexer's keys.
    states: for each recurrent layer, what it stores for each sequence.
    model, shard: any text that identifies the weights, and this rank's heads. Transfers use them by default.
    prefix_store: a folder or a redis:// URL where prefixes outlive the process. It needs `model`.
    store_limit, store_timeout: a folder's most bytes (10 GiB), and the seconds that any one wait for the store lasts.

    A request is any hashable id. A call that raises a `HalError` has changed no request. Several threads may use a
    cache, and each call waits for the one before.
    """

    def __init__(
        self,
        layers: Iterable[LayerSpec],
        memory: int | str,
        backend: Backend | str | None = None,
        *,
        prefix_caching: bool = True,
        host_memory: int | str = 0,
        max_truncate: int = 0,
        k_scales: Scales = None,
        v_scales: Scales = None,
        capacity: Capacity | None = None,
        token_fields: TokenFields | None = None,
        states: States | None = None,
        model: str | None = None,
        shard: Shards = None,
        prefix_store: str | os.PathLike[str] | None = None,
        store_limit: int | str | None = None,
        store_timeout: float = 2.0,
    ) -> None:
        if capacity is not None:
            values.instance("capacity", capacity, Capacity)
        pairs = checked_layers(layers)
        chosen = backend_for(pairs, backend)
        geometry = Geometry(pairs, chosen, max_truncate, token_fields, states)
        self._shard, scales = shard, (k_scales, v_scales)
        store = StoreOptions(prefix_store, checked_model(model), shard, store_limit, store_timeout)
        self._pool, self._store = build_pool(chosen, geometry, memory, host_memory, prefix_caching, scales, store)
        self._pool.model = model
        self._stepper = Stepper(self._pool, capacity)

    @staticmethod
    def memory_for(
        layers: Iterable[LayerSpec],
        lengths: Iterable[int],
        chunk: int | None = None,
        *,
        backend: Backend | None = None,
        max_truncate: int = 0,
        token_fields: TokenFields | None = None,
        states: States | None = None,
    ) -> int:
        """The bytes that hold sequences of these lengths at once, each growing by at most `chunk` tokens a step."""
        if backend is not None:
            values.instance("backend", backend, Backend)
        geometry = Geometry(checked_layers(layers), backend, max_truncate, token_fields, states)
        return questions.memory_for(geometry, lengths, chunk)

    # Tensors.

    @property
    def backend(self) -> Backend:
        return self._pool.backend

    @property
    def layers(self) -> tuple[LayerCache, ...]:
        """Layers with different block tables may be views of the same memory: use only the slots that a step gives."""
        return self._pool.storage.layers

    def get_kv_buffer(self, layer: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The layer's key and value tensors, not copied. The value is None for MLA."""
        cache = self.layers[self._layer(layer)]
        return cache.key, cache.value

    def set_kv_buffer(self, layer: int, slots: Indices, key: torch.Tensor, value: torch.Tensor | None = None) -> None:
        """Stores key and value [tokens, kv_heads, dim] in the layer's slots."""
        self.backend.write(self.layers[self._layer(layer)], key, value, slots)

    # Requests.

    def add(
        self,
        request: Hashable,
        tokens: TokenIds,
        *,
        adapter: str | None = None,
        salt: str | None = None,
        eviction: Eviction | None = None,
    ) -> int:
        """Enters a request with its prompt, and returns how many leading tokens are already stored.

        That is never all of them, as the last must run to give logits. Only requests with the same `adapter` and
        `salt` share blocks.
        """
        return self._pool.run(lifecycle.add, request, tokens, adapter, salt, eviction)

    def step(
        self,
        batch: Mapping[Hashable, TokenIds | int],
        *,
        parents: ByRequest | None = None,
        key_ranges: "Indices | None" = None,
    ) -> CacheStep:
        """Reserves blocks for each request's next tokens: their ids, or a count of its prompt's.

        Tokens that are only counted, past the prompt, are stored but never shared as a prefix.
        parents: for requests whose tokens are a tree of drafts, each token's parent among them, or -1 for a root.
        key_ranges: [tokens, 2], for the layers whose `AttentionSpec` has key_ranges.
        """
        return self._stepper.open(batch, parents, key_ranges)

    def free(self, request: Hashable) -> None:
        """Forgets the request. Its full blocks can still be hit until their room is needed."""
        self._pool.run(lifecycle.free, request)

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Makes a new request with the parent's tokens. They share blocks until one of them writes."""
        self._pool.run(lifecycle.fork, parent, child)

    def truncate(self, request: Hashable, length: int) -> None:
        """Keeps the first `length` tokens, as after a draft is rejected."""
        self._pool.run(lifecycle.truncate, request, length)

    def compress(self, request: Hashable, evict_to_tokens: int | None = None) -> int:
        """Evicts now, by default down to the request's own budget. Returns how many blocks fewer it holds."""
        return self._pool.run(compress, request, evict_to_tokens)

    def reset_prefixes(self, *, model: str | None = None) -> None:
        """Forgets every prefix, as after the model's weights change. Present requests publish no more.

        model: identifies the new weights. Without it, a prefix store is not used again until a call gives one.
        """

        def rename() -> None:
            self._pool.model = name
            if self._store is not None and model is not None:
                self._store.use_for(model)

        name = checked_model(model) or (self._pool.model and f"{self._pool.model} (changed)")
        self._pool.run(lifecycle.reset_prefixes, rename)

    def flush(self) -> None:
        """Returns once every full block so far is in the prefix store, or the store has failed or timed out."""
        waiting = True
        while waiting and (store := self._store) is not None:
            waiting = self._pool.run(lambda _: store.enqueue_waiting())
            if not store.drain():
                return

    # Host memory and other caches.

    def offload(self, request: Hashable) -> None:
        """Moves the request to host memory, and frees its blocks."""
        self._pool.run(offload.offload, request)

    def restore(self, request: Hashable, *, background: bool = False) -> LayerCounter:
        """Brings back an offloaded request. In the `background`, a step's `attend` waits for its own layer alone."""
        return self._pool.run(offload.restore, request, background)

    def export_sequence(self, request: Hashable, shard: Shards = None, *, model: str | None = None) -> Snapshot:
        """A copy of the request, with its token ids and all its fields. `shard` and `model` are as for `export_kv`."""
        return self._pool.run(export, request, self._own(shard), model)

    def import_sequence(
        self,
        request: Hashable,
        snapshots: Snapshot | Sequence[Snapshot],
        shard: Shards = None,
        *,
        model: str | None = None,
        eviction: Eviction | None = None,
    ) -> int:
        """Enters a new request from snapshots, as `import_kv` takes them. Returns its length."""
        listed = snapshot_list(snapshots)
        with self._arrival(request, shard, model, eviction, [each.manifest for each in listed]) as target:
            fill(target, listed)
        return self.length(request)

    def send_sequence(
        self, request: Hashable, channel: Channel, shard: Shards = None, *, model: str | None = None
    ) -> None:
        """Sends what `export_sequence` would copy, to the channel's `receive_sequence`."""
        endpoint_of(channel).send(partial(Sending, self._pool, request, self._own(shard), model, None))

    def stream_sequence(
        self, request: Hashable, channel: Channel, shard: Shards = None, *, model: str | None = None
    ) -> AbstractContextManager[None]:
        """`send_sequence`, around a prefill: in the step that ends the prompt, each layer goes once it is attended."""
        return Streaming(self._pool, endpoint_of(channel), request, self._own(shard), model).around(self._stepper)

    def receive_sequence(
        self,
        request: Hashable,
        channel: Channel,
        shard: Shards = None,
        *,
        model: str | None = None,
        eviction: Eviction | None = None,
    ) -> int:
        """Enters a new request from the channel, whole or not at all. Returns its length."""
        endpoint_of(channel).receive(partial(self._arrival, request, shard, model, eviction))
        return self.length(request)

    # Questions, which change nothing.

    def __contains__(self, request: Hashable) -> bool:
        return self._pool.ask(lambda pool: lifecycle.holds(pool.sequences, request))

    @property
    def requests(self) -> tuple[Hashable, ...]:
        """Every id that is taken: the requests that it holds, and then any that are still arriving."""
        return self._pool.ask(lambda pool: (*pool.sequences, *pool.arriving))

    def length(self, request: Hashable) -> int:
        """Tokens committed so far, freed and evicted ones included: the next token's position."""
        return self._pool.ask(Pool.find, request).length

    def adapter(self, request: Hashable) -> str | None:
        """The adapter that the request was added with, here or in the cache that it came from."""
        return self._pool.ask(Pool.find, request).adapter

    def block_table(self, request: Hashable, layer: int) -> torch.Tensor:
        """The request's blocks in the layer, on the host: [blocks], or [kv_heads, blocks]. -1 is none."""
        return self._pool.ask(questions.block_table, request, self._layer(layer))

    def slots(self, request: Hashable, layer: int) -> torch.Tensor:
        """The slot_mapping of its entries: [entries], or [entries, kv_heads]. -1 is a freed token, or padding."""
        return self._pool.ask(questions.slots, request, self._layer(layer))

    @property
    def free_blocks(self) -> int:
        """Blocks that no request holds, cached prefixes among them."""
        return self._pool.ask(lambda pool: pool.allocator.available)

    def blocks_needed(self, request: Hashable, tokens: int) -> int:
        """Free blocks that `tokens` more take, with its restore if it is offloaded. A step takes at most their sum."""
        return self._pool.ask(questions.blocks_needed, request, tokens)

    def room(self, request: Hashable, reserved: int = 0) -> int:
        """How many more tokens fit in its next step, once `reserved` blocks are set aside for other requests."""
        return self._pool.ask(questions.room, request, reserved)

    def can_fit(
        self, prompt_tokens: int, new_tokens: int = 0, chunk: int = 1, eviction: Eviction | None = None
    ) -> bool:
        """Whether a request can finish with the pool to itself, if its prompt runs `chunk` tokens at a time."""
        return questions.can_fit(self._pool, prompt_tokens, new_tokens, chunk, eviction)

    def stats(self) -> CacheStats:
        return self._pool.ask(questions.stats)

    def _own(self, shard: Shards) -> Shards:
        return self._shard if shard is None else shard

    def _arrival(
        self, request: Hashable, shard: Shards, model: str | None, policy: Eviction | None, offered: Sequence[Manifest]
    ) -> Arrival:
        if model is None and offered[0].model is not None:  # a source that names no model is taken on trust
            model = self._pool.model
        return Arrival(self._pool, request, self._own(shard), model, policy, offered)

    def _layer(self, layer: int) -> int:
        return values.integer("layer", layer, least=0, most=len(self.layers) - 1)
