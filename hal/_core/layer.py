"""One layer's cache tensors."""

import itertools
from dataclasses import dataclass, field

import torch

from hal._core.errors import HalError
from hal._core.specs import CacheSpec
from hal._core.tensors import extent, overlap, require_dense, require_tensor, require_writable
from hal._core.values import instance

Shape = tuple[int, ...]


def cache_shapes(spec: CacheSpec, layout: str, num_blocks: int) -> tuple[Shape, Shape]:
    """The key's and the value's shapes in storage elements; the value's is () for MLA."""
    outer: Shape
    if spec.per_head:
        outer = num_blocks, spec.block_size
    elif layout == "NHD":
        outer = num_blocks, spec.block_size, spec.num_kv_heads
    else:
        outer = num_blocks, spec.num_kv_heads, spec.block_size
    packing = 2 if spec.dtype == "int4" else 1
    return (*outer, spec.head_dim // packing), (() if spec.latent_dim else (*outer, spec.value_dim // packing))


@dataclass(frozen=True, eq=False, repr=False)
class LayerCache:
    """The tensors of one layer, from `Backend.allocate` or `Backend.wrap`. What it lacks is None.

    `spec.layout` is the layout that was settled for it. "token" scales are shaped like their cache
    tensor without its last axis; a "layer" scale has one element.
    """

    spec: CacheSpec
    key: torch.Tensor
    value: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None
    num_blocks: int = field(init=False)
    device: torch.device = field(init=False)
    _made_with: tuple[tuple[torch.Tensor, torch.Size, Shape, torch.dtype, int], ...] = field(init=False)

    def __post_init__(self) -> None:
        spec, key = instance("spec", self.spec, CacheSpec), require_dense("key", self.key)
        if spec.layout is None:
            raise HalError("A layer's spec must name its layout. Make layers with Backend.allocate or Backend.wrap.")
        if not key.ndim or not len(key):
            raise HalError(f"key has shape {tuple(key.shape)}, which holds no block. A cache needs at least one.")
        object.__setattr__(self, "num_blocks", len(key))
        object.__setattr__(self, "device", key.device)
        key_shape, value_shape = cache_shapes(spec, spec.layout, len(key))
        self._check_pair("key", "k_scale", key_shape)
        if value_shape:
            self._check_pair("value", "v_scale", value_shape)
        elif self.value is not None or self.v_scale is not None:
            raise HalError("An MLA cache has no value tensor and no v_scale. Pass None.")
        for (name, tensor), (other_name, other) in itertools.combinations(self.block_tensors().items(), 2):
            if overlap(tensor, other):
                raise HalError(f"{name} and {other_name} overlap in memory. Give each its own elements.")
        held = (t for t in (key, self.value, self.k_scale, self.v_scale) if t is not None)
        object.__setattr__(self, "_made_with", tuple((t, t.shape, t.stride(), t.dtype, extent(t)) for t in held))

    def _check_pair(self, name: str, scale_name: str, shape: Shape) -> None:
        tensor = require_tensor(name, getattr(self, name), shape, (self.spec.storage_dtype,), self.device)
        if shape[-1] > 1 and tensor.stride(-1) != 1:
            raise HalError(f"{name}'s last axis has stride {tensor.stride(-1)}. Only the outer axes may be strided.")
        require_writable(name, tensor)
        scale = getattr(self, scale_name)
        if self.spec.scale_kind is None:
            if scale is not None:
                raise HalError(f"A {self.spec.dtype} cache has no scales. Drop {scale_name}.")
        elif self.spec.scale_kind == "token":
            require_writable(scale_name, require_tensor(scale_name, scale, shape[:-1], (torch.float32,), self.device))
        else:
            single = (1,) * require_dense(scale_name, scale).ndim
            require_tensor(scale_name, scale, single, (torch.float32,), self.device)

    @property
    def nbytes(self) -> int:
        """Bytes of all its tensors, scales included."""
        return sum(tensor.nbytes for tensor, *_ in self._made_with)

    def block_tensors(self) -> dict[str, torch.Tensor]:
        """By name, the tensors whose first axis is the block: all that copying a block must copy."""
        names = ("key", "value", "k_scale", "v_scale") if self.spec.scale_kind == "token" else ("key", "value")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def as_nhd(self, tensor: torch.Tensor) -> torch.Tensor:
        """One of `block_tensors` as a view [blocks, block_size, kv_heads, ...], whatever the layout.

        With per-head paging the head axis has stride 0.
        """
        if self.spec.per_head:
            return tensor.unsqueeze(2).expand(*tensor.shape[:2], self.spec.num_kv_heads, *tensor.shape[2:])
        return tensor if self.spec.layout == "NHD" else tensor.transpose(1, 2)

    def _holds(self, other: torch.Tensor) -> bool:
        """Whether `other` starts within the span of one of the layer's tensors."""
        start = other.data_ptr()
        for tensor, _, _, _, size in self._made_with:  # noqa: SIM110 (a generator costs more than the test)
            if 0 <= start - tensor.data_ptr() < size:
                return True
        return False

    def __repr__(self) -> str:
        return f"LayerCache({self.spec}, num_blocks={self.num_blocks}, device={self.device})"


def require_layer(layer: LayerCache, device: torch.device) -> None:
    """Refuses a layer on another device, or one whose tensors were reshaped in place since it was checked."""
    if instance("layer", layer, LayerCache).device != device:
        raise HalError(f"The layer is on {layer.device}, but this backend is on {device}. Use the layer's backend.")
    for tensor, shape, strides, dtype, size in layer._made_with:
        if (
            tensor.shape != shape
            or tensor.stride() != strides
            or tensor.dtype is not dtype
            or tensor.untyped_storage().nbytes() < size + tensor.storage_offset() * dtype.itemsize
        ):
            raise HalError("One of the layer's tensors was resized or replaced in place. Wrap the tensors again.")
