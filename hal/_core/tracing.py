"""What torch.compile needs: calls that stay out of its graphs, and handles that stand for Python objects in them.

A handle is a tensor. A graph is not specialised on a tensor's value, so one graph serves every plan and layer.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from hal._core.errors import HalError
from hal._core.memory import OUT_OF_MEMORY_TYPES, raise_if_out_of_memory
from hal._core.tensors import native

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_numbers = itertools.count()
_owners: dict[int, weakref.ref[Any]] = {}
"""Every step of the pool takes a handle, and a WeakValueDictionary would be a tenth of a small one's time."""


def untraced(what: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Marks a call that makes `what`: it runs between compiled graphs, and running out of memory is a `HalError`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            if is_dynamo_compiling():  # `disable` as a plain decorator would make `import hal` import the compiler
                result: _Result = torch.compiler.disable(call)(*args, **options)
                return result
            try:
                return function(*args, **options)
            except OUT_OF_MEMORY_TYPES as error:
                raise_if_out_of_memory(error, what)
                raise

        return call

    return decorate


def graph_tensors(given: Any) -> Any:
    """Arguments, in nested lists, as a graph holds them. torch traces numpy's arrays, but no other framework's tensors.

    Call it outside any loop: torch gives up on a function whose graph breaks in one, and traces its callees instead.
    """
    if _is_traceable(given):
        return _as_torch(given)
    return torch.compiler.disable(_as_torch, reason="Call hal.as_tensor outside the compiled function.")(given)


def _is_traceable(given: Any) -> bool:
    if isinstance(given, (tuple, list)):
        return all(_is_traceable(each) for each in given)
    return given is None or isinstance(given, (torch.Tensor, np.ndarray, int, float))


def _as_torch(given: Any) -> Any:
    if isinstance(given, (tuple, list)):
        return [_as_torch(each) for each in given]
    if isinstance(given, np.ndarray):
        return torch.from_numpy(given)
    return given if _is_traceable(given) else native("An argument", given)


class HasHandle:
    """An object that a compiled graph's operators can find by its handle. A copy of it gets a new handle."""

    compile_handle: torch.Tensor
    """The tensor that stands for this object in a graph of `torch.compile`."""

    def take_handle(self) -> None:
        """Gives the object its handle. The base classes' constructors call this."""
        number = next(_numbers)
        _owners[number] = weakref.ref(self, functools.partial(_owners.pop, number))
        if torch.is_inference_mode_enabled():  # a graph would be compiled again for an inference tensor
            with torch.inference_mode(False):
                handle = torch.from_numpy(np.array([number]))
        else:
            handle = torch.from_numpy(np.array([number]))
        object.__setattr__(self, "compile_handle", handle)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.take_handle()


def owner_of(handle: torch.Tensor) -> Any:
    if (owner := _owners.get(int(handle), type(None))()) is None:
        raise HalError("A compiled graph was given a plan or layer that no longer exists. Keep it alive.")
    return owner
