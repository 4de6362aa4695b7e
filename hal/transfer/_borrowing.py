"""A receiver reads the blocks that a sender lends.

A block whose bytes are in the receiver's own order goes straight into its place. Any other lands in a staging buffer,
and is stored from there.
"""

import concurrent.futures
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hal._core.arithmetic import cdiv
from hal._core.fields import Field, attention_fields
from hal._core.layer import LayerCache
from hal._core.waiting import in_background, wait_for_any
from hal.transfer import _lending
from hal.transfer._convert import Format
from hal.transfer._lending import LentLayer, Loan, Turn, has_plain_blocks, turns_of
from hal.transfer._messages import Message
from hal.transfer._notes import Conversation
from hal.transfer._rows import ALIGNMENT, Chunks, Places, Rows, as_bytes, carve, padding_bytes
from hal.transfer._target import Target
from hal.transfer._transport import READERS, Lender, Reads

_BUFFERED_BYTES = 4 << 20  # few enough to be still in the processor's cache when they are stored
_DIRECT_BYTES = 8 << 20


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

    lent: LentLayer
    blocks: _Blocks
    batches: list[_Batch]


class Borrower:
    """Plans and makes the reads of one sender's lent layers."""

    def __init__(self, transport: Lender, target: Target, source: int, loan: Loan, most_bytes: int) -> None:
        self._transport, self._target, self._source = transport, target, source
        self._loan, self._buffer_bytes = loan, most_bytes // READERS // ALIGNMENT * ALIGNMENT
        self._known: dict[object, list[_Batch]] = {}  # layers that are alike on both sides share a plan
        self._plans: dict[int, _Plan] = {}
        for index, lent in enumerate(loan.layers):
            if lent is not None and self._takes_as_it_is(index):
                spec, size = target.side.layers[index].spec, loan.tables[lent.table].block_size
                blocks = _Blocks(attention_fields(spec), spec.num_kv_heads, size, lent.layout, lent.strides)
                if batches := self._plan(index, lent.table, blocks):
                    self._plans[index] = _Plan(lent, blocks, batches)
        self._turns = turns_of(target.manifests[source], self.layers, loan.streamed)

    @property
    def layers(self) -> tuple[int, ...]:
        """The lent layers that are worth borrowing."""
        return tuple(self._plans)

    def messages(self, index: int, peer: int, talk: Conversation) -> Iterator[Message]:
        """The sender's empty messages for the turns that begin at a layer. Each one's `copy` reads the turn."""
        for turn in self._turns.get(index, ()):
            yield Message(peer, 0, partial(self._read_turn, turn, peer, talk), room=READERS * self._buffer_bytes)

    def _takes_as_it_is(self, index: int) -> bool:
        """Whether both sides have the same heads in the same format, on the host and with no further field."""
        side, offered = self._target.side, self._target.manifests[self._source].layers[index]
        heads, first = range(len(offered.heads)), self._target.matches[index].pieces[0]
        return (
            has_plain_blocks(side.layers[index])
            and offered.heads == tuple(side.shards[index].heads)
            and (first.source, first.theirs) == (self._source, heads)
            and not any(field.per == "entry" for field in side.extras[index])
            and Format.described(offered, heads).equals(side.format(index, heads))
        )

    def _plan(self, index: int, table: int, blocks: _Blocks) -> list[_Batch]:
        """The layer's batches, or none if packing would be faster."""
        layer, slots = self._target.side.layers[index], self._target.slots[index]
        key = table, id(slots), blocks, layer.form
        if key not in self._known:
            lent = self._loan.tables[table]
            grid = np.full((len(lent.blocks), blocks.size), -1)
            grid.flat[lent.offset : lent.offset + slots.table.shape[1]] = slots.table[0]
            order = np.argsort(lent.blocks)
            wanted = order[(grid[order] >= 0).any(1)]
            self._known[key] = self._batches(index, blocks, np.array(lent.blocks)[wanted], grid[wanted])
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
        if batches and in_place.sum() * block_bytes >= runs * _lending.SHORTEST_RUN_BYTES and self._exposed():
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
            batches.append(blocks.batch(some, places, Places(slots, (slots.size,) * blocks.heads, 0)))
        return batches

    def _exposed(self) -> bool:
        """Lets reads land in this side's own tensors, and says whether they can."""
        layers = filter(has_plain_blocks, self._target.side.layers)
        return self._transport.expose([x for layer in layers for x in layer.block_tensors().values()]) is not None

    def _read_turn(self, turn: Turn, peer: int, talk: Conversation, room: torch.Tensor) -> None:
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
                self._read(index, batch, peer, talk, reader, buffer)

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

    def _read(
        self, index: int, batch: _Batch, peer: int, talk: Conversation, reader: int, buffer: torch.Tensor
    ) -> None:
        side, (lent, blocks, _) = self._target.side, self._plans[index]
        tensors = side.layers[index].block_tensors()
        if batch.slots is not None:
            tensors = carve(buffer, blocks.counts(batch.blocks))
        theirs = np.array(lent.addresses)[batch.fields] + batch.reads.theirs
        ours = np.array([tensor.data_ptr() for tensor in tensors.values()])[batch.fields] + batch.reads.ours
        self._transport.read(peer, Reads(theirs, ours, batch.reads.sizes), reader)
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
