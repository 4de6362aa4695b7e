"""Turns a call's lengths and tables into a planned step, which the next layers' calls use again.

A step is known by the numbers that it was made from, and never by a tensor's identity, address or version. So it
stays right however the caller changes a tensor.
"""

import ctypes
import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

import hal
from hal.flash_attn import _plans
from hal.flash_attn._batch import Batch, check_blocks, offsets
from hal.flash_attn._route import Route

_BAD_SLOT = -2
_SMALL_TABLE_BYTES = 1 << 15
_Contents: TypeAlias = tuple[torch.Size, torch.dtype, bytes]


class Step(NamedTuple):
    numbers: tuple[Any, ...]
    """What it was made from, if it can be used again."""
    attend: _plans.Attend
    slots: torch.Tensor | None = None
    """Where the appended rows go."""
    cached: Any = None
    """`[seqs, lists]`: the lengths before the append, as an array or a tensor on the device."""
    batch: Batch | None = None


class Cached(NamedTuple):
    """The sizes and indices of a call on a cache. Their shapes have been checked, but not their numbers."""

    seqs: int
    queries: int
    appended: int
    lengths: torch.Tensor | int
    table: torch.Tensor | None
    """A block table, or `[seqs]` rows of a contiguous cache. With None, sequence i has row i."""
    leftpad: torch.Tensor | None
    slopes_by_sequence: bool


def _take(route: Route) -> Step | None:
    try:
        step: Step = route.idle.pop()
    except IndexError:
        return None
    return step


def keep(route: Route, step: Step) -> None:
    """Leaves a step for the next call. One on copies is dropped, since its plans hold those copies."""
    if route.in_place:
        route.idle[:] = (step,)


def room(route: Route, table: torch.Tensor | None) -> int:
    """The most keys that a sequence can have."""
    return route.block_size * (1 if table is None or table.ndim == 1 else table.shape[-1])


def _contents(route: Route, table: torch.Tensor | None, longest: int) -> _Contents | None:
    """A copy of a table. If it is wide, as for an engine's longest possible sequence, only of the columns in use."""
    if longest > room(route, table):
        holder = "the cache" if table is None or table.ndim == 1 else "its block_table"
        raise hal.HalError(
            f"A sequence has {longest} keys, but {holder} has room for {room(route, table)}. "
            "Make that larger, or correct the lengths."
        )
    if table is None:
        return None
    if table.nbytes > _SMALL_TABLE_BYTES and table.ndim > 1:
        table = table[..., : max(-(-longest // route.spec.block_size), 0)]
    if not (table.is_cpu and table.is_contiguous()):
        table = table.contiguous().cpu()
    # `numpy` is slower, and after it torch would refuse to resize the caller's tensor.
    return table.shape, table.dtype, ctypes.string_at(table.data_ptr(), table.nbytes)


def _table_of(contents: _Contents) -> np.ndarray:
    shape, dtype, data = contents
    ids: np.ndarray = _as_table(np.ndarray(shape, np.int32 if dtype is torch.int32 else np.int64, data))
    return ids


def _as_table(ids: Any) -> Any:
    """An array or a tensor, as `[seqs, lists, blocks]`."""
    return ids if ids.ndim == 3 else ids[:, None] if ids.ndim == 2 else ids[:, None, None]


def on_cache(route: Route, call: Cached) -> Step:
    """Reads the indices on the host, and checks them all."""
    seqs, queries, appended, given, table, leftpad, slopes_by_sequence = call
    lengths = [given] * seqs if isinstance(given, int) else (given if given.ndim == 1 else given.flatten()).tolist()
    ids = _contents(route, table, max(lengths, default=0) + appended)
    first_keys = [0] * seqs if leftpad is None else leftpad.tolist()
    numbers = lengths, (queries, appended, slopes_by_sequence, first_keys, ids)
    last = _take(route)
    if last is not None and last.numbers == numbers:
        return last
    is_alike = last is not None and last.numbers[1:] == numbers[1:]  # as in most decode steps
    if last is not None and is_alike and appended <= 1 and _advance(last, lengths):
        slots = None if last.slots is None else last.slots + 1
        return Step(numbers, last.attend, slots, last.cached + 1, last.batch)

    if lengths and min(lengths) < 0:
        raise hal.HalError(f"cache_seqlens holds {min(lengths)}, but a length cannot be negative.")
    if leftpad is not None and not all(0 <= first <= end for first, end in zip(first_keys, lengths, strict=True)):
        raise hal.HalError("cache_leftpad must be from 0 to cache_seqlens, which counts the padding too.")
    cached = _by_list(route, np.array(lengths, np.int64), seqs)
    if last is not None and last.batch is not None and is_alike:
        batch = last.batch
        np.add(cached, appended, out=batch.kv_lens)
    else:
        blocks = np.arange(seqs)[:, None, None] if ids is None else _table_of(ids)
        batch = Batch(blocks, cached + appended, np.array([queries] * seqs, np.int64), np.array(first_keys, np.int64))
    check_blocks("cache_batch_idx" if table is None or table.ndim == 1 else "block_table", route, batch, appended)
    slots = None
    if appended and seqs:
        positions = cached[:, None] if appended == 1 else cached[:, None] + np.arange(appended)[:, None]
        slots = torch.from_numpy(_slots(route, batch.table, positions, np.arange))
        if not route.on_host:
            slots = slots.to(route.backend.device)
    return Step(numbers, _plans.plan(route, batch, slopes_by_sequence, last and last.attend), slots, cached, batch)


def _advance(last: Step, lengths: list[int]) -> bool:
    """Moves the last step's plan on, if each length has grown by one within its block."""
    has_grown = lengths == [length + 1 for length in last.numbers[0]]
    return has_grown and isinstance(last.attend, _plans.InPlace) and last.attend.plan.advance()


def stays_on_device(route: Route, call: Cached) -> bool:
    """Whether the kernels can take the lengths from the device, so that the host need not wait to read them."""
    backend, lengths = route.backend, call.lengths
    return (
        backend.capabilities.device_lengths
        and route.in_place
        and not (route.attention.key_ranges or call.slopes_by_sequence)
        and isinstance(lengths, torch.Tensor)
        and lengths.device == backend.device
        and (call.table is None or call.table.device == backend.device)
        and bool(call.seqs * room(route, call.table))
    )


def on_device(route: Route, call: Cached) -> Step:
    """Numbers that are not read cannot be compared, so this plans in every call. The kernels flag a bad index."""
    assert isinstance(call.lengths, torch.Tensor)
    device, most, per_head = route.backend.device, room(route, call.table), route.spec.per_head
    table = _as_table(torch.arange(call.seqs, device=device) if call.table is None else call.table)
    cached = _by_list(route, call.lengths.long().flatten(), call.seqs)
    slots = None
    if call.appended:
        arange = functools.partial(torch.arange, device=device)
        positions = cached[:, None] + arange(call.appended)[:, None]
        inside = positions.clamp(0, most - 1)
        slots = _slots(route, table.long().clamp(-1, route.blocks), inside, arange)
        slots = slots.masked_fill((inside != positions).view(slots.shape) | (slots < 0), _BAD_SLOT)  # -1 is padding
    table, kv_lens = (x if per_head else x[:, 0] for x in (table, cached + call.appended))
    meta, last = hal.ForwardMeta(table, kv_lens, [call.queries] * call.seqs, max_kv_len=most), _take(route)
    return Step((), _plans.InPlace(route, meta, last and last.attend), slots, cached)


def on_offsets(
    route: Route, cu_q: list[int], cu_k: list[int], tokens: int, table: torch.Tensor | None, slopes_by_sequence: bool
) -> Step:
    """For sequences of any lengths. Without a table, their keys lie back to back in one block."""
    q_lens = np.diff(offsets("cu_seqlens_q", cu_q, tokens))
    ends = offsets("cu_seqlens_k", cu_k, route.block_size if table is None else None)
    seqs = len(q_lens)
    if table is None:
        batch = Batch(np.zeros((seqs, 1, 1), np.int64), ends[1:, None], q_lens, ends[:-1])
        return Step((), _plans.plan(route, batch, slopes_by_sequence, None))
    kv_lens = _by_list(route, np.diff(ends), seqs)
    ids = _contents(route, table, int(kv_lens.max(initial=0)))
    numbers, last = (slopes_by_sequence, cu_q, cu_k, ids), _take(route)
    if last is not None and last.numbers == numbers:
        return last
    assert ids is not None
    batch = Batch(_table_of(ids), kv_lens, q_lens, np.zeros(seqs, np.int64))
    check_blocks("block_table", route, batch, 0)
    return Step(numbers, _plans.plan(route, batch, slopes_by_sequence, last and last.attend))


def _by_list(route: Route, lengths: Any, seqs: int) -> Any:
    """Flat lengths, of each list or of each sequence, as `[seqs, lists]`."""
    lists = route.kind.table_heads or 1
    return lengths.reshape(seqs, lists) if len(lengths) == seqs * lists else lengths[:, None][:, [0] * lists]


def _slots(route: Route, table: Any, positions: Any, arange: Any) -> Any:
    """The slots of int64 positions `[seqs, tokens, lists]`, as `write` takes them. All are arrays, or all tensors."""
    (seqs, lists, width), columns = table.shape, positions // route.block_size
    blocks = table.take(arange(0, seqs * lists * width, width).reshape(seqs, 1, lists) + columns)
    slots = positions + (blocks - columns) * route.block_size
    return slots.reshape((-1, lists) if route.spec.per_head else -1)
