"""Rounding to whole blocks. Each function takes integers or numpy arrays of them."""

from typing import TypeVar

import numpy as np

_Count = TypeVar("_Count", int, np.ndarray)


def cdiv(count: _Count, size: int | np.ndarray) -> _Count:
    """`count / size`, rounded up."""
    return (count + (size - 1)) // size  # type: ignore[no-any-return]


def round_up(count: int, multiple: int) -> int:
    return cdiv(count, multiple) * multiple
