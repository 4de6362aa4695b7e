"""Converts packed rows from one number format to another. It keeps every bit where the formats agree."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch

from hal._core.formats import storage_dtype
from hal._core.layer import LayerCache
from hal._core.specs import CacheSpec
from hal._core.values import FLOAT32_MAX
from hal.transfer._rows.manifest import FIXED_SCALES, FixedScale, SnapshotLayer, spec_of
from hal.transfer._rows.packed import Rows

_TILE_ELEMENTS = 1 << 17  # keeps the float32 temporaries small, and in the processor's cache


def layer_scales(layer: LayerCache) -> dict[str, FixedScale]:
    """Its "layer" or "head" scales as numbers, by name."""

    def numbers(scale: torch.Tensor | None) -> FixedScale:
        if scale is None or layer.spec.scale_kind == "token":
            return None
        return tuple(scale.tolist()) if layer.spec.scale_kind == "head" else float(scale.item())

    return {name: numbers(getattr(layer, name)) for name in FIXED_SCALES}


class Encoding(NamedTuple):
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

    def equals(self, other: "Encoding") -> bool:
        """Whether `convert` leaves every row as it is."""
        same_numbers = self.spec.formats == other.spec.formats and self.spec.rotate == other.spec.rotate
        return same_numbers and self.scales == other.scales


def convert(rows: Rows, lengths: Sequence[int], old: Encoding, new: Encoding) -> Rows:
    """`rows`, of heads with `lengths`, as `new` stores them. Its fixed scales are never changed."""
    converted = dict(rows)
    for name, stored_as in new.spec.formats.items():
        scale = f"{name[0]}_scale"
        same_numbers = old.spec.formats[name] == stored_as and old.spec.rotate == new.spec.rotate
        if same_numbers and old.scales.get(scale) == new.scales.get(scale):
            continue
        stored, factors = rows[name], converted.pop(scale, None)
        if scale in old.scales:
            factors = _for_each_row(old.scales[scale], lengths, stored.device)
        elif factors is not None:
            factors = factors.view(storage_dtype(old.spec.formats[name].token_scale))
        # A fixed scale can serve as each row's token scale, if that is as precise.
        if not same_numbers or new.spec.scale_kind != "token" or storage_dtype(stored_as.token_scale).itemsize < 4:
            divisors = _for_each_row(new.scales[scale], lengths, stored.device) if scale in new.scales else None
            converted[name], factors = _by_value(name, stored, factors, old.spec, new.spec, divisors)
        if factors is not None:
            converted[scale] = _packed(factors)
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
    was, becomes, width = old.formats[name], new.formats[name], new.width(name)
    out = _packed(stored.new_empty((len(stored), becomes.row_length(width)), dtype=becomes.dtype))
    computed = becomes.scales is not None and divisors is None
    token_scales = stored.new_empty(len(stored), dtype=storage_dtype(becomes.token_scale)) if computed else None
    tile = max(1, _TILE_ELEMENTS // width)
    for start in range(0, len(stored), tile):
        part = slice(start, start + tile)
        numbers = was.decode(stored[part], width, None if factors is None else factors[part])
        if old.rotate != new.rotate:
            numbers = new.rotated(old.unrotated(_finite(numbers)))
        if computed or becomes.parts:
            numbers = _finite(numbers)
        encoded, scales = becomes.encode(numbers, None if divisors is None else divisors[part], new.rotate)
        out[part] = _packed(encoded)
        if token_scales is not None and scales is not None:
            token_scales[part] = scales
    return out, token_scales


def _finite(numbers: torch.Tensor) -> torch.Tensor:
    """An infinity would make NaN of every number that is rotated or scaled with it."""
    return numbers.clamp(-FLOAT32_MAX, FLOAT32_MAX)


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """Packed rows keep numbers of one byte as uint8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
