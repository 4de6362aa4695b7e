"""Checks of plain arguments and of dataclasses' fields. Each returns the value in its canonical type."""

import dataclasses
import functools
import math
import numbers
import re
import reprlib
import typing
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from hal._core.errors import HalError

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4028234663852886e38
SMALLEST_FLOAT32 = 2.0**-126
MOST_INDICES = 2**28
"""The most slots, block ids, lengths or token ids that one argument may hold."""

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(e\d{1,2})?\s*(?:([kmgtp])(i?b?)|b|bytes?)?", re.ASCII)
_T = TypeVar("_T")


def show(value: object) -> str:
    """A value for a message, cut short if it is long."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print integers of thousands of digits
        return "an enormous number"


def integer(name: str, value: object, least: int = 1, most: int = INT32_MAX) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise HalError(f"{name} must be an integer, not {show(value)}.")
    if not least <= int(value) <= most:
        raise HalError(f"{name} must be from {least} to {most}, not {show(value)}.")
    return int(value)


def real(name: str, value: object) -> float:
    """A number that is finite in float32, which is what kernels compute in."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if abs(number) <= FLOAT32_MAX:
            return number
    raise HalError(f"{name} must be a finite float32 number, not {show(value)}.")


def positive(name: str, value: object) -> float:
    number = real(name, value)
    if number < SMALLEST_FLOAT32:
        raise HalError(f"{name} must be a positive float32 number, not {show(value)}.")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise HalError(f"{name} must be True or False, not {show(value)}.")
    return value


def instance(name: str, value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise HalError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}.")
    return value


def parse_bytes(name: str, size: object, least: int = 1) -> int:
    """Bytes from a number or a text. "GB" is 10^9 bytes; "GiB", "Gi" and a bare "g" are 2^30."""
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if isinstance(size, str):
        found = _SIZE.fullmatch(" ".join(size.lower().replace("_", "").split()))
        if not found:
            raise HalError(f"{name} is {show(size)}, which is no size. Write it as 40GiB, '40 GB' or 40g.")
        number, exponent, prefix, suffix = found.groups("")
        power = "kmgtp".index(prefix) + 1 if prefix else 0
        size = int(Decimal(number + exponent) * (1000 if suffix == "b" else 1024) ** power)
    return integer(f"{name} in bytes", size, least=least, most=2**60)


Count = Annotated[int, integer]
Flag = Annotated[bool, flag]
Real = Annotated[float, real]
Positive = Annotated[float, positive]


def validate(record: Any) -> None:
    """Checks each field of a dataclass that has one of the four types above, or None besides, and makes it plain."""
    held = vars(record)
    for name, check, optional in _checks(record.__class__):
        if not (optional and held[name] is None):
            held[name] = check(name, held[name])


@functools.cache
def _checks(kind: Any) -> list[tuple[str, Callable[[str, object], object], bool]]:
    return [
        (field.name, typing.get_args(hint)[1], hint is not field.type)
        for field in dataclasses.fields(kind)
        for hint in (field.type, *typing.get_args(field.type))
        if hint in (Count, Flag, Real, Positive)
    ]
