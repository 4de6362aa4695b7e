"""Token ids, in the forms in which callers give them."""

import array
import numbers
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from hal._core import values
from hal._core.errors import HalError
from hal._core.tensors import require_dense

TokenIds: TypeAlias = Iterable[int] | torch.Tensor
TokenArray: TypeAlias = "array.array[int]"
NewTokens: TypeAlias = "TokenArray | int"
"""A request's tokens in a step: their ids, or only how many there are."""

MOST_TOKEN_IDS = 2**25


def token_array(tokens: object) -> TokenArray:
    if isinstance(tokens, torch.Tensor):
        tokens = require_dense("tokens", tokens)
    try:
        if isinstance(tokens, list | tuple | range | array.array):
            _require_few(tokens)
            return array.array("q", tokens)
        if isinstance(tokens, torch.Tensor | np.ndarray) and tokens.ndim == 1:
            _require_few(tokens)
            return array.array("q", tokens.tolist())
    except (TypeError, OverflowError, NotImplementedError):
        pass
    raise HalError(f"tokens must be a flat list or tensor of integer token ids, not {values.show(tokens)}.")


def new_tokens(given: Iterable[object]) -> list[NewTokens]:
    """Each request's tokens in a step."""
    try:
        # Short lists are the common case, and a call for each of them would be a tenth of a step's bookkeeping.
        return [
            array.array("q", each) if type(each) is list and len(each) <= MOST_TOKEN_IDS else _ids_or_count(each)
            for each in given
        ]
    except (TypeError, OverflowError):
        return [_ids_or_count(each) for each in given]


def _ids_or_count(tokens: object) -> NewTokens:
    if isinstance(tokens, numbers.Integral):
        return values.integer("A request's count of tokens", tokens)
    return token_array(tokens)


def _require_few(tokens: Sequence[object] | torch.Tensor | np.ndarray) -> None:
    if len(tokens[MOST_TOKEN_IDS : MOST_TOKEN_IDS + 1]):  # `len` of the whole overflows for the longest ranges
        raise HalError(f"tokens has more than {MOST_TOKEN_IDS:,} ids, which is the limit for one call. Pass fewer.")
