"""One step's batch, as the engine describes it."""

import enum
from dataclasses import dataclass

import torch

from hal._core.errors import HalError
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
class ForwardMeta:
    """Where each sequence's keys are, how many there are, and how many queries it has in this step.

    block_tables: [seqs, blocks], or [seqs, kv_heads, blocks] for per-head paging. Lists may be ragged.
    kv_lens: [seqs], this step's tokens included. For per-head paging: [seqs, kv_heads], or the same
        flat, or as seqs * kv_heads + 1 cumulative offsets.
    q_lens: [seqs].

    Tensors are not copied here: a plan makes its own copy.
    """

    block_tables: torch.Tensor
    kv_lens: torch.Tensor
    q_lens: torch.Tensor

    def __init__(self, block_tables: Indices, kv_lens: Indices, q_lens: Indices) -> None:
        tables = index_tensor("block_tables", block_tables, padding=-1)
        keys, queries = _host_tensor("kv_lens", kv_lens), _host_tensor("q_lens", q_lens)
        if tables.shape == (0,):
            tables = tables.reshape(0, 0)
        if tables.ndim == 3 and keys.ndim == 1:
            keys = _unflatten(keys, *tables.shape[:2])
        object.__setattr__(self, "block_tables", tables)
        object.__setattr__(self, "kv_lens", keys)
        object.__setattr__(self, "q_lens", queries)
        check_meta(self)

    @property
    def mode(self) -> ForwardMode:
        q_lens = self.q_lens.numpy()
        if not (q_lens > 1).any():
            return ForwardMode.DECODE
        return ForwardMode.MIXED if (q_lens == 1).any() else ForwardMode.EXTEND


def check_meta(meta: ForwardMeta) -> None:
    """The checks that need no spec."""
    shape = tuple(meta.block_tables.shape)
    if len(shape) not in (2, 3):
        raise HalError(f"block_tables has shape {shape}, but must be [seqs, blocks] or [seqs, kv_heads, blocks].")
    for name, tensor, wanted in (("kv_lens", meta.kv_lens, shape[:-1]), ("q_lens", meta.q_lens, shape[:1])):
        if tensor.shape != wanted:
            raise HalError(f"{name} has shape {tuple(tensor.shape)}, but block_tables of shape {shape} need {wanted}.")
        lengths = tensor.numpy()
        if lengths.size and not 0 <= lengths.min() <= lengths.max() <= INT32_MAX:
            wrong = lengths.min() if lengths.min() < 0 else lengths.max()
            raise HalError(f"{name} holds {wrong}, but lengths must be from 0 to {INT32_MAX}.")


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
