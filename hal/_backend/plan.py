"""A plan is checked and scheduled once for each step, and then run once for each layer."""

import math
import threading
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Protocol, Unpack, overload, runtime_checkable

import torch
from torch.compiler import is_dynamo_compiling

from hal._backend import traced
from hal._backend.call import (
    AttentionCall,
    Options,
    Queries,
    QueryChecks,
    RunOptions,
    SelectCall,
    Write,
    add_options,
    add_scores,
    select_call,
)
from hal._backend.capabilities import missing_feature, query_dtypes
from hal._backend.kernel import Choice, Kernels, Shortcut, eligible
from hal._backend.operands import plain_queries, written
from hal._backend.storage import Storage
from hal._core import memory
from hal._core.errors import HalError, UnsupportedError
from hal._core.layer import LayerCache, require_layer
from hal._core.meta import Capacity, ForwardMeta
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.step import CheckedMeta, Step, advanced, can_advance, check_capacity, make_step
from hal._core.tensors import leading, require_dense, require_made, require_tensor, require_writable
from hal._core.tracing import HasHandle, untraced
from hal._core.values import flag, instance

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor | None]


@runtime_checkable
class Plan(Protocol):
    """One step's attention, for any layer of the spec that it was planned for. `Backend.plan` makes it.

    `BasePlan` describes the arguments of `run` and `select`.

    Attributes:
        kernel: The name of the kernel that served this step's last run, or that is first in line for it.
        passed_over: By name, the reason that each of the backend's other kernels is not `kernel`.
    """

    @property
    def kernel(self) -> str: ...

    @property
    def passed_over(self) -> Mapping[str, str]: ...

    @overload
    def run(
        self, q: Queries, layer: LayerCache, *, return_lse: Literal[False] = False, **options: Unpack[RunOptions]
    ) -> torch.Tensor:
        """Attends q `[tokens, heads, head_dim]` over the layer, and returns `[tokens, heads, value_dim]`."""

    @overload
    def run(
        self, q: Queries, layer: LayerCache, *, return_lse: Literal[True], **options: Unpack[RunOptions]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """With `return_lse`, it also returns each query's log-sum-exp, float32 `[tokens, heads]`."""

    def select(
        self, q: Queries, layer: LayerCache, weights: torch.Tensor, *, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Scores the layer's keys, and returns each query's best positions, int32 `[tokens, top_k]`."""

    def update(self, meta: ForwardMeta) -> None:
        """Moves the plan to the next step.

        Args:
            meta: The next step's batch.

        Raises:
            HalError: If the batch is wrong or exceeds the plan's capacity. The plan then stays as it was.
        """

    def advance(self) -> bool:
        """Moves a decode step on by one token in each sequence, if that needs no new block. Returns whether it did."""


class BasePlan(HasHandle):
    """A `Plan` that makes every check, and hands the work to the first of the backend's `kernels` that accepts it.

    A backend with one kernel may instead override `attend`, and `schedule` if it prepares anything.
    Several threads may share it. Its hooks are called in turn, and a run always sees one whole step.

    Args:
        backend: The backend that makes the plan.
        spec: The layers that it can run on.
        attention: The attention that it computes.
        capacity: The largest step that it will be updated to, or None for no limit.

    Attributes:
        scale: The factor of the logits: `attention.scale`, or by default `head_dim ** -0.5`.
        kernels: The kernels that it chooses among, which are the backend's.
        query_dtypes: The dtypes that `q` may have.
        step: The plan's own checked copy of the batch, which is the current one whenever a hook is called.
        shortcut: What the kernel offers for the current step. It is None if runs need tensor options, or with a band.
    """

    bounds_block_ids: ClassVar[bool] = False
    """Whether the kernels themselves catch bad block ids and top-k indices, so that those may stay on the device."""

    def __init__(
        self, backend: Storage, spec: CacheSpec, attention: AttentionSpec, capacity: Capacity | None = None
    ) -> None:
        self.backend = backend
        self.spec = spec
        self.attention = attention
        self.capacity = None if capacity is None else instance("capacity", capacity, Capacity)
        self.scale: float = spec.head_dim**-0.5 if attention.scale is None else attention.scale
        self.step: Step
        self.kernels: Kernels = getattr(backend, "kernels", ())
        self.query_dtypes = query_dtypes(backend.capabilities, spec, attention)
        self._query_checks = QueryChecks(spec, attention, self.query_dtypes)
        self._needs_options = bool(attention.sinks or attention.alibi or attention.mask or attention.top_k)
        self.shortcut: Shortcut | None = None
        self._ahead = 0
        """How many tokens the shortcut has advanced beyond `step` and the kernels' states."""
        self._lock = threading.RLock()
        self._half_updated = False
        self._form_served = ""
        self._eligible: tuple[Kernels, dict[str, str]] | None = None
        self._choice: Choice | None = None
        self.take_handle()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lock": None}  # a lock cannot be copied

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state | {"_lock": threading.RLock()})

    @property
    def kernel(self) -> str:
        """The name of the kernel that served this step's last run, or that is first in line for it."""
        return self._choice.name if self._choice else type(self).__name__

    @property
    def passed_over(self) -> Mapping[str, str]:
        """By name, the reason that each of the backend's other kernels is not `kernel`."""
        return self._choice.passed_over if self._choice else {}

    def schedule(self, step: Step) -> None:
        """Prepares what every layer of a step shares. A backend may override it.

        Args:
            step: The next step, already checked. If this method raises, the previous step must still be able to run.
        """
        if self._choice is not None and self.capacity is not None:
            self._choice = Choice(self, step, self._choice.kernels, self._choice.refused, settled=True)
        elif self.kernels:
            self._eligible = self._eligible or eligible(self.kernels, self.spec, self.attention, self.capacity)
            self._choice = Choice(self, step, *self._eligible, settled=False)

    def attend(self, call: AttentionCall) -> None:
        """Computes one layer's attention for `self.step`. A backend may override it.

        Args:
            call: The checked tensors. Fill `call.out`, and `call.lse` and `call.scores` if they are given.
        """
        if self._choice is None:
            raise UnsupportedError(f"{type(self).__name__} has no kernel. Override BasePlan.attend.")
        self._choice.run(self, call)

    def select_keys(self, call: SelectCall) -> None:
        """Chooses each query's keys for `self.step`. A backend that declares `select` overrides it.

        Args:
            call: The checked tensors. Fill `call.out`.
        """
        raise UnsupportedError(f"{type(self).__name__} cannot select. Override BasePlan.select_keys.")

    @untraced("a plan")
    def update(self, meta: ForwardMeta) -> None:
        """Moves the plan to the next step.

        Args:
            meta: The next step's batch.

        Raises:
            HalError: If the batch is wrong or exceeds the plan's capacity. The plan then stays as it was.
        """
        keep_on = self.backend.device if self.bounds_block_ids else None
        step = make_step(self.spec, self.attention, meta, keep_on, self.backend.capabilities.device_lengths)
        if self.capacity is not None:
            check_capacity(step, self.capacity)
        with self._lock:
            self._move_to(step)

    @untraced("a plan")
    def advance(self) -> bool:
        """Moves a decode step on by one token in each sequence, which is much quicker than `update`.

        Every list gets one more key, in the next slot of its last block. Every key range takes in that key.

        Returns:
            Whether the plan has moved. It stays as it was, and needs an `update`, if a last block is full, a sequence
            has other than one query, a key range ends before its sequence's last key, the attention has a band, or
            the lengths stayed on the device.

        Raises:
            HalError: If the step would exceed the plan's capacity. The plan then stays as it was.
        """
        with self._lock:
            if self.shortcut is not None and self.capacity is None:
                if (moved := self.shortcut.advanced(False)) is not None:
                    self.shortcut, self._ahead = moved, self._ahead + 1
                return moved is not None
            if moves := can_advance(self.spec, self.attention, step := advanced(self.step, self._ahead)):
                self.update(CheckedMeta(self.spec, advanced(step, 1)))
            return moves

    def run(
        self,
        q: Queries,
        layer: LayerCache,
        *,
        write: Write | None = None,
        return_lse: bool = False,
        out: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        scores: torch.Tensor | None = None,
        score_queries: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
        indices: torch.Tensor | None = None,
        padded: bool = False,
        q_scale: float | torch.Tensor | None = None,
    ) -> Result:
        """Attends the step's queries over one layer, which holds the step's keys and values or gets them by `write`.

        Pass `sinks`, `alibi_slopes`, `mask` and `indices` exactly when the `AttentionSpec` switches them on.

        Args:
            q: `[tokens, heads, head_dim]`, with the sequences back to back. For MLA it may also be a pair of the latent
                and the rotary part. It may be fp8, and the output then has the dtype of `out`, or else that of the
                `AttentionSpec` or of a float cache, or else bfloat16.
            layer: A layer of the plan's spec.
            write: A triple of `key`, `value` and `slot_mapping`, to be stored first as `Backend.write` does. Nothing
                is stored if an argument is refused.
            return_lse: Whether to return each query's log-sum-exp too.
            out: `[tokens, heads, value_dim]` in q's dtype, to be filled in place of a new tensor.
            sinks: `[heads]`. Each is one more logit in its head's softmax.
            alibi_slopes: `[heads]`.
            scores: float32 `[seqs, kv_heads, longest or more]`. Each key's squared attention probability is added to
                it, summed over the key's query group and over the queries.
            score_queries: bool `[tokens]`, the queries that add to `scores`. By default all do.
            mask: `[tokens, heads or 1, width]`, whose last column is the sequence's last key. In a bool mask, True
                means seen. A float mask is added after the softcap. Keys before the first column are visible, and
                columns before the first key are ignored. Bool and float32 masks are read in place, even as expanded
                views. Others are converted in each run.
            indices: int32 or int64 `[tokens, top_k]`, the distinct positions that each query sees, in any order. -1 is
                none. With the `head_indices` capability, `[tokens, kv_heads, top_k]` gives each KV head its own.
            padded: Whether the tensors that have one item for each query may be longer than the step. The output for
                the extra queries is 0, and their LSE is -inf.
            q_scale: What fp8 queries are multiplied by: a number, or a float32 tensor of one or of `[heads]`. The
                default is 1.

        Returns:
            The output `[tokens, heads, value_dim]`, or with `return_lse` a pair of that and float32 `[tokens, heads]`.

        Raises:
            HalError: If a tensor or the layer does not fit the plan, or an option is missing or was not planned.
            UnsupportedError: If the backend cannot give `return_lse` or `scores`, or cannot serve the layer.
        """
        options = sinks, alibi_slopes, scores, score_queries, mask, indices
        if is_dynamo_compiling():
            return traced.run(self, q, q_scale, self.query_dtypes, layer, return_lse, out, padded, options, write)
        if (
            (shortcut := self.shortcut) is not None
            and sinks is alibi_slopes is scores is score_queries is mask is indices is q_scale is None
            and return_lse is padded is False
            and (served := shortcut.run(q, layer, out, write)) is not None
        ):
            return served
        try:
            filled = out if out is None or type(out) is torch.Tensor else require_dense("out", out)
            if type(q) is not torch.Tensor or q.itemsize == 1 or q_scale is not None:
                q = plain_queries(self.spec, q, q_scale, filled, self.query_dtypes)
            with self._lock:
                if self._half_updated or self._ahead:
                    self._move_to(advanced(self.step, self._ahead))
                attend = self._run_padded if padded is not False and flag("padded", padded) else self._check_and_attend
                result, lse = attend(q, layer, return_lse, filled, options, write)
            result = result if out is None else out
            return (result, lse) if return_lse else result
        except memory.OUT_OF_MEMORY_TYPES as error:
            memory.raise_if_out_of_memory(error, "attention")
            raise

    def select(
        self, q: Queries, layer: LayerCache, weights: torch.Tensor, *, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Chooses each query's best `top_k` keys, as a sparse model's indexer does, for another plan's `indices`.

        A key's score is `scale * sum(weights[h] * relu(q[h] · key) for h in heads)`. Only the keys that the plan's
        other rules let a query see can be chosen. Of keys with equal scores, the earlier is the better. The choice
        depends neither on the batch nor on how a prompt is split, and the scores of all queries, heads and keys are
        never held at once. If a key stands for a group of tokens, turn `causal` off, and say with `key_ranges` which
        groups each query sees.

        Args:
            q: `[tokens, heads, head_dim]`, as for `run`. Multiply the scales of fp8 queries into `weights`.
            layer: The indexer's keys, in a layer of the plan's spec, which has one KV head.
            weights: `[tokens, heads]`, in any float dtype. They may be negative.
            mask: `[tokens, 1, width]`, if the `AttentionSpec` has `mask`. A float mask is added to the scores.

        Returns:
            int32 `[tokens, top_k]`: positions in any order, followed by -1 if the query sees fewer keys than that.

        Raises:
            HalError: If a tensor or the layer does not fit the plan, or the plan has no `top_k`.
            UnsupportedError: If the backend does not declare `select`, or the plan has softcap, sinks or ALiBi.
        """
        if is_dynamo_compiling():
            return traced.select(self, q, layer, weights, mask)
        self._require("select")
        with memory.allocating("select"), self._lock:
            if self._half_updated or self._ahead:
                self._move_to(advanced(self.step, self._ahead))
            require_layer(layer, self.backend.device)
            self._check_form(layer)
            q = plain_queries(self.spec, q, None, None, self.query_dtypes)
            q = self._query_checks.readable(self.step.tokens, q, layer)
            call = select_call(self.attention, q, layer, weights, mask)
            if self.step.tokens:
                self.select_keys(call)
            return call.out

    def _move_to(self, step: Step) -> None:
        """After Ctrl-C here, the kernels and the checks may hold different steps, so `run` then schedules again."""
        before = self._half_updated, self.shortcut
        self._half_updated, self.shortcut = True, None
        try:
            self.schedule(step)
        except HalError:
            self._half_updated, self.shortcut = before
            raise
        self.step, self._ahead = step, 0
        is_plain = not self._needs_options and self.attention.band is None
        self._half_updated, self.shortcut = False, self._choice.shortcut if self._choice and is_plain else None

    def _check_and_attend(
        self, q: torch.Tensor, layer: LayerCache, return_lse: bool, out: Any, options: Options, write: Write | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        step, spans = self.step, require_layer(layer, self.backend.device)
        if layer.form != self._form_served or step.blocks_needed > layer.num_blocks:
            self._check_form(layer)
        call = self._query_checks.call(step.tokens, q, layer, spans, out)
        sinks, slopes, scores, score_queries, mask, indices = options
        if self._needs_options or not (sinks is slopes is scores is score_queries is mask is indices is None):
            add_options(call, self.attention, step, options, on_host=not self.bounds_block_ids)
            if call.indices is not None and call.indices.ndim == 3:
                self._require("head_indices")
            if scores is not None or score_queries is not None:
                self._require("scores")
                add_scores(call, step, scores, score_queries)
        if return_lse is not False and flag("return_lse", return_lse):
            self._require("lse")
        if return_lse or call.scores is not None:
            call.lse = require_made(call.q.new_empty(call.q.shape[:2], dtype=torch.float32))
        if write is not None:
            self.backend.write(layer, *written(write))
        if step.tokens:
            self.attend(call)
        if out is not None and call.out is not out:
            with torch.inference_mode():
                out.copy_(call.out)
        return call.out, call.lse

    def _run_padded(
        self, q: torch.Tensor, layer: LayerCache, return_lse: bool, out: Any, options: Options, write: Write | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        tokens, (sinks, alibi_slopes, scores, score_queries, mask, indices) = self.step.tokens, options
        q = require_dense("q", q)
        if q.shape[:1] == (tokens,):
            return self._check_and_attend(q, layer, return_lse, out, options, write)
        real, shape = leading("q", q, tokens), (q.shape[0], self.attention.num_heads, self.spec.value_dim)
        whole = q.new_empty(*shape) if out is None else require_tensor("out", out, shape, (q.dtype,), q.device)
        require_writable("out", whole)
        by_query = {"score_queries": score_queries, "mask": mask, "indices": indices}
        score_queries, mask, indices = (None if t is None else leading(name, t, tokens) for name, t in by_query.items())
        options = sinks, alibi_slopes, scores, score_queries, mask, indices
        _, lse = self._check_and_attend(real, layer, return_lse, whole[:tokens], options, write)
        with torch.inference_mode():
            whole[tokens:] = 0
        return whole, lse if lse is None else torch.nn.functional.pad(lse, (0, 0, 0, len(q) - tokens), value=-math.inf)

    def _check_form(self, layer: LayerCache) -> None:
        if layer.spec.geometry != self.spec.geometry:
            raise HalError(f"This plan is for {self.spec}, but the layer is {layer.spec}. Plan for the layer's spec.")
        self.backend.check_layer(layer)
        if self.step.blocks_needed > layer.num_blocks:
            raise HalError(
                f"block_tables holds block id {self.step.blocks_needed - 1}, but the layer has "
                f"{layer.num_blocks} blocks. Block ids must be from 0 to {layer.num_blocks - 1}."
            )
        self._form_served = layer.form

    def _require(self, feature: str) -> None:
        if not getattr(self.backend.capabilities, feature):
            raise UnsupportedError(missing_feature(self.backend.name, self.backend.capabilities, feature))
