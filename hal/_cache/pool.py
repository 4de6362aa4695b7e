"""The state behind a `KVCache`, and the way in which each call survives an interrupt.

An operation first works out its change, and may fail at any point. It then hands `apply` a list of tasks, each of which
can run twice without harm. If an interrupt cuts a call short, the next call counts the pages' holders again from the
block table, and runs the tasks that remain. So the pool is always as it was before a call, or as it would be after it.
"""

import inspect
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from hal._cache.allocator import Allocator, Taken
from hal._cache.copies import zero_pages
from hal._cache.geometry import Geometry
from hal._cache.lists import PageLists
from hal._cache.prefixes import Prefixes
from hal._cache.sequence import Sequence
from hal._cache.state import StateLayout
from hal._cache.storage import PoolStorage
from hal._cache.table import BlockTable
from hal._core import values
from hal._core.errors import HalError, summarise
from hal._core.tracing import untraced

Task = Callable[[], object]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Lease(NamedTuple):
    """Something that is held from one call to a later one. If its `owner` is dropped before then, the pool ends it."""

    owner: weakref.ref[object]
    end: Task


class Stepping(NamedTuple):
    """What the pool knows of the open step."""

    sequences: list[Sequence]
    thread: int
    interrupt: int
    """What `interrupt_in_hand` returned when the step opened."""
    abandon: Task


class Steady(NamedTuple):
    """A batch as its last commit left it. None of its sequences needs a copy, an eviction or other extra work."""

    sequences: list[Sequence]
    lengths: np.ndarray
    lists: PageLists


class Pool:
    def __init__(self, geometry: Geometry, storage: PoolStorage, allocator: Allocator, prefix_caching: bool) -> None:
        self.backend, self.geometry, self.storage, self.allocator = storage.backend, geometry, storage, allocator
        self.prefix_caching = prefix_caching
        self.model: str | None = None
        self.state = StateLayout(geometry, storage)
        self.prefixes = Prefixes(geometry, allocator)
        self.table = BlockTable(self.allocator, self._prepare_taken)
        self.sequences: dict[Hashable, Sequence] = {}
        self.arriving: dict[Hashable, Sequence] = {}
        self.stepping: Stepping | None = None
        self.steady: Steady | None = None
        """The last batch, so that decoding it again need not gather its lists. Any other change clears this."""
        self.leases: dict[Hashable, Lease] = {}
        self.prompt_tokens, self.hit_tokens = 0, Counter[str]()
        """Totals over all requests so far. Hits are counted by tier."""
        self._lock, self._in_call = threading.RLock(), False
        self._tasks: deque[Task] = deque()
        self._follow_ups: deque[Task] = deque()

    def _prepare_taken(self, taken: Taken) -> None:
        self.prefixes.on_reclaim(taken.reclaimed, taken.worth_saving)
        if self.backend.capabilities.reads_whole_blocks:
            zero_pages(self.storage, taken.pages)

    # Calls.

    @untraced("this call of the cache")
    def run(
        self,
        operation: Callable[Concatenate["Pool", _Arguments], _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Takes the lock, completes any call that was interrupted, and runs the operation."""
        with self._lock:
            interrupted = self._in_call
            if interrupted and self._calls_on_stack() > 1:
                raise HalError("The cache cannot change from inside one of its own calls, such as a scorer.")
            self._in_call = True
            try:
                self._recover(interrupted)
                result = operation(self, *args, **kwargs)
                self._finish_tasks()
            except HalError:
                self._finish_tasks()  # a refusal comes before any change, but may leave loose pages
                self._in_call = False
                raise
            self._in_call = False
            return result

    @untraced("an answer")
    def ask(
        self,
        question: Callable[Concatenate["Pool", _Arguments], _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Like `run`, for an operation that changes nothing. It may be called from inside another, as by a scorer."""
        with self._lock:
            if self._in_call and self._calls_on_stack():
                return question(self, *args, **kwargs)
            return self.run(question, *args, **kwargs)

    def apply(self, *tasks: Task, follow_ups: Iterable[Task] = ()) -> None:
        """Makes a change: once this has begun, every task will run. Follow-ups may `apply` changes of their own."""
        later, self.steady = list(follow_ups), None
        self._tasks.extend([*tasks, lambda: self._follow_ups.extend(later)] if later else tasks)
        self._run_tasks()

    def end_lease(self, name: Hashable) -> None:
        if name in self.leases:
            self.leases[name].end()
            self.leases.pop(name, None)

    def _recover(self, interrupted: bool) -> None:
        """Completes what earlier calls left undone, and ends the leases that nobody can end any more."""
        if interrupted:
            self.table.recount()
            self._finish_tasks()
        for name, lease in tuple(self.leases.items()):
            if lease.owner() is None:
                self.end_lease(name)

    def _finish_tasks(self) -> None:
        self._run_tasks()
        while self._follow_ups:
            try:
                self._follow_ups[0]()
            except Exception:  # the call has taken effect, so a lack of room or memory must not make it fail
                self.table.recount()
            self._run_tasks()
            self._follow_ups.popleft()

    def _run_tasks(self) -> None:
        while self._tasks:
            self._tasks[0]()
            self._tasks.popleft()
        self.table.drop_loose()

    def _calls_on_stack(self) -> int:
        """Counts this pool's calls that are running in this thread. One that an interrupt ended is not among them."""
        frame, run, calls = inspect.currentframe(), inspect.unwrap(Pool.run).__code__, 0
        while frame is not None:
            calls += frame.f_code is run and frame.f_locals["self"] is self
            frame = frame.f_back
        return calls

    # Requests.

    def find(self, request: Hashable) -> Sequence:
        try:
            return self.sequences[request]
        except (KeyError, TypeError):
            raise HalError(f"The cache has no request {values.show(request)}. Add it first.") from None

    def resident(self, request: Hashable) -> Sequence:
        sequence = self.find(request)
        if sequence.offloaded is not None:
            raise HalError(f"Request {values.show(request)} is offloaded. Restore it first.")
        if sequence.fault is not None:
            raise HalError(f"Storing request {values.show(request)} failed ({sequence.fault}). Free it.")
        return sequence

    def settled(self, request: Hashable) -> Sequence:
        """Finds a sequence that is on the device and not in the open step, and waits for any restore of it."""
        sequence = self.resident(request)
        self.require_idle(request)
        sequence.finish_loading()
        return sequence

    def require_idle(self, request: Hashable) -> None:
        if self.stepping is not None and self.sequences[request] in self.stepping.sequences and self.step_goes_on():
            raise HalError(f"Request {values.show(request)} is in the open step. Commit or abandon the step first.")

    def step_goes_on(self) -> bool:
        """Whether a step is open. One whose own thread is cleaning up after Ctrl-C is abandoned instead."""
        stepping = self.stepping
        ours = stepping is not None and stepping.thread == threading.get_ident()
        if stepping is not None and ours and interrupt_in_hand() not in (0, stepping.interrupt):
            stepping.abandon()
        return self.stepping is not None

    def require_new(self, request: Hashable) -> None:
        try:
            taken = request in self.sequences or request in self.arriving
        except TypeError:
            raise HalError(f"A request's id must be hashable, such as an int or a str, not {request!r}.") from None
        if taken:
            raise HalError(f"The cache already has request {values.show(request)}. Free it, or use another id.")

    # A sequence's entries.

    def entries(self, sequence: Sequence) -> np.ndarray:
        """[lanes]: each lane's length."""
        entries: np.ndarray = np.full(len(self.geometry.spans), sequence.length) - sequence.evicted
        return entries

    def first_entries(self, sequence: Sequence, lists: PageLists) -> np.ndarray:
        """[lanes]: the first entry that each lane still holds."""
        first: np.ndarray = np.maximum(lists.first * self.geometry.spans, sequence.received_from)
        return first

    def slots(self, sequence: Sequence, lanes: np.ndarray | range, lists: PageLists | None = None) -> np.ndarray:
        """[lanes, entries] for lanes of one span, with -1 where there is no entry."""
        lists = self.table[sequence] if lists is None else lists
        chosen = np.asarray(lanes)
        first, end = self.first_entries(sequence, lists)[chosen], self.entries(sequence)[chosen]
        return self.geometry.slots(lists, chosen, first, end)


def writing(sequence: Sequence, write: Task) -> Task:
    """Wraps a task that writes a sequence's data.

    By then it is too late to undo the change, so a failure marks the sequence as faulty instead of raising.
    """

    def task() -> None:
        try:
            write()
        except Exception as error:
            sequence.fault, sequence.barred = summarise(error), True

    return task


def interrupt_in_hand() -> int:
    """The id of the KeyboardInterrupt that this thread is handling, or 0."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return 0 if error is None else id(error)
