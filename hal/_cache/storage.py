"""The pool's tensors. Each field of each layer is a view of a *shelf*, whose first axis is the page."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._cache.geometry import Geometry
from hal._cache.packing import ALIGNMENT, Seat, seats, tensor_bytes
from hal._core import memory, values
from hal._core.arithmetic import round_up
from hal._core.errors import HalError
from hal._core.fields import SCORE_FIELDS, Field, attention_fields
from hal._core.layer import LayerCache

Scales = Sequence[float | None] | None

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PoolStorage:
    """shelves: integer tensors [pages, words]. Copying a page of every shelf copies every field in it.

    layers: what attention reads. extras: each layer's other fields, as tensors [blocks, block_size, ...].
    shelves_of: the numbers of the shelves that each layer lies on.
    """

    def __init__(
        self, backend: Backend, geometry: Geometry, num_pages: int, k_scales: Scales, v_scales: Scales
    ) -> None:
        self.backend, self._geometry, self._num_pages = backend, geometry, num_pages
        count = len(geometry.specs)
        self._scales = _layer_scales(count, k_scale=k_scales, v_scale=v_scales)
        self.device = backend.device
        self.shelves: list[torch.Tensor] = []
        self.shelves_of: list[list[int]] = [[] for _ in range(count)]
        self.extras: list[dict[Field, torch.Tensor]] = [{} for _ in range(count)]
        with torch.inference_mode(False):
            layers = self._in_arena() if geometry.packing.arena else self._in_seats()
            self._add_extras()
        self.layers = tuple(layers[index] for index in range(count))

    def by_slot(self, layer: int, fields: Sequence[Field]) -> list[torch.Tensor]:
        """Some of the layer's extra fields, as views [slots, ...]."""
        return [self.extras[layer][field].flatten(0, 1) for field in fields]

    def _shelve(self, tensor: torch.Tensor) -> int:
        as_bytes = tensor.view(self._num_pages, -1).view(torch.uint8)
        self.shelves.append(as_bytes.view(_WORDS[math.gcd(8, as_bytes.shape[1])]))
        return len(self.shelves) - 1

    def _in_seats(self) -> dict[int, LayerCache]:
        specs, layers = self._geometry.specs, {}
        first_in: dict[Seat, int] = {}
        for group in self._geometry.packing.groups:
            for index, seat in zip(group, seats([specs[index] for index in group]), strict=True):
                first = first_in.setdefault(seat, index)
                if first == index:
                    layers[index] = self.backend.allocate(specs[index], self._num_pages, **self._scales[index])
                    self.shelves_of[index] += map(self._shelve, layers[index].block_tensors().values())
                else:
                    layers[index] = self._wrap(index, layers[first].block_tensors())
                    self.shelves_of[index] += self.shelves_of[first]
        return layers

    def _in_arena(self) -> dict[int, LayerCache]:
        packing, layers = self._geometry.packing, {}
        self.backend.resolve(self._geometry.specs[0])  # which refuses a device that is not there
        arena = memory.zeros((self._num_pages, packing.page_bytes), torch.uint8, self.device)
        shelf = self._shelve(arena)
        for group, repeat in zip(packing.groups, packing.repeats, strict=True):
            blocks, start = arena.view(self._num_pages * repeat, -1), 0
            for index in group:
                spec, tensors = self._geometry.specs[index], {}
                entries = self.backend.get_kv_cache_shape(spec, len(blocks))[0][:-1]
                for field, size in zip(attention_fields(spec), tensor_bytes(spec).values(), strict=True):
                    tensors[field.name] = blocks[:, start : start + size].view(field.dtype).view(*entries, *field.shape)
                    start += round_up(size, ALIGNMENT)
                layers[index] = self._wrap(index, tensors)
                self.shelves_of[index].append(shelf)
        return layers

    def _wrap(self, index: int, tensors: dict[str, torch.Tensor]) -> LayerCache:
        spec = self._geometry.specs[index]
        if spec.scale_kind == "token" and self._scales[index]:
            raise HalError(
                f"Layer {index} has 'token' scales, which write computes. Give it None in k_scales and v_scales."
            )
        arguments: dict[str, Any] = tensors | self._scales[index]
        return self.backend.wrap(self.backend.resolve(spec), **arguments)

    def _add_extras(self) -> None:
        geometry = self._geometry
        if geometry.score_span:
            for field in SCORE_FIELDS:
                self._add_extra(field, list(geometry.score_lanes))
        for layer, fields in enumerate(geometry.token_fields):
            for field in fields:
                self._add_extra(field, [layer])

    def _add_extra(self, field: Field, layers: list[int]) -> None:
        """One shelf serves `layers`, which have the same span and never the same page."""
        shape = self._num_pages, self._geometry.span_of(layers[0]), *field.shape
        tensor = memory.zeros(shape, field.dtype, self.device)
        shelf = self._shelve(tensor)
        for layer in layers:
            self.extras[layer][field] = tensor.view(-1, self._geometry.specs[layer].block_size, *field.shape)
            self.shelves_of[layer].append(shelf)


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements as integers, which every indexing kernel takes and none alters."""
    return tensor.view(_WORDS[tensor.element_size()])


def _layer_scales(count: int, **given: Scales) -> list[dict[str, float]]:
    """For each layer, the keywords that `allocate` needs."""
    keywords: list[dict[str, float]] = [{} for _ in range(count)]
    for name, scales in given.items():
        if isinstance(scales, torch.Tensor | np.ndarray):
            scales = scales.tolist()
        if scales is not None and (not isinstance(scales, Sequence) or len(scales) != count):
            raise HalError(f"{name}s must list a number or None for each of {count} layers, not {values.show(scales)}.")
        for index, scale in enumerate(scales or ()):
            if scale is not None:
                keywords[index][name] = scale
    return keywords
