"""Packed rows from one number format to another: bit for bit where that is possible, else by value."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch

from hal._core.dtypes import QUANTISED_MAX
from hal._core.layer import LayerCache
from hal._core.specs import CacheSpec
from hal.transfer._manifest import FIXED_SCALES, FixedScale, SnapshotLayer, row_fields, scale_name, spec_of
from hal.transfer._rows import Rows

_TILE_ELEMENTS = 1 << 17  # keeps the float32 temporaries small, and in the processor's cache


def layer_scales(layer: LayerCache) -> dict[str, FixedScale]:
    """Its "layer" or "head" scales as numbers, by name."""

    def numbers(scale: torch.Tensor | None) -> FixedScale:
        if scale is None or layer.spec.scale_kind == "token":
            return None
        return tuple(scale.tolist()) if layer.spec.scale_kind == "head" else float(scale.item())

    return {name: numbers(getattr(layer, name)) for name in FIXED_SCALES}


class Format(NamedTuple):
    """How some heads' rows are stored. `scales` has, by name, each head's fixed scale, if they have one."""

    spec: CacheSpec
    scales: dict[str, tuple[float, ...]]

    @classmethod
    def of(cls, spec: CacheSpec, scales: Mapping[str, FixedScale], heads: Sequence[int]) -> Self:
        each = {
            name: tuple(scale[head] if isinstance(scale, tuple) else scale for head in heads)
            for name, scale in scales.items()
            if scale is not None
        }
        return cls(spec, each)

    @classmethod
    def described(cls, layer: SnapshotLayer, heads: Sequence[int]) -> Self:
        return cls.of(spec_of(layer), {name: getattr(layer, name) for name in FIXED_SCALES}, heads)

    def equals(self, other: "Format") -> bool:
        """Whether `convert` leaves every row as it is."""
        return (self.spec.dtype, self.scales) == (other.spec.dtype, other.scales)


def convert(rows: Rows, lengths: Sequence[int], old: Format, new: Format) -> Rows:
    """`rows`, of heads with `lengths`, as `new` stores them. Its fixed scales are never changed."""
    converted = dict(rows)
    for field in row_fields(new.spec):
        name, scale = field.name, scale_name(field)
        same_dtype = old.spec.dtype == new.spec.dtype
        if same_dtype and old.scales.get(scale) == new.scales.get(scale):
            continue
        stored, factors = rows[name], converted.pop(scale, None)
        if scale in old.scales:
            factors = _for_each_row(old.scales[scale], lengths, stored.device)
        if not same_dtype or new.spec.scale_kind != "token":
            divisors = _for_each_row(new.scales[scale], lengths, stored.device) if scale in new.scales else None
            converted[name], factors = _by_value(stored, factors, old.spec, new.spec, divisors)
        if factors is not None:
            converted[scale] = factors
    return converted


def _for_each_row(scales: Sequence[float], lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    by_head = torch.tensor(scales, dtype=torch.float32, device="cpu")
    return by_head.repeat_interleave(torch.tensor(lengths, device="cpu")).to(device)


def _by_value(
    stored: torch.Tensor, factors: torch.Tensor | None, old: CacheSpec, new: CacheSpec, divisors: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The new rows, and their token scales. `factors` and `divisors` [entries] are the old and the fixed new scales."""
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
        if divisors is not None:
            out[part] = _encode(numbers / divisors[part, None], new)
        elif token_scales is not None:
            # An infinity would make the scale infinite, and every number of its row NaN.
            numbers = numbers.clamp(torch.finfo(torch.float32).min, torch.finfo(torch.float32).max)
            divisor = numbers.abs().amax(1, keepdim=True) / numbers.new_tensor(QUANTISED_MAX[str(new.dtype)])
            token_scales[part] = divisor[:, 0]
            out[part] = _encode(numbers / divisor.masked_fill(divisor == 0, 1.0), new)
        else:
            largest = torch.finfo(new.storage_dtype).max
            out[part] = torch.where(numbers.isinf(), numbers, numbers.clamp(-largest, largest))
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
