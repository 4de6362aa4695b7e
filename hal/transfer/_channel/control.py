"""The control messages in which a transfer's ranks agree, and by which a failure on any reaches every other."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from hal._core.errors import HalError, summarise
from hal._core.memory import allocating
from hal.transfer._rows.manifest import Count, Size
from hal.transfer._rows.shards import StateBytes
from hal.transfer._transports.distributed import DeviceRoute, Transport

_VERSION = 1
logger = logging.getLogger(__name__)

MessageBytes = Annotated[int, msgspec.Meta(ge=1)]


class BlockList(msgspec.Struct, frozen=True):
    """The blocks that hold a layer's entries, in order. The first entry lies `offset` slots into the first block."""

    block_size: Size
    offset: Count
    blocks: tuple[Count, ...]


class ExposedLayer(msgspec.Struct, frozen=True):
    """For each of a layer's block tensors, its address and the bytes from one block to the next."""

    layout: Literal["NHD", "HND"]
    table: Count
    addresses: tuple[int, ...]
    strides: tuple[int, ...]


class ExposedBlocks(msgspec.Struct):
    """What a sender exposes. `key` is what its transport's `expose` gave, and `layers` has None for a packed layer.

    streamed: the layers are still being written.
    """

    key: bytes
    streamed: bool
    tables: list[BlockList]
    layers: list[ExposedLayer | None]


class ControlMessage(msgspec.Struct, kw_only=True):
    """It is sent as it is when there is nothing to agree on, or once a rank has failed."""

    version: int = _VERSION
    error: str | None = None


class Offer(ControlMessage):
    """A sender's first message."""

    manifest: dict[str, Any]
    library: DeviceRoute | None
    message_bytes: MessageBytes
    exposed: ExposedBlocks | None = None


class Reply(ControlMessage):
    """A receiver's answer. `heads` has, for each layer, the [start, stop) of the sender's heads that it wants."""

    heads: list[list[tuple[Count, Count]]]
    library: DeviceRoute | None
    senders: list[DeviceRoute | None]
    message_bytes: MessageBytes
    token_fields: tuple[Count, ...] = ()
    """The layers whose fields for each token it wants from this sender."""
    states: tuple[StateBytes, ...] = ()
    zero_copy: tuple[Count, ...] = ()
    """The exposed layers whose entries it reads itself."""


class Verdict(ControlMessage):
    """A sender's last message before the data, which says whether the data goes from device to device."""

    direct: bool


_Kind = TypeVar("_Kind", bound=ControlMessage)


class Conversation:
    """This rank's control messages in one transfer. `error` is the first failure that it has had or heard of."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.peers = transport, transport.peers
        self.error: Exception | None = None
        self._told: str | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Keeps an error for the peers to hear, and goes on."""
        try:
            with allocating("a transfer"):
                yield
        except Exception as error:
            self._fail(error, f"Rank {self.transport.rank} stopped the transfer: {summarise(error)}")

    def guarded(self, work: Callable[..., object], *arguments: Any) -> Callable[..., None]:
        """`work`, with its first arguments, as a call that keeps its error and does nothing after a failure."""

        def call(*more: Any) -> None:
            if self.error is None:
                with self.catching():
                    work(*arguments, *more)

        return call

    def tell(self, messages: Sequence[ControlMessage] = ()) -> None:
        """Sends each peer its message. After a failure, it sends the failure instead."""
        if self.error is not None or not messages:
            messages = [ControlMessage(error=self._told)] * len(self.peers)
        for peer, message in zip(self.peers, messages, strict=True):
            self.transport.tell(peer, json.dumps(msgspec.to_builtins(message)).encode())

    def hear(self, kind: type[_Kind]) -> list[_Kind]:
        """Each peer's next message, or none at all if there has been a failure."""
        texts, messages = [self.transport.hear(peer) for peer in self.peers], []
        for peer, text in zip(self.peers, texts, strict=True):
            try:
                data = json.loads(text)
                message = msgspec.convert(data, ControlMessage)
                if message.version != _VERSION:
                    raise ValueError(f"they are of version {message.version}, not {_VERSION}")
                if (told := message.error) is None:
                    messages.append(msgspec.convert(data, kind))
            except (ValueError, msgspec.ValidationError) as error:
                told = (
                    f"Rank {self.transport.rank} cannot read the messages of rank {peer} ({summarise(error)}). "
                    "Install the same kv-hal release on both."
                )
            if told is not None:
                self._fail(HalError(told), told)
        return messages if self.error is None else []

    def _fail(self, error: Exception, told: str) -> None:
        logger.debug("%s", told)  # only the first failure is raised
        if self.error is None:
            self.error, self._told = error, told
