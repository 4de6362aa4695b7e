"""One transfer, as each end plays it.

The ranks agree, move the data, and agree again. An agreement is three notes: senders to receivers, back, and forth
again, by which a failure on any rank reaches every other. A rank that fails keeps playing its part, so that the channel
stays in step for the next transfer.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from hal._core.errors import HalError, summarise
from hal.transfer._link import Link, can_send_directly, device_library
from hal.transfer._manifest import Manifest
from hal.transfer._messages import Message, Staging, cut
from hal.transfer._rows import CPU, Rows
from hal.transfer._source import Source
from hal.transfer._target import Target

_VERSION = 1

OpenTarget = Callable[[Sequence[Manifest]], AbstractContextManager[Target]]


@dataclass(frozen=True)
class End:
    """This rank's end of a channel. `peers` are the ranks at the other end."""

    link: Link
    staging: Staging
    rank: int
    peers: Sequence[int]
    message_bytes: int


class Outcome:
    """The first failure that this rank has had or heard of."""

    def __init__(self, end: End) -> None:
        self._end = end
        self.error: Exception | None = None
        self._told: str | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.error is None:
                self.error, self._told = error, f"Rank {self._end.rank} stopped the transfer: {summarise(error)}"

    def tell(self, note: dict[str, Any] | None = None, each: Sequence[dict[str, Any]] = ()) -> None:
        self._end.link.tell(self._end.peers, {"version": _VERSION, "error": self._told, **(note or {})}, each)

    def hear(self) -> list[dict[str, Any]]:
        notes = self._end.link.hear(self._end.peers)
        for peer, note in zip(self._end.peers, notes, strict=True):
            told = note.get("error")
            if note.get("version") != _VERSION:
                told = (
                    f"Rank {peer} speaks transfer version {note.get('version')}, and rank {self._end.rank} version "
                    f"{_VERSION}. Install the same kv-hal release on both."
                )
            if told and self.error is None:
                self.error, self._told = HalError(told), told
        return notes


def send(end: End, outcome: Outcome, source: Source | None, await_layer: Callable[[int], None]) -> None:
    """`source` is None if `outcome` already holds the reason. `await_layer` returns once a layer is written."""
    offer = {}
    if source is not None:
        with outcome.catching():
            offer = {"manifest": source.manifest.to_object(), "library": device_library(source.side.backend)}
    outcome.tell(offer | {"message_bytes": end.message_bytes})
    replies = outcome.hear()
    direct = outcome.error is None and can_send_directly([*replies[0]["senders"], *(x["library"] for x in replies)])
    outcome.tell({"direct": direct})
    if source is None or outcome.error is not None:
        return

    def pack(message: Message, rows: Rows) -> None:
        if outcome.error is None:
            with outcome.catching():
                await_layer(message.layer)
                source.read(message.layer, message.heads, message.entries, rows)

    messages = (
        message
        for index, layer in enumerate(source.manifest.layers)
        for peer, reply in zip(end.peers, replies, strict=True)
        for start, stop in reply["heads"][index]
        for message in cut(index, layer, peer, range(start, stop), min(end.message_bytes, reply["message_bytes"]))
    )
    end.staging.send(messages, source.side.backend.device if direct else CPU, direct, pack)
    with outcome.catching():
        await_layer(len(source.manifest.layers))
    outcome.tell()
    outcome.hear()
    outcome.tell()


def receive(end: End, outcome: Outcome, open_target: OpenTarget, held: contextlib.ExitStack) -> None:
    """Enters the target on `held`. The data is whole, on every rank, if `outcome` has no error afterwards."""
    offers, target, reply, wanted = outcome.hear(), None, {}, []
    if outcome.error is None:
        with outcome.catching():
            target = held.enter_context(open_target([Manifest.from_object(offer["manifest"]) for offer in offers]))
            reply = {"library": device_library(target.side.backend), "senders": [x["library"] for x in offers]}
            for source in range(len(offers)):
                pieces = (
                    [piece.theirs for piece in found.pieces if piece.source == source] for found in target.matches
                )
                wanted.append({"heads": [[(heads.start, heads.stop) for heads in layer] for layer in pieces]})
    outcome.tell(reply | {"message_bytes": end.message_bytes}, wanted)
    verdicts = outcome.hear()
    if target is None or outcome.error is not None:
        return
    direct, device = verdicts[0]["direct"], target.side.backend.device

    def unpack(message: Message, rows: Rows) -> None:
        if outcome.error is None:
            with outcome.catching():
                key = end.peers.index(message.peer), message.heads
                piece = next(x for x in target.matches[message.layer].pieces if (x.source, x.theirs) == key)
                target.write(message.layer, piece, message.entries, rows)

    # Every rank goes by layer, then sender, then receiver, so no two can wait for each other.
    messages = (
        message
        for index, found in enumerate(target.matches)
        for source, heads, _ in sorted(found.pieces, key=lambda piece: piece.source)
        for message in cut(
            index,
            target.manifests[source].layers[index],
            end.peers[source],
            heads,
            min(end.message_bytes, offers[source]["message_bytes"]),
        )
    )
    end.staging.receive(messages, device if direct else CPU, direct, unpack)
    if device.type != "cpu":
        with outcome.catching():
            torch.accelerator.current_stream(device).synchronize()
    outcome.hear()
    outcome.tell()
    outcome.hear()
