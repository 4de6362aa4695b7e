"""A step as the engine holds it."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from hal._backend.plan import Plan
from hal._cache import compiled
from hal._cache.copies import index_on
from hal._cache.state import State
from hal._cache.steps.commit import commit
from hal._cache.steps.opened import OpenStep
from hal._cache.steps.trees import ByRequest
from hal._cache.storage import as_words
from hal._core import values
from hal._core.errors import HalError
from hal._core.fields import Field
from hal._core.tensors import require_tensor
from hal._core.tracing import untraced


class _WatchedExit:
    """Lets the pool notice that a `with` block has ended, even if Ctrl-C prevented the call to `__exit__`.

    Each lookup makes a new callable that only the `with` statement holds. The step keeps a weak reference to it.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, step: object, _: type) -> Callable[..., None]:
        if step is None:
            return self._method
        call = partial(self._method, step)
        vars(step)["_exit_call"] = weakref.ref(call)
        return call


class CacheStep(compiled.CompiledStep):
    """One forward pass over the pool, with the blocks that `KVCache.step` reserved for it.

    A `with` block commits the step, or abandons it if the block raises. In every tensor, the requests' tokens lie back
    to back in the order of `requests`. Slots and plans are valid until the step ends. Several threads may share a step,
    and each call waits for the one before.
    """

    requests: tuple[Hashable, ...]
    """The requests' ids, in the order of the batch."""
    q_lens: tuple[int, ...]
    """How many tokens each request has in this step."""
    positions: torch.Tensor
    """Each token's position, as int64 `[tokens]` on the device. Evicted tokens still count."""

    def __init__(self, _step: OpenStep) -> None:
        super().__init__(_step.pool.geometry.specs)
        self._step, self._pool, self._lock = _step, _step.pool, threading.RLock()
        self._exit_call: weakref.ref[object] | None = None
        self.requests, self.q_lens, self.positions = _step.batch.requests, _step.batch.q_lens, _step.positions

    @property
    def slots(self) -> tuple[torch.Tensor, ...]:
        """For each layer, the tokens' slots: int64 `[tokens]`, or `[tokens, kv_heads]` with per-head paging.

        Reading this waits for any background restore.
        """
        self._step.wait_for_restores()
        return tuple(work.slots for work in self._step.work)

    @property
    def plans(self) -> tuple[Plan, ...]:
        """Each layer's plan. Reading this waits for any background restore."""
        self._step.wait_for_restores()
        return tuple(work.plan for work in self._step.work)

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None = None,
        *,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
        indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Writes one layer's new keys and values, and computes its attention. It also gathers the scores for eviction.

        Args:
            layer: The layer's index.
            q: `[tokens, heads, head_dim]`.
            key: `[tokens, kv_heads, head_dim]`. None writes nothing, as when a layer reads another layer's cache.
            value: `[tokens, kv_heads, value_dim]`. It is None for MLA, and if `key` is None.
            sinks: `[heads]`, if the layer's `AttentionSpec` has `sinks`.
            alibi_slopes: `[heads]`, if it has `alibi`.
            out: A tensor to put the result in.
            mask: `[tokens, heads or 1, width]`, if the spec has `mask`.
            indices: `[tokens, top_k]`, if it has `top_k`.

        Returns:
            `[tokens, heads, value_dim]` in the dtype of `q`.

        Raises:
            HalError: If the step has ended, or a tensor is missing or does not fit the layer.
        """
        if is_dynamo_compiling():
            return compiled.attend(self, layer, q, key, value, out, (sinks, alibi_slopes, mask, indices))
        with self._lock:
            step, layer = self._step, self._loaded_layer(layer)
            cache, (slots, plan, tree_mask) = self._pool.storage.layers[layer], step.work[layer]
            if tree_mask is not None:
                if mask is not None:
                    raise HalError("A step with draft trees makes its own mask. Drop mask.")
                mask = tree_mask
            options = {}
            if not (sinks is alibi_slopes is out is mask is indices is None):  # an old plugin's `run` lacks some
                given = {"sinks": sinks, "alibi_slopes": alibi_slopes, "out": out, "mask": mask, "indices": indices}
                options = {name: tensor for name, tensor in given.items() if tensor is not None}
            step.unfinished_layers.add(layer)
            if key is not None:
                self._pool.backend.write(cache, key, value, slots)
            elif value is not None:
                raise HalError("value was passed without key. Pass both, or neither to attend without writing.")
            result = step.scores.run(layer, plan, q, cache, options)
            step.unfinished_layers.remove(layer)
            for notify in step.on_layer:
                notify(layer)
            return result

    @untraced("a field")
    def write_field(self, layer: int, name: str, data: torch.Tensor) -> None:
        """Stores this step's data in one of a layer's `token_fields`. Call it before the layer is attended.

        Args:
            layer: The layer's index.
            name: The field's name.
            data: `[tokens, *field.shape]` in the field's dtype.

        Raises:
            HalError: If the step has ended, the layer has no such field, or `data` does not fit it.
        """
        with self._lock:
            layer = self._loaded_layer(layer)
            field, by_slot = self._token_field(layer, name)
            data = require_tensor(name, data, (len(self.positions), *field.shape), (field.dtype,), by_slot.device)
            as_words(by_slot)[self._step.work[layer].slots] = as_words(data.detach())

    @untraced("a field's copy")
    def read_field(self, layer: int, name: str, request: Hashable) -> torch.Tensor:
        """Copies one of a layer's `token_fields` for all of a request's tokens, including this step's.

        Args:
            layer: The layer's index.
            name: The field's name.
            request: One of the step's requests.

        Returns:
            `[length, *field.shape]`. It is zero for tokens whose blocks a window or a chunk has freed.

        Raises:
            HalError: If the step has ended, the layer has no such field, or the request is not in the step.
        """
        with self._lock:
            step, geometry, layer = self._step, self._pool.geometry, self._loaded_layer(layer)
            (field, by_slot), place = self._token_field(layer, name), step.batch.place_of(request)
            lists, lanes = step.lists_of(place), np.asarray(geometry.lanes[layer])
            first = self._pool.first_entries(step.batch.sequences[place], lists)[lanes]
            slots = geometry.slots(lists, lanes, first, step.reserved.kv_lens[place, lanes])[0]
            data = as_words(by_slot).index_select(0, index_on(slots.clip(0), by_slot.device))
            data[: first[0]] = 0
            return data.view(field.dtype)

    @untraced("a state's copy")
    def get_state(self, layer: int, request: Hashable) -> State:
        """Copies a request's recurrent state as it was before this step.

        Args:
            layer: An index into the pool's `states`.
            request: One of the step's requests.

        Returns:
            A tensor for each field's name. They are zero if the request has no tokens yet.

        Raises:
            HalError: If the step has ended, there is no such recurrent layer, or the request is not in the step.
        """
        with self._lock:
            step, layer = self._step, self._state_layer(layer)
            sequence = step.batch.sequences[step.batch.place_of(request)]
            step.wait_for_restores(0)
            return self._pool.state.read(self._pool.state.pages(self._pool.table[sequence], sequence.length), layer)

    def state_stops(self, request: Hashable) -> tuple[int, ...]:
        """Returns the points in this step at which the pool wants a request's recurrent state.

        Each is a count of the request's tokens in this step, and they ascend. The last is the end of the step, and is
        required. The others are optional, and make `truncate` and prefix hits possible.

        Raises:
            HalError: If the step has ended, the pool has no `states`, or the request is not in the step.
        """
        self._state_layer(0)
        states = self._step.states[self._step.batch.place_of(request)]
        return tuple(length - states.start for length in states.stops)

    @untraced("a state's copy")
    def set_state(
        self, layer: int, request: Hashable, state: Mapping[str, torch.Tensor], tokens: int | None = None
    ) -> None:
        """Takes a copy of a request's new recurrent state, which the commit will store.

        Args:
            layer: An index into the pool's `states`.
            request: One of the step's requests.
            state: A tensor for each field's name, with that field's shape and dtype.
            tokens: The one of `state_stops` at which the model had this state. By default it is the end of the step.

        Raises:
            HalError: If the step has ended, `tokens` is not a stop, or `state` does not match the layer's fields.
        """
        with self._lock:
            layer, states = self._state_layer(layer), self._step.states[self._step.batch.place_of(request)]
            states.give(layer, state, states.end if tokens is None else states.start + values.integer("tokens", tokens))

    def commit(self, accepted: ByRequest | None = None) -> None:
        """Ends the step, and counts its tokens as stored.

        Full blocks become prefixes, blocks behind a window or a chunk are freed, and due evictions are carried out.

        Args:
            accepted: For each request with a draft tree, the indices of the tokens to keep, from a root downwards.

        Raises:
            HalError: If the step has ended, `accepted` is not a path in each tree, or a layer's state or eviction
                scores are missing. The step is then abandoned.
        """
        with self._lock:
            try:
                self._pool.run(commit, self._step, accepted)
            except BaseException:
                self.abandon()
                raise

    def abandon(self) -> None:
        """Gives the step's blocks back, and leaves every request as it was. It does nothing once the step has ended."""
        with self._lock:
            self._pool.run(lambda _: self._step.abandon())

    def __enter__(self) -> Self:
        try:
            self._step.require_open()
            if (call := self._exit_call) is not None and call() is not None:
                self._pool.run(lambda _: self._step.lease_to(call))
            return self
        except KeyboardInterrupt:
            self.abandon()
            raise

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is not None:
            self.abandon()
        elif self._step.is_open or self._step.taken_away:
            self.commit()

    if not TYPE_CHECKING:
        __exit__ = _WatchedExit(__exit__)

    def _loaded_layer(self, layer: int) -> int:
        step = self._step
        if not (step.is_open and type(layer) is int and 0 <= layer < len(step.work)):
            step.require_open()
            layer = values.integer("layer", layer, least=0, most=len(step.work) - 1)
        if step.loadings:
            step.wait_for_restores(layer)
        return layer

    def _state_layer(self, layer: int) -> int:
        self._step.require_open()
        if not (states := self._pool.geometry.states):
            raise HalError("This cache has no recurrent state. Declare it with KVCache(states=...).")
        return values.integer("layer", layer, least=0, most=len(states) - 1)

    def _token_field(self, layer: int, name: str) -> tuple[Field, torch.Tensor]:
        for field in self._pool.geometry.token_fields[layer]:
            if field.name == name:
                return field, self._pool.storage.by_slot(layer, [field])[0]
        raise HalError(f"Layer {layer} has no field {values.show(name)}. Declare it with KVCache(token_fields=...).")
