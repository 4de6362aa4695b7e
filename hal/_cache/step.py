"""One forward pass over the pool: reserving its pages, writing and attending, and the commit."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.compiler import is_dynamo_compiling

from hal._backend import traced
from hal._backend.plan import Plan
from hal._cache import compiled, phases, selection
from hal._cache.batch import Batch
from hal._cache.buffers import as_words
from hal._cache.groups.base import State
from hal._cache.groups.recurrent import Recurrent
from hal._cache.pool import Pool
from hal._cache.trees import ByRequest, Trees, is_empty
from hal._cache.unwritten import find_incomplete, scrub
from hal._core import values
from hal._core.errors import HalError
from hal._core.fields import Field
from hal._core.tensors import Indices, require_dense, require_tensor
from hal._core.tracing import HasHandle, untraced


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


class CacheStep(HasHandle):
    """One forward pass over the pool, with the blocks that `KVCache.step` reserved for it.

    A `with` block commits the step, or abandons it if the block raises. Without `with`, call `commit` or `abandon`. A
    step that is dropped without either is abandoned.

    In every tensor, the requests' tokens lie back to back in the order of `requests`. Slots and plans are valid until
    the step ends. Several threads may share a step, and each call waits for the one before.
    """

    requests: tuple[Hashable, ...]
    """The requests' ids, in the order of the batch."""
    q_lens: tuple[int, ...]
    """How many tokens each request has in this step."""
    positions: torch.Tensor
    """Each token's position, as int64 `[tokens]` on the device. Evicted tokens still count."""

    _batch: Batch
    _exit_call: "weakref.ref[object] | None" = None
    _trees: Trees | None = None

    def __init__(self, _pool: Pool, _given: object, _parents: object, _key_ranges: "Indices | None") -> None:
        self.take_handle()
        self._pool, self._lock = _pool, threading.RLock()
        self._value_dims, self._top_ks = _pool.geometry.value_dims, _pool.geometry.top_ks
        self._query_dtypes, self._layers = _pool.geometry.query_dtypes, _pool.planner.layers
        try:
            _pool.run(self._open, _given, _parents, _key_ranges)
            for watch in tuple(_pool.on_step):
                watch(self._batch)
        except BaseException:
            if hasattr(self, "_batch"):  # the traceback may keep this object alive, and so the step open
                self.abandon()
            raise

    def _open(self, pool: Pool, given: object, parents: object, key_ranges: "Indices | None") -> None:
        if pool.batch is not None and pool.step_goes_on():
            raise HalError("The last step is still open. Commit or abandon it, or use `with cache.step(...) as step`.")
        last, pool.last = pool.last, None
        self._batch = batch = Batch(pool.requests, given, last)
        phases.reserve(pool, batch)
        owners, offsets = batch.by_token()
        positions = batch.starts[owners] + offsets
        if not is_empty(parents):
            self._trees = Trees(pool.geometry, batch, parents)
            positions = self._trees.positions
        self._work = pool.planner.plan(batch, positions, self._trees, key_ranges)
        self.requests, self.q_lens = batch.names, batch.q_lens
        self.positions = pool.planner.keep("positions", positions, 0)
        self._batch.loadings = [loading for index in batch.unsteady if (loading := batch.requests[index].loading)]
        batch.unwritten, batch.failed = pool.geometry.parts.copy(), set()
        if pool.planner.capacity is not None:  # a graph may write and attend without a call
            self._batch.wait_for_restores()
            scrub(self._pool, self._batch)
        elif pool.backend.capabilities.reads_whole_blocks:
            scrub(self._pool, self._batch)
        pool.open(batch, self)

    @property
    def slots(self) -> tuple[torch.Tensor, ...]:
        """For each layer, the tokens' slots: int64 `[tokens]`, or `[tokens, kv_heads]` with per-head paging.

        Reading this waits for any background restore.
        """
        self._hand_over()
        return tuple([self._work[index].slots for index in self._pool.planner.work_of])

    @property
    def plans(self) -> tuple[Plan, ...]:
        """Each layer's plan. Reading this waits for any background restore."""
        self._hand_over()
        return tuple([self._work[index].plan for index in self._pool.planner.work_of])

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
        return_lse: bool = False,
        q_scale: float | torch.Tensor | None = None,
    ) -> Any:
        """Writes one layer's new keys and values, and computes its attention. It also gathers the scores for eviction.

        Args:
            layer: The layer's index.
            q: `[tokens, heads, head_dim]`.
            key: `[tokens, kv_heads, head_dim]`. None writes nothing, as when a layer reads another layer's cache.
                A compressed layer takes a row only for each token that ends a group.
            value: `[tokens, kv_heads, value_dim]`. It is None for MLA, and if `key` is None.
            sinks: `[heads]`, if the layer's `AttentionSpec` has `sinks`.
            alibi_slopes: `[heads]`, if it has `alibi`.
            out: A tensor to put the result in.
            mask: `[tokens, heads or 1, width]`, if the spec has `mask`.
            indices: `[tokens, top_k]` or `[tokens, kv_heads, top_k]`, if it has `top_k`.
            return_lse: Whether to return each query's log-sum-exp too, for `merge_states`.
            q_scale: What fp8 queries are multiplied by. They and their output's dtype are as in `BasePlan.run`.

        Returns:
            `[tokens, heads, value_dim]` in the dtype of `q`, or with `return_lse` that and float32 `[tokens, heads]`.

        Raises:
            HalError: If the step has ended, or a tensor is missing or does not fit the layer.
        """
        if is_dynamo_compiling():
            outputs, options = (self._value_dims, self._query_dtypes), (sinks, alibi_slopes, mask, indices)
            return compiled.attend(
                self.compile_handle, *outputs, layer, q, key, value, out, return_lse, q_scale, options
            )
        with self._lock:
            batch, layer = self._batch, self._loaded_layer(layer)
            cache, group, index = self._layers[layer]
            slots, plan, tree_mask, _ = self._work[index]
            if tree_mask is not None:
                if mask is not None:
                    raise HalError("A step with draft trees makes its own mask. Drop mask.")
                mask = tree_mask
            batch.failed.add(layer)
            if key is None:
                self._without_rows(layer, value)
            run: Callable[..., Any] = plan.run if group.scored_queries is None else partial(group.attend, layer, plan)
            result = run(
                q,
                cache,
                write=None if key is None else (key, value, slots),
                out=out,
                return_lse=return_lse,
                sinks=sinks,
                alibi_slopes=alibi_slopes,
                mask=mask,
                indices=indices,
                q_scale=q_scale,
            )
            self._end_layer(layer, key is not None)
            return result

    def select(
        self,
        layer: int,
        q: torch.Tensor,
        weights: torch.Tensor,
        key: torch.Tensor | None = None,
        *,
        field: str | None = None,
    ) -> torch.Tensor:
        """Writes a sparse indexer's new keys, and gives each query its best `top_k` of them, as `Plan.select` does.

        The keys are a layer of their own, or a token field of the layer that attends. On a backend without `select`,
        they are copied out of the pool and scored in torch.

        Args:
            layer: The layer's index. Its `AttentionSpec` has `top_k`, and says which keys a query sees.
            q: The indexer's queries, `[tokens, heads, dim]`.
            weights: `[tokens, heads]`.
            key: The new index keys, `[entries, dim]`. None writes nothing.
            field: The one of the layer's `token_fields` that holds the index keys, for any number of heads. By default
                they are the layer's own keys.

        Returns:
            int32 `[tokens, top_k]`, with -1 for none.

        Raises:
            HalError: If the step has ended, the layer has no such keys, or a tensor does not fit them.
        """
        if is_dynamo_compiling():
            return compiled.select(self.compile_handle, self._top_ks, layer, q, weights, key, field)
        with self._lock:
            pool, batch, layer = self._pool, self._batch, self._loaded_layer(layer)
            if field is None:
                if key is not None and (key := require_dense("key", key)).ndim != 2:
                    raise HalError(f"key has shape {tuple(key.shape)}, but must have shape [entries, dim].")
                batch.failed.add(layer)
                if key is None:
                    self._without_rows(layer, None)
                else:
                    pool.backend.write(pool.buffers.layers[layer], key[:, None], None, self._slots(layer))
                    batch.unwritten.discard((layer, None))
                chosen = selection.select(pool, batch, layer, None, q, weights)
                self._end_layer(layer, False)
                return chosen
            if key is not None:
                self.write_field(layer, field, key)
            if (layer, own := self._token_field(layer, field)[0]) in batch.unwritten:
                scrub(pool, batch)
            return selection.select(pool, batch, layer, own, q, weights)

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
            slots = self._slots(layer)
            data = require_tensor(name, data, (len(slots), *field.shape), (field.dtype,), by_slot.device)
            as_words(by_slot)[slots] = as_words(data.detach())
            self._batch.unwritten.discard((layer, field))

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
            layer, index = self._loaded_layer(layer), self._batch.index_of(request)
            field = self._token_field(layer, name)[0]
            if (layer, field) in self._batch.unwritten:
                scrub(self._pool, self._batch)
            return selection.read_entries(self._pool, self._batch, index, layer, field)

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
            group, layer = self._state_layer(layer)
            self._batch.wait_for_restores(0)
            return group.stored(self._pool.buffers, self._batch.requests[self._batch.index_of(request)], layer)

    def state_stops(self, request: Hashable) -> tuple[int, ...]:
        """Returns the points in this step at which the pool wants a request's recurrent state.

        Each is a count of the request's tokens in this step, and they ascend. The last is the end of the step, and is
        required. The others are optional, and make `truncate` and prefix hits possible.

        Raises:
            HalError: If the step has ended, the pool has no `states`, or the request is not in the step.
        """
        with self._lock:
            return self._state_layer(0)[0].stops(self._batch.index_of(request))

    @untraced("a state's copy")
    def set_state(
        self, layer: int, request: Hashable, state: Mapping[str, torch.Tensor], tokens: int | None = None
    ) -> None:
        """Takes a copy of a request's new recurrent state, which the commit will store.

        Until then the copy lies outside the pool's budget, so that an abandoned step leaves the old state intact.

        Args:
            layer: An index into the pool's `states`.
            request: One of the step's requests.
            state: A tensor for each field's name, with that field's shape and dtype.
            tokens: The one of `state_stops` at which the model had this state. By default it is the end of the step.

        Raises:
            HalError: If the step has ended, `tokens` is not a stop, or `state` does not match the layer's fields.
        """
        with self._lock:
            (group, layer), index = self._state_layer(layer), self._batch.index_of(request)
            count = self.q_lens[index] if tokens is None else values.integer("tokens", tokens)
            group.give(self._pool.buffers, index, layer, state, count)

    def commit(self, accepted: ByRequest | None = None) -> None:
        """Ends the step, and counts its tokens as stored.

        Full blocks become prefixes, blocks behind a window or a chunk are freed, and due evictions are carried out.
        If a layer or a token field was left unwritten for a request, it reads as zeros and the request offers no more
        prefixes.

        If you wrote to the slots other than by `attend` or `set_kv_buffer`, it reads the rows back to see that they are
        not zero, and so waits for the device. It trusts a step on an accelerator that has a `capacity` and in which no
        call wrote a layer, as a graph ran that.

        Args:
            accepted: For each request with a draft tree, the indices of the tokens to keep, from a root downwards.

        Raises:
            HalError: If the step has ended, `accepted` is not a path in each tree, or a layer's state or eviction
                scores are missing. The step is then abandoned.
        """
        with self._lock:
            try:
                self._pool.run(phases.commit, self._batch, self._trees, accepted)
            except BaseException:
                self.abandon()
                raise

    def abandon(self) -> None:
        """Gives the step's blocks back, and leaves every request as it was. It does nothing once the step has ended."""
        with self._lock:
            self._pool.run(Pool.abandon, self._batch)

    def __enter__(self) -> Self:
        try:
            self._batch.require_open()
            if (call := self._exit_call) is not None and call() is not None:
                self._batch.owner = call  # which abandons the step if its `with` block ends without ending it
            return self
        except KeyboardInterrupt:
            self.abandon()
            raise

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is not None:
            self.abandon()
        elif self._batch.is_open or self._batch.taken_away:
            self.commit()

    if not TYPE_CHECKING:
        __exit__ = _WatchedExit(__exit__)

    def _without_rows(self, layer: int, value: torch.Tensor | None) -> None:
        if value is not None:
            raise HalError("value was passed without key. Pass both, or neither to attend without writing.")
        if (layer, None) in self._batch.unwritten:
            scrub(self._pool, self._batch)

    def _end_layer(self, layer: int, wrote: bool) -> None:
        """A layer that has begun counts as failed until now."""
        batch = self._batch
        if wrote:
            batch.unwritten.discard((layer, None))
        batch.failed.remove(layer)
        if batch.on_layer:  # the layer is about to be sent
            find_incomplete(self._pool, batch, [part for part in batch.unwritten if part[0] == layer])
            for notify in batch.on_layer:
                notify(layer)

    def _hand_over(self) -> None:
        """From here on, the engine may write and attend without the pool."""
        if is_dynamo_compiling():
            torch.ops.hal.hand_over(traced.ORDER, self.compile_handle)
        elif not self._batch.given_slots:
            with self._lock:
                self._batch.wait_for_restores()
                if self._batch.is_open:
                    scrub(self._pool, self._batch)
                    self._batch.given_slots = [self._slots(layer) for layer in range(len(self._pool.buffers.layers))]

    # Checks.

    def _slots(self, layer: int) -> torch.Tensor:
        return self._work[self._pool.planner.work_of[layer]].slots

    def _loaded_layer(self, layer: int) -> int:
        count = len(self._layers)
        if not (self._batch.is_open and type(layer) is int and 0 <= layer < count):
            self._batch.require_open()
            layer = values.integer("layer", layer, least=0, most=count - 1)
        if self._batch.loadings:
            self._batch.wait_for_restores(layer)
        return layer

    def _state_layer(self, layer: int) -> tuple[Recurrent, int]:
        self._batch.require_open()
        if (group := self._pool.geometry.recurrent) is None:
            raise HalError("This cache has no recurrent state. Declare it with KVCache(states=...).")
        return group, values.integer("layer", layer, least=0, most=len(group.states) - 1)

    def _token_field(self, layer: int, name: str) -> tuple[Field, torch.Tensor]:
        for field in self._pool.geometry.token_fields[layer]:
            if field.name == name:
                return field, self._pool.buffers.by_slot(layer, field)
        raise HalError(f"Layer {layer} has no field {values.show(name)}. Declare it with KVCache(token_fields=...).")
