"""Exports and sends sequences."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from hal._cache.exchange.sides import side_of, slot_mappings
from hal._cache.pool import Lease, Pool
from hal._cache.sequence import Sequence
from hal._cache.state import State
from hal._cache.stepper import Stepper
from hal._cache.steps.opened import OpenStep
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal.transfer._channel.endpoint import Endpoint
from hal.transfer._channel.protocol import Progress
from hal.transfer._rows.side import Shards
from hal.transfer._rows.source import Source
from hal.transfer._snapshot import Snapshot, take


class _PoolSource(Source):
    """With a `step`, it is read as that step's layers finish."""

    def __init__(
        self, pool: Pool, sequence: Sequence, shard: Shards, model: str | None, step: OpenStep | None, place: int
    ) -> None:
        self._step = step
        first = pool.first_entries(sequence, pool.table[sequence])
        read_states: Callable[[], list[State]] = partial(_stored_states, pool, sequence)
        if step is not None and step.states:
            read_states = step.states[place].latest
        super().__init__(
            side_of(pool, shard, sequence.has_scores),
            slot_mappings(pool, sequence),
            sequence.length,
            [int(first[lanes.start]) for lanes in pool.geometry.lanes],
            model=sequence.model if model is None else model,
            # Without its tokens no receiver can offer it as a prefix, whatever that receiver's release.
            token_ids=None if sequence.barred else tuple(sequence.tokens[: sequence.length]),
            adapter=sequence.adapter,
            salt=sequence.salt,
            read_states=read_states,
        )

    def require_whole(self) -> None:
        if self._step is not None and self._step.abandoned:
            raise HalError("The step that was being sent has been abandoned. Run it again, and send it again.")


def _stored_states(pool: Pool, sequence: Sequence) -> list[State]:
    layers = range(len(pool.geometry.states))
    return [pool.state.read(pool.state.pages(pool.table[sequence], sequence.length), layer) for layer in layers]


def _require_can_leave(sequence: Sequence) -> None:
    if sequence.policy and sequence.policy.when != "continual" and sequence.length < sequence.prompt_length:
        raise HalError(
            "The request is within its prompt, and its eviction needs the prompt's end. Run the rest of it first."
        )


def export(pool: Pool, request: Hashable, shard: Shards, model: str | None) -> Snapshot:
    sequence = pool.settled(request)
    _require_can_leave(sequence)
    return take(_PoolSource(pool, sequence, shard, model, None, 0))


class Sending:
    """Holds a copy of a request's lists while a channel reads it, so the request itself may go on or be freed.

    With a `step`, the copy has that step's tokens too.
    """

    def __init__(self, pool: Pool, request: Hashable, shard: Shards, model: str | None, step: OpenStep | None) -> None:
        self._pool, self._request, self._shard, self._model, self._step = pool, request, shard, model, step

    def __enter__(self) -> Source:
        try:
            return self._pool.run(self._pin)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._pool.run(Pool.end_lease, id(self))

    def _pin(self, pool: Pool) -> Source:
        step, place = self._step, 0
        sequence = pool.settled(self._request) if step is None else pool.resident(self._request)
        sequence.finish_loading()
        pinned, lists = sequence.copy(), pool.table[sequence]
        if step is not None:
            place = step.batch.place_of(self._request)
            lists = step.lists_of(place)
            _join_step(step, place, pinned)
        _require_can_leave(pinned)
        pool.steady, sequence.may_share = None, True
        pool.leases[id(self)] = Lease(weakref.ref(self), partial(pool.table.drop, pinned))
        pool.table.assign([pinned], lists)
        return _PoolSource(pool, pinned, self._shard, self._model, step, place)


def _join_step(step: OpenStep, place: int, pinned: Sequence) -> None:
    """Makes `pinned` what the sequence will be after the step, and has each layer's scores stored as it is attended."""
    if step.trees is not None and place in step.trees.parents:
        raise UnsupportedError("A draft tree cannot be sent during its step. Send the request after the commit.")
    tokens, start = step.batch.tokens[place], pinned.length
    pinned.length += step.batch.q_lens[place]
    if not isinstance(tokens, int) and len(pinned.tokens) >= start:
        pinned.tokens[start:] = tokens
    step.sent.append(step.batch.sequences[place])
    if (scores := step.scores.by_place.get(place)) is not None:
        pinned.has_scores = True
        step.on_layer.append(scores.store_early)


class Streaming:
    """Sends a request during the step that ends its prompt: one that is open, or one that opens in the block."""

    def __init__(self, pool: Pool, endpoint: Endpoint, request: Hashable, shard: Shards, model: str | None) -> None:
        self._pool, self._endpoint, self._request, self._shard, self._model = pool, endpoint, request, shard, model
        self._held = contextlib.ExitStack()
        self._joined = False
        self._sending: tuple[OpenStep, Progress] | None = None

    @contextlib.contextmanager
    def around(self, stepper: Stepper) -> Iterator[None]:
        with self._held:
            try:
                stepper.watchers.append(self._watch)
                self._pool.ask(Pool.find, self._request)
                if (current := stepper.current) is not None:
                    self._watch(current)
                yield
                if self._sending is None:
                    raise HalError(
                        f"No step in the block ended the prompt of request {values.show(self._request)}. "
                        "Run the prompt inside the block, or use send_sequence."
                    )
            except Exception as error:
                if not self._joined:
                    self._endpoint.refuse(error)
                raise
            finally:
                stepper.watchers[:] = [watch for watch in stepper.watchers if watch != self._watch]
            step, progress = self._sending
            if not step.is_open and not step.abandoned:  # committed, so every layer is stored, by `attend` or not
                progress.all_ready()

    def _watch(self, step: OpenStep) -> None:
        if self._joined or self._request not in step.batch.requests:
            return
        place = step.batch.place_of(self._request)
        sequence = step.batch.sequences[place]
        if sequence.length + step.batch.q_lens[place] >= sequence.prompt_length:
            self._joined = True
            opening = self._endpoint.stream(lambda: Sending(self._pool, self._request, self._shard, self._model, step))
            progress = self._held.enter_context(opening)
            self._sending = step, progress
            step.on_layer.append(progress.ready)
            self._held.callback(step.on_layer.remove, progress.ready)
