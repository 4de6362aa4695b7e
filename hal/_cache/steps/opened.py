"""The pool's side of a step, from its opening until it is committed or abandoned."""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from hal._cache.eviction.gathering import StepScores
from hal._cache.lists import PageLists
from hal._cache.pool import Lease, Pool, Stepping, interrupt_in_hand, writing
from hal._cache.sequence import Sequence
from hal._cache.steps.batch import Batch
from hal._cache.steps.planner import Planner
from hal._cache.steps.reserve import reserve
from hal._cache.steps.states import SequenceStates
from hal._cache.steps.trees import Trees, is_empty
from hal._core.errors import HalError
from hal._core.tensors import Indices

_HANDLE, _WITH_BLOCK = "the step's handle", "the step's with block"


class OpenStep:
    """Holds a step's new pages and its plans. The sequences themselves do not change before the commit."""

    def __init__(self, pool: Pool, planner: Planner, given: object, parents: object, ranges: "Indices | None") -> None:
        if pool.step_goes_on():
            raise HalError("The last step is still open. Commit or abandon it, or use `with cache.step(...) as step`.")
        self.pool = pool
        self.batch = batch = Batch(pool, given)
        self.reserved = reserved = reserve(pool, batch)
        self.trees = None if is_empty(parents) else Trees(pool, batch, parents)
        self.work = planner.plan(batch, reserved, self.trees, ranges)
        self.positions = planner.positions(batch, self.trees)
        self.loadings = [loading for place in batch.unusual if (loading := batch.sequences[place].loading)]
        if self.loadings and any(sequence.has_scores for sequence in batch.sequences):
            self.wait_for_restores()
        self.scores = StepScores(pool, batch.sequences, batch.q_lens, reserved.lists, reserved.kv_lens)
        self.states: list[SequenceStates] = []
        if pool.geometry.states:
            pairs = zip(batch.sequences, batch.q_lens, strict=True)
            self.states = [SequenceStates(pool, sequence, tokens) for sequence, tokens in pairs]
        self.on_layer: list[Callable[[int], None]] = []
        """Called with each layer's number once it is attended."""
        self.unfinished_layers: set[int] = set()
        """The layers whose last `attend` failed. If the step is committed anyway, it must not become a prefix."""
        self.sent: list[Sequence] = []
        """Those of its sequences that are being sent, and so share their pages."""
        self.is_open, self.abandoned = True, False
        self.taken_away = False
        """The pool itself abandoned the step, so its `with` block must not end as if it had been committed."""

    def begin(self, handle: object) -> None:
        """Makes it the pool's open step, for as long as the caller keeps `handle`."""
        pool = self.pool

        def record() -> None:
            pool.table.set_aside(self)
            pool.stepping = Stepping(self.batch.sequences, threading.get_ident(), interrupt_in_hand(), self._take_away)
            pool.leases[_HANDLE] = lease

        lease = Lease(weakref.ref(handle), self.abandon)
        pool.apply(record)

    def lease_to(self, exit_call: weakref.ref[object]) -> None:
        """Abandons the step if its `with` block ends without ending it."""
        self.require_open()
        self.pool.leases[_WITH_BLOCK] = Lease(exit_call, self.abandon)

    def require_open(self) -> None:
        if not self.is_open:
            raise HalError("This step has been committed or abandoned. Start another with cache.step(...).")

    def wait_for_restores(self, layer: int | None = None) -> None:
        for loading in self.loadings:
            loading.wait(layer)

    def lists_of(self, place: int) -> PageLists:
        lanes = np.arange(len(self.pool.geometry.spans))
        return self.reserved.lists.select(lanes + place * len(lanes))

    def abandon(self) -> None:
        def mark() -> None:
            self.abandoned = True
            for sequence in self.batch.sequences:
                sequence.may_share = True  # its last pages may now hold dropped tokens

        if self.is_open:
            undo = [writing(scores.sequence, scores.undo) for scores in self.scores.by_place.values()]
            self.pool.apply(mark, *undo, self.close)

    def _take_away(self) -> None:
        self.taken_away = True
        self.abandon()

    def close(self) -> None:
        """The last task of a commit or an abandonment."""
        self.is_open, self.pool.stepping = False, None
        self.pool.table.drop(self)
        for name in (_HANDLE, _WITH_BLOCK):
            self.pool.leases.pop(name, None)
