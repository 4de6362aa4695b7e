"""A sender lends its own blocks for a receiver to read, which saves packing them. _borrowing.py is the other end."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from hal._core.arithmetic import cdiv
from hal._core.layer import LayerCache
from hal.transfer._manifest import Count, Manifest, Size, packed_fields
from hal.transfer._source import Source
from hal.transfer._transport import Lender

SHORTEST_RUN_BYTES = 32 << 10
"""Each run of neighbouring bytes is a read of its own. If runs are shorter than this on average, packing is faster."""
_TURN_BYTES = 128 << 20


class LentTable(msgspec.Struct, frozen=True):
    """The blocks that hold a layer's entries, in order. The first entry lies `offset` slots into the first block."""

    block_size: Size
    offset: Count
    blocks: tuple[Count, ...]


class LentLayer(msgspec.Struct, frozen=True):
    """For each of a layer's block tensors, its address and the bytes from one block to the next."""

    layout: Literal["NHD", "HND"]
    table: Count
    addresses: tuple[int, ...]
    strides: tuple[int, ...]


class Loan(msgspec.Struct):
    """What a sender lends. `key` is what its transport's `expose` gave, and `layers` has None for a packed layer.

    streamed: the layers are still being written.
    """

    key: bytes
    streamed: bool
    tables: list[LentTable]
    layers: list[LentLayer | None]


def offer_loan(transport: Lender, source: Source, streamed: bool) -> Loan | None:
    """Lends each layer that is faster to read in place than to pack, if there is one."""
    side = source.side
    tables: list[LentTable] = []
    numbers: dict[tuple[int, int], int | None] = {}  # layers that share their slots share a table
    layers: list[LentLayer | None] = [None] * len(side.layers)
    for index, layer in enumerate(side.layers):
        if not has_plain_blocks(layer):
            continue
        key = id(source.slots[index]), layer.spec.block_size
        if key not in numbers:
            table = _table_of(source.slots[index].table[0], layer.spec.block_size)
            numbers[key] = None if table is None else len(tables)
            tables += [] if table is None else [table]
        if (number := numbers[key]) is not None:
            layers[index] = _lend(layer, number, tables[number])
    lent = [x for layer, loan in zip(side.layers, layers, strict=True) if loan for x in layer.block_tensors().values()]
    exposed = transport.expose(lent) if lent else None
    return None if exposed is None else Loan(exposed, streamed, tables, layers)


def has_plain_blocks(layer: LayerCache) -> bool:
    """Whether each block is, in each tensor, one stretch of host memory that holds every head in a standard order."""
    if layer.device.type != "cpu" or layer.own_layout is not None or layer.spec.per_head:
        return False
    return all(tensor[0].is_contiguous() for tensor in layer.block_tensors().values())


class Turn(NamedTuple):
    """Layers that a receiver reads after an empty message from the sender: all of them, or one of `parts` shares."""

    layers: list[int]
    part: int
    parts: int


def turns_of(manifest: Manifest, borrowed: Iterable[int], streamed: bool) -> dict[int, list[Turn]]:
    """The turns that begin at each layer. They are short, so that no one wait for the receiver covers a long read."""
    turns: dict[int, list[Turn]] = {}
    together: list[int] = []
    room = 0
    for index in borrowed:
        layer = manifest.layers[index]
        nbytes = sum(layer.lengths) * sum(field.nbytes for field in packed_fields(layer, "entry"))
        if streamed or nbytes > room:
            together, room, parts = [], _TURN_BYTES, cdiv(nbytes, _TURN_BYTES)
            turns[index] = [Turn(together, part, parts) for part in range(parts)]
        together.append(index)
        room -= nbytes
    return turns


def _table_of(slots: np.ndarray, block_size: int) -> LentTable | None:
    """None unless the slots fill their blocks one after another, as a block table's do."""
    if not len(slots):
        return None
    offset = int(slots[0] % block_size)
    places = offset + np.arange(len(slots))
    blocks = slots[np.maximum(0, np.arange(-offset, len(slots), block_size))] // block_size
    if not np.array_equal(slots, blocks[places // block_size] * block_size + places % block_size):
        return None
    return LentTable(block_size, offset, tuple(blocks.tolist()))


def _lend(layer: LayerCache, number: int, table: LentTable) -> LentLayer | None:
    tensors = layer.block_tensors().values()
    neighbours = int((np.diff(np.sort(table.blocks)) == 1).sum())
    runs = sum(len(table.blocks) - neighbours * tensor.is_contiguous() for tensor in tensors)
    if len(table.blocks) * sum(tensor[0].nbytes for tensor in tensors) < runs * SHORTEST_RUN_BYTES:
        return None
    addresses = tuple(tensor.data_ptr() for tensor in tensors)
    strides = tuple(tensor.stride(0) * tensor.itemsize for tensor in tensors)
    return LentLayer("NHD" if layer.spec.layout == "NHD" else "HND", number, addresses, strides)
