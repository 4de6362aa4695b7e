"""Rounding to whole tiles and blocks."""

from typing import TypeVar

import numpy as np

_Count = TypeVar("_Count", int, np.ndarray)


def cdiv(count: _Count, size: int | np.ndarray) -> _Count:
    """`count / size`, rounded up."""
    rounded: _Count = (count + (size - 1)) // size  # type: ignore[assignment,unused-ignore]
    return rounded


def round_up(count: _Count, multiple: int) -> _Count:
    rounded: _Count = cdiv(count, multiple) * multiple
    return rounded
