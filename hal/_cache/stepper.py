"""Opens a cache's steps, one at a time."""

import weakref
from collections.abc import Callable

from hal._cache.pool import Pool
from hal._cache.step import CacheStep
from hal._cache.steps.opened import OpenStep
from hal._cache.steps.planner import Planner
from hal._core.meta import Capacity
from hal._core.tensors import Indices


class Stepper:
    def __init__(self, pool: Pool, capacity: Capacity | None) -> None:
        self._pool, self._planner = pool, Planner(pool, capacity)
        self._last: weakref.ref[OpenStep] | None = None
        self.watchers: list[Callable[[OpenStep], None]] = []
        """They are called with each new step, outside the pool's lock, because they may wait for a peer."""

    @property
    def current(self) -> OpenStep | None:
        step = None if self._last is None else self._last()
        return step if step is not None and step.is_open else None

    def open(self, batch: object, parents: object, key_ranges: "Indices | None") -> CacheStep:
        begun: list[OpenStep] = []

        def begin(pool: Pool) -> CacheStep:
            step = OpenStep(pool, self._planner, batch, parents, key_ranges)
            handle, self._last = CacheStep(step), weakref.ref(step)
            begun.append(step)
            step.begin(handle)
            return handle

        try:
            handle = self._pool.run(begin)
            for watch in tuple(self.watchers):
                watch(begun[0])
            return handle
        except BaseException:
            if begun:  # the traceback may keep the handle alive, and with it the step's lease
                self._pool.run(lambda _: begun[0].abandon())
            raise
