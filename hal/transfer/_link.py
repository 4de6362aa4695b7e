"""The connections of a channel: process groups of its own, so that a fault here spares the engine's groups."""

import contextlib
import json
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError, summarise

dist: Any = torch.distributed  # which names it has depends on how torch was built
_DEVICE_GROUPS = {"cuda": "ProcessGroupNCCL", "xpu": "ProcessGroupXCCL"}
_NOTES, _DATA, _NEVER_SENT = range(3)  # tags
_LONGEST_NOTE = 1 << 30


class TransferError(HalError):
    """A peer died or stalled. The channel is closed; make a new one to go on."""


def device_library(backend: Backend) -> list[str] | None:
    """The library that could send from the backend's memory, and the physical device. None is through the host."""
    device, group = backend.device, _DEVICE_GROUPS.get(backend.device.type)
    if group is None or not backend.capabilities.sends_from_device or not hasattr(dist, group):
        return None
    # Several vendors present as CUDA, and their libraries cannot talk to each other.
    vendor = "rocm" if torch.version.hip else "corex" if hasattr(torch, "corex") else device.type
    return [f"{vendor} {group}", f"{socket.gethostname()} {_identity(device)}"]


def _identity(device: torch.device) -> object:
    return getattr(getattr(torch, device.type).get_device_properties(device), "uuid", device.index)


def can_send_directly(libraries: Sequence[Sequence[str] | None]) -> bool:
    """Every rank has the same library, and a device of its own, which NCCL insists on."""
    known = [library for library in libraries if library]
    return len({name for name, _ in known}) == 1 and len({device for _, device in known}) == len(libraries)


class Link:
    """Ranks are the caller's. Every wait ends within the time-out, and any fault closes the link."""

    def __init__(self, store: Any, rank: int, ranks: Sequence[int], name: str, timeout: float) -> None:
        values.instance("store", store, dist.Store)
        self._ranks, self._place = list(ranks), list(ranks).index(rank)
        self._timeout, self._groups = timedelta(seconds=timeout), dict[str, Any]()
        self.closed = False
        with self._guard("another rank"):
            self._store = self._meet(store, name)
            host_store = dist.PrefixStore("host", self._store)
            self._groups["host"] = dist.ProcessGroupGloo(host_store, self._place, len(ranks), self._timeout)

    def _meet(self, store: Any, name: str) -> Any:
        """Each rank's nth channel of a name meets the others' nth. An attempt that nobody joined does not count."""
        counter = f"{name}/made by {self._place}"
        shared = dist.PrefixStore(f"{name}/{store.add(counter, 1)}", store)
        keys = [f"rank {rank}" for rank in self._ranks]
        shared.set(keys[self._place], "here")
        try:
            shared.wait(keys, self._timeout)
        except RuntimeError:
            absent = ", ".join(key for key in keys if not shared.check([key])) or "a rank"
            shared.delete_key(keys[self._place])
            store.add(counter, -1)
            raise TransferError(
                f"In {self._timeout.total_seconds():g} s, {absent} did not join. "
                "Every rank must make a Channel with the same senders and receivers."
            ) from None
        return shared

    @contextlib.contextmanager
    def _guard(self, peer: str) -> Iterator[None]:
        if self.closed:
            raise TransferError("This channel is closed. Make a new Channel on every rank.")
        try:
            yield
        except (RuntimeError, ValueError, OSError) as error:
            self.close()
            raise TransferError(
                f"The transfer lost {peer}, which died, gave up or was silent for {self._timeout.total_seconds():g} s "
                f"({summarise(error)}). Make a new Channel on every rank, and send the sequence again."
            ) from None

    def close(self) -> None:
        self.closed = True
        groups, self._groups = self._groups, {}
        for name, group in groups.items():
            with contextlib.suppress(RuntimeError):
                if name != "host":
                    group.abort()
                    continue
                # gloo has no call for this, but a wait that times out shuts every socket, and so tells the peers.
                group.recv_anysource([torch.empty(1)], _NEVER_SENT).wait(timedelta(milliseconds=1))

    def _group(self, device: torch.device, direct: bool) -> Any:
        name = str(device) if direct else "host"
        if name not in self._groups:
            make = getattr(dist, _DEVICE_GROUPS[device.type])
            store = dist.PrefixStore(f"device {len(self._groups)}", self._store)
            self._groups[name] = make(store, self._place, len(self._ranks))
        return self._groups[name]

    def post(self, sends: bool, peer: int, data: torch.Tensor, direct: bool = False, tag: int = _DATA) -> Any:
        """Starts to send or receive bytes. Between two ranks, they arrive in the order in which they were posted."""
        with self._guard(f"rank {peer}"):
            group = self._group(data.device, direct)
            return (group.send if sends else group.recv)([data], self._ranks.index(peer), tag)

    def wait(self, peer: int, work: Any) -> None:
        with self._guard(f"rank {peer}"):
            work.wait(self._timeout)

    def tell(self, peers: Sequence[int], note: dict[str, Any], each: Sequence[dict[str, Any]] = ()) -> None:
        """Sends `note` as JSON to every peer, with what `each` adds for that peer."""
        for place, peer in enumerate(peers):
            text = bytearray(json.dumps(note | each[place] if each else note).encode())
            for data in (torch.tensor([len(text)], device="cpu"), torch.frombuffer(text, dtype=torch.uint8)):
                self.wait(peer, self.post(True, peer, data, tag=_NOTES))

    def hear(self, peers: Sequence[int]) -> list[dict[str, Any]]:
        notes = []
        for peer in peers:
            size = torch.zeros(1, dtype=torch.int64, device="cpu")
            self.wait(peer, self.post(False, peer, size, tag=_NOTES))
            with self._guard(f"rank {peer}"):
                if not 0 < int(size) <= _LONGEST_NOTE:
                    raise ValueError(f"it announced a description of {int(size)} bytes")
                text = torch.empty(int(size), dtype=torch.uint8, device="cpu")
                self.wait(peer, self.post(False, peer, text, tag=_NOTES))
                notes.append(json.loads(text.numpy().tobytes()))
        return notes
