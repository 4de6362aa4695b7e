"""Copies between packed rows and a layer in its backend's own layout, which only that backend can interpret.

`read` and `write` deal in plain numbers. Quantising those again gives the stored numbers and scales back, because each
is a number of the format times its scale, and the largest of a row with a token scale is the format's largest.
Rotated rows are turned back and forth on the way, so they come back only up to rounding. So do rows with a scale for
each group, since a group's rounded numbers may call for another scale.
"""

import dataclasses

import torch

from hal._backend.backend import Backend
from hal._core.formats import Format
from hal._core.layer import LayerCache
from hal.transfer._rows.convert import Encoding, convert
from hal.transfer._rows.packed import Rows
from hal.transfer._rows.places import Places


def gather(backend: Backend, layer: LayerCache, stored: Encoding, heads: range, places: Places, rows: Rows) -> None:
    """Fills attention's fields in `rows`. `stored` is the format of those heads."""
    held = places.held().to(layer.device)
    plain = _plain(stored, "float32")
    read = zip(("key", "value"), backend.read(layer, _slots(layer, heads, places), dtype=plain.spec.dtype), strict=True)
    numbers = {name: _by_head(tensor, heads)[held] for name, tensor in read if tensor is not None}
    for name, tensor in convert(numbers, places.lengths, plain, stored).items():
        rows[name].copy_(tensor.view(rows[name].dtype))


def scatter(backend: Backend, layer: LayerCache, stored: Encoding, heads: range, places: Places, rows: Rows) -> None:
    """The inverse of `gather`."""
    slots, held = _slots(layer, heads, places), places.held().to(layer.device)
    plain = _plain(stored, _input_dtype(backend))
    numbers = convert(rows, places.lengths, stored, plain)
    # A write covers every head of its slots, so the heads that these rows lack are written back as they are.
    key, value = backend.read(layer, slots, dtype=plain.spec.dtype)
    for name, tensor in (("key", key), ("value", value)):
        if tensor is not None:
            _by_head(tensor, heads)[held] = numbers[name]
    backend.write(layer, key, value, slots)


def stores_exactly(backend: Backend, layer: LayerCache) -> bool:
    """Rotation and groups round numbers on their way into an own layout, as may a backend that takes no float32."""
    if layer.own_layout is None or layer.spec.verbatim:
        return True
    is_grouped = any(each.parts for each in layer.spec.formats.values())
    return Format.named(_input_dtype(backend)).bits == 32 and not layer.spec.rotate and not is_grouped


def _input_dtype(backend: Backend) -> str:
    accepted = backend.capabilities.query_dtypes
    return next((name for name in ("float32", "bfloat16") if name in accepted), accepted[0])


def _plain(stored: Encoding, dtype: str) -> Encoding:
    """The format of the numbers that `read` gives and `write` takes: `dtype`, unless they are stored as they are."""
    if stored.spec.verbatim:
        return stored
    return Encoding(dataclasses.replace(stored.spec, dtype=dtype, scales=None, value_dtype=None, rotate=False), {})


def _by_head(tensor: torch.Tensor, heads: range) -> torch.Tensor:
    """[tokens, kv_heads, dim] as a view [heads, tokens, dim]."""
    return tensor[:, heads.start : heads.stop].transpose(0, 1)


def _slots(layer: LayerCache, heads: range, places: Places) -> torch.Tensor:
    if not layer.spec.per_head:
        return places.shared_slots
    slots = torch.full((places.slots.shape[1], layer.spec.num_kv_heads), -1, device="cpu")
    slots[:, heads.start : heads.stop] = torch.from_numpy(places.slots).T
    return slots
