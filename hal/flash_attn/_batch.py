"""Where each sequence's keys lie, in one form for all three calls."""

from typing import NamedTuple

import numpy as np
import torch

import hal
from hal.flash_attn._route import Route

_INTEGERS = torch.int32, torch.int64


class Batch(NamedTuple):
    """Arrays on the host. `lists` is 1, or the number of KV heads if each has a table.

    A contiguous cache is a paged one in which each sequence has one large block.
    """

    table: np.ndarray
    """`[seqs, lists, blocks]`."""
    kv_lens: np.ndarray
    """`[seqs, lists]`, with the left padding and the appended keys."""
    q_lens: np.ndarray
    """`[seqs]`."""
    first_keys: np.ndarray
    """`[seqs]`."""

    def first_seen(self, attention: hal.AttentionSpec) -> np.ndarray:
        """`[seqs, lists]`: the first position that any of a sequence's queries sees, or else its length."""
        before = attention.window - 1 if attention.window else attention.band[0] if attention.band else None
        first, q_lens = self.first_keys[:, None], self.q_lens[:, None]
        if before is not None:
            first = np.maximum(first, self.kv_lens - q_lens - before)
        return np.where(q_lens > 0, first, self.kv_lens)


def indices(name: str, given: object, *shapes: tuple[int, ...]) -> torch.Tensor:
    """An integer tensor of one of the shapes, or without them of any."""
    tensor = hal.as_tensor(given, name)
    if tensor.dtype not in _INTEGERS or tensor.is_meta:
        raise hal.HalError(f"{name} is {tensor.dtype} on {tensor.device}, but must hold int32 or int64 numbers.")
    if shapes and tensor.shape not in shapes:
        raise hal.HalError(f"{name} has shape {tuple(tensor.shape)}, but must have {' or '.join(map(str, shapes))}.")
    return tensor


def offsets(name: str, numbers: list[int], rows: int | None) -> np.ndarray:
    """Cumulative offsets into a tensor of so many rows."""
    array = np.array(numbers, np.int64)
    if array[0] < 0 or (array[1:] < array[:-1]).any():
        raise hal.HalError(f"{name} must be cumulative offsets, which are not negative and never decrease.")
    if rows is not None and array[-1] > rows:
        raise hal.HalError(f"{name} ends at {array[-1]}, but its tensor has only {rows} tokens. Correct one of them.")
    return array


def check_blocks(name: str, route: Route, batch: Batch, appended: int) -> None:
    """Refuses a block outside the cache, if it is to be read or written. A plan's run would do so after the write."""
    table = batch.table
    if not table.size or (table.item(table.argmin()) >= 0 and table.item(table.argmax()) < route.blocks):
        return
    first = np.minimum(batch.first_seen(route.attention), batch.kv_lens - appended)[..., None]
    starts, ends = np.arange(table.shape[2]) * route.block_size, batch.kv_lens[..., None]
    used = np.maximum(starts, first) < np.minimum(starts + route.block_size, ends)
    if (wild := used & ((table < 0) | (table >= route.blocks))).any():
        raise hal.HalError(
            f"{name} holds {table[wild][0]} for sequence {wild.nonzero()[0][0]}, but the cache's first axis has "
            f"{route.blocks} entries. Correct it, or that sequence's length."
        )
