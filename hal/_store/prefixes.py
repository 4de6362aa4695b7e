"""Saves, finds and loads the prefixes of one rank of one model. It is given plain layers and slots."""

import functools
import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import distributed

from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal._core.prefix_keys import Prompt, key_end, longest_without_gap
from hal._store.catalog import shown_name
from hal._store.records import NAMES_A_QUESTION, Member, Record, Records
from hal._store.schema import LayerSlots, Piece, RecordKind, Schema, Writer
from hal.transfer._rows.packed import Rows, as_bytes
from hal.transfer._rows.side import Shards

_BATCH_BYTES = 16 << 20
_BATCH_RECORDS = 128  # each may be a file, which takes time however small it is
_READS_IN_FLIGHT = 3
_MOST_WRITERS = 64


class LayerGroup(NamedTuple):
    """Layers that a client saves together, in records of `span` tokens. Recurrent state has none, and a span of 1.

    first_needed: for a hit's length, the first token that it needs. It is None if a longer hit needs every record
        that a shorter one does.
    """

    layers: tuple[int, ...]
    span: int
    first_needed: Callable[[int], int] | None = None


@dataclass
class PlainPrompt:
    tokens: "array[int]"
    adapter: str | None
    salt: str | None
    digests: list[bytes] = field(default_factory=list)


class Missing(Exception):
    """A record is gone or damaged, so no hit can reach past `token`."""

    def __init__(self, token: int) -> None:
        self.token = token


class StoredPrefixes:
    """Its calls raise if the store fails, so make them within `records.reporting()`.

    hash_unit: that of the client's digests. It divides the span of each group that has layers.
    label: what `hal store` calls the model.
    """

    def __init__(
        self, records: Records, schema: Schema, groups: Sequence[LayerGroup], hash_unit: int, label: str
    ) -> None:
        self.records, self.schema, self.groups, shard = records, schema, groups, schema.shard
        self.writer = Writer(hash_unit, shard.tp_size, tuple(RecordKind(x.layers, x.span) for x in groups), version=2)
        labelled = msgspec.structs.replace(self.writer, model=shown_name(label))
        self.member = Member(schema.group, msgspec.json.encode(labelled))
        self.save_order = sorted(range(len(groups)), key=lambda number: groups[number].first_needed is not None)
        """The groups' numbers. If the first keeps every token, its records are the parents of all."""
        self._pieces = [schema.pieces(kind, shard.tp_size, shard.tp_rank) for kind in self.writer.kinds]

    def find(self, prompt: Prompt, most: int, unit: int) -> "tuple[StoredPrompt, int, int]":
        """Finds the longest hit of up to `most` tokens. It ends at a multiple of `unit`.

        Returns its records, its length, and the longest hit that the layers which keep every token would allow.
        """
        others = self.schema.writers(self.records.members(self.schema.group, _MOST_WRITERS))
        candidates = (self.reader(writer, prompt) for writer in dict.fromkeys([self.writer, *others]))
        found = [(stored, *stored.longest(most, unit)) for stored in candidates]
        stored, length, _ = max(found, key=lambda each: each[1])
        return stored, length, max(lasting for _, _, lasting in found)

    def reader(self, writer: Writer, prompt: Prompt) -> "StoredPrompt":
        return StoredPrompt(self, writer, prompt)

    def own(self, prompt: Prompt, group: int, ends: Sequence[int]) -> list[Record]:
        """This client's records of a group, which end at these tokens."""
        rank, first = self.schema.shard.tp_rank, self.save_order[0]
        names = self.schema.names(self.writer, group, rank, prompt, ends)
        if self.groups[first].first_needed is not None:
            first = group
            if self.schema.tokens_per_entry(self.groups[group].layers) == 1:  # a hit can do without earlier records
                return [Record(name, None, end) for name, end in zip(names, ends, strict=True)]
        span, parents = self.groups[first].span, dict(zip(ends, names, strict=True)) if group == first else {}
        parent_ends = [(end - (group == first)) // span * span for end in ends]
        others = sorted({*parent_ends} - {0, *parents})
        parents.update(zip(others, self.schema.names(self.writer, first, rank, prompt, others), strict=True))
        return list(map(Record, names, map(parents.get, parent_ends), ends))

    def drop(self, group: int, count: int) -> None:
        """Counts records that will not be saved."""
        self.records.count("dropped", count, count * self._pieces[group][-1].stop)

    def batch_size(self, group: int) -> int:
        """The most records that one save should take."""
        return _batch_size(self._pieces[group])

    @torch.inference_mode()
    def save(self, group: int, names: list[Record], slots: LayerSlots) -> None:
        """Copies records to the write queue. `slots` has a span of tokens for each."""
        records = self.schema.new_records(len(names), self._pieces[group][-1].stop)
        for part in self.schema.parts(self._pieces[group], records, slots):
            self.schema.side.gather_chunks(*part)
        self.records.write(self.member, names, records)

    @torch.inference_mode()
    def save_states(self, group: int, names: list[Record], states: Iterable[Sequence[Rows]]) -> None:
        """`states` has, for each record, each recurrent layer's contiguous tensors."""
        records = self.schema.new_records(len(names), self._pieces[group][-1].stop)
        for record, state in zip(torch.from_numpy(records), states, strict=True):
            for piece in self._pieces[group]:
                record[piece.start : piece.stop].copy_(as_bytes(state[piece.layer][piece.field.name]))
        self.records.write(self.member, names, records)


class _Batch(NamedTuple):
    """Neighbouring records of one of the writer's kinds and ranks, and the `tokens` that they cover."""

    tokens: range
    rank: int
    names: list[str]
    pieces: list[Piece]


class StoredPrompt:
    """The records that one writer has made of one prompt. Reading them may raise `Missing`."""

    def __init__(self, client: StoredPrefixes, writer: Writer, prompt: Prompt) -> None:
        self._records, self._schema, self._groups, self.writer = client.records, client.schema, client.groups, writer
        same_chain = writer.hash_unit == client.writer.hash_unit
        self._prompt = prompt if same_chain else PlainPrompt(prompt.tokens, prompt.adapter, prompt.salt)
        self._ranks = [self._schema.ranks(kind, writer.tp_size) for kind in writer.kinds]
        self._present: dict[tuple[int, int], bool] = {}
        self._length = 0
        """That of the hit that `longest` found."""

    def longest(self, most: int, unit: int) -> tuple[int, int]:
        """The longest hit, and the longest for the layers that keep every token."""
        if self._schema.side.states:  # they are saved only where one of the writer's blocks ends
            unit = math.lcm(unit, self.writer.hash_unit)
        numbers = range(len(self.writer.kinds))
        lasting = [number for number in numbers if not any(x.first_needed for x in self._served(number))]
        kinds = enumerate(self.writer.kinds)
        windows = [number for number, x in kinds if x.layers and self._schema.tokens_per_entry(x.layers) == 1]
        bound = longest_without_gap(most, unit, functools.partial(self._gaps, lasting or windows))
        expiring = [number for number in reversed(numbers) if number not in lasting]
        self._length = longest_without_gap(bound, unit, functools.partial(self._gaps, expiring))
        return self._length, bound

    @torch.inference_mode()
    def load(self, group: int, tokens: range, slots: LayerSlots | None) -> None:
        """Writes some tokens of one of the client's groups to their `slots`. Without those, it only reads them."""
        for batch, records in self._read_all(group, tokens):
            if slots is not None:
                ratio = self._schema.tokens_per_entry(self._groups[group].layers)
                entries = np.arange(batch.tokens.start // ratio, batch.tokens.stop // ratio)
                own = slots_at(slots, np.where(entries < tokens.stop // ratio, entries - tokens.start // ratio, -1))
                pieces = [piece for piece in batch.pieces if piece.layer in self._groups[group].layers]
                for part in self._schema.parts(pieces, records, own):
                    self._schema.side.scatter_chunks(*part)

    def load_state(self, group: int, length: int, into: Sequence[Rows]) -> None:
        """Fills each recurrent layer's contiguous tensors with the state after `length` tokens."""
        records = {batch.rank: read[0].copy() for batch, read in self._read_all(group, range(length - 1, length))}
        self._schema.unpack_state(self.writer.tp_size, records, into)

    def touch(self, length: int) -> None:
        """Marks all that a hit needs as used, even the start that the client did not read."""
        used: list[Record] = []
        for number, ranks in enumerate(self._ranks):
            ends = [self._key_end(number, column, length) for column in self._needed(number, length)]
            for rank in ranks:
                used += (Record(x, None, end) for x, end in zip(self._names(number, rank, ends), ends, strict=True))
        self._records.touch(used)

    def _read_all(self, group: int, tokens: range) -> Iterator[tuple[_Batch, np.ndarray]]:
        """Each batch's checked records, which last until the next are asked for. Later ones are read meanwhile."""

        def begin(batch: _Batch, buffer: np.ndarray) -> None:
            records = buffer[: len(batch.names) * batch.pieces[-1].stop].reshape(len(batch.names), -1)
            flying.append((batch, buffer, records, self._records.start_read(batch.names, records)))

        waiting = deque(sorted(self._batches(self._groups[group], tokens), key=lambda batch: batch.tokens.start))
        nbytes = max((len(batch.names) * batch.pieces[-1].stop for batch in waiting), default=0)
        flying: deque[tuple[_Batch, np.ndarray, np.ndarray, Callable[[], list[bool | None]]]] = deque()
        while waiting and len(flying) < _READS_IN_FLIGHT:
            begin(waiting.popleft(), self._schema.new_records(1, nbytes)[0])
        while flying:
            batch, buffer, records, wait = flying.popleft()
            starts = batch.tokens[:: len(batch.tokens) // len(batch.names)]
            for token, whole in zip(starts, wait(), strict=True):
                if whole is False:
                    self._records.report_damage()
                if not whole:
                    raise Missing(token)
            yield batch, records
            if waiting:
                begin(waiting.popleft(), buffer)  # fresh pages are slow

    def _batches(self, group: LayerGroup, tokens: range) -> Iterator[_Batch]:
        for number, kind in enumerate(self.writer.kinds):
            for rank in self._ranks[number] if group in self._served(number) else ():
                pieces = self._schema.pieces(kind, self.writer.tp_size, rank)
                columns, count = self._columns(number, tokens.start, tokens.stop), _batch_size(pieces)
                for some in (columns[at : at + count] for at in range(0, len(columns), count)):
                    covered = range(some.start * kind.span, some.stop * kind.span)
                    ends = [self._key_end(number, column, self._length) for column in some]
                    yield _Batch(covered, rank, self._names(number, rank, ends), pieces)

    def _served(self, number: int) -> list[LayerGroup]:
        """The client's groups that have layers of one of the writer's kinds."""
        layers = {*self.writer.kinds[number].layers}
        return [group for group in self._groups if layers & {*group.layers} or not (layers or group.layers)]

    def _columns(self, number: int, first: int, length: int) -> range:
        """The records of one of the writer's kinds that hold the entries from token `first` on, in so many tokens."""
        kind = self.writer.kinds[number]
        stop = length - length % self._schema.tokens_per_entry(kind.layers)
        return range(first // kind.span, cdiv(stop, kind.span)) if first < stop else range(0)

    def _key_end(self, number: int, column: int, length: int) -> int:
        kind = self.writer.kinds[number]
        return key_end(column, kind.span, self._schema.tokens_per_entry(kind.layers), self.writer.hash_unit, length)

    def _names(self, number: int, rank: int, ends: Sequence[int]) -> list[str]:
        return self._schema.names(self.writer, number, rank, self._prompt, ends)

    def _needed(self, number: int, length: int) -> range:
        first = min(x.first_needed(length) if x.first_needed else 0 for x in self._served(number))
        return self._columns(number, first, length)

    def _gaps(self, numbers: list[int], length: int) -> Iterator[int]:
        for number in numbers:
            kind, columns = self.writer.kinds[number], self._needed(number, length)
            is_compressed = self._schema.tokens_per_entry(kind.layers) > 1
            for column in reversed(columns) if is_compressed else columns:  # its unfilled record is seldom there
                if not self._has(number, end := self._key_end(number, column, length)):
                    yield min(end, length) - 1 if is_compressed else column * kind.span

    def _has(self, number: int, end: int) -> bool:
        """Whether a record ends at that token. It asks for many neighbours at once, to save round trips."""
        if (number, end) not in self._present:
            span, unit = self.writer.kinds[number].span, self.writer.hash_unit
            stride = unit if end % span else max(span, unit)  # a state's columns are tokens, of which few have a record
            first = (end - 1) // (NAMES_A_QUESTION * stride) * NAMES_A_QUESTION * stride
            ends = range(first + stride, min(first + NAMES_A_QUESTION * stride, len(self._prompt.tokens)) + 1, stride)
            present = self._records.has([x for rank in self._ranks[number] for x in self._names(number, rank, ends)])
            for place, each in enumerate(ends):
                self._present[number, each] = all(present[place :: len(ends)])  # on every rank
        return self._present.get((number, end), False)


def require_shard(shard: Shards) -> None:
    """Call it at each use of a store, as a process group may start at any time."""
    ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    if ranks > 1 and (None in shard if isinstance(shard, Sequence) else shard is None):
        raise HalError(
            f"This process is one of {ranks} ranks, so a prefix_store needs shard=, or the ranks could load each "
            "other's heads. Pass hal.transfer.HeadShard(total_kv_heads, tp_size, tp_rank), or only "
            "HeadShard(total_kv_heads) if this rank has all heads."
        )


def _batch_size(pieces: list[Piece]) -> int:
    """How many such records are read or written within one time-out."""
    return max(1, min(_BATCH_RECORDS, _BATCH_BYTES // pieces[-1].stop))


def slots_at(slots: LayerSlots, positions: np.ndarray) -> LayerSlots:
    """The slots of some tokens, with -1 for a position outside them. Layers that shared their table still do."""
    known: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def chosen(layer: int) -> np.ndarray:
        if id(table := slots(layer)) not in known:
            within = positions.clip(0, table.shape[1] - 1)
            known[id(table)] = table, np.where(within == positions, table[:, within], -1)
        return known[id(table)][1]

    return chosen
