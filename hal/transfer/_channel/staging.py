"""Cuts a sequence into messages of bounded size, and moves them through a few staging buffers."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from hal.transfer._rows.manifest import SnapshotLayer, packed_fields
from hal.transfer._rows.packed import Counts, packed_bytes, padding_bytes
from hal.transfer._rows.places import clip
from hal.transfer._transports.distributed import BUFFERS, Transport, Wait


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


def send_all(transport: Transport, messages: Iterable[Message], device: torch.device, direct: bool) -> None:
    """`device` is the cache's, and the buffers' too if `direct`."""
    flying: collections.deque[Wait] = collections.deque()
    for turn, message in enumerate(messages):
        if len(flying) == BUFFERS:
            flying.popleft()()
        data = transport.buffer(turn % BUFFERS, message.nbytes, device, direct)
        message.copy(data)
        flying.append(transport.send(message.peer, data, direct))
    for wait in flying:
        wait()


def receive_all(transport: Transport, messages: Iterable[Message], device: torch.device, direct: bool) -> None:
    """Only a message's `copy` writes to a cache, so nothing can land in one once this has returned or raised."""

    def post(turn: int, message: Message) -> tuple[Message, torch.Tensor, Wait]:
        data = transport.buffer(turn % BUFFERS, max(message.nbytes, message.room), device, direct)
        return message, data, transport.receive(message.peer, data[: message.nbytes], direct)

    posted = itertools.starmap(post, enumerate(messages))
    flying = collections.deque(itertools.islice(posted, BUFFERS))
    while flying:
        message, data, wait = flying.popleft()
        wait()
        message.copy(data)
        flying.extend(itertools.islice(posted, 1))
