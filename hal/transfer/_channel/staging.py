"""Cuts a sequence into messages of bounded size, and moves them through a few staging buffers."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from hal.transfer._rows import Counts, packed_bytes, padding_bytes
from hal.transfer._rows.manifest import SnapshotLayer, packed_fields
from hal.transfer._rows.side import clip
from hal.transfer._transports import BUFFERS, Transport, Wait


class Message(NamedTuple):
    """`copy` fills the message's uint8 buffer at a sender, and empties it at a receiver.

    room: at a receiver, the bytes of buffer that `copy` gets to work in, if that is more than the message's own.
    """

    peer: int
    nbytes: int
    copy: Callable[[torch.Tensor], None]
    room: int = 0


class Cut(NamedTuple):
    """Some `entries` of some heads, which travel together."""

    entries: range
    counts: Counts

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.counts)


def cut(layer: SnapshotLayer, heads: range, per: str, most_bytes: int) -> Iterator[Cut]:
    """Cuts some heads into messages, each with at least one entry a head. Both ends cut alike, so none has a header."""
    fields, lengths = packed_fields(layer, per), layer.lengths[heads.start : heads.stop]
    token_bytes = len(heads) * sum(field.nbytes for field in fields)
    fitting = max(1, (most_bytes - padding_bytes(fields)) // token_bytes)
    tokens = 1 << fitting.bit_length() - 1  # a power of two keeps blocks whole, and those unpack fastest
    for start in range(0, max(lengths), tokens):
        entries = range(start, start + tokens)
        yield Cut(entries, dict.fromkeys(fields, sum(clip(lengths, entries))))


class Wire:
    """A transport and its buffers, which outlast a transfer. `device` is the cache's, and theirs if `direct`."""

    def __init__(self, transport: Transport, staging_bytes: int) -> None:
        self.transport, self.message_bytes = transport, staging_bytes // BUFFERS
        self._buffers: dict[int, torch.Tensor] = {}
        self._made_for: tuple[torch.device, bool] | None = None

    def _take(self, turn: int, size: int, device: torch.device, direct: bool) -> torch.Tensor:
        if self._made_for != (device, direct):
            self._buffers, self._made_for = {}, (device, direct)
        held = self._buffers.get(turn % BUFFERS)
        if held is None or len(held) < size:
            held = self._buffers[turn % BUFFERS] = self.transport.buffer(turn % BUFFERS, size, device, direct)
        return held[:size]

    def send(self, messages: Iterable[Message], device: torch.device, direct: bool) -> None:
        flying: collections.deque[Wait] = collections.deque()
        for turn, message in enumerate(messages):
            if len(flying) == BUFFERS:
                flying.popleft()()
            data = self._take(turn, message.nbytes, device, direct)
            message.copy(data)
            flying.append(self.transport.send(message.peer, data, direct))
        for wait in flying:
            wait()

    def receive(self, messages: Iterable[Message], device: torch.device, direct: bool) -> None:
        """Only a message's `copy` writes to a cache, so nothing can land in one once this has returned or raised."""

        def post(turn: int, message: Message) -> tuple[Message, torch.Tensor, Wait]:
            data = self._take(turn, max(message.nbytes, message.room), device, direct)
            return message, data, self.transport.receive(message.peer, data[: message.nbytes], direct)

        posted = itertools.starmap(post, enumerate(messages))
        flying = collections.deque(itertools.islice(posted, BUFFERS))
        while flying:
            message, data, wait = flying.popleft()
            wait()
            message.copy(data)
            flying.extend(itertools.islice(posted, 1))
