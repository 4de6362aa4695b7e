"""The pool's tensors, and copies of raw bytes among them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._cache.geometry import Geometry
from hal._cache.packing import Lane, aligned, lanes, tensor_bytes
from hal._core import memory, values
from hal._core.errors import HalError
from hal._core.layer import LayerCache

Scales = Sequence[float | None] | None

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw_tensors(layer: LayerCache) -> list[torch.Tensor]:
    """The layer's block tensors as integers, which every indexing kernel takes and none alters."""
    return [tensor.view(_INTEGERS[tensor.element_size()]) for tensor in layer.block_tensors().values()]


def index_on(indices: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(indices.astype(np.int64)).to(device)


def copy_pages(
    source: Sequence[torch.Tensor], source_pages: np.ndarray, target: Sequence[torch.Tensor], target_pages: np.ndarray
) -> None:
    """Between two lists of tensors whose first axis is the page, on any devices."""
    if len(source_pages):
        read, write = index_on(source_pages, source[0].device), index_on(target_pages, target[0].device)
        for theirs, ours in zip(source, target, strict=True):
            ours.index_copy_(0, write, theirs.index_select(0, read).to(ours.device))


class Storage:
    """`pages` are the tensors whose first axis is the page. `layers` are views of the same memory."""

    def __init__(
        self, backend: Backend, geometry: Geometry, num_pages: int, k_scales: Scales, v_scales: Scales
    ) -> None:
        self._backend, self._geometry, self._num_pages = backend, geometry, num_pages
        self._scales = _layer_scales(len(geometry.specs), k_scale=k_scales, v_scale=v_scales)
        self.pages: list[torch.Tensor] = []
        with torch.inference_mode(False):
            layers = self._in_arena() if geometry.packing.arena else self._in_lanes()
        self.layers = tuple(layers[index] for index in range(len(layers)))

    def _in_lanes(self) -> dict[int, LayerCache]:
        specs, layers = self._geometry.specs, {}
        first: dict[Lane, LayerCache] = {}
        for group in self._geometry.packing.groups:
            for index, lane in zip(group, lanes([specs[index] for index in group]), strict=True):
                if lane in first:
                    layers[index] = self._wrap(index, first[lane].block_tensors())
                else:
                    layer = self._backend.allocate(specs[index], self._num_pages, **self._scales[index])
                    layers[index] = first[lane] = layer
                    self.pages += raw_tensors(layer)
        return layers

    def _in_arena(self) -> dict[int, LayerCache]:
        packing, layers = self._geometry.packing, {}
        self._backend._require_device()
        arena = memory.zeros((self._num_pages, packing.page_bytes), torch.uint8, self._backend.device)
        self.pages.append(arena)
        for group, repeat in zip(packing.groups, packing.repeats, strict=True):
            blocks, start = arena.view(self._num_pages * repeat, -1), 0
            for index in group:
                spec, tensors = self._geometry.specs[index], {}
                key, value = self._backend.get_kv_cache_shape(spec, len(blocks))
                shapes = {"key": key, "value": value, "k_scale": key[:-1], "v_scale": value[:-1]}
                for name, size in tensor_bytes(spec).items():
                    dtype = torch.float32 if name.endswith("scale") else spec.storage_dtype
                    tensors[name] = blocks[:, start : start + size].view(dtype).view(shapes[name])
                    start += aligned(size)
                layers[index] = self._wrap(index, tensors)
        return layers

    def _wrap(self, index: int, tensors: dict[str, torch.Tensor]) -> LayerCache:
        spec = self._geometry.specs[index]
        if spec.scale_kind == "token" and self._scales[index]:
            raise HalError(
                f"Layer {index} has 'token' scales, which write computes. Give it None in k_scales and v_scales."
            )
        spec = dataclasses.replace(spec, layout=self._backend._layout(spec))
        scales = {name: tensors[name] for name in tensors if name.endswith("scale")} or self._scales[index]
        return self._backend.wrap(spec, tensors["key"], tensors.get("value"), **scales)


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
