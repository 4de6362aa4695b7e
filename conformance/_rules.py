"""Draws key ranges, masks and top-k indices for a batch."""

import math
from dataclasses import dataclass

import torch

from hal_conformance._draw import Setup
from hal_conformance._trial import Trial

RANGE_KINDS = ("any", "around", "most")
MASK_KINDS = ("bool", "float")
MASK_WIDTHS = ("tree", "whole", "wider", "one")
_RECENT = 40  # keys; no window or chunk that is drawn holds more
# Between 2e5 and 1e9, one rounding of float32 is as large as a logit, and the tolerances are linear in it.
_FAR = (41.3, 300.7, 1500.3, 12_000.6, 70_000.4, 200_000.7, 1.1e9, 1.3e20, 1.7e31)
_FAR_STEPS = 32


@dataclass(frozen=True)
class Queries:
    """Each [tokens]: a query's position, and its sequence's number of keys. Both go by the longest list."""

    positions: torch.Tensor
    kv_lens: torch.Tensor


def draw_ranges(trial: Trial, queries: Queries) -> torch.Tensor:
    """int64 [tokens, 2]: anywhere and perhaps empty, on both sides of the query, or all but a few keys at each end."""
    kind, lengths = trial.option("range_kind", *RANGE_KINDS), queries.kv_lens[:, None]
    shares = trial.rand(len(lengths), 2)
    if kind == "any":
        ranges = ((1.2 * shares - 0.1) * (lengths + 1)).long()
    elif kind == "around":
        ranges = queries.positions[:, None] + (shares * torch.tensor([-_RECENT, _RECENT / 2])).long()
    else:
        ranges = lengths * torch.tensor([0, 1]) + (shares * torch.tensor([5, -5])).long()
    return ranges.clamp(min=0).minimum(lengths).sort().values


def draw_mask(trial: Trial, setup: Setup, queries: Queries) -> torch.Tensor:
    """[tokens, heads or 1, width]. Some queries see nothing in its first or its last columns, or in any."""
    longest = max([1, *queries.kv_lens.unique().tolist()])
    widths = {"tree": 2 + longest % 8, "whole": longest, "wider": longest + 3, "one": 1}
    width = trial.option("mask_width", "whole", "tree", *MASK_WIDTHS)
    width = widths.get(width, width)
    shape = len(queries.kv_lens), setup.attention.num_heads if trial.option("mask_by_head", False, True) else 1, width
    columns, first_key = torch.arange(width), width - queries.kv_lens[:, None, None]
    hidden = trial.rand(*shape) < 0.4
    chance, cut = trial.rand(2, *shape[:2], 1)
    cut = first_key + cut * queries.kv_lens[:, None, None]
    hidden |= (chance < 0.05) | ((chance < 0.25) & (columns < cut)) | ((chance > 0.9) & (columns > cut))
    kind = trial.option("mask_kind", *MASK_KINDS)
    if kind == "bool":
        return ~hidden
    bias = 1.5 * trial.randn(*shape)
    dtype = trial.option("bias_dtype", torch.float32, setup.q_dtype)
    if kind == "float":
        bias = bias.masked_fill(hidden, -math.inf)
    else:
        bias = _far_rows(bias.masked_fill(columns < first_key, math.inf), dtype, 3e4 if kind == "offset" else math.inf)
    return bias.masked_fill(columns < first_key, math.nan).to(dtype)


def far_numbers(dtype: torch.dtype, limit: float = math.inf) -> torch.Tensor:
    """float32 numbers of both signs, from tens up to the largest that both the dtype and float32 hold."""
    largest = min(limit, torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    sizes = [size for size in _FAR if size < largest] + [largest]
    return torch.tensor([sign * size for size in sizes for sign in (-1, 1)])


def _far_rows(noise: torch.Tensor, dtype: torch.dtype, limit: float) -> torch.Tensor:
    """A mask whose rows each start at one of `far_numbers` and fall in small steps, in the order of the noise.

    No two keys tie, and a step is many roundings of float32, which therefore never decide between two huge logits.
    """
    numbers, (tokens, heads, width) = far_numbers(dtype, limit), noise.shape
    tops = numbers[(torch.arange(tokens)[:, None] + 7 * torch.arange(heads) + 7) % len(numbers)][..., None].double()
    steps = (tops.abs() * max(2.0**-17, 2 * torch.finfo(dtype).eps)).clamp(min=0.23)
    columns = noise.topk(min(width, _FAR_STEPS), largest=False).indices
    rows = (tops - steps * torch.arange(columns.shape[2])).float()
    return torch.full_like(noise, -math.inf).scatter_(2, columns, rows)


def draw_indices(trial: Trial, top_k: int, queries: Queries) -> torch.Tensor:
    """int64 [tokens, top_k], in no order and with -1 here and there. Keys near the query are the likelier."""
    positions = torch.arange(max([top_k, *queries.kv_lens.unique().tolist()]))
    near = (queries.positions[:, None] - positions).abs() < _RECENT
    rank = trial.rand(len(near), len(positions))
    rank = rank.where(near, rank * (len(positions) / _RECENT / 2)).masked_fill(
        positions >= queries.kv_lens[:, None], 1e9
    )
    indices = rank.topk(top_k, largest=False).indices
    indices = indices.gather(1, trial.rand(*indices.shape).argsort())
    dropped = trial.rand(*indices.shape) < trial.rand(len(indices), 1) ** 4 * min(1, 300 / top_k)
    return indices.masked_fill(dropped | (indices >= queries.kv_lens[:, None]), -1)
