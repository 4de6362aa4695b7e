"""Tensors as kernels take them: each with its outer strides, in elements."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

import hal
from hal_backends._gpu.layouts import CacheShape

Operand = tuple[torch.Tensor, *tuple[int, ...]]
_Derived = TypeVar("_Derived")


class CacheOperands(NamedTuple):
    """Strides are by (block, slot, head). A scale has 0 for each that it does not vary with. MLA's value is its key."""

    key: Operand
    value: Operand
    key_scales: Operand | None
    value_scales: Operand | None


def once_for_each_layer(derive: Callable[[hal.LayerCache], _Derived]) -> Callable[[hal.LayerCache], _Derived]:
    """Caches what `derive` works out from a layer's spec, shapes and strides. It must not keep addresses."""
    known: weakref.WeakKeyDictionary[hal.LayerCache, _Derived] = weakref.WeakKeyDictionary()

    @functools.wraps(derive)
    def remembered(layer: hal.LayerCache) -> _Derived:
        try:
            return known[layer]
        except KeyError:
            return known.setdefault(layer, derive(layer))

    return remembered


def by_token(rows: torch.Tensor) -> Operand:
    """The operand of rows [tokens, heads, dim]."""
    token_stride, head_stride, _ = rows.stride()
    return rows, token_stride, head_stride


def mask_operand(mask: torch.Tensor | None) -> tuple[Operand | None, int]:
    """The operand of a mask [tokens, heads or 1, width], and its width."""
    if mask is None:
        return None, 0
    _, heads, width = mask.shape
    entries = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    return (entries, mask.stride(0), mask.stride(1) if heads > 1 else 0), width


@once_for_each_layer
def format_of(layer: hal.LayerCache) -> CacheShape:
    shape, operands = CacheShape.of(layer.spec), cache_operands(layer)
    keys, values = (
        replace(rows, alignment=_alignment(operand))
        for rows, operand in ((shape.keys, operands.key), (shape.values, operands.value))
    )
    return replace(shape, keys=keys, values=values)


def _alignment(operand: Operand) -> int:
    """It still holds if the tensor's storage is allocated again."""
    tensor, *strides = operand
    steps = (step * tensor.element_size() for step in (int(tensor.storage_offset()), *strides))
    return math.gcd(16, tensor.data_ptr(), *steps)


def triton_operands(layer: hal.LayerCache, fp8: tuple[str, ...]) -> CacheOperands:
    """Triton takes no pointer to an fp8 that is not among the chip's, so such a tensor is passed as bytes."""
    operands = cache_operands(layer)
    for side, stored in layer.spec.formats.items():
        if stored.bits == 8 and not stored.integer and stored.name not in fp8:
            tensor, *strides = getattr(operands, side)
            sides = ("key", "value") if layer.value is None else (side,)
            operands = operands._replace(**dict.fromkeys(sides, (tensor.view(torch.uint8), *strides)))
    return operands


@once_for_each_layer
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
    return _by_slot(spec, scales) if spec.scale_kind == "token" else (scales, 0, 0, int(spec.scale_kind == "head"))
