"""The description of a snapshot. It is stored in a file's header, and sent at the start of a transfer.

A key with a default belongs to a later version than 1. It is written only where it differs from the default, so that
older releases can read every description that needs nothing newer.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec
import torch

from hal._core import values
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.fields import SCORE_FIELDS, Field, attention_fields
from hal._core.formats import FORMATS, dtype_name, storage_dtype
from hal._core.layer import fixed_scales
from hal._core.specs import CacheSpec
from hal.transfer._rows.shards import HeadShard

Count = Annotated[int, msgspec.Meta(ge=0, le=values.INT32_MAX)]
Size = Annotated[int, msgspec.Meta(ge=1, le=values.INT32_MAX)]
TokenId = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
FixedScale = float | tuple[float, ...] | None
FIXED_SCALES = "k_scale", "v_scale"


class FieldRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `Field` as JSON."""

    name: str
    dtype: str
    shape: tuple[Size, ...]
    per: Literal["entry", "token", "sequence"]
    shards: tuple[Size, ...] | None

    def __post_init__(self) -> None:
        self.field()

    @classmethod
    def of(cls, field: Field) -> Self:
        return cls(field.name, dtype_name(field.dtype), field.shape, field.per, field.shards)

    def field(self) -> Field:
        return Field(self.name, storage_dtype(dtype_name(self.dtype)), self.shape, per=self.per, shards=self.shards)


@dataclass(frozen=True, kw_only=True)
class SnapshotLayer:
    """What a snapshot holds of one layer. An entry is one head's key and value for one token.

    Attributes:
        total_kv_heads: The layer's KV heads on all ranks together.
        tp_size: The number of tensor-parallel ranks in the group that exported it.
        tp_rank: The rank that exported it.
        heads: The global numbers of the heads that it holds, ascending.
        lengths: Each head's number of entries.
        first_position: The position of the first token that it holds.
        dtype: The name of the keys' format, and of the values' unless `value_dtype` is set.
        head_dim: The width of a key.
        value_dim: The width of a value.
        latent_dim: The width of an MLA layer's latent, and otherwise None.
        scales: None, `"layer"`, `"head"` or `"token"`.
        k_scale: The keys' `"layer"` scale, or their `"head"` scale for each of `heads`. Otherwise it is None.
        v_scale: The same for the values.
        scores: Whether each entry has a running eviction score, and the position of its token.
        fields: What else each entry or token has, such as a sparse indexer's key.
        value_dtype: The name of the values' format, if that differs from the keys'.
        rotate: Whether the rows are stored rotated.
        tokens_per_entry: How many tokens an entry stands for. `lengths` and `first_position` count entries.
    """

    total_kv_heads: Size
    tp_size: Size
    tp_rank: Count
    heads: tuple[Count, ...]
    lengths: tuple[Count, ...]
    first_position: Count
    dtype: str
    head_dim: Size
    value_dim: Size
    latent_dim: Size | None
    scales: str | None
    k_scale: FixedScale
    v_scale: FixedScale
    scores: bool
    fields: tuple[FieldRecord, ...] = ()
    value_dtype: str | None = None
    rotate: bool = False
    tokens_per_entry: Size = 1

    def __post_init__(self) -> None:
        HeadShard(self.total_kv_heads, self.tp_size, self.tp_rank)
        ascending = all(a < b for a, b in itertools.pairwise((*self.heads, self.total_kv_heads)))
        if not ascending or not 0 < len(self.heads) == len(self.lengths):
            raise HalError("heads must ascend below total_kv_heads, with one entry of lengths for each.")
        for dtype in (self.dtype,) if self.value_dtype is None else (self.dtype, self.value_dtype):
            if dtype not in FORMATS:
                known = ", ".join(FORMATS)
                raise UnsupportedError(f"A snapshot cannot hold dtype {values.show(dtype)}. It takes {known}.")
        spec = spec_of(self)
        if (spec.scale_kind, spec.value_dim) != (self.scales, self.value_dim):
            raise HalError("scales does not suit dtype, or value_dim is not latent_dim.")
        self._check_fixed_scales(spec)
        names = [field.name for field in (*attention_fields(spec), *self.extras)]
        if len(set(names)) < len(names):
            raise HalError(f"Two of a layer's fields have the same name: {values.show(names)}.")
        for record in self.fields:
            if record.per == "sequence" or (record.per == "token" and len(set(self.lengths)) > 1):
                raise HalError(f"Field {values.show(record.name)} cannot be per {record.per} in this layer.")

    def _check_fixed_scales(self, spec: CacheSpec) -> None:
        for name in FIXED_SCALES:
            scale = getattr(self, name)
            if name not in fixed_scales(spec):
                if scale is not None:
                    raise HalError(f"{name} is set, but the layer has no such 'layer' scale.")
            elif self.scales == "layer":
                values.positive(name, scale)
            elif not isinstance(scale, tuple) or len([values.positive(name, x) for x in scale]) != len(self.heads):
                raise HalError(f"{name} must list a scale for each head, not {values.show(scale)}.")

    @property
    def extras(self) -> tuple[Field, ...]:
        """The fields that it holds besides those that attention reads."""
        return *(SCORE_FIELDS if self.scores else ()), *(record.field() for record in self.fields)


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
        value_dtype=layer.value_dtype,
        rotate=layer.rotate,
    )


def packed_fields(layer: SnapshotLayer, per: str) -> tuple[Field, ...]:
    """The layer's tensors for each "entry" or each "token", in order. Quantised numbers are kept as bytes."""
    stored = attention_fields(spec_of(layer))
    as_bytes = (dataclasses.replace(x, dtype=torch.uint8) if x.dtype.itemsize == 1 else x for x in stored)
    return tuple(field for field in (*as_bytes, *layer.extras) if field.per == per)


class Manifest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """One rank's part of one sequence."""

    model: str | None
    num_tokens: Count | None
    token_ids: tuple[TokenId, ...] | None
    adapter: str | None
    salt: str | None
    layers: Annotated[tuple[SnapshotLayer, ...], msgspec.Meta(min_length=1)]
    states: tuple[tuple[FieldRecord, ...], ...] = ()
    """The fields of each recurrent layer. They are those of the rank that the first of `layers` names."""

    def __post_init__(self) -> None:
        for fields in self.states:
            if len({x.name for x in fields if x.per == "sequence"}) < len(fields):
                raise HalError("The fields of a recurrent layer must be per sequence, and have different names.")
        for index, layer in enumerate(self.layers):
            tokens = (layer.first_position + max(layer.lengths)) * layer.tokens_per_entry
            if self.num_tokens is not None and tokens > self.num_tokens:
                raise HalError(
                    f"num_tokens is {self.num_tokens}, but layer {index} has {max(layer.lengths)} entries from "
                    f"first_position {layer.first_position} on. Count every token of the sequence."
                )
        if len(self.token_ids or ()) > (self.num_tokens or 0):
            raise HalError(f"There are {len(self.token_ids or ())} token_ids, but num_tokens is {self.num_tokens}.")

    @property
    def version(self) -> int:
        """The earliest version of the file format that can hold it."""
        has_groups = any(each.parts for layer in self.layers for each in spec_of(layer).formats.values())
        if has_groups or any(layer.tokens_per_entry > 1 for layer in self.layers):
            return 4
        if any(layer.value_dtype or layer.rotate for layer in self.layers):
            return 3
        return 2 if self.states or any(layer.fields or layer.scales == "head" for layer in self.layers) else 1

    def tensor_counts(self) -> list[dict[Field, int]]:
        """For each layer, and then each recurrent layer: the fields in order, with the length of each one's tensor."""
        layers = [
            dict.fromkeys(packed_fields(layer, "entry"), sum(layer.lengths))
            | dict.fromkeys(packed_fields(layer, "token"), layer.lengths[0])
            for layer in self.layers
        ]
        return layers + [{record.field(): 1 for record in fields} for fields in self.states]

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


# `SnapshotLayer` is public as a dataclass, and msgspec refuses unknown keys and omits defaults only for a Struct.
_LayerRecord = msgspec.defstruct(
    "Layer",
    [
        (x.name, x.type) if x.default is dataclasses.MISSING else (x.name, x.type, x.default)
        for x in dataclasses.fields(SnapshotLayer)
    ],
    forbid_unknown_fields=True,
    omit_defaults=True,
)
_LayerRecords: Any = list[_LayerRecord]  # type: ignore[valid-type]
