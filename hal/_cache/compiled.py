"""A step's calls under torch.compile: one operator each, as hal/_backend/traced.py has for `write` and `run`."""

from collections.abc import Sequence
from typing import Any

import torch

from hal._backend import operators, traced
from hal._core.tracing import owner_of

_OPTIONS = "sinks", "alibi_slopes", "mask", "indices"


def attend(
    step: torch.Tensor,
    widths: Sequence[int],
    layer: int,
    q: Any,
    key: Any,
    value: Any,
    out: Any,
    options: Sequence[Any],
) -> torch.Tensor:
    width = widths[layer % len(widths)] if value is None else value.shape[-1]
    tensors = [traced.detached(tensor) for tensor in (value, *options)]
    result = torch.ops.hal.attend(traced.ORDER, step, layer, traced.parts(q), width, traced.parts(key), *tensors)
    return traced.into(out, result)


def _attend(step: torch.Tensor, layer: int, q: Any, width: int, key: Any, value: Any, *options: Any) -> Any:
    given = dict(zip(_OPTIONS, options, strict=True), out=_fake_attend(step, layer, q, width))
    return owner_of(step).attend(layer, operators.whole(q), operators.whole(key), value, **given)


def _hand_over(step: torch.Tensor) -> None:
    owner_of(step).slots  # noqa: B018 (asking for them tells the step that the graph writes by hand)


def _fake_attend(step: Any, layer: int, q: Any, width: int, *others: Any) -> torch.Tensor:
    return operators.new_output(q, width, q[0].dtype)


operators.define(
    "attend",
    "Tensor step, SymInt layer, Tensor[] q, SymInt width, Tensor[] key, Tensor? value, Tensor? sinks, "
    "Tensor? alibi_slopes, Tensor? mask, Tensor? indices",
    "Tensor",
    _attend,
    _fake_attend,
)
operators.define("hand_over", "Tensor step", "()", _hand_over, lambda step: None)
