"""The transport over NIXL: a receiver reads each message straight from the sender's staging buffer.

NIXL leaves it to its users to exchange addresses. Those and the notes go over another transport, which also notices a
lost peer.
"""

import contextlib
import importlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from hal._backend.backend import Backend
from hal._core.errors import HalError, UnavailableError, summarise
from hal.transfer._messages import BUFFERS
from hal.transfer._rows import CPU, new_bytes
from hal.transfer._transport import DeviceRoute, TransferError, Transport, Wait, lost
from hal.transfer._waiting import in_background, wait_for_any

_LEAST_BUFFER_BYTES = 1 << 20  # a message holds at least one token, however small staging_bytes is
_POLL_SECONDS = 0.0002


def new_agent() -> Any:
    """It has no progress thread, which would keep a core busy for as long as the channel is open."""
    try:
        nixl = importlib.import_module("nixl")
    except ImportError as error:
        raise UnavailableError(f"NIXL is missing ({summarise(error)}). Run `pip install '.[nixl]'`.") from None
    try:
        agent = nixl.nixl_agent(f"kv-hal-{secrets.token_hex(8)}", nixl.nixl_agent_config(enable_prog_thread=False))
    except Exception as error:
        raise UnavailableError(f"NIXL cannot start ({summarise(error)}). Check its UCX_* variables.") from None
    return agent


class NixlTransport(Transport):
    """All data goes through host memory, which is registered once. `peers` are the ranks at the other end."""

    def __init__(self, agent: Any, notes: Transport, peers: Sequence[int], staging_bytes: int, timeout: float) -> None:
        self.rank, self._notes, self._timeout = notes.rank, notes, timeout
        self._agent, self._lock = agent, threading.RLock()  # an agent serves one thread at a time
        self._reading: Any = None
        self._worker = ThreadPoolExecutor(1, "hal-nixl")
        self._names: dict[int, bytes] = {}
        try:
            buffer_bytes = max(staging_bytes // BUFFERS, _LEAST_BUFFER_BYTES)
            memory = new_bytes(BUFFERS * buffer_bytes, _device_in_use()).zero_()
            self._buffers: Sequence[torch.Tensor] = memory.split(buffer_bytes)
            with self._using(self.rank):
                agent.register_memory(memory)
                metadata = agent.get_agent_metadata()
            for peer in peers:
                self._introduce(peer, metadata)
        except BaseException:
            self.close()
            raise

    def tell(self, peer: int, note: bytes) -> None:
        self._notes.tell(peer, note)

    def hear(self, peer: int) -> bytes:
        return self._notes.hear(peer)

    def buffer(self, number: int, nbytes: int, device: torch.device, direct: bool) -> torch.Tensor:
        if nbytes > len(self._buffers[number]):
            raise HalError(f"One token of one layer takes {nbytes:,} bytes. Set staging_bytes to {BUFFERS} times that.")
        return self._buffers[number]

    def send(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        told = self._notes.send(peer, torch.tensor([data.data_ptr()], device=CPU).view(torch.uint8), direct=False)
        answered = self._notes.receive(peer, torch.zeros(1, dtype=torch.uint8, device=CPU), direct=False)
        read: Future[object] = Future()
        in_background(lambda: (told(), answered()), read, "hal-nixl-answer")
        return self._in_turn(lambda: self._serve(peer, read))

    def receive(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        address = torch.zeros(1, dtype=torch.int64, device=CPU)
        told = self._notes.receive(peer, address.view(torch.uint8), direct=False)

        def fetch() -> None:
            told()
            self._read(peer, int(address), data)
            self._notes.send(peer, torch.ones(1, dtype=torch.uint8, device=CPU), direct=False)()

        return self._in_turn(fetch)

    def device_route(self, backend: Backend) -> DeviceRoute | None:
        return None

    def close(self) -> None:
        """The buffers outlive the agent, so that nothing can read or write memory that has been freed."""
        self._notes.close()
        with self._lock:
            agent, reading, self._agent, self._reading = self._agent, self._reading, None, None
            if reading is not None:
                with contextlib.suppress(Exception):  # NIXL may be unable to cancel it; it then ends with the agent
                    agent.release_xfer_handle(reading)

    def __del__(self) -> None:
        self._agent = None  # before the buffers

    def _in_turn(self, work: Callable[[], None]) -> Wait:
        """One thread takes the messages in order, while the caller packs or unpacks others."""
        done = self._worker.submit(work)

        def wait() -> None:
            wait_for_any(done)
            done.result()

        return wait

    def _introduce(self, peer: int, metadata: bytes) -> None:
        """The lower rank speaks first. Every rank takes its peers in ascending order, so none waits in a circle."""
        if self.rank < peer:
            self.tell(peer, metadata)
        theirs = self.hear(peer)
        if self.rank > peer:
            self.tell(peer, metadata)
        with self._using(peer) as agent:
            self._names[peer] = agent.add_remote_agent(theirs)

    def _serve(self, peer: int, read: Future[object]) -> None:
        """Without RDMA or shared memory, a peer's read goes on only while this agent is polled."""
        while not read.done():
            with self._using(peer) as agent:
                agent.get_new_notifs()
            time.sleep(_POLL_SECONDS)
        read.result()

    def _read(self, peer: int, address: int, data: torch.Tensor) -> None:
        deadline = time.monotonic() + self._timeout
        with self._using(peer) as agent:
            ours, theirs = agent.get_xfer_descs(data), agent.get_xfer_descs([(address, len(data), 0)], "DRAM")
            self._reading = agent.initialize_xfer("READ", ours, theirs, self._names[peer])
            state = agent.transfer(self._reading)
        while state == "PROC" and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            with self._using(peer) as agent:
                state = agent.check_xfer_state(self._reading)
        with self._using(peer) as agent:
            if state != "DONE":
                raise OSError("the read timed out" if state == "PROC" else "the read failed")
            reading, self._reading = self._reading, None
            agent.release_xfer_handle(reading)

    @contextlib.contextmanager
    def _using(self, peer: int) -> Iterator[Any]:
        with self._lock:
            if self._agent is None:
                raise TransferError("This channel is closed. Make a new Channel on every rank.")
            try:
                yield self._agent
            except Exception as error:  # NIXL's errors have no base class of their own
                self.close()
                raise lost(f"rank {peer}", self._timeout, error) from None


def _device_in_use() -> torch.device:
    """The accelerator that the buffers are pinned for, if this process has started one."""
    accelerator = torch.accelerator.current_accelerator()
    started = getattr(torch.get_device_module(accelerator or CPU), "is_initialized", bool)
    return accelerator if accelerator is not None and started() else CPU
