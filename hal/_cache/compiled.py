"""A step's calls under torch.compile: one operator each, as hal/_backend/traced.py has for `write` and `run`."""

from collections.abc import Sequence
from typing import Any

import torch

from hal._backend import operators, traced
from hal._core.tracing import graph_tensors, owner_of

_OPTIONS = "sinks", "alibi_slopes", "mask", "indices"


def attend(
    step: torch.Tensor,
    widths: Sequence[int],
    dtypes: Sequence[tuple[torch.dtype, ...]],
    layer: int,
    q: Any,
    key: Any,
    value: Any,
    out: Any,
    return_lse: bool,
    q_scale: Any,
    options: tuple[Any, ...],
) -> Any:
    """`options` are those that `_OPTIONS` names."""
    q, key, value, target, q_scale, tensors = graph_tensors((q, key, value, out, q_scale, options))
    queries, value = traced.parts(q), traced.detached(value)
    width = widths[layer % len(widths)] if value is None else value.shape[-1]
    dtype = traced.result_dtype(queries, target, dtypes[layer % len(dtypes)])
    others = *traced.scales(q_scale), *[traced.detached(tensor) for tensor in tensors]
    result, lse = torch.ops.hal.attend(
        traced.ORDER, step, layer, queries, width, dtype, return_lse, traced.parts(key), value, *others
    )
    result = traced.into(out, target, result)
    return (result, lse) if return_lse else result


def select(
    step: torch.Tensor, top_ks: Sequence[int], layer: int, q: Any, weights: Any, key: Any, field: str | None
) -> torch.Tensor:
    q, weights, key = graph_tensors((q, weights, key))
    top_k, tensors = top_ks[layer % len(top_ks)], [traced.detached(tensor) for tensor in (q, weights, key)]
    chosen: torch.Tensor = torch.ops.hal.select_in_step(traced.ORDER, step, layer, top_k, *tensors, field)
    return chosen


def _attend(
    step: torch.Tensor, layer: int, q: Any, width: int, dtype: Any, return_lse: bool, key: Any, value: Any, *others: Any
) -> Any:
    scale, scales, *options = others
    given = dict(zip(_OPTIONS, options, strict=True), out=operators.new_output(q, width, dtype))
    given["q_scale"] = scale if scales is None else scales
    result = owner_of(step).attend(
        layer, operators.whole(q), operators.whole(key), value, return_lse=return_lse, **given
    )
    return result if return_lse else (result, result.new_empty(0, dtype=torch.float32))


def _select(step: torch.Tensor, layer: int, top_k: int, q: Any, weights: Any, key: Any, field: str | None) -> Any:
    return owner_of(step).select(layer, q, weights, key, field=field)


def _hand_over(step: torch.Tensor) -> None:
    owner_of(step).slots  # noqa: B018 (asking for them tells the step that the graph writes by hand)


operators.define(
    "attend",
    "Tensor step, SymInt layer, Tensor[] q, SymInt width, ScalarType dtype, bool return_lse, Tensor[] key, "
    "Tensor? value, float? scale, Tensor? scales, Tensor? sinks, Tensor? alibi_slopes, Tensor? mask, Tensor? indices",
    "(Tensor, Tensor)",
    _attend,
    operators.fake_attention,
)
operators.define(
    "select_in_step",
    "Tensor step, SymInt layer, SymInt top_k, Tensor q, Tensor weights, Tensor? key, str? field",
    "Tensor",
    _select,
    lambda step, layer, top_k, q, *_: q.new_empty(q.shape[0], top_k, dtype=torch.int32),
)
operators.define("hand_over", "Tensor step", "()", _hand_over, lambda step: None)
