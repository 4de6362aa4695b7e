"""Keeps torch.compile out of the calls that check and plan on the host."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from hal._core.memory import OUT_OF_MEMORY_TYPES, raise_if_out_of_memory

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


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
