"""`CacheStep.attend` under torch.compile: one operator, as hal/_backend/traced.py has for `write` and `run`."""

from collections.abc import Sequence
from typing import Any

import torch

from hal._backend import operators, traced
from hal._core.tracing import HasHandle, owner_of

_OPTIONS = "sinks", "alibi_slopes", "mask", "indices"


class CompiledStep(HasHandle):
    """The part of a step that a compiled graph may look at. It is the same in every step."""

    def __init__(self, value_dims: tuple[int, ...]) -> None:
        self.value_dims = value_dims
        """For torch.compile: each layer's output width, or a single one if all agree, so one graph serves them all."""
        self.take_handle()


def attend(
    step: CompiledStep, layer: int, q: Any, key: Any, value: Any, out: Any, options: Sequence[Any]
) -> torch.Tensor:
    width = step.value_dims[layer % len(step.value_dims)] if value is None else value.shape[-1]
    tensors = [traced.detached(tensor) for tensor in (value, *options)]
    result = torch.ops.hal.attend(
        traced.ORDER, step.compile_handle, layer, q.detach(), width, traced.parts(key), *tensors
    )
    return traced.into(out, result)


def _attend(step: torch.Tensor, layer: int, q: torch.Tensor, width: int, key: Any, value: Any, *options: Any) -> Any:
    given = dict(zip(_OPTIONS, options, strict=True))
    return owner_of(step).attend(layer, q, operators.whole(key), value, **given)


def _fake_attend(step: Any, layer: int, q: torch.Tensor, width: int, *others: Any) -> torch.Tensor:
    return q.new_empty(*q.shape[:2], width)


operators.define(
    "attend",
    "Tensor step, SymInt layer, Tensor q, SymInt width, Tensor[] key, Tensor? value, Tensor? sinks, "
    "Tensor? alibi_slopes, Tensor? mask, Tensor? indices",
    "Tensor",
    _attend,
    _fake_attend,
)
