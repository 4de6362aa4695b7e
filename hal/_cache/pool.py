"""The state behind a `KVCache`, and the way in which each call survives an interrupt.

An operation first works out its change, and may fail at any point. It then hands `apply` a list of tasks, each of which
can run twice without harm. If an interrupt cuts a call short, the next call counts the pages' holders again from the
block tables, and runs the tasks that remain. So the pool is always as it was before a call, or as it would be after it.
"""

import inspect
import logging
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from hal._cache.batch import Batch
from hal._cache.blocks import BlockPool
from hal._cache.geometry import Geometry
from hal._cache.groups.base import Deferred
from hal._cache.planner import Planner
from hal._cache.prefixes import Prefixes
from hal._cache.request import Request, Task
from hal._cache.tables import BlockTable, pages_of
from hal._core import values
from hal._core.errors import HalError, OutOfBlocksError
from hal._core.meta import Capacity
from hal._core.tracing import untraced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


class Lease(NamedTuple):
    """Pages that a transfer holds from one call to a later one. If its `owner` is dropped first, the pool ends it."""

    owner: weakref.ref[object]
    end: Task


class Pool:
    def __init__(self, geometry: Geometry, blocks: BlockPool, capacity: Capacity | None, model: str | None) -> None:
        self.geometry, self.groups, self.blocks, self.model = geometry, geometry.groups, blocks, model
        self.buffers, self.backend = blocks.buffers, blocks.buffers.backend
        self.prefixes = Prefixes(geometry, blocks)
        self.planner = Planner(geometry, blocks.buffers, capacity)
        self.changed_unnamed = False
        """The weights have changed and got no new name, so no source's name shows that it has the same ones."""
        self.requests: dict[Hashable, Request] = {}
        self.arriving: dict[Hashable, Request] = {}
        self.batch: Batch | None = None
        """That of the open step."""
        self.last: Batch | None = None
        """That of the last step, for as long as its requests are steady and nothing else has changed."""
        self.on_step: list[Callable[[Batch], None]] = []
        """Called with each new step, outside the lock, because they may wait for a peer."""
        self.leases: dict[Hashable, Lease] = {}
        self.prompt_tokens, self.hit_tokens = 0, Counter[str]()
        """Totals over all requests so far. Hits are counted by tier."""
        self._lock, self._in_call = threading.RLock(), False
        self._tasks: deque[Task] = deque()
        self._deferred: deque[Deferred] = deque()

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
                if interrupted or self.leases or (self.batch is not None and self.batch.owner() is None):
                    self._recover(interrupted)
                result = operation(self, *args, **kwargs)
                if self.blocks.loose or self._deferred:
                    self._finish()
            except HalError:
                self._finish()  # a refusal comes before any change, but may leave loose pages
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

    def apply(self, *tasks: Task, deferred: Sequence[Deferred] = ()) -> None:
        """Makes a change: once this has begun, every task will run, and then the deferred work as far as it can."""
        self.last = None
        self._tasks.extend((*tasks, partial(self._deferred.extend, deferred)) if deferred else tasks)
        while self._tasks:
            self._tasks[0]()
            self._tasks.popleft()
        self.blocks.drop_loose()

    def end_lease(self, name: Hashable) -> None:
        if name in self.leases:
            self.leases[name].end()
            self.leases.pop(name, None)

    def _recover(self, interrupted: bool) -> None:
        """Completes what earlier calls left undone, and ends the step and the leases that nobody can end any more."""
        if interrupted:
            self._recount()
            self._finish()
        if self.batch is not None and self.batch.owner() is None:
            self.abandon(self.batch)
        for name, lease in tuple(self.leases.items()):
            if lease.owner() is None:
                self.end_lease(name)

    def _finish(self) -> None:
        self.apply()
        while self._deferred:
            try:
                self.apply(*self._deferred[0]())
            except Exception as error:  # the call has taken effect, so a lack of room or memory must not make it fail
                level = logging.DEBUG if isinstance(error, OutOfBlocksError) else logging.WARNING
                _log.log(level, "The pool put off an eviction, or did not save a state.", exc_info=True)
                if level != logging.DEBUG:
                    self._recount()
                self.apply()
            self._deferred.popleft()

    def _recount(self) -> None:
        held = [pages_of(group.tables.values()) for group in self.groups]
        self.blocks.recount(np.concatenate(held if self.batch is None else held + self.batch.pages))

    def _calls_on_stack(self) -> int:
        """Counts this pool's calls that are running in this thread. One that an interrupt ended is not among them."""
        frame, run, calls = inspect.currentframe(), inspect.unwrap(Pool.run).__code__, 0
        while frame is not None:
            calls += frame.f_code is run and frame.f_locals["self"] is self
            frame = frame.f_back
        return calls

    # The open step.

    def open(self, batch: Batch, owner: object) -> None:
        """Gives the loose pages to a step, for as long as the caller keeps `owner`."""
        batch.owner, batch.thread, batch.interrupt = weakref.ref(owner), threading.get_ident(), _interrupt_in_hand()
        batch.pages, batch.is_open, self.batch, self.blocks.loose = self.blocks.loose, True, batch, []

    def close(self, batch: Batch) -> None:
        """The last task of a commit or an abandonment. The step's pages become loose again."""
        for group in self.groups:
            group.close()
        if batch.is_open:
            batch.is_open, self.batch, self.blocks.loose = False, None, self.blocks.loose + batch.pages
        self.blocks.drop_loose()

    def abandon(self, batch: Batch) -> None:
        def mark() -> None:
            batch.abandoned = True
            for request in batch.requests:
                request.steady = False  # its last pages may now hold dropped tokens

        if batch.is_open:
            self.apply(
                mark, *(task for group in self.groups for task in group.abandon(batch)), partial(self.close, batch)
            )

    def step_goes_on(self) -> bool:
        """Whether a step is open. One whose own thread is cleaning up after Ctrl-C is abandoned instead."""
        batch = self.batch
        if batch and batch.thread == threading.get_ident() and _interrupt_in_hand() not in (0, batch.interrupt):
            batch.taken_away = True
            self.abandon(batch)
        return self.batch is not None

    # Requests.

    def find(self, name: Hashable) -> Request:
        try:
            return self.requests[name]
        except (KeyError, TypeError):
            raise HalError(f"The cache has no request {values.show(name)}. Add it first.") from None

    def settled(self, name: Hashable) -> Request:
        """Finds a request that is on the device and not in the open step, and waits for any restore of it."""
        request = self.find(name)
        request.require_resident(name)
        self.require_idle(name)
        request.finish_loading()
        return request

    def require_idle(self, name: Hashable) -> None:
        if self.batch is not None and self.requests[name] in self.batch.requests and self.step_goes_on():
            raise HalError(f"Request {values.show(name)} is in the open step. Commit or abandon the step first.")

    def require_new(self, name: Hashable) -> None:
        try:
            taken = name in self.requests or name in self.arriving
        except TypeError:
            raise HalError(f"A request's id must be hashable, such as an int or a str, not {name!r}.") from None
        if taken:
            raise HalError(f"The cache already has request {values.show(name)}. Free it, or use another id.")

    def tables(self, request: Request) -> list[BlockTable]:
        """Each group's table. Those of an offloaded request have stale page numbers."""
        return [group.tables[request] for group in self.groups] if request.offloaded is None else request.offloaded[1]

    def assign(self, request: Request, tables: Sequence[BlockTable]) -> None:
        for group, table in zip(self.groups, tables, strict=True):
            group.assign(self.blocks, {request: table})

    def release(self, request: Request) -> None:
        """Takes away a request's pages. All groups' are reclaimed from the same end, as a hit needs them all."""
        pages, tokens = [], []
        for group in self.groups:
            table = group.tables.pop(request, BlockTable(group.size, group.width))
            pages.append(table.pages.ravel())
            tokens.append(np.arange(table.first, table.first + len(table.pages)).repeat(group.width) * group.span)
        ordered = np.concatenate(pages)[np.concatenate(tokens).argsort(kind="stable")]
        self.blocks.release(ordered[ordered >= 0])

    def forget(self, request: Request) -> None:
        self.release(request)
        for group in self.groups:
            group.forget(request)


def _interrupt_in_hand() -> int:
    """The id of the KeyboardInterrupt that this thread is handling, or 0."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return 0 if error is None else id(error)
