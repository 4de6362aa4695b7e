"""The transport over torch.distributed. It has process groups of its own, so that a fault spares the engine's."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError, UnavailableError, summarise
from hal._core.waiting import in_background, wait_for_any
from hal.transfer._rows.packed import new_bytes

Wait = Callable[[], None]
"""Returns once a message has left its buffer, or has arrived in it."""
BUFFERS = 4  # for staging, so that the wire stays busy while one is packed or unpacked
dist: Any = torch.distributed  # which names it has depends on how torch was built
_T = TypeVar("_T")
_DEVICE_GROUPS = {"cuda": "ProcessGroupNCCL", "xpu": "ProcessGroupXCCL"}
_CONTROL, _DATA, _NEVER_SENT = range(3)  # tags
_LONGEST_CONTROL = 1 << 30
_GRACE_SECONDS = 0.5  # for a call to end by itself, and give its own reason
_POLL_SECONDS = 0.01
_environment_lock = threading.Lock()
logger = logging.getLogger(__name__)


class TransferError(HalError):
    """A peer died or stalled. The channel is closed; make a new one to go on."""


class DeviceRoute(NamedTuple):
    """How a rank could send from its device's memory."""

    library: str
    device: str
    """Tells physical devices apart, across hosts."""


def can_send_directly(routes: Sequence[DeviceRoute | None]) -> bool:
    """Whether every rank has the same library, and a device of its own, which NCCL insists on."""
    known = [route for route in routes if route]
    return len({route.library for route in known}) == 1 and len({route.device for route in known}) == len(routes)


class Transport:
    """One rank's connections and staging buffers. The arguments are those of `Channel`.

    Control messages and host memory go over gloo, and device memory over the device's library. Another library's
    transport is a subclass, which replaces the methods for data.

    Between two ranks, control messages arrive in the order in which they were sent, and so does data. Every wait ends
    within the time-out, and at once on Ctrl-C or `close`. A fault closes the transport and raises `TransferError`.
    """

    _NAME = "kv-hal/{senders} to {receivers}"  # under which the ranks meet

    def __init__(
        self, senders: list[int], receivers: list[int], staging_bytes: int, timeout: float, store: Any, rank: int | None
    ) -> None:
        self._ranks = [*senders, *receivers]
        store, self.rank = _store_and_rank(self._ranks, store, rank)
        self.sends, self._place = self.rank in senders, self._ranks.index(self.rank)
        self.peers, self.message_bytes = receivers if self.sends else senders, staging_bytes // BUFFERS
        self._timeout = timedelta(seconds=timeout)
        self._buffers: dict[int, torch.Tensor] = {}
        self._buffers_for: tuple[torch.device, bool] | None = None
        self._groups: dict[str, Any] = {}
        self._closed: Future[str] = Future()  # with the reason
        name = self._NAME.format(senders=senders, receivers=receivers)
        self._store = self._call("the rank that hosts the store", partial(self._meet, store, name))
        arguments = dist.PrefixStore("host", self._store), self._place, len(self._ranks), self._timeout
        self._groups["host"] = self._call("another rank", partial(dist.ProcessGroupGloo, *arguments))

    # Control messages, whose size the peer does not know.

    def tell(self, peer: int, text: bytes) -> None:
        def tell() -> None:
            for data in (torch.tensor([len(text)], device="cpu"), torch.frombuffer(bytearray(text), dtype=torch.uint8)):
                self._post("send", peer, data, tag=_CONTROL)()

        self._call(f"rank {peer}", tell)

    def hear(self, peer: int) -> bytes:
        def hear() -> bytes:
            self._post("recv", peer, size := torch.zeros(1, dtype=torch.int64, device="cpu"), tag=_CONTROL)()
            if not 0 < size <= _LONGEST_CONTROL:
                raise ValueError(f"it announced a description of {int(size)} bytes")
            self._post("recv", peer, text := torch.empty(int(size), dtype=torch.uint8, device="cpu"), tag=_CONTROL)()
            return text.numpy().tobytes()

        return self._call(f"rank {peer}", hear)

    # Data.

    def buffer(self, number: int, nbytes: int, device: torch.device, direct: bool) -> torch.Tensor:
        """uint8 [nbytes], the start of a staging buffer for a cache on `device`. It is on that device if `direct`."""
        if self._buffers_for != (device, direct):
            self._buffers, self._buffers_for = {}, (device, direct)
        if number not in self._buffers or len(self._buffers[number]) < nbytes:
            self._buffers[number] = new_bytes(nbytes, device, on_device=direct).zero_()
        return self._buffers[number][:nbytes]

    def send(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        """Starts to send what `buffer` gave."""
        return partial(self._call, f"rank {peer}", self._post("send", peer, data, direct))

    def receive(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        """Starts to fill `data` with the peer's next message, which has the same size."""
        return partial(self._call, f"rank {peer}", self._post("recv", peer, data, direct))

    def serving(self) -> contextlib.AbstractContextManager[None]:
        """A sender is within this for as long as its receivers may be taking data."""
        return contextlib.nullcontext()

    def device_route(self, backend: Backend) -> DeviceRoute | None:
        """None if this transport reaches the backend's memory only through the host."""
        device, group = backend.device, _DEVICE_GROUPS.get(backend.device.type)
        if group is None or not backend.capabilities.sends_from_device or not hasattr(dist, group):
            return None
        # Several vendors present as CUDA, and their libraries cannot talk to each other.
        vendor = "rocm" if torch.version.hip else "corex" if hasattr(torch, "corex") else device.type
        return DeviceRoute(f"{vendor} {group}", f"{socket.gethostname()} {_identity(device)}")

    def close(self) -> None:
        """Drops the connections, so that the peers' waits end too. Any thread may call it, and more than once."""
        self._mark_closed("This channel is closed. Make a new Channel on every rank.")
        groups, self._groups = self._groups, {}
        for name, group in groups.items():
            try:
                if name == "host":
                    # gloo has no call for this, but a wait that times out shuts every socket, and so tells the peers.
                    group.recv_anysource([torch.empty(1)], _NEVER_SENT).wait(timedelta(milliseconds=1))
                else:
                    group.abort()
            except RuntimeError as error:
                logger.debug("The channel's %s group closed: %s", name, str(error))

    def _call(self, peer: str, blocking: Callable[[], _T]) -> _T:
        """Every call that may block goes through here. Some have no time-out, and none of them sees Ctrl-C."""
        call = Future[_T]()
        try:
            with self._closing_on_faults(peer):
                in_background(blocking, call, "hal-transport")
                wait_for_any(call, self._closed, seconds=self._timeout.total_seconds() + _GRACE_SECONDS)
                if self._closed.done():
                    raise TransferError(self._closed.result())
                return call.result(timeout=0)
        except BaseException:
            call.cancel()
            wait_for_any(call, seconds=_GRACE_SECONDS)  # a thread that leaves torch as Python exits aborts the process
            raise

    @contextlib.contextmanager
    def _closing_on_faults(self, peer: str) -> Iterator[None]:
        if self._closed.done():
            raise TransferError(self._closed.result())
        try:
            yield
        except (RuntimeError, ValueError, OSError) as error:
            self._mark_closed(
                f"The transfer lost {peer}, which died, gave up or was silent for {self._timeout.total_seconds():g} s "
                f"({summarise(error)}). Its channel is closed. Make a new one on every rank, and send it again."
            )
            self.close()
            raise TransferError(self._closed.result()) from None
        except BaseException:
            self.close()
            raise

    def _mark_closed(self, reason: str) -> None:
        logger.debug("%s", reason)
        with contextlib.suppress(InvalidStateError):  # the first reason stays, as closing fails the other threads too
            self._closed.set_result(reason)

    def _meet(self, store: Any, name: str) -> Any:
        """Each rank's nth channel of a name meets the others' nth. An attempt that nobody joined does not count."""
        deadline = time.monotonic() + self._timeout.total_seconds()
        counter = f"{name}/made by {self._place}"
        shared = dist.PrefixStore(f"{name}/{store.add(counter, 1)}", store)
        keys = [f"rank {rank}" for rank in self._ranks]
        shared.set(keys[self._place], "here")
        while not self._closed.done() and time.monotonic() < deadline:
            if shared.check(keys):  # `wait` would keep the store from its other users, and could not be ended
                return shared
            time.sleep(_POLL_SECONDS)
        absent = ", ".join(key for key in keys if not shared.check([key])) or "a rank"
        shared.delete_key(keys[self._place])
        store.add(counter, -1)
        raise TransferError(
            f"In {self._timeout.total_seconds():g} s, {absent} did not join. "
            "Every rank must make a Channel with the same senders, receivers and transport."
        )

    def _group(self, device: torch.device | None) -> Any:
        """The host's group, or a device's, which is made on its first use."""
        groups = self._groups
        if not groups:
            raise OSError("the channel was closed")
        name = "host" if device is None else str(device)
        if device is not None and name not in groups:
            library = _DEVICE_GROUPS[device.type]
            arguments = dist.PrefixStore(f"device {len(groups)}", self._store), self._place, len(self._ranks)
            if library == "ProcessGroupNCCL":
                with _without_watchdog():
                    groups[name] = dist.ProcessGroupNCCL(*arguments, self._timeout)
            else:
                groups[name] = getattr(dist, library)(*arguments)
        return groups[name]

    def _post(self, method: str, peer: int, data: torch.Tensor, direct: bool = False, tag: int = _DATA) -> Wait:
        """Starts a "send" or a "recv". Its wait starts no thread, and so does not see Ctrl-C."""
        # The library orders its work after that of the current stream, which each thread has for itself.
        stream = contextlib.nullcontext() if data.is_cpu else torch.accelerator.current_stream(data.device)

        def post() -> Any:
            with stream:
                group = self._group(data.device if direct else None)
                return getattr(group, method)([data], self._ranks.index(peer), tag)

        def wait() -> None:
            with self._closing_on_faults(f"rank {peer}"), stream:
                work.wait(self._timeout)

        with self._closing_on_faults(f"rank {peer}"):
            # gloo only queues the message, but a device's library first connects to the peer.
            work = self._call(f"rank {peer}", post) if direct else post()
        return wait


def _store_and_rank(ranks: list[int], store: Any, rank: int | None) -> tuple[Any, int]:
    """By default they are those of `init_process_group`."""
    if not dist.is_available():
        raise UnavailableError("This build of torch lacks torch.distributed. Move snapshots as files instead.")
    if store is None and rank is None and dist.is_initialized():
        store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()  # noqa: SLF001, RUF100
        values.integer("Each rank", max(ranks), least=0, most=dist.get_world_size() - 1)
    if store is None or rank is None:
        raise HalError("Call torch.distributed.init_process_group first, or pass both store= and rank=.")
    if values.integer("rank", rank, least=0) not in ranks:
        raise HalError(f"Rank {rank} is neither a sender nor a receiver, so it must not make this Channel.")
    return values.instance("store", store, dist.Store), rank


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """NCCL's watchdog ends the process when a peer is lost. A group that is made under this variable has none."""
    name = "TORCH_NCCL_BLOCKING_WAIT"
    with _environment_lock:
        earlier, os.environ[name] = os.environ.get(name), "1"
        try:
            yield
        finally:
            if earlier is None:
                del os.environ[name]
            else:
                os.environ[name] = earlier


def _identity(device: torch.device) -> object:
    return getattr(getattr(torch, device.type).get_device_properties(device), "uuid", device.index)
