"""The pool as a transformers Cache."""

import copy
import weakref
from typing import Any, Self

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin, LinearAttentionLayer

from hal._backend.backend import Backend
from hal._cache.cache import KVCache
from hal._cache.policy import Eviction
from hal._core.errors import HalError, UnsupportedError
from hal._core.meta import Capacity
from hal.hf._hooks import HookedModel
from hal.hf._paged_batch import PagedBatch
from hal.hf._proof import prepare
from hal.hf._recipe import CacheOptions, Format, Recipe

_recipes: weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, Recipe]] = weakref.WeakKeyDictionary()
"""Each model's last recipe and what it was made from, so that a new cache need not check the model again."""


class PagedCache(Cache):  # type: ignore[misc]
    """A transformers `Cache` in a kv-hal pool, for a causal model with `attn_implementation="kv_hal"`.

    Pass it to `model.generate`. Padding is not stored, and beams share their common blocks. `copy.deepcopy(cache)`
    gives a cache in the same pool that shares the blocks so far.

    Args:
        model: A transformers causal model, which may be wrapped by peft or `torch.compile`.
        backend: A backend or its name. By default it is the best one on the model's device.
        memory: The pool's size, as bytes or a text such as `"2GiB"`. By default the pool has room for the model's
            whole context in each sequence of the first batch, up to a quarter of the RAM or 80% of a GPU's free memory.
        evict_to_tokens: As for `Engine`.
        kv_dtype: As for `Engine`.
        kv_scales: As for `Engine`.
        value_dtype: As for `Engine`.
        rotate: As for `Engine`.
        block_size: As for `Engine`.
        layout: As for `Engine`.
        prefix_caching: Must be False, because transformers does not tell a cache the token ids.
        host_memory: Must be 0, for the same reason.
        max_truncate: How many tokens `crop` can take back from a layer with a window or a chunk.
        capacity: As for `Engine`.

    Raises:
        UnsupportedError: If `Engine` would refuse the model or the options, or the model's attention is sparse.
        HalError: If an option has a wrong value.
    """

    def __init__(
        self,
        model: Any,
        *,
        backend: Backend | str | None = None,
        memory: int | str | None = None,
        evict_to_tokens: int | Eviction | None = None,
        kv_dtype: str | torch.dtype | None = None,
        kv_scales: str | None = None,
        value_dtype: str | torch.dtype | None = None,
        rotate: bool = False,
        block_size: int = 16,
        layout: str | None = None,
        prefix_caching: bool = False,
        host_memory: int | str = 0,
        max_truncate: int = 0,
        capacity: Capacity | None = None,
    ) -> None:
        if prefix_caching or host_memory:
            raise UnsupportedError(
                "transformers tells a cache no token ids, so PagedCache finds no prefixes. Drop prefix_caching and "
                "host_memory. To reuse a prompt, pass copy.deepcopy(cache), or use hal.hf.Engine."
            )
        hooked = HookedModel(model)
        options = CacheOptions(
            backend=backend,
            evict_to_tokens=evict_to_tokens,
            format=Format(kv_dtype, kv_scales, value_dtype, rotate),
            block_size=block_size,
            layout=layout,
            prefix_caching=False,
            host_memory=0,
            max_truncate=max_truncate,
            capacity=capacity,
        )
        parts = [(id(module), repr(getattr(module, "scaling", None))) for module in hooked.modules]
        made_from = (
            options,
            hooked.model.dtype,
            hooked.device,
            hooked.model.name_or_path,
            parts,
            hooked.config.to_dict(),
        )
        if _recipes.get(hooked.model, (None,))[0] != made_from:
            _recipes[hooked.model] = made_from, prepare(hooked, options)
        recipe, self._config = _recipes[hooked.model][1], hooked.config
        if any(attention.top_k for _, attention in recipe.specs):
            raise UnsupportedError(
                "PagedCache does not hold a sparse indexer's keys. Leave the cache out, or use hal.hf.Engine."
            )
        if recipe.eviction is not None and recipe.eviction.when == "manual":
            raise HalError("With when='manual' nothing would evict here. Use 'prompt' or 'continual'.")
        super().__init__(layers=DynamicCache(config=self._config).layers)
        self._batch = PagedBatch(recipe, self._config, memory)

    @property
    def pool(self) -> KVCache:
        """The pool that holds the keys and values, whose `stats()` say how full it is.

        Raises:
            HalError: If no `memory` was given and the model has not run yet, so that there is no pool.
        """
        return self._batch.pool

    @property
    def is_initialized(self) -> bool:
        """Whether the cache holds a batch."""
        return bool(self._batch.requests)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Returns the number of tokens so far, padding included. It is the same for every layer."""
        return self._batch.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Returns how many keys the next step's mask covers, and the position of the first, which is always 0."""
        return self._batch.length + query_length, 0

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes a layer's new tokens, which the call of attention that follows will store. The model calls this.

        Args:
            key: `[batch, kv_heads, new_tokens, head_dim]`.
            value: `[batch, kv_heads, new_tokens, value_dim]`.

        Returns:
            The same two tensors. The earlier tokens stay in the pool.

        Raises:
            HalError: If the model does not use kv-hal's attention.
        """
        self._batch.update(key, value)
        return key, value

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Replaces the batch with some of its sequences. Those that are named several times share their blocks.

        Args:
            beam_idx: `[new_batch]`. For each sequence of the new batch, the index of the one that it continues.
        """
        self._batch.abandon()
        if self._batch.requests:
            self._batch.select(beam_idx)
            for layer in self._recurrent_layers():
                LinearAttentionLayer.reorder_cache(layer, beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Keeps only the sequences that `indices` selects, by number or as a bool mask `[batch]`."""
        if self._batch.requests:
            self.reorder_cache(torch.arange(len(self._batch.requests))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Replaces each sequence with `repeats` copies, which share its blocks."""
        self.reorder_cache(torch.arange(len(self._batch.requests)).repeat_interleave(repeats))

    def activate_past_recording(self, **options: Any) -> None:
        """Prepares for draft tokens, which `crop` may take back. transformers calls this before it drafts."""
        super().activate_past_recording(**options)
        self._batch.expect_drafts()

    def crop(self, tokens_to_remove: int) -> None:
        """Drops each sequence's last tokens.

        Args:
            tokens_to_remove: Minus the number to drop. A positive number is the length to keep, as in older releases
                of transformers.

        Raises:
            HalError: If a window or a chunk has already dropped keys that the shorter sequence needs.
        """
        self._batch.abandon()
        count, before = int(tokens_to_remove), self._batch.length
        length = min(count, before) if count > 0 else max(before + count, 0)
        if length < before:
            self._batch.truncate(length, lambda: self._crop_state(length - before))
        elif self._batch.requests:
            self._crop_state(0)

    def reset(self) -> None:
        """Empties the cache, and keeps its pool for the next batch."""
        self._batch.clear()
        self.layers = DynamicCache(config=self._config).layers

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Returns a cache in the same pool that shares the blocks so far. Run the copies one at a time."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), layers=copy.deepcopy(self.layers, memo), _batch=self._batch.forked())
        return twin

    def _recurrent_layers(self) -> list[Any]:
        """A hybrid's state stays in transformers' own layers. The others hold nothing."""
        return [layer for layer in self.layers if isinstance(layer, LinearAttentionCacheLayerMixin)]

    def _crop_state(self, change: int) -> None:
        for layer in self._recurrent_layers():
            if change or layer.record_past:
                LinearAttentionLayer.crop(layer, change)
