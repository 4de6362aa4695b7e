"""What a channel needs of a library that moves bytes between processes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._core.errors import HalError, summarise

Wait: TypeAlias = Callable[[], None]
"""Returns once a message has left its buffer, or has arrived in it."""
BUFFERS = 4  # for staging, so that the wire stays busy while one is packed or unpacked
READERS = 2  # over shared memory the reading thread makes the copy, so one alone cannot also store what it has read


class TransferError(HalError):
    """A peer died or stalled. The channel is closed; make a new one to go on."""


def lost(peer: str, timeout: float, error: BaseException) -> TransferError:
    return TransferError(
        f"The transfer lost {peer}, which died, gave up or was silent for {timeout:g} s ({summarise(error)}). "
        "Make a new Channel on every rank, and send the sequence again."
    )


class DeviceRoute(NamedTuple):
    """How a rank could send from its device's memory."""

    library: str
    device: str
    """Tells physical devices apart, across hosts."""


def can_send_directly(routes: Sequence[DeviceRoute | None]) -> bool:
    """Whether every rank has the same library, and a device of its own, which NCCL insists on."""
    known = [route for route in routes if route]
    return len({route.library for route in known}) == 1 and len({route.device for route in known}) == len(routes)


class Transport(ABC):
    """One rank's connections to the other ranks of a channel.

    Between two ranks, control messages arrive in the order in which they were sent, and so does data. Every wait ends
    within the time-out, and at once on Ctrl-C or `close`. A fault closes the transport and raises `TransferError`.
    """

    rank: int

    @abstractmethod
    def tell(self, peer: int, text: bytes) -> None:
        """Sends a control message, whose size the peer does not know."""

    @abstractmethod
    def hear(self, peer: int) -> bytes:
        """The peer's next control message."""

    @abstractmethod
    def buffer(self, number: int, nbytes: int, device: torch.device, direct: bool) -> torch.Tensor:
        """Staging buffer `number`, of at least `nbytes`, for a cache on `device`. It is on that device if `direct`."""

    @abstractmethod
    def send(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        """Starts to send uint8 `data`, which is the start of a staging buffer."""

    @abstractmethod
    def receive(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        """Starts to fill `data` with the peer's next message, which has the same size."""

    def serving(self) -> AbstractContextManager[None]:
        """A sender is within this for as long as its receivers may be taking data."""
        return contextlib.nullcontext()

    @abstractmethod
    def device_route(self, backend: Backend) -> DeviceRoute | None:
        """None if this transport reaches the backend's memory only through the host."""

    @abstractmethod
    def close(self) -> None:
        """Drops the connections, so that the peers' waits end too. Any thread may call it, and more than once."""


class Reads(NamedTuple):
    """Runs of bytes: the address of each at the peer, its address here, and its size."""

    theirs: np.ndarray
    ours: np.ndarray
    sizes: np.ndarray


class OneSidedTransport(Transport):
    """A transport over which a rank can read a peer's host memory. No read goes on once `close` has returned."""

    @abstractmethod
    def expose(self, tensors: Sequence[torch.Tensor]) -> bytes | None:
        """Lets reads start or end in these tensors, in place of the last ones. Returns a key, or None on failure."""

    @abstractmethod
    def add_remote(self, peer: int, key: bytes) -> None:
        """Takes the key to what a peer has exposed."""

    @abstractmethod
    def read(self, peer: int, reads: Reads, reader: int) -> None:
        """Returns once the bytes have arrived. Each of the `READERS` makes one read at a time, for any thread."""
