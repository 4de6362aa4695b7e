"""The pool as a transformers Cache."""

import copy
import threading
import weakref
from collections.abc import Hashable
from typing import Any, Self

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin, LinearAttentionLayer

from hal._backend.backend import Backend
from hal._cache.cache import KVCache
from hal._cache.policy import Eviction
from hal._core.errors import HalError, UnsupportedError
from hal._core.meta import Capacity
from hal.hf._call import IMPLEMENTATION, USUAL_OPTIONS, Call
from hal.hf._hooks import HookedModel
from hal.hf._lazy_mask import Visibility, formula_of
from hal.hf._padded import PaddedStep, Tensors, other_mask, require_same_rule
from hal.hf._proof import prepare
from hal.hf._recipe import CacheOptions, Format, Recipe

_MOST_DRAFTS = 256
_SMALLEST_DEFAULT_POOL = 64 << 20

_recipes: weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, Recipe]] = weakref.WeakKeyDictionary()
"""Each model's last recipe, and what it was made from, so that a cache for each request costs no proof."""


class _Running(threading.local):
    cache: "weakref.ref[PagedCache] | None" = None
    """transformers hands attention no cache, so the one that it last updated in this thread is noted here."""


running = _Running()


def forget_running() -> None:
    """Ends the step of a forward pass that failed."""
    if running.cache is not None and (cache := running.cache()) is not None:
        cache.abandon()


class PagedCache(Cache):  # type: ignore[misc]
    """A transformers Cache in a kv-hal pool, for a causal model with attn_implementation="kv_hal".

    It takes `Engine`'s options for the pool. Padding is not stored, and beams and copies share their blocks.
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
        self._recipe, self._config, self._memory = _recipes[hooked.model][1], hooked.config, memory
        if any(attention.top_k for _, attention in self._recipe.specs):
            raise UnsupportedError(
                "PagedCache does not hold a sparse indexer's keys. Leave the cache out, or use hal.hf.Engine."
            )
        if self._recipe.eviction is not None and self._recipe.eviction.when == "manual":
            raise HalError("With when='manual' nothing would evict here. Use 'prompt' or 'continual'.")
        super().__init__(layers=DynamicCache(config=self._config).layers)
        self._max_truncate = max_truncate
        self._pool = None if memory is None else self._new_pool(1)
        self._requests: list[Hashable] = []
        self._dropped: list[Hashable] = []
        """The requests of copies that no longer exist. Copies share this list."""
        self._length = 0
        """Tokens so far, padding included."""
        self._kept: torch.Tensor | None = None
        """bool [batch, length]: those that are not padding. None is all of them."""
        self._step: PaddedStep | None = None
        self._calls = 0
        self._updated: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def pool(self) -> KVCache:
        """For `stats()`. Without `memory` it is made for the first batch, with room for the model's whole context."""
        if self._pool is None:
            raise HalError("A PagedCache without memory= has no pool until the model has run.")
        return self._pool

    # What transformers asks.

    @property
    def is_initialized(self) -> bool:
        return bool(self._requests)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives back the new tokens alone. They are stored by the attention call that follows."""
        unattended, self._updated = self._updated, (key, value)
        # Reading a config is slow, so only a step's first layer does.
        attends = self._step is not None or getattr(self._config, "_attn_implementation", None) == IMPLEMENTATION
        if unattended is not None or not attends:
            self.abandon()
            raise HalError(
                "PagedCache needs kv-hal's attention, and the model that it was made for. "
                f"Call model.set_attn_implementation({IMPLEMENTATION!r})."
            )
        running.cache = weakref.ref(self)
        return key, value

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.abandon()
        if not self._requests:
            return
        parents = [self._requests[index] for index in beam_idx.tolist()]
        children = [self._fork(parent) if parent in parents[:index] else parent for index, parent in enumerate(parents)]
        self._replace_requests(children)
        self._kept = None if self._kept is None else self._kept[beam_idx.to(self._kept.device)]
        for layer in self._recurrent_layers():
            LinearAttentionLayer.reorder_cache(layer, beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._requests:
            self.reorder_cache(torch.arange(len(self._requests))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._requests)).repeat_interleave(repeats))

    def activate_past_recording(self, **options: Any) -> None:
        """transformers calls it before it drafts tokens, which `crop` may take back."""
        super().activate_past_recording(**options)
        forgets = any(attention.window or attention.chunk for _, attention in self._recipe.specs)
        if forgets and not self._max_truncate and not self._requests:
            self._max_truncate = _MOST_DRAFTS
            self._pool, self._dropped = None if self._memory is None else self._new_pool(1), []

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last -n tokens. A positive number is the length to keep, as in older transformers."""
        self.abandon()
        count = int(tokens_to_remove)
        length = min(count, self._length) if count > 0 else max(self._length + count, 0)
        if length < self._length:
            kept = None if self._kept is None else self._kept[:, :length]
            lengths = [length] * len(self._requests) if kept is None else kept.sum(1).tolist()
            shorter = [self._fork(request) for request in self._requests]  # so that a refusal changes nothing
            try:
                for request, own_length in zip(shorter, lengths, strict=True):
                    self.pool.truncate(request, own_length)
                self._crop_state(length - self._length)
            except BaseException:
                self._dropped.extend(shorter)
                raise
            self._replace_requests(shorter)
            self._length, self._kept = length, kept
        elif self._requests:
            self._crop_state(0)

    def reset(self) -> None:
        self.abandon()
        self._replace_requests([])
        self._length, self._kept = 0, None
        self.layers = DynamicCache(config=self._config).layers

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy lives in the same pool, and shares the blocks so far."""
        self.abandon()
        own = {
            "layers": copy.deepcopy(self.layers, memo),
            "_requests": [self._fork(request) for request in self._requests],
            "_dropped": [] if self._pool is None else self._dropped,
        }
        twin = object.__new__(type(self))
        twin.__dict__ = vars(self) | own
        return twin

    def __del__(self) -> None:
        # This may run in the middle of another copy's step, so the blocks are only freed when the next one starts.
        if getattr(self, "_requests", None):
            self._dropped.extend(self._requests)

    # What kv-hal's attention asks.

    def serves(self, module: torch.nn.Module) -> bool:
        """Whether the module's call of attention is part of a forward pass over this cache."""
        if self._updated is not None:
            return True
        # A layer that reads an earlier layer's keys does not call `update`.
        return self._step is not None and module is self._recipe.found.layers[self._calls].module

    def abandon(self) -> None:
        """Forgets a forward pass that did not reach its last layer."""
        step, self._step = self._step, None
        self._calls, self._updated, running.cache = 0, None, None
        if step is not None:
            step.abandon()

    def attend(self, call: Call) -> torch.Tensor:
        try:
            return self._attend_next(call)
        except BaseException:
            self.abandon()
            raise

    def _attend_next(self, call: Call) -> torch.Tensor:
        layers, updated, self._updated = self._recipe.found.layers, self._updated, None
        layer = layers[self._calls]
        if call.module is not layer.module or (not USUAL_OPTIONS.issuperset(call.options) and call.unknown_option()):
            raise UnsupportedError("The model's attention calls differ from those that were proved. Make a new cache.")
        (batch, _, queries, _), tokens = call.q.shape, call.key.shape[2]
        visibility = formula_of(call.mask, batch, queries, self._length + tokens)
        if visibility is None:
            raise other_mask()
        require_same_rule(visibility, layer.attention)
        # A layer that stores nothing may leave out the queries whose logits are not wanted.
        q = call.q if queries == tokens else torch.nn.functional.pad(call.q, (0, 0, tokens - queries, 0))
        # An MLA layer hands the cache its latent and its rotary part, and attention their expansion.
        key = torch.cat(updated, -1) if layer.cache.latent_dim and updated is not None else call.key
        tensors = q, key, call.value
        if self._step is None:
            self._step = self._begin_step(visibility, tensors)
        out = self._step.attend(layer, tensors, call.options.get("s_aux"))
        self._calls += 1
        if self._calls == len(layers):
            self._step.commit()
            self._requests, self._step = self._step.requests, None
            self._length, self._kept = self._length + tokens, visibility.kept
            self.abandon()
        return out if queries == tokens else out[:, -queries:].contiguous()

    def _begin_step(self, visibility: Visibility, tensors: Tensors) -> PaddedStep:
        batch, _, length = visibility.shape
        if self._requests and batch != len(self._requests):
            raise HalError(
                f"The cache holds {len(self._requests)} sequences, not {batch}. Call reset(), or make another."
            )
        kept = visibility.kept
        if self._length and not _same_padding(None if kept is None else kept[:, : self._length], self._kept):
            raise HalError("attention_mask differs from that of the tokens in the cache. Extend the earlier one.")
        self._recipe.found.require_length(length if kept is None else int(kept.sum(1).max()))
        self._pool = self._pool or self._new_pool(batch)
        while self._dropped:
            self._pool.free(self._dropped.pop())
        requests = self._requests or [object() for _ in range(batch)]
        now = None if kept is None or kept[:, self._length :].all() else kept[:, self._length :]
        return PaddedStep(self._pool, requests, now, tensors, self._recipe.eviction)

    def _new_pool(self, sequences: int) -> KVCache:
        memory = self._memory
        if memory is None:
            context = getattr(self._config, "max_position_embeddings", None) or 1
            whole = self._recipe.memory_for([max(context, 1)] * sequences)
            memory = self._recipe.spare_memory(max(whole, _SMALLEST_DEFAULT_POOL))
        arguments = self._recipe.arguments(memory)
        arguments.update(max_truncate=self._max_truncate, states=None)  # state stays in transformers' own layers
        return KVCache(**arguments)

    def _fork(self, parent: Hashable) -> Hashable:
        child = object()
        self.pool.fork(parent, child)
        return child

    def _replace_requests(self, requests: list[Hashable]) -> None:
        dropped, self._requests = set(self._requests) - set(requests), requests
        for request in dropped:
            self.pool.free(request)

    def _recurrent_layers(self) -> list[Any]:
        """A hybrid's state stays in transformers' own layers. The others hold nothing."""
        return [layer for layer in self.layers if isinstance(layer, LinearAttentionCacheLayerMixin)]

    def _crop_state(self, change: int) -> None:
        for layer in self._recurrent_layers():
            if change or layer.record_past:
                LinearAttentionLayer.crop(layer, change)


def _same_padding(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return all(each is None or bool(each.all()) for each in (one, other))
    return one.equal(other)
