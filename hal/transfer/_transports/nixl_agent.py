"""A NIXL agent that any thread may use, and that is surely gone once it is closed."""

import contextlib
import importlib
import logging
import secrets
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from hal._core.errors import UnavailableError, summarise

_POLL_SECONDS = 0.0002
_GRACE_SECONDS = 0.2  # for a read to end before its agent does, as a peer over TCP is still answering it
logger = logging.getLogger(__name__)


class Agent:
    """Its calls raise OSError if NIXL fails or the agent is closed. `metadata` lets a peer read what it registered."""

    def __init__(self) -> None:
        self._agent: Any = None
        self._lock = threading.RLock()  # NIXL's agent serves one thread at a time
        self._one_read = threading.Lock()  # held for a whole read, unlike `_lock`, which `close` must get sooner
        self._registered: dict[tuple[int, int], tuple[Any, torch.UntypedStorage]] = {}
        self._peers: dict[int, tuple[bytes, bytes]] = {}  # by rank, its metadata and the name of its agent
        self._reading: Any = None
        self.metadata = b""
        try:
            nixl = importlib.import_module("nixl")
        except ImportError as error:
            raise UnavailableError(f"NIXL is missing ({summarise(error)}). Run `pip install 'nixl>=1.5'`.") from None
        try:
            # A progress thread would keep a core busy for as long as the channel is open.
            config = nixl.nixl_agent_config(enable_prog_thread=False)
            self._agent = nixl.nixl_agent(f"kv-hal-{secrets.token_hex(8)}", config)
        except Exception as error:
            raise UnavailableError(f"NIXL cannot start ({summarise(error)}). Check its UCX_* variables.") from None

    def register(self, tensors: Iterable[torch.Tensor]) -> None:
        """Makes the storages of these host tensors, and no others, the registered memory. It keeps them alive."""
        wanted = {(each.data_ptr(), each.nbytes()): each for each in (x.untyped_storage() for x in tensors)}
        with self._using():
            if wanted.keys() == self._registered.keys():
                return
            for region in self._registered.keys() - wanted.keys():
                self._agent.deregister_memory(self._registered.pop(region)[0])
            for region in wanted.keys() - self._registered.keys():
                self._registered[region] = self._agent.register_memory([(*region, 0, "")], "DRAM"), wanted[region]
            self.metadata = self._agent.get_agent_metadata()

    def meet(self, peer: int, metadata: bytes) -> None:
        """Learns which memory a peer has registered, in place of what it knew before."""
        with self._using():
            if peer in self._peers:
                known, name = self._peers[peer]
                if known == metadata:
                    return
                self._agent.remove_remote_agent(name.decode())
            self._peers[peer] = metadata, self._agent.add_remote_agent(metadata)

    def poll(self) -> None:
        """Without RDMA or shared memory, a peer's read goes on only while this is called."""
        with self._using():
            self._agent.get_new_notifs()

    def read(self, peer: int, theirs: np.ndarray, ours: np.ndarray, sizes: np.ndarray, timeout: float) -> None:
        """Copies `sizes` bytes from each of the peer's addresses to each of ours. Threads take turns."""
        lists = [np.stack([starts, sizes, np.zeros_like(sizes)], 1).astype(np.uint64) for starts in (ours, theirs)]
        with self._one_read:
            with self._using():
                if self._reading is not None:
                    raise OSError("an earlier read failed")
                descriptors = [self._agent.get_xfer_descs(each, "DRAM") for each in lists]
                self._reading = self._agent.initialize_xfer("READ", *descriptors, self._peers[peer][1])
                state = self._agent.transfer(self._reading)
            if state == "PROC":
                state = self._wait(timeout)
            if state != "DONE":
                raise OSError("the read timed out" if state == "PROC" else "the read failed")
            with self._using():
                self._reading.release()
                self._reading = None

    def close(self) -> None:
        """No read goes on after this. It gives up the registered memory last, so NIXL never touches freed memory."""
        with self._lock:
            if self._reading is not None:
                try:
                    try:
                        self._wait(_GRACE_SECONDS)
                    finally:
                        self._reading.release()
                except Exception as error:  # NIXL may be unable to cancel it; it then ends with the agent
                    logger.debug("A read outlasted its channel: %s", summarise(error))
            self._reading = self._agent = None
            self._registered = {}

    __del__ = close

    def _wait(self, seconds: float) -> str:
        """The state of the read once it has ended, or after so long."""
        deadline, state = time.monotonic() + seconds, "PROC"
        while state == "PROC" and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            with self._using():
                state = self._agent.check_xfer_state(self._reading)
        return state

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            if self._agent is None:
                raise OSError("the channel was closed")
            try:
                yield
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # or they would keep the agent alive past `close`
                if not isinstance(error, Exception):  # NIXL's errors have no base class of their own
                    raise
                raise OSError(summarise(error)) from None
