"""The sequences of a `PagedCache`, and the attention of a forward pass over them."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self

import torch

from hal._cache.cache import KVCache
from hal._core.errors import HalError, UnsupportedError
from hal.hf._call import IMPLEMENTATION, USUAL_OPTIONS, Call
from hal.hf._lazy_mask import Visibility, formula_of
from hal.hf._padded import PaddedStep, Tensors, other_mask, require_same_rule
from hal.hf._recipe import Recipe

_MOST_DRAFTS = 256
_SMALLEST_DEFAULT_POOL = 64 << 20


class _Running(threading.local):
    batch: "weakref.ref[PagedBatch] | None" = None
    """transformers does not pass its cache to attention, so the one that this thread last updated is noted here."""


running = _Running()


def forget_running() -> None:
    """Ends the step of a forward pass that failed."""
    if running.batch is not None and (batch := running.batch()) is not None:
        batch.abandon()


class PagedBatch:
    """A padded batch, each of whose sequences is a request in the pool."""

    def __init__(self, recipe: Recipe, config: Any, memory: int | str | None) -> None:
        self._recipe, self._config, self._memory = recipe, config, memory
        self._max_truncate = recipe.options.max_truncate
        self._pool = None if memory is None else self._new_pool(1)
        self.requests: list[Hashable] = []
        self._dropped: list[Hashable] = []
        """The requests of copies that no longer exist. Copies share this list."""
        self.length = 0
        """The number of tokens so far, padding included."""
        self._kept: torch.Tensor | None = None
        """bool [batch, length]: the tokens that are not padding. It is None if there is no padding."""
        self._step: PaddedStep | None = None
        self._calls = 0
        """How many layers the open step has attended."""
        self._updated: tuple[torch.Tensor, torch.Tensor] | None = None

    def __del__(self) -> None:
        # This may run in the middle of another copy's step, so the blocks are only freed when the next one starts.
        if getattr(self, "requests", None):
            self._dropped.extend(self.requests)

    @property
    def pool(self) -> KVCache:
        if self._pool is None:
            raise HalError("A PagedCache without memory= has no pool until the model has run.")
        return self._pool

    # Between forward passes.

    def select(self, indices: torch.Tensor) -> None:
        """Keeps the sequences at these indices, in this order. One that is named twice is forked."""
        self.abandon()
        parents = [self.requests[index] for index in indices.tolist()]
        children = [self._fork(parent) if parent in parents[:index] else parent for index, parent in enumerate(parents)]
        self._replace_requests(children)
        self._kept = None if self._kept is None else self._kept[indices.to(self._kept.device)]

    def expect_drafts(self) -> None:
        """Makes an empty batch's windows and chunks keep more tokens, so that drafts can be taken back."""
        forgets = any(attention.window or attention.chunk for _, attention in self._recipe.specs)
        if forgets and not self._max_truncate and not self.requests:
            self._max_truncate = _MOST_DRAFTS
            self._pool, self._dropped = None if self._memory is None else self._new_pool(1), []

    def truncate(self, length: int, truncate_state: Callable[[], None]) -> None:
        """Keeps the first `length` tokens. If the pool or `truncate_state` refuses, nothing changes."""
        kept = None if self._kept is None else self._kept[:, :length]
        lengths = [length] * len(self.requests) if kept is None else kept.sum(1).tolist()
        shorter = [self._fork(request) for request in self.requests]
        try:
            for request, own_length in zip(shorter, lengths, strict=True):
                self.pool.truncate(request, own_length)
            truncate_state()
        except BaseException:
            self._dropped.extend(shorter)
            raise
        self._replace_requests(shorter)
        self.length, self._kept = length, kept

    def clear(self) -> None:
        self.abandon()
        self._replace_requests([])
        self.length, self._kept = 0, None

    def forked(self) -> Self:
        """A copy that lives in the same pool, and shares the blocks so far."""
        self.abandon()
        requests = [self._fork(request) for request in self.requests]
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), requests=requests, _dropped=[] if self._pool is None else self._dropped)
        return twin

    # In a forward pass.

    def update(self, key: torch.Tensor, value: torch.Tensor) -> None:
        """Notes a layer's new keys and values, which the call of attention that follows will store."""
        unattended, self._updated = self._updated, (key, value)
        # Reading a config is slow, so only a step's first layer does.
        attends = self._step is not None or getattr(self._config, "_attn_implementation", None) == IMPLEMENTATION
        if unattended is not None or not attends:
            self.abandon()
            raise HalError(
                "PagedCache needs kv-hal's attention, and the model that it was made for. "
                f"Call model.set_attn_implementation({IMPLEMENTATION!r})."
            )
        running.batch = weakref.ref(self)

    def serves(self, module: torch.nn.Module) -> bool:
        """Whether the module's call of attention is part of a forward pass over this batch."""
        if self._updated is not None:
            return True
        # A layer that reads an earlier layer's keys does not call `update`.
        return self._step is not None and module is self._recipe.found.layers[self._calls].module

    def attend(self, call: Call) -> torch.Tensor:
        """Gives [batch, queries, heads, value_dim]. The first layer opens a step, and the last one commits it."""
        try:
            return self._attend_next(call)
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Forgets a forward pass that did not reach its last layer."""
        step, self._step = self._step, None
        self._calls, self._updated, running.batch = 0, None, None
        if step is not None:
            step.abandon()

    def _attend_next(self, call: Call) -> torch.Tensor:
        layers, updated, self._updated = self._recipe.found.layers, self._updated, None
        layer = layers[self._calls]
        if call.module is not layer.module or (not USUAL_OPTIONS.issuperset(call.options) and call.unknown_option()):
            raise UnsupportedError("The model's attention calls differ from those that were checked. Make a new cache.")
        (batch, _, queries, _), tokens = call.q.shape, call.key.shape[2]
        visibility = formula_of(call.mask, batch, queries, self.length + tokens)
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
            self.requests, self._step = self._step.requests, None
            self.length, self._kept = self.length + tokens, visibility.kept
            self.abandon()
        return out if queries == tokens else out[:, -queries:].contiguous()

    def _begin_step(self, visibility: Visibility, tensors: Tensors) -> PaddedStep:
        batch, _, length = visibility.shape
        if self.requests and batch != len(self.requests):
            raise HalError(
                f"The cache holds {len(self.requests)} sequences, not {batch}. Call reset(), or make another."
            )
        kept = visibility.kept
        if self.length and not _same_padding(None if kept is None else kept[:, : self.length], self._kept):
            raise HalError("attention_mask differs from that of the tokens in the cache. Extend the earlier one.")
        self._recipe.found.require_length(length if kept is None else int(kept.sum(1).max()))
        self._pool = self._pool or self._new_pool(batch)
        while self._dropped:
            self._pool.free(self._dropped.pop())
        requests = self.requests or [object() for _ in range(batch)]
        now = None if kept is None or kept[:, self.length :].all() else kept[:, self.length :]
        return PaddedStep(self._pool, requests, now, tensors, self._recipe.eviction, is_first=not self.requests)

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
        dropped, self.requests = set(self.requests) - set(requests), requests
        for request in dropped:
            self.pool.free(request)


def _same_padding(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return all(each is None or bool(each.all()) for each in (one, other))
    return one.equal(other)
