"""Layers as the native module takes them."""

import functools

import torch

import hal
from hal_backends.cpu import _native

FORMATS = {getattr(torch, name): _native.Format[name] for name in ("float32", "float16", "bfloat16")}
NO_STRIDES = 0, 0, 0

_MOST_FORMS = 256
_SCALES = {
    None: _native.Scales.none,
    "layer": _native.Scales.fixed,
    "head": _native.Scales.fixed,
    "token": _native.Scales.token,
}


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def addresses(layer: hal.LayerCache) -> tuple[int | None, ...]:
    """They are taken at each call, because a tensor moves when it is put in shared memory."""
    return layer.key.data_ptr(), address(layer.value), address(layer.k_scale), address(layer.v_scale)


class NativeLayers:
    """The geometry of layers, described for one instruction set. Layers of one form share a description."""

    def __init__(self, isa: str) -> None:
        self._isa_name = isa
        self.by_form: dict[str, _native.Layer] = {}
        """Only layers that have passed the backend's checks get here."""

    @functools.cached_property
    def isa(self) -> _native.Isa:
        return _native.Isa.named(self._isa_name)

    def __getitem__(self, layer: hal.LayerCache) -> _native.Layer:
        native = self.by_form.get(layer.form)
        if native is None:
            if len(self.by_form) >= _MOST_FORMS:  # a contiguous cache has a new form at every step
                self.by_form.clear()
            native = self.by_form[layer.form] = self._describe(layer)
        return native

    def _describe(self, layer: hal.LayerCache) -> _native.Layer:
        spec = layer.spec
        rows = _byte_strides(spec, layer.key), _byte_strides(spec, layer.value)
        native = _native.Layer(
            self.isa,
            (_native.Format[str(spec.dtype)], _native.Format[spec.value_format]),
            _SCALES[spec.scale_kind],
            spec.per_head,
            bool(spec.latent_dim),
            spec.rotate,
            (layer.num_blocks, spec.block_size, spec.num_kv_heads, spec.head_dim, spec.value_dim),
            (*rows, _scale_strides(spec, layer.k_scale), _scale_strides(spec, layer.v_scale)),
        )
        native.stand_for(layer)
        return native


def _byte_strides(spec: hal.CacheSpec, tensor: torch.Tensor | None) -> tuple[int, int, int]:
    """From block to block, from slot to slot and from head to head."""
    if tensor is None:
        return NO_STRIDES
    strides, size = tensor.stride(), tensor.element_size()
    if spec.per_head:
        return strides[0] * size, strides[1] * size, 0
    slot_axis, head_axis = (1, 2) if spec.layout == "NHD" else (2, 1)
    return strides[0] * size, strides[slot_axis] * size, strides[head_axis] * size


def _scale_strides(spec: hal.CacheSpec, scale: torch.Tensor | None) -> tuple[int, int, int]:
    if spec.scale_kind == "token":
        return _byte_strides(spec, scale)
    if spec.scale_kind == "head" and scale is not None:
        return 0, 0, scale.stride(0) * scale.element_size()
    return NO_STRIDES
