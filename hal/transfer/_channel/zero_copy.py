"""Zero-copy reads: a sender exposes its own blocks for a receiver to read, which saves packing them.

A block whose bytes are in the receiver's own order goes straight into its place. Any other lands in a staging buffer,
and is stored from there, which needs the `cpu` backend and rows that are neither quantised nor rotated.

Both ways need the two caches on the CPU, with the same heads and number format, a standard layout and no per-head
paging. A layer that fits neither way is packed by the sender.
"""

import concurrent.futures
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hal._core.arithmetic import cdiv
from hal._core.fields import Field, attention_fields
from hal._core.layer import LayerCache
from hal._core.waiting import in_background, wait_for_any
from hal.transfer._channel.control import BlockList, Conversation, ExposedBlocks, ExposedLayer
from hal.transfer._channel.staging import Message
from hal.transfer._rows.convert import Encoding
from hal.transfer._rows.manifest import Manifest, packed_fields
from hal.transfer._rows.packed import ALIGNMENT, Chunks, Rows, as_bytes, carve, padding_bytes
from hal.transfer._rows.places import Places
from hal.transfer._rows.source import Source
from hal.transfer._rows.target import Target
from hal.transfer._transports.distributed import Transport
from hal.transfer._transports.nixl import READERS, NixlTransport, Reads

SHORTEST_RUN_BYTES = 32 << 10
"""Each run of neighbouring bytes is a read of its own. If runs are shorter than this on average, packing is faster."""
_TURN_BYTES = 128 << 20
_BUFFERED_BYTES = 4 << 20  # few enough to be still in the processor's cache when they are stored
_DIRECT_BYTES = 8 << 20


# The sender.


def expose_blocks(transport: Transport, source: Source, streamed: bool) -> ExposedBlocks | None:
    """Exposes each layer that is faster to read in place than to pack, if there is one."""
    if not isinstance(transport, NixlTransport):
        return None
    side = source.side
    tables: list[BlockList] = []
    numbers: dict[tuple[int, int], int | None] = {}  # layers that share their slots share a table
    layers: list[ExposedLayer | None] = [None] * len(side.layers)
    for index, layer in enumerate(side.layers):
        if not has_plain_blocks(layer):
            continue
        key = id(source.places[index]), layer.spec.block_size
        if key not in numbers:
            table = _table_of(source.places[index].slots[0], layer.spec.block_size)
            numbers[key] = None if table is None else len(tables)
            tables += [] if table is None else [table]
        if (number := numbers[key]) is not None:
            layers[index] = _exposed_layer(layer, number, tables[number])
    tensors = [x for layer, own in zip(side.layers, layers, strict=True) if own for x in layer.block_tensors().values()]
    exposed = transport.expose(tensors) if tensors else None
    return None if exposed is None else ExposedBlocks(exposed, streamed, tables, layers)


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


def turns_of(manifest: Manifest, zero_copy: Iterable[int], streamed: bool) -> dict[int, list[Turn]]:
    """The turns that begin at each layer. They are short, so that no one wait for the receiver covers a long read."""
    turns: dict[int, list[Turn]] = {}
    together: list[int] = []
    room = 0
    for index in zero_copy:
        layer = manifest.layers[index]
        nbytes = sum(layer.lengths) * sum(field.nbytes for field in packed_fields(layer, "entry"))
        if streamed or nbytes > room:
            together, room, parts = [], _TURN_BYTES, cdiv(nbytes, _TURN_BYTES)
            turns[index] = [Turn(together, part, parts) for part in range(parts)]
        together.append(index)
        room -= nbytes
    return turns


def _table_of(slots: np.ndarray, block_size: int) -> BlockList | None:
    """None unless the slots fill their blocks one after another, as a block table's do."""
    if not len(slots):
        return None
    offset = int(slots[0] % block_size)
    places = offset + np.arange(len(slots))
    blocks = slots[np.maximum(0, np.arange(-offset, len(slots), block_size))] // block_size
    if not np.array_equal(slots, blocks[places // block_size] * block_size + places % block_size):
        return None
    return BlockList(block_size, offset, tuple(blocks.tolist()))


def _exposed_layer(layer: LayerCache, number: int, table: BlockList) -> ExposedLayer | None:
    tensors = layer.block_tensors().values()
    neighbours = int((np.diff(np.sort(table.blocks)) == 1).sum())
    runs = sum(len(table.blocks) - neighbours * tensor.is_contiguous() for tensor in tensors)
    if len(table.blocks) * sum(tensor[0].nbytes for tensor in tensors) < runs * SHORTEST_RUN_BYTES:
        return None
    addresses = tuple(tensor.data_ptr() for tensor in tensors)
    strides = tuple(tensor.stride(0) * tensor.itemsize for tensor in tensors)
    return ExposedLayer("NHD" if layer.spec.layout == "NHD" else "HND", number, addresses, strides)


# The receiver.


class _Batch(NamedTuple):
    """Blocks that are read together. The addresses in `reads` count from the start of each one's field, on each side.

    slots: None if the blocks go straight into their places, and otherwise where their tokens go.
    """

    fields: np.ndarray
    reads: Reads
    blocks: int
    slots: Places | None


class _Blocks(NamedTuple):
    """The form of a sender's blocks. `strides` has, for each field, the bytes from one block to the next."""

    fields: tuple[Field, ...]
    heads: int
    size: int
    layout: str
    strides: tuple[int, ...]

    def counts(self, blocks: int) -> dict[Field, int]:
        return dict.fromkeys(self.fields, blocks * self.heads * self.size)

    @property
    def field_bytes(self) -> list[int]:
        return [field.nbytes * self.heads * self.size for field in self.fields]

    @property
    def entry_strides(self) -> tuple[int, int]:
        """The entries from one slot to the next, and from one head to the next."""
        return (self.heads, 1) if self.layout == "NHD" else (1, self.size)

    def chunks(self, rows: Rows) -> Chunks:
        """Views of whole blocks that lie one after another."""
        by_slot = self.layout == "NHD"
        axes = (self.size, self.heads) if by_slot else (self.heads, self.size)
        views = {x: as_bytes(rows[x.name]).numpy().reshape(-1, *axes, x.nbytes) for x in self.fields}
        return {field: view.swapaxes(1, 2) if by_slot else view for field, view in views.items()}

    def batch(self, numbers: np.ndarray, places: Sequence[np.ndarray], slots: Places | None) -> _Batch:
        """Joins the blocks that are neighbours on both sides. `places` has their offsets in each of our fields."""
        parts = []
        for field, (size, stride, ours) in enumerate(zip(self.field_bytes, self.strides, places, strict=True)):
            theirs = numbers * stride
            firsts = np.flatnonzero(np.append(True, (np.diff(theirs) != size) | (np.diff(ours) != size)))
            lengths = np.diff(firsts, append=len(numbers))
            parts.append((np.full(len(firsts), field), theirs[firsts], ours[firsts], lengths * size))
        fields, *reads = map(np.concatenate, zip(*parts, strict=True))
        return _Batch(fields, Reads(*reads), len(numbers), slots)


class _Plan(NamedTuple):
    """How one layer is read."""

    exposed: ExposedLayer
    blocks: _Blocks
    batches: list[_Batch]


class BlockReader:
    """Plans and makes the reads of one sender's exposed layers."""

    def __init__(self, transport: NixlTransport, target: Target, source: int, offered: ExposedBlocks) -> None:
        self._transport, self._target, self._source, self._peer = transport, target, source, transport.peers[source]
        self._offered, self._buffer_bytes = offered, transport.message_bytes // READERS // ALIGNMENT * ALIGNMENT
        self._known: dict[object, list[_Batch]] = {}  # layers that are alike on both sides share a plan
        self._plans: dict[int, _Plan] = {}
        for index, exposed in enumerate(offered.layers):
            if exposed is not None and self._takes_as_it_is(index):
                spec, size = target.side.layers[index].spec, offered.tables[exposed.table].block_size
                blocks = _Blocks(attention_fields(spec), spec.num_kv_heads, size, exposed.layout, exposed.strides)
                if batches := self._plan(index, exposed.table, blocks):
                    self._plans[index] = _Plan(exposed, blocks, batches)
        self.layers = tuple(self._plans)
        """The exposed layers that are worth reading in place."""
        self._turns = turns_of(target.manifests[source], self.layers, offered.streamed)
        if self.layers:
            transport.add_remote(self._peer, offered.key)

    def messages(self, index: int, talk: Conversation) -> Iterator[Message]:
        """The sender's empty messages for the turns that begin at a layer. Each one's `copy` reads the turn."""
        for turn in self._turns.get(index, ()):
            yield Message(self._peer, 0, partial(self._read_turn, turn, talk), room=READERS * self._buffer_bytes)

    def _takes_as_it_is(self, index: int) -> bool:
        """Whether both sides have the same heads in the same format, on the host and with no further field."""
        side, offered = self._target.side, self._target.manifests[self._source].layers[index]
        heads, first = range(len(offered.heads)), self._target.matches[index].pieces[0]
        return (
            has_plain_blocks(side.layers[index])
            and offered.heads == tuple(side.shards[index].heads)
            and (first.source, first.theirs) == (self._source, heads)
            and not any(field.per == "entry" for field in side.extras[index])
            and Encoding.described(offered, heads).equals(side.format(index, heads))
        )

    def _plan(self, index: int, table: int, blocks: _Blocks) -> list[_Batch]:
        """The layer's batches, or none if packing would be faster."""
        layer, places = self._target.side.layers[index], self._target.places[index]
        key = table, id(places), blocks, layer.form
        if key not in self._known:
            exposed = self._offered.tables[table]
            grid = np.full((len(exposed.blocks), blocks.size), -1)
            grid.flat[exposed.offset : exposed.offset + places.slots.shape[1]] = places.slots[0]
            order = np.argsort(exposed.blocks)
            wanted = order[(grid[order] >= 0).any(1)]
            self._known[key] = self._batches(index, blocks, np.array(exposed.blocks)[wanted], grid[wanted])
        return self._known[key]

    def _batches(self, index: int, blocks: _Blocks, numbers: np.ndarray, grid: np.ndarray) -> list[_Batch]:
        """Cuts the sender's ascending block `numbers`, whose tokens go to the slots `grid` [blocks, block_size]."""
        side, block_bytes = self._target.side, sum(blocks.field_bytes)
        fitting = (self._buffer_bytes - padding_bytes(blocks.fields)) // block_bytes
        if fitting < 1:
            return []
        in_place = _fit_in_place(side.layers[index], blocks, grid)
        batches = _direct(side.layers[index], blocks, numbers[in_place], grid[in_place, 0])
        runs = sum(len(batch.fields) for batch in batches)
        if batches and in_place.sum() * block_bytes >= runs * SHORTEST_RUN_BYTES and self._exposed():
            numbers, grid = numbers[~in_place], grid[~in_place]
        elif side.kernels_copy(index):
            batches = []
        else:
            return []
        count = min(fitting, cdiv(_BUFFERED_BYTES, block_bytes))
        for start in range(0, len(numbers), count):
            some = numbers[start : start + count]
            places = [np.arange(len(some)) * size for size in blocks.field_bytes]
            slots = grid[start : start + count].reshape(1, -1)
            batches.append(blocks.batch(some, places, Places(slots, (slots.size,) * blocks.heads)))
        return batches

    def _exposed(self) -> bool:
        """Lets reads land in this side's own tensors, and says whether they can."""
        layers = filter(has_plain_blocks, self._target.side.layers)
        return self._transport.expose([x for layer in layers for x in layer.block_tensors().values()]) is not None

    def _read_turn(self, turn: Turn, talk: Conversation, room: torch.Tensor) -> None:
        """The readers share the batches. None of them is still at work when this returns or raises."""
        waiting = deque((x, batch) for x in turn.layers for batch in self._plans[x].batches[turn.part :: turn.parts])

        @torch.inference_mode()
        def read_some(reader: int) -> None:
            buffer = room[reader * self._buffer_bytes :]
            while talk.error is None:
                try:
                    index, batch = waiting.popleft()
                except IndexError:
                    return
                self._read(index, batch, talk, reader, buffer)

        helpers = {reader: Future[None]() for reader in range(1, min(READERS, len(waiting)))}
        try:
            for reader, helper in helpers.items():
                in_background(partial(read_some, reader), helper, "hal-read")
            read_some(0)
            for helper in helpers.values():
                wait_for_any(helper)
                helper.result()
        except BaseException:
            self._transport.close()  # which ends the helpers' reads
            concurrent.futures.wait([helper for helper in helpers.values() if not helper.cancel()])
            raise

    def _read(self, index: int, batch: _Batch, talk: Conversation, reader: int, buffer: torch.Tensor) -> None:
        side, (exposed, blocks, _) = self._target.side, self._plans[index]
        tensors = side.layers[index].block_tensors()
        if batch.slots is not None:
            tensors = carve(buffer, blocks.counts(batch.blocks))
        theirs = np.array(exposed.addresses)[batch.fields] + batch.reads.theirs
        ours = np.array([tensor.data_ptr() for tensor in tensors.values()])[batch.fields] + batch.reads.ours
        self._transport.read(self._peer, Reads(theirs, ours, batch.reads.sizes), reader)
        if batch.slots is not None:
            with talk.catching():
                side.scatter_chunks(index, range(blocks.heads), batch.slots, blocks.chunks(tensors))


def _fit_in_place(layer: LayerCache, blocks: _Blocks, grid: np.ndarray) -> np.ndarray:
    """bool [blocks]: which of the sender's blocks are, byte for byte, a stretch of one of the layer's."""
    size = layer.spec.block_size
    own = blocks._replace(size=size, layout=str(layer.spec.layout))
    same_order = blocks.heads == 1 or own.entry_strides == blocks.entry_strides
    first = grid[:, 0]
    whole = (first >= 0) & (grid == first[:, None] + np.arange(blocks.size)).all(1)
    fits: np.ndarray = whole & (first % size + blocks.size <= size) & same_order
    return fits


def _direct(layer: LayerCache, blocks: _Blocks, numbers: np.ndarray, first_slots: np.ndarray) -> list[_Batch]:
    """Batches that read blocks into their places, of which each starts at one of `first_slots`."""
    tensors = [layer.as_nhd(tensor) for tensor in layer.block_tensors().values()]
    own_blocks, offsets = np.divmod(first_slots, layer.spec.block_size)
    places = [(own_blocks * x.stride(0) + offsets * x.stride(1)) * x.itemsize for x in tensors]
    count = cdiv(_DIRECT_BYTES, sum(blocks.field_bytes))
    parts = (slice(start, start + count) for start in range(0, len(numbers), count))
    return [blocks.batch(numbers[part], [own[part] for own in places], None) for part in parts]
