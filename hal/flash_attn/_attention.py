"""The calls' tensors: their checks, and their way to a step and back into FlashAttention's shapes."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import hal
from hal.flash_attn import _rotary, _steps
from hal.flash_attn._batch import indices
from hal.flash_attn._plans import InPlace, Result
from hal.flash_attn._route import Options, Route, route_for

_BY_SEQUENCE = "batch", "tokens", "heads", "dim"
_PACKED = "tokens", "heads", "dim"
_PAGED = "blocks", "block_size", "kv_heads", "dim"
_PAGED_BY_HEAD = "blocks", "block_size", "dim"
_SLOPE_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64


def on_cache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    options: Options,
    alibi_slopes: Any,
    k: Any = None,
    v: Any = None,
    rotary: tuple[Any, Any, Any] | None = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    names: tuple[str, str] = ("k_cache", "v_cache"),
) -> Result:
    """Returns `[batch, queries, heads, value_dim]`, and the LSE `[batch, heads, queries]` or None."""
    q = _rows("q", q, _BY_SEQUENCE)
    seqs, queries, heads, _ = q.shape
    table = None if block_table is None else _block_table(block_table, seqs)
    if table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise hal.UnsupportedError("A block_table takes no cache_batch_idx or cache_leftpad. Index the table instead.")
    appends, axes = k is not None or v is not None, _cache_axes(table, _BY_SEQUENCE)
    k_cache, v_cache = _rows(names[0], k_cache, axes), _rows(names[1], v_cache, axes)
    if not appends:
        k_cache, v_cache = _readable(k_cache), _readable(v_cache)
    slopes = None if alibi_slopes is None else _slopes(alibi_slopes, seqs, q)
    route = _route(q, k_cache, v_cache, options, slopes, table, queries <= 1, cache_leftpad is not None, False)

    if cache_batch_idx is not None:
        table = indices("cache_batch_idx", cache_batch_idx, (seqs,))
    elif table is None and (route.blocks < seqs or (route.blocks > seqs and names[0] == "k")):
        raise hal.HalError(f"q has a batch of {seqs}, but {names[0]} has one of {route.blocks}. Make them agree.")
    if appends:
        k, v = _appended(route, q, k, v, cache_seqlens)
    call = _steps.Cached(
        seqs,
        queries,
        k.shape[1] if appends else 0,
        _lengths(route, cache_seqlens, seqs, table),
        table,
        None if cache_leftpad is None else indices("cache_leftpad", cache_leftpad, (seqs,)),
        slopes is not None and slopes.ndim == 2,
    )
    layer = route.wrap(k_cache, v_cache, read_only=not appends)
    if rotary is None:
        step = (_steps.on_device if _steps.stays_on_device(route, call) else _steps.on_cache)(route, call)
    else:
        step, q, k = _with_rotary(route, call, q, k, *rotary)

    write = None if step.slots is None else (k.flatten(0, 1), v.flatten(0, 1), step.slots)
    if isinstance(step.attend, InPlace):
        out, lse = step.attend(q.flatten(0, 1), layer, slopes, write)
    else:
        if write is not None:  # nothing is refused from here on
            route.writer.write(layer, *write)
        out, lse = step.attend(q.flatten(0, 1), layer, slopes)
    _steps.keep(route, step)
    out = out.view(seqs, queries, heads, route.spec.value_dim)
    return out, None if lse is None else _lse(lse.view(seqs, queries, heads))


def on_offsets(
    q: Any, k: Any, v: Any, options: Options, alibi_slopes: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, block_table: Any
) -> Result:
    """Returns `[tokens, heads, value_dim]`, and the LSE `[heads, tokens]` or None."""
    q, cu_q = _rows("q", q, _PACKED), indices("cu_seqlens_q", cu_seqlens_q)
    if cu_q.ndim != 1 or not len(cu_q):
        raise hal.HalError(f"cu_seqlens_q has shape {tuple(cu_q.shape)}, but must be [batch + 1].")
    seqs, starts = len(cu_q) - 1, cu_q.tolist()
    table = None if block_table is None else _block_table(block_table, seqs)
    k, v = (_readable(_rows(name, x, _cache_axes(table, _PACKED))) for name, x in (("k", k), ("v", v)))
    if table is None:
        k, v = k[None], v[None]
    slopes = None if alibi_slopes is None else _slopes(alibi_slopes, seqs, q)
    route = _route(q, k, v, options, slopes, table, False, False, table is None)
    by_head = [(seqs * route.spec.num_kv_heads + 1,)] * route.spec.per_head
    cu_k = indices("cu_seqlens_k", cu_seqlens_k, (seqs + 1,), *by_head).tolist()

    step = _steps.on_offsets(route, starts, cu_k, len(q), table, slopes is not None and slopes.ndim == 2)
    out, lse = step.attend(q[starts[0] : starts[-1]], route.wrap(k, v, read_only=True), slopes)
    _steps.keep(route, step)
    if len(out) < len(q):  # queries of no sequence see no key
        around = starts[0], len(q) - starts[-1]
        out, lse = pad(out, (0, 0, 0, 0, *around)), None if lse is None else pad(lse, (0, 0, *around), value=-math.inf)
    return out, None if lse is None else _lse(lse)


def refuse_gradients(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise hal.UnsupportedError(
            f"{name} requires gradients, and kv-hal has no backward pass. Call it under torch.no_grad()."
        )


def _rows(name: str, given: object, axes: tuple[str, ...]) -> Tensor:
    tensor = hal.as_tensor(given, name)
    if tensor.ndim != len(axes):
        raise hal.HalError(f"{name} has shape {tuple(tensor.shape)}, but must be [{', '.join(axes)}].")
    if tensor.requires_grad:
        refuse_gradients(name, tensor)
        return tensor.detach()
    return tensor


def _readable(cache: Tensor) -> Tensor:
    return cache if cache.stride(-1) == 1 else cache.contiguous()


def _cache_axes(table: Tensor | None, unpaged: tuple[str, ...]) -> tuple[str, ...]:
    return unpaged if table is None else _PAGED if table.ndim == 2 else _PAGED_BY_HEAD


def _block_table(given: object, seqs: int) -> Tensor:
    table = indices("block_table", given)
    if table.ndim not in (2, 3) or table.shape[0] != seqs:
        raise hal.HalError(
            f"block_table has shape {tuple(table.shape)}, but must be [{seqs}, blocks] or [{seqs}, kv_heads, blocks]."
        )
    return table


def _route(q: Tensor, k: Tensor, v: Tensor, options: Options, slopes: Any, table: Any, *flags: bool) -> Route:
    """`flags` are the last fields of a `Kind`."""
    shape = q.shape
    return route_for(
        ((shape[-2], shape[-1]), q.dtype, q.device),
        (k.shape, k.dtype, k.device),
        (v.shape, v.dtype, v.device),
        options,
        slopes is not None,
        table.shape[1] if k.ndim == 3 else None,
        k.is_contiguous() and v.is_contiguous(),
        *flags,
    )


def _slopes(given: object, seqs: int, q: Tensor) -> Tensor:
    """`[heads]`, or `[seqs, heads]` if sequences may differ."""
    slopes, heads = hal.as_tensor(given, "alibi_slopes"), q.shape[-2]
    if slopes.shape not in ((heads,), (seqs, heads)) or slopes.dtype not in _SLOPE_DTYPES or slopes.device != q.device:
        raise hal.HalError(
            f"alibi_slopes is {slopes.dtype} of shape {tuple(slopes.shape)} on {slopes.device}, "
            f"but must be floats of shape ({heads},) or ({seqs}, {heads}) on {q.device}."
        )
    if slopes.ndim == 2 and (seqs <= 1 or not slopes.stride(0)):
        return slopes[0] if seqs else slopes.new_zeros(heads)
    return slopes


def _appended(route: Route, q: Tensor, k: object, v: object, cache_seqlens: object) -> tuple[Tensor, Tensor]:
    if cache_seqlens is None:
        raise hal.HalError("k and v are appended at cache_seqlens, which is missing. Pass it too.")
    keys, values, spec = _rows("k", k, _BY_SEQUENCE), _rows("v", v, _BY_SEQUENCE), route.spec
    seqs, tokens, (_, dtype, device) = q.shape[0], keys.shape[1], route.kind.q
    for name, rows, width in (("k", keys, spec.head_dim), ("v", values, spec.value_dim)):
        shape = seqs, tokens, spec.num_kv_heads, width
        if rows.shape != shape or rows.dtype is not dtype or rows.device != device:
            raise hal.HalError(
                f"{name} is {rows.dtype} of shape {tuple(rows.shape)} on {rows.device}, "
                f"but must be {dtype} of shape {shape} on {device}."
            )
    return keys, values


def _lengths(route: Route, given: Any, seqs: int, table: Tensor | None) -> Tensor | int:
    if given is None:
        return _steps.room(route, table)
    if type(given) is not Tensor and isinstance(given, numbers.Integral):
        return int(given)
    if (heads := route.kind.table_heads) is None:
        return indices("cache_seqlens", given, (seqs,))
    return indices("cache_seqlens", given, (seqs, heads), (seqs * heads,), (seqs,))


def _with_rotary(
    route: Route, call: _steps.Cached, q: Tensor, k: Tensor | None, rotary_cos: Any, rotary_sin: Any, interleaved: Any
) -> tuple[_steps.Step, Tensor, Tensor]:
    if k is None:
        raise hal.HalError("rotary_cos and rotary_sin apply only when appending. Pass k and v, or drop them.")
    if route.spec.per_head:
        raise hal.UnsupportedError(
            "With a table for each head, a length is no position. Rotate q and k yourself, and drop rotary_cos."
        )
    cos, sin = _rotary.tables(rotary_cos, rotary_sin, q)
    options = route.kind.options
    # With no causal mask and no window, FlashAttention puts every query at the first new position.
    spread = call.queries if options.before >= 0 or options.after >= 0 else 1
    reach = max(spread, call.appended)
    if _steps.stays_on_device(route, call) and _steps.room(route, call.table) - call.appended + reach <= len(cos):
        step = _steps.on_device(route, call)
        first = step.cached.clamp(0, len(cos) - reach)  # the kernels flag any length that this changes
    else:
        step = _steps.on_cache(route, call)
        if call.seqs and (needed := int(step.cached.max()) + reach) > len(cos):
            raise hal.HalError(f"rotary_cos has {len(cos)} positions, but this call needs {needed}. Make it longer.")
        first = torch.from_numpy(step.cached).to(q.device)
    positions = first + torch.arange(reach, device=q.device)
    q = _rotary.rotated(q, cos, sin, positions[:, :spread], interleaved)
    return step, q, _rotary.rotated(k, cos, sin, positions[:, : call.appended], interleaved)


def _lse(lse: Tensor) -> Tensor:
    """From `[..., tokens, heads]` to `[..., heads, tokens]`. FlashAttention gives +inf to a query that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf).transpose(-1, -2).contiguous()
