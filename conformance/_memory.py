"""Tensors with sentinels around them, in the forms that engines pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hal_conformance import _expect as expect
from hal_conformance._clauses import Clause
from hal_conformance._formats import bits

ROW_FORMS = ("contiguous", "fused", "transposed", "unaligned", "stepped")
FAR_APART = "far apart"
"""One more form of rows, whose strides and offset do not fit 16 bits. It is for a few rows."""
INDEX_FORMS = ("list", "int32", "int64", "int32 on device", "int64 on device", "strided")
PAST_16_BITS = 2**16 + 256
_MARGIN = 512  # elements; it keeps the alignment of a fresh tensor


class Guarded:
    """Memory whose bits are all set, which is NaN in most formats. Outside the views it lends, it must stay so."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self._bytes = torch.full(((count + 2 * _MARGIN) * dtype.itemsize,), 255, dtype=torch.uint8, device=device)
        self.flat = self._bytes.view(dtype)[_MARGIN : _MARGIN + count]
        self._views: list[tuple[torch.Size, tuple[int, ...], int]] = []

    def lend(self, view: torch.Tensor) -> torch.Tensor:
        self._views.append((view.shape, view.stride(), int(view.storage_offset())))
        return view

    def check(self, clause: Clause, what: str) -> None:
        outside = self._bytes.clone()
        elements = bits(outside.view(self.flat.dtype))
        for geometry in self._views:
            elements.as_strided(*geometry).fill_(255 if elements.dtype is torch.uint8 else -1)
        if int(outside.min()) != 255:
            expect.same_bits(clause, f"the memory around {what}, in bytes,", torch.full_like(outside, 255), outside)


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device, form: str) -> tuple[torch.Tensor, Guarded]:
    """A guarded tensor of three axes, in one of ROW_FORMS."""
    a, b, c = shape
    whole = {"fused": (a, 3 * b, c), "transposed": (b, a, c), "unaligned": (a, b, c + 3), "stepped": (a, b, 2 * c)}
    outer = (a, b, PAST_16_BITS + c) if form == FAR_APART else whole.get(form, (a, b, c))
    guard = Guarded(math.prod(outer), dtype, device)
    view = guard.flat.view(outer)
    if form == "fused":
        view = view[:, b : 2 * b]
    elif form == "transposed":
        view = view.transpose(0, 1)
    elif form == "unaligned":
        view = view[..., 1 : c + 1]
    elif form == "stepped":
        view = view[..., ::2]
    elif form == FAR_APART:
        view = view[..., PAST_16_BITS:]
    return guard.lend(view), guard


def rows_on(device: torch.device, rows: torch.Tensor, form: str = "contiguous") -> torch.Tensor:
    """A copy of rows [tokens, heads, dim], with NaN all round it."""
    return blank(rows.shape, rows.dtype, device, form)[0].copy_(rows)


def indices_on(device: torch.device, indices: torch.Tensor, form: str) -> Any:
    """A copy of int64 `indices` in one of INDEX_FORMS."""
    if form == "list":
        return indices.tolist()
    if form == "strided":
        return torch.stack([indices, torch.full_like(indices, -7)], -1).to(device)[..., 0]
    if form.startswith("int32"):
        indices = indices.clamp(-(2**31), 2**31 - 1).int()
    return indices.to(device if form.endswith("device") else "cpu", copy=True)
