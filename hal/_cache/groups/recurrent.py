"""Recurrent layers. A request's state after one token is a run of bytes, which fills one column of pages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from hal._cache.batch import Batch
from hal._cache.blocks import BlockPool
from hal._cache.buffers import Buffers, index_on
from hal._cache.groups.base import CacheGroup, Deferred, Length, State, not_negative
from hal._cache.packing import ALIGNMENT
from hal._cache.request import Request, Task
from hal._cache.tables import NO_PAGES, BlockTable
from hal._core import memory, values
from hal._core.arithmetic import cdiv, round_up
from hal._core.errors import HalError
from hal._core.fields import Field
from hal._core.tensors import require_tensor
from hal._store.prefixes import StoredPrefixes, StoredPrompt
from hal._store.records import Record
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import LayerMatch

_MOST_PAGES = 2**18


def state_bytes(fields: Sequence[Field]) -> int:
    return sum(round_up(each.nbytes, ALIGNMENT) for each in fields)


@dataclass
class _NewStates:
    """One request's states in the open step, by its length. They wait outside the pool until the commit."""

    start: int
    stops: list[int]
    """The lengths at which the pool can use a state."""
    saved: list[int]
    """Those of them at which a hit may end."""
    given: dict[int, torch.Tensor] = field(default_factory=dict)
    layers_given: dict[int, set[int]] = field(default_factory=dict)


class Recurrent(CacheGroup):
    """The state after a token stands for every token before it. Its bytes fill its pages in each buffer in turn."""

    expires = True

    def __init__(self, states: Sequence[Sequence[Field]], page_bytes: int, max_truncate: int) -> None:
        self.states = states
        self._layer_starts = np.cumsum([0, *map(state_bytes, states)]).tolist()
        super().__init__({}, cdiv(self._layer_starts[-1], page_bytes), 1, max_truncate)
        if self.width > _MOST_PAGES:
            raise HalError(
                f"One sequence's states fill {self.width:,} blocks, and the limit is {_MOST_PAGES:,}. "
                "Use a larger block_size."
            )
        self._nbytes = self.width * page_bytes
        self._new: list[_NewStates] = []

    def first_needed(self, length: Length) -> Length:
        return not_negative(length - 1)

    def peak_columns(self, length: int, step_tokens: int) -> int:
        return min(length, self.max_truncate + 1)  # a step's new state replaces the old one when it is committed

    # Prefixes. A prefix keeps only its last state, which is a copy, as the request goes on to overwrite its own.

    def longest_hit(self, request: Request) -> int:
        return request.prompt_length - max(1, self.max_truncate)  # the states that `truncate` may go back to must run

    def hit_columns(self, length: int) -> range:
        return range(self.first_needed(length), length)

    def passed_columns(self, before: int, now: int) -> range:
        return self.hit_columns(before)

    def full_columns(self, table: BlockTable, start: int, end: int) -> range:
        return range(0)

    def save(self, buffers: Buffers, store: StoredPrefixes, names: list[Record], pages: np.ndarray) -> None:
        layers = range(len(self.states))
        store.save_states(self.number, names, ([self._read(buffers, own, x) for x in layers] for own in pages))

    def load(self, buffers: Buffers, stored: StoredPrompt, tokens: range, pages: np.ndarray) -> None:
        whole = self._blank(buffers)
        stored.load_state(self.number, tokens.stop, self._views(whole))
        self._write(buffers, pages[0], whole)

    def _save_prefixes(self, blocks: BlockPool, request: Request, new: _NewStates) -> list[Task]:
        for length in new.saved:
            if self._is_whole(new, length) and length <= len(request.tokens) and not request.barred:
                key = self.key(request, length - 1)
                if key not in blocks.index and self.width <= blocks.available:
                    pages = blocks.take(self.width)
                    self._write(blocks.buffers, pages, new.given[length])
                    blocks.publish([key], pages[None], [(request, length)])
        return []

    # A state's bytes.

    def _read(self, buffers: Buffers, pages: np.ndarray, layer: int) -> State:
        """A copy of one layer's fields, which reads only the pages that hold them. Without pages they are zero."""
        start, stop = self._layer_starts[layer : layer + 2]
        if not len(pages):
            return self._carve(torch.zeros(stop - start, dtype=torch.uint8, device=buffers.device), layer)
        pieces = []
        for tensor in buffers.tensors:
            size, begin = tensor.shape[1] * tensor.itemsize, max(0, start)
            if stop > 0 and begin < size * len(pages):
                wanted = index_on(pages[begin // size : cdiv(stop, size)], tensor.device)
                held = tensor.index_select(0, wanted).view(torch.uint8).flatten()
                pieces.append(held[begin % size : stop - begin // size * size])
            start, stop = start - size * len(pages), stop - size * len(pages)
        return self._carve(torch.cat(pieces), layer)

    def _blank(self, buffers: Buffers) -> torch.Tensor:
        """A flat, zeroed uint8 tensor that is as large as all of one state's pages."""
        return memory.zeros((self._nbytes,), torch.uint8, buffers.device)

    def _views(self, whole: torch.Tensor) -> list[State]:
        return [self._carve(whole[start:], layer) for layer, start in enumerate(self._layer_starts[:-1])]

    def stored(self, buffers: Buffers, request: Request, layer: int) -> State:
        return self._read(buffers, self.tables[request].pages[-1] if request.length else NO_PAGES, layer)

    def _write(self, buffers: Buffers, pages: np.ndarray, whole: torch.Tensor) -> None:
        index, start = index_on(pages, whole.device), 0
        for tensor in buffers.tensors:
            piece = whole[start : start + len(pages) * tensor.shape[1] * tensor.itemsize]
            word = torch.uint8 if start % tensor.itemsize else tensor.dtype  # wider words are faster, if aligned
            tensor.view(word).index_copy_(0, index, piece.view(word).view(len(pages), -1))
            start += len(piece)

    def _fill(self, whole: torch.Tensor, layer: int, state: Mapping[str, torch.Tensor]) -> None:
        for name, view in self._carve(whole[self._layer_starts[layer] :], layer).items():
            view.copy_(state[name].detach())

    def _carve(self, data: torch.Tensor, layer: int) -> State:
        views, start = {}, 0
        for each in self.states[layer]:
            views[each.name] = data[start : start + each.nbytes].view(each.dtype).view(each.shape)
            start += round_up(each.nbytes, ALIGNMENT)
        return views

    # The open step.

    def _spent(self, blocks: BlockPool, table: BlockTable, end: int) -> np.ndarray:
        """The unshared pages of the states that a step up to `end` makes obsolete. Its new states may reuse them."""
        pages = table.pages[: max(0, self.first_column(end) - table.first)].ravel()
        unshared: np.ndarray = pages[blocks.holders[pages] == 1]
        return unshared

    def demand(self, blocks: BlockPool, request: Request, table: BlockTable, at_worst: bool) -> Callable[[int], int]:
        def pages(tokens: int) -> int:
            end = request.length + tokens
            reusable = self._spent(blocks, table, end)
            spent = len(reusable) - int(blocks.published[reusable].sum()) * at_worst
            if request.offloaded is not None:  # it will share none of its pages
                spent = table.pages[: max(0, self.first_column(end) - table.first)].size
            return max(0, self.width * min(tokens, self.max_truncate + 1) - spent)

        return pages

    def needs(self, blocks: BlockPool, batch: Batch) -> int:
        pairs = zip(batch.requests, batch.ends.tolist(), strict=True)
        self._reusable = np.concatenate([NO_PAGES, *(self._spent(blocks, self.tables[x], end) for x, end in pairs)])
        self._count = self.width * int(np.minimum(batch.counts, self.max_truncate + 1).sum())
        return max(0, self._count - len(self._reusable))

    def reserve(self, blocks: BlockPool, batch: Batch) -> None:
        reused = self._reusable[~blocks.published[self._reusable]]
        if self._count - len(reused) > blocks.available:  # a saved prefix's pages are spared only if there is room
            reused = self._reusable
        reused = reused[: self._count]
        data, start = np.concatenate([reused, blocks.take(self._count - len(reused))]).tobytes(), 0
        blocks.unpublish(reused)
        self.step_tables, self._new = [], []
        for request, end in zip(batch.requests, batch.ends.tolist(), strict=True):
            stop = start + 4 * self.width * min(end - request.length, self.max_truncate + 1)
            table = self.tables[request].from_column(self.first_column(end))
            self.step_tables.append(table.extended(data[start:stop]))
            self._new.append(self._new_states(request, end, blocks.prefix_caching))
            start = stop

    def _new_states(self, request: Request, end: int, saving: bool) -> _NewStates:
        points = (
            () if request.barred or not saving else {*request.resume_points, end // self.resume_unit * self.resume_unit}
        )
        saved = sorted(point for point in points if request.length < point <= end)
        latest = range(max(request.length + 1, end - self.max_truncate), end + 1)
        return _NewStates(request.length, sorted({*saved, *latest}), saved)

    def stops(self, index: int) -> tuple[int, ...]:
        return tuple(length - self._new[index].start for length in self._new[index].stops)

    def give(self, buffers: Buffers, index: int, layer: int, state: Mapping[str, torch.Tensor], tokens: int) -> None:
        new, fields = self._new[index], self.states[layer]
        if (length := new.start + tokens) not in new.stops:
            raise HalError(f"The pool keeps no state after {tokens} tokens. Use one of step.state_stops.")
        if not isinstance(state, Mapping) or set(state) != {each.name for each in fields}:
            names = [each.name for each in fields]
            raise HalError(f"state must be a dict with a tensor for each of {names}, not {values.show(state)}.")
        checked = {f.name: require_tensor(f.name, state[f.name], f.shape, (f.dtype,), buffers.device) for f in fields}
        if length not in new.given:
            new.given[length] = self._blank(buffers)
        self._fill(new.given[length], layer, checked)
        new.layers_given.setdefault(length, set()).add(layer)

    def refuses_tree(self, request: Request, tokens: int) -> str | None:
        return "A recurrent layer takes tokens in one order."

    def commit(
        self, blocks: BlockPool, batch: Batch, ends: np.ndarray, paths: dict[int, list[int]]
    ) -> tuple[list[Task], dict[Request, BlockTable], list[Deferred]]:
        writes, kept, saves = [], {}, list[Deferred]()
        for request, table, new in zip(batch.requests, self.step_tables, self._new, strict=True):
            self._require_latest(new)
            length = new.stops[-1]
            while length > new.start and self._is_whole(new, length):
                length -= 1
            # `truncate` can go back only as far as states were given without a gap.
            kept[request] = table = table.from_column(length * (length > new.start))
            for length, whole in new.given.items():
                if length > table.first:
                    pages = table.pages[length - 1 - table.first]
                    writes.append(request.writing(partial(self._write, blocks.buffers, pages, whole)))
            if new.saved:
                saves.append(partial(self._save_prefixes, blocks, request, new))
        return writes, kept, saves

    def close(self) -> None:
        self.step_tables, self._new = [], []

    def _is_whole(self, new: _NewStates, length: int) -> bool:
        return len(new.layers_given.get(length, ())) == len(self.states)

    def _require_latest(self, new: _NewStates) -> None:
        if missing := {*range(len(self.states))} - new.layers_given.get(new.stops[-1], set()):
            raise HalError(
                f"Recurrent layer {min(missing)} gave no state for the step's end. Call step.set_state for every layer."
            )

    # Transfers. Only the latest state travels.

    def sent_states(self, blocks: BlockPool, request: Request, index: int | None) -> Callable[[], list[State]]:
        layers = range(len(self.states))
        if index is None:
            return lambda: [self.stored(blocks.buffers, request, layer) for layer in layers]
        new = self._new[index]

        def latest() -> list[State]:
            self._require_latest(new)
            return self._views(new.given[new.stops[-1]])

        return latest

    def arrive(self, request: Request, manifests: Sequence[Manifest], matches: Sequence[LayerMatch]) -> int:
        return self.first_needed(request.length)

    def admit(self, blocks: BlockPool, request: Request, states: Sequence[State]) -> None:
        if request.length:
            whole = self._blank(blocks.buffers)
            for layer, state in enumerate(states):
                self._fill(whole, layer, state)
            self._write(blocks.buffers, self.tables[request].pages[-1], whole)
