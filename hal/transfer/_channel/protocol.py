"""What a sender and a receiver each do in one transfer.

The ranks agree, move the data, and agree again. An agreement is three control messages: senders to receivers, back,
and forth again, by which a failure on any rank reaches every other. A rank that fails still sends and receives
everything, so that the channel is ready for the next transfer.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from hal._core import values
from hal._core.errors import HalError
from hal.transfer._channel.control import ControlMessage, Conversation, Offer, Reply, Verdict
from hal.transfer._channel.staging import Cut, Message, cut, receive_all, send_all
from hal.transfer._channel.zero_copy import BlockReader, expose_blocks, turns_of
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import Piece
from hal.transfer._rows.packed import carve
from hal.transfer._rows.shards import StateBytes
from hal.transfer._rows.source import Source
from hal.transfer._rows.target import Target
from hal.transfer._transports.distributed import can_send_directly
from hal.transfer._transports.nixl import NixlTransport

OpenTarget = Callable[[Sequence[Manifest]], AbstractContextManager[Target]]


class Progress:
    """Which layers the forward pass has written. It marks them, and the sending thread waits for them.

    streamed: False if they were all written before the transfer began.
    """

    def __init__(self, layers: int, device: torch.device, streamed: bool) -> None:
        self._layers, self._device, self.streamed = layers, device, streamed
        self._written: dict[int, torch.Event | None] = {}
        self._aborted, self._changed = False, threading.Condition()

    def ready(self, layer: int) -> None:
        self._mark(values.integer("layer", layer, least=0, most=self._layers - 1))

    def all_ready(self) -> None:
        for layer in range(self._layers):
            self._mark(layer)

    def finish(self) -> None:
        """Marks the end of the caller's block, which counts as one more layer because the block may fail until then."""
        if missing := [layer for layer in range(self._layers) if layer not in self._written]:
            raise HalError(f"The block ended before layer {missing[0]} was ready. Run every layer inside it.")
        self._mark(self._layers)

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            self._changed.notify_all()

    def wait(self, layer: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._aborted or layer in self._written)
            if self._aborted:
                raise HalError(
                    "Its forward pass failed before the sequence was whole. Run it again, and send it again."
                )
            event = self._written[layer]
        if event is not None:
            torch.accelerator.current_stream(self._device).wait_event(event)

    def _mark(self, layer: int) -> None:
        event = None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device).record_event()
        with self._changed:
            self._written.setdefault(layer, event)
            self._changed.notify_all()


def send(talk: Conversation, source: Source, progress: Progress) -> None:
    """Sends each layer once `progress` says that it is written."""
    offers = []
    with talk.catching():
        route, manifest = talk.transport.device_route(source.side.backend), source.manifest.to_object()
        exposed = expose_blocks(talk.transport, source, progress.streamed)
        offer = Offer(manifest=manifest, library=route, message_bytes=talk.transport.message_bytes, exposed=exposed)
        offers = [offer] * len(talk.peers)
    replies, direct = agree(talk, offers)
    if talk.error is not None:
        return
    wanted = dict(zip(talk.peers, replies, strict=True))
    with talk.transport.serving():
        send_all(talk.transport, _outgoing(talk, source, wanted, progress), source.side.backend.device, direct)
        with talk.catching():
            progress.wait(len(source.manifest.layers))
        talk.tell()
        talk.hear(ControlMessage)
    talk.tell()


def agree(talk: Conversation, offers: Sequence[Offer] = ()) -> tuple[list[Reply], bool]:
    """A sender's part before the data. Returns the replies, and whether the data goes from device to device."""
    talk.tell(offers)
    replies = talk.hear(Reply)
    direct = bool(replies) and can_send_directly([*replies[0].senders, *(reply.library for reply in replies)])
    talk.tell([Verdict(direct=direct)] * len(talk.peers))
    return replies, direct


def receive(talk: Conversation, open_target: OpenTarget, held: contextlib.ExitStack) -> None:
    """Enters the target on `held`. The data is whole, on every rank, if `talk` has no error afterwards."""
    target, replies, readers = None, [], {}
    if offers := talk.hear(Offer):
        with talk.catching():
            target = held.enter_context(open_target([Manifest.from_object(offer.manifest) for offer in offers]))
            readers = _readers(talk, target, offers)
            replies = [_reply(talk, target, offers, source, readers.get(source)) for source in range(len(offers))]
    talk.tell(replies)
    verdicts = talk.hear(Verdict)
    if target is None or talk.error is not None:
        return
    direct, device = verdicts[0].direct, target.side.backend.device
    receive_all(talk.transport, _incoming(talk, target, offers, readers), device, direct)
    if device.type != "cpu":
        with talk.catching():
            torch.accelerator.current_stream(device).synchronize()
    talk.hear(ControlMessage)
    talk.tell()
    talk.hear(ControlMessage)


def _readers(talk: Conversation, target: Target, offers: Sequence[Offer]) -> dict[int, BlockReader]:
    """By source, for those that expose their blocks."""
    if not isinstance(talk.transport, NixlTransport):
        return {}
    return {
        source: BlockReader(talk.transport, target, source, offer.exposed)
        for source, offer in enumerate(offers)
        if offer.exposed is not None
    }


def _reply(talk: Conversation, target: Target, offers: list[Offer], source: int, reader: BlockReader | None) -> Reply:
    wanted = [[piece for piece in found.pieces if piece.source == source] for found in target.matches]
    return Reply(
        heads=[[(x.theirs.start, x.theirs.stop) for x in pieces if x.per == "entry"] for pieces in wanted],
        token_fields=tuple(index for index, pieces in enumerate(wanted) if any(x.per == "token" for x in pieces)),
        states=tuple(piece.theirs for piece in target.state_pieces if piece.source == source),
        zero_copy=reader.layers if reader else (),
        library=talk.transport.device_route(target.side.backend),
        senders=[offer.library for offer in offers],
        message_bytes=talk.transport.message_bytes,
    )


# Every rank orders its messages by layer, then by sender, then by receiver, so no two ranks can wait for each other.
# Recurrent state counts as a last layer.


def _outgoing(talk: Conversation, source: Source, replies: dict[int, Reply], progress: Progress) -> Iterator[Message]:
    def pack(index: int, heads: range, part: Cut, data: torch.Tensor) -> None:
        progress.wait(index)
        source.read(index, heads, part.entries, carve(data, part.counts))

    def announce(index: int, _: torch.Tensor) -> None:
        progress.wait(index)
        source.require_whole()

    def pack_state(part: StateBytes, data: torch.Tensor) -> None:
        progress.wait(len(source.manifest.layers))
        data.copy_(part.of(source.states))

    most_bytes = {peer: min(talk.transport.message_bytes, reply.message_bytes) for peer, reply in replies.items()}
    turns = {peer: turns_of(source.manifest, reply.zero_copy, progress.streamed) for peer, reply in replies.items()}
    for index, layer in enumerate(source.manifest.layers):
        for peer, reply in replies.items():
            yield from [Message(peer, 0, talk.guarded(announce, index)) for _ in turns[peer].get(index, ())]
            pieces = [] if index in reply.zero_copy else [(range(*heads), "entry") for heads in reply.heads[index]]
            pieces += [(range(1), "token")] if index in reply.token_fields else []
            for heads, per in pieces:
                for part in cut(layer, heads, per, most_bytes[peer]):
                    yield Message(peer, part.nbytes, talk.guarded(pack, index, heads, part))
    for peer, reply in replies.items():
        for state in reply.states:
            for run in state.cut(most_bytes[peer]):
                yield Message(peer, run.stop - run.start, talk.guarded(pack_state, run))


def _incoming(
    talk: Conversation, target: Target, offers: Sequence[Offer], readers: dict[int, BlockReader]
) -> Iterator[Message]:
    def unpack(index: int, piece: Piece, part: Cut, data: torch.Tensor) -> None:
        target.write(index, piece, part.entries, carve(data, part.counts))

    most_bytes = [min(talk.transport.message_bytes, offer.message_bytes) for offer in offers]
    for index, found in enumerate(target.matches):
        for piece in sorted(found.pieces, key=lambda piece: piece.source):
            peer, layer = talk.peers[piece.source], target.manifests[piece.source].layers[index]
            if piece.per == "entry" and piece.source in readers and index in readers[piece.source].layers:
                yield from readers[piece.source].messages(index, talk)
                continue
            for part in cut(layer, piece.theirs, piece.per, most_bytes[piece.source]):
                yield Message(peer, part.nbytes, talk.guarded(unpack, index, piece, part))
    for source, _, state in target.state_pieces:
        for run in state.cut(most_bytes[source]):
            yield Message(talk.peers[source], run.stop - run.start, talk.guarded(run.of(target.states).copy_))
