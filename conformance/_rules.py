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
    if trial.option("mask_kind", *MASK_KINDS) == "bool":
        return ~hidden
    bias = (1.5 * trial.randn(*shape)).masked_fill(hidden, -math.inf).masked_fill(columns < first_key, math.nan)
    return bias.to(trial.option("bias_dtype", torch.float32, setup.q_dtype))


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
