"""Writes records in the background, from a queue of bounded size."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from hal._cache.store.vault import Health

QUEUE_BYTES = 256 << 20
_queues: "weakref.WeakSet[WriteQueue]" = weakref.WeakSet()


class WriteQueue:
    """One thread runs the jobs in order, for as long as there are any. A job that fails is dropped."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._last_progress, self._nbytes = 0.0, 0
        _queues.add(self)

    @property
    def room(self) -> int:
        """How many more bytes the queue may take."""
        return QUEUE_BYTES - self._nbytes

    def put(self, job: Callable[[], None], nbytes: int) -> None:
        with self._changed:
            if not self._jobs:
                self._last_progress, self._nbytes = time.monotonic(), 0
            self._jobs.append((job, nbytes))
            self._nbytes += nbytes
            self._wake()

    def drain(self) -> bool:
        """Waits until every job is done, and says whether they are. It gives up on a job that outlasts the time-out."""
        with self._changed:
            self._wake()
            while self._jobs and not self._health.resting:
                if (left := self._last_progress + self._health.timeout - time.monotonic()) <= 0:
                    self._health.timed_out()
                    break
                self._changed.wait(left)
            return not self._health.resting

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
            try:
                if not self._health.resting:
                    job()
            except Exception as error:
                self._health.failed(error)
            del job  # before `drain` returns, as a thread that frees a tensor while Python exits aborts the process
            with self._changed:
                self._jobs.popleft()
                self._nbytes -= nbytes
                self._last_progress = time.monotonic()
                self._changed.notify_all()


@atexit.register
def _drain_all() -> None:
    for queue in list(_queues):
        queue.drain()
