"""One layer's cache tensors."""

import itertools
import sys
from collections.abc import Collection
from dataclasses import InitVar, dataclass, field
from typing import Any

import torch

from hal._core.dlpack import is_read_only
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import attention_fields, scale_names
from hal._core.specs import CacheSpec
from hal._core.tensors import TensorForm, extent, overlap, require_dense, require_tensor, require_writable
from hal._core.tracing import HasHandle
from hal._core.values import instance

Shape = tuple[int, ...]

_CHANGED = "One of the layer's tensors was resized or replaced in place. Wrap the tensors again."


def field_shapes(spec: CacheSpec, layout: str | None, num_blocks: int) -> dict[str, Shape]:
    """By name, the standard shape of each block tensor, in storage elements."""
    tokens, heads = (spec.block_size,), () if spec.per_head else (spec.num_kv_heads,)
    axes = tokens + heads if layout == "NHD" else heads + tokens
    return {each.name: (num_blocks, *axes, *each.shape) for each in attention_fields(spec)}


def cache_shapes(spec: CacheSpec, layout: str, num_blocks: int) -> tuple[Shape, Shape]:
    """Those of the key and the value. MLA's value has ()."""
    shapes = field_shapes(spec, layout, num_blocks)
    return shapes["key"], shapes.get("value", ())


def fixed_scales(spec: CacheSpec) -> tuple[str, ...]:
    """The names of the scales that belong to the whole layer or to its heads, and so to no block."""
    return scale_names(spec) if spec.scale_kind in ("layer", "head") else ()


Spans = tuple[range, ...]
"""The addresses over which each of a layer's tensors stretches."""


@dataclass(frozen=True, eq=False, repr=False)
class LayerCache(HasHandle):
    """Holds the tensors of one layer's cache. `Backend.allocate` and `Backend.wrap` make it.

    A tensor that the layer does not have is None.

    Raises:
        HalError: If a tensor does not have the shape, dtype or device that the spec needs, or if two overlap.
    """

    spec: CacheSpec
    """The layer's spec, whose `layout` is always set."""
    key: torch.Tensor
    """The keys, which are `[blocks, block_size, kv_heads, head_dim]` in the NHD layout.

    HND swaps the two middle axes, and per-head paging has no `kv_heads` axis. A packed format's last axis is bytes.
    """
    value: torch.Tensor | None = None
    """The values, which are shaped like the keys but for their width. An MLA cache has none."""
    k_scale: torch.Tensor | None = None
    """The float32 scales of the keys, if those are quantised.

    `"token"` scales are shaped like `key` without its last axis, `"head"` scales are `[kv_heads]`, and a `"layer"`
    scale has one element.
    """
    v_scale: torch.Tensor | None = None
    """The float32 scales of the values, if those are quantised. They are shaped as `k_scale` describes."""
    own_layout: str | None = field(default=None, kw_only=True)
    """The name of the backend whose own shapes and byte order the blocks have, or None for the standard ones."""
    read_only: InitVar[bool] = field(default=False, kw_only=True)
    """Whether the layer will only be read, in which case its tensors may overlap."""
    num_blocks: int = field(init=False)
    """The number of blocks."""
    device: torch.device = field(init=False)
    """The device that the tensors are on."""
    form: str = field(init=False)
    """A key by which a backend may cache. It is equal for layers that differ only in their addresses and contents."""
    _names: tuple[str, ...] = field(init=False)
    _checked: tuple[tuple[torch.Tensor, torch.Size, Shape, torch.dtype, int, int], ...] = field(init=False)
    """Each tensor, with the shape, strides, dtype, address and storage size that it was last seen to have."""
    _spans: Spans = field(init=False)

    def __post_init__(self, read_only: bool) -> None:
        spec, key, held = instance("spec", self.spec, CacheSpec), require_dense("key", self.key), vars(self)
        if spec.layout is None:
            raise HalError("A layer's spec must name its layout. Make layers with Backend.allocate or Backend.wrap.")
        if not key.ndim or not len(key):
            raise HalError(f"key has shape {tuple(key.shape)}, which holds no block. A cache needs at least one.")
        held.update(num_blocks=len(key), device=key.device)
        shapes = field_shapes(spec, spec.layout, len(key))
        tensors = {each.name: self._field(each.name, shapes[each.name], each.dtype) for each in attention_fields(spec)}
        if not read_only:
            _require_own_memory(tensors)
        tensors |= {name: self._fixed_scale(name) for name in fixed_scales(spec)}
        for name, given in held.items():
            if name not in tensors and name in ("value", "k_scale", "v_scale") and given is not None:
                raise self._unwanted(name)
        strides = [tensor.stride() for tensor in tensors.values()]
        form = sys.intern(repr((spec.geometry, spec.layout, self.own_layout, self.num_blocks, strides)))
        held.update(tensors, _names=tuple(tensors), form=form)
        self._remember(tensors.values())
        self.take_handle()

    def _remember(self, tensors: Collection[torch.Tensor]) -> None:
        checked = tuple((t, t.shape, t.stride(), t.dtype, t.data_ptr(), t.untyped_storage().nbytes()) for t in tensors)
        spans = tuple(range(start, start + extent(t)) for t, _, _, _, start, _ in checked)
        vars(self).update(_spans=spans, _checked=checked)

    def _field(self, name: str, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        tensor = getattr(self, name)
        if self.own_layout is not None:  # the backend has checked all but the number of blocks
            shape = self.num_blocks, *require_dense(name, tensor).shape[1:]
        checked = require_tensor(name, tensor, shape, (dtype,), self.device)
        if not name.endswith("scale") and shape[-1] > 1 and checked.stride(-1) != 1:
            raise HalError(f"{name}'s last axis has stride {checked.stride(-1)}. Only the outer axes may be strided.")
        return checked

    def _fixed_scale(self, name: str) -> torch.Tensor:
        scale = require_dense(name, getattr(self, name))
        shape = (self.spec.num_kv_heads,) if self.spec.scale_kind == "head" else (1,) * scale.ndim
        if not require_tensor(name, scale, shape, (torch.float32,), self.device).is_contiguous():
            raise HalError(f"{name} has stride {scale.stride(0)}, but must be contiguous. Call .contiguous().")
        return scale

    def _unwanted(self, name: str) -> HalError:
        if self.spec.latent_dim and name != "k_scale":
            return HalError("An MLA cache has no value tensor and no v_scale. Pass None.")
        rows, stored = ("keys", self.spec.dtype) if name == "k_scale" else ("values", self.spec.value_format)
        return HalError(f"This cache's {rows} are {stored}, which has no scales. Drop {name}.")

    @property
    def nbytes(self) -> int:
        """The bytes of all its tensors, scales included."""
        return sum(getattr(self, name).nbytes for name in self._names)

    def block_tensors(self) -> dict[str, torch.Tensor]:
        """Returns, by name, the tensors whose first axis is the block. To copy a block, copy it in each of these."""
        fixed = fixed_scales(self.spec)
        return {name: getattr(self, name) for name in self._names if name not in fixed}

    def as_nhd(self, tensor: torch.Tensor) -> torch.Tensor:
        """Views one of the `block_tensors` in the NHD layout, whichever layout the layer has.

        Args:
            tensor: The layer's keys, its values, or their token scales.

        Returns:
            A view of shape `[blocks, block_size, kv_heads, ...]`. With per-head paging its head axis has stride 0.

        Raises:
            UnsupportedError: If the blocks are in a backend's own layout.
        """
        if self.own_layout is not None:
            raise UnsupportedError(f"This layer's blocks are in {self.own_layout}'s own layout. Use read and write.")
        if self.spec.per_head:
            return tensor.unsqueeze(2).expand(*tensor.shape[:2], self.spec.num_kv_heads, *tensor.shape[2:])
        return tensor if self.spec.layout == "NHD" else tensor.transpose(1, 2)

    def spans(self) -> Spans:
        """Returns the range of addresses that each of its tensors covers now.

        Raises:
            HalError: If a tensor has been reshaped or freed since the layer was made.
        """
        for tensor, shape, strides, dtype, address, storage_bytes in self._checked:
            if tensor.shape != shape or tensor.stride() != strides or tensor.dtype is not dtype:
                raise HalError(_CHANGED)
            if tensor.data_ptr() != address or tensor.untyped_storage().nbytes() != storage_bytes:
                self._follow_moved_memory()
                return self.spans()
        return self._spans

    def _follow_moved_memory(self) -> None:
        """An engine may free a cache's storage and bring it back, or move it to shared memory."""
        for tensor, shape, strides, dtype, *_ in self._checked:
            try:
                intact = require_tensor("tensor", tensor, shape, (dtype,), self.device).stride() == strides
            except HalError:
                intact = False
            if not intact:
                raise HalError(_CHANGED)
        self._remember([checked[0] for checked in self._checked])

    def __repr__(self) -> str:
        return f"LayerCache({self.spec}, num_blocks={self.num_blocks}, device={self.device})"


def read_dtype(layer: LayerCache) -> torch.dtype:
    """What `read` gives by default: the cache's dtype if it has a single float one, and otherwise float32."""
    # torch.compile traces this, and cannot enter a cached property that has not been asked for yet.
    return torch.float32 if layer.spec.formats["key"].quantised or layer.spec.value_dtype else layer.key.dtype


def layer_like(layer: LayerCache, key: torch.Tensor | None, value: torch.Tensor | None, spans: Spans) -> LayerCache:
    """A layer for one run, over tensors that lie in `spans`. The caller has checked that they have `layer`'s forms."""
    twin = object.__new__(LayerCache)
    vars(twin).update(vars(layer), key=key, value=value, _spans=spans, _checked=(), compile_handle=None)
    return twin


class LayerForm:
    """A layer without its tensors, for an adapter that is handed its cache in every call and may not keep it alive.

    Args:
        layer: A layer of keys and values, with no scales.

    Raises:
        HalError: If the layer has scales, or no values.
    """

    __slots__ = "_distance", "_fields", "_key", "_value"

    def __init__(self, layer: LayerCache) -> None:
        if instance("layer", layer, LayerCache).spec.scale_kind or layer.value is None:
            raise HalError("A LayerForm takes only a layer of keys and values with no scales. Use Backend.wrap.")
        layer.spans()
        self._fields = vars(layer) | dict.fromkeys(("key", "value", "_checked", "compile_handle"))
        self._key, self._value = TensorForm(layer.key), TensorForm(layer.value)
        self._distance = layer.value.data_ptr() - layer.key.data_ptr()
        _require_own_memory({"key": layer.key, "value": layer.value})  # a read-only layer has not been asked

    def over(self, key: Any, value: Any) -> LayerCache | None:
        """Makes such a layer over other tensors, far faster than `Backend.wrap`. It cannot enter a compiled graph.

        Returns:
            The layer, or None if the tensors are not laid out as the first were, and so must be wrapped.
        """
        keys, values = self._key, self._value
        if not ((key_at := keys.address_of(key)) and (value_at := values.address_of(value))):
            return None
        interleaved = -values.extent < value_at - key_at < keys.extent
        if (interleaved and value_at - key_at != self._distance) or is_read_only(key) or is_read_only(value):
            return None
        layer = object.__new__(LayerCache)
        vars(layer).update(
            self._fields,
            key=key,
            value=value,
            _spans=(range(key_at, key_at + keys.extent), range(value_at, value_at + values.extent)),
            _checked=(
                (key, keys.shape, keys.strides, keys.dtype, key_at, key.untyped_storage().nbytes()),
                (value, values.shape, values.strides, values.dtype, value_at, value.untyped_storage().nbytes()),
            ),
        )
        return layer


def _require_own_memory(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        require_writable(name, tensor)
    for (name, tensor), (other_name, other) in itertools.combinations(tensors.items(), 2):
        if overlap(tensor, other):
            raise HalError(f"{name} and {other_name} overlap in memory. Give each its own elements.")


def require_layer(layer: LayerCache, device: torch.device) -> Spans:
    """Refuses a layer on another device, or one whose tensors have changed in place. Returns its `spans`."""
    if not isinstance(layer, LayerCache) or layer.device != device:
        found = instance("layer", layer, LayerCache).device
        raise HalError(f"The layer is on {found}, but this backend is on {device}. Use the layer's backend.")
    return layer.spans()


def within(address: int, spans: Spans) -> bool:
    for span in spans:  # noqa: SIM110 (a generator costs more than the test)
        if span.start <= address < span.stop:
            return True
    return False
