"""The pool as users see it. Each call runs one operation of this package's other modules, through `Pool.run`."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch

from hal._backend.backend import Backend
from hal._backend.registry import backend_for
from hal._cache import lifecycle, offload
from hal._cache.build import StoreOptions, build_pool, checked_model
from hal._cache.declared import States, TokenFields, checked_layers
from hal._cache.eviction.compaction import compress
from hal._cache.exchange.arriving import Arrival
from hal._cache.exchange.leaving import Sending, Streaming, export
from hal._cache.geometry import Geometry
from hal._cache.loading import LayerCounter
from hal._cache.packing import LayerSpec
from hal._cache.policy import Eviction
from hal._cache.step import CacheStep
from hal._cache.stepper import Stepper
from hal._cache.steps.trees import ByRequest
from hal._cache.storage import Scales
from hal._cache.tokens import TokenIds
from hal._cache.view import CacheView
from hal._core import values
from hal._core.meta import Capacity
from hal._core.tensors import Indices
from hal.transfer._channel import Channel, endpoint_of
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.side import Shards
from hal.transfer._snapshot import Snapshot, fill, snapshot_list


class KVCache(CacheView):
    """The pool: every layer's cache within one memory budget, and the blocks that each request holds.

    A request's id may be any hashable value. A call that raises a `HalError` has changed no request. Several threads
    may share a pool, and each call waits for the one before.

    Args:
        layers: A `(CacheSpec, AttentionSpec)` pair for each layer that stores keys.
        memory: The budget, in bytes or as a text. "40GB" counts in powers of 1,000, and "40GiB" or "40g" in powers
            of 1,024. All of it is allocated at once.
        backend: A backend, or its name. By default it is the best one that serves every layer.
        prefix_caching: Whether requests that begin with the same tokens share blocks.
        host_memory: A budget in host memory for the prefixes that the pool reclaims. A later hit brings them back.
        max_truncate: How many tokens `truncate` must be able to go back in layers with a window, a chunk or a
            recurrent state.
        k_scales: Each layer's fixed scale for quantised keys, or None for a layer that needs none. The default is 1.
        v_scales: The same for values.
        capacity: The largest step. If it is given, every step keeps its plans, slots and positions in the same
            buffers, so that a graph can capture it.
        token_fields: For a layer's index, the other fields that it stores for each token.
        states: For each recurrent layer, the fields that it stores for each sequence.
        model: Any text that identifies the weights. The pool refuses to import a request that names another model.
        shard: This rank's heads, as one `HeadShard` or one for each layer. By default it has all heads.
        prefix_store: A folder or a `redis://` URL that keeps prefixes across restarts. It needs `model`, and under
            tensor parallelism also `shard`.
        store_limit: The most bytes that the store may hold. The default is 10 GiB.
        store_timeout: The most seconds that any one wait for the store may last.

    Raises:
        HalError: If an argument is malformed, or the memory is too little for one block or cannot be allocated.
        UnsupportedError: If the backend cannot serve a layer, or the layers do not allow prefix caching.
        UnavailableError: If the backend or the store needs a device or a library that is missing.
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

    def set_kv_buffer(self, layer: int, slots: Indices, key: torch.Tensor, value: torch.Tensor | None = None) -> None:
        """Writes keys and values to a layer's slots, without attending.

        Args:
            layer: The layer's index.
            slots: `[tokens]`, or `[tokens, kv_heads]` with per-head paging. Use the open step's `slots[layer]`.
            key: `[tokens, kv_heads, head_dim]`.
            value: `[tokens, kv_heads, value_dim]`, or None for MLA.

        Raises:
            HalError: If there is no such layer, or a tensor or a slot does not fit it.
        """
        self.backend.write(self.layers[self._layer(layer)], key, value, slots)

    def add(
        self,
        request: Hashable,
        tokens: TokenIds,
        *,
        adapter: str | None = None,
        salt: str | None = None,
        eviction: Eviction | None = None,
    ) -> int:
        """Enters a new request, and finds the longest prefix of its prompt that is already stored.

        Args:
            request: An id that is not in use.
            tokens: The prompt's token ids, as a flat list or tensor.
            adapter: The name of the model's adapter, such as a LoRA. Only requests with the same one share blocks.
            salt: Any text, such as a tenant's name. Only requests with the same one share blocks.
            eviction: How to compress this request's cache. It needs per-head paging.

        Returns:
            How many leading tokens are stored. It is never the whole prompt, as the last token must run to give logits.

        Raises:
            HalError: If the id is in use, or the tokens are malformed or more than 33,554,432.
            UnsupportedError: If `eviction` is given, but this pool cannot evict.
        """
        return self._pool.run(lifecycle.add, request, tokens, adapter, salt, eviction)

    def step(
        self,
        batch: Mapping[Hashable, TokenIds | int],
        *,
        parents: ByRequest | None = None,
        key_ranges: "Indices | None" = None,
    ) -> CacheStep:
        """Reserves blocks for each request's next tokens, and plans their attention.

        Args:
            batch: For each request, the ids of its next tokens, or just their number. Tokens past the prompt whose ids
                are not given are stored, but never shared as a prefix.
            parents: For each request whose tokens are a tree of drafts, the index of each token's parent among those
                tokens, or -1 for a root.
            key_ranges: `[tokens, 2]`, for the layers whose `AttentionSpec` has `key_ranges`.

        Returns:
            The open step, for use in a `with` block.

        Raises:
            OutOfBlocksError: If the tokens do not all fit.
            HalError: If another step is open, a request is unknown or offloaded, or its tokens ignore its prefix hit.
            UnsupportedError: If the layers or the backend cannot serve a draft tree.
        """
        return self._stepper.open(batch, parents, key_ranges)

    def free(self, request: Hashable) -> None:
        """Forgets a request. Its full blocks can still be hit until their room is needed.

        Raises:
            HalError: If the request is unknown, or is in the open step.
        """
        self._pool.run(lifecycle.free, request)

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Copies the request `parent` under the new id `child`. The two share each block until one writes to it.

        Raises:
            HalError: If `child` is in use, or `parent` is unknown, offloaded or in the open step.
        """
        self._pool.run(lifecycle.fork, parent, child)

    def truncate(self, request: Hashable, length: int) -> None:
        """Keeps only a request's first `length` tokens, as when drafts are rejected.

        Raises:
            HalError: If the request is unknown, offloaded, in the open step or shorter than `length`. Also if `length`
                is before its last eviction, or needs blocks or a state that `max_truncate` did not keep.
        """
        self._pool.run(lifecycle.truncate, request, length)

    def compress(self, request: Hashable, evict_to_tokens: int | None = None) -> int:
        """Evicts from a request now. Its `Eviction` must be "manual" or "continual".

        Args:
            request: The request's id.
            evict_to_tokens: The budget for this call. By default it is the request's own.

        Returns:
            How many fewer blocks the request holds.

        Raises:
            HalError: If the request is unknown, offloaded or in the open step, or has no scores.
            OutOfBlocksError: If there is no room to copy the blocks that it shares with others.
        """
        return self._pool.run(compress, request, evict_to_tokens)

    def reset_prefixes(self, *, model: str | None = None) -> None:
        """Forgets every prefix, and stops the present requests from offering more. Call it when the weights change.

        Args:
            model: A text that identifies the new weights. Without it, the pool stops using its prefix store until a
                later call gives one.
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

    def offload(self, request: Hashable) -> None:
        """Moves a request to host memory, and frees its blocks. This does not count against `host_memory`.

        Raises:
            HalError: If the request is unknown, already offloaded or in the open step, or the host has no memory.
        """
        self._pool.run(offload.offload, request)

    def restore(self, request: Hashable, *, background: bool = False) -> LayerCounter:
        """Brings an offloaded request back.

        Args:
            request: The request's id.
            background: Whether to return at once, and copy on another thread. A step's `attend` then waits only for
                its own layer.

        Returns:
            A counter of the layers that have arrived.

        Raises:
            OutOfBlocksError: If the request does not fit.
            HalError: If it is unknown, or is not offloaded.
        """
        return self._pool.run(offload.restore, request, background)

    def export_sequence(self, request: Hashable, shard: Shards = None, *, model: str | None = None) -> Snapshot:
        """Copies a request into a snapshot, with its token ids and all its fields.

        Args:
            request: The request's id.
            shard: This rank's heads. By default they are the pool's.
            model: The text that identifies the weights in the snapshot. By default it is the pool's.

        Raises:
            HalError: If the request is unknown, offloaded or in the open step, or its eviction still needs the rest of
                its prompt.
        """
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
        """Enters a new request from snapshots, and returns its length.

        Args:
            request: An id that is not in use.
            snapshots: One snapshot, or those of several ranks in any order. Together they must hold this rank's heads.
            shard: This rank's heads. By default they are the pool's.
            model: The model that the snapshots must name. By default they may name the pool's, or none.
            eviction: How to compress the request from now on.

        Raises:
            OutOfBlocksError: If the request does not fit.
            HalError: If the id is in use, or the snapshots do not match this pool's layers or model.
        """
        listed = snapshot_list(snapshots)
        with self._arrival(request, shard, model, eviction, [each.manifest for each in listed]) as target:
            fill(target, listed)
        return self.length(request)

    def send_sequence(
        self, request: Hashable, channel: Channel, shard: Shards = None, *, model: str | None = None
    ) -> None:
        """Sends a request to the ranks that call `receive_sequence`. The request stays in this pool too.

        The other arguments and errors are those of `export_sequence`.

        Args:
            channel: A channel on which this rank is a sender.

        Raises:
            TransferError: If a peer dies or stalls.
            HalError: If any rank refuses the transfer.
        """
        endpoint_of(channel).send(partial(Sending, self._pool, request, self._own(shard), model, None))

    def stream_sequence(
        self, request: Hashable, channel: Channel, shard: Shards = None, *, model: str | None = None
    ) -> AbstractContextManager[None]:
        """Sends a request while its prompt runs. It is otherwise like `send_sequence`.

        Returns:
            A context manager. Run the step that ends the prompt inside it, and each layer leaves once it is attended.

        Raises:
            TransferError: If a peer dies or stalls.
            HalError: If no step in the block ends the prompt, that step is abandoned, or any rank refuses.
        """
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
        """Enters a new request from a channel, either whole or not at all, and returns its length.

        The other arguments and errors are those of `import_sequence`.

        Args:
            channel: A channel on which this rank is a receiver.

        Raises:
            TransferError: If a peer dies or stalls.
            HalError: If any rank refuses the transfer.
        """
        endpoint_of(channel).receive(partial(self._arrival, request, shard, model, eviction))
        return self.length(request)

    def _own(self, shard: Shards) -> Shards:
        return self._shard if shard is None else shard

    def _arrival(
        self, request: Hashable, shard: Shards, model: str | None, policy: Eviction | None, offered: Sequence[Manifest]
    ) -> Arrival:
        if model is None and offered[0].model is not None:  # a source that names no model is taken on trust
            model = self._pool.model
        return Arrival(self._pool, request, self._own(shard), model, policy, offered)
