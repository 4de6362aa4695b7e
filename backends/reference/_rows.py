"""Rows into and out of a cache tensor, through its number format."""

from typing import Literal

import torch

import hal

Side = Literal["key", "value"]

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "float8_e4m3fnuz": 240.0, "int8": 127.0, "int4": 7.0}


def scatter(layer: hal.LayerCache, side: Side, slots: torch.Tensor, heads: torch.Tensor, rows: torch.Tensor) -> None:
    """Stores rows [n, dim], which are already rotated if the spec asks for that, at slots [n] and heads [n]."""
    spec, index = layer.spec, _index(layer, slots, heads)
    cache, scales, stored_as = _tensors(layer, side)
    if scales is None:
        cache[index] = rows if rows.dtype is cache.dtype else _as_float(rows.float(), cache.dtype)
        return
    largest, rows = _LARGEST[stored_as], rows.float()
    if spec.scale_kind != "token":
        scale = scales[heads] if spec.scale_kind == "head" else scales
        stored = (rows / scale.reshape(-1, 1)).clamp(-largest, largest)
    elif spec.rotate and stored_as == "int4":
        stored, scales[index] = _fit_int4(rows)
    else:
        scale = rows.abs().amax(-1) / rows.new_tensor(largest)  # a GPU multiplies by a Python divisor's inverse
        scales[index] = scale
        stored = (rows / scale.masked_fill(scale == 0, 1.0)[:, None]).clamp(-largest, largest)
    if cache.dtype.is_floating_point:
        stored = stored.to(cache.dtype).view(torch.int8)
    else:
        stored = stored.nan_to_num(0.0).round().to(torch.int8)
    if stored_as == "int4":
        stored = (stored[:, 0::2] & 0xF) | (stored[:, 1::2] << 4)
    cache.view(torch.int8)[index] = stored


def gather(layer: hal.LayerCache, side: Side, slots: torch.Tensor, heads: torch.Tensor) -> torch.Tensor:
    """The stored rows [n, dim] at slots [n] and heads [n]. They are float32 unless the cache is verbatim."""
    spec, index = layer.spec, _index(layer, slots, heads)
    cache, scales, stored_as = _tensors(layer, side)
    if scales is None:
        return cache[index] if spec.verbatim else cache[index].float()
    stored = cache.view(torch.int8)[index]
    if stored_as == "int4":
        stored = torch.stack([(stored << 4) >> 4, stored >> 4], dim=-1).flatten(1)
    else:
        stored = stored.view(cache.dtype)
    scale = scales[index] if spec.scale_kind == "token" else scales[heads] if spec.scale_kind == "head" else scales
    return stored.float() * scale.reshape(-1, 1)


def _tensors(layer: hal.LayerCache, side: Side) -> tuple[torch.Tensor, torch.Tensor | None, str]:
    """The keys' or the values' tensor, its scales if it is quantised, and the name of its format."""
    if side == "key" or layer.value is None:
        return layer.key, layer.k_scale, str(layer.spec.dtype)
    return layer.value, layer.v_scale, layer.spec.value_format


def _fit_int4(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels [n, dim] and the token scales [n] of rotated int4 rows, by clause 5.7 of the contract."""
    above, below = rows.amax(-1), -rows.amin(-1)
    positive, negative = torch.maximum(above / 7, below / 8), torch.maximum(below / 7, above / 8)
    unit = torch.where(positive <= negative, positive, -negative)
    exact = rows / unit.masked_fill(unit == 0, 1.0)[:, None]
    levels = exact.round().clamp(-8, 7)
    return levels, unit * (exact.square().sum(-1) / (exact * levels).sum(-1).clamp(min=1))


def _as_float(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Finite numbers saturate, so that narrowing them makes no infinity."""
    largest = torch.finfo(dtype).max
    return torch.where(rows.isinf(), rows, rows.clamp(-largest, largest)).to(dtype)


def _index(layer: hal.LayerCache, slots: torch.Tensor, heads: torch.Tensor) -> tuple[torch.Tensor, ...]:
    blocks, offsets = slots // layer.spec.block_size, slots % layer.spec.block_size
    if layer.spec.per_head:
        return blocks, offsets
    return (blocks, offsets, heads) if layer.spec.layout == "NHD" else (blocks, heads, offsets)
