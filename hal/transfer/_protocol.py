"""What a sender and a receiver each do in one transfer.

The ranks agree, move the data, and agree again. An agreement is three notes: senders to receivers, back, and forth
again, by which a failure on any rank reaches every other. A rank that fails still sends and receives
everything, so that the channel is ready for the next transfer.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from hal.transfer._borrowing import Borrower
from hal.transfer._lending import offer_loan, turns_of
from hal.transfer._manifest import Manifest
from hal.transfer._match import Piece
from hal.transfer._messages import Cut, Message, Staging, cut
from hal.transfer._notes import Conversation, Note, Offer, Reply, Verdict
from hal.transfer._rows import carve
from hal.transfer._source import Source
from hal.transfer._states import StateBytes
from hal.transfer._stream import Progress
from hal.transfer._target import Target
from hal.transfer._transport import Lender, Transport, can_send_directly

OpenTarget = Callable[[Sequence[Manifest]], AbstractContextManager[Target]]


@dataclass(frozen=True)
class Wire:
    """How this rank's data travels."""

    transport: Transport
    staging: Staging
    message_bytes: int


def send(wire: Wire, talk: Conversation, source: Source, progress: Progress) -> None:
    """Sends each layer once `progress` says that it is written."""
    offers = []
    with talk.catching():
        route, manifest = wire.transport.device_route(source.side.backend), source.manifest.to_object()
        loan = offer_loan(wire.transport, source, progress.streamed) if isinstance(wire.transport, Lender) else None
        offer = Offer(manifest=manifest, library=route, message_bytes=wire.message_bytes, loan=loan)
        offers = [offer] * len(talk.peers)
    replies, direct = agree(talk, offers)
    if talk.error is not None:
        return
    wanted = dict(zip(talk.peers, replies, strict=True))
    with wire.transport.serving():
        wire.staging.send(_outgoing(wire, talk, source, wanted, progress), source.side.backend.device, direct)
        with talk.catching():
            progress.wait(len(source.manifest.layers))
        talk.tell()
        talk.hear(Note)
    talk.tell()


def agree(talk: Conversation, offers: Sequence[Offer] = ()) -> tuple[list[Reply], bool]:
    """A sender's part before the data. Returns the replies, and whether the data goes from device to device."""
    talk.tell(offers)
    replies = talk.hear(Reply)
    direct = bool(replies) and can_send_directly([*replies[0].senders, *(reply.library for reply in replies)])
    talk.tell([Verdict(direct=direct)] * len(talk.peers))
    return replies, direct


def receive(wire: Wire, talk: Conversation, open_target: OpenTarget, held: contextlib.ExitStack) -> None:
    """Enters the target on `held`. The data is whole, on every rank, if `talk` has no error afterwards."""
    target, replies, borrowers = None, [], {}
    if offers := talk.hear(Offer):
        with talk.catching():
            target = held.enter_context(open_target([Manifest.from_object(offer.manifest) for offer in offers]))
            borrowers = _borrowers(wire, talk, target, offers)
            replies = [_reply(wire, target, offers, source, borrowers.get(source)) for source in range(len(offers))]
    talk.tell(replies)
    verdicts = talk.hear(Verdict)
    if target is None or talk.error is not None:
        return
    direct, device = verdicts[0].direct, target.side.backend.device
    wire.staging.receive(_incoming(wire, talk, target, offers, borrowers), device, direct)
    if device.type != "cpu":
        with talk.catching():
            torch.accelerator.current_stream(device).synchronize()
    talk.hear(Note)
    talk.tell()
    talk.hear(Note)


def _borrowers(wire: Wire, talk: Conversation, target: Target, offers: Sequence[Offer]) -> dict[int, Borrower]:
    """By source, for those that lend a layer which is worth borrowing."""
    borrowers = {}
    for source, offer in enumerate(offers):
        if offer.loan is not None and isinstance(wire.transport, Lender):
            borrower = Borrower(wire.transport, target, source, offer.loan, wire.message_bytes)
            if borrower.layers:
                wire.transport.borrow(talk.peers[source], offer.loan.key)
                borrowers[source] = borrower
    return borrowers


def _reply(wire: Wire, target: Target, offers: Sequence[Offer], source: int, borrower: Borrower | None) -> Reply:
    wanted = [[piece for piece in found.pieces if piece.source == source] for found in target.matches]
    return Reply(
        heads=[[(x.theirs.start, x.theirs.stop) for x in pieces if x.per == "entry"] for pieces in wanted],
        token_fields=tuple(index for index, pieces in enumerate(wanted) if any(x.per == "token" for x in pieces)),
        states=tuple(piece.theirs for piece in target.state_pieces if piece.source == source),
        borrowed=borrower.layers if borrower else (),
        library=wire.transport.device_route(target.side.backend),
        senders=[offer.library for offer in offers],
        message_bytes=wire.message_bytes,
    )


# Every rank orders its messages by layer, then by sender, then by receiver, so no two ranks can wait for each other.
# Recurrent state counts as a last layer.


def _outgoing(
    wire: Wire, talk: Conversation, source: Source, replies: dict[int, Reply], progress: Progress
) -> Iterator[Message]:
    def pack(index: int, heads: range, part: Cut, data: torch.Tensor) -> None:
        progress.wait(index)
        source.read(index, heads, part.entries, carve(data, part.counts))

    def lend(index: int, _: torch.Tensor) -> None:
        progress.wait(index)
        source.require_whole()

    def pack_state(part: StateBytes, data: torch.Tensor) -> None:
        progress.wait(len(source.manifest.layers))
        data.copy_(part.of(source.states))

    most_bytes = {peer: min(wire.message_bytes, reply.message_bytes) for peer, reply in replies.items()}
    turns = {peer: turns_of(source.manifest, reply.borrowed, progress.streamed) for peer, reply in replies.items()}
    for index, layer in enumerate(source.manifest.layers):
        for peer, reply in replies.items():
            pieces = []
            if index in reply.borrowed:
                yield from [Message(peer, 0, talk.guarded(lend, index)) for _ in turns[peer].get(index, ())]
            else:
                pieces += [(range(start, stop), "entry") for start, stop in reply.heads[index]]
            pieces += [(range(1), "token")] if index in reply.token_fields else []
            for heads, per in pieces:
                for part in cut(layer, heads, per, most_bytes[peer]):
                    yield Message(peer, part.nbytes, talk.guarded(pack, index, heads, part))
    for peer, reply in replies.items():
        for state in reply.states:
            for run in state.cut(most_bytes[peer]):
                yield Message(peer, run.stop - run.start, talk.guarded(pack_state, run))


def _incoming(
    wire: Wire, talk: Conversation, target: Target, offers: Sequence[Offer], borrowers: dict[int, Borrower]
) -> Iterator[Message]:
    def unpack(index: int, piece: Piece, part: Cut, data: torch.Tensor) -> None:
        target.write(index, piece, part.entries, carve(data, part.counts))

    most_bytes = [min(wire.message_bytes, offer.message_bytes) for offer in offers]
    for index, found in enumerate(target.matches):
        for piece in sorted(found.pieces, key=lambda piece: piece.source):
            peer, layer = talk.peers[piece.source], target.manifests[piece.source].layers[index]
            if piece.per == "entry" and piece.source in borrowers and index in borrowers[piece.source].layers:
                yield from borrowers[piece.source].messages(index, peer, talk)
                continue
            for part in cut(layer, piece.theirs, piece.per, most_bytes[piece.source]):
                yield Message(peer, part.nbytes, talk.guarded(unpack, index, piece, part))
    for source, _, state in target.state_pieces:
        for run in state.cut(most_bytes[source]):
            yield Message(talk.peers[source], run.stop - run.start, talk.guarded(run.of(target.states).copy_))
