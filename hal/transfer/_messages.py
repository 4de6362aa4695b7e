"""Cuts a sequence into messages of bounded size, and moves them through a few staging buffers."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from hal.transfer._link import Link
from hal.transfer._manifest import Column, SnapshotLayer
from hal.transfer._rows import Rows, carve, packed_bytes, padding_bytes
from hal.transfer._side import clip

BUFFERS = 4  # so that the wire stays busy while one is packed or unpacked


class Message(NamedTuple):
    """Some `entries` of some of a sender's `heads` in one layer, which make `rows` in all."""

    layer: int
    peer: int
    heads: range
    entries: range
    columns: dict[str, Column]
    rows: int


def cut(index: int, layer: SnapshotLayer, peer: int, heads: range, most_bytes: int) -> Iterator[Message]:
    """Both ends cut alike, so data needs no header. A message holds at least one entry of each head."""
    columns, lengths = layer._columns, layer.lengths[heads.start : heads.stop]
    entry_bytes = len(heads) * sum(column.row_bytes for column in columns.values())
    fitting = max(1, (most_bytes - padding_bytes(columns)) // entry_bytes)
    step = 1 << fitting.bit_length() - 1  # a power of two keeps blocks whole, and those unpack fastest
    for start in range(0, max(lengths), step):
        entries = range(start, start + step)
        yield Message(index, peer, heads, entries, columns, sum(clip(lengths, entries)))


class Staging:
    """A channel's buffers, kept from one transfer to the next."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._buffers: dict[int, torch.Tensor] = {}

    def _take(self, turn: int, message: Message, device: torch.device) -> torch.Tensor:
        size, held = packed_bytes(message.columns, message.rows), self._buffers.get(turn % BUFFERS)
        if held is None or len(held) < size or held.device != device:
            with torch.inference_mode(False):
                held = self._buffers[turn % BUFFERS] = torch.zeros(size, dtype=torch.uint8, device=device)
        return held[:size]

    def send(
        self, messages: Iterable[Message], device: torch.device, direct: bool, pack: Callable[[Message, Rows], None]
    ) -> None:
        flying: collections.deque[tuple[int, Any]] = collections.deque()
        for turn, message in enumerate(messages):
            if len(flying) == BUFFERS:
                self._link.wait(*flying.popleft())
            data = self._take(turn, message, device)
            pack(message, carve(data, message.columns, message.rows))
            flying.append((message.peer, self._link.post(True, message.peer, data, direct)))
        for peer, work in flying:
            self._link.wait(peer, work)

    def receive(
        self, messages: Iterable[Message], device: torch.device, direct: bool, unpack: Callable[[Message, Rows], None]
    ) -> None:
        """The wire writes only to the buffers, so nothing can land in a cache once this has returned or raised."""

        def post(turn: int, message: Message) -> tuple[Message, torch.Tensor, Any]:
            data = self._take(turn, message, device)
            return message, data, self._link.post(False, message.peer, data, direct)

        posted = itertools.starmap(post, enumerate(messages))
        flying = collections.deque(itertools.islice(posted, BUFFERS))
        while flying:
            message, data, work = flying.popleft()
            self._link.wait(message.peer, work)
            unpack(message, carve(data, message.columns, message.rows))
            flying.extend(itertools.islice(posted, 1))
