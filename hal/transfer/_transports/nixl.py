"""The transport over NIXL: a receiver reads from the sender's staging buffers, or from the sender's own blocks.

NIXL leaves it to its users to exchange addresses. Those and the control messages go over torch.distributed, which also
notices a lost peer.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._core import memory
from hal._core.arithmetic import round_up
from hal._core.errors import HalError
from hal._core.waiting import wait_for_any
from hal.transfer._rows.packed import ALIGNMENT, CPU, new_bytes
from hal.transfer._transports.distributed import BUFFERS, DeviceRoute, Transport, Wait
from hal.transfer._transports.nixl_agent import Agent

READERS = 2  # over shared memory the reading thread makes the copy, so one alone cannot also store what it has read
_LEAST_BUFFER_BYTES = 1 << 20  # a message holds at least one token, however small staging_bytes is
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0001, 0.002
_IDLE_POLL_SECONDS = 0.00005  # a poll that takes longer has served a read
_HELD_UP_SECONDS = 0.2
logger = logging.getLogger(__name__)


class Reads(NamedTuple):
    """Runs of bytes: the address of each at the peer, its address here, and its size."""

    theirs: np.ndarray
    ours: np.ndarray
    sizes: np.ndarray


class NixlTransport(Transport):
    """All data goes through host memory, and no read goes on once `close` has returned.

    A sender has one agent, and a receiver has one for each of its readers.
    """

    _NAME = "kv-hal/{senders} to {receivers} by nixl"

    def __init__(self, *arguments: Any) -> None:
        self._agents = [Agent()]  # first, so that a missing NIXL is reported without waiting for the peers
        super().__init__(*arguments)
        self._worker = ThreadPoolExecutor(1, "hal-nixl")
        try:
            self._agents += [Agent() for _ in range(1, 1 if self.sends else READERS)]
            buffer_bytes = max(round_up(self.message_bytes, ALIGNMENT), _LEAST_BUFFER_BYTES)
            self._buffers = dict(enumerate(_staging_memory(BUFFERS * buffer_bytes).split(buffer_bytes)))
            with self._closing_on_faults(f"rank {self.rank}"):
                self._register([])
            for peer in self.peers:
                self._introduce(peer)
        except BaseException:
            self.close()
            raise

    def buffer(self, number: int, nbytes: int, device: torch.device, direct: bool) -> torch.Tensor:
        if nbytes > len(self._buffers[number]):
            raise HalError(f"One token of one layer takes {nbytes:,} bytes. Set staging_bytes to {BUFFERS} times that.")
        return self._buffers[number][:nbytes]

    def send(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        """Its wait does not see Ctrl-C, which is safe because a sender has a thread of its own."""
        told = self._post("send", peer, torch.tensor([data.data_ptr()], device=CPU))
        answered = self._post("recv", peer, torch.zeros(1, dtype=torch.uint8, device=CPU))

        def wait() -> None:
            told()
            answered()

        return wait

    def receive(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        address = torch.zeros(1, dtype=torch.int64, device=CPU)
        told = self._post("recv", peer, address)

        def fetch() -> None:
            told()
            if len(data):
                self.read(peer, Reads(address.numpy(), np.array([data.data_ptr()]), np.array([len(data)])), 0)
            self._post("send", peer, torch.ones(1, dtype=torch.uint8, device=CPU))()

        done = self._worker.submit(fetch)  # one thread takes the messages in order, while the caller unpacks others

        def wait() -> None:
            wait_for_any(done)
            done.result()

        return wait

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        over = threading.Event()
        try:
            self._worker.submit(self._serve, over)
            yield
        finally:
            over.set()

    def expose(self, tensors: Sequence[torch.Tensor]) -> bytes | None:
        """Lets reads start or end in these tensors, in place of the last ones. Returns a key, or None on failure."""
        try:
            self._register(tensors)
        except OSError as error:  # as when the system limits how much memory may be locked
            logger.info("NIXL cannot register a cache (%s), so its rows go through buffers.", str(error))
            with self._closing_on_faults(f"rank {self.rank}"):
                self._register([])
            return None
        return self._agents[0].metadata

    def add_remote(self, peer: int, key: bytes) -> None:
        """Takes the key to what a peer has exposed."""
        with self._closing_on_faults(f"rank {peer}"):
            for agent in self._agents:
                agent.meet(peer, key)

    def read(self, peer: int, reads: Reads, reader: int) -> None:
        """Returns once the bytes have arrived. Each of the `READERS` makes one read at a time, for any thread."""
        with self._closing_on_faults(f"rank {peer}"):
            self._agents[reader].read(peer, *reads, self._timeout.total_seconds())

    def device_route(self, backend: Backend) -> DeviceRoute | None:
        return None

    def close(self) -> None:
        for agent in self._agents:
            agent.close()
        super().close()

    def _register(self, tensors: Sequence[torch.Tensor]) -> None:
        for agent in self._agents:
            agent.register([*self._buffers.values(), *tensors])

    def _introduce(self, peer: int) -> None:
        """The lower rank speaks first. Every rank takes its peers in ascending order, so none waits in a circle."""
        if self.rank < peer:
            self.tell(peer, self._agents[0].metadata)
        theirs = self.hear(peer)
        if self.rank > peer:
            self.tell(peer, self._agents[0].metadata)
        self.add_remote(peer, theirs)

    def _serve(self, over: threading.Event) -> None:
        """Polls the agent, and less often where the peers' reads turn out not to need that."""
        pause, last_awake = _SHORTEST_PAUSE_SECONDS, time.monotonic()
        while not over.wait(pause):
            # Over TCP, UCX aborts the process if it answers a reader that has gone. A reader may have given up while
            # this process was held up, so torch.distributed first gets time to notice that.
            if time.monotonic() - last_awake > _HELD_UP_SECONDS and over.wait(_HELD_UP_SECONDS):
                return
            start, last_awake = time.thread_time(), time.monotonic()
            with self._closing_on_faults(f"rank {self.rank}"):
                self._agents[0].poll()
            served = time.thread_time() - start > _IDLE_POLL_SECONDS
            pause = _SHORTEST_PAUSE_SECONDS if served else min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _staging_memory(nbytes: int) -> torch.Tensor:
    """Pinned if this process has started an accelerator, and otherwise in huge pages, which NIXL reads faster."""
    accelerator = torch.accelerator.current_accelerator()
    started = getattr(torch.get_device_module(accelerator or CPU), "is_initialized", bool)
    if accelerator is not None and started():
        return new_bytes(nbytes, accelerator).zero_()
    return memory.zeros((nbytes,), torch.uint8, CPU)
