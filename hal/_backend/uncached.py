"""Attention over keys and values that are in no paged cache. It reduces to the backend's ordinary plan."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any, Literal, Unpack, cast, overload

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from hal._backend.call import RunOptions
from hal._backend.kernel import Shortcut
from hal._backend.plan import BasePlan, Plan, Result
from hal._backend.storage import Storage
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal._core.layer import LayerCache, layer_like
from hal._core.meta import ForwardMeta, check_again, checked_lengths
from hal._core.specs import CacheSpec
from hal._core.step import advanced
from hal._core.tensors import TensorForm, require_dense, require_tensor, too_many
from hal._core.tracing import untraced
from hal._core.values import MOST_INDICES, instance, integer


class UncachedPlan:
    """One step's attention over keys and values that each `run` is given. `Backend.plan_uncached` makes it."""

    in_place: bool
    """Whether the kernels read the given tensors where they lie. Otherwise each run copies them into blocks.

    Those are the plan's own, and serve every layer.
    """

    def __init__(
        self,
        backend: Storage,
        make_plan: Callable[[CacheSpec, ForwardMeta], Plan],
        spec: CacheSpec,
        meta: ForwardMeta,
        length: int | None,
    ) -> None:
        check_again(instance("meta", meta, ForwardMeta))
        if spec.value_dtype or spec.rotate:
            raise HalError("Attention with no cache stores nothing, so it has no format. Drop value_dtype and rotate.")
        if not spec.verbatim or spec.per_head or meta.kv_lens.ndim != 1:
            raise HalError(
                "Attention with no cache takes float keys, and one length for each sequence. "
                "Give the spec the queries' dtype, and drop per_head."
            )
        kv_lens = checked_lengths("kv_lens", meta.kv_lens.cpu())
        if meta.ragged_tables is not None or meta.block_tables.tolist() != [[seq] for seq in range(len(kv_lens))]:
            raise HalError("Attention with no cache follows no block table. Use ForwardMeta.contiguous.")
        self._backend, self._lock = backend, threading.Lock()
        self._layer: LayerCache | None = None
        self._forms: tuple[TensorForm, TensorForm] | None = None
        """Those of the last key and value, if they were read just as they were given. `_layer` then has their form."""
        # The shape of a key or a value, without its last axis.
        self._entries: tuple[int, ...] = int(kv_lens.sum()), spec.num_kv_heads
        in_place = None
        if length is not None:
            if kv_lens.max(initial=0) > (length := integer("length", length, least=0)):
                raise HalError(f"kv_lens holds {kv_lens.max()}, but length is {length}. Correct one of them.")
            self._entries = len(kv_lens), spec.num_kv_heads, length
            in_place = _as_one_block(backend, spec, length) if length and len(kv_lens) else None
        self.in_place, self._spec = in_place is not None, in_place or spec
        if in_place is None:
            meta, self._slots, self._blocks = _in_blocks(spec.block_size, meta, kv_lens, length)
        elif meta.max_kv_len is not None:
            meta = ForwardMeta.contiguous(kv_lens, meta.q_lens, key_ranges=meta.key_ranges, first_keys=meta.first_keys)
        self._make_plan, self._plan = make_plan, make_plan(self._spec, meta)
        self._shortcut: Shortcut | None = None
        self._ahead = 0
        """How many tokens the shortcut has advanced beyond the rest."""
        if self.in_place and not spec.latent_dim and isinstance(self._plan, BasePlan):
            self._shortcut = self._plan.shortcut

    @property
    def kernel(self) -> str:
        """The name of the kernel that served the last run, or that is first in line."""
        return self._plan.kernel

    @property
    def passed_over(self) -> Mapping[str, str]:
        """By name, the reason that each of the backend's other kernels was not used."""
        return self._plan.passed_over

    @overload
    def run(
        self,
        q: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor | None,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[RunOptions],
    ) -> torch.Tensor: ...

    @overload
    def run(
        self,
        q: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor | None,
        *,
        return_lse: Literal[True],
        **options: Unpack[RunOptions],
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def run(
        self,
        q: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor | None,
        *,
        return_lse: bool = False,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Attends the step's queries over one layer's keys and values.

        Args:
            q: `[tokens, heads, head_dim]`, with the sequences back to back.
            key: `[sum(kv_lens), kv_heads, head_dim]`, or `[seqs, kv_heads, length, head_dim]` if the plan was given
                a `length`.
            value: The same with `value_dim`, or None for MLA.
            return_lse: As for `BasePlan.run`.
            **options: The other keywords of `BasePlan.run`, except for `write`.

        Returns:
            The output `[tokens, heads, value_dim]`, or with `return_lse` a pair of that and float32 `[tokens, heads]`.

        Raises:
            HalError: If a tensor does not fit the plan.
        """
        if not (is_dynamo_compiling() or options) and return_lse is False and (shortcut := self._shortcut) is not None:
            out = shortcut.run_uncached(q, key, value)
            if out is not None:
                return out
        return self._run(q, key, value, return_lse, options)

    @property
    def can_advance(self) -> bool:
        return self._shortcut is not None

    def advance(self) -> bool:
        """Moves a decode step over a contiguous cache on by one token: its `length` and every sequence grow by one.

        Returns:
            Whether the plan has moved. It does only where that is quicker than making a new one.
        """
        with self._lock:
            if self._shortcut is None or (moved := self._shortcut.advanced(True)) is None:
                return False
            self._shortcut, self._ahead = moved, self._ahead + 1
            return True

    def _catch_up(self) -> None:
        step, length = advanced(cast(BasePlan, self._plan).step, self._ahead), self._spec.block_size + self._ahead
        spec, entries = dataclasses.replace(self._spec, block_size=length), (*self._entries[:2], length)
        plan = self._make_plan(
            spec, ForwardMeta.contiguous(step.kv_lens[:, 0], step.q_lens, key_ranges=step.key_ranges)
        )
        self._plan, self._spec, self._entries, self._forms, self._ahead = plan, spec, entries, None, 0

    @untraced("attention")
    def _run(
        self, q: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None, return_lse: bool, options: RunOptions
    ) -> Result:
        if options.get("write") is not None:
            raise HalError("Attention with no cache has nowhere to write. Drop write.")
        with self._lock:
            if self._ahead:
                self._catch_up()
            layer = self._view(key, value) if self.in_place else self._copy(key, value, options.get("padded", False))
            return self._plan.run(q, layer, return_lse=return_lse, **options)  # type: ignore[call-overload,no-any-return]

    def _view(self, key: torch.Tensor, value: torch.Tensor | None) -> LayerCache:
        if self._forms is not None and self._layer is not None:  # every layer of a step but the first
            key_form, value_form = self._forms
            if (key_at := key_form.address_of(key)) and (value_at := value_form.address_of(value)):
                spans = range(key_at, key_at + key_form.extent), range(value_at, value_at + value_form.extent)
                return layer_like(self._layer, key, value, spans)
        keys = self._checked("key", key, self._spec.head_dim)
        values = None if value is None else self._checked("value", value, self._spec.value_dim)
        if self._spec.layout == "NHD":
            keys, values = keys.transpose(1, 2), None if values is None else values.transpose(1, 2)
        layer = LayerCache(self._spec, keys, values, read_only=True)
        if keys is key and values is value and values is not None:  # a plan that is kept must not keep them alive
            self._layer, self._forms = layer_like(layer, None, None, ()), (TensorForm(keys), TensorForm(values))
        return layer

    def _copy(self, key: torch.Tensor, value: torch.Tensor | None, padded: bool) -> LayerCache:
        if self._layer is None:
            self._slots = self._slots.to(self._backend.device)
            self._layer = self._backend.allocate(self._spec, self._blocks)
        if len(self._entries) == 3:
            key = self._checked("key", key, self._spec.head_dim).transpose(1, 2).flatten(0, 1)
            if value is not None:
                value = self._checked("value", value, self._spec.value_dim).transpose(1, 2).flatten(0, 1)
        tokens = len(self._slots) if padded else None
        self._backend.write(self._layer, require_dense("key", key), value, self._slots, tokens=tokens)
        return self._layer

    def _checked(self, name: str, given: object, width: int) -> torch.Tensor:
        tensor = require_tensor(name, given, (*self._entries, width), (self._spec.storage_dtype,), self._backend.device)
        return tensor if tensor.stride()[3] == 1 else tensor.contiguous()


def _as_one_block(backend: Storage, spec: CacheSpec, length: int) -> CacheSpec | None:
    """The spec under which [seqs, kv_heads, length, dim] is a layer of one block a sequence, if that is served."""
    offer = backend.capabilities
    if offer.strided and not (offer.own_layout or offer.reads_whole_blocks):
        for layout in ("HND", "NHD"):
            candidate = dataclasses.replace(spec, block_size=length, layout=layout)
            if not backend.unsupported(candidate):
                return candidate
    return None


def _in_blocks(
    block_size: int, meta: ForwardMeta, kv_lens: np.ndarray, length: int | None
) -> tuple[ForwardMeta, torch.Tensor, int]:
    """Gives each sequence a run of blocks. Returns the batch, the slot of each given token, and the blocks in all."""
    given = kv_lens if length is None else np.full(len(kv_lens), length)
    if given.sum() > MOST_INDICES:
        raise too_many("The keys' slot mapping")
    offsets = np.concatenate([[0], np.cumsum(cdiv(kv_lens, block_size))])
    positions = np.arange(given.sum()) - np.repeat(np.cumsum(given) - given, given)
    slots = np.repeat(offsets[:-1] * block_size, given) + positions
    slots[positions >= np.repeat(kv_lens, given)] = -1
    blocks = int(offsets[-1])
    seen: dict[str, Any] = {"key_ranges": meta.key_ranges, "first_keys": meta.first_keys}
    paged = ForwardMeta.ragged(np.arange(blocks), offsets, kv_lens, meta.q_lens, block_size=block_size, **seen)
    return paged, torch.from_numpy(slots), max(blocks, 1)
