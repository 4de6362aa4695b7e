"""Rows into and out of a cache tensor, through its number format."""

import torch

import hal

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "float8_e4m3fnuz": 240.0, "int8": 127.0, "int4": 7.0}


def scatter(
    layer: hal.LayerCache,
    cache: torch.Tensor,
    scales: torch.Tensor | None,
    slots: torch.Tensor,
    heads: torch.Tensor,
    rows: torch.Tensor,
) -> None:
    """Stores rows [n, dim] at slots [n] and heads [n] of `cache`, the layer's key or value."""
    spec, index = layer.spec, _index(layer, slots, heads)
    if scales is None:
        cache[index] = rows
        return
    largest, rows = _LARGEST[str(spec.dtype)], rows.float()
    if spec.scale_kind == "token":
        scale = rows.abs().amax(-1) / rows.new_tensor(largest)  # a GPU multiplies by a Python divisor's inverse
        scales[index] = scale
        scale = scale.masked_fill(scale == 0, 1.0)
    else:
        scale = scales[heads] if spec.scale_kind == "head" else scales
    stored = (rows / scale.reshape(-1, 1)).clamp(-largest, largest)
    if spec.storage_dtype.is_floating_point:
        stored = stored.to(spec.storage_dtype).view(torch.int8)
    else:
        stored = stored.nan_to_num(0.0).round().to(torch.int8)
    if spec.dtype == "int4":
        stored = (stored[:, 0::2] & 0xF) | (stored[:, 1::2] << 4)
    cache.view(torch.int8)[index] = stored


def gather(
    layer: hal.LayerCache, cache: torch.Tensor, scales: torch.Tensor | None, slots: torch.Tensor, heads: torch.Tensor
) -> torch.Tensor:
    """The rows [n, dim] at slots [n] and heads [n] of `cache`; float32 if it is quantised."""
    spec, index = layer.spec, _index(layer, slots, heads)
    if scales is None:
        return cache[index]
    stored = cache.view(torch.int8)[index]
    if spec.dtype == "int4":
        stored = torch.stack([(stored << 4) >> 4, stored >> 4], dim=-1).flatten(1)
    else:
        stored = stored.view(spec.storage_dtype)
    scale = scales[index] if spec.scale_kind == "token" else scales[heads] if spec.scale_kind == "head" else scales
    return stored.float() * scale.reshape(-1, 1)


def _index(layer: hal.LayerCache, slots: torch.Tensor, heads: torch.Tensor) -> tuple[torch.Tensor, ...]:
    blocks, offsets = slots // layer.spec.block_size, slots % layer.spec.block_size
    if layer.spec.per_head:
        return blocks, offsets
    return (blocks, offsets, heads) if layer.spec.layout == "NHD" else (blocks, heads, offsets)
