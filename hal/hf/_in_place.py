"""Attention over the keys and values that transformers holds itself, with no copy."""

import functools
import os
from typing import Any

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._backend.registry import backend_for
from hal._backend.uncached import UncachedPlan
from hal._core.errors import UnsupportedError
from hal._core.meta import ForwardMeta
from hal._core.specs import AttentionSpec, CacheSpec
from hal.hf._call import Call, by_token
from hal.hf._lazy_mask import LazyMask, Visibility, formula_of

HONOURED = "position_bias", "indices"
"""Options that only this kind of attention takes."""

Planned = tuple[UncachedPlan, dict[str, Any]]
"""A plan, and the tensors that its `run` needs."""


def attend_in_place(call: Call) -> torch.Tensor:
    """[batch, queries, heads, value_dim]."""
    q, key, value, options = call.q, call.key, call.value, call.options
    batch, heads, queries, _ = shape = q.shape
    _, kv_heads, _, value_dim = value.shape
    sinks = options.get("s_aux")
    visibility = formula_of(call.mask, batch, queries, key.shape[2])
    if visibility is None or options.get("position_bias") is not None or options.get("indices") is not None:
        plan, tensors = _plan_for_tensor(call)
    else:  # layers that are alike share a plan
        softmax = options.get("scaling"), options.get("softcap"), sinks is None
        kind = shape, kv_heads, value_dim, q.dtype, q.device, softmax
        if (planned := visibility.memo.get(kind)) is None:
            planned = visibility.memo[kind] = _plan_for_formula(call, visibility.of_last(queries))
        plan, tensors = planned
    out: torch.Tensor = plan.run(by_token(q), key, value, sinks=sinks, **tensors)
    return out.view(batch, queries, heads, value_dim)


def _plan_for_formula(call: Call, visibility: Visibility) -> Planned:
    """Takes the cheapest rule that says what the mask does."""
    if visibility.kept is None and (visibility.is_causal or visibility.is_full):
        return _plan(call, None, causal=visibility.is_causal), {}
    if (ranges := visibility.key_ranges()) is not None:
        return _plan(call, ranges.cpu(), causal=False, key_ranges=True), {}
    seen = torch.cat([part for _, part in visibility.in_parts()], 1)[:, None]
    return _plan(call, None, causal=False, mask=True), {"mask": _mask_by_token(seen, call)}


def _plan_for_tensor(call: Call) -> Planned:
    if (dense := _dense_mask(call)) is None:
        return _plan(call, None, causal=_implies_causal(call)), {}
    return _plan(call, None, causal=False, mask=True), {"mask": _mask_by_token(dense, call)}


def _plan(call: Call, ranges: torch.Tensor | None, **rules: bool) -> UncachedPlan:
    batch, queries, keys = len(call.q), call.q.shape[2], call.key.shape[2]
    spec, attention = call.cache_spec(), call.attention_spec(**rules)
    backend = _backend(spec, attention, call.q.device, os.environ.get("HAL_BACKEND"))
    meta = ForwardMeta.contiguous(np.full(batch, keys), np.full(batch, queries), key_ranges=ranges)
    return backend.plan_uncached(spec, attention, meta, length=keys)


@functools.lru_cache(maxsize=256)
def _backend(spec: CacheSpec, attention: AttentionSpec, device: torch.device, named: str | None) -> Backend:
    return backend_for([(spec, attention)], named or None, device)


def _implies_causal(call: Call) -> bool:
    """What no mask at all means, as for SDPA."""
    stated = call.options.get("is_causal")
    return bool(getattr(call.module, "is_causal", False) if stated is None else stated) and call.q.shape[2] > 1


def _dense_mask(call: Call) -> torch.Tensor | None:
    """The mask, bias and chosen keys as one [batch or 1, heads or 1, queries or 1, keys], if any is needed."""
    queries, keys = call.q.shape[2], call.key.shape[2]
    mask = call.mask.numbers() if isinstance(call.mask, LazyMask) else call.mask
    bias, indices = (call.options.get(name) for name in HONOURED)
    if mask is None:
        if bias is None and indices is None and (queries == keys or not _implies_causal(call)):
            return None
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=call.q.device)
        mask = mask.tril() if _implies_causal(call) else mask
    mask = _checked(mask, call)
    if indices is not None:
        chosen = torch.zeros(*indices.shape[:-1], keys + 1, dtype=torch.bool, device=indices.device)
        chosen = chosen.scatter_(-1, torch.where(indices < 0, keys, indices).long(), True)[..., :keys]
        chosen = _checked(chosen[:, None] if chosen.ndim == 3 else chosen, call)
        mask = mask & chosen if mask.dtype == torch.bool else torch.where(chosen, mask, -torch.inf)
    if bias is not None:
        bias = _checked(bias, call).float()
        mask = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return mask.expand(-1, -1, -1, keys)


def _checked(mask: object, call: Call) -> torch.Tensor:
    whole = (*call.q.shape[:3], call.key.shape[2])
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


def _mask_by_token(mask: torch.Tensor, call: Call) -> torch.Tensor:
    """From [batch or 1, heads or 1, queries or 1, keys] to [batch * queries, heads or 1, keys]."""
    return mask.expand(len(call.q), -1, call.q.shape[2], -1).transpose(1, 2).flatten(0, 1)
