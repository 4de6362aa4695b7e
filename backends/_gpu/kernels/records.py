"""The host's record layouts, as kernels read them."""

import triton
import triton.language as tl

from hal_backends._gpu import layouts
from hal_backends._gpu.layouts import Flag, Header, Item, Merge

HEADER_WORDS = tl.constexpr(layouts.HEADER_WORDS)
RECORDS = tl.constexpr(Header.RECORDS.value)
STEP_TOKENS = tl.constexpr(Header.TOKENS.value)

ITEM_SIZE = tl.constexpr(len(Item))
TOKEN = tl.constexpr(Item.TOKEN.value)
MEMBER = tl.constexpr(Item.MEMBER.value)
ROWS = tl.constexpr(Item.ROWS.value)
HEAD = tl.constexpr(Item.HEAD.value)
PARTIAL = tl.constexpr(Item.PARTIAL.value)
LIST = tl.constexpr(Item.LIST.value)
TABLE = tl.constexpr(Item.TABLE.value)
KEYS = tl.constexpr(Item.KEYS.value)
LONGEST = tl.constexpr(Item.LONGEST.value)
POSITION = tl.constexpr(Item.POSITION.value)
BEGIN = tl.constexpr(Item.BEGIN.value)
END = tl.constexpr(Item.END.value)

MERGE_SIZE = tl.constexpr(len(Merge))
MERGE_ROWS = tl.constexpr(layouts.MERGE_ROWS)
STRIDE = tl.constexpr(Merge.STRIDE.value)
SPLITS = tl.constexpr(Merge.SPLITS.value)

BAD_SLOT = tl.constexpr(Flag.SLOT.value)
BAD_BLOCK = tl.constexpr(Flag.BLOCK.value)
BAD_REPLAY = tl.constexpr(Flag.REPLAY.value)
BAD_INDEX = tl.constexpr(Flag.INDEX.value)
BAD_LENGTH = tl.constexpr(Flag.LENGTH.value)


@triton.jit
def record_at(work: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return work + HEADER_WORDS + index.to(tl.int64) * SIZE


@triton.jit
def is_idle(work: tl.tensor, index: tl.tensor, tokens: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Whether a program must leave its record alone. All must, if a replayed step has outgrown the captured q."""
    outgrown = tl.load(work + STEP_TOKENS) > tokens
    tl.store(flags + BAD_REPLAY, 1, mask=outgrown)
    return outgrown | (index >= tl.load(work + RECORDS))
