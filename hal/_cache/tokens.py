"""Token ids, in the forms in which callers give them."""

import array
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from hal._core import values
from hal._core.errors import HalError
from hal._core.tensors import native

TokenIds: TypeAlias = Iterable[int] | torch.Tensor
TokenArray: TypeAlias = "array.array[int]"
NewTokens: TypeAlias = "TokenArray | int"
"""A request's tokens in a step: their ids, or only how many there are."""

MOST_TOKEN_IDS = 2**25


def token_array(tokens: object) -> TokenArray:
    tokens = native("tokens", tokens)
    try:
        if isinstance(tokens, list | tuple | range | array.array):
            require_few(tokens)
            return array.array("q", tokens)
        if isinstance(tokens, torch.Tensor | np.ndarray) and tokens.ndim == 1:
            require_few(tokens)
            return array.array("q", tokens.tolist())
    except (TypeError, OverflowError, NotImplementedError):
        pass
    raise HalError(f"tokens must be a flat list or tensor of integer token ids, not {values.show(tokens)}.")


class StepTokens:
    """Each request's tokens in a step, by its index in the batch."""

    def __init__(self, given: Collection[Any]) -> None:
        self.single_ids: TokenArray | None = None
        """In a decode step, each request's one id. That is the common case, so it takes no array for each."""
        if {*map(type, given)} == {list}:
            try:  # noqa: SIM105 (`suppress` would be a tenth of a small step's time)
                self.single_ids, self.counts = array.array("q", [token for (token,) in given]), (1,) * len(given)
            except (ValueError, TypeError, OverflowError):
                pass
        if self.single_ids is None:
            self._each = [_ids_or_count(tokens) for tokens in given]
            self.counts = tuple([tokens if isinstance(tokens, int) else len(tokens) for tokens in self._each])

    def __getitem__(self, index: int) -> NewTokens:
        return self._each[index] if self.single_ids is None else self.single_ids[index : index + 1]


def _ids_or_count(tokens: object) -> NewTokens:
    if type(tokens) is int or isinstance(tokens, numbers.Integral):
        return values.integer("A request's count of tokens", tokens)
    return token_array(tokens)


def require_few(tokens: Sequence[object] | torch.Tensor | np.ndarray) -> None:
    if len(tokens[MOST_TOKEN_IDS : MOST_TOKEN_IDS + 1]):  # `len` of the whole overflows for the longest ranges
        raise HalError(f"tokens has more than {MOST_TOKEN_IDS:,} ids, which is the limit for one call. Pass fewer.")
