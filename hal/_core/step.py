"""A batch, copied and checked against a spec, in the one form that kernels take."""

from dataclasses import dataclass

import numpy as np
import torch

from hal._core.errors import HalError
from hal._core.meta import Capacity, ForwardMeta, check_meta
from hal._core.specs import CacheSpec
from hal._core.values import INT32_MAX, instance


@dataclass(frozen=True, eq=False)
class Step:
    """A plan's own copy of a batch. L is kv_heads with per-head paging, and 1 without.

    block_tables: int32 [seqs, L, blocks], wide enough for every length. On the host, the entries that
        attention follows are from 0 to `blocks_needed - 1`. On a device, they are unchecked.
    kv_lens: int32 [seqs, L], on the host.
    q_lens: int32 [seqs], on the host.
    """

    block_tables: torch.Tensor
    kv_lens: torch.Tensor
    q_lens: torch.Tensor
    tokens: int
    max_kv_len: int
    blocks_needed: int


def make_step(spec: CacheSpec, window: int | None, meta: ForwardMeta, keep_on: torch.device | None) -> Step:
    """Tables that are on `keep_on` stay there unchecked. Any others are checked on the host."""
    check_meta(instance("meta", meta, ForwardMeta))  # again: its tensors are the caller's to change
    tables = _tables_by_head(spec, meta.block_tables)
    q_lens = meta.q_lens.numpy().astype(np.int64)
    kv_lens = meta.kv_lens.numpy().astype(np.int64).reshape(tables.shape[:2])
    tokens, longest = int(q_lens.sum()), int(kv_lens.max(initial=0))
    if tokens > INT32_MAX:
        raise HalError(f"q_lens add up to {tokens}, but a step holds at most {INT32_MAX} tokens. Split the batch.")
    width = -(-longest // spec.block_size)
    if width > tables.shape[2]:
        raise HalError(
            f"kv_lens holds {longest}, which needs {width} blocks of {spec.block_size}, "
            f"but block_tables has {tables.shape[2]} for each sequence. Add blocks, or correct the length."
        )
    if tables.device == keep_on:
        # Clamping keeps a wild 64-bit id wild, where a cast could wrap it into range.
        tables, blocks_needed = tables[..., :width].clamp(-1, INT32_MAX).to(torch.int32).contiguous(), 0
    else:
        end = np.where(q_lens[:, None] > 0, -(-kv_lens // spec.block_size), 0)
        first = None if window is None else np.maximum(kv_lens - q_lens[:, None] - window + 1, 0) // spec.block_size
        followed = _followed_entries(tables.cpu().numpy()[..., :width], first, end)
        blocks_needed = int(followed.max(initial=0)) + 1 if end.any() else 0
        tables = torch.from_numpy(followed)
    lengths = (torch.from_numpy(lens.astype(np.int32, order="C")) for lens in (kv_lens, q_lens))
    return Step(tables, next(lengths), next(lengths), tokens, longest, blocks_needed)


def check_capacity(step: Step, capacity: Capacity) -> None:
    for name, size in (("seqs", len(step.q_lens)), ("tokens", step.tokens), ("kv_len", step.max_kv_len)):
        if size > getattr(capacity, name):
            raise HalError(f"This step needs {name}={size}, more than the plan's {capacity}. Plan a larger capacity.")


def _tables_by_head(spec: CacheSpec, tables: torch.Tensor) -> torch.Tensor:
    if not spec.per_head:
        if tables.ndim == 3:
            raise HalError(
                f"block_tables has rank 3, {tuple(tables.shape)}, but the spec is not per_head. "
                "Pass [seqs, blocks], or set per_head=True."
            )
        return tables[:, None]
    if not len(tables):
        return tables.reshape(0, spec.num_kv_heads, 0)
    if tables.ndim != 3 or tables.shape[1] != spec.num_kv_heads:
        raise HalError(
            f"block_tables has rank {tables.ndim}, {tuple(tables.shape)}, but the spec is per_head. "
            f"Pass [seqs, {spec.num_kv_heads}, blocks]."
        )
    return tables


def _followed_entries(tables: np.ndarray, first: np.ndarray | None, end: np.ndarray) -> np.ndarray:
    """An int32 copy of tables [seqs, L, blocks], with 0 outside each row's columns [first, end)."""
    columns = np.arange(tables.shape[2], dtype=np.int32)
    live = columns < end.astype(np.int32)[..., None]
    if first is not None:
        live &= columns >= first.astype(np.int32)[..., None]
    followed = tables * live
    if followed.size and not 0 <= followed.min() <= followed.max() < INT32_MAX:
        seq, head, column = np.argwhere((followed < 0) | (followed >= INT32_MAX))[0]
        where = f"sequence {seq}" + (f", head {head}" if tables.shape[1] > 1 else "")
        raise HalError(
            f"block_tables holds block id {followed[seq, head, column]} at entry {column} of {where}, "
            "which attention must read. Give that entry a block of the cache, or correct kv_lens."
        )
    return np.ascontiguousarray(followed, dtype=np.int32)
