"""A batch, copied and checked against a spec, in the one form that kernels take."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch

from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal._core.meta import Capacity, ForwardMeta, check_shapes, checked_lengths
from hal._core.ragged import RaggedTables
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.values import INT32_MAX, instance


@dataclass(frozen=True, eq=False)
class _StepFields:
    """Apart from `Step`, so that `block_tables` is a field and can also be made on demand."""

    block_tables: torch.Tensor = field(repr=False)
    kv_lens: torch.Tensor
    q_lens: torch.Tensor
    tokens: int
    max_kv_len: int
    blocks_needed: int


class Step(_StepFields):
    """A plan's own copy of a batch. L is kv_heads with per-head paging, and 1 without.

    block_ids: int32, flat. Column c of list (s, l) is `block_ids[table_starts[s, l] + c]`. Only the columns that
        attention follows exist: none behind a window or a chunk, and none of a sequence without queries. On the
        host they are from 0 to `blocks_needed - 1`. On a device, they are unchecked.
    table_starts: int64 [seqs, L], on the host. A start may be negative.
    block_tables: the same ids as int32 [seqs, L, blocks]. A ragged batch is made dense only if this is asked for.
    kv_lens: int32 [seqs, L], on the host.
    q_lens: int32 [seqs], on the host.
    """

    _ragged: RaggedTables

    @classmethod
    def from_ragged(cls, tables: RaggedTables, table_starts: torch.Tensor, **fields: object) -> Self:
        step = cls.__new__(cls)
        vars(step).update(fields, _ragged=tables, block_ids=tables.block_ids, table_starts=table_starts)
        return step

    @cached_property
    def block_tables(self) -> torch.Tensor:  # type: ignore[override]
        ends = self._ragged.offsets.numpy()[1:] - self.table_starts.numpy().ravel()
        tables = self._ragged.dense(ends, padding=0)
        return tables.view(*self.kv_lens.shape, tables.shape[1])

    @cached_property
    def block_ids(self) -> torch.Tensor:
        return self.block_tables.contiguous().view(-1)

    @cached_property
    def table_starts(self) -> torch.Tensor:
        seqs, lists, width = self.block_tables.shape
        return torch.from_numpy(np.arange(seqs * lists, dtype=np.int64).reshape(seqs, lists) * width)


def make_step(spec: CacheSpec, attention: AttentionSpec, meta: ForwardMeta, keep_on: torch.device | None) -> Step:
    """Tables that are on `keep_on` stay there unchecked. Any others are checked on the host."""
    check_shapes(instance("meta", meta, ForwardMeta))  # again: its tensors are the caller's to change
    q_lens = checked_lengths("q_lens", meta.q_lens)
    kv_lens = checked_lengths("kv_lens", meta.kv_lens).reshape(len(q_lens), _lists_per_sequence(spec, meta))
    tokens, longest = int(q_lens.sum()), int(kv_lens.max(initial=0))
    if tokens > INT32_MAX:
        raise HalError(f"q_lens add up to {tokens}, but a step holds at most {INT32_MAX} tokens. Split the batch.")
    columns = _Columns.of(spec, attention, kv_lens, q_lens)
    fields = {"kv_lens": _int32(kv_lens), "q_lens": _int32(q_lens), "tokens": tokens, "max_kv_len": longest}
    if meta.ragged_tables is not None:
        ragged, starts, blocks_needed = _copy_ragged(meta.ragged_tables, columns, keep_on)
        return Step.from_ragged(ragged, torch.from_numpy(starts), blocks_needed=blocks_needed, **fields)
    width, given = cdiv(longest, spec.block_size), meta.block_tables.shape[-1]
    if width > given:
        raise HalError(
            f"kv_lens holds {longest}, which needs {width} blocks of {spec.block_size}, "
            f"but block_tables has {given} for each sequence. Add blocks, or correct the length."
        )
    tables, blocks_needed = _copy_dense(meta.block_tables[..., :width].reshape(*kv_lens.shape, width), columns, keep_on)
    return Step(tables, blocks_needed=blocks_needed, **fields)  # type: ignore[arg-type]


def check_capacity(step: Step, capacity: Capacity) -> None:
    for name, size in (("seqs", len(step.q_lens)), ("tokens", step.tokens), ("kv_len", step.max_kv_len)):
        if size > getattr(capacity, name):
            raise HalError(f"This step needs {name}={size}, more than the plan's {capacity}. Plan a larger capacity.")


@dataclass(frozen=True)
class _Columns:
    """Each [seqs, L]: a list's keys fill `end` columns of its table, and attention reads the last `followed`."""

    end: np.ndarray
    followed: np.ndarray

    @classmethod
    def of(cls, spec: CacheSpec, attention: AttentionSpec, kv_lens: np.ndarray, q_lens: np.ndarray) -> Self:
        end = followed = cdiv(kv_lens, spec.block_size)
        if attention.window is not None:
            first_key = np.maximum(kv_lens - q_lens[:, None] - attention.window + 1, 0)
            followed = end - first_key // spec.block_size
        return cls(end, followed * (q_lens > 0)[:, None])

    def name(self, index: int) -> str:
        """The list at a flat index, for a message."""
        seq, head = divmod(index, self.end.shape[1])
        return f"sequence {seq}" + (f", head {head}" if self.end.shape[1] > 1 else "")


def _lists_per_sequence(spec: CacheSpec, meta: ForwardMeta) -> int:
    lists, heads = meta.kv_lens.shape, spec.num_kv_heads
    if spec.per_head and (lists[1:] == (heads,) or not lists[0]):
        return heads
    if not spec.per_head and len(lists) == 1:
        return 1
    if meta.ragged_tables is None:
        name, shape, blocks = "block_tables", tuple(meta.block_tables.shape), ", blocks"
    else:
        name, shape, blocks = "kv_lens", tuple(lists), ""
    found = f"{name} has rank {len(shape)}, {shape}, but the spec is"
    if spec.per_head:
        raise HalError(f"{found} per_head. Pass [seqs, {heads}{blocks}].")
    raise HalError(f"{found} not per_head. Pass [seqs{blocks}], or set per_head=True.")


def _copy_dense(tables: torch.Tensor, columns: _Columns, keep_on: torch.device | None) -> tuple[torch.Tensor, int]:
    """An int32 copy of tables [seqs, L, blocks], with 0 where attention does not follow, and the blocks it needs."""
    if tables.device == keep_on:
        return _unchecked(tables), 0
    column, end = np.arange(tables.shape[2], dtype=np.int32), columns.end.astype(np.int32)[..., None]
    live = column < end
    if (first := columns.end - columns.followed).any():
        live &= column >= first.astype(np.int32)[..., None]
    ids = tables.cpu().numpy() * live
    largest = _largest_id(ids)
    if largest >= INT32_MAX:
        index, entry = divmod(_first_bad_id(ids), tables.shape[2])
        raise _bad_id("block_tables", ids.reshape(-1, tables.shape[2])[index, entry], entry, columns.name(index))
    return _int32(ids), largest + 1 if columns.followed.any() else 0


def _copy_ragged(
    tables: RaggedTables, columns: _Columns, keep_on: torch.device | None
) -> tuple[RaggedTables, np.ndarray, int]:
    """An int32 copy, with 0 where attention does not follow; each list's start; and the blocks that it needs."""
    offsets, counts = tables.checked_offsets()
    end, followed = columns.end.ravel(), columns.followed.ravel()
    if (misfits := (counts < followed) | (counts > end)).any():
        index = int(misfits.argmax())
        raise HalError(
            f"block_ids has {counts[index]} ids for {columns.name(index)}, but its keys fill {end[index]} blocks, and "
            f"attention reads the last {followed[index]}. End each list at its last key's block, or correct kv_lens."
        )
    starts = offsets[1:] - end
    if tables.block_ids.device == keep_on:
        copied, blocks_needed = _unchecked(tables.block_ids), 0
    else:
        ids, followed_count = tables.block_ids.cpu().numpy().copy(), followed.sum()
        if followed_count < len(ids):
            ids *= np.arange(len(ids)) >= np.repeat(offsets[1:] - followed, counts)
        largest = _largest_id(ids)
        if largest >= INT32_MAX:
            place = _first_bad_id(ids)
            index = int(np.searchsorted(offsets, place, side="right")) - 1
            raise _bad_id("block_ids", ids[place], place - starts[index], columns.name(index))
        copied, blocks_needed = _int32(ids), largest + 1 if followed_count else 0
    return RaggedTables(copied, torch.from_numpy(offsets)), starts.reshape(columns.end.shape), blocks_needed


def _unchecked(ids: torch.Tensor) -> torch.Tensor:
    """Clamping keeps a wild 64-bit id wild, where a cast could wrap it into range."""
    return ids.clamp(-1, INT32_MAX).to(torch.int32).contiguous()


def _largest_id(ids: np.ndarray) -> int:
    """Unsigned, so that one pass finds a negative id too."""
    return int(ids.view(f"u{ids.itemsize}").max(initial=0))


def _first_bad_id(ids: np.ndarray) -> int:
    return int(((ids < 0) | (ids >= INT32_MAX)).argmax())


def _bad_id(name: str, block_id: int, entry: int, where: str) -> HalError:
    return HalError(
        f"{name} holds block id {block_id} at entry {entry} of {where}, "
        "which attention must read. Give that entry a block of the cache, or correct kv_lens."
    )


def _int32(numbers: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(numbers, dtype=np.int32))
