"""Keyed records in a storage backend: checksummed, read within a time-out, and written in the background."""

import atexit
import contextlib
import logging
import threading
import time
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from hashlib import sha256
from typing import TypeVar

import numpy as np

from hal._core import values
from hal._core.errors import HalError, summarise
from hal._core.waiting import in_background, wait_for_any
from hal._store.backend import open_backend

CHECKSUM_BYTES = 32
NAMES_A_QUESTION = 256
QUEUE_BYTES = 256 << 20
_PAUSE_SECONDS = 10.0
_TOUCHES_A_JOB = 1024
_T = TypeVar("_T")
_all: "weakref.WeakSet[Records]" = weakref.WeakSet()
logger = logging.getLogger(__name__)


def checked_timeout(timeout: float) -> float:
    if not 0.001 <= values.real("store_timeout", timeout) <= 1e6:
        raise HalError(f"store_timeout must be from 0.001 to 1e6 seconds, not {timeout}.")
    return timeout


def checksum(name: str, record: np.ndarray) -> bytes:
    """Covers the name too, so that one record cannot pass for another."""
    digest = sha256(name.encode())
    digest.update(record[CHECKSUM_BYTES:].data)
    return digest.digest()


class Records:
    """Every call of the backend goes through here. After a time-out it rests, so that each call does not wait again.

    One thread runs the queued jobs in order, for as long as there are any. A job that fails is dropped.
    staging_bytes: further memory for the queue. While the queue leaves it, it keeps the records that were read last.
    """

    def __init__(self, place: object, limit: int | str | None, timeout: float, staging_bytes: int = 0) -> None:
        self._backend, self._timeout = open_backend(place, limit, checked_timeout(timeout)), timeout
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._warned: set[str] = set()
        self._last_progress = self._rests_until = 0.0
        self._staged: OrderedDict[str, np.ndarray] = OrderedDict()
        self._staging_bytes, self._staged_bytes, self._queued, self.bytes_written = staging_bytes, 0, 0, 0
        _all.add(self)

    # Trouble.

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rests_until

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Reports an error in place of raising it, because a store can only save time."""
        try:
            yield
        except TimeoutError:
            self._rests_until = time.monotonic() + _PAUSE_SECONDS
            self._report("failure", f"did not answer within {self._timeout:g} s")
        except Exception as error:
            self._report("failure", f"failed ({summarise(error)})")

    def report_damage(self) -> None:
        self._report("damage", "has a damaged record, which will be written again")

    def _report(self, kind: str, what: str) -> None:
        message = f"The prefix store at {self._backend.description} {what}."
        logger.info("%s", message)
        if kind not in self._warned:
            self._warned.add(kind)
            with contextlib.suppress(RuntimeWarning):  # even where warnings are errors, this must fail no step
                warnings.warn(f"{message} Prefixes that it cannot supply are computed.", RuntimeWarning, stacklevel=2)

    # Reading.

    def members(self, group: str, most: int) -> list[bytes]:
        return self._start(partial(self._backend.members, group, most))()

    def has(self, names: list[str]) -> list[bool]:
        questions = (names[at : at + NAMES_A_QUESTION] for at in range(0, len(names), NAMES_A_QUESTION))
        return [present for some in questions for present in self._start(partial(self._backend.has, some))()]

    def start_read(self, names: list[str], into: np.ndarray) -> Callable[[], list[bool | None]]:
        """Starts to fill uint8 [names, bytes]. The wait that it returns says which are whole, or None if gone."""

        def read() -> list[bool | None]:
            sizes = self._backend.read(names, into)
            return [
                None if size is None else size == len(row) and checksum(name, row) == row[:CHECKSUM_BYTES].tobytes()
                for name, size, row in zip(names, sizes, into, strict=True)
            ]

        def wait_and_stage() -> list[bool | None]:
            for name, row, whole in zip(names, into, found := wait(), strict=True):
                if whole and self._staging_bytes and name not in self._staged:
                    self._staged[name], self._staged_bytes = row.copy(), self._staged_bytes + len(row)
                    self._trim_staged()
            return found

        if all(name in self._staged for name in names):
            for name, row in zip(names, into, strict=True):
                row[:] = self._staged[name]
                self._staged.move_to_end(name)
            return lambda: [True] * len(names)
        wait = self._start(read)
        return wait_and_stage

    def _trim_staged(self) -> None:
        while self._staged and self._staged_bytes + max(0, self._queued - QUEUE_BYTES) > self._staging_bytes:
            self._staged_bytes -= len(self._staged.popitem(last=False)[1])

    def _start(self, call: Callable[[], _T]) -> Callable[[], _T]:
        def wait() -> _T:
            wait_for_any(future, seconds=self._timeout)
            return future.result(0)

        future = Future[_T]()
        in_background(call, future, "hal-store-read")
        return wait

    # Writing.

    @property
    def has_room(self) -> bool:
        return self._queued < QUEUE_BYTES + self._staging_bytes

    def write(self, group: str, member: bytes, names: list[str], records: np.ndarray) -> None:
        """Queues uint8 [names, bytes], which start with room for their checksums. The first is kept longest."""

        def write() -> None:
            for name, record in zip(names, records, strict=True):
                record[:CHECKSUM_BYTES] = np.frombuffer(checksum(name, record), np.uint8)
            self._backend.join(group, member)
            self._backend.write(names[::-1], records[::-1])
            self.bytes_written += records.nbytes

        self._put(write, records.nbytes)
        self._trim_staged()

    def touch(self, names: list[str]) -> None:
        """Marks records as used. The first is kept longest, as a prefix is useless without its start."""
        for stop in range(len(names) if self.has_room else 0, 0, -_TOUCHES_A_JOB):
            some = names[max(0, stop - _TOUCHES_A_JOB) : stop][::-1]
            self._put(partial(self._backend.touch, some), sum(map(len, some)))

    def drain(self) -> bool:
        """Waits until every job is done, and says whether they are. It gives up on a job that outlasts the time-out."""
        with self._changed, self.reporting():
            self._wake()
            while self._jobs and not self.resting:
                if (left := self._last_progress + self._timeout - time.monotonic()) <= 0:
                    raise TimeoutError
                self._changed.wait(left)
        return not self.resting

    def _put(self, job: Callable[[], None], nbytes: int) -> None:
        with self._changed:
            if not self._jobs:
                self._last_progress, self._queued = time.monotonic(), 0
            self._jobs.append((job, nbytes))
            self._queued += nbytes
            self._wake()

    def _wake(self) -> None:
        if self._jobs and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="hal-store-write", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._jobs:
                    self._thread = None
                    return
                job, nbytes = self._jobs[0]
            with self.reporting():
                if not self.resting:
                    job()
            del job  # before `drain` returns, as a thread that frees a tensor while Python exits aborts the process
            with self._changed:
                self._jobs.popleft()
                self._queued -= nbytes
                self._last_progress = time.monotonic()
                self._changed.notify_all()


@atexit.register
def _drain_all() -> None:
    for records in list(_all):
        records.drain()
