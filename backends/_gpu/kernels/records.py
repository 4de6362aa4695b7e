"""The host's record layouts as constants that kernels may use."""

import triton.language as tl

from hal_backends._gpu import layouts
from hal_backends._gpu.layouts import Flag, Item, Merge, Span

ITEM_SIZE = tl.constexpr(len(Item))
TOKEN = tl.constexpr(Item.TOKEN.value)
LANE = tl.constexpr(Item.LANE.value)
ROWS = tl.constexpr(Item.ROWS.value)
HEAD = tl.constexpr(Item.HEAD.value)
PARTIAL = tl.constexpr(Item.PARTIAL.value)
TABLE = tl.constexpr(Item.TABLE.value)
POSITION = tl.constexpr(Item.POSITION.value)
BEGIN = tl.constexpr(Item.BEGIN.value)
END = tl.constexpr(Item.END.value)

MERGE_SIZE = tl.constexpr(len(Merge))
MERGE_ROWS = tl.constexpr(layouts.MERGE_ROWS)
STRIDE = tl.constexpr(Merge.STRIDE.value)
SPLITS = tl.constexpr(Merge.SPLITS.value)

SPAN_SIZE = tl.constexpr(len(Span))
SPAN_TOKEN = tl.constexpr(Span.TOKEN.value)
SPAN_QUERIES = tl.constexpr(Span.QUERIES.value)
SPAN_TABLE = tl.constexpr(Span.TABLE.value)
SPAN_BEGIN = tl.constexpr(Span.BEGIN.value)
SPAN_END = tl.constexpr(Span.END.value)

BAD_SLOT = tl.constexpr(Flag.SLOT.value)
BAD_BLOCK = tl.constexpr(Flag.BLOCK.value)
BAD_REPLAY = tl.constexpr(Flag.REPLAY.value)
