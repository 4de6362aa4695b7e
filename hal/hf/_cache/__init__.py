"""The pool as a transformers Cache."""

import copy
import weakref
from functools import partial
from typing import Any, Self

import torch
from torch.compiler import is_dynamo_compiling
from transformers import Cache, DynamicCache, cache_utils
from transformers.cache_utils import LinearAttentionCacheLayerMixin, LinearAttentionLayer

from hal._backend.backend import Backend
from hal._cache.cache import KVCache
from hal._cache.eviction import Eviction
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.meta import Capacity
from hal._core.tracing import untraced
from hal.hf._attention.call import IMPLEMENTATION
from hal.hf._cache import saving
from hal.hf._cache.batch import PagedBatch, SharedPool
from hal.hf._cache.config import CacheOptions, PoolConfig
from hal.hf._cache.validation import prepare
from hal.hf._inspect import inspect_model
from hal.hf._inspect.runner import ModelRunner
from hal.hf._inspect.sparse import Stream

_pool_configs: weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, PoolConfig]] = weakref.WeakKeyDictionary()
"""Each model's last pool config and what it was made from, so that a new cache need not check the model again."""


class PagedCache(Cache):  # type: ignore[misc]
    """A transformers `Cache` in a kv-hal pool, for a causal model with `attn_implementation="kv_hal"`.

    Pass it to `model.generate`. Padding is not stored, and beams share their common blocks. `copy.deepcopy(cache)`
    gives a cache in the same pool that shares the blocks so far. Copies may run in several threads, and their forward
    passes take turns. A cache that is loaded from `torch.save` or pickle gets a pool of its own. If
    typing_extensions, packaging, einops or kernels has since moved into or out of site-packages, it may take its model
    for another one, and raise.

    The model is checked as by `Engine`, but not again for a further cache with the same options. A hybrid's recurrent
    state and a compressor's unfinished groups stay in transformers' own tensors. A causal mask, with padding and the
    model's own window or chunk, is served in the pool. For any other, a step attends over a copy of the earlier keys.

    Eviction with `when="prompt"` follows each prompt, including a later turn. `prefill_chunk_size` changes nothing,
    unless the pool is too small for the whole prompt. Each chunk is then evicted from before the prompt's end is seen,
    which costs quality, and so is each chunk that you run yourself. After drafts, or a later turn of at most `queries`
    tokens, eviction waits until `crop` cannot need them. Tokens that are generated one by one score no keys. Scores lie
    in the blocks, so beams and copies share blocks until one runs a further prompt or drafts. With `when="continual"`
    every step scores keys, and nothing is shared.

    With prompt lookup or assisted decoding, windows keep 256 more tokens so that drafts can be taken back. The cache
    moves to a new pool for that, which it refuses while a copy shares the old one. Pass `max_truncate` in that case, or
    if drafts are longer.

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
        UnsupportedError: If `Engine` would refuse the model or the options, or the model has an indexer
            whose choice is not `select`'s.
        HalError: If an option has a wrong value.
    """

    __module__ = "hal.hf"  # pickles name the class, and must outlive this file's path
    layers: list[Any]
    """transformers' own layers, which hold only a hybrid's recurrent state and a compressor's unfinished groups."""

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
        options, runner = CacheOptions.among(locals()), ModelRunner(model)
        parts = [(id(module), repr(getattr(module, "scaling", None))) for module in runner.modules]
        loaded = runner.model.dtype, runner.device, runner.model.name_or_path
        made_from = options, loaded, parts, runner.config.to_dict()
        if _pool_configs.get(runner.model, (None,))[0] != made_from:
            _pool_configs[runner.model] = made_from, prepare(runner, options)
        pool_config = _pool_configs[runner.model][1]
        if any(layer.attention.top_k for layer in pool_config.info.layers) and not any(
            layer.sparse for layer in pool_config.info.layers
        ):
            raise UnsupportedError(
                "This model's indexer must choose by its own code. Leave the cache out, or use hal.hf.Engine."
            )
        if pool_config.eviction is not None and pool_config.eviction.when == "manual":
            raise HalError("With when='manual' nothing would evict here. Use 'prompt' or 'continual'.")
        own = DynamicCache(config=runner.config).layers
        # A window's layer could not be cropped without its keys.
        super().__init__(layers=[cache_utils.DynamicCompressedLayer() if _has_tails(each) else each for each in own])
        arguments = pool_config.arguments | {"memory": memory, "states": None}  # state stays in `layers`
        context = max(getattr(runner.config, "max_position_embeddings", None) or 1, 1)
        self._batch = PagedBatch(SharedPool(arguments, context), pool_config.eviction)
        self._batch.info, self._backend_name = pool_config.info, backend if isinstance(backend, str) else None
        self._model: Any = runner.model
        """A cache that was loaded has only the model's name, until the model calls it."""
        self._config, self._empty_layers = runner.config, copy.deepcopy(self.layers)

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

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes a layer's new tokens, which the call of attention that follows will store. The model calls this.

        Args:
            key_states: `[batch, kv_heads, new_tokens, head_dim]`.
            value_states: `[batch, kv_heads, new_tokens, value_dim]`.
            layer_idx: The layer's index.

        Returns:
            The same two tensors. The earlier tokens stay in the pool.

        Raises:
            HalError: If the model does not use kv-hal's attention, or is not the one that the cache was made for.
        """
        if is_dynamo_compiling():
            return torch.compiler.disable(PagedCache.update)(self, key_states, value_states, layer_idx)  # type: ignore[no-any-return]
        if self._batch.running_pass is None and isinstance(self._model, tuple):
            runner = saving.calling_model(self._model)
            self._batch.info = inspect_model(runner)
            if not any(attention.chunk for _, attention in self._batch.shared.arguments["layers"]):
                self._batch.info.keep_to_first_chunk()
            self._model, self._config = runner.model, runner.config
        # Reading a config is slow, so only a step's first layer does.
        if not self._batch.update(key_states, value_states) or not (
            self._batch.running_pass or getattr(self._config, "_attn_implementation", None) == IMPLEMENTATION
        ):
            self._batch.abandon()
            raise HalError(
                "PagedCache needs kv-hal's attention, and the model that it was made for. "
                f"Call model.set_attn_implementation({IMPLEMENTATION!r})."
            )
        return key_states, value_states

    @untraced("a cache's update")
    def update_compressed_states(
        self,
        states: torch.Tensor,
        layer_idx: int,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Takes an indexer's new keys or a compressor's rows, and returns a stand-in for all. The model calls this."""
        stream = Stream(name, group_size, states.shape[2], states.dtype)
        stand_in = self._batch.note(stream, states, attention_mask, query_length)
        if tail is not None:
            arguments = states[..., :0], attention_mask, query_length, group_size, name, tail, groups
            self._batch.on_commit.append(partial(self.layers[layer_idx].update_compressed_states, *arguments))
        return stand_in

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
            for layer in filter(_has_tails, self.layers):
                layer.reorder_cache(beam_idx)
                layer.compression_history.clear()  # transformers leaves it in the old order

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Keeps only the sequences that `indices` selects, by number or as a bool mask `[batch]`."""
        if self._batch.requests:
            self.reorder_cache(torch.arange(len(self._batch.requests))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Replaces each sequence with `repeats` copies, which share its blocks."""
        self.reorder_cache(torch.arange(len(self._batch.requests)).repeat_interleave(repeats))

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Prepares for draft tokens, which `crop` may take back. transformers calls this before it drafts.

        Raises:
            UnsupportedError: If the model has windows, no `max_truncate` was given, and a copy shares the pool.
        """
        self._batch.expect_drafts()
        super().activate_past_recording(**kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        """Drops each sequence's last tokens.

        In a model with recurrent state or unfinished groups, it can drop only the tokens that have run since
        `activate_past_recording()` and the last `crop`.

        Args:
            tokens_to_remove: Minus the number to drop. A positive number is the length to keep, as in older releases
                of transformers.

        Raises:
            HalError: If a window, a chunk or an eviction has already dropped keys that the shorter sequence needs,
                or its recurrent state or unfinished groups were not recorded.
        """
        self._batch.abandon()
        count, before = int(tokens_to_remove), self._batch.length
        length = min(count, before) if count > 0 else max(before + count, 0)
        if length < before:
            self._batch.truncate(length, lambda: self._crop_state(length - before))
        elif self._batch.requests:
            self._crop_state(0)
        if self._batch.drafts:
            self._batch.evict_if_due(self._batch.requests)

    def reset(self) -> None:
        """Empties the cache, and keeps its pool for the next batch."""
        self._batch.clear()
        self.layers = copy.deepcopy(self._empty_layers)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Returns a cache in the same pool that shares the blocks so far."""
        twin = copy.copy(self)
        twin.__dict__.update(layers=copy.deepcopy(self.layers, memo), _batch=self._batch.forked())
        return twin

    def __copy__(self) -> Self:
        """Returns another name for the same sequences, as a shallow copy of any `Cache` is."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Returns the sequences, the options and the model's name. The rest of the pool is not saved."""
        model = self._model if isinstance(self._model, tuple) else saving.name_of(ModelRunner(self._model))
        own = {"model": model, "backend": self._backend_name, "states": self.layers, "empty": self._empty_layers}
        return saving.state_of(self._batch) | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Puts the saved sequences into a pool of their own."""
        self._batch = saving.batch_from(state)
        super().__init__(layers=state["states"])
        self._model, self._backend_name, self._empty_layers = state["model"], state["backend"], state["empty"]

    def _recurrent_layers(self) -> list[Any]:
        """A hybrid's state stays in transformers' own layers. The others hold nothing."""
        return [layer for layer in self.layers if isinstance(layer, LinearAttentionCacheLayerMixin)]

    def _crop_state(self, change: int) -> None:
        try:
            for layer in filter(_has_tails, self.layers):
                layer.crop(change)
            for layer in self._recurrent_layers():
                if change or layer.record_past:
                    LinearAttentionLayer.crop(layer, change)
        except RuntimeError as error:
            raise HalError(
                f"The model's state cannot go back by {-change} tokens ({summarise(error)}). "
                "Call activate_past_recording() before they run, and crop once after them."
            ) from error


def _has_tails(layer: object) -> bool:
    return hasattr(layer, "compression_tails")
