"""Packed rows from one number format to another: bit for bit where that is possible, else by value."""

import torch

from hal._core.dtypes import QUANTISED_MAX
from hal._core.layer import LayerCache
from hal._core.specs import CacheSpec
from hal.transfer._manifest import LAYER_SCALES, SnapshotLayer, row_fields, scale_name, spec_of
from hal.transfer._rows import Rows

_TILE_ELEMENTS = 1 << 17  # keeps the float32 temporaries small, and in the processor's cache


def layer_scales(layer: LayerCache) -> dict[str, float | None]:
    """Its "layer" scales as numbers, by name."""
    held = {name: getattr(layer, name) for name in LAYER_SCALES}
    by_layer = layer.spec.scale_kind == "layer"
    return {name: float(scale.item()) if by_layer and scale is not None else None for name, scale in held.items()}


def is_exact(source: SnapshotLayer, spec: CacheSpec, scales: dict[str, float | None]) -> bool:
    """Whether `convert` leaves every row as it is."""
    return source.dtype == spec.dtype and all(getattr(source, name) == scale for name, scale in scales.items())


def convert(rows: Rows, source: SnapshotLayer, spec: CacheSpec, scales: dict[str, float | None]) -> Rows:
    """`rows` as a layer of `spec` with the "layer" `scales` stores them. Those scales are never changed."""
    converted = dict(rows)
    for field in row_fields(spec):
        name, scale = field.name, scale_name(field)
        stored, old, new = rows[name], getattr(source, scale), scales[scale]
        if source.dtype == spec.dtype and old == new:
            continue
        factors = rows.get(scale)
        if old is not None:
            factors = stored.new_full(stored.shape[:1], old, dtype=torch.float32)
        if source.dtype != spec.dtype or spec.scale_kind != "token":
            converted[name], factors = _by_value(stored, factors, spec_of(source), spec, new)
        if factors is not None:
            converted[scale] = factors
    return converted


def _by_value(
    stored: torch.Tensor, factors: torch.Tensor | None, old: CacheSpec, new: CacheSpec, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    entries, width = len(stored), stored.shape[1] * (2 if old.dtype == "int4" else 1)
    shape = entries, width // (2 if new.dtype == "int4" else 1)
    out = stored.new_empty(shape, dtype=torch.int8 if new.scale_kind else new.storage_dtype)
    token_scales = stored.new_empty(entries, dtype=torch.float32) if new.scale_kind == "token" else None
    tile = max(1, _TILE_ELEMENTS // width)
    for start in range(0, entries, tile):
        part = slice(start, start + tile)
        numbers = _decode(stored[part], old)
        if factors is not None:
            numbers = numbers * factors[part, None]
        if not new.scale_kind:
            largest = torch.finfo(new.storage_dtype).max
            out[part] = torch.where(numbers.isinf(), numbers, numbers.clamp(-largest, largest))
            continue
        if token_scales is None:
            divisor = numbers.new_tensor(scale)
        else:
            # An infinity would make the scale infinite, and every number of its row NaN.
            numbers = numbers.clamp(torch.finfo(torch.float32).min, torch.finfo(torch.float32).max)
            divisor = numbers.abs().amax(1, keepdim=True) / numbers.new_tensor(QUANTISED_MAX[str(new.dtype)])
            token_scales[part] = divisor[:, 0]
            divisor = divisor.masked_fill(divisor == 0, 1.0)
        out[part] = _encode(numbers / divisor, new)
    return out, token_scales


def _decode(stored: torch.Tensor, spec: CacheSpec) -> torch.Tensor:
    if spec.dtype != "int4":
        return stored.view(spec.storage_dtype).float()
    pairs = stored.view(torch.int8)
    return torch.stack([(pairs << 4) >> 4, pairs >> 4], dim=2).flatten(1).float()


def _encode(numbers: torch.Tensor, spec: CacheSpec) -> torch.Tensor:
    largest = QUANTISED_MAX[str(spec.dtype)]
    numbers = numbers.clamp(-largest, largest)
    if spec.storage_dtype.is_floating_point:
        return numbers.to(spec.storage_dtype).view(torch.int8)
    whole = numbers.nan_to_num(0.0).round().to(torch.int8)
    return (whole[:, 0::2] & 0xF) | (whole[:, 1::2] << 4) if spec.dtype == "int4" else whole
