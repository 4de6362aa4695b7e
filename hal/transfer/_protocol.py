"""One transfer, as each end plays it.

The ranks agree, move the data, and agree again. An agreement is three notes: senders to receivers, back, and forth
again, by which a failure on any rank reaches every other. A rank that fails keeps playing its part, so that the channel
stays in step for the next transfer.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from hal.transfer._manifest import Manifest
from hal.transfer._messages import Message, Staging, cut
from hal.transfer._notes import Conversation, Note, Offer, Reply, Verdict
from hal.transfer._rows import CPU, Rows
from hal.transfer._source import Source
from hal.transfer._target import Target
from hal.transfer._transport import Transport, can_send_directly

OpenTarget = Callable[[Sequence[Manifest]], AbstractContextManager[Target]]


@dataclass(frozen=True)
class Wire:
    """How this rank's data travels."""

    transport: Transport
    staging: Staging
    message_bytes: int


def send(wire: Wire, talk: Conversation, source: Source | None, await_layer: Callable[[int], None]) -> None:
    """`source` is None if `talk` already holds the reason. `await_layer` returns once a layer is written."""
    offers = []
    if source is not None:
        with talk.catching():
            route, manifest = wire.transport.device_route(source.side.backend), source.manifest.to_object()
            offers = [Offer(manifest=manifest, library=route, message_bytes=wire.message_bytes)] * len(talk.peers)
    talk.tell(offers)
    replies = talk.hear(Reply)
    direct = bool(replies) and can_send_directly([*replies[0].senders, *(reply.library for reply in replies)])
    talk.tell([Verdict(direct=direct)] * len(talk.peers))
    if source is None or talk.error is not None:
        return

    def pack(message: Message, rows: Rows) -> None:
        if talk.error is None:
            with talk.catching():
                await_layer(message.layer)
                source.read(message.layer, message.heads, message.entries, rows)

    messages = _outgoing(source.manifest, dict(zip(talk.peers, replies, strict=True)), wire.message_bytes)
    wire.staging.send(messages, source.side.backend.device if direct else CPU, direct, pack)
    with talk.catching():
        await_layer(len(source.manifest.layers))
    talk.tell()
    talk.hear(Note)
    talk.tell()


def receive(wire: Wire, talk: Conversation, open_target: OpenTarget, held: contextlib.ExitStack) -> None:
    """Enters the target on `held`. The data is whole, on every rank, if `talk` has no error afterwards."""
    target, replies = None, []
    if offers := talk.hear(Offer):
        with talk.catching():
            target = held.enter_context(open_target([Manifest.from_object(offer.manifest) for offer in offers]))
            replies = [_reply(wire, target, offers, source) for source in range(len(offers))]
    talk.tell(replies)
    verdicts = talk.hear(Verdict)
    if target is None or talk.error is not None:
        return
    direct, device = verdicts[0].direct, target.side.backend.device

    def unpack(message: Message, rows: Rows) -> None:
        if talk.error is None:
            with talk.catching():
                key = talk.peers.index(message.peer), message.heads
                piece = next(x for x in target.matches[message.layer].pieces if (x.source, x.theirs) == key)
                target.write(message.layer, piece, message.entries, rows)

    sizes = [min(wire.message_bytes, offer.message_bytes) for offer in offers]
    wire.staging.receive(_incoming(target, talk.peers, sizes), device if direct else CPU, direct, unpack)
    if device.type != "cpu":
        with talk.catching():
            torch.accelerator.current_stream(device).synchronize()
    talk.hear(Note)
    talk.tell()
    talk.hear(Note)


def _reply(wire: Wire, target: Target, offers: Sequence[Offer], source: int) -> Reply:
    wanted = ([piece.theirs for piece in found.pieces if piece.source == source] for found in target.matches)
    return Reply(
        heads=[[(heads.start, heads.stop) for heads in layer] for layer in wanted],
        library=wire.transport.device_route(target.side.backend),
        senders=[offer.library for offer in offers],
        message_bytes=wire.message_bytes,
    )


# Every rank goes by layer, then sender, then receiver, so no two can wait for each other.


def _outgoing(manifest: Manifest, replies: dict[int, Reply], most_bytes: int) -> Iterator[Message]:
    for index, layer in enumerate(manifest.layers):
        for peer, reply in replies.items():
            for start, stop in reply.heads[index]:
                yield from cut(index, layer, peer, range(start, stop), min(most_bytes, reply.message_bytes))


def _incoming(target: Target, peers: Sequence[int], most_bytes: Sequence[int]) -> Iterator[Message]:
    for index, found in enumerate(target.matches):
        for source, heads, _ in sorted(found.pieces, key=lambda piece: piece.source):
            yield from cut(index, target.manifests[source].layers[index], peers[source], heads, most_bytes[source])
