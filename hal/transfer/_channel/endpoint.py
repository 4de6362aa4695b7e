"""One rank's end of a channel: it sends any `Source` and receives into any `Target`, over any transport."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import NoReturn

import torch

from hal._core.errors import HalError, summarise
from hal._core.waiting import in_background, wait_for_any
from hal.transfer._channel import protocol
from hal.transfer._channel.control import Conversation
from hal.transfer._channel.protocol import OpenTarget, Progress
from hal.transfer._rows.source import Source
from hal.transfer._transports.distributed import Transport

OpenSource = Callable[[], AbstractContextManager[Source]]
logger = logging.getLogger(__name__)


class Endpoint:
    """Sources and targets are opened inside the transfer, so that the peers hear of a refusal to open one."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self._busy = transport, threading.Lock()

    def send(self, open_source: OpenSource) -> None:
        """Sends a source whose layers are all written."""
        with self.stream(open_source, streamed=False) as progress:
            progress.all_ready()

    @contextlib.contextmanager
    def stream(self, open_source: OpenSource, streamed: bool = True) -> Iterator[Progress]:
        """Sends each layer once the block marks it ready. The source is no longer read when the block is left."""
        with self._turn(sends=True) as (talk, held):
            source = None
            with talk.catching():
                source = held.enter_context(open_source())
            if source is None:
                with self._closing_on_failure():
                    protocol.agree(talk)  # which tells the receivers why
            else:
                yield from self._send_alongside(talk, source, streamed)

    def refuse(self, error: Exception) -> None:
        """Starts a transfer that fails at once, so that the receivers do not wait for it."""

        def fail() -> NoReturn:
            raise HalError(summarise(error))

        try:
            self.send(fail)
        except HalError as ended:  # the caller raises the cause
            logger.debug("A refused transfer ended: %s", str(ended))

    def receive(self, open_target: OpenTarget) -> None:
        """Receives into a target. If any rank fails, the target's context ends with that error."""
        with self._turn(sends=False) as (talk, held), self._closing_on_failure():
            protocol.receive(talk, open_target, held)

    @contextlib.contextmanager
    def _turn(self, sends: bool) -> Iterator[tuple[Conversation, contextlib.ExitStack]]:
        """Reserves the channel for one transfer. What is entered on the stack sees its error on exit."""
        if sends != self.transport.sends:
            rank, role = self.transport.rank, "receiver" if sends else "sender"
            raise HalError(f"Rank {rank} is a {role} on this channel. Make another for the other direction.")
        if not self._busy.acquire(blocking=False):
            raise HalError("This channel is in the middle of a transfer. Wait for it, or make another Channel.")
        with contextlib.ExitStack() as held:
            held.callback(self._busy.release)
            talk = Conversation(self.transport)
            yield talk, held
            if talk.error is not None:
                raise talk.error

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """A rank that leaves the protocol midway cannot rejoin it."""
        try:
            yield
        except BaseException:
            self.transport.close()
            raise

    def _send_alongside(self, talk: Conversation, source: Source, streamed: bool) -> Iterator[Progress]:
        device = source.side.backend.device
        progress = Progress(len(source.manifest.layers), device, streamed)

        def send() -> None:
            # On a stream of its own, packing does not queue behind the later layers' kernels.
            own_stream = None if device.type == "cpu" else torch.Stream(device)
            with self._closing_on_failure(), own_stream or contextlib.nullcontext(), torch.inference_mode():
                protocol.send(talk, source, progress)
                if own_stream is not None:
                    own_stream.synchronize()

        sent: Future[None] = Future()
        try:
            in_background(send, sent, "hal-send")
            try:
                yield progress
                progress.finish()
            except Exception:
                progress.abort()
                wait_for_any(sent)  # the receivers hear of the failure, and the channel goes on
                raise
            wait_for_any(sent)
        finally:
            if not sent.done():  # Ctrl-C does not wait for the peers, only until the source is no longer read
                sent.cancel()
                progress.abort()
                self.transport.close()
                wait_for_any(sent)
        sent.result()
