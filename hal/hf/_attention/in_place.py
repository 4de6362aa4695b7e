"""Attention over the keys and values that transformers holds itself, with no copy."""

import functools
import os
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._backend.registry import backend_for
from hal._backend.uncached import UncachedPlan
from hal._core.errors import UnsupportedError
from hal._core.meta import ForwardMeta
from hal._core.specs import AttentionSpec, CacheSpec
from hal.hf._attention.call import Call, by_token
from hal.hf._attention.masks import Formula, LazyMask
from hal.hf._attention.packing import document_ranges

HONOURED = "position_bias", "indices"
"""Options that only this kind of attention takes."""

Planned = tuple[Backend, UncachedPlan, dict[str, Any]]
"""A backend, its plan, and the tensors that the plan's `run` needs."""


class _Decode(NamedTuple):
    keys: int
    planned: Planned
    masks: list[weakref.ref[Formula]]
    """Those that use the plan. It cannot advance while one of them lives."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.decodes: dict[object, _Decode] = {}
        """The last decode step of each kind."""


_thread = _Thread()
_MOST_KINDS = 16


def attend_in_place(
    call: Call, backend: Backend | None = None, may_repeat: bool = False
) -> tuple[torch.Tensor, Backend]:
    """[batch, queries, heads, value_dim], and the backend that computed it. By default that is the best one."""
    if not call.q.dtype is call.key.dtype is call.value.dtype:  # under autocast, RoPE leaves the first two in float32
        call.q, call.key = call.q.to(call.value.dtype), call.key.to(call.value.dtype)
    q, key, value, options, formula = call.q, call.key, call.value, call.options, call.formula
    batch, heads, queries, _ = shape = q.shape
    _, kv_heads, _, value_dim = value.shape
    sinks, has_more = options.get("s_aux"), not (options.get("position_bias") is options.get("indices") is None)
    if formula is None or not formula.unread or has_more:
        planned = _plan_for_tensor(call, backend)
    else:  # layers that are alike share a plan
        scale = options.get("scaling")  # a plan outlives the step, and a tensor's number may change meanwhile
        softmax = scale and float(scale), options.get("softcap"), sinks is None
        kind = shape, kv_heads, value_dim, q.dtype, q.device, softmax, backend
        planned = call.once(formula, kind, _plan_for_formula, kind)
    backend, plan, tensors = planned
    out: torch.Tensor = plan.run(by_token(q), key, value, **tensors if sinks is None else tensors | {"sinks": sinks})
    if may_repeat and formula is not None and formula.unread and formula.shape[1] == 1 and not (has_more or tensors):
        rows, result = (batch, heads, shape[3]), (batch, 1, heads, value_dim)
        call.repeat = lambda _, q, key, value: plan.run(q.view(*rows), key, value).view(*result)
    return out.view(batch, queries, heads, value_dim), backend


def _plan_for_formula(call: Call, formula: Formula, kind: Any) -> Planned:
    """A decode step takes over the plan of the step before, if it can. `kind` ends with the backend."""
    documents, (_, queries, keys) = document_ranges(call), formula.shape
    if documents is not None or queries > 1 or not formula.is_causal or (first_keys := formula.first_keys()) is None:
        return _plan_by_rule(call, formula.of_last(call.q.shape[2]), documents, kind[-1])
    name, decodes = (kind, first_keys, os.environ.get("HAL_BACKEND")), _thread.decodes
    last = decodes.pop(name, None)
    masks = [] if last is None else [mask for mask in last.masks if mask() is not None]
    if last is not None and (keys == last.keys or (keys == last.keys + 1 and not masks and last.planned[1].advance())):
        planned = last.planned
    else:
        planned, masks = _plan_by_rule(call, formula, None, kind[-1]), []
    if len(decodes) >= _MOST_KINDS:
        decodes.clear()
    if planned[1].can_advance:
        decodes[name] = _Decode(keys, planned, [*masks, weakref.ref(formula)])
    return planned


def _plan_by_rule(call: Call, formula: Formula, documents: torch.Tensor | None, backend: Backend | None) -> Planned:
    """Takes the cheapest rule that says what the mask does."""
    if documents is not None:
        formula = formula.without_chunks()
    elif formula.kept is None and (formula.is_causal or formula.is_full):
        return _plan(call, backend, causal=formula.is_causal)
    if (ranges := formula.key_ranges()) is None:
        return _plan(call, backend, mask=dense_mask(call))
    if documents is not None:
        begins = ranges[..., 0].maximum(documents[..., 0])
        ranges = torch.stack([begins, ranges[..., 1].minimum(documents[..., 1]).maximum(begins)], -1)
    return _plan(call, backend, ranges=ranges)


def _plan_for_tensor(call: Call, backend: Backend | None) -> Planned:
    causal = call.is_causal and call.q.shape[2] > 1  # what no mask at all means, as for SDPA
    is_bare = all(each is None for each in (call.mask, *map(call.options.get, HONOURED)))
    if not is_bare or (causal and call.q.shape[2] != call.keys):
        return _plan(call, backend, mask=dense_mask(call))
    return _plan(call, backend, causal=causal, ranges=document_ranges(call))


def _plan(
    call: Call,
    backend: Backend | None,
    *,
    causal: bool = False,
    ranges: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> Planned:
    """`ranges` is [batch, queries, 2], and `mask` is [batch or 1, heads or 1, queries or 1, keys]."""
    batch, queries, keys = len(call.q), call.q.shape[2], call.keys
    spec = call.cache_spec()
    attention = call.attention_spec(causal=causal, key_ranges=ranges is not None, mask=mask is not None)
    backend = backend or _backend(spec, attention, call.q.device, os.environ.get("HAL_BACKEND"))
    ranges = None if ranges is None else ranges.flatten(0, 1).cpu()
    meta = ForwardMeta.contiguous(np.full(batch, keys), np.full(batch, queries), key_ranges=ranges)
    tensors = {} if mask is None else {"mask": mask.expand(batch, -1, queries, -1).transpose(1, 2).flatten(0, 1)}
    return backend, backend.plan_uncached(spec, attention, meta, length=keys), tensors


@functools.lru_cache(maxsize=256)
def _backend(spec: CacheSpec, attention: AttentionSpec, device: torch.device, named: str | None) -> Backend:
    return backend_for([(spec, attention)], named or None, device)


def dense_mask(call: Call) -> torch.Tensor:
    """The mask, documents, chosen keys and bias as one bool or float [batch or 1, heads or 1, queries or 1, keys]."""
    queries, keys, formula, documents = call.q.shape[2], call.keys, call.formula, document_ranges(call)
    if formula is not None and formula.unread:
        formula = (formula if documents is None else formula.without_chunks()).of_last(queries)
        mask = torch.cat([part for _, part in formula.in_parts()], 1)[:, None]
    elif call.mask is None:
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=call.q.device)
        mask = mask.tril(call.past) if call.is_causal and queries > 1 else mask
    else:
        mask = _checked(call.mask.numbers() if isinstance(call.mask, LazyMask) else call.mask, call)
    allowed = []
    if documents is not None:
        columns = torch.arange(keys, device=documents.device)
        allowed.append((documents[:, None, :, :1] <= columns) & (columns < documents[:, None, :, 1:]))
    bias, indices = map(call.options.get, HONOURED)
    if indices is not None:
        chosen = torch.zeros(*indices.shape[:-1], keys + 1, dtype=torch.bool, device=indices.device)
        chosen = chosen.scatter_(-1, torch.where(indices < 0, keys, indices).long(), True)[..., :keys]
        allowed.append(_checked(chosen[:, None] if chosen.ndim == 3 else chosen, call))
    for each in allowed:
        mask = mask & each if mask.dtype == torch.bool else torch.where(each, mask, -torch.inf)
    if bias is not None:
        bias = _checked(bias, call).float()
        mask = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return mask.expand(-1, -1, -1, keys)


def _checked(mask: object, call: Call) -> torch.Tensor:
    whole = (*call.q.shape[:3], call.keys)
    found = f"a {type(mask).__name__}"
    if isinstance(mask, torch.Tensor):
        fits = mask.ndim == 4 and all(size in (1, full) for size, full in zip(mask.shape, whole, strict=True))
        if fits and (mask.dtype == torch.bool or mask.is_floating_point()):
            return mask.detach()
        found = f"{mask.dtype} {list(mask.shape)}"
    raise UnsupportedError(
        f"kv_hal takes a bool or float mask that broadcasts to {list(whole)}, not {found}. "
        "Pass such a mask, or use another attn_implementation."
    )
