"""The torch operators behind `traced`. Each finds its objects by their handles, and makes the eager call."""

from collections.abc import Callable
from typing import Any

import torch

from hal._backend.plan import BasePlan
from hal._backend.storage import Storage
from hal._core.tensors import require_tensor
from hal._core.tracing import owner_of

_LIBRARY = torch.library.Library("hal", "FRAGMENT")
_Pair = tuple[torch.Tensor, torch.Tensor]


def define(name: str, arguments: str, returns: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Registers `torch.ops.hal.<name>(ORDER, *arguments)`. `fake` makes empty results of the right shapes."""
    # A graph of CUDA launches would replay one step's plan for ever.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    _LIBRARY.define(f"{name}(Tensor(order!) order, {arguments}) -> {returns}", tags=tags)
    _LIBRARY.impl(name, lambda order, *args: real(*args), "CompositeExplicitAutograd")
    torch.library.register_fake(f"hal::{name}", lambda order, *args: fake(*args), lib=_LIBRARY)


def whole(parts: list[torch.Tensor]) -> Any:
    """The inverse of `traced.parts`."""
    return parts[0] if len(parts) == 1 else parts or None


# These call the base classes: whatever a subclass does around its `super()` call has been traced into the graph.


def _write(
    backend: torch.Tensor, layer: torch.Tensor, parts: list[torch.Tensor], value: Any, slots: Any, tokens: int | None
) -> None:
    Storage.write(owner_of(backend), owner_of(layer), whole(parts), value, slots, tokens=tokens)


def _read(
    backend: torch.Tensor, layer: torch.Tensor, slots: Any, heads: int, widths: list[int], dtype: Any, device: Any
) -> _Pair:
    key, value = Storage.read(owner_of(backend), owner_of(layer), slots, dtype=dtype)
    return key, key.new_empty(len(key), heads, 0) if value is None else value


def _fake_read(backend: Any, layer: Any, slots: Any, heads: int, widths: list[int], dtype: Any, device: Any) -> _Pair:
    key, value = (torch.empty(slots.shape[0], heads, width, dtype=dtype, device=device) for width in widths)
    return key, value


_OPTIONS = "sinks", "alibi_slopes", "scores", "score_queries", "mask", "indices"


def _run(
    plan: torch.Tensor,
    layer: torch.Tensor,
    q: list[torch.Tensor],
    width: int,
    dtype: torch.dtype,
    return_lse: bool,
    padded: bool,
    writes: bool,
    key: list[torch.Tensor],
    value: torch.Tensor | None,
    slots: torch.Tensor | None,
    scale: float | None,
    scales: torch.Tensor | None,
    *tensors: Any,
) -> Any:
    options: dict[str, Any] = dict(zip(_OPTIONS, tensors, strict=True), q_scale=scale if scales is None else scales)
    options["write"] = (whole(key), value, slots) if writes else None
    out = None if dtype is q[0].dtype else new_output(q, width, dtype)
    result = BasePlan.run(
        owner_of(plan), whole(q), owner_of(layer), return_lse=return_lse, out=out, padded=padded, **options
    )
    return result if return_lse else (result, q[0].new_empty(0, dtype=torch.float32))


def fake_attention(owner: Any, layer: Any, q: Any, width: int, dtype: Any, return_lse: bool, *others: Any) -> _Pair:
    """The empty output and LSE of a plan's `run` or a step's `attend`."""
    out = new_output(q, width, dtype)
    return out, out.new_empty(out.shape[:2] if return_lse else 0, dtype=torch.float32)


def new_output(q: list[torch.Tensor], width: int, dtype: torch.dtype) -> torch.Tensor:
    """[tokens, heads, width]. MLA's parts of one head may lack its axis."""
    return q[0].new_empty(q[0].shape[0], q[0].shape[1] if q[0].ndim > 2 else 1, width, dtype=dtype)


def _select(plan: torch.Tensor, layer: torch.Tensor, q: Any, top_k: int, weights: Any, mask: Any) -> torch.Tensor:
    return BasePlan.select(owner_of(plan), whole(q), owner_of(layer), weights, mask=mask)


def _fake_select(plan: Any, layer: Any, q: list[torch.Tensor], top_k: int, *others: Any) -> torch.Tensor:
    return q[0].new_empty(q[0].shape[0], top_k, dtype=torch.int32)


def _refuse_out(out: torch.Tensor, result: torch.Tensor) -> None:
    require_tensor("out", out, tuple(result.shape), (result.dtype,), result.device)


define(
    "write",
    "Tensor backend, Tensor layer, Tensor[] key, Tensor? value, Tensor slots, SymInt? tokens",
    "()",
    _write,
    lambda *_: None,
)
define(
    "read",
    "Tensor backend, Tensor layer, Tensor slots, SymInt heads, SymInt[] widths, ScalarType dtype, Device device",
    "(Tensor, Tensor)",
    _read,
    _fake_read,
)
define(
    "run",
    "Tensor plan, Tensor layer, Tensor[] q, SymInt width, ScalarType dtype, bool return_lse, bool padded, "
    "bool writes, Tensor[] key, Tensor? value, Tensor? slots, "
    "float? scale, Tensor? scales, Tensor? sinks, Tensor? alibi_slopes, Tensor(scores!)? scores, "
    "Tensor? score_queries, Tensor? mask, Tensor? indices",
    "(Tensor, Tensor)",
    _run,
    fake_attention,
)
define(
    "select",
    "Tensor plan, Tensor layer, Tensor[] q, SymInt top_k, Tensor weights, Tensor? mask",
    "Tensor",
    _select,
    _fake_select,
)
define("refuse_out", "Tensor out, Tensor result", "()", _refuse_out, lambda *_: None)
