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
from typing import Any, Literal, TypeVar

import torch

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError, UnavailableError
from hal._core.waiting import in_background, wait_for_any
from hal.transfer._rows import new_bytes
from hal.transfer._transports import DeviceRoute, TransferError, Transport, Wait, lost

dist: Any = torch.distributed  # which names it has depends on how torch was built
_T = TypeVar("_T")
_DEVICE_GROUPS = {"cuda": "ProcessGroupNCCL", "xpu": "ProcessGroupXCCL"}
_CONTROL, _DATA, _NEVER_SENT = range(3)  # tags
_LONGEST_CONTROL = 1 << 30
_GRACE_SECONDS = 0.5  # for a call to end by itself, and give its own reason
_POLL_SECONDS = 0.01
_environment_lock = threading.Lock()
logger = logging.getLogger(__name__)


def connect(name: str, ranks: list[int], timeout: float, store: Any, rank: int | None) -> "DistributedTransport":
    """Joins the other ranks that use `name`. `store` and `rank` are by default those of `init_process_group`."""
    if not dist.is_available():
        raise UnavailableError("This build of torch lacks torch.distributed. Move snapshots as files instead.")
    if store is None and rank is None and dist.is_initialized():
        store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()  # noqa: SLF001, RUF100
        values.integer("Each rank", max(ranks), least=0, most=dist.get_world_size() - 1)
    if store is None or rank is None:
        raise HalError("Call torch.distributed.init_process_group first, or pass both store= and rank=.")
    if values.integer("rank", rank, least=0) not in ranks:
        raise HalError(f"Rank {rank} is neither a sender nor a receiver, so it must not make this Channel.")
    values.instance("store", store, dist.Store)
    return DistributedTransport(store, rank, ranks, name, timeout)


class DistributedTransport(Transport):
    """Control messages and host memory go over gloo, and device memory over the device's library."""

    def __init__(self, store: Any, rank: int, ranks: Sequence[int], name: str, timeout: float) -> None:
        self.rank, self._ranks, self._place = rank, list(ranks), list(ranks).index(rank)
        self._timeout = timedelta(seconds=timeout)
        self._groups: dict[str, Any] = {}
        self._closed: Future[None] = Future()
        self._store = self._call("the rank that hosts the store", lambda: self._meet(store, name))
        host_store = dist.PrefixStore("host", self._store)
        self._groups["host"] = self._call(
            "another rank", lambda: dist.ProcessGroupGloo(host_store, self._place, len(ranks), self._timeout)
        )

    def tell(self, peer: int, text: bytes) -> None:
        def tell() -> None:
            for data in (torch.tensor([len(text)], device="cpu"), torch.frombuffer(bytearray(text), dtype=torch.uint8)):
                self._group().send([data], self._ranks.index(peer), _CONTROL).wait(self._timeout)

        self._call(f"rank {peer}", tell)

    def hear(self, peer: int) -> bytes:
        def receive(data: torch.Tensor) -> torch.Tensor:
            self._group().recv([data], self._ranks.index(peer), _CONTROL).wait(self._timeout)
            return data

        def hear() -> bytes:
            size = int(receive(torch.zeros(1, dtype=torch.int64, device="cpu")))
            if not 0 < size <= _LONGEST_CONTROL:
                raise ValueError(f"it announced a description of {size} bytes")
            return receive(torch.empty(size, dtype=torch.uint8, device="cpu")).numpy().tobytes()

        return self._call(f"rank {peer}", hear)

    def buffer(self, number: int, nbytes: int, device: torch.device, direct: bool) -> torch.Tensor:
        return new_bytes(nbytes, device, on_device=direct).zero_()

    def send(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        return self._post("send", peer, data, direct)

    def receive(self, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        return self._post("recv", peer, data, direct)

    def signal(self, method: Literal["send", "recv"], peer: int, data: torch.Tensor) -> Wait:
        """Starts to move a few bytes on the host. Its wait starts no thread, and so does not see Ctrl-C."""
        with self._closing_on_faults(f"rank {peer}"):
            work = getattr(self._group(), method)([data], self._ranks.index(peer), _DATA)

        def wait() -> None:
            with self._closing_on_faults(f"rank {peer}"):
                work.wait(self._timeout)

        return wait

    def device_route(self, backend: Backend) -> DeviceRoute | None:
        device, group = backend.device, _DEVICE_GROUPS.get(backend.device.type)
        if group is None or not backend.capabilities.sends_from_device or not hasattr(dist, group):
            return None
        # Several vendors present as CUDA, and their libraries cannot talk to each other.
        vendor = "rocm" if torch.version.hip else "corex" if hasattr(torch, "corex") else device.type
        return DeviceRoute(f"{vendor} {group}", f"{socket.gethostname()} {_identity(device)}")

    def close(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self._closed.set_result(None)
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
                    raise TransferError("This channel was closed during the transfer. Make a new one on every rank.")
                return call.result(timeout=0)
        except BaseException:
            call.cancel()
            wait_for_any(call, seconds=_GRACE_SECONDS)  # a thread that leaves torch as Python exits aborts the process
            raise

    @contextlib.contextmanager
    def _closing_on_faults(self, peer: str) -> Iterator[None]:
        if self._closed.done():
            raise TransferError("This channel is closed. Make a new Channel on every rank.")
        try:
            yield
        except (RuntimeError, ValueError, OSError) as error:
            self.close()
            raise lost(peer, self._timeout.total_seconds(), error) from None
        except BaseException:
            self.close()
            raise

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

    def _group(self, device: torch.device | None = None) -> Any:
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

    def _post(self, method: str, peer: int, data: torch.Tensor, direct: bool) -> Wait:
        # The library orders its work after that of the current stream, which each thread has for itself.
        stream = contextlib.nullcontext() if data.is_cpu else torch.accelerator.current_stream(data.device)

        def post() -> Any:
            with stream:
                group = self._group(data.device if direct else None)
                return getattr(group, method)([data], self._ranks.index(peer), _DATA)

        def wait() -> None:
            with stream:
                work.wait(self._timeout)

        with self._closing_on_faults(f"rank {peer}"):
            # gloo only queues the message, but a device's library first connects to the peer.
            work = self._call(f"rank {peer}", post) if direct else post()
        return lambda: self._call(f"rank {peer}", wait)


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
