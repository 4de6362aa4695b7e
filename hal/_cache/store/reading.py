"""Finds a prompt's longest prefix in the store, and loads it. The vault is only ever called with a time-out."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from hal._cache.geometry import Kind, tag_of
from hal._cache.keys import Keys, digest, longest_without_gap
from hal._cache.sequence import Sequence
from hal._cache.state import StateLayout
from hal._cache.store import rows
from hal._cache.store.records import CHECKSUM_BYTES, Format, Piece, Writer, checksum
from hal._cache.store.vault import Health, Vault
from hal._cache.tiers import Wanted
from hal._core.arithmetic import cdiv
from hal.transfer._rows import new_bytes
from hal.transfer._waiting import in_background, wait_for_any

_BATCH_BYTES = 16 << 20
_BATCH_RECORDS = 128  # each may be a file, which takes time however small it is
_NAMES_A_QUESTION = 256
_READS_IN_FLIGHT = 3
_Result = TypeVar("_Result")


def batch_size(pieces: list[Piece]) -> int:
    """How many such records are read or written within one time-out."""
    return max(1, min(_BATCH_RECORDS, _BATCH_BYTES // pieces[-1].stop))


def start(call: Callable[[], _Result]) -> Future[_Result]:
    future: Future[_Result] = Future()
    in_background(call, future, "hal-store-read")
    return future


def result_in_time(future: Future[_Result], health: Health) -> _Result:
    wait_for_any(future, seconds=health.timeout)
    return future.result(0)


class Missing(Exception):
    """A record is gone or damaged, so no hit can reach past `token`."""

    def __init__(self, token: int, damaged: bool) -> None:
        self.token, self.damaged = token, damaged


class _Batch(NamedTuple):
    """Neighbouring records of one of the writer's kinds and ranks."""

    number: int
    rank: int
    columns: range
    pieces: list[Piece]


class StoredPrompt:
    """The records that one kind of writer has made of one prompt."""

    def __init__(
        self, vault: Vault, health: Health, form: Format, keys: Keys, writer: Writer, sequence: Sequence
    ) -> None:
        self._vault, self._health, self._form, self.writer = vault, health, form, writer
        self._keys, self._sequence = keys, sequence
        if writer.hash_unit != form.geometry.hash_unit:
            self._sequence = dataclasses.replace(sequence, digests=[])
        self._ranks = [self._ranks_for(kind.layers) for kind in writer.kinds]
        self._present: dict[tuple[int, int], bool] = {}
        self.read: list[tuple[int, str]] = []
        """The first token and the name of each record that was loaded."""

    def longest(self, most: int) -> tuple[int, int]:
        """The longest hit, and the longest for the layers that keep every token."""
        geometry, numbers = self._form.geometry, range(len(self.writer.kinds))
        # A state is saved only where one of the writer's blocks ends, which may be within one of this pool's.
        unit = self.writer.hash_unit if geometry.states else geometry.resume_unit
        lasting = [number for number in numbers if not any(kind.retention.expires for kind in self._own_kinds(number))]
        bound = longest_without_gap(most, unit, partial(self._gaps, lasting))
        expiring = [number for number in reversed(numbers) if number not in lasting]
        return longest_without_gap(bound, unit, partial(self._gaps, expiring)), bound

    def load(self, layout: StateLayout, length: int, wanted: Wanted) -> None:
        for number, described in enumerate(self.writer.kinds):
            for kind in self._own_kinds(number):
                own = [(column.number, pages) for column, pages in wanted if column.kind is kind]
                if own and not described.layers:
                    self._load_state(layout, number, length, own[0][1])
                else:
                    for run in _neighbours(own):
                        self._load_run(number, kind, length, run)

    def _own_kinds(self, number: int) -> list[Kind]:
        """The kinds of this pool that have layers of one of the writer's."""
        layers = self.writer.kinds[number].layers
        pairs = zip(self._form.geometry.kinds, self._form.writer.kinds, strict=True)
        return [kind for kind, own in pairs if {*own.layers} & {*layers} or not (own.layers or layers)]

    def _ranks_for(self, layers: tuple[int, ...]) -> list[int]:
        """The writer's ranks that have this rank's heads. Of a head's replicas, the nearest rank is taken."""
        size, shard = self.writer.tp_size, self._form.shard
        if not layers:
            return rows.state_ranks(self._form, size)
        nearest, ranks = shard.tp_rank * size // shard.tp_size, set()
        for own in {self._form.side.shards[layer] for layer in layers}:
            for head in own.heads:
                first = head * size // own.total_kv_heads
                ranks.add(min(max(nearest, first), first + max(1, size // own.total_kv_heads) - 1))
        return sorted(ranks)

    def _names(self, number: int, rank: int, columns: range) -> list[str]:
        span, unit, tag = self.writer.kinds[number].span, self.writer.hash_unit, tag_of(number)
        keys = [digest(self._sequence, unit, (column + 1) * span) + tag for column in columns]
        return self._form.names(self.writer, rank, keys)

    def _gaps(self, numbers: list[int], length: int) -> Iterator[int]:
        for number in numbers:
            span = self.writer.kinds[number].span
            first = min(self._keys.columns(kind, length).start * kind.span for kind in self._own_kinds(number))
            for column in range(first // span, cdiv(length, span)) if first < length else ():
                if not self._has(number, column):
                    yield column * span

    def _has(self, number: int, column: int) -> bool:
        """Asks for many neighbouring records at once, as each question is a round trip."""
        if (number, column) not in self._present:
            span = self.writer.kinds[number].span
            stride = max(1, self.writer.hash_unit // span)  # a state's columns are tokens, of which few have a record
            first = column - column % (_NAMES_A_QUESTION * stride)
            stop = min(first + _NAMES_A_QUESTION * stride, len(self._sequence.tokens) // span)
            columns = range(first + stride - 1, stop, stride)
            names = [name for rank in self._ranks[number] for name in self._names(number, rank, columns)]
            present = result_in_time(start(partial(self._vault.has, names)), self._health) if names else []
            for place, each in enumerate(columns):
                self._present[number, each] = all(present[place :: len(columns)])  # on every rank
        return self._present.get((number, column), False)

    def _load_run(self, number: int, kind: Kind, length: int, run: list[tuple[int, np.ndarray]]) -> None:
        """Fills neighbouring columns of one of this pool's kinds, from one of the writer's."""
        form, described = self._form, self.writer.kinds[number]
        span, layers = described.span, form.writer.kinds[kind.number].layers
        first, stop = run[0][0] * kind.span, min(length, (run[-1][0] + 1) * kind.span)
        pages = np.array([pages for _, pages in run], dtype=np.int64).T
        batches = []
        for rank in self._ranks[number]:
            pieces = form.pieces(described, self.writer.tp_size, rank)
            count, end = batch_size(pieces), cdiv(stop, span)
            starts = range(first // span, end, count)
            batches += [_Batch(number, rank, range(at, min(at + count, end)), pieces) for at in starts]
        for batch, records in self._read_all(sorted(batches, key=lambda batch: batch.columns.start)):
            base = batch.columns.start * span
            tokens = np.arange(max(first, base), min(stop, batch.columns.stop * span))
            slots = pages[:, (tokens - first) // kind.span] * kind.span + tokens % kind.span
            pieces = [piece for piece in batch.pieces if piece.layer in layers]
            rows.unpack(form, kind, pieces, records, range(tokens[0] - base, tokens[-1] + 1 - base), slots, span)

    def _load_state(self, layout: StateLayout, number: int, length: int, pages: np.ndarray) -> None:
        pieces = self._form.state_pieces(self.writer.tp_size)
        batches = [_Batch(number, rank, range(length - 1, length), pieces) for rank in self._ranks[number]]
        records = {batch.rank: read[0].clone() for batch, read in self._read_all(batches)}
        rows.unpack_state(self._form, layout, self.writer.tp_size, records, pages)

    def _read_all(self, batches: list[_Batch]) -> Iterator[tuple[_Batch, torch.Tensor]]:
        """Each batch's checked records, which last until the next are asked for. Later ones are read meanwhile."""
        nbytes = max(len(batch.columns) * batch.pieces[-1].stop for batch in batches)

        def begin(batch: _Batch, buffer: torch.Tensor) -> tuple[_Batch, torch.Tensor, Future[torch.Tensor]]:
            names = self._names(batch.number, batch.rank, batch.columns)
            span = self.writer.kinds[batch.number].span
            self.read += [(column * span, name) for column, name in zip(batch.columns, names, strict=True)]
            return batch, buffer, start(partial(self._read, batch, names, buffer))

        waiting, device = iter(batches), self._form.side.backend.device
        flying = deque(begin(batch, new_bytes(nbytes, device)) for batch in itertools.islice(waiting, _READS_IN_FLIGHT))
        while flying:
            batch, buffer, future = flying.popleft()
            yield batch, result_in_time(future, self._health)
            flying.extend(begin(later, buffer) for later in itertools.islice(waiting, 1))  # fresh pages are slow

    def _read(self, batch: _Batch, names: list[str], buffer: torch.Tensor) -> torch.Tensor:
        records = buffer[: len(names) * batch.pieces[-1].stop].view(len(names), -1)
        sizes = self._vault.read(names, records.numpy())
        for column, name, size, record in zip(batch.columns, names, sizes, records.numpy(), strict=True):
            if size != len(record) or checksum(name, record) != record[:CHECKSUM_BYTES].tobytes():
                raise Missing(column * self.writer.kinds[batch.number].span, damaged=size is not None)
        return records


def _neighbours(columns: list[tuple[int, np.ndarray]]) -> Iterator[list[tuple[int, np.ndarray]]]:
    """Ascending columns, cut wherever one is skipped."""
    for _, run in itertools.groupby(enumerate(columns), key=lambda item: item[1][0] - item[0]):
        yield [column for _, column in run]
