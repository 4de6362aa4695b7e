"""What host and kernels agree on: the records of a work list, the error flags and a kernel's constants."""

import enum
from dataclasses import dataclass

import hal

MERGE_ROWS = 4
SCANNED_SLOTS = 1024
"""Up to this many slots, a write kernel itself looks for two writes to one slot."""


class Item(enum.IntEnum):
    """Columns of one tile of attention over one range of keys.

    A tile's rows run over a KV head's query group, then over tokens. A record of zeros is padding.
    """

    TOKEN = 0
    """The first row's token in q."""
    LANE = 1
    """The first row's place in its query group."""
    ROWS = 2
    HEAD = 3
    """The first KV head that shares the block list."""
    PARTIAL = 4
    """The first row of its partial result, or -1 if the tile is not split."""
    TABLE = 5
    """Where its block list starts."""
    POSITION = 6
    """The first row's place among the keys."""
    BEGIN = 7
    END = 8


class Merge(enum.IntEnum):
    """Columns of up to MERGE_ROWS rows of a split tile. The first five are as in `Item`."""

    TOKEN = 0
    LANE = 1
    ROWS = 2
    HEAD = 3
    PARTIAL = 4
    STRIDE = 5
    """Rows from one split's partial result to the next's."""
    SPLITS = 6


class Span(enum.IntEnum):
    """Columns of one block list, for scoring its keys."""

    TOKEN = 0
    QUERIES = 1
    TABLE = 2
    BEGIN = 3
    END = 4


class Flag(enum.IntEnum):
    """Elements of a backend's error flags."""

    SLOT = 0
    BLOCK = 1
    REPLAY = 2


@dataclass(frozen=True)
class Format:
    """A cache's geometry and number format, as a kernel's compile-time constant."""

    dtype: str
    scales: str
    block_size: int
    key_dim: int
    value_dim: int
    heads: int
    list_heads: int
    """KV heads that share a block list."""
    mla: bool

    @classmethod
    def of(cls, spec: hal.CacheSpec) -> "Format":
        heads, mla = spec.num_kv_heads, spec.latent_dim is not None
        sizes = spec.block_size, spec.head_dim, spec.value_dim, heads, 1 if spec.per_head else heads
        return cls(str(spec.dtype), spec.scale_kind or "none", *sizes, mla)


@dataclass(frozen=True)
class Options:
    """An attention's switches, as a kernel's compile-time constant."""

    group: int
    causal: bool
    window: bool
    softcap: bool

    @classmethod
    def of(cls, spec: hal.CacheSpec, attention: hal.AttentionSpec) -> "Options":
        group = attention.num_heads // spec.num_kv_heads
        return cls(group, attention.causal, attention.window is not None, attention.softcap is not None)
