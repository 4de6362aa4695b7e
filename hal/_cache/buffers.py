"""The pool's tensors. Each field of each layer is a view of a buffer, whose first axis is the page."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._backend.capabilities import input_dtypes
from hal._cache.packing import ALIGNMENT, Packing, Place, places, tensor_bytes
from hal._core import memory, values
from hal._core.arithmetic import round_up
from hal._core.errors import HalError
from hal._core.fields import Field, attention_fields
from hal._core.formats import FLOATS, storage_dtype
from hal._core.layer import LayerCache
from hal._core.specs import CacheSpec
from hal._core.tensors import native

Scales = Sequence[float | None] | None
Part = tuple[int, Field | None]
"""What a step writes in one call: a layer and one of its token fields, or with None its keys and values."""

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Extra(NamedTuple):
    """A field that attention does not read. One buffer serves `layers`, which never hold the same page."""

    field: Field
    layers: Sequence[int]
    page_entries: int


class Buffers:
    """tensors: integer tensors [pages, words]. Copying a page of each copies every field in it.

    layers: what attention reads. extras: each layer's other fields, as tensors [blocks, block_size, ...].
    tensors_of: the indices of the tensors that each layer lies in.
    """

    def __init__(
        self,
        backend: Backend,
        specs: Sequence[CacheSpec],
        packing: Packing,
        extras: Iterable[Extra],
        num_pages: int,
        **scales: Scales,
    ) -> None:
        self.backend, self.device, self.num_pages = backend, backend.device, num_pages
        self._specs, self._scales = specs, _layer_scales(len(specs), **scales)
        self.tensors: list[torch.Tensor] = []
        self.tensors_of: list[list[int]] = [[] for _ in specs]
        self.extras: list[dict[Field, torch.Tensor]] = [{} for _ in specs]
        with torch.inference_mode(False):
            layers = self._in_arena(packing) if packing.arena else self._in_own_tensors(packing)
            for extra in extras:
                self._add_extra(*extra)
        self.layers = tuple(layers[index] for index in range(len(specs)))

    def by_slot(self, layer: int, field: Field) -> torch.Tensor:
        """One of the layer's extra fields, as a view [slots, ...]."""
        return self.extras[layer][field].flatten(0, 1)

    def zero_pages(self, pages: np.ndarray) -> None:
        """Zero bytes read as zeros in every format and layout."""
        index = index_on(pages, self.device)
        for tensor in self.tensors:
            tensor.index_fill_(0, index, 0)

    def zero_slots(self, part: Part, slots: np.ndarray) -> None:
        layer, field = part
        if field is not None:
            as_words(self.by_slot(layer, field)).index_fill_(0, index_on(slots, self.device), 0)
            return
        cache, mapping = self.layers[layer], self.slot_mapping(layer, slots)
        key, value = (
            torch.zeros((len(mapping), cache.spec.num_kv_heads, width), dtype=self.row_dtype(layer), device=self.device)
            for width in (cache.spec.head_dim, cache.spec.value_dim)
        )
        self.backend.write(cache, key, None if cache.value is None else value, mapping)

    def all_zero(self, part: Part, slots: torch.Tensor) -> np.ndarray:
        """bool [tokens]: which of a step's `slots` hold nothing but zeros."""
        layer, field = part
        if field is None:  # as numbers, since undoing a rotation turns some zeros into -0
            rows = self.backend.read(self.layers[layer], slots, dtype=self.row_dtype(layer))
        else:
            rows = as_words(self.by_slot(layer, field))[slots], None
        nonzero = [each[..., None].flatten(1).any(1).bool() for each in rows if each is not None]
        return ~torch.stack(nonzero).any(0).cpu().numpy()

    def slot_mapping(self, layer: int, slots: np.ndarray) -> torch.Tensor:
        """Flat slots as `write` takes them. With per-head paging, any head reaches any slot."""
        if (spec := self._specs[layer]).per_head:
            heads = spec.num_kv_heads
            slots = np.pad(slots, (0, -len(slots) % heads), constant_values=-1).reshape(-1, heads)
        return index_on(slots, self.device)

    def row_dtype(self, layer: int) -> torch.dtype:
        """The most precise dtype in which the layer's rows can be written."""
        return storage_dtype(min(input_dtypes(self.backend.capabilities, self._specs[layer]), key=FLOATS.index))

    def _add(self, tensor: torch.Tensor) -> int:
        as_bytes = tensor.view(self.num_pages, -1).view(torch.uint8)
        self.tensors.append(as_bytes.view(_WORDS[math.gcd(8, as_bytes.shape[1])]))
        return len(self.tensors) - 1

    def _in_own_tensors(self, packing: Packing) -> dict[int, LayerCache]:
        specs, layers = self._specs, {}
        first_in: dict[Place, int] = {}
        for shared in packing.tables:
            for index, place in zip(shared, places([specs[index] for index in shared]), strict=True):
                first = first_in.setdefault(place, index)
                if first == index:
                    layers[index] = self.backend.allocate(specs[index], self.num_pages, **self._scales[index])
                    self.tensors_of[index] += map(self._add, layers[index].block_tensors().values())
                else:
                    layers[index] = self._wrap(index, layers[first].block_tensors())
                    self.tensors_of[index] += self.tensors_of[first]
        return layers

    def _in_arena(self, packing: Packing) -> dict[int, LayerCache]:
        self.backend.resolve(self._specs[0])  # which refuses a device that is not there
        arena = memory.zeros((self.num_pages, packing.page_bytes), torch.uint8, self.device)
        number, layers = self._add(arena), {}
        for shared, repeat in zip(packing.tables, packing.repeats, strict=True):
            blocks, start = arena.view(self.num_pages * repeat, -1), 0
            for index in shared:
                spec, tensors = self._specs[index], {}
                entries = self.backend.get_kv_cache_shape(spec, len(blocks))[0][:-1]
                for field, size in zip(attention_fields(spec), tensor_bytes(spec).values(), strict=True):
                    tensors[field.name] = blocks[:, start : start + size].view(field.dtype).view(*entries, *field.shape)
                    start += round_up(size, ALIGNMENT)
                layers[index] = self._wrap(index, tensors)
                self.tensors_of[index].append(number)
        return layers

    def _wrap(self, index: int, tensors: dict[str, torch.Tensor]) -> LayerCache:
        spec = self._specs[index]
        if spec.scale_kind == "token" and self._scales[index]:
            raise HalError(
                f"Layer {index} has 'token' scales, which write computes. Give it None in k_scales and v_scales."
            )
        arguments: dict[str, Any] = tensors | self._scales[index]
        return self.backend.wrap(self.backend.resolve(spec), **arguments)

    def _add_extra(self, field: Field, layers: Sequence[int], page_entries: int) -> None:
        tensor = memory.zeros((self.num_pages, page_entries, *field.shape), field.dtype, self.device)
        number = self._add(tensor)
        for layer in layers:
            self.extras[layer][field] = tensor.view(-1, self._specs[layer].block_size, *field.shape)
            self.tensors_of[layer].append(number)


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements as integers, which every indexing kernel takes and none alters."""
    return tensor.view(_WORDS[tensor.element_size()])


def index_on(indices: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(indices.astype(np.int64)).to(device)


def _layer_scales(count: int, **given: Scales) -> list[dict[str, float]]:
    """For each layer, the keywords that `allocate` needs."""
    keywords: list[dict[str, float]] = [{} for _ in range(count)]
    for name, scales in given.items():
        if isinstance(scales := native(f"{name}s", scales), torch.Tensor | np.ndarray):
            scales = scales.tolist()
        if scales is not None and (not isinstance(scales, Sequence) or len(scales) != count):
            raise HalError(f"{name}s must list a number or None for each of {count} layers, not {values.show(scales)}.")
        for index, scale in enumerate(scales or ()):
            if scale is not None:
                keywords[index][name] = scale
    return keywords
