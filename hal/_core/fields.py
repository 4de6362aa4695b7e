"""What a layer stores, as a list of named fields. Code that sizes or copies a cache walks that list."""

import math
from dataclasses import dataclass

import torch

from hal._core.specs import CacheSpec


@dataclass(frozen=True)
class Field:
    """One thing that is stored for each entry, which is one KV head of one token."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        """Bytes for one entry."""
        return math.prod(self.shape) * self.dtype.itemsize


SCORE_FIELDS = Field("scores", torch.float32), Field("positions", torch.int32)
"""What eviction ranks an entry by, and the position of the entry's token."""


def attention_fields(spec: CacheSpec) -> tuple[Field, ...]:
    """The fields that attention reads, which are a `LayerCache`'s `block_tensors`, in their order."""
    elements_per_item = 2 if spec.dtype == "int4" else 1
    widths = {"key": spec.head_dim} if spec.latent_dim else {"key": spec.head_dim, "value": spec.value_dim}
    fields = [Field(name, spec.storage_dtype, (width // elements_per_item,)) for name, width in widths.items()]
    if spec.scale_kind == "token":
        fields += [Field(f"{name[0]}_scale", torch.float32) for name in widths]
    return tuple(fields)
