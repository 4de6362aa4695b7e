"""Rows into and out of a cache tensor, through its number format."""

from typing import Literal

import torch

import hal

Side = Literal["key", "value"]


def scatter(layer: hal.LayerCache, side: Side, slots: torch.Tensor, heads: torch.Tensor, rows: torch.Tensor) -> None:
    """Stores rows [n, dim], which are already rotated if the spec asks for that, at slots [n] and heads [n]."""
    spec, index, (cache, scales) = layer.spec, _index(layer, slots, heads), _tensors(layer, side)
    fixed = None if spec.scale_kind == "token" else scales
    if fixed is not None and spec.scale_kind == "head":
        fixed = fixed[heads]
    stored, computed = spec.formats[side].encode(rows, fixed, spec.rotate)
    _indexable(cache)[index] = _indexable(stored)
    if scales is not None and computed is not None:
        _indexable(scales)[index] = _indexable(computed)


def gather(layer: hal.LayerCache, side: Side, slots: torch.Tensor, heads: torch.Tensor) -> torch.Tensor:
    """The stored rows [n, dim] at slots [n] and heads [n]. They are float32 unless the cache is verbatim."""
    spec, index, (cache, scales) = layer.spec, _index(layer, slots, heads), _tensors(layer, side)
    if spec.verbatim:
        return cache[index]
    if scales is not None and spec.scale_kind != "layer":
        scales = _indexable(scales)[index if spec.scale_kind == "token" else heads].view(scales.dtype)
    return spec.formats[side].decode(_indexable(cache)[index], spec.width(side), scales)


def _tensors(layer: hal.LayerCache, side: Side) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The keys' or the values' tensor, and its scales if it has any."""
    return (layer.key, layer.k_scale) if side == "key" or layer.value is None else (layer.value, layer.v_scale)


def _indexable(tensor: torch.Tensor) -> torch.Tensor:
    """Not every device can index fp8."""
    return tensor.view(torch.int8) if tensor.itemsize == 1 else tensor


def _index(layer: hal.LayerCache, slots: torch.Tensor, heads: torch.Tensor) -> tuple[torch.Tensor, ...]:
    blocks, offsets = slots // layer.spec.block_size, slots % layer.spec.block_size
    if layer.spec.per_head:
        return blocks, offsets
    return (blocks, offsets, heads) if layer.spec.layout == "NHD" else (blocks, heads, offsets)
