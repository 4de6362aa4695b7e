"""The pool as users see it."""

import bisect
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch

from hal._backend.backend import Backend
from hal._cache import evict, exchange, offload
from hal._cache.build import build_pool
from hal._cache.counter import LayerCounter
from hal._cache.eviction.policy import Eviction
from hal._cache.eviction.scores import longest_hit
from hal._cache.geometry import Geometry, checked_layers
from hal._cache.packing import LayerSpec
from hal._cache.remote import Streaming, channel_of, sending_settled
from hal._cache.sequence import TokenIds
from hal._cache.stats import CacheStats
from hal._cache.step import CacheStep, Planner
from hal._cache.storage import Scales, index_on
from hal._core import values
from hal._core.errors import HalError
from hal._core.layer import LayerCache
from hal._core.meta import Capacity
from hal._core.tensors import Indices
from hal.transfer._channel import Channel
from hal.transfer._manifest import Manifest
from hal.transfer._side import Shards, Side
from hal.transfer._snapshot import Snapshot, fill, snapshot_list, take
from hal.transfer._source import Source
from hal.transfer._target import Target


class KVCache:
    """Every layer's cache within `memory` (bytes, or a text like "40GiB"), and each request's blocks.

    layers: a (CacheSpec, AttentionSpec) for each layer that stores keys.
    backend: a backend or its name. By default the best one that serves every layer.
    host_memory: room on the host for prefixes that the pool evicts.
    max_truncate: windows keep this many tokens more than they need, for `truncate` to go back by.
    k_scales, v_scales: each layer's "layer" scale.
    capacity: the largest step, if plans must keep their buffers in place.

    A request is any hashable id. A call that raises `OutOfBlocksError` has changed nothing.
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
    ) -> None:
        if capacity is not None:
            values.instance("capacity", capacity, Capacity)
        self._pool = build_pool(layers, memory, backend, prefix_caching, host_memory, max_truncate, k_scales, v_scales)
        self._planner = Planner(self._pool, capacity)
        self._step: CacheStep | None = None
        self._on_step: list[Callable[[CacheStep], None]] = []

    @staticmethod
    def memory_for(
        layers: Iterable[LayerSpec],
        lengths: Iterable[int],
        chunk: int | None = None,
        *,
        backend: Backend | None = None,
        max_truncate: int = 0,
    ) -> int:
        """The bytes that hold sequences of these lengths at once, each growing by at most `chunk` tokens a step."""
        strided = backend is None or values.instance("backend", backend, Backend).capabilities.strided
        geometry = Geometry(checked_layers(layers), strided, max_truncate)
        chunk = values.INT32_MAX if chunk is None else values.integer("chunk", chunk)
        if not isinstance(lengths, Iterable):
            raise HalError(f"lengths must list each sequence's tokens, not {values.show(lengths)}.")
        pages = sum(geometry.peak_pages(values.integer("Each length", each, least=0), chunk) for each in lengths)
        return geometry.bytes_for(max(pages, geometry.peak_pages(1, 1)))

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
        pool = self._pool
        with pool.lock:
            pool.require_new(request)
            sequence = pool.blank(tokens, adapter, salt, eviction)
            prompt = sequence.prompt_length
            if eviction is not None and not prompt:
                raise HalError("Eviction scores keys by the prompt's last queries. Pass the prompt's tokens to add.")
            if pool.prefix_caching and prompt:
                scoring = prompt if eviction is None else longest_hit(eviction, prompt)
                pool.prefixes.attach(sequence, min(prompt - 1, scoring))
            pool.sequences[request] = sequence
            pool.prompt_tokens += prompt
            pool.hit_tokens += sequence.length
            return sequence.length

    def step(self, batch: Mapping[Hashable, TokenIds | int]) -> CacheStep:
        """Reserves blocks for each request's next tokens: their ids, or a count of its prompt's.

        Tokens that are only counted, past the prompt, are stored but never shared as a prefix.
        """
        with self._pool.lock:
            self._step = step = CacheStep(self._pool, self._planner, batch)
        try:
            for notify in self._on_step:
                notify(step)
        except BaseException:
            step.abandon()
            raise
        return step

    def free(self, request: Hashable) -> None:
        """Forgets the request. Its full blocks can still be hit until their room is needed."""
        pool = self._pool
        with pool.lock:
            if _holds(pool.arriving, request):
                del pool.arriving[request]
                return  # data may still land in its blocks, so the transfer releases them
            sequence = pool.find(request)
            pool.require_idle(request)
            if sequence.loading is not None:
                sequence.loading._reaches(len(self.layers) - 1)
            if sequence.offloaded is None:
                pool.allocator.release(sequence.pages())
            del pool.sequences[request]

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Makes a new request with the parent's tokens. They share blocks until one of them writes."""
        with self._pool.lock:
            self._pool.require_new(child)
            self._pool.sequences[child] = self._pool.share(self._pool.settled(parent))

    def truncate(self, request: Hashable, length: int) -> None:
        """Keeps the first `length` tokens, as after a draft is rejected."""
        with self._pool.lock:
            sequence = self._pool.settled(request)
            self._pool.truncate(sequence, values.integer("length", length, least=0, most=sequence.length))

    def compress(self, request: Hashable, evict_to_tokens: int | None = None) -> int:
        """Evicts now, by default down to the request's own budget. Returns how many blocks fewer it holds."""
        with self._pool.lock:
            sequence = self._pool.settled(request)
            policy = sequence.policy
            if policy is None or policy.when == "prompt":
                raise HalError(
                    f"Request {values.show(request)} keeps no running scores. "
                    "Add it with eviction=hal.Eviction(tokens, when='manual') or 'continual'."
                )
            if sequence.scores is None or (policy.when == "manual" and sequence.length < sequence.prompt_length):
                raise HalError(f"Request {values.show(request)} has no scores yet. Run the rest of its prompt first.")
            if evict_to_tokens is not None:
                policy = dataclasses.replace(policy, evict_to_tokens=evict_to_tokens)
            return evict.compress(self._pool, sequence, policy)

    def reset_prefixes(self) -> None:
        """Forgets every prefix, as after the model's weights change. Present requests publish no more."""
        pool = self._pool
        with pool.lock:
            pool.allocator.unpublish_all()
            pool.prefixes.host.unpublish_all()
            for sequence in (*pool.sequences.values(), *pool.arriving.values()):
                sequence.publishes = False

    # Host memory and other caches.

    def offload(self, request: Hashable) -> None:
        """Moves the request to host memory, and frees its blocks."""
        with self._pool.lock:
            offload.offload(self._pool, self._pool.settled(request))

    def restore(self, request: Hashable, *, background: bool = False) -> LayerCounter:
        """Brings back an offloaded request. In the `background`, a step's `attend` waits for its own layer alone."""
        with self._pool.lock:
            sequence = self._pool.find(request)
            if sequence.offloaded is None:
                raise HalError(f"Request {values.show(request)} is not offloaded, so there is nothing to restore.")
            return offload.restore(self._pool, sequence, values.flag("background", background))

    def export_sequence(self, request: Hashable, shard: Shards = None, *, model: str | None = None) -> Snapshot:
        """A copy of the request, with its token ids and scores. `shard` and `model` are as for `export_kv`."""
        with self._pool.lock:
            self._pool.settled(request)
            with self._sending(request, shard, model) as source:
                return take(source)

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
        with self._receiving(request, [each._manifest for each in listed], shard, model, eviction) as target:
            fill(target, listed)
        return self.length(request)

    def send_sequence(
        self, request: Hashable, channel: Channel, shard: Shards = None, *, model: str | None = None
    ) -> None:
        """Sends what `export_sequence` would copy, to the channel's `receive_sequence`."""
        with channel_of(channel)._stream(lambda: sending_settled(self._pool, request, shard, model)) as stream:
            stream._all_ready()

    def stream_sequence(
        self, request: Hashable, channel: Channel, shard: Shards = None, *, model: str | None = None
    ) -> AbstractContextManager[None]:
        """`send_sequence`, around a prefill: in the step that ends the prompt, each layer goes once it is attended."""
        return Streaming(self._pool, channel_of(channel), request, shard, model).around(self._step, self._on_step)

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
        channel_of(channel)._receive(lambda manifests: self._receiving(request, manifests, shard, model, eviction))
        return self.length(request)

    # Questions.

    def __contains__(self, request: Hashable) -> bool:
        return _holds(self._pool.sequences, request)

    def length(self, request: Hashable) -> int:
        """Tokens committed so far, freed and evicted ones included: the next token's position."""
        return self._pool.find(request).length

    def block_table(self, request: Hashable, layer: int) -> torch.Tensor:
        """The request's blocks in the layer, on the host: [blocks], or [kv_heads, blocks]. -1 is none."""
        geometry, layer = self._pool.geometry, self._layer(layer)
        with self._pool.lock:
            sequence, rows = self._pool.resident(request), geometry.rows[layer]
            width = -(-sequence.entries()[rows].max() // geometry.specs[layer].block_size)
            table = torch.tensor(geometry.blocks(layer, sequence.table[rows])[:, :width])
            return table if geometry.per_head else table[0]

    def slots(self, request: Hashable, layer: int) -> torch.Tensor:
        """The slot_mapping of its entries: [entries], or [entries, kv_heads]. -1 is a freed token, or padding."""
        with self._pool.lock:
            slots = self._pool.resident(request).slots(
                self._pool.geometry, self._pool.geometry.rows[self._layer(layer)]
            )
            return index_on(slots.T if self._pool.geometry.per_head else slots[0], self.backend.device)

    @property
    def free_blocks(self) -> int:
        """Blocks that no request holds, cached prefixes among them."""
        return self._pool.allocator.available

    def blocks_needed(self, request: Hashable, tokens: int) -> int:
        """Free blocks that `tokens` more take, with its restore if it is offloaded. A step takes at most their sum."""
        with self._pool.lock:
            return self._pool.pages_needed(self._pool.find(request), values.integer("tokens", tokens, least=0))

    def room(self, request: Hashable, reserved: int = 0) -> int:
        """How many more tokens fit in its next step, once `reserved` blocks are set aside for other requests."""
        pool = self._pool
        with pool.lock:
            sequence, reserved = pool.find(request), values.integer("reserved", reserved, least=0, most=2**62)
            evict.try_if_due(pool, sequence)
            free = self.free_blocks - reserved
            if free < 0 or (sequence.due and sequence.offloaded is None):
                return 0
            counts = range(1, (free // len(pool.geometry.spans) + 1) * int(pool.geometry.spans.max()) + 1)
            return bisect.bisect_right(counts, free, key=lambda tokens: pool.pages_needed(sequence, tokens))

    def can_fit(
        self, prompt_tokens: int, new_tokens: int = 0, chunk: int = 1, eviction: Eviction | None = None
    ) -> bool:
        """Whether a request can finish with the pool to itself, if its prompt runs `chunk` tokens at a time."""
        self._pool.check_policy(eviction)
        prompt = values.integer("prompt_tokens", prompt_tokens, least=0, most=2**62)
        new = values.integer("new_tokens", new_tokens, least=0, most=2**62)
        pages = self._pool.geometry.peak_pages_of_request(prompt, new, values.integer("chunk", chunk), eviction)
        return pages <= self._pool.allocator.num_pages and prompt + new <= values.INT32_MAX

    def stats(self) -> CacheStats:
        pool, allocator, size = self._pool, self._pool.allocator, self._pool.geometry.page_bytes
        with pool.lock:
            used = allocator.num_pages - allocator.available
            saved = (layer for sequence in pool.sequences.values() for layer in sequence.offloaded or ())
            return CacheStats(
                num_blocks=allocator.num_pages,
                used_blocks=used,
                free_blocks=allocator.available,
                cached_blocks=allocator.cached,
                block_bytes=size,
                nbytes=pool.geometry.bytes_for(allocator.num_pages),
                used_bytes=used * size,
                host_bytes=pool.prefixes.host.cached * size + sum(tensor.nbytes for layer in saved for tensor in layer),
                prompt_tokens=pool.prompt_tokens,
                hit_tokens=pool.hit_tokens,
            )

    def _in_use(self) -> bool:
        return bool(self._pool.sequences or self._pool.arriving)

    def _layer(self, layer: int) -> int:
        return values.integer("layer", layer, least=0, most=len(self.layers) - 1)

    # What a transport uses.

    def _side(self, shard: Shards) -> Side:
        return Side(self.backend, self.layers, shard)

    def _sending(self, request: Hashable, shard: Shards, model: str | None) -> AbstractContextManager[Source]:
        """Pins the request's blocks. Within a step it covers the step's tokens: read a layer after its `attend`."""
        return exchange.sending(self._pool, self._step, request, shard, model)

    def _receiving(
        self,
        request: Hashable,
        manifests: Sequence[Manifest],
        shard: Shards,
        model: str | None,
        eviction: Eviction | None = None,
    ) -> AbstractContextManager[Target]:
        """Reserves blocks until it exits. Only a clean exit makes the request visible."""
        return exchange.receiving(self._pool, request, manifests, shard, model, eviction)


def _holds(requests: Mapping[Hashable, object], request: Hashable) -> bool:
    try:
        return request in requests
    except TypeError:  # it cannot be hashed
        return False
