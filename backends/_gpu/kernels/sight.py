"""Which keys a query sees. Causality, a window, a chunk and a range leave one interval. A mask hides more.

Keys before a mask's first column cost no more than they would with no mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_backends._gpu.kernels.rows import token_rows


class Rules(NamedTuple):
    """A kernel's arguments for the rules. Those that are switched off are never read."""

    window: tl.tensor
    chunk: tl.tensor
    key_ranges: tl.tensor
    mask: tl.tuple
    mask_width: tl.tensor


class Sight(NamedTuple):
    """For each row of a tile: whether it is a query, its head and position, and the keys [low, high) that it may see.

    `mask_rows` points at each row's mask, whose column 0 belongs to the key `first_masked`.
    """

    live: tl.tensor
    head: tl.tensor
    position: tl.tensor
    low: tl.tensor
    high: tl.tensor
    mask_rows: tl.tensor
    first_masked: tl.tensor


@triton.jit
def chunk_start(position: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return tl.maximum(position, 0) // chunk * chunk


@triton.jit
def sight_of(
    rules: Rules,
    live: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    A: tl.constexpr,
) -> Sight:
    """`keys` is the length of the rows' block list."""
    low = tl.zeros_like(position)
    high = position + 1 if A.causal else low + keys
    if A.window:
        low = tl.maximum(position + 1, rules.window) - rules.window
    if A.chunk:
        low = tl.maximum(low, chunk_start(position, rules.chunk))
    if A.key_ranges:
        bounds = rules.key_ranges + 2 * token.to(tl.int64)
        low = tl.maximum(low, tl.load(bounds, mask=live, other=0))
        high = tl.minimum(high, tl.load(bounds + 1, mask=live, other=0))
    mask_rows = token_rows(rules.mask, token, head) if A.mask else low
    return Sight(live, head, position, low, high, mask_rows, keys - rules.mask_width)


@triton.jit
def seen_by_any(sight: Sight) -> tuple[tl.tensor, tl.tensor]:
    """The smallest interval that holds the keys of every row."""
    sees = sight.live & (sight.low < sight.high)
    return tl.min(tl.where(sees, sight.low, 0x7FFFFFFF), 0), tl.max(tl.where(sees, sight.high, 0), 0)


@triton.jit
def seen_by_all(sight: Sight, A: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The interval of keys that no rule touches in any row. It may end before it begins."""
    low = tl.max(tl.where(sight.live, sight.low, 0), 0)
    high = tl.min(tl.where(sight.live, sight.high, 0x7FFFFFFF), 0)
    return low, tl.maximum(tl.minimum(high, sight.first_masked) if A.mask else high, 0)


@triton.jit
def apply_rules(logits: tl.tensor, sight: Sight, index: tl.tensor, live: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """logits [rows, keys] with a float mask added, and -inf for every key that is hidden or not `live`."""
    seen = live[None, :]
    if A.causal or A.key_ranges:
        seen = seen & (index[None, :] < sight.high[:, None])
    if A.window or A.chunk or A.key_ranges:
        seen = seen & (index[None, :] >= sight.low[:, None])
    if A.mask:
        column = index - sight.first_masked
        places = sight.mask_rows[:, None] + column[None, :]
        covered = sight.live[:, None] & (live & (column >= 0))[None, :]
        if places.dtype.element_ty.is_floating():
            bias = tl.load(places, mask=covered, other=0.0).to(tl.float32)
        else:
            bias = tl.where(tl.load(places, mask=covered, other=1) != 0, 0.0, -float("inf"))
        logits += bias
        seen = seen & (bias != -float("inf"))  # which hides a NaN too
    return tl.where(seen, logits, -float("inf"))
