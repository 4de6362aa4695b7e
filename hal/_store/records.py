"""Keyed records in a storage backend: checksummed, read within a time-out, and written in the background."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import threading
import time
import warnings
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache, partial
from hashlib import sha256
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from hal._core import values
from hal._core.errors import HalError, summarise
from hal._core.files import best_effort
from hal._core.waiting import in_background, wait_for_any
from hal._store.backend import open_backend
from hal._store.stats import StoreStats

CHECKSUM_BYTES = 32
NAMES_A_QUESTION = 256
QUEUE_BYTES = 256 << 20  # the last batch, or one larger record, may pass it
_PAUSE_SECONDS = 10.0
_TOUCHES_A_JOB = 1024
_T = TypeVar("_T")
_all: "weakref.WeakSet[Records]" = weakref.WeakSet()


class Record(NamedTuple):
    name: str
    parent: str | None
    """The nearest record without which it is useless."""
    end: int
    """The token at which it ends."""


class Member(NamedTuple):
    """The text by which others find a writer's records, and the group in which they look for it."""

    group: str
    text: bytes


class _Job(NamedTuple):
    run: Callable[[], None]
    nbytes: int
    writes: Sequence[str] = ()


def checked_timeout(timeout: float) -> float:
    if not 0.001 <= values.real("store_timeout", timeout) <= 1e6:
        raise HalError(f"store_timeout must be from 0.001 to 1e6 seconds, not {timeout}.")
    return timeout


def checksum(name: str, record: np.ndarray) -> bytes:
    """Covers the name too, so that one record cannot pass for another."""
    digest = sha256(name.encode())
    digest.update(record[CHECKSUM_BYTES:].data)
    return digest.digest()


def are_sound(names: Sequence[str], sizes: Sequence[int | None], rows: np.ndarray) -> list[bool | None]:
    """Checks what a backend has read. None stands for a record that is gone."""
    return [
        None if size is None else size == len(row) and checksum(name, row) == row[:CHECKSUM_BYTES].tobytes()
        for name, size, row in zip(names, sizes, rows, strict=True)
    ]


class Records:
    """A client's calls of the backend go through here. After a time-out it rests, so that each does not wait again.

    One thread runs the queued jobs in order, for as long as there are any. A job that fails is dropped.
    staging_bytes: further memory for the queue. While the queue leaves it, it keeps the records that were read last.
    """

    def __init__(
        self,
        place: object,
        limit: int | str | None,
        timeout: float,
        staging_bytes: int = 0,
        logger: logging.Logger | None = None,
    ) -> None:
        self._backend, self._timeout = open_backend(place, limit, checked_timeout(timeout)), timeout
        self._logger = logger or logging.getLogger(__name__)
        self._state: Literal["untried", "reached", "lost", "refusing"] = "untried"
        self._warned: set[str] = set()
        self._last_progress = self._rests_until = 0.0
        self._staged: OrderedDict[str, np.ndarray] = OrderedDict()
        self._staging_bytes, self._staged_bytes = staging_bytes, 0
        self.start_afresh()
        _all.add(self)

    def start_afresh(self) -> None:
        """A forked child calls this too, as the queue, its lock and the counters are its parent's."""
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._counts: Counter[str] = Counter()
        self._queued = 0

    # Counters.

    def stats(self) -> StoreStats:
        with self._changed:
            return StoreStats(**self._counts)

    def add(self, **counts: Any) -> None:
        with self._changed:
            self._counts.update(counts)

    def count(
        self, what: Literal["written", "read", "dropped", "failed", "evicted"], records: int, nbytes: int
    ) -> None:
        self.add(**{f"records_{what}": records, f"bytes_{what}": nbytes})

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.add(wait_seconds=time.monotonic() - start)

    # Trouble.

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rests_until

    @contextlib.contextmanager
    def reporting(self, writing: bool = False) -> Iterator[None]:
        """Reports an error in place of raising it, because a store can only save time."""
        try:
            yield
        except TimeoutError:
            self._rests_until = time.monotonic() + _PAUSE_SECONDS
            self._failed(f"did not answer within {self._timeout:g} s", writing=False)
        except Exception as error:
            self._failed(f"failed ({summarise(error)})", writing)

    def report_damage(self) -> None:
        self._log(logging.INFO, what := "has a damaged record, which will be written again")
        self._warn_once("damage", what)

    def _failed(self, what: str, writing: bool) -> None:
        with self._changed:
            self._counts["errors"] += 1
            before, self._state = self._state, "refusing" if writing and self._state != "lost" else "lost"
        if before in ("lost", "refusing"):
            self._log(logging.DEBUG, what)
        else:
            self._log(logging.WARNING, f"is lost: it {what}")
        self._warn_once("failure", what)

    def _answered(self, writing: bool) -> None:
        """A store that refuses writes, as on a full disk, is not back until it takes one."""
        with self._changed:
            if (before := self._state) == "reached" or self.resting or (before == "refusing" and not writing):
                return
            self._state = "reached"
        self._log(*(logging.INFO, "is reached") if before == "untried" else (logging.WARNING, "is back"))

    def _log(self, level: int, what: str) -> None:
        self._logger.log(level, "The prefix store at %s %s.", self._backend.description, what)

    def _warn_once(self, kind: str, what: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            message = f"The prefix store at {self._backend.description} {what}."
            with contextlib.suppress(RuntimeWarning):  # even where warnings are errors, this must fail no step
                warnings.warn(f"{message} Prefixes that it cannot supply are computed.", RuntimeWarning, stacklevel=2)

    # Reading.

    def members(self, group: str, most: int) -> list[bytes]:
        return self._start(partial(self._backend.members, group, most))()

    def has(self, names: list[str]) -> list[bool]:
        questions = (names[at : at + NAMES_A_QUESTION] for at in range(0, len(names), NAMES_A_QUESTION))
        return [present for some in questions for present in self._start(partial(self._backend.has, some))()]

    def lacking(self, records: list[Record]) -> set[Record]:
        """Those that are neither in the store nor on their way there."""
        with self._changed:
            queued = {name for job in self._jobs for name in job.writes}
        asked = [record for record in records if record.name not in queued]
        return {x for x, present in zip(asked, self.has([x.name for x in asked]), strict=True) if not present}

    def start_read(self, names: list[str], into: np.ndarray) -> Callable[[], list[bool | None]]:
        """Starts to fill uint8 [names, bytes]. The wait that it returns says which are whole, or None if gone."""

        def wait_and_stage() -> list[bool | None]:
            try:
                found = wait()
            except Exception:
                self.count("failed", len(names), into.nbytes)
                raise
            self.count("read", sound := found.count(True), sound * into.shape[1])
            self.count("failed", damaged := found.count(False), damaged * into.shape[1])
            for name, row, whole in zip(names, into, found, strict=True):
                if whole and self._staging_bytes and name not in self._staged:
                    self._staged[name], self._staged_bytes = row.copy(), self._staged_bytes + len(row)
                    self._trim_staged()
            return found

        if all(name in self._staged for name in names):
            for name, row in zip(names, into, strict=True):
                row[:] = self._staged[name]
                self._staged.move_to_end(name)
            return lambda: [True] * len(names)
        wait = self._start(lambda: are_sound(names, self._backend.read(names, into), into))
        return wait_and_stage

    def _trim_staged(self) -> None:
        while self._staged and self._staged_bytes + max(0, self._queued - QUEUE_BYTES) > self._staging_bytes:
            self._staged_bytes -= len(self._staged.popitem(last=False)[1])

    def _start(self, call: Callable[[], _T]) -> Callable[[], _T]:
        def wait() -> _T:
            with self._waiting():
                wait_for_any(future, seconds=self._timeout)
            result = future.result(0)
            self._answered(writing=False)
            return result

        future = Future[_T]()
        in_background(call, future, "hal-store-read")
        return wait

    # Writing.

    @property
    def has_room(self) -> bool:
        return self._queued < QUEUE_BYTES + self._staging_bytes

    def write(self, member: Member, records: list[Record], rows: np.ndarray) -> None:
        """Queues uint8 [records, bytes], which start with room for their checksums. Parents must come first."""
        names, nbytes = [record.name for record in records], rows.shape[1]

        def write() -> None:
            for name, row in zip(names, rows, strict=True):
                row[:CHECKSUM_BYTES] = np.frombuffer(checksum(name, row), np.uint8)
            try:
                self._backend.join(*member)
                kept, *evicted = self._backend.write(names, [record.parent for record in records], rows)
            except Exception:
                self.count("failed", len(names), rows.nbytes)
                raise
            self.count("written", kept, kept * nbytes)
            self.count("dropped", len(names) - kept, (len(names) - kept) * nbytes)
            self.count("evicted", *evicted)
            self._answered(writing=True)

        self._put(_Job(write, rows.nbytes, names))
        self._trim_staged()

    def touch(
        self, records: list[Record], member: Member | None = None, on_gone: Callable[[list[str]], object] = len
    ) -> None:
        """Marks records as used, from the tail, as a prefix is useless without its start.

        member: that of their writer, which the store may have lost.
        on_gone: the queue's thread calls it with the names that the store lacks.
        """

        def touch(names: list[str]) -> None:
            on_gone(gone := self._backend.touch(names))
            self._answered(writing=False)
            if member and len(gone) < len(names):
                with best_effort("add a writer to its group"):  # the store may be only ours to read
                    self._backend.join(*member)

        names = [record.name for record in sorted(records, key=lambda record: -record.end)]
        for at in range(0, len(names) if self.has_room else 0, _TOUCHES_A_JOB):
            some = names[at : at + _TOUCHES_A_JOB]
            self._put(_Job(partial(touch, some), sum(map(len, some))))

    def drain(self) -> bool:
        """Waits until every job is done, and says whether they are. It gives up on a job that outlasts the time-out."""
        with self.reporting(), self._changed:
            self._wake()
            while self._jobs and not self.resting:
                if (left := self._last_progress + self._timeout - time.monotonic()) <= 0:
                    raise TimeoutError
                with self._waiting():
                    self._changed.wait(left)
        return not self.resting

    def _put(self, job: _Job) -> None:
        _drain_as_worker_ends(os.getpid())
        with self._changed:
            if not self._jobs:
                self._last_progress, self._queued = time.monotonic(), 0
            self._jobs.append(job)
            self._queued += job.nbytes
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
                job = self._jobs[0]
            with self.reporting(writing=bool(job.writes)):
                if not self.resting:
                    job.run()
                elif job.writes:
                    self.count("dropped", len(job.writes), job.nbytes)
            del job  # before `drain` returns, as a thread that frees a tensor while Python exits aborts the process
            with self._changed:
                self._queued -= self._jobs.popleft().nbytes
                self._last_progress = time.monotonic()
                self._changed.notify_all()


@atexit.register
def _drain_all() -> None:
    for records in list(_all):
        records.drain()


@cache
def _drain_as_worker_ends(_pid: int) -> None:
    """A forked worker of `multiprocessing` skips `atexit`, and starts by forgetting its parent's finalizers."""
    multiprocessing.util.Finalize(None, _drain_all, exitpriority=0)


def _start_all_afresh() -> None:
    for records in _all:
        records.start_afresh()


os.register_at_fork(after_in_child=_start_all_afresh)
