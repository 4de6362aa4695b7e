"""One step's batch, as the engine describes it."""

import enum
import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Number
from typing import Self

import numpy as np
import torch

from hal._core.arithmetic import cdiv, largest
from hal._core.errors import HalError
from hal._core.memory import allocating
from hal._core.tensors import Indices, index_tensor, too_many
from hal._core.tracing import untraced
from hal._core.values import INT32_MAX, MOST_INDICES, integer

_MOST_PADDING = 1 << 16


class ForwardMode(enum.Enum):
    """The kind of step that a batch is. Sequences that have no query are not counted."""

    EXTEND = "extend"
    """Every sequence has several queries, as in a prompt or a chunk of one."""
    DECODE = "decode"
    """No sequence has more than one query."""
    MIXED = "mixed"
    """Some sequences have one query, and others have several."""

    def is_prefill(self) -> bool:
        """Returns whether the mode is `EXTEND`."""
        return self is ForwardMode.EXTEND

    def is_decode(self) -> bool:
        """Returns whether the mode is `DECODE`."""
        return self is ForwardMode.DECODE

    def is_mixed(self) -> bool:
        """Returns whether the mode is `MIXED`."""
        return self is ForwardMode.MIXED


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The largest step that a plan will be updated to. It lets the plan allocate its buffers once.

    Raises:
        HalError: If a field is not a positive integer.
    """

    seqs: int
    """The most sequences in a batch."""
    tokens: int
    """The most queries in a batch, over all its sequences."""
    kv_len: int
    """The most keys that one sequence has."""
    q_len: int | None = None
    """The most queries of one sequence, if that is fewer than `tokens`. Pass 1 for a plan that only decodes."""

    def __post_init__(self) -> None:
        for name in ("seqs", "tokens", "kv_len", *(() if self.q_len is None else ("q_len",))):
            object.__setattr__(self, name, integer(f"Capacity.{name}", getattr(self, name)))


@dataclass(frozen=True, eq=False)
class RaggedTables:
    """Block tables as one flat run of ids, so that a long list costs the short ones nothing.

    List i is `block_ids[offsets[i]:offsets[i + 1]]`, and its last id holds its last key.
    """

    block_ids: torch.Tensor
    offsets: torch.Tensor
    """[lists + 1], on the host."""
    from_first: bool = False
    """If set, each list starts at its first key and may go on past its last, as the rows of a dense table do."""

    @classmethod
    def if_uneven(cls, tables: object) -> Self | None:
        """Flattens a Python list of each sequence's ids, if a dense table of them would be mostly padding."""
        if not isinstance(tables, list | tuple) or not all(isinstance(ids, list | tuple | range) for ids in tables):
            return None
        if any(isinstance(ids, range) and ids[MOST_INDICES:] for ids in tables):  # `len` may overflow
            raise too_many("block_tables")
        counts = [len(ids) for ids in tables]
        if len(counts) * max(counts, default=0) <= 2 * sum(counts) + _MOST_PADDING:
            return None
        if sum(counts) > MOST_INDICES:
            raise too_many("block_tables")
        block_ids = index_tensor("block_tables", list(itertools.chain.from_iterable(tables)), padding=-1)
        return (
            cls(block_ids, torch.from_numpy(np.cumsum([0, *counts])), from_first=True) if block_ids.ndim == 1 else None
        )

    def cut_to(self, counts: np.ndarray) -> Self:
        """The first `counts[i]` ids of each list i, which has at least that many."""
        offsets = np.concatenate([[0], np.cumsum(counts)])
        places = np.repeat(self.offsets.numpy()[:-1] - offsets[:-1], counts) + np.arange(offsets[-1])
        return type(self)(self.block_ids[torch.from_numpy(places)], torch.from_numpy(offsets))

    def checked_offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """An int64 copy of the offsets, and how many ids each list has."""
        offsets = self.offsets.numpy().astype(np.int64)
        counts = offsets[1:] - offsets[:-1]
        if offsets[0] != 0 or offsets[-1] != len(self.block_ids) or min(offsets.min(), counts.min(initial=0)) < 0:
            raise HalError(
                f"table_offsets must start at 0, never decrease, and end at the {len(self.block_ids)} block_ids."
            )
        return offsets, counts

    def dense(self, ends: np.ndarray | None, padding: int) -> torch.Tensor:
        """[lists, the largest end], with list i in the columns before `ends[i]`. By default lists start at 0."""
        offsets, counts = self.checked_offsets()
        ends = counts if ends is None else np.maximum(ends, counts)
        width = int(ends.max(initial=0))
        shifts = np.arange(len(counts)) * width + ends - offsets[1:]
        places = torch.from_numpy(np.repeat(shifts, counts) + np.arange(offsets[-1]))
        tables = self.block_ids.new_full((len(counts), width), padding)
        tables.view(-1)[places.to(tables.device)] = self.block_ids
        return tables


@dataclass(frozen=True, init=False, eq=False)
class _MetaFields:
    """The fields are in a base class so that `ForwardMeta.block_tables` can be both a field and a cached property."""

    block_tables: torch.Tensor = field(repr=False)
    kv_lens: torch.Tensor
    """The number of keys of each sequence, `[seqs]`, or `[seqs, kv_heads]` with per-head paging."""
    q_lens: torch.Tensor
    """The number of queries of each sequence in this step, `[seqs]`."""
    key_ranges: torch.Tensor | None = None
    """The first position and the end of the keys that each query sees, `[tokens, 2]`, if they were given."""
    max_kv_len: torch.Tensor | None = None
    """An upper bound on each sequence's `kv_lens`, `[seqs]`, if one was given."""
    first_keys: torch.Tensor | None = None
    """The position of the first key that each sequence's queries may see, `[seqs]`, if that was given."""


class ForwardMeta(_MetaFields):
    """Describes one step's batch: where each sequence's keys are, how many there are, and how many queries it has.

    Each argument may be a list, or an int32 or int64 tensor or array. Tables may be on any device, but lengths must be
    on the host unless `max_kv_len` is given. Tensors are not copied here, because a plan makes its own copy.

    Args:
        block_tables: The ids of each sequence's blocks in order, `[seqs, blocks]`, or `[seqs, kv_heads, blocks]` with
            per-head paging. Python lists may differ in length.
        kv_lens: The number of keys of each sequence, this step's tokens included, `[seqs]`. With per-head paging it
            is `[seqs, kv_heads]`, the same numbers flat, or `seqs * kv_heads + 1` cumulative offsets.
        q_lens: The number of queries of each sequence, `[seqs]`.
        key_ranges: For `AttentionSpec(key_ranges=True)`, a `begin` and an `end` for each query, `[tokens, 2]`. The
            query sees the keys with `begin <= position < end`.
        cu_seqlens_q: Cumulative offsets from 0, `[seqs + 1]`, in place of `q_lens`.
        cu_seqlens_k: Cumulative offsets from 0, in place of `kv_lens`.
        max_kv_len: An upper bound on `kv_lens`, as one number or `[seqs]`. With it, `kv_lens` may stay on the device.
            A backend that leaves them there divides its work by the bound.
        first_keys: For `AttentionSpec(key_ranges=True)`, a position for each sequence, `[seqs]`. The keys before it,
            such as padding on the left, are hidden. It may stand in for `key_ranges`, or narrow them. Positions and
            `kv_lens` still count the hidden keys.

    Raises:
        HalError: If the shapes describe different batches, or if a length is negative or on the wrong device.
    """

    ragged_tables: RaggedTables | None = None
    """The tables as one flat list of ids, if the batch holds them so, and otherwise None."""
    _block_size: int | None = None

    @untraced("a batch")
    def __init__(
        self,
        block_tables: Indices,
        kv_lens: "Indices | None" = None,
        q_lens: "Indices | None" = None,
        *,
        key_ranges: "Indices | None" = None,
        cu_seqlens_q: "Indices | None" = None,
        cu_seqlens_k: "Indices | None" = None,
        max_kv_len: "int | Indices | None" = None,
        first_keys: "Indices | None" = None,
    ) -> None:
        queries = _lengths("q_lens", q_lens, "cu_seqlens_q", cu_seqlens_q, on_host=True)
        keys = _lengths("kv_lens", kv_lens, "cu_seqlens_k", cu_seqlens_k, on_host=max_kv_len is None)
        if max_kv_len is None and (uneven := RaggedTables.if_uneven(block_tables)):
            vars(self).update(ragged_tables=uneven)
        else:
            tables = index_tensor("block_tables", block_tables, padding=-1)
            if tables.ndim == 3 and keys.ndim == 1:
                keys = _unflatten(keys, *tables.shape[:2])
            vars(self).update(block_tables=tables.reshape(0, 0) if tables.shape == (0,) else tables)
        vars(self).update(
            kv_lens=keys,
            q_lens=queries,
            key_ranges=ranges_tensor(key_ranges),
            max_kv_len=_bounds(max_kv_len, queries.numel()),
            first_keys=_optional("first_keys", first_keys),
        )
        _check_shapes(self)
        if max_kv_len is None:
            checked_lengths("kv_lens", keys)
        checked_lengths("q_lens", queries)

    @classmethod
    @untraced("a batch")
    def contiguous(
        cls,
        kv_lens: "Indices | None" = None,
        q_lens: "Indices | None" = None,
        *,
        key_ranges: "Indices | None" = None,
        cu_seqlens_q: "Indices | None" = None,
        cu_seqlens_k: "Indices | None" = None,
        first_keys: "Indices | None" = None,
    ) -> Self:
        """Makes a batch in which sequence i has only block i, for `Backend.plan_uncached` or a contiguous cache.

        It takes the constructor's arguments of the same names, and raises the same errors.
        """
        queries = _lengths("q_lens", q_lens, "cu_seqlens_q", cu_seqlens_q, on_host=True)
        tables = torch.from_numpy(np.arange(queries.numel(), dtype=np.int32)[:, None])
        return cls(tables, kv_lens, queries, key_ranges=key_ranges, cu_seqlens_k=cu_seqlens_k, first_keys=first_keys)

    @classmethod
    @untraced("a batch")
    def ragged(
        cls,
        block_ids: Indices,
        table_offsets: Indices,
        kv_lens: "Indices | None" = None,
        q_lens: "Indices | None" = None,
        *,
        key_ranges: "Indices | None" = None,
        cu_seqlens_q: "Indices | None" = None,
        cu_seqlens_k: "Indices | None" = None,
        block_size: int | None = None,
        first_keys: "Indices | None" = None,
    ) -> Self:
        """Makes a batch from one flat list of block ids, so that a long sequence costs the short ones no padding.

        Each sequence has one list of blocks, or with per-head paging one for each KV head. A list ends with the block
        that holds its last key. Leading blocks that are behind a window or a chunk may be left out.

        Args:
            block_ids: All the lists' ids, back to back.
            table_offsets: `[lists + 1]` on the host. List i is `block_ids[table_offsets[i]:table_offsets[i + 1]]`.
            kv_lens: The number of keys in each list, on the host, in any form that the constructor takes.
            q_lens: The number of queries of each sequence, `[seqs]`, on the host.
            key_ranges: The keys that each query sees, `[tokens, 2]`, as for the constructor.
            cu_seqlens_q: Cumulative offsets from 0, `[seqs + 1]`, in place of `q_lens`.
            cu_seqlens_k: Cumulative offsets from 0, `[lists + 1]`, in place of `kv_lens`.
            block_size: The cache's block size. If leading blocks are left out, `block_tables` needs it to put the
                other ids in their columns.
            first_keys: Each sequence's first visible key, `[seqs]`, as for the constructor.

        Raises:
            HalError: If the shapes describe different batches. The numbers are checked later, by the plan.
        """
        meta = cls.__new__(cls)
        tables = RaggedTables(index_tensor("block_ids", block_ids), _host_tensor("table_offsets", table_offsets))
        queries = _lengths("q_lens", q_lens, "cu_seqlens_q", cu_seqlens_q, on_host=True)
        keys = _lengths("kv_lens", kv_lens, "cu_seqlens_k", cu_seqlens_k, on_host=True)
        seqs, lists = queries.numel(), tables.offsets.numel() - 1
        if keys.ndim == 1 and lists > seqs > 0 and lists % seqs == 0:
            keys = _unflatten(keys, seqs, lists // seqs)
        vars(meta).update(
            ragged_tables=tables,
            kv_lens=keys,
            q_lens=queries,
            key_ranges=ranges_tensor(key_ranges),
            first_keys=_optional("first_keys", first_keys),
            _block_size=None if block_size is None else integer("block_size", block_size),
        )
        _check_shapes(meta)
        return meta

    @cached_property
    @allocating("dense block tables")
    def block_tables(self) -> torch.Tensor:
        """The block ids as `[seqs, blocks]` or `[seqs, kv_heads, blocks]`.

        For a ragged batch they are padded with -1, and made only when they are first asked for.
        """
        assert self.ragged_tables is not None
        lengths = checked_lengths("kv_lens", self.kv_lens).ravel()
        tables = self.ragged_tables.dense(cdiv(lengths, self._block_size) if self._block_size else None, padding=-1)
        return tables.view(*self.kv_lens.shape, tables.shape[1])

    @property
    def mode(self) -> ForwardMode:
        """The kind of step that this is, which follows from `q_lens`."""
        q_lens = self.q_lens.numpy()
        if not (q_lens > 1).any():
            return ForwardMode.DECODE
        return ForwardMode.MIXED if (q_lens == 1).any() else ForwardMode.EXTEND


def check_again(meta: ForwardMeta) -> None:
    """A batch's tensors are the caller's, who may have resized or freed one since the batch was made."""
    tensors = {"kv_lens": meta.kv_lens, "q_lens": meta.q_lens, "key_ranges": meta.key_ranges}
    tensors.update(first_keys=meta.first_keys)
    if (ragged := meta.ragged_tables) is None:
        tensors.update(block_tables=meta.block_tables, max_kv_len=meta.max_kv_len)
    else:
        tensors.update(block_ids=ragged.block_ids, table_offsets=ragged.offsets)
    for name, tensor in tensors.items():
        if tensor is not None:
            index_tensor(name, tensor)
    _check_shapes(meta)


def _check_shapes(meta: ForwardMeta) -> None:
    """Refuses tables and lengths that describe different batches."""
    if meta.first_keys is not None and meta.first_keys.shape != meta.q_lens.shape:
        found, wanted = tuple(meta.first_keys.shape), tuple(meta.q_lens.shape)
        raise HalError(f"first_keys has shape {found}, but must have the shape of q_lens, {wanted}.")
    if meta.ragged_tables is not None:
        return _check_ragged_shapes(meta, meta.ragged_tables)
    shape = tuple(meta.block_tables.shape)
    if len(shape) not in (2, 3):
        raise HalError(f"block_tables has shape {shape}, but must be [seqs, blocks] or [seqs, kv_heads, blocks].")
    for name, wanted in (("kv_lens", shape[:-1]), ("q_lens", shape[:1]), ("max_kv_len", shape[:1])):
        tensor = getattr(meta, name)
        if tensor is not None and tensor.shape != wanted:
            raise HalError(f"{name} has shape {tuple(tensor.shape)}, but block_tables of shape {shape} need {wanted}.")
    return None


def checked_lengths(name: str, tensor: torch.Tensor) -> np.ndarray:
    """Returns a checked int64 copy. The copy is what is checked, because the caller may still change the tensor."""
    lengths = tensor.numpy().astype(np.int64, order="C")
    if largest(lengths.view(np.uint64)) > INT32_MAX:  # a negative length is a huge one when unsigned
        wrong = lengths.min() if lengths.min() < 0 else lengths.max()
        raise HalError(f"{name} holds {wrong}, but lengths must be from 0 to {INT32_MAX}.")
    return lengths


def _check_ragged_shapes(meta: ForwardMeta, tables: RaggedTables) -> None:
    lists = tuple(meta.kv_lens.shape)
    if tables.from_first and lists != (seqs := len(tables.offsets) - 1,):
        raise HalError(f"kv_lens has shape {lists}, but block_tables for {seqs} sequences need ({seqs},).")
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
        bound = ", or give max_kv_len" if name in ("kv_lens", "cu_seqlens_k") else ""
        raise HalError(
            f"{name} is on {tensor.device}, but lengths live on the host. Pass a CPU tensor or a list{bound}."
        )
    return tensor


def _lengths(name: str, lengths: object, offsets_name: str, offsets: object, *, on_host: bool) -> torch.Tensor:
    """The lengths, whether they were given as such or as cumulative offsets."""
    if (lengths is None) == (offsets is None):
        raise HalError(f"Pass either {name} or {offsets_name}, and not both.")
    read = _host_tensor if on_host else index_tensor
    return read(name, lengths) if offsets is None else _differences(offsets_name, read(offsets_name, offsets))


def _differences(name: str, offsets: torch.Tensor) -> torch.Tensor:
    if offsets.ndim != 1 or not len(offsets):
        raise HalError(f"{name} has shape {tuple(offsets.shape)}, but must be flat, with one more than the lengths.")
    if not offsets.is_cpu:
        return offsets.diff()  # a decrease gives a negative length, which is refused where lengths are checked
    numbers = offsets.numpy()
    if numbers[0] != 0 or (numbers[1:] < numbers[:-1]).any():
        raise HalError(f"{name} as cumulative offsets must start at 0 and never decrease.")
    return torch.from_numpy(numbers[1:] - numbers[:-1])


def _optional(name: str, indices: object) -> torch.Tensor | None:
    return None if indices is None else index_tensor(name, indices)


def ranges_tensor(key_ranges: object) -> torch.Tensor | None:
    if key_ranges is None:
        return None
    ranges = index_tensor("key_ranges", key_ranges)
    return ranges.reshape(0, 2) if ranges.shape == (0,) else ranges


def _bounds(max_kv_len: object, seqs: int) -> torch.Tensor | None:
    """[seqs], on the host."""
    if max_kv_len is None:
        return None
    if isinstance(max_kv_len, Number):
        return torch.from_numpy(np.full(seqs, integer("max_kv_len", max_kv_len, least=0)))
    bounds = _host_tensor("max_kv_len", max_kv_len)
    return bounds if bounds.ndim else bounds.expand(seqs)


def _unflatten(lengths: torch.Tensor, seqs: int, heads: int) -> torch.Tensor:
    if len(lengths) == seqs * heads + 1:
        lengths = _differences("kv_lens", lengths)
    if len(lengths) != seqs * heads:
        raise HalError(
            f"kv_lens has {len(lengths)} entries, but per-head block_tables for {seqs} sequences of {heads} heads "
            f"need shape ({seqs}, {heads}), {seqs * heads} flat lengths or {seqs * heads + 1} cumulative offsets."
        )
    return lengths.reshape(seqs, heads)
