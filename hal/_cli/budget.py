"""How memory, context and the number of sequences bound one another for a model. Any two give the third."""

import bisect
from collections import Counter

from hal._cache.geometry import Geometry
from hal._core.arithmetic import round_up
from hal._core.values import INT32_MAX
from hal.models import ModelSpecs
from hal.models._model import entry_bytes

LONGEST_CONTEXT = INT32_MAX
"""The most tokens that a `KVCache` allows a sequence."""


class Budget:
    """Counts as a `KVCache` does, or without `windows_freed` as an engine does that keeps every token.

    All three answers come from `_footprint`, so they cannot disagree. Every sequence is counted at its peak, which is
    safe when all prefill at once. A window takes one block more than it fills, and a chunk is counted as full.
    """

    def __init__(self, model: ModelSpecs, step_tokens: int, *, windows_freed: bool) -> None:
        self._model, self._step_tokens, self._windows_freed = model, step_tokens, windows_freed
        layers = [(layer.cache, layer.attention) for layer in model.layers]
        self._pool = Geometry(layers, token_fields=model.token_fields, states=model.states) if layers else None
        self.fixed_bytes = self._pool.fixed_bytes if self._pool else 0
        """What the cache takes with no block in it: its layers' scales."""
        self._entry_bytes = Counter[int]()
        """By the tokens that an entry stands for, what one takes in all such layers."""
        for layer in model.layers:
            self._entry_bytes[layer.cache.tokens_per_entry] += entry_bytes(layer)

    def bytes_per_sequence(self, context: int) -> int:
        """What a sequence's tokens take in whole blocks, without its recurrent state."""
        if self._pool is None:
            return 0
        if self._windows_freed:
            pages = self._pool.peak_pages(context, self._step_tokens, self._pool.attention_groups)
            return pages * self._pool.page_bytes
        size = self._model.layers[0].cache.block_size
        return sum(round_up(context // tokens, size) * nbytes for tokens, nbytes in self._entry_bytes.items())

    def blocks_in(self, memory: int) -> int:
        """How many blocks' tokens every layer can hold, if each has tensors of its own and frees nothing."""
        size, room = self._model.layers[0].cache.block_size, memory - self.fixed_bytes
        counts = range(1, memory // self._entry_bytes[1] + 1)
        return bisect.bisect_right(counts, room, key=lambda blocks: self.bytes_per_sequence(blocks * size))

    def memory_needed(self, sequences: int, context: int) -> int:
        return self.fixed_bytes + sequences * self._footprint(context)

    def sequences_that_fit(self, memory: int, context: int) -> int | None:
        """None if a sequence takes nothing at all."""
        footprint = self._footprint(context)
        return max(0, memory - self.fixed_bytes) // footprint if footprint else None

    def longest_context(self, memory: int, sequences: int) -> int:
        """0 if not even one token fits."""
        contexts = range(1, LONGEST_CONTEXT + 1)
        return bisect.bisect_right(contexts, memory, key=lambda context: self.memory_needed(sequences, context))

    def _footprint(self, context: int) -> int:
        """The most that a sequence takes as it grows to `context`, with its state."""
        in_pool = self._pool.peak_pages(context, self._step_tokens) * self._pool.page_bytes if self._pool else 0
        if self._pool and self._windows_freed:
            return in_pool
        # The pool's whole pages can cost more than its freed windows save, and no answer may exceed what it admits.
        return max(in_pool, self.bytes_per_sequence(context) + self._model.state_bytes_per_sequence)
