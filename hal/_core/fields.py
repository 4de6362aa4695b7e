"""What a layer stores, as a list of named fields. Code that sizes or copies a cache walks that list."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from hal._core import values
from hal._core.errors import HalError
from hal._core.formats import storage_dtype
from hal._core.specs import CacheSpec


@dataclass(frozen=True)
class Field:
    """Describes one named thing that a layer stores, such as a sparse indexer's keys or a recurrent state.

    Raises:
        HalError: If an argument has a wrong type or value.
    """

    name: str
    """The name, which must be unique within its layer."""
    dtype: torch.dtype
    """The dtype of its tensor."""
    shape: tuple[int, ...] = ()
    """The shape of the tensor that is stored for each entry, token or sequence."""
    _: KW_ONLY
    per: Literal["entry", "token", "sequence"] = "entry"
    """What has one such tensor. An entry is one KV head of one token.

    A sparse indexer's key is stored per token, and a recurrent state per sequence.
    """
    shards: tuple[int, ...] | None = None
    """How tensor parallelism splits a field that is stored per sequence, if that is known.

    The field's first axis is made of consecutive parts of these sizes, each of which is this rank's share of a longer
    part. Transfers need this to move a state between different numbers of ranks.
    """

    def __post_init__(self) -> None:
        values.instance("A field's name", self.name, str)
        values.instance("A field's dtype", self.dtype, torch.dtype)
        object.__setattr__(self, "shape", _sizes("shape", self.shape))
        if self.per not in ("entry", "token", "sequence"):
            raise HalError(f"per must be 'entry', 'token' or 'sequence', not {values.show(self.per)}.")
        if self.shards is not None:
            object.__setattr__(self, "shards", _sizes("shards", self.shards))
            if self.per != "sequence" or (sum(self.shards),) != self.shape[:1]:
                raise HalError("shards must add up to the first axis of a field that has per='sequence'.")

    @property
    def nbytes(self) -> int:
        """The bytes that it takes for one entry, token or sequence."""
        return math.prod(self.shape) * self.dtype.itemsize


def _sizes(name: str, sizes: object) -> tuple[int, ...]:
    if not isinstance(sizes, tuple | list):
        raise HalError(f"A field's {name} must be a tuple of sizes, not {values.show(sizes)}.")
    return tuple(values.integer(f"Each size in a field's {name}", size) for size in sizes)


SCORE_FIELDS = Field("scores", torch.float32), Field("positions", torch.int32)
"""What eviction ranks an entry by, and the position of the entry's token."""


def scale_names(spec: CacheSpec) -> tuple[str, ...]:
    """Those of "k_scale" and "v_scale" that a layer has."""
    return tuple(f"{side[0]}_scale" for side, stored in spec.formats.items() if stored.scales)


@functools.lru_cache(maxsize=256)
def attention_fields(spec: CacheSpec) -> tuple[Field, ...]:
    """Lists the fields that attention reads, in the order of a `LayerCache`'s `block_tensors`."""
    formats = spec.formats.items()
    fields = [Field(side, stored.dtype, (stored.row_length(spec.width(side)),)) for side, stored in formats]
    if spec.scale_kind == "token":
        fields += [Field(f"{side[0]}_scale", storage_dtype(each.token_scale)) for side, each in formats if each.scales]
    return tuple(fields)
