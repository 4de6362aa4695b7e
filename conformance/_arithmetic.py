"""Whole-number helpers, for numbers and tensors alike."""

from typing import TypeVar

import torch

_Whole = TypeVar("_Whole", int, torch.Tensor)


def cdiv(count: _Whole, size: int) -> _Whole:
    """How many pieces of `size` it takes to hold `count`."""
    return (count + size - 1) // size


def offsets(lengths: torch.Tensor) -> torch.Tensor:
    """0, and then the running sum of the flattened lengths."""
    return torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0)])


def between(begin: torch.Tensor, end: torch.Tensor, count: int) -> torch.Tensor:
    """bool [..., count]: whether each index is from `begin` up to, but not including, `end`."""
    indices = torch.arange(count)
    return (indices >= begin[..., None]) & (indices < end[..., None])
