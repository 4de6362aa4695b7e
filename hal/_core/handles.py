"""Handles: tensors that stand for Python objects in a compiled graph.

torch.compile does not specialise a graph on a tensor's value, so one graph serves every plan and layer.
"""

import contextlib
import itertools
import weakref
from typing import Any

import numpy as np
import torch

from hal._core.errors import HalError

_AS_IT_IS = contextlib.nullcontext()
_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class HasHandle:
    """An object that a compiled graph's operators can find by its handle. A copy of it gets a new handle."""

    compile_handle: torch.Tensor
    """The tensor that stands for this object in a graph of `torch.compile`."""

    def take_handle(self) -> None:
        """Gives the object its handle. The base classes' constructors call this."""
        number = next(_numbers)
        _owners[number] = self
        # A graph would be compiled again for an inference tensor.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS:
            object.__setattr__(self, "compile_handle", torch.from_numpy(np.array([number])))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.take_handle()


def owner_of(handle: torch.Tensor) -> Any:
    try:
        return _owners[int(handle)]
    except KeyError:
        raise HalError("A compiled graph was given a plan or layer that no longer exists. Keep it alive.") from None
