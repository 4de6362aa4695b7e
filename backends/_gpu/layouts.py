"""What host and kernels agree on: the records of a work list, the error flags and a kernel's constants."""

import enum
import functools
from dataclasses import dataclass

import hal
from hal_backends._gpu.formats import Rows

MERGE_ROWS = 4
SCANNED_SLOTS = 1024
"""Up to this many slots, a write kernel itself looks for two writes to one slot."""
HEADER_WORDS = 4
"""Words before a work list's first record."""


class Header(enum.IntEnum):
    """The first words of a work list. A graph's grid is fixed, so its programs read here how much work there is."""

    RECORDS = 0
    TOKENS = 1
    """The number of tokens in the whole step."""


class Item(enum.IntEnum):
    """Columns of one tile of attention over one range of keys.

    A tile's rows run over a KV head's query group, then over tokens. A *span* is the item of a whole block list, whose
    keys are to be scored. Its ROWS counts tokens.
    """

    TOKEN = 0
    """The first row's token in q."""
    MEMBER = 1
    """The first row's place in its query group."""
    ROWS = 2
    HEAD = 3
    """The first KV head that shares the block list."""
    PARTIAL = 4
    """The first row of its partial result, or -1 if the tile is not split."""
    LIST = 5
    """Which of the step's block lists it reads."""
    TABLE = 6
    """Where column 0 of that list would lie among the block ids."""
    KEYS = 7
    """The list's length."""
    LONGEST = 8
    """The length of its sequence's longest list."""
    POSITION = 9
    """The first row's place among the keys."""
    BEGIN = 10
    END = 11
    """It takes keys [BEGIN, END). With top_k, a tile has one token, and takes those columns of its indices."""


class Merge(enum.IntEnum):
    """Columns of up to MERGE_ROWS rows of a split tile. The first five are as in `Item`."""

    TOKEN = 0
    MEMBER = 1
    ROWS = 2
    HEAD = 3
    PARTIAL = 4
    STRIDE = 5
    """Rows from one split's partial result to the next's."""
    SPLITS = 6


class Flag(enum.IntEnum):
    """Elements of a backend's error flags."""

    SLOT = 0
    BLOCK = 1
    REPLAY = 2
    INDEX = 3
    LENGTH = 4


@dataclass(frozen=True)
class CacheShape:
    """A cache's geometry and number formats, as a kernel's compile-time constant."""

    keys: Rows
    values: Rows
    block_size: int
    """0 if it is no power of two. Kernels then take it at run time: a contiguous cache has a new one at each step."""
    heads: int
    list_heads: int
    """KV heads that share a block list."""
    mla: bool

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(spec: hal.CacheSpec) -> "CacheShape":
        heads, mla = spec.num_kv_heads, spec.latent_dim is not None
        block_size = spec.block_size if spec.block_size.bit_count() == 1 else 0
        rows = Rows.of(spec, "key"), Rows.of(spec, "value")
        return CacheShape(*rows, block_size, heads, 1 if spec.per_head else heads, mla)


@dataclass(frozen=True)
class Options:
    """An attention's switches, as a kernel's compile-time constant."""

    group: int
    causal: bool
    window: bool
    softcap: bool
    chunk: bool
    key_ranges: bool
    mask: bool
    top_k: bool
    head_indices: bool = False
    """Each KV head has indices of its own. That is up to each run."""

    @classmethod
    def of(cls, spec: hal.CacheSpec, attention: hal.AttentionSpec) -> "Options":
        return cls(
            group=attention.num_heads // spec.num_kv_heads,
            causal=attention.causal,
            window=attention.window is not None,
            softcap=attention.softcap is not None,
            chunk=attention.chunk is not None,
            key_ranges=attention.key_ranges,
            mask=attention.mask,
            top_k=attention.top_k is not None,
        )
