"""The pool as users see it. Each call runs one operation of this package's other modules, through `Pool.run`."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch.compiler import is_dynamo_compiling

from hal._backend.backend import Backend
from hal._backend.registry import backend_for
from hal._cache import lifecycle, questions
from hal._cache.blocks import BlockPool
from hal._cache.buffers import Buffers, Scales
from hal._cache.eviction import Eviction
from hal._cache.geometry import Geometry, LayerSpec, States, TokenFields, checked_layers
from hal._cache.groups import planned
from hal._cache.host import HostPages, LayerCounter
from hal._cache.pool import Pool
from hal._cache.prefixes import HostTier
from hal._cache.questions import CacheStats
from hal._cache.step import CacheStep
from hal._cache.store_tier import StoreTier
from hal._cache.tokens import TokenIds
from hal._cache.transfers import Arrival, Sending, export, streaming
from hal._cache.trees import ByRequest
from hal._core import values
from hal._core.errors import HalError
from hal._core.layer import LayerCache
from hal._core.meta import Capacity
from hal._core.tensors import Indices
from hal._core.values import parse_bytes
from hal._store.records import Records, checked_timeout
from hal.transfer._channel.channel import Channel, endpoint_of
from hal.transfer._rows.side import Shards
from hal.transfer._snapshot.snapshot import Snapshot, fill, snapshot_list


class KVCache:
    """The pool: every layer's cache within one memory budget, and the blocks that each request holds.

    A request's id may be any hashable value. A call that raises a `HalError` has changed no request. Several threads
    may share a pool, and each call waits for the one before.

    Layers may differ in size and kind. The pool sorts them into groups whose blocks take equal bytes, so that any group
    can use any free memory. What its calls count as a block is a page: one block of every layer in a group.

    It reclaims the least recently used prefixes, each from its end. Blocks that have left a window or a chunk go first,
    except where a later request is likely to resume: at the end of the prompt, at the end of the reply, and where the
    prompt left a known prefix.

    A request stops offering prefixes once its blocks may differ from what the model would compute for its tokens. That
    follows an eviction, `reset_prefixes`, a commit with a failed `attend` or unwritten rows, and some imports. Its
    snapshots then carry no token ids, so no other pool offers it either.

    Args:
        layers: A `(CacheSpec, AttentionSpec)` pair for each layer that stores keys. There must be at least one. The
            backend must serve `non_causal` and `key_ranges` for a compressed layer.
        memory: The budget, in bytes or as a text. "40GB" counts in powers of 1,000, and "40GiB" or "40g" in powers
            of 1,024. All of it is allocated at once. On a CPU the system maps each page when it is first written, which
            can make a hit from the prefix store wait longer than reading it does.
        backend: A backend, or its name. By default it is the best one that serves every layer.
        prefix_caching: Whether requests that begin with the same tokens share blocks. It must be off with masks or key
            ranges of your own, or without causal attention, as equal prefixes then need not have equal keys.
        host_memory: A budget in host memory for the prefixes that the pool reclaims. A later hit brings them back.
        max_truncate: How many tokens `truncate` must be able to go back in layers with a window, a chunk or a
            recurrent state, and into a compressed layer's group. With `states`, a request holds `max_truncate + 1` of
            them, and its hit ends at least `max_truncate` tokens before the end of its prompt.
        k_scales: Each layer's fixed scale for quantised keys, or None for a layer that needs none. The default is 1.
        v_scales: The same for values.
        capacity: The largest step. If it is given, every step keeps its plans, slots and positions in the same
            buffers, so that a graph can capture it. Each step then overwrites the last one's, and slots past its tokens
            are -1. A step with draft trees cannot be captured.
        token_fields: For a layer's index, the other fields that it stores for each token. They cannot be combined with
            per-head paging.
        states: For each recurrent layer, the fields that it stores for each sequence. These layers are numbered
            separately, from 0. A state at a block boundary is saved with the prefix, and reclaimed like it.
        model: Any text that identifies the weights. The pool refuses to import a request that names another model.
        shard: This rank's heads, as one `HeadShard` or one for each layer. By default it has all heads.
        prefix_store: A folder or a `redis://` URL that keeps prefixes across restarts. It needs `model`, and in a
            process group of several ranks also `shard`. A folder is made when it is first written to.
        store_limit: The most bytes that the store may hold. This pool's first write makes it the limit of the store,
            and so of every writer. The default is the store's own limit, or else 10 GiB.
        store_timeout: The most seconds that any one wait for the store may last. A wait covers a question about up to
            256 records, or reading or writing up to 128 records or 16 MiB.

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
        chosen = backend_for(planned(pairs), backend)
        geometry = Geometry(pairs, chosen, max_truncate, token_fields, states)
        memory, host_memory = parse_bytes("memory", memory), parse_bytes("host_memory", host_memory, least=0)
        if values.flag("prefix_caching", prefix_caching):
            geometry.require_keys_follow_from_tokens()
        elif host_memory or prefix_store is not None:
            name = "host_memory" if host_memory else "prefix_store"
            raise HalError(f"{name} holds prefixes, but prefix_caching is off. Drop one of them.")
        records = _records(prefix_store, _checked_model(model), store_limit, store_timeout)
        pages = geometry.pages_in("memory", memory, geometry.fixed_bytes)
        host_pages = geometry.pages_in("host_memory", host_memory, 0) if host_memory else 0
        scales = {"k_scale": k_scales, "v_scale": v_scales}
        buffers = Buffers(chosen, geometry.specs, geometry.packing, geometry.extras, pages, **scales)
        self._pool = pool = Pool(geometry, BlockPool(buffers, prefix_caching), capacity, model)
        self._shard, self._store = shard, None if records is None else StoreTier(pool, records, shard)
        if host_pages:
            pool.prefixes.add_tier(HostTier(geometry, pool.blocks.index, HostPages(buffers, host_pages)))
        if self._store is not None and model is not None:
            self._store.use_for(model)
            pool.prefixes.add_tier(self._store)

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
        layer, batch = self._layer(layer), None if is_dynamo_compiling() else self._pool.batch
        self.backend.write(self.layers[layer], key, value, slots)
        if batch is not None and batch.given_slots and slots is batch.given_slots[layer]:
            batch.unwritten.discard((layer, None))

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

        It looks in the pool, then in host memory, and then in the prefix store. A block's key is a chained SHA-256 hash
        of the adapter, the salt and all tokens up to its end, so it is the same in every process.

        A hit ends where every layer can go on, which is the end of a block. With recurrent layers it ends where a state
        was saved, which may lie within a block, or within a compressed layer's group. With `eviction`, it ends before
        the first query that would score keys, since that query must run.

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
        if self._store is not None:
            self._store.require_shard()  # the process may have joined a group since the pool was made
        return self._pool.run(lifecycle.add, request, tokens, adapter, salt, eviction)

    def step(
        self,
        batch: Mapping[Hashable, TokenIds | int],
        *,
        parents: ByRequest | None = None,
        key_ranges: "Indices | None" = None,
    ) -> CacheStep:
        """Reserves blocks for each request's next tokens, and plans their attention.

        Tokens that differ from the rest of a request's prompt are refused, since that usually means that the engine
        ignored the hit. To give up that rest on purpose, call `truncate(request, length(request))` first.

        A step's time and memory depend only on the blocks that its own requests hold. One long request does not make
        the others cost more, and in layers with a window or a chunk its length does not matter at all.

        Args:
            batch: For each request, the ids of its next tokens, or just their number. Tokens past the prompt whose ids
                are not given are stored, but never shared as a prefix.
            parents: For each request whose tokens are a tree of drafts, the index of each token's parent among those
                tokens, or -1 for a root. A parent comes before its children. The backend must serve `mask`, and also
                `key_ranges` if the model has windows or chunks.
            key_ranges: `[tokens, 2]`, for the layers whose `AttentionSpec` has `key_ranges`.

        Returns:
            The open step, for use in a `with` block.

        Raises:
            OutOfBlocksError: If the tokens do not all fit.
            HalError: If another step is open, a request is unknown or offloaded, or its tokens ignore its prefix hit.
            UnsupportedError: If the layers or the backend cannot serve a draft tree.
        """
        return CacheStep(self._pool, batch, parents, key_ranges)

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
                is before its last eviction, or needs blocks or a state that `max_truncate` did not keep, or that
                `set_state` was never given.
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
        return self._pool.run(lifecycle.compress, request, evict_to_tokens)

    def extend_prompt(self, request: Hashable, tokens: int) -> None:
        """Says that a request's prompt ends `tokens` tokens from now, as in a chat's next turn.

        Of those tokens, only the last `queries` then score keys. The request's `Eviction` must be "manual".

        Raises:
            HalError: If the request is unknown, offloaded or in the open step, or has no such eviction.
        """
        self._pool.run(lifecycle.extend_prompt, request, tokens)

    def reset_prefixes(self, *, model: str | None = None) -> None:
        """Forgets every prefix, and stops the present requests from offering more. Call it when the weights change.

        Args:
            model: A text that identifies the new weights. Without it, the pool stops using its prefix store, and no
                import becomes a prefix, until a later call gives one.
        """

        def rename() -> None:
            self._pool.model, self._pool.changed_unnamed = name, model is None
            if self._store is not None and model is not None:
                self._store.use_for(model)

        name = _checked_model(model) or (self._pool.model and f"{self._pool.model} (changed)")
        self._pool.run(lifecycle.reset_prefixes, rename)

    def flush(self) -> None:
        """Returns once every full block so far is in the prefix store, or the store has failed or timed out."""
        if self._store is not None:
            self._store.flush(lambda call: self._pool.run(lambda _: call()))

    def offload(self, request: Hashable) -> None:
        """Moves a request to host memory, and frees its blocks. This does not count against `host_memory`.

        Raises:
            HalError: If the request is unknown, already offloaded or in the open step, or the host has no memory.
        """
        self._pool.run(lifecycle.offload, request)

    def restore(self, request: Hashable, *, background: bool = False) -> LayerCounter:
        """Brings an offloaded request back.

        Args:
            request: The request's id.
            background: Whether to return at once, and copy on another thread. A step's `attend` then waits only for
                its own layer. With a `capacity`, a step waits for all as it opens, because a graph cannot wait.

        Returns:
            A counter of the layers that have arrived.

        Raises:
            OutOfBlocksError: If the request does not fit.
            HalError: If it is unknown, or is not offloaded.
        """
        return self._pool.run(lifecycle.restore, request, background)

    def export_sequence(self, request: Hashable, shard: Shards = None, *, model: str | None = None) -> Snapshot:
        """Copies a request into a snapshot, with its token ids and all its fields.

        It also carries the position at which each window starts, any eviction scores, and the latest recurrent state.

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

        It shares whichever of its blocks the pool already holds. They serve as a prefix for others only if they needed
        no conversion.

        Token fields and recurrent state arrive bit for bit, and both sides must declare the same ones. State moves
        between TP degrees only if its fields have `shards` on both sides. Without them, each rank takes the state of
        the rank with its own number.

        Args:
            request: An id that is not in use.
            snapshots: One snapshot, or those of several ranks in any order. Together they must hold this rank's heads.
            shard: This rank's heads. By default they are the pool's.
            model: The model that the snapshots must name. By default they may name the pool's, or none. If the pool
                names a model, only snapshots of that model become a prefix.
            eviction: How to compress the request from now on.

        Raises:
            OutOfBlocksError: If the request does not fit.
            HalError: If the id is in use, or the snapshots do not match this pool's layers or model.
        """
        listed = snapshot_list(snapshots)
        with Arrival(self._pool, request, self._own(shard), model, eviction, [x.manifest for x in listed]) as target:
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
        return streaming(self._pool, endpoint_of(channel), request, self._own(shard), model)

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
        endpoint_of(channel).receive(partial(Arrival, self._pool, request, self._own(shard), model, eviction))
        return self.length(request)

    # Questions. None of these calls changes anything.

    @property
    def backend(self) -> Backend:
        """The backend that holds the layers and computes attention."""
        return self._pool.backend

    @property
    def layers(self) -> tuple[LayerCache, ...]:
        """Each layer's tensors. Layers may be views of the same memory, so use only the slots that a step gives."""
        return self._pool.buffers.layers

    def get_kv_buffer(self, layer: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns a layer's key and value tensors, without copying them.

        Args:
            layer: The layer's index.

        Returns:
            The two tensors, in the layer's layout. The value is None for MLA.

        Raises:
            HalError: If there is no such layer.
        """
        cache = self.layers[self._layer(layer)]
        return cache.key, cache.value

    def __contains__(self, request: Hashable) -> bool:
        """Whether the pool holds the request, on the device or offloaded."""
        return self._pool.ask(lambda pool: lifecycle.holds(pool.requests, request))

    @property
    def requests(self) -> tuple[Hashable, ...]:
        """The ids that are in use: first the requests that the pool holds, then any that are still arriving."""
        return self._pool.ask(lambda pool: (*pool.requests, *pool.arriving))

    def length(self, request: Hashable) -> int:
        """Returns the number of tokens that a request has stored, which is the position of its next token.

        Tokens that were evicted, or that fell out of a window, still count. Those of an open step do not yet.

        Raises:
            HalError: If there is no such request.
        """
        return self._pool.ask(Pool.find, request).length

    def adapter(self, request: Hashable) -> str | None:
        """Returns the adapter that a request was added with, in this pool or in the one that it came from.

        Raises:
            HalError: If there is no such request.
        """
        return self._pool.ask(Pool.find, request).adapter

    def block_table(self, request: Hashable, layer: int) -> torch.Tensor:
        """Returns a request's blocks in one layer. It waits for any background restore of the request.

        Args:
            request: The request's id.
            layer: The layer's index.

        Returns:
            int32 `[blocks]` on the host, or `[kv_heads, blocks]` with per-head paging. -1 stands for a block that was
            freed, or pads a shorter head.

        Raises:
            HalError: If there is no such request or layer, or the request is offloaded.
        """
        return self._pool.ask(questions.block_table, request, self._layer(layer))

    def slots(self, request: Hashable, layer: int) -> torch.Tensor:
        """Returns the slots of a request's entries in one layer. It waits for any background restore of the request.

        Args:
            request: The request's id.
            layer: The layer's index.

        Returns:
            int64 `[entries]` on the device, or `[entries, kv_heads]` with per-head paging. -1 stands for a token that
            was freed, or pads a shorter head.

        Raises:
            HalError: If there is no such request or layer, or the request is offloaded.
        """
        return self._pool.ask(questions.slots, request, self._layer(layer))

    @property
    def free_blocks(self) -> int:
        """The number of blocks that no request holds, including those that still keep a prefix."""
        return self._pool.ask(lambda pool: pool.blocks.available)

    def blocks_needed(self, request: Hashable, tokens: int) -> int:
        """Returns the number of free blocks that a request's next tokens would take.

        A step takes at most the sum of this over its requests, even if others hit their prefixes meanwhile. For an
        offloaded request, it includes the restore.

        Args:
            request: The request's id.
            tokens: How many tokens it would run.

        Raises:
            HalError: If there is no such request, or `tokens` is negative.
        """
        return self._pool.ask(questions.blocks_needed, request, tokens)

    def room(self, request: Hashable, reserved: int = 0) -> int:
        """Returns the most tokens that a request could run in its next step.

        Args:
            request: The request's id.
            reserved: How many of the free blocks to leave for other requests.

        Raises:
            HalError: If there is no such request, or `reserved` is negative.
        """
        return self._pool.ask(questions.room, request, reserved)

    def can_fit(
        self, prompt_tokens: int, new_tokens: int = 0, chunk: int = 1, eviction: Eviction | None = None
    ) -> bool:
        """Returns whether a request could finish if it had the pool to itself.

        Args:
            prompt_tokens: The length of its prompt.
            new_tokens: How many tokens it runs after the prompt, one in each step.
            chunk: The most tokens of the prompt that run in one step. It matters where old blocks are freed as the
                request grows, as with a window.
            eviction: Its eviction policy, if it has one.

        Raises:
            HalError: If a number is out of range.
            UnsupportedError: If `eviction` is given, but this pool cannot evict.
        """
        geometry = self._pool.geometry
        geometry.require_can_evict(self.backend, eviction)
        prompt = values.integer("prompt_tokens", prompt_tokens, least=0, most=2**62)
        new = values.integer("new_tokens", new_tokens, least=0, most=2**62)
        pages = geometry.pages_to_finish(prompt, new, values.integer("chunk", chunk), eviction)
        return pages <= self._pool.blocks.num_pages and prompt + new <= values.INT32_MAX

    def stats(self) -> CacheStats:
        """Returns the pool's use of memory at this moment, and its prefix hits so far."""
        return self._pool.ask(questions.stats, self._store.records.stats() if self._store else None)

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
        """Returns the bytes that a pool needs in order to hold sequences of these lengths at once.

        Args:
            layers: The pair of specs for each layer, as `KVCache` takes them.
            lengths: Each sequence's greatest length in tokens.
            chunk: The most tokens by which a sequence grows in one step. By default there is no limit.
            backend: The pool's backend. It matters if the backend has its own layout, or takes no strided tensors.
            max_truncate: As for `KVCache`.
            token_fields: As for `KVCache`.
            states: As for `KVCache`.

        Raises:
            HalError: If an argument is malformed, or there are more than 4,194,304 sequences.
        """
        if backend is not None:
            values.instance("backend", backend, Backend)
        return Geometry(checked_layers(layers), backend, max_truncate, token_fields, states).memory_for(lengths, chunk)

    def _layer(self, layer: int) -> int:
        return values.integer("layer", layer, least=0, most=len(self.layers) - 1)

    def _own(self, shard: Shards) -> Shards:
        return self._shard if shard is None else shard


def _checked_model(model: str | None) -> str | None:
    if model is not None and not values.instance("model", model, str).strip():
        raise HalError("model is empty. Pass a text that identifies the weights, such as their name and revision.")
    return model


def _records(place: object, model: str | None, limit: int | str | None, timeout: float) -> Records | None:
    checked_timeout(timeout)
    if place is None:
        if limit is not None:
            raise HalError("store_limit was passed without a prefix_store. Pass one too, or drop it.")
        return None
    if model is None:
        raise HalError(
            "A prefix_store needs model=, or another model could hit this one's keys. "
            "Pass a text that identifies the weights, such as their name and revision."
        )
    return Records(place, limit, timeout)
