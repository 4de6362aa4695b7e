"""Converts packed rows from one number format to another. It keeps every bit where the formats agree."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch

from hal._core.dtypes import QUANTISED_MAX, storage_dtype
from hal._core.fields import row_formats
from hal._core.layer import LayerCache
from hal._core.specs import CacheSpec
from hal.transfer._rows import Rows
from hal.transfer._rows.manifest import FIXED_SCALES, FixedScale, SnapshotLayer, spec_of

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
        same_numbers = (row_formats(self.spec), self.scales) == (row_formats(other.spec), other.scales)
        return same_numbers and self.spec.rotate == other.spec.rotate


def convert(rows: Rows, lengths: Sequence[int], old: Format, new: Format) -> Rows:
    """`rows`, of heads with `lengths`, as `new` stores them. Its fixed scales are never changed."""
    converted = dict(rows)
    for name, stored_as in row_formats(new.spec).items():
        scale = f"{name[0]}_scale"
        same_numbers = row_formats(old.spec)[name] == stored_as and old.spec.rotate == new.spec.rotate
        if same_numbers and old.scales.get(scale) == new.scales.get(scale):
            continue
        stored, factors = rows[name], converted.pop(scale, None)
        if scale in old.scales:
            factors = _for_each_row(old.scales[scale], lengths, stored.device)
        if not same_numbers or new.spec.scale_kind != "token":
            divisors = _for_each_row(new.scales[scale], lengths, stored.device) if scale in new.scales else None
            converted[name], factors = _by_value(name, stored, factors, old.spec, new.spec, divisors)
        if factors is not None:
            converted[scale] = factors
    return converted


def _for_each_row(scales: Sequence[float], lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    by_head = torch.tensor(scales, dtype=torch.float32, device="cpu")
    return by_head.repeat_interleave(torch.tensor(lengths, device="cpu")).to(device)


def _by_value(
    name: str,
    stored: torch.Tensor,
    factors: torch.Tensor | None,
    old: CacheSpec,
    new: CacheSpec,
    divisors: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The new rows of the "key" or "value" field, and their token scales if they have any.

    factors, divisors: [entries], the old scales and the new fixed scales.
    """
    was, becomes = row_formats(old)[name], row_formats(new)[name]
    entries, width, quantised = len(stored), new.head_dim if name == "key" else new.value_dim, becomes in QUANTISED_MAX
    shape = entries, width // 2 if becomes == "int4" else width
    out = stored.new_empty(shape, dtype=torch.int8 if quantised else storage_dtype(becomes))
    token_scales = stored.new_empty(entries, dtype=torch.float32) if quantised and divisors is None else None
    tile = max(1, _TILE_ELEMENTS // width)
    for start in range(0, entries, tile):
        part = slice(start, start + tile)
        numbers = _decode(stored[part], was)
        if factors is not None:
            numbers = numbers * factors[part, None]
        if old.rotate != new.rotate:
            numbers = new.rotated(old.unrotated(_saturate(numbers, torch.float32)))
        if divisors is not None:
            out[part] = _encode(_clamp(numbers / divisors[part, None], becomes), becomes)
        elif token_scales is not None:
            levels, token_scales[part] = _with_token_scales(numbers, becomes, new.rotate)
            out[part] = _encode(levels, becomes)
        else:
            out[part] = torch.where(numbers.isinf(), numbers, _saturate(numbers, out.dtype))
    return out, token_scales


def _with_token_scales(numbers: torch.Tensor, stored_as: str, rotated: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels [entries, width] and the scales [entries] that a write would store."""
    numbers = _saturate(numbers, torch.float32)  # an infinity would make every number of its row NaN
    if stored_as != "int4" or not rotated:
        scales = numbers.abs().amax(1) / numbers.new_tensor(QUANTISED_MAX[stored_as])
        return _clamp(_divide(numbers, scales), stored_as), scales
    # By clause 5.7 of the contract, rotated int4 has levels from -8 to 7, and a scale that may be negative.
    above, below = numbers.amax(1), -numbers.amin(1)
    upright, mirrored = torch.maximum(above / 7, below / 8), torch.maximum(below / 7, above / 8)
    units = torch.where(upright <= mirrored, upright, -mirrored)
    exact = _divide(numbers, units)
    levels = exact.round().clamp(-8, 7)
    return levels, units * (exact.square().sum(1) / (exact * levels).sum(1).clamp(min=1))


def _divide(numbers: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return numbers / scales.masked_fill(scales == 0, 1.0)[:, None]


def _saturate(numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return numbers.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)


def _clamp(levels: torch.Tensor, stored_as: str) -> torch.Tensor:
    return levels.clamp(-QUANTISED_MAX[stored_as], QUANTISED_MAX[stored_as])


def _decode(stored: torch.Tensor, stored_as: str) -> torch.Tensor:
    if stored_as != "int4":
        return stored.view(storage_dtype(stored_as)).float()
    pairs = stored.view(torch.int8)
    return torch.stack([(pairs << 4) >> 4, pairs >> 4], dim=2).flatten(1).float()


def _encode(levels: torch.Tensor, stored_as: str) -> torch.Tensor:
    """Levels that are within the format's range, as bytes."""
    if storage_dtype(stored_as).is_floating_point:
        return levels.to(storage_dtype(stored_as)).view(torch.int8)
    whole = levels.nan_to_num(0.0).round().to(torch.int8)
    return (whole[:, 0::2] & 0xF) | (whole[:, 1::2] << 4) if stored_as == "int4" else whole
