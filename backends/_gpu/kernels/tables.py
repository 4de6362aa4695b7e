"""From a key's position to its place in the cache. Ids are checked ahead, which keeps bounds out of the inner loops."""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_backends._gpu.kernels.records import BAD_BLOCK, BAD_INDEX

_AT_ONCE = tl.constexpr(256)


class Table(NamedTuple):
    """One block list: a pointer to where its column 0 would lie, and the layer's sizes."""

    ids: tl.tensor
    block_size: tl.tensor
    num_blocks: tl.tensor


@triton.jit
def locate(table: Table, index: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The block of each key that is `live`, and its offset there."""
    return tl.load(table.ids + index // table.block_size, mask=live, other=0), index % table.block_size


@triton.jit
def _none_is_set(wild: tl.tensor, flag: tl.tensor) -> tl.tensor:
    found = tl.max(wild, 0)
    tl.store(flag, 1, mask=found != 0)
    return found == 0


@triton.jit
def blocks_exist(table: Table, begin: tl.tensor, end: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Whether keys [begin, end) all lie in the cache."""
    last = tl.where(begin < end, (end - 1) // table.block_size + 1, 0)
    wild = tl.zeros([_AT_ONCE], tl.int32)
    for start in range(begin // table.block_size, last, _AT_ONCE):
        column = start + tl.arange(0, _AT_ONCE)
        block = tl.load(table.ids + column, mask=column < last, other=0)
        wild |= ((block < 0) | (block >= table.num_blocks)).to(tl.int32)
    return _none_is_set(wild, flags + BAD_BLOCK)


class Picks(NamedTuple):
    """One token's top_k indices, sorted. Only those in [low, high) count."""

    indices: tl.tensor
    low: tl.tensor
    high: tl.tensor


@triton.jit
def indices_of(
    indices: tl.tensor, token: tl.tensor, kv_head: tl.tensor, top_k: tl.tensor, F: tl.constexpr, A: tl.constexpr
) -> tl.tensor:
    """The row of [tokens, top_k], or of [tokens, kv_heads, top_k]."""
    row = token.to(tl.int64)
    return indices + (row * F.heads + kv_head if A.head_indices else row) * top_k


@triton.jit
def picked_keys(picks: Picks, column: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The indices in the columns before `end`, and which of them count."""
    index = tl.load(picks.indices + column, mask=column < end, other=-1)
    return index, (index >= picks.low) & (index < picks.high)


@triton.jit
def picks_exist(
    picks: Picks, table: Table, longest: tl.tensor, begin: tl.tensor, end: tl.tensor, flags: tl.tensor
) -> tl.tensor:
    """Whether the picks of columns [begin, end) all lie in the cache. A bad index only raises its flag."""
    wild_index, wild_block = tl.zeros([_AT_ONCE], tl.int32), tl.zeros([_AT_ONCE], tl.int32)
    for start in range(begin, end, _AT_ONCE):
        column = start + tl.arange(0, _AT_ONCE)
        index, live = picked_keys(picks, column, end)
        previous = tl.load(picks.indices + column - 1, mask=(column > 0) & (column < end), other=-1)
        block, _ = locate(table, index, live)
        wild_index |= ((index < -1) | (index >= longest) | ((index == previous) & (index != -1))).to(tl.int32)
        wild_block |= ((block < 0) | (block >= table.num_blocks)).to(tl.int32)
    _none_is_set(wild_index, flags + BAD_INDEX)
    return _none_is_set(wild_block, flags + BAD_BLOCK)
