"""What a snapshot says of itself. The same description heads a file and opens a transfer.

A key with a default came with version 2. It is written only where it differs from the default, so that a description
which needs none of them is one of version 1.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Self

import msgspec
import torch

from hal._core import values
from hal._core.dtypes import FLOATS, QUANTISED_MAX, dtype_name, storage_dtype
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.fields import SCORE_FIELDS, Field, attention_fields
from hal._core.specs import CacheSpec
from hal.transfer._shard import HeadShard

Count = Annotated[int, msgspec.Meta(ge=0, le=values.INT32_MAX)]
Size = Annotated[int, msgspec.Meta(ge=1, le=values.INT32_MAX)]
TokenId = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class FieldRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `Field` as JSON."""

    name: str
    dtype: str
    shape: tuple[Size, ...]

    @classmethod
    def of(cls, field: Field) -> Self:
        return cls(field.name, dtype_name(field.dtype), field.shape)

    def field(self) -> Field:
        return Field(self.name, storage_dtype(dtype_name(self.dtype)), self.shape)


@dataclass(frozen=True, kw_only=True)
class SnapshotLayer:
    """What a snapshot holds of one layer. An entry is one head's key and value for one token."""

    total_kv_heads: Size
    tp_size: Size
    tp_rank: Count
    heads: tuple[Count, ...]
    """Global head numbers, ascending."""
    lengths: tuple[Count, ...]
    """Each head's number of entries."""
    first_position: Count
    """Tokens before this one are not held."""
    dtype: str
    head_dim: Size
    value_dim: Size
    latent_dim: Size | None
    scales: str | None
    """None, "layer" or "token"."""
    k_scale: float | None
    v_scale: float | None
    """The "layer" scales."""
    scores: bool
    """Each entry has a running eviction score, and the position of its token."""
    fields: tuple[FieldRecord, ...] = ()
    """What else each entry has, such as a sparse indexer's key."""

    def __post_init__(self) -> None:
        HeadShard(self.total_kv_heads, self.tp_size, self.tp_rank)
        ascending = all(a < b for a, b in itertools.pairwise((*self.heads, self.total_kv_heads)))
        if not ascending or not 0 < len(self.heads) == len(self.lengths):
            raise HalError("heads must ascend below total_kv_heads, with one entry of lengths for each.")
        if self.dtype not in (*FLOATS, *QUANTISED_MAX):
            known = ", ".join((*FLOATS, *QUANTISED_MAX))
            raise UnsupportedError(f"A snapshot cannot hold dtype {values.show(self.dtype)}. It takes {known}.")
        spec = spec_of(self)
        if (spec.scale_kind, spec.value_dim) != (self.scales, self.value_dim):
            raise HalError("scales does not suit dtype, or value_dim is not latent_dim.")
        scaled = [scale_name(row) for row in row_fields(spec)] if self.scales == "layer" else []
        for name in LAYER_SCALES:
            if name in scaled:
                values.positive(name, getattr(self, name))
            elif getattr(self, name) is not None:
                raise HalError(f"{name} is set, but the layer has no such 'layer' scale.")
        names = [field.name for field in (*attention_fields(spec), *self.extras)]
        if len(set(names)) < len(names):
            raise HalError(f"Two of a layer's fields have the same name: {values.show(names)}.")

    @property
    def extras(self) -> tuple[Field, ...]:
        """The fields that it holds besides those that attention reads."""
        return *(SCORE_FIELDS if self.scores else ()), *(record.field() for record in self.fields)


LAYER_SCALES = "k_scale", "v_scale"


def row_fields(spec: CacheSpec) -> list[Field]:
    """The fields that hold rows: the key, and the value unless the layer is MLA."""
    return [field for field in attention_fields(spec) if field.shape]


def scale_name(row: Field) -> str:
    return f"{row.name[0]}_scale"


def describe_extras(extras: Iterable[Field]) -> dict[str, Any]:
    """The inverse of `SnapshotLayer.extras`, as arguments. Version 1 has a flag for the scores, and no other extra."""
    listed = list(extras)
    flagged = SCORE_FIELDS if set(SCORE_FIELDS) <= set(listed) else ()
    return {"scores": bool(flagged), "fields": tuple(FieldRecord.of(x) for x in listed if x not in flagged)}


def spec_of(layer: SnapshotLayer) -> CacheSpec:
    """The format of the layer's rows."""
    return CacheSpec(
        num_kv_heads=layer.total_kv_heads,
        head_dim=layer.head_dim,
        value_head_dim=layer.value_dim if layer.latent_dim is None else None,
        latent_dim=layer.latent_dim,
        dtype=layer.dtype,
        scales=layer.scales,
    )


def packed_fields(layer: SnapshotLayer) -> tuple[Field, ...]:
    """The layer's tensors, in the order in which they are summed and sent. Quantised numbers are kept as bytes."""
    stored = attention_fields(spec_of(layer))
    as_bytes = (dataclasses.replace(x, dtype=torch.uint8) if x.dtype.itemsize == 1 else x for x in stored)
    return *as_bytes, *layer.extras


class Manifest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """One rank's part of one sequence."""

    model: str | None
    num_tokens: Count | None
    token_ids: tuple[TokenId, ...] | None
    adapter: str | None
    salt: str | None
    layers: Annotated[tuple[SnapshotLayer, ...], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        for index, layer in enumerate(self.layers):
            if self.num_tokens is not None and layer.first_position + max(layer.lengths) > self.num_tokens:
                raise HalError(
                    f"num_tokens is {self.num_tokens}, but layer {index} has {max(layer.lengths)} entries from "
                    f"first_position {layer.first_position} on. Count every token of the sequence."
                )
        if len(self.token_ids or ()) > (self.num_tokens or 0):
            raise HalError(f"There are {len(self.token_ids or ())} token_ids, but num_tokens is {self.num_tokens}.")

    @property
    def version(self) -> int:
        """The earliest version of the file format that can hold it."""
        return 2 if _has_options(self.layers) else 1

    def to_object(self) -> dict[str, Any]:
        layers = msgspec.convert(self.layers, _LayerRecords, from_attributes=True)
        rest = msgspec.structs.replace(self, layers=())
        return {**msgspec.to_builtins(rest), "layers": msgspec.to_builtins(layers)}

    @classmethod
    def from_object(cls, data: Any) -> Self:
        """The inverse of `to_object`, for data from anywhere: it takes no more memory than the data itself."""
        try:
            manifest = msgspec.convert(data, cls)
            msgspec.convert(data["layers"], _LayerRecords)
        except msgspec.ValidationError as error:
            raise HalError(f"The description has the wrong fields ({summarise(error)}).") from None
        return manifest


_OPTIONS = {x.name: x.default for x in dataclasses.fields(SnapshotLayer) if x.default is not dataclasses.MISSING}

# `SnapshotLayer` is public as a dataclass, and msgspec refuses unknown keys and omits defaults only for a Struct.
_LayerRecord = msgspec.defstruct(
    "Layer",
    [(x.name, x.type, _OPTIONS.get(x.name, msgspec.NODEFAULT)) for x in dataclasses.fields(SnapshotLayer)],
    forbid_unknown_fields=True,
    omit_defaults=True,
)
_LayerRecords: Any = list[_LayerRecord]  # type: ignore[valid-type]


def _has_options(layers: Iterable[SnapshotLayer]) -> bool:
    return any(getattr(layer, name) != default for layer in layers for name, default in _OPTIONS.items())
