"""Reads a layer's window or chunk from its mask, which is the only place where some models state it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hal._core.errors import UnsupportedError

MaskRule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""transformers' form: from batch, head, query and key indices to whether the query sees the key."""

FARTHEST = 1 << 20


@dataclass(frozen=True)
class Reach:
    """Causal attention with this window or chunk equals the mask, for sequences of up to `limit` tokens."""

    window: int | None = None
    chunk: int | None = None
    limit: int | None = None


class _EndlessTables(TorchFunctionMode):
    """Extends the tables in which a rule looks tokens up, such as each token's image, by repeating their last item."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            if all(isinstance(index, torch.Tensor) for index in indices):
                args = (
                    table,
                    tuple(index.clamp_max(size - 1) for index, size in zip(indices, table.shape, strict=False)),
                )
        return function(*args, **(kwargs or {}))


def read_mask(rule: MaskRule, device: torch.device) -> Reach:
    """A rule is a formula, so it can be asked about positions far beyond any input that we could run."""

    def sees(*indices: torch.Tensor) -> torch.Tensor:
        with _EndlessTables():
            return rule(zero, zero, *indices)

    zero, positions = torch.zeros((), dtype=torch.int64, device=device), torch.arange(FARTHEST, device=device)

    def is_causal(query: int, window: int) -> bool:
        keys = torch.arange(query + 66, device=device)
        return bool((sees(zero + query, keys) == ((keys <= query) & (keys > query - window))).all())

    blind = (~sees(positions, zero).expand(FARTHEST)).nonzero()
    span = int(blind[0]) if len(blind) else FARTHEST
    if not span or not all(is_causal(min(query, span - 1), span) for query in (0, 1, 2, 7, 100, span // 2, span)):
        raise UnsupportedError("its attention mask is not causal")
    if span == FARTHEST:
        return Reach()
    later = span, span + 1, 2 * span - 1, 2 * span, 3 * span + 5
    if all(is_causal(query, span) for query in later):
        return Reach(window=span)
    if all(is_causal(query, query % span + 1) for query in later):
        return Reach(chunk=span)
    return Reach(limit=span)
