"""Collects the recurrent states that the model computes during a step."""

from collections.abc import Mapping
from functools import partial

import torch

from hal._cache.lists import PageLists
from hal._cache.pool import Pool, Task, writing
from hal._cache.sequence import Sequence
from hal._cache.state import State
from hal._core import values
from hal._core.errors import HalError
from hal._core.tensors import require_tensor


class SequenceStates:
    """One sequence's new states. They wait outside the pool until the commit."""

    def __init__(self, pool: Pool, sequence: Sequence, tokens: int) -> None:
        self._pool, self._layout, self._sequence = pool, pool.state, sequence
        self.start, self.end = sequence.length, sequence.length + tokens
        geometry, points = pool.geometry, set[int]()
        if pool.prefix_caching and not sequence.barred:
            points = {*sequence.resume_points, self.end // geometry.resume_unit * geometry.resume_unit}
        self._saved = sorted(point for point in points if self.start < point <= self.end)
        self.stops = sorted({*self._saved, *range(max(self.start + 1, self.end - geometry.max_truncate), self.end + 1)})
        """The lengths at which the pool can use a state."""
        self._given: dict[int, torch.Tensor] = {}
        self._layers_given: dict[int, set[int]] = {}

    def give(self, layer: int, state: Mapping[str, torch.Tensor], length: int) -> None:
        if length not in self.stops:
            raise HalError(f"The pool keeps no state after {length - self.start} tokens. Use one of step.state_stops.")
        fields, device = self._pool.geometry.states[layer], self._pool.backend.device
        if not isinstance(state, Mapping) or set(state) != {field.name for field in fields}:
            names = [field.name for field in fields]
            raise HalError(f"state must be a dict with a tensor for each of {names}, not {values.show(state)}.")
        checked = {f.name: require_tensor(f.name, state[f.name], f.shape, (f.dtype,), device) for f in fields}
        if length not in self._given:
            self._given[length] = self._layout.blank()
        for name, view in self._layout.fields(self._given[length], layer).items():
            view.copy_(checked[name].detach())
        self._layers_given.setdefault(length, set()).add(layer)

    def latest(self) -> list[State]:
        """Every layer's state at the step's end."""
        self.require_latest()
        return [self._layout.fields(self._given[self.end], layer) for layer in range(len(self._pool.geometry.states))]

    def require_latest(self) -> None:
        layers = range(len(self._pool.geometry.states))
        if missing := [layer for layer in layers if layer not in self._layers_given.get(self.end, ())]:
            raise HalError(
                f"Recurrent layer {missing[0]} gave no state for the step's end. Call step.set_state for every layer."
            )

    def first_column(self) -> int:
        """The first state to keep. `truncate` can go back only as far as states were given without a gap."""
        length = self.end
        while length > self.start and self._is_whole(length):
            length -= 1
        return 0 if length == self.start else length

    def writes(self, lists: PageLists, place: int) -> list[Task]:
        """The tasks that store the states in the sequence's pages, which are in the batch's `lists`."""
        geometry = self._pool.geometry
        first = lists.first[place * len(geometry.spans) + geometry.state_lanes.start]
        kept = [length for length in self._given if length > first]
        pages = {length: self._layout.pages(lists, length, place) for length in kept}
        return [
            writing(self._sequence, partial(self._layout.write, pages[length], self._given[length])) for length in kept
        ]

    def save_prefixes(self) -> None:
        """Publishes copies of the states at block boundaries, as far as there is room."""
        pool, sequence, kind = self._pool, self._sequence, self._pool.geometry.kinds[-1]
        for length in self._saved:
            if self._is_whole(length) and length <= len(sequence.tokens) and not sequence.barred:
                key = pool.prefixes.keys.of(sequence, kind, length - 1)
                if key not in pool.allocator.index and len(kind.lanes) <= pool.allocator.available:
                    pages = pool.table.take(len(kind.lanes))
                    self._layout.write(pages, self._given[length])
                    pool.prefixes.publish_pages([key], pages[None])

    def _is_whole(self, length: int) -> bool:
        return len(self._layers_given.get(length, ())) == len(self._pool.geometry.states)
