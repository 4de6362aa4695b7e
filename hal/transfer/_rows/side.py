"""One rank's end of a copy: its layers, their shards and a sequence's slots, all checked."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import Field
from hal._core.layer import LayerCache, require_layer
from hal._core.specs import CacheSpec
from hal._core.tensors import Indices, index_tensor, is_list, native
from hal.transfer._rows import own_layout
from hal.transfer._rows.convert import Encoding, layer_scales
from hal.transfer._rows.packed import ALIGNMENT, Chunks, Rows, as_bytes
from hal.transfer._rows.places import Places, host_bytes
from hal.transfer._rows.shards import HeadShard

Layers: TypeAlias = LayerCache | Sequence[LayerCache]
SlotMapping: TypeAlias = "Indices | Sequence[Indices]"
Shards: TypeAlias = HeadShard | Sequence[HeadShard] | None


class Side:
    """One rank's layers and shards, and the other fields that it keeps.

    extras: for each layer, a tensor for each further field. It is shaped like the layer's token scales, or
        [blocks, block_size] if the field is per token, plus the field's shape.
    states: the fields of each recurrent layer.
    """

    def __init__(
        self,
        backend: Backend,
        layers: Layers,
        shard: Shards,
        extras: Sequence[Mapping[Field, torch.Tensor]] | None = None,
        states: Sequence[Sequence[Field]] = (),
    ) -> None:
        self.backend = values.instance("backend", backend, Backend)
        self.layers = [] if states and layers in ([], ()) else layer_list(layers)
        for layer in self.layers:
            require_layer(layer, backend.device)
        for spec in dict.fromkeys(layer.spec for layer in self.layers):
            if reasons := backend.unsupported(spec):
                raise UnsupportedError(" ".join(reasons))
        shards = self.each("shard", shard, isinstance(shard, list | tuple))
        self.shards = [_shard(index, layer.spec, shards[index]) for index, layer in enumerate(self.layers)]
        self.extras = extras or [{} for _ in self.layers]
        self.states = states
        self.scales = [layer_scales(layer) for layer in self.layers]
        self._narrowed: dict[tuple[int, range], LayerCache] = {}
        self._host_views: dict[object, dict[str, np.ndarray]] = {}

    def each(self, name: str, given: Any, listed: bool) -> Sequence[Any]:
        """An argument that may be one for all layers, as one a layer."""
        if not listed:
            return [given] * len(self.layers)
        if len(given) != len(self.layers):
            raise HalError(
                f"{name} lists {len(given)} layers, but there are {len(self.layers)} layers. "
                "Pass one for all layers, or a list with one a layer."
            )
        return list(given)

    def format(self, index: int, heads: Sequence[int]) -> Encoding:
        return Encoding.of(self.layers[index].spec, self.scales[index], heads)

    def gather(self, index: int, heads: range, places: Places, rows: Rows) -> None:
        """Fills the fields in `rows` from some heads of a layer."""
        layer, views = self.layers[index], self._extra_views(index, rows)
        if rows.keys() & layer.block_tensors():
            if layer.own_layout is not None:
                own_layout.gather(self.backend, layer, self.format(index, heads), heads, places, rows)
            elif self.kernels_copy(index) and _are_on(layer.device, rows):
                self.backend.load(self._narrow(index, heads), places.shared_slots, *_by_token(layer, heads, rows))
            else:
                views |= _block_views(layer)
        for name, view in views.items():
            places.gather(view, rows[name])

    def scatter(self, index: int, heads: range, places: Places, rows: Rows) -> None:
        """The inverse of `gather`. `rows` are on the layer's device, in its format. It skips fields that it lacks."""
        layer, views = self.layers[index], self._extra_views(index, rows)
        if rows.keys() & layer.block_tensors():
            if layer.own_layout is not None:
                own_layout.scatter(self.backend, layer, self.format(index, heads), heads, places, rows)
            elif self.kernels_copy(index) and _are_on(layer.device, rows):
                self.backend.store(self._narrow(index, heads), *_by_token(layer, heads, rows), places.shared_slots)
            else:
                views |= _block_views(layer)
        for name, view in views.items():
            places.scatter(view, rows[name])

    def gather_chunks(self, index: int, heads: range, places: Places, chunks: Chunks) -> None:
        """`gather`, for rows that lie in chunks."""
        if not self._copy_runs(index, places, chunks, to_cache=False):
            rows = self._new_rows(chunks, places)
            self.gather(index, heads, places, rows)
            for field, chunk in chunks.items():
                _by_head(chunk).copy_(as_bytes(rows[field.name]).view(_by_head(chunk).shape))

    def scatter_chunks(self, index: int, heads: range, places: Places, chunks: Chunks) -> None:
        """`scatter`, for rows that lie in chunks."""
        if self.kernels_copy(index) and (tokens := _as_tokens(chunks, places)):
            self.backend.store(self._narrow(index, heads), *tokens)
        elif not self._copy_runs(index, places, chunks, to_cache=True):
            rows = self._new_rows(chunks, places)
            for field, chunk in chunks.items():
                as_bytes(rows[field.name]).view(_by_head(chunk).shape).copy_(_by_head(chunk))
            self.scatter(index, heads, places, rows)

    def _copy_runs(self, index: int, places: Places, chunks: Chunks, to_cache: bool) -> bool:
        """Copies without packing if it can, and says whether it did."""
        layer = self.layers[index]
        if layer.device.type != "cpu" or layer.own_layout is not None or len(places.slots) > 1:
            return False
        if (key := (index, layer.spans())) not in self._host_views:  # `share` moves a layer's memory
            self._host_views[key] = {name: host_bytes(view) for name, view in _block_views(layer).items()}
        for field, chunk in chunks.items():
            if (view := self._host_views[key].get(field.name)) is None:
                view = host_bytes(self._extra_views(index, [field.name])[field.name])
            places.copy_runs(view, chunk, to_cache)
        return True

    def _new_rows(self, chunks: Chunks, places: Places) -> Rows:
        device = self.backend.device
        return {x.name: torch.empty((places.entries, *x.shape), dtype=x.dtype, device=device) for x in chunks}

    def kernels_copy(self, index: int) -> bool:
        """Whether the backend's own kernels copy the layer's rows bit for bit, and faster than torch's indexing."""
        spec = self.layers[index].spec
        return self.backend.capabilities.copies_views and spec.verbatim and not spec.per_head

    def _narrow(self, index: int, heads: range) -> LayerCache:
        """Some heads of a layer, as a layer."""
        layer, spec = self.layers[index], self.layers[index].spec
        if len(heads) == spec.num_kv_heads:
            return layer
        if (index, heads) not in self._narrowed:
            axis, narrow = str(spec.layout).index("H") + 1, dataclasses.replace(spec, num_kv_heads=len(heads))
            tensors = (x.narrow(axis, heads.start, len(heads)) for x in layer.block_tensors().values())
            self._narrowed[index, heads] = LayerCache(narrow, *tensors)
        return self._narrowed[index, heads]

    def _extra_views(self, index: int, names: Container[str]) -> dict[str, torch.Tensor]:
        """The named extras as views [blocks, block_size, heads, ...]. A field for each token has a single head."""
        spec, views = self.layers[index].spec, {}
        for field, tensor in self.extras[index].items():
            if field.name not in names:
                continue
            if field.per == "token" or spec.per_head:
                heads = 1 if field.per == "token" else spec.num_kv_heads
                views[field.name] = tensor.unsqueeze(2).expand(-1, -1, heads, *field.shape)
            else:
                views[field.name] = tensor if spec.layout == "NHD" else tensor.transpose(1, 2)
        return views

    def tables(self, slot_mapping: SlotMapping) -> list[np.ndarray]:
        """Each layer's slots [kv_heads or 1, tokens], copied to the host. Equal ones are the same object."""
        mappings = self.each("slot_mapping", slot_mapping, _one_a_layer(slot_mapping, self.layers[0].spec))
        tables: list[np.ndarray] = []
        known: dict[object, np.ndarray] = {}
        for index, (layer, mapping) in enumerate(zip(self.layers, mappings, strict=True)):
            spec = layer.spec
            key = id(mapping), spec.per_head, spec.num_kv_heads, layer.num_blocks * spec.block_size
            if key not in known:
                table = _table(index, layer, mapping)
                known[key] = tables[-1] if tables and np.array_equal(table, tables[-1]) else table
            tables.append(known[key])
        return tables


def _are_on(device: torch.device, rows: Rows) -> bool:
    return all(tensor.device == device for tensor in rows.values())


def _by_token(layer: LayerCache, heads: range, rows: Rows) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The packed key and value as views [entries, heads, dim], which is how `store` and `load` take them."""
    key, *value = (rows[name].unflatten(0, (len(heads), -1)).transpose(0, 1) for name in layer.block_tensors())
    return key, value[0] if value else None


def _block_views(layer: LayerCache) -> dict[str, torch.Tensor]:
    return {name: layer.as_nhd(tensor) for name, tensor in layer.block_tensors().items()}


def _by_head(chunk: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(chunk).transpose(0, 1)


def _as_tokens(chunks: Chunks, places: Places) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor] | None:
    """The key, the value and the slots as `store` takes them, if the chunks are whole blocks, one after another.

    In HND no one stride leads from each token to the next. So every row counts as the start of a token, and those that
    lie within a later head get no slot.
    """
    views = []
    for field, chunk in chunks.items():
        count, heads, span, _ = chunk.shape
        if field.per != "entry" or chunk.strides[0] != chunk[0].nbytes or chunk.ctypes.data % ALIGNMENT:
            return None
        gap = heads * span - span if chunk.flags.c_contiguous else 0
        strides = field.nbytes * (1 if gap else heads), field.nbytes * (span if gap else 1), 1
        tokens = np.lib.stride_tricks.as_strided(chunk, (count * (span + gap) - gap, heads, field.nbytes), strides)
        views.append(torch.from_numpy(tokens).view(field.dtype))
    return views[0], views[1] if views[1:] else None, places.spread(span, gap)


def layer_list(layers: Layers) -> list[LayerCache]:
    listed = [layers] if isinstance(layers, LayerCache) else layers
    if not isinstance(listed, Sequence) or not listed:
        raise HalError(f"layers must be a list of one or more LayerCache, not {values.show(layers)}.")
    return [values.instance("Each of layers", layer, LayerCache) for layer in listed]


def _shard(index: int, spec: CacheSpec, shard: HeadShard | None) -> HeadShard:
    if shard is None:
        return HeadShard(spec.num_kv_heads)
    if len(values.instance("shard", shard, HeadShard).heads) != spec.num_kv_heads:
        raise HalError(
            f"Layer {index} has num_kv_heads {spec.num_kv_heads}, but {shard} owns {len(shard.heads)} heads. "
            "Check total_kv_heads (1 for MLA) and tp_size. Where layers differ, pass a list with one shard a layer."
        )
    if spec.latent_dim is not None and shard.total_kv_heads != 1:
        raise HalError(f"Layer {index} is an MLA latent, whole on every rank. Give its shard total_kv_heads=1.")
    return shard


def _one_a_layer(mapping: Any, first_layer: CacheSpec) -> bool:
    """Whether `mapping` is a list that nests one level deeper than the first layer's slots do."""
    if not isinstance(mapping, list | tuple) or not mapping or not is_list(mapping[0]):
        return False
    first = native("slot_mapping", mapping[0])
    return not first_layer.per_head or not len(first) or is_list(first[0])


def _table(index: int, layer: LayerCache, mapping: Indices) -> np.ndarray:
    spec, slots = layer.spec, index_tensor("slot_mapping", mapping).cpu().numpy()
    columns = (spec.num_kv_heads,) if spec.per_head else ()
    if slots.shape != (0,) and (not slots.ndim or slots.shape[1:] != columns):
        wanted = f"[tokens, {spec.num_kv_heads}], as it is per_head" if spec.per_head else "[tokens]"
        raise HalError(f"slot_mapping has shape {slots.shape}, but layer {index} needs {wanted}.")
    count = layer.num_blocks * spec.block_size
    if slots.size and not -1 <= slots.min() <= slots.max() < count:
        raise HalError(
            f"slot_mapping holds slot {slots.min() if slots.min() < -1 else slots.max()}, but layer {index} has "
            f"{count} slots. Slots must be from 0 to {count - 1}, or -1 for padding."
        )
    return slots.reshape(len(slots), *columns or (1,)).T.astype(np.int64, order="C")
