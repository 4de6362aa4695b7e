"""The notes in which the ranks of a transfer agree, and by which a failure on any of them reaches every other."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from hal._core.errors import HalError, summarise
from hal._core.memory import allocating
from hal.transfer._lending import Loan
from hal.transfer._manifest import Count
from hal.transfer._states import StateBytes
from hal.transfer._transport import DeviceRoute, Transport

_VERSION = 1

MessageBytes = Annotated[int, msgspec.Meta(ge=1)]


class Note(msgspec.Struct, kw_only=True):
    """The plain note, which is sent when there is nothing to agree on, or once a rank has failed."""

    version: int = _VERSION
    error: str | None = None


class Offer(Note):
    """A sender's first note."""

    manifest: dict[str, Any]
    library: DeviceRoute | None
    message_bytes: MessageBytes
    loan: Loan | None = None


class Reply(Note):
    """A receiver's answer. `heads` has, for each layer, the [start, stop) of the sender's heads that it wants."""

    heads: list[list[tuple[Count, Count]]]
    library: DeviceRoute | None
    senders: list[DeviceRoute | None]
    message_bytes: MessageBytes
    token_fields: tuple[Count, ...] = ()
    """The layers whose fields for each token it wants from this sender."""
    states: tuple[StateBytes, ...] = ()
    borrowed: tuple[Count, ...] = ()
    """The lent layers whose entries it reads itself."""


class Verdict(Note):
    """A sender's last note before the data, which says whether the data goes from device to device."""

    direct: bool


_Kind = TypeVar("_Kind", bound=Note)


class Conversation:
    """This rank's notes in one transfer. `error` is the first failure that it has had or heard of."""

    def __init__(self, transport: Transport, peers: Sequence[int]) -> None:
        self._transport, self.peers = transport, peers
        self.error: Exception | None = None
        self._told: str | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Keeps an error for the peers to hear, and goes on."""
        try:
            with allocating("a transfer"):
                yield
        except Exception as error:
            self._fail(error, f"Rank {self._transport.rank} stopped the transfer: {summarise(error)}")

    def guarded(self, work: Callable[..., object], *arguments: Any) -> Callable[..., None]:
        """`work`, with its first arguments, as a call that keeps its error and does nothing after a failure."""

        def call(*more: Any) -> None:
            if self.error is None:
                with self.catching():
                    work(*arguments, *more)

        return call

    def tell(self, notes: Sequence[Note] = ()) -> None:
        """Sends each peer its note. After a failure, it sends the failure instead."""
        if self.error is not None or not notes:
            notes = [Note(error=self._told)] * len(self.peers)
        for peer, note in zip(self.peers, notes, strict=True):
            self._transport.tell(peer, json.dumps(msgspec.to_builtins(note)).encode())

    def hear(self, kind: type[_Kind]) -> list[_Kind]:
        """Each peer's next note, or none at all if there has been a failure."""
        texts, notes = [self._transport.hear(peer) for peer in self.peers], []
        for peer, text in zip(self.peers, texts, strict=True):
            try:
                data = json.loads(text)
                note = msgspec.convert(data, Note)
                told = note.error if note.version == _VERSION else self._mismatch(peer, f"version {note.version}")
                if told is None:
                    notes.append(msgspec.convert(data, kind))
            except (ValueError, msgspec.ValidationError) as error:
                told = self._mismatch(peer, f"notes of an unknown form ({summarise(error)})")
            if told is not None:
                self._fail(HalError(told), told)
        return notes if self.error is None else []

    def _mismatch(self, peer: int, spoken: str) -> str:
        return (
            f"Rank {peer} speaks transfer {spoken}, and rank {self._transport.rank} version {_VERSION}. "
            "Install the same kv-hal release on both."
        )

    def _fail(self, error: Exception, told: str) -> None:
        if self.error is None:
            self.error, self._told = error, told
