"""Counting in whole blocks, on integers and numpy arrays of them."""

from typing import TypeVar

import numpy as np

_Count = TypeVar("_Count", int, np.ndarray)


def cdiv(count: _Count, size: int | np.ndarray) -> _Count:
    """`count / size`, rounded up."""
    return (count + (size - 1)) // size  # type: ignore[no-any-return]


def largest(numbers: np.ndarray) -> int:
    """The largest, or 0 if there is none. On a step's small arrays this takes a fifth of the time of `max`."""
    return int(numbers.item(numbers.argmax())) if numbers.size else 0


def round_up(count: int, multiple: int) -> int:
    return cdiv(count, multiple) * multiple
