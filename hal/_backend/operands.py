"""Turns the forms in which engines hold caches, scales, rows and slots into the one form that kernels take."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import torch

from hal._core import values
from hal._core.dlpack import is_tensor
from hal._core.errors import HalError
from hal._core.fields import attention_fields
from hal._core.formats import FP8, dtype_name
from hal._core.layer import LayerCache, Shape, Spans, fixed_scales, within
from hal._core.specs import CacheSpec
from hal._core.tensors import TensorForm, index_tensor, leading, require_dense, require_made, require_tensor

Scale: TypeAlias = float | Sequence[float] | torch.Tensor | None
_Dtypes: TypeAlias = Collection[torch.dtype]


def stored_tensors(
    spec: CacheSpec, key: torch.Tensor, value: torch.Tensor | None, may_be_packed: bool
) -> dict[str, torch.Tensor]:
    """Views of an engine's cache as "key" and "value", in the spec's storage dtype."""
    fields = [each for each in attention_fields(spec) if each.shape]
    dtypes, lengths = {each.name: each.dtype for each in fields}, [each.shape[0] for each in fields]
    # The sides for which uint8 may stand. It may not for int8, whose sign would be in doubt.
    as_bytes = {side for side, dtype in dtypes.items() if dtype.itemsize == 1 and dtype is not torch.int8}
    if value is not None:
        tensors = {"key": key, "value": require_dense("value", value)}
    elif may_be_packed and len(lengths) == 2 and key.shape[-1:] == (sum(lengths),):
        if dtypes["key"] != dtypes["value"] and not (key.dtype is torch.uint8 and len(as_bytes) == 2):
            raise HalError("Keys and values of different dtypes cannot share a tensor. Pass the values as value=.")
        tensors = {"key": key[..., : lengths[0]], "value": key[..., lengths[0] :]}
    else:
        tensors = {"key": key}
    for side in as_bytes & tensors.keys():
        # Engines also label packed rows with the dtype of their leading numbers, as fp8_ds_mla's with e4m3.
        labels = torch.uint8, *(part.numbers.dtype for part in spec.formats[side].parts[:1])
        if tensors[side].dtype in labels and tensors[side].dtype is not dtypes[side]:
            tensors[side] = tensors[side].view(dtypes[side])
    return tensors


def in_blocks(spec: CacheSpec, tensors: dict[str, Any]) -> dict[str, Any]:
    """Gives the block tensors of a flat pool, or of a cache without a head axis, the axes of the spec's layout."""
    given, size = tuple(tensors["key"].shape[:-1]), spec.block_size
    heads = () if spec.per_head else (spec.num_kv_heads,)
    one_head = heads in ((), (1,))
    if one_head and given[1:] == (size,):
        blocks = given[0]
    elif given and (given[1:] == heads or (one_head and not given[1:])):
        blocks, spare = divmod(given[0], size)
        if spare:
            raise HalError(
                f"key is a flat pool of {given[0]} slots, which are no whole blocks of {size}. "
                f"Pass its first {given[0] - spare} slots, or correct block_size."
            )
    else:
        raise HalError(
            f"key has shape {tuple(tensors['key'].shape)}, but must have the shape that get_kv_cache_shape gives, "
            f"or be a flat pool [slots, {spec.num_kv_heads}, head_dim]."
        )
    viewed = {}
    for field in attention_fields(spec):
        tensor = require_dense(field.name, tensors.get(field.name))
        if tensor.shape != (*given, *field.shape):
            raise HalError(
                f"{field.name} has shape {tuple(tensor.shape)}, but must have shape {(*given, *field.shape)}."
            )
        tensor = tensor.view(blocks, size, *heads, *field.shape)
        viewed[field.name] = tensor.transpose(1, 2) if heads and spec.layout == "HND" else tensor
    return tensors | viewed


def settled_scales(spec: CacheSpec, device: torch.device, live: bool, **given: Scale) -> dict[str, Any]:
    """Fixed scales as tensors. Any others stay as they were given, for `LayerCache` to check."""
    return given | {name: _fixed_scale(name, given[name], spec, device, live) for name in fixed_scales(spec)}


def _fixed_scale(name: str, given: Scale, spec: CacheSpec, device: torch.device, live: bool) -> torch.Tensor:
    """A "layer" or "head" scale. With `live`, a tensor is kept, so that the engine may change its numbers later."""
    tensor = require_dense(name, given) if is_tensor(given) else None
    if tensor is not None and tensor.is_meta:
        raise HalError(f"{name} is on the meta device, so it has no values. Pass a real tensor.")
    by_head = spec.scale_kind == "head"
    heads = spec.num_kv_heads if by_head else 1
    listed = given if isinstance(given, list | tuple) else [1.0 if given is None else given]
    shape = (len(listed),) if tensor is None else tuple(tensor.shape)
    if torch.Size(shape).numel() not in (1, heads):
        wanted = f"'head' scales are {heads} numbers." if by_head else "a 'layer' scale is one number."
        fix = "" if by_head else " For one number a head, use CacheSpec(scales='head')."
        raise HalError(f"{name} has shape {shape}, but {wanted}{fix}")
    numbers = [values.positive(name, number) for number in (listed if tensor is None else tensor.flatten().tolist())]
    if live and tensor is not None:
        return tensor
    with torch.inference_mode(False):
        scale = torch.tensor(numbers, dtype=torch.float32, device=device)
        return scale.expand(heads).contiguous() if by_head else scale.reshape(())


def written(write: object) -> tuple[Any, Any, Any]:
    if not isinstance(write, tuple) or len(write) != 3:
        raise HalError("write must be a tuple of three. Pass (key, value, slot_mapping), with None for MLA's value.")
    return write


def checked_slots(spec: CacheSpec, slot_mapping: Any, tokens: int | None) -> torch.Tensor:
    """[tokens], or [tokens, kv_heads] with per-head paging. Their values are the backend's to check."""
    slots = index_tensor("slot_mapping", slot_mapping)
    if spec.per_head:
        if slots.shape == (0,):
            slots = slots.reshape(0, spec.num_kv_heads)
        if slots.ndim != 2 or slots.shape[1] != spec.num_kv_heads:
            wanted = f"[tokens, {spec.num_kv_heads}]"
            raise HalError(f"slot_mapping has shape {tuple(slots.shape)}, but a per_head cache needs {wanted}.")
    elif slots.ndim != 1:
        raise HalError(f"slot_mapping has shape {tuple(slots.shape)}, but must be [tokens] unless per_head is set.")
    return slots if tokens is None else leading("slot_mapping", slots, values.integer("tokens", tokens, least=0))


def checked_rows(
    layer: LayerCache, key: Any, value: Any, tokens: int, padded: bool, dtypes: _Dtypes, spans: Spans
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Keys and values that a kernel can read while it writes the layer, whose tensors lie in `spans`."""
    spec = layer.spec
    if isinstance(key, tuple | list):
        key = joined(spec, "key", key, tokens if padded else None)
    key = _from_stored(layer, "key", key, dtypes)
    keys = _readable("key", key, (tokens, spec.num_kv_heads, spec.head_dim), padded, dtypes, layer, spans)
    if not spec.latent_dim:
        shape = tokens, spec.num_kv_heads, spec.value_dim
        return keys, _readable(
            "value", _from_stored(layer, "value", value, dtypes), shape, padded, (keys.dtype,), layer, spans
        )
    if value is not None:
        raise HalError("An MLA cache has no value: the latent is the key's leading columns. Pass value=None.")
    return keys, None


def _from_stored(layer: LayerCache, side: str, given: object, dtypes: _Dtypes) -> torch.Tensor:
    """fp8 rows times the layer's scale, which a kernel then rounds to the same fp8 numbers. Others stay as they are."""
    rows, spec = require_dense(side, given), layer.spec
    if rows.itemsize > 1 or dtype_name(rows.dtype) not in FP8 or rows.shape[1:-1] != (spec.num_kv_heads,):
        return rows
    scale = layer.k_scale if side == "key" else layer.v_scale
    if rows.dtype is not spec.formats[side].dtype or scale is None or spec.scale_kind == "token" or spec.rotate:
        raise HalError(
            f"{side} has dtype {dtype_name(rows.dtype)}. Only a cache of that format takes such rows, and only "
            "if it has 'layer' or 'head' scales and is not rotated. Multiply them by their scale, and pass floats."
        )
    widest = max(dtypes, key=lambda dtype: torch.finfo(dtype).max)
    return (rows.detach().float() * scale.detach().reshape(-1, 1).to(rows.device)).to(widest)


def _readable(
    name: str, given: Any, shape: Shape, padded: bool, dtypes: _Dtypes, layer: LayerCache, spans: Spans
) -> torch.Tensor:
    rows = require_tensor(name, leading(name, given, shape[0]) if padded else given, shape, dtypes, layer.device)
    if rows.stride(2) != 1 or within(rows.data_ptr(), spans):
        return require_made(rows.detach().clone(memory_format=torch.contiguous_format))
    return rows


class WriteForms:
    """The forms of a write whose tensors needed no cutting, joining or copying."""

    __slots__ = "_key", "_slots", "_value"

    def __init__(self, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor) -> None:
        self._key, self._slots = TensorForm(key), TensorForm(slots)
        self._value = None if value is None else TensorForm(value)

    def fit(self, key: object, value: object, slots: object, spans: Spans) -> bool:
        """Whether these tensors can be stored as they are too, in a layer of the same form that lies in `spans`."""
        key_address = value_address = self._key.address_of(key)
        if self._value is not None:
            value_address = self._value.address_of(value)
        elif value is not None:
            return False
        for span in spans:
            if key_address in span or value_address in span:
                return False
        return bool(key_address and value_address and self._slots.address_of(slots))


def joined(spec: CacheSpec, name: str, parts: Sequence[object], tokens: int | None) -> torch.Tensor:
    """MLA's rows or queries [tokens, heads, head_dim], from a latent and a rotary part. One head needs no axis.

    With `tokens`, the parts may be padded past that many.
    """
    if not spec.latent_dim or len(parts) != 2:
        raise HalError(f"{name} has {len(parts)} parts, but must be one tensor, or MLA's latent and rotary parts.")
    widths = {f"{name}'s latent part": spec.value_dim, f"{name}'s rotary part": spec.head_dim - spec.value_dim}
    checked: list[torch.Tensor] = []
    for given, (what, width) in zip(parts, widths.items(), strict=True):
        part = require_dense(what, given) if tokens is None else leading(what, given, tokens)
        part = part[:, None] if part.ndim == 2 else part
        like = checked[0] if checked else part
        checked.append(require_tensor(what, part, (*like.shape[:2], width), (like.dtype,), like.device).detach())
    return require_made(torch.cat(checked, dim=2))


def plain_queries(
    spec: CacheSpec, q: object, q_scale: object, out: torch.Tensor | None, dtypes: _Dtypes
) -> torch.Tensor:
    """One tensor in one of `dtypes`, from MLA's two parts or from fp8 queries and their scale."""
    q = joined(spec, "q", q, None) if isinstance(q, tuple | list) else require_dense("q", q)
    if q.itemsize > 1 or dtype_name(q.dtype) not in FP8 or q.ndim != 3:
        if q_scale is not None:
            raise HalError(f"q_scale is for fp8 queries [tokens, heads, dim], but q is {dtype_name(q.dtype)}. Drop it.")
        return q
    scale: float | torch.Tensor
    if is_tensor(q_scale):
        scale = require_dense("q_scale", q_scale)
        shape = (1,) * scale.ndim if scale.numel() == 1 else (q.shape[1],)
        scale = require_tensor("q_scale", scale, shape, (torch.float32,), q.device).detach().reshape(-1, 1)
    else:
        scale = values.positive("q_scale", 1.0 if q_scale is None else q_scale)
    return require_made((q.detach().float() * scale).to(output_dtype(out, dtypes)))


def output_dtype(out: torch.Tensor | None, dtypes: _Dtypes) -> torch.dtype:
    """The dtype in which fp8 queries are attended."""
    preferred = () if out is None else (out.dtype,)
    return next(dtype for dtype in (*preferred, torch.bfloat16, *dtypes) if dtype in dtypes)
