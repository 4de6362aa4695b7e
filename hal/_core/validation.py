"""Checks a dataclass's numbers and flags against their annotations, with msgspec."""

import dataclasses
import functools
import numbers
import typing
from typing import Annotated, Any

import msgspec

from hal._core.errors import HalError
from hal._core.tracing import untraced
from hal._core.values import FLOAT32_MAX, INT32_MAX, SMALLEST_FLOAT32, show

# A title completes "must be" for a value of the wrong type, and a description for one out of range.
Count = Annotated[int, msgspec.Meta(ge=1, le=INT32_MAX, title="an integer", description=f"from 1 to {INT32_MAX}")]
Flag = Annotated[bool, msgspec.Meta(title="True or False")]
Real = Annotated[float, msgspec.Meta(ge=-FLOAT32_MAX, le=FLOAT32_MAX, title="a finite float32 number")]
Positive = Annotated[
    float,
    msgspec.Meta(
        ge=SMALLEST_FLOAT32, le=FLOAT32_MAX, title="a finite float32 number", description="a positive float32 number"
    ),
]

_BUILT_IN = frozenset((int, bool, float, type(None)))


@untraced("a spec")
def validate(record: Any) -> None:
    """Checks each field that has one of the types above, or None besides, and leaves it as a built-in number."""
    schema, held = _schema(record.__class__), vars(record)
    given = {name: _built_in(held[name]) for name in schema.__struct_fields__}
    try:
        held.update(msgspec.structs.asdict(msgspec.convert(given, schema)))
    except msgspec.ValidationError:
        wrong = next(field for field in msgspec.structs.fields(schema) if not _fits(given[field.name], field.type))
        kind, meta = _annotation(wrong.type)
        wanted = meta.description if meta.description and _fits(given[wrong.name], kind) else meta.title
        raise HalError(f"{wrong.name} must be {wanted}, not {show(held[wrong.name])}.") from None


@functools.cache
def _schema(kind: Any) -> type[msgspec.Struct]:
    checked = [(field.name, field.type) for field in dataclasses.fields(kind) if _annotation(field.type)]
    return msgspec.defstruct(kind.__name__, checked)


def _annotation(hint: object) -> tuple[Any, ...]:
    """The plain type and the `Meta` of one of the types above, also where it is optional; otherwise ()."""
    for option in (hint, *typing.get_args(hint)):
        if typing.get_origin(option) is Annotated and isinstance(typing.get_args(option)[1], msgspec.Meta):
            return typing.get_args(option)
    return ()


def _built_in(value: object) -> object:
    """msgspec knows nothing of numpy's numbers."""
    if type(value) in _BUILT_IN:
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and abs(value) <= FLOAT32_MAX:  # type: ignore[operator]
        return float(value)
    return value


def _fits(value: object, hint: Any) -> bool:
    try:
        msgspec.convert(value, hint)
    except msgspec.ValidationError:
        return False
    return True
