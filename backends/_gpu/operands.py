"""Tensors as kernels take them: each with its outer strides, in elements."""

from typing import NamedTuple

import torch

import hal

Operand = tuple[torch.Tensor, *tuple[int, ...]]

LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "float8_e4m3fnuz": 240.0, "int8": 127.0, "int4": 7.0}


class CacheOperands(NamedTuple):
    """Strides are by (block, slot, head), and 0 for a "layer" scale. MLA's value is its key."""

    key: Operand
    value: Operand
    key_scales: Operand | None
    value_scales: Operand | None


def by_token(rows: torch.Tensor) -> Operand:
    """Of rows [tokens, heads, dim]."""
    return rows, rows.stride(0), rows.stride(1)


def cache_operands(layer: hal.LayerCache) -> CacheOperands:
    key = _by_slot(layer.spec, layer.key)
    key_scales = _scales(layer.spec, layer.k_scale)
    if layer.value is None:
        return CacheOperands(key, key, key_scales, key_scales)
    return CacheOperands(key, _by_slot(layer.spec, layer.value), key_scales, _scales(layer.spec, layer.v_scale))


def _by_slot(spec: hal.CacheSpec, tensor: torch.Tensor) -> Operand:
    strides = tensor.stride()
    if spec.per_head:
        return tensor, strides[0], strides[1], 0
    return (tensor, *strides[:3]) if spec.layout == "NHD" else (tensor, strides[0], strides[2], strides[1])


def _scales(spec: hal.CacheSpec, scales: torch.Tensor | None) -> Operand | None:
    if scales is None:
        return None
    return _by_slot(spec, scales) if spec.scale_kind == "token" else (scales, 0, 0, 0)
