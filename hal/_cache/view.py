"""The methods of `KVCache` that only look at the pool."""

from collections.abc import Hashable, Iterable

import torch

from hal._backend.backend import Backend
from hal._cache import lifecycle, questions
from hal._cache.declared import States, TokenFields, checked_layers
from hal._cache.geometry import Geometry
from hal._cache.packing import LayerSpec
from hal._cache.policy import Eviction
from hal._cache.pool import Pool
from hal._cache.stats import CacheStats
from hal._core import values
from hal._core.layer import LayerCache


class CacheView:
    """A pool's tensors, and the questions that a scheduler asks. None of these calls changes anything."""

    _pool: Pool

    @property
    def backend(self) -> Backend:
        """The backend that holds the layers and computes attention."""
        return self._pool.backend

    @property
    def layers(self) -> tuple[LayerCache, ...]:
        """Each layer's tensors. Layers may be views of the same memory, so use only the slots that a step gives."""
        return self._pool.storage.layers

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
        return self._pool.ask(lambda pool: lifecycle.holds(pool.sequences, request))

    @property
    def requests(self) -> tuple[Hashable, ...]:
        """The ids that are in use: first the requests that the pool holds, then any that are still arriving."""
        return self._pool.ask(lambda pool: (*pool.sequences, *pool.arriving))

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
        return self._pool.ask(lambda pool: pool.allocator.available)

    def blocks_needed(self, request: Hashable, tokens: int) -> int:
        """Returns the number of free blocks that a request's next tokens would take.

        A step takes at most the sum of this over its requests. For an offloaded request, it includes the restore.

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
        return questions.can_fit(self._pool, prompt_tokens, new_tokens, chunk, eviction)

    def stats(self) -> CacheStats:
        """Returns the pool's use of memory at this moment, and its prefix hits so far."""
        return self._pool.ask(questions.stats)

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
        geometry = Geometry(checked_layers(layers), backend, max_truncate, token_fields, states)
        return questions.memory_for(geometry, lengths, chunk)

    def _layer(self, layer: int) -> int:
        return values.integer("layer", layer, least=0, most=len(self.layers) - 1)
