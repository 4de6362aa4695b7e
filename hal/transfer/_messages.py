"""Cuts a sequence into messages of bounded size, and moves them through a few staging buffers."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from hal._core.fields import Field
from hal.transfer._manifest import SnapshotLayer, packed_fields
from hal.transfer._rows import Rows, carve, packed_bytes, padding_bytes
from hal.transfer._side import clip
from hal.transfer._transport import Transport, Wait

BUFFERS = 4  # so that the wire stays busy while one is packed or unpacked


class Message(NamedTuple):
    """Some `entries` of some of a sender's `heads` in one layer, which make `rows` in all."""

    layer: int
    peer: int
    heads: range
    entries: range
    fields: tuple[Field, ...]
    rows: int


def cut(index: int, layer: SnapshotLayer, peer: int, heads: range, most_bytes: int) -> Iterator[Message]:
    """Both ends cut alike, so data needs no header. A message holds at least one entry of each head."""
    fields, lengths = packed_fields(layer), layer.lengths[heads.start : heads.stop]
    token_bytes = len(heads) * sum(field.nbytes for field in fields)
    fitting = max(1, (most_bytes - padding_bytes(fields)) // token_bytes)
    tokens = 1 << fitting.bit_length() - 1  # a power of two keeps blocks whole, and those unpack fastest
    for start in range(0, max(lengths), tokens):
        entries = range(start, start + tokens)
        yield Message(index, peer, heads, entries, fields, sum(clip(lengths, entries)))


class Staging:
    """A channel's buffers, kept from one transfer to the next."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._buffers: dict[int, torch.Tensor] = {}

    def _take(self, turn: int, message: Message, device: torch.device) -> torch.Tensor:
        size, held = packed_bytes(message.fields, message.rows), self._buffers.get(turn % BUFFERS)
        if held is None or len(held) < size or held.device != device:
            with torch.inference_mode(False):
                held = self._buffers[turn % BUFFERS] = torch.zeros(size, dtype=torch.uint8, device=device)
        return held[:size]

    def send(
        self, messages: Iterable[Message], device: torch.device, direct: bool, pack: Callable[[Message, Rows], None]
    ) -> None:
        flying: collections.deque[Wait] = collections.deque()
        for turn, message in enumerate(messages):
            if len(flying) == BUFFERS:
                flying.popleft()()
            data = self._take(turn, message, device)
            pack(message, carve(data, message.fields, message.rows))
            flying.append(self._transport.send(message.peer, data, direct))
        for wait in flying:
            wait()

    def receive(
        self, messages: Iterable[Message], device: torch.device, direct: bool, unpack: Callable[[Message, Rows], None]
    ) -> None:
        """The wire writes only to the buffers, so nothing can land in a cache once this has returned or raised."""

        def post(turn: int, message: Message) -> tuple[Message, torch.Tensor, Wait]:
            data = self._take(turn, message, device)
            return message, data, self._transport.receive(message.peer, data, direct)

        posted = itertools.starmap(post, enumerate(messages))
        flying = collections.deque(itertools.islice(posted, BUFFERS))
        while flying:
            message, data, wait = flying.popleft()
            wait()
            unpack(message, carve(data, message.fields, message.rows))
            flying.extend(itertools.islice(posted, 1))
