"""One forward pass over the pool: its slots, positions and plans, then its commit."""

import array
import numbers
from collections.abc import Callable, Hashable, Mapping
from types import TracebackType
from typing import Self

import numpy as np
import torch

from hal._backend.plan import Plan
from hal._cache import evict
from hal._cache.pool import Pool
from hal._cache.reserve import Reservation, reserve
from hal._cache.scoring import StepScores
from hal._cache.sequence import TokenIds, token_array
from hal._core import values
from hal._core.errors import HalError
from hal._core.meta import Capacity, ForwardMeta


class Planner:
    """Keeps one plan for each set of layers with the same table and specs, and updates it every step."""

    def __init__(self, pool: Pool, capacity: Capacity | None) -> None:
        self._pool, self._options = pool, {} if capacity is None else {"capacity": capacity}
        geometry = pool.geometry
        first: dict[object, int] = {}
        keys = zip((rows.start for rows in geometry.rows), geometry.specs, geometry.attentions, strict=True)
        self._leaders = [first.setdefault(key, layer) for layer, key in enumerate(keys)]
        self._plans: dict[int, Plan] = {}

    def plan(self, reserved: Reservation, q_lens: np.ndarray) -> tuple[tuple[torch.Tensor, ...], tuple[Plan, ...]]:
        """Each layer's slots and plan."""
        backend, geometry = self._pool.backend, self._pool.geometry
        all_slots, slots = torch.from_numpy(reserved.slots).to(backend.device), {}
        for layer in dict.fromkeys(self._leaders):
            rows = geometry.rows[layer] if geometry.per_head else geometry.rows[layer].start
            slots[layer] = all_slots[rows].T.contiguous() if geometry.per_head else all_slots[rows]
            parts = geometry.blocks(layer, reserved.tables[:, rows]), reserved.kv_lens[:, rows], q_lens
            meta = ForwardMeta(*map(torch.from_numpy, parts))
            if layer in self._plans:
                self._plans[layer].update(meta)
            else:
                spec = self._pool.storage.layers[layer].spec
                self._plans[layer] = backend.plan(spec, geometry.attentions[layer], meta, **self._options)
        return tuple(slots[layer] for layer in self._leaders), tuple(self._plans[layer] for layer in self._leaders)


class CacheStep:
    """What `KVCache.step` reserved. A `with` block commits it, or abandons it if the block raises.

    Tokens lie back to back in the order of `requests`. Slots and plans are good until the step ends.
    """

    requests: tuple[Hashable, ...]
    q_lens: tuple[int, ...]
    positions: torch.Tensor
    """int64 [tokens], on the device. They keep counting after an eviction."""
    slots: tuple[torch.Tensor, ...]
    """Each layer's slot_mapping."""
    plans: tuple[Plan, ...]
    """Each layer's plan."""

    def __init__(self, _pool: Pool, _planner: Planner, _batch: Mapping[Hashable, TokenIds | int]) -> None:
        pool = self._pool = _pool
        if pool.stepping is not None:
            raise HalError("The last step is still open. Commit or abandon it, or use `with cache.step(...) as step`.")
        if not isinstance(_batch, Mapping):
            raise HalError(f"A step takes a dict from each request to its token ids, not {values.show(_batch)}.")
        self.requests = tuple(_batch)
        self._sequences = sequences = pool.all_resident(self.requests)
        self._tokens = [_new_tokens(tokens) for tokens in _batch.values()]
        self.q_lens = tuple([tokens if isinstance(tokens, int) else len(tokens) for tokens in self._tokens])
        if 0 in self.q_lens:
            raise HalError(f"Request {values.show(self.requests[self.q_lens.index(0)])} has no token. Leave it out.")
        for sequence in sequences:
            if sequence.due and sequence.policy is not None:
                evict.compress(pool, sequence, sequence.policy)
        q_lens = np.array(self.q_lens, dtype=np.int64)
        reserved = reserve(pool, sequences, q_lens)
        self._open, self._abandoned = True, False
        try:
            self.slots, self.plans = _planner.plan(reserved, q_lens)
            self.positions = torch.from_numpy(reserved.positions).to(pool.backend.device)
            self._scores = StepScores(pool, sequences, self.q_lens, reserved.kv_lens)
        except BaseException:
            self.abandon()
            raise
        self._on_layer: list[Callable[[int], None]] = []
        self._loading = [sequence.loading for sequence in sequences if sequence.loading is not None]
        pool.stepping = dict(zip(self.requests, sequences, strict=True))

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None = None,
        *,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Writes key and value [tokens, kv_heads, dim], then attends q [tokens, heads, dim] and gathers its scores.

        value is None for MLA. With key=None nothing is written, as for a layer that reads another's cache.
        """
        self._require_open()
        layer = values.integer("layer", layer, least=0, most=len(self.plans) - 1)
        for counter in self._loading:
            counter.wait(layer)
        cache = self._pool.storage.layers[layer]
        if key is not None:
            self._pool.backend.write(cache, key, value, self.slots[layer])
        elif value is not None:
            raise HalError("value was passed without key. Pass both, or neither to attend without writing.")
        given = {"sinks": sinks, "alibi_slopes": alibi_slopes, "out": out}
        options = {name: tensor for name, tensor in given.items() if tensor is not None}
        result = self._scores.run(layer, self.plans[layer], q, cache, options)
        for notify in self._on_layer:
            notify(layer)
        return result

    def commit(self) -> None:
        """Counts the step's tokens as stored: publishes full blocks, frees expired ones, and evicts."""
        pool, geometry = self._pool, self._pool.geometry
        with pool.lock:
            self._require_open()
            try:
                self._scores.require_all()
                for counter in self._loading:
                    counter.wait()
            except BaseException:
                self.abandon()
                raise
            self._open, pool.stepping = False, None
            unit, filled = geometry.unit, []
            for sequence, tokens, count in zip(self._sequences, self._tokens, self.q_lens, strict=True):
                start, known = sequence.length, sequence.tokens
                sequence.length, sequence.loading = start + count, None
                if isinstance(tokens, int):
                    pass
                elif len(known) == start:
                    known += tokens
                elif len(known) > start and known[start : start + count] != tokens:
                    known[start : start + count] = tokens
                    del sequence.digests[start // unit + 1 :]
                if sequence.publishes and sequence.length // unit > sequence.published // unit:
                    filled.append(sequence)
            if filled:
                pool.prefixes.publish(*filled)
            if geometry.windowed and self._sequences:
                lengths = np.array([[sequence.length] for sequence in self._sequences])
                firsts = np.array([sequence.first for sequence in self._sequences])
                for index in np.flatnonzero(
                    (geometry.first_columns(lengths) * geometry.spans > firsts).any(1)
                ).tolist():
                    pool.expire(self._sequences[index])
            for index, scores in self._scores.by_sequence.items():
                sequence = self._sequences[index]
                evict.add_scores(pool, sequence, scores, sequence.length - self.q_lens[index])
            for index in self._scores.by_sequence:
                evict.try_if_due(pool, self._sequences[index])

    def abandon(self) -> None:
        """Returns the step's blocks and leaves every request as it was. It does nothing once the step has ended."""
        with self._pool.lock:
            if self._open:
                self._open, self._abandoned, self._pool.stepping = False, True, None
                for sequence in self._sequences:
                    self._pool.trim(sequence)

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is not None:
            self.abandon()
        elif self._open:
            self.commit()

    def _require_open(self) -> None:
        if not self._open:
            raise HalError("This step has been committed or abandoned. Start another with cache.step(...).")


def _new_tokens(tokens: object) -> "int | array.array[int]":
    if type(tokens) is list:  # the common case, once for each sequence of each step
        try:
            return array.array("q", tokens)
        except (TypeError, OverflowError):
            pass
    elif isinstance(tokens, numbers.Integral):
        return values.integer("A request's count of tokens", tokens)
    return token_array(tokens)
