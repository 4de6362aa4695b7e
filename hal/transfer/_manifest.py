"""What a snapshot says of itself. The same description heads a file and opens a transfer."""

import dataclasses
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from hal._core import values
from hal._core.dtypes import FLOATS, QUANTISED_MAX
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.specs import CacheSpec
from hal.transfer._shard import HeadShard


class Column(NamedTuple):
    """One tensor of a layer: a row of `shape` for each entry."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * (self.shape[0] if self.shape else 1)


@dataclass(frozen=True, kw_only=True)
class SnapshotLayer:
    """What a snapshot holds of one layer. An entry is one head's key and value for one token."""

    total_kv_heads: int
    tp_size: int
    tp_rank: int
    heads: tuple[int, ...]
    """Global head numbers, ascending."""
    lengths: tuple[int, ...]
    """Each head's number of entries."""
    first_position: int
    """Tokens before this one are not held."""
    dtype: str
    head_dim: int
    value_dim: int
    latent_dim: int | None
    scales: str | None
    """None, "layer" or "token"."""
    k_scale: float | None
    v_scale: float | None
    """The "layer" scales."""
    scores: bool
    """Each entry has a running eviction score, and the position of its token."""

    def __post_init__(self) -> None:
        HeadShard(self.total_kv_heads, self.tp_size, self.tp_rank)
        object.__setattr__(self, "heads", integers("heads", self.heads, self.total_kv_heads - 1))
        object.__setattr__(self, "lengths", integers("lengths", self.lengths, values.INT32_MAX))
        if not 0 < len(self.heads) == len(self.lengths) or any(a >= b for a, b in itertools.pairwise(self.heads)):
            raise HalError("heads must ascend, with one entry of lengths for each.")
        values.integer("first_position", self.first_position, least=0)
        values.flag("scores", self.scores)
        if self.dtype not in (*FLOATS, *QUANTISED_MAX):
            known = ", ".join((*FLOATS, *QUANTISED_MAX))
            raise UnsupportedError(f"A snapshot cannot hold dtype {values.show(self.dtype)}. It takes {known}.")
        if (self._spec.scale_kind, self._spec.value_dim) != (self.scales, values.integer("value_dim", self.value_dim)):
            raise HalError("scales does not suit dtype, or value_dim is not latent_dim.")
        for name, tensor in (("k_scale", "key"), ("v_scale", "value")):
            if self.scales == "layer" and tensor in self._columns:
                values.positive(name, getattr(self, name))
            elif getattr(self, name) is not None:
                raise HalError(f"{name} is set, but the layer has no such 'layer' scale.")

    @cached_property
    def _spec(self) -> CacheSpec:
        return CacheSpec(
            num_kv_heads=self.total_kv_heads,
            head_dim=self.head_dim,
            value_head_dim=self.value_dim if self.latent_dim is None else None,
            latent_dim=self.latent_dim,
            dtype=self.dtype,
            scales=self.scales,
        )

    @cached_property
    def _columns(self) -> dict[str, Column]:
        """Its tensors, in the order in which they are summed and sent. Quantised elements are kept as bytes."""
        dtype = torch.uint8 if self.scales else self._spec.storage_dtype
        packing = 2 if self.dtype == "int4" else 1
        columns = {"key": Column(dtype, (self.head_dim // packing,))}
        if self.latent_dim is None:
            columns["value"] = Column(dtype, (self.value_dim // packing,))
        scalars = ["k_scale", "v_scale"][: len(columns)] if self.scales == "token" else []
        columns |= dict.fromkeys(scalars, Column(torch.float32, ()))
        if self.scores:
            columns |= {"scores": Column(torch.float32, ()), "positions": Column(torch.int32, ())}
        return columns

    @cached_property
    def _starts(self) -> tuple[int, ...]:
        """The row at which each head starts, then the number of rows."""
        return 0, *itertools.accumulate(self.lengths)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """One rank's part of one sequence."""

    model: str | None = None
    num_tokens: int | None = None
    token_ids: tuple[int, ...] | None = None
    adapter: str | None = None
    salt: str | None = None
    layers: tuple[SnapshotLayer, ...]

    def __post_init__(self) -> None:
        for name in ("model", "adapter", "salt"):
            if getattr(self, name) is not None:
                values.instance(name, getattr(self, name), str)
        if not self.layers:
            raise HalError("layers is empty. A snapshot holds at least one layer.")
        if self.num_tokens is not None:
            values.integer("num_tokens", self.num_tokens, least=0)
            for index, layer in enumerate(self.layers):
                if layer.first_position + max(layer.lengths) > self.num_tokens:
                    raise HalError(
                        f"num_tokens is {self.num_tokens}, but layer {index} has {max(layer.lengths)} entries from "
                        f"first_position {layer.first_position} on. Count every token of the sequence."
                    )
        if self.token_ids is not None:
            object.__setattr__(self, "token_ids", integers("token_ids", self.token_ids, 2**63 - 1))
            if len(self.token_ids) > (self.num_tokens or 0):
                raise HalError(f"There are {len(self.token_ids)} token_ids, but num_tokens is {self.num_tokens}.")

    def to_object(self) -> dict[str, Any]:
        return _fields(self) | {"layers": [_fields(layer) for layer in self.layers]}

    @classmethod
    def from_object(cls, data: Any) -> "Manifest":
        """The inverse of `to_object`, for data from anywhere: it takes no more memory than the data itself."""
        try:
            if missing := [field.name for field in dataclasses.fields(cls) if field.name not in data]:
                raise HalError(f"The description lacks {missing[0]}.")
            return cls(**data | {"layers": tuple(SnapshotLayer(**layer) for layer in data["layers"])})
        except TypeError as error:
            raise HalError(f"The description has the wrong fields ({summarise(error)}).") from None


def integers(name: str, items: object, most: int) -> tuple[int, ...]:
    if not isinstance(items, list | tuple) or not set(map(type, items)) <= {int}:
        raise HalError(f"{name} must be a list of integers, not {values.show(items)}.")
    for extreme in (min(items), max(items)) if items else ():
        values.integer(f"Each of {name}", extreme, least=0, most=most)
    return tuple(items)


def _fields(described: SnapshotLayer | Manifest) -> dict[str, Any]:
    return {field.name: getattr(described, field.name) for field in dataclasses.fields(described)}
