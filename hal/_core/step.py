"""A batch, copied and checked against a spec, in the one form that kernels take."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from hal._core.arithmetic import cdiv, largest
from hal._core.errors import HalError
from hal._core.memory import allocating
from hal._core.meta import Capacity, ForwardMeta, RaggedTables, check_again, checked_lengths, ranges_tensor
from hal._core.ranges import visible_ranges
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.values import INT32_MAX, instance


@dataclass(frozen=True, eq=False)
class _StepFields:
    """The fields are in a base class so that `Step.block_tables` can be both a field and a cached property."""

    block_tables: torch.Tensor = field(repr=False)
    kv_lens: torch.Tensor
    """The number of keys in each list, int32 `[seqs, lists]`, on the host."""
    q_lens: torch.Tensor
    """The number of queries of each sequence, int32 `[seqs]`, on the host."""
    tokens: int
    """The number of queries in the step."""
    max_kv_len: int
    """The largest of `kv_lens`."""
    blocks_needed: int
    """One more than the highest block id that attention follows. It is 0 if the ids stayed on the device."""
    key_ranges: torch.Tensor | None = None
    """Each query's `begin` and `end`, int32 `[tokens, 2]` on the host, or None.

    They satisfy `0 <= begin <= end <= length`, where `length` is that of the sequence's longest list.
    """
    device_kv_lens: torch.Tensor | None = None
    """The lengths as the engine left them on the device, int32 `[seqs, lists]` and unchecked, or None.

    Only a backend that declares `device_lengths` gets them. `kv_lens` then holds upper bounds, and the tables are
    dense, unchecked and on the device.
    """


class Step(_StepFields):
    """A plan's own checked copy of a batch, which is what a backend's kernels are given.

    Each sequence has `lists` lists of blocks: one, or with per-head paging one for each KV head. A kernel may read the
    block ids either from `block_tables`, or from `block_ids` and `table_starts`, which never need padding.
    """

    _ragged: RaggedTables

    @classmethod
    def from_ragged(cls, tables: RaggedTables, table_starts: torch.Tensor, **fields: object) -> Self:
        """Makes a step from flat tables that have been checked. Plans call this, and backends need not."""
        step = cls.__new__(cls)
        vars(step).update(fields, _ragged=tables, block_ids=tables.block_ids, table_starts=table_starts)
        return step

    @cached_property
    @allocating("dense block tables")
    def block_tables(self) -> torch.Tensor:
        """The block ids as int32 `[seqs, lists, blocks]`. A ragged batch is padded only if this is asked for."""
        ends = self._ragged.offsets.numpy()[1:] - self.table_starts.numpy().ravel()
        tables = self._ragged.dense(ends, padding=0)
        return tables.view(*self.kv_lens.shape, tables.shape[1])

    @cached_property
    def block_ids(self) -> torch.Tensor:
        """The block ids as one flat int32 tensor. Column c of list (s, l) is `block_ids[table_starts[s, l] + c]`.

        Only the columns that attention follows are sure to exist. That excludes those behind a window or a chunk, and
        those of a sequence without queries. Ids on the host are from 0 to `blocks_needed - 1`, but ids on a device
        are unchecked.
        """
        return self.block_tables.contiguous().view(-1)

    @cached_property
    def table_starts(self) -> torch.Tensor:
        """Where each list's column 0 would be in `block_ids`, int64 `[seqs, lists]` on the host. It may be negative."""
        return _dense_starts(*self.block_tables.shape)


class CheckedMeta(ForwardMeta):
    """A batch whose maker vouches for its tables and lengths, as the pool does. A plan takes its `step` as it is."""

    step: Step
    _per_head: bool

    def __init__(self, spec: CacheSpec, step: Step) -> None:
        own = vars(self)
        own.update(step=step, q_lens=step.q_lens, key_ranges=step.key_ranges, ragged_tables=vars(step).get("_ragged"))
        own.update(_block_size=spec.block_size, _per_head=spec.per_head)
        if self.ragged_tables is None:
            own.update(block_tables=step.block_tables if spec.per_head else step.block_tables[:, 0])

    @cached_property
    def kv_lens(self) -> torch.Tensor:
        return self.step.kv_lens if self._per_head else self.step.kv_lens[:, 0]


def trusted_step(
    attention: AttentionSpec,
    block_ids: np.ndarray,
    table_ends: np.ndarray,
    table_starts: np.ndarray,
    kv_lens: np.ndarray,
    q_lens: np.ndarray,
    key_ranges: object,
) -> Step:
    """block_ids: int32, the lists back to back. table_ends, table_starts: int64 [lists]. kv_lens: [seqs, L]."""
    tokens, longest = int(np.add.reduce(q_lens)), largest(kv_lens)
    if max(tokens, longest) > INT32_MAX:
        raise HalError(f"A step and a sequence hold at most {INT32_MAX} tokens, not {max(tokens, longest)}.")
    if attention.key_ranges:
        key_ranges = visible_ranges(attention, ranges_tensor(key_ranges), None, kv_lens, q_lens)
    offsets = np.zeros(len(table_ends) + 1, np.int64)
    offsets[1:] = table_ends
    return Step.from_ragged(
        RaggedTables(torch.from_numpy(block_ids), torch.from_numpy(offsets)),
        torch.from_numpy(table_starts.reshape(kv_lens.shape)),
        kv_lens=_int32(kv_lens),
        q_lens=_int32(q_lens),
        tokens=tokens,
        max_kv_len=longest,
        blocks_needed=largest(block_ids) + 1 if tokens else 0,
        key_ranges=key_ranges,
    )


def can_advance(spec: CacheSpec, attention: AttentionSpec, step: Step) -> bool:
    """Whether it is a decode step whose tables and ranges also say what the next one would be."""
    if step.device_kv_lens is not None or attention.band is not None or not 0 < step.max_kv_len < INT32_MAX:
        return False
    kv_lens, ranges = step.kv_lens.numpy(), step.key_ranges
    if not ((step.q_lens.numpy() == 1).all() and (kv_lens % spec.block_size).all()):
        return False
    return ranges is None or bool((ranges.numpy()[:, 1] == kv_lens.max(axis=1)).all())


def advanced(step: Step, tokens: int) -> Step:
    """A decode step some tokens later, in the same blocks."""
    if not tokens:
        return step
    later = Step.__new__(Step)
    vars(later).update(vars(step), kv_lens=_int32(step.kv_lens.numpy() + tokens), max_kv_len=step.max_kv_len + tokens)
    if step.key_ranges is not None:
        vars(later).update(key_ranges=_int32(np.add(step.key_ranges.numpy(), (0, tokens))))
    return later


def _dense_starts(seqs: int, lists: int, width: int) -> torch.Tensor:
    return torch.from_numpy(np.arange(seqs * lists, dtype=np.int64).reshape(seqs, lists) * width)


def make_step(
    spec: CacheSpec, attention: AttentionSpec, meta: ForwardMeta, keep_on: torch.device | None, keep_lengths: bool
) -> Step:
    """Copies and checks a batch. Tables on `keep_on` stay there unchecked, as do lengths with `keep_lengths`."""
    if type(meta) is CheckedMeta:
        return meta.step
    check_again(instance("meta", meta, ForwardMeta))
    q_lens = checked_lengths("q_lens", meta.q_lens)
    tokens, lists = int(q_lens.sum()), (len(q_lens), _lists_per_sequence(spec, meta))
    if tokens > INT32_MAX:
        raise HalError(f"q_lens add up to {tokens}, but a step holds at most {INT32_MAX} tokens. Split the batch.")
    keep_lengths &= attention.band is None  # its ranges follow from the queries' exact positions
    on_device = keep_lengths and meta.max_kv_len is not None and meta.kv_lens.device == keep_on
    kv_lens = _upper_bounds(spec, meta, lists) if on_device else _exact_lengths(meta, lists)
    longest, columns = largest(kv_lens), _Columns.of(spec, attention, kv_lens, q_lens)
    fields: dict[str, Any] = {
        "kv_lens": _int32(kv_lens),
        "q_lens": _int32(q_lens),
        "tokens": tokens,
        "max_kv_len": longest,
        "key_ranges": visible_ranges(attention, meta.key_ranges, meta.first_keys, kv_lens, q_lens),
        "device_kv_lens": _unchecked(meta.kv_lens).reshape(lists) if on_device else None,
    }
    if meta.ragged_tables is not None:
        ragged, starts, blocks_needed = _copy_ragged(meta.ragged_tables, columns, keep_on)
        return Step.from_ragged(ragged, torch.from_numpy(starts), blocks_needed=blocks_needed, **fields)
    tables = meta.block_tables.to(keep_on) if on_device else meta.block_tables
    width, given = cdiv(longest, spec.block_size), tables.shape[-1]
    if width > given:
        raise HalError(
            f"kv_lens holds {longest}, which needs {width} blocks of {spec.block_size}, "
            f"but block_tables has {given} for each sequence. Add blocks, or correct the length."
        )
    if tables.device == keep_on:
        return Step(_unchecked(tables[..., :width]).reshape(*lists, width), blocks_needed=0, **fields)
    ids, blocks_needed = _copy_dense(tables.cpu().numpy()[..., :width].reshape(*lists, width), columns)
    step = Step(torch.from_numpy(ids), blocks_needed=blocks_needed, **fields)
    # The flat form would be made on demand, but numpy makes it here in a fraction of the time.
    vars(step).update(block_ids=torch.from_numpy(ids.ravel()), table_starts=_dense_starts(*ids.shape))
    return step


def check_capacity(step: Step, capacity: Capacity) -> None:
    sizes = {"seqs": len(step.q_lens), "tokens": step.tokens, "kv_len": step.max_kv_len}
    if capacity.q_len is not None:
        sizes["q_len"] = largest(step.q_lens.numpy())
    for name, size in sizes.items():
        if size > getattr(capacity, name):
            raise HalError(f"This step needs {name}={size}, more than the plan's {capacity}. Plan a larger capacity.")


def _exact_lengths(meta: ForwardMeta, lists: tuple[int, int]) -> np.ndarray:
    kv_lens = checked_lengths("kv_lens", meta.kv_lens.cpu()).reshape(lists)
    if meta.max_kv_len is not None:
        bounds = checked_lengths("max_kv_len", meta.max_kv_len)
        if (beyond := (kv_lens > bounds[:, None]).any(axis=1)).any():
            seq = int(beyond.argmax())
            raise HalError(
                f"kv_lens holds {kv_lens[seq].max()} for sequence {seq}, but max_kv_len is {bounds[seq]}. "
                "Raise the bound, or correct the length."
            )
    return kv_lens


def _upper_bounds(spec: CacheSpec, meta: ForwardMeta, lists: tuple[int, int]) -> np.ndarray:
    """No list can be longer than its table, however loose its bound is."""
    assert meta.max_kv_len is not None
    bounds = np.minimum(checked_lengths("max_kv_len", meta.max_kv_len), meta.block_tables.shape[-1] * spec.block_size)
    return np.repeat(bounds[:, None], lists[1], axis=1)


class _Columns(NamedTuple):
    """Each [seqs, L]: a list's keys fill `end` columns of its table, and attention reads the last `followed`."""

    end: np.ndarray
    followed: np.ndarray

    @classmethod
    def of(cls, spec: CacheSpec, attention: AttentionSpec, kv_lens: np.ndarray, q_lens: np.ndarray) -> Self:
        end = followed = cdiv(kv_lens, spec.block_size)
        if attention.window or attention.chunk:
            first_query = np.maximum(kv_lens - q_lens[:, None], 0)
            behind = first_query % attention.chunk if attention.chunk else first_query
            first_key = first_query - np.minimum(behind, (attention.window or INT32_MAX) - 1)
            followed = end - first_key // spec.block_size
        if np.count_nonzero(q_lens) < len(q_lens):
            followed = followed * (q_lens > 0)[:, None]
        return cls(end, followed)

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


def _copy_dense(tables: np.ndarray, columns: _Columns) -> tuple[np.ndarray, int]:
    """An int32 copy of tables [seqs, L, width], with 0 where attention does not follow, and the blocks it needs."""
    width = tables.shape[2]
    if not np.count_nonzero(width - columns.followed):
        ids = tables.copy()
    else:
        column, end = np.arange(width, dtype=np.int32), columns.end.astype(np.int32)[..., None]
        live = column < end
        if np.count_nonzero(first := columns.end - columns.followed):
            live &= column >= first.astype(np.int32)[..., None]
        ids = tables * live
    highest = _largest_id(ids)
    if highest >= INT32_MAX:
        index, entry = divmod(_first_bad_id(ids), width)
        raise _bad_id("block_tables", ids.reshape(-1, width)[index, entry], entry, columns.name(index))
    return np.ascontiguousarray(ids, dtype=np.int32), highest + 1 if np.count_nonzero(columns.followed) else 0


def _copy_ragged(
    tables: RaggedTables, columns: _Columns, keep_on: torch.device | None
) -> tuple[RaggedTables, np.ndarray, int]:
    """An int32 copy, with 0 where attention does not follow; each list's start; and the blocks that it needs."""
    offsets, counts = tables.checked_offsets()
    end, followed = columns.end.ravel(), columns.followed.ravel()
    name = "block_tables" if tables.from_first else "block_ids"
    if tables.from_first:
        if (short := (counts < end) & (followed > 0)).any():
            index = int(short.argmax())
            raise _bad_id(name, -1, counts[index], columns.name(index))
        tables = tables.cut_to(np.where(followed > 0, end, 0))
        offsets, counts = tables.checked_offsets()
    if np.count_nonzero(misfits := (counts < followed) | (counts > end)):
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
        highest = _largest_id(ids)
        if highest >= INT32_MAX:
            place = _first_bad_id(ids)
            index = int(np.searchsorted(offsets, place, side="right")) - 1
            raise _bad_id(name, ids[place], place - starts[index], columns.name(index))
        copied, blocks_needed = _int32(ids), highest + 1 if followed_count else 0
    return RaggedTables(copied, torch.from_numpy(offsets)), starts.reshape(columns.end.shape), blocks_needed


def _unchecked(ids: torch.Tensor) -> torch.Tensor:
    """Converts ids to int32. Clamping keeps a bad 64-bit id out of range, where a cast could wrap it into range."""
    return ids.clamp(-1, INT32_MAX).to(torch.int32).contiguous()


def _largest_id(ids: np.ndarray) -> int:
    """Takes the ids as unsigned, so that a negative one comes out as a huge one in the same pass."""
    return largest(ids.view(f"u{ids.itemsize}"))


def _first_bad_id(ids: np.ndarray) -> int:
    return int(((ids < 0) | (ids >= INT32_MAX)).argmax())


def _bad_id(name: str, block_id: int, entry: int, where: str) -> HalError:
    return HalError(
        f"{name} holds block id {block_id} at entry {entry} of {where}, "
        "which attention must read. Give that entry a block of the cache, or correct kv_lens."
    )


def _int32(numbers: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(numbers, dtype=np.int32))
