"""One step's batch, as the engine describes it."""

import enum
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch

from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal._core.ragged import RaggedTables
from hal._core.tensors import Indices, index_tensor
from hal._core.values import INT32_MAX, integer


class ForwardMode(enum.Enum):
    """What kind of step a batch is. Sequences with no query do not count."""

    EXTEND = "extend"
    """Every sequence has several queries: a prompt, or a chunk of one."""
    DECODE = "decode"
    """No sequence has more than one query."""
    MIXED = "mixed"

    def is_prefill(self) -> bool:
        return self is ForwardMode.EXTEND

    def is_decode(self) -> bool:
        return self is ForwardMode.DECODE

    def is_mixed(self) -> bool:
        return self is ForwardMode.MIXED


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The largest step that a plan will be updated to."""

    seqs: int
    tokens: int
    """Queries in all."""
    kv_len: int
    """The longest sequence."""

    def __post_init__(self) -> None:
        for name in ("seqs", "tokens", "kv_len"):
            object.__setattr__(self, name, integer(f"Capacity.{name}", getattr(self, name)))


@dataclass(frozen=True, init=False, eq=False)
class _MetaFields:
    """Apart from `ForwardMeta`, so that `block_tables` is a field and can also be made on demand."""

    block_tables: torch.Tensor = field(repr=False)
    kv_lens: torch.Tensor
    q_lens: torch.Tensor


class ForwardMeta(_MetaFields):
    """Where each sequence's keys are, how many there are, and how many queries it has in this step.

    block_tables: [seqs, blocks], or [seqs, kv_heads, blocks] for per-head paging. Lists may be ragged.
    kv_lens: [seqs], this step's tokens included. For per-head paging: [seqs, kv_heads], or the same
        flat, or as seqs * kv_heads + 1 cumulative offsets.
    q_lens: [seqs].

    Tensors are not copied here: a plan makes its own copy.
    """

    ragged_tables: RaggedTables | None = None
    """What `ragged` was given."""
    _block_size: int | None = None

    def __init__(self, block_tables: Indices, kv_lens: Indices, q_lens: Indices) -> None:
        tables = index_tensor("block_tables", block_tables, padding=-1)
        keys, queries = _host_tensor("kv_lens", kv_lens), _host_tensor("q_lens", q_lens)
        if tables.shape == (0,):
            tables = tables.reshape(0, 0)
        if tables.ndim == 3 and keys.ndim == 1:
            keys = _unflatten(keys, *tables.shape[:2])
        vars(self).update(block_tables=tables, kv_lens=keys, q_lens=queries)
        check_shapes(self)
        checked_lengths("kv_lens", keys)
        checked_lengths("q_lens", queries)

    @classmethod
    def ragged(
        cls,
        block_ids: Indices,
        table_offsets: Indices,
        kv_lens: Indices,
        q_lens: Indices,
        *,
        block_size: int | None = None,
    ) -> Self:
        """A batch whose list i is `block_ids[table_offsets[i]:table_offsets[i + 1]]`. The plan checks the numbers.

        A list is a sequence's, or with per-head paging one head's, and then kv_lens is [seqs, kv_heads]. Its last
        id holds its last key. Leading blocks that are behind a window or a chunk may be left out, and then
        `block_tables` needs `block_size` to put the other ids in their columns.
        """
        meta = cls.__new__(cls)
        tables = RaggedTables(index_tensor("block_ids", block_ids), _host_tensor("table_offsets", table_offsets))
        vars(meta).update(
            ragged_tables=tables,
            kv_lens=_host_tensor("kv_lens", kv_lens),
            q_lens=_host_tensor("q_lens", q_lens),
            _block_size=None if block_size is None else integer("block_size", block_size),
        )
        check_shapes(meta)
        return meta

    @cached_property
    def block_tables(self) -> torch.Tensor:  # type: ignore[override]
        """A ragged batch's tables, padded with -1. They are made only if something asks for them."""
        assert self.ragged_tables is not None
        lengths = checked_lengths("kv_lens", self.kv_lens).ravel()
        tables = self.ragged_tables.dense(cdiv(lengths, self._block_size) if self._block_size else None, padding=-1)
        return tables.view(*self.kv_lens.shape, tables.shape[1])

    @property
    def mode(self) -> ForwardMode:
        q_lens = self.q_lens.numpy()
        if not (q_lens > 1).any():
            return ForwardMode.DECODE
        return ForwardMode.MIXED if (q_lens == 1).any() else ForwardMode.EXTEND


def check_shapes(meta: ForwardMeta) -> None:
    """Refuses tables and lengths that describe different batches."""
    if meta.ragged_tables is not None:
        return _check_ragged_shapes(meta, meta.ragged_tables)
    shape = tuple(meta.block_tables.shape)
    if len(shape) not in (2, 3):
        raise HalError(f"block_tables has shape {shape}, but must be [seqs, blocks] or [seqs, kv_heads, blocks].")
    for name, tensor, wanted in (("kv_lens", meta.kv_lens, shape[:-1]), ("q_lens", meta.q_lens, shape[:1])):
        if tensor.shape != wanted:
            raise HalError(f"{name} has shape {tuple(tensor.shape)}, but block_tables of shape {shape} need {wanted}.")
    return None


def checked_lengths(name: str, tensor: torch.Tensor) -> np.ndarray:
    """An int64 copy. It is the copy that is checked, since the tensor is the caller's to change."""
    lengths = tensor.numpy().astype(np.int64, order="C")
    if lengths.view(np.uint64).max(initial=0) > INT32_MAX:  # a negative length is a huge one when unsigned
        wrong = lengths.min() if lengths.min() < 0 else lengths.max()
        raise HalError(f"{name} holds {wrong}, but lengths must be from 0 to {INT32_MAX}.")
    return lengths


def _check_ragged_shapes(meta: ForwardMeta, tables: RaggedTables) -> None:
    lists = tuple(meta.kv_lens.shape)
    if tables.block_ids.ndim != 1:
        raise HalError(f"block_ids has shape {tuple(tables.block_ids.shape)}, but must be flat.")
    if len(lists) not in (1, 2):
        raise HalError(f"kv_lens has shape {lists}, but must be [seqs] or [seqs, kv_heads].")
    for name, tensor, size in (
        ("table_offsets", tables.offsets, math.prod(lists) + 1),
        ("q_lens", meta.q_lens, lists[0]),
    ):
        if tensor.shape != (size,):
            raise HalError(f"{name} has shape {tuple(tensor.shape)}, but kv_lens of shape {lists} need ({size},).")


def _host_tensor(name: str, lengths: object) -> torch.Tensor:
    tensor = index_tensor(name, lengths)
    if not tensor.is_cpu:
        raise HalError(f"{name} is on {tensor.device}, but lengths live on the host. Pass a CPU tensor or a list.")
    return tensor


def _unflatten(lengths: torch.Tensor, seqs: int, heads: int) -> torch.Tensor:
    if len(lengths) == seqs * heads + 1:
        if lengths[0] != 0 or bool((lengths[1:] < lengths[:-1]).any()):
            raise HalError("kv_lens as cumulative offsets must start at 0 and never decrease.")
        lengths = lengths.diff()
    if len(lengths) != seqs * heads:
        raise HalError(
            f"kv_lens has {len(lengths)} entries, but per-head block_tables for {seqs} sequences of {heads} heads "
            f"need shape ({seqs}, {heads}), {seqs * heads} flat lengths or {seqs * heads + 1} cumulative offsets."
        )
    return lengths.reshape(seqs, heads)
