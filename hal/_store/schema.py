"""How one model's records are named, and what lies in them. This package's docstring defines both."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import torch

from hal._core.errors import HalError
from hal._core.fields import Field, attention_fields
from hal._core.formats import dtype_name
from hal._core.prefix_keys import Prompt, digest
from hal._store.catalog import model_id, record_name, tenant_id
from hal._store.records import CHECKSUM_BYTES
from hal.transfer._rows.packed import Chunks, Rows, new_bytes
from hal.transfer._rows.places import Places
from hal.transfer._rows.shards import HeadShard, StatePiece, state_pieces
from hal.transfer._rows.side import Side

LayerSlots = Callable[[int], np.ndarray]
"""For a layer, the slots [1, entries] of some tokens, or [kv_heads, entries] with per-head paging."""

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
logger = logging.getLogger(__name__)


class RecordKind(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Some layers, and how many tokens of them a record holds. Recurrent state has no layers, and a span of 1."""

    layers: tuple[int, ...]
    span: _Size


class Writer(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How a client cuts a sequence into records. It adds this to the store, so that any other can find them."""

    hash_unit: _Size
    tp_size: _Size
    kinds: tuple[RecordKind, ...]
    version: Literal[1, 2] = 1
    model: str = ""
    """What `hal store` calls the model. It is no part of any name."""


class Piece(NamedTuple):
    """One field of one layer in a record, as `heads` runs of a span of entries."""

    layer: int
    field: Field
    heads: range
    """Their global numbers. A field for each token or sequence counts as head 0."""
    start: int
    stop: int


class Schema:
    """What one rank of one model stores.

    side: its layers, with no extra fields but those for each token.
    reaches: each layer's window and chunk.
    shard: this rank's, if it has only recurrent layers.
    """

    def __init__(
        self, model: str, side: Side, reaches: Sequence[tuple[int | None, int | None]], shard: HeadShard | None = None
    ) -> None:
        self.side, self.shard = side, side.shards[0] if side.shards else shard or HeadShard(1)
        if any((each.tp_size, each.tp_rank) != (self.shard.tp_size, self.shard.tp_rank) for each in side.shards):
            raise HalError("The layers' shards differ in tp_size or tp_rank. Give them all this rank's.")
        self._fields = [(*attention_fields(x.spec), *own) for x, own in zip(side.layers, side.extras, strict=True)]
        self._tokens_per_entry = [layer.spec.tokens_per_entry for layer in side.layers]
        layers = [self._describe(layer, reach) for layer, reach in enumerate(reaches)]
        states = [[self._whole(field) for field in fields] for fields in side.states]
        self.group = sha256(json.dumps([1, model, layers, states]).encode()).hexdigest()
        """Names everything but the tokens that a record's numbers depend on."""

    # Names.

    def names(self, writer: Writer, number: int, rank: int, prompt: Prompt, ends: Sequence[int]) -> list[str]:
        """The names of a rank's records of the writer's kind `number`, which end at these tokens."""
        stem, kind = (
            b"%s %s %d " % (self.group.encode(), msgspec.json.encode(writer), rank),
            number.to_bytes(4, "little"),
        )
        hashes = [sha256(stem + digest(prompt, writer.hash_unit, end) + kind).hexdigest() for end in ends]
        if writer.version == 1:
            return hashes
        tenant = tenant_id(model := model_id(self.group), prompt.salt)
        return [record_name(digits, model, tenant, end) for digits, end in zip(hashes, ends, strict=True)]

    def writers(self, texts: list[bytes]) -> Iterator[Writer]:
        """Those whose records this rank can read."""
        for text in texts:
            try:
                writer = msgspec.json.decode(text, type=Writer)
                self._check(writer)
            except (msgspec.DecodeError, HalError) as error:
                logger.debug("One of the prefix store's writers is passed over: %s", error)
            else:
                yield msgspec.structs.replace(writer, model="")

    def ranks(self, kind: RecordKind, tp_size: int) -> list[int]:
        """The writer's ranks that have this rank's part. Of a head's replicas, the nearest rank is taken."""
        if not kind.layers:
            return sorted({piece.source for _, piece in self._state_pieces(tp_size)})
        nearest, ranks = self.shard.tp_rank * tp_size // self.shard.tp_size, set()
        for own in {self.side.shards[layer] for layer in kind.layers}:
            for head in own.heads:
                first = head * tp_size // own.total_kv_heads
                ranks.add(min(max(nearest, first), first + max(1, tp_size // own.total_kv_heads) - 1))
        return sorted(ranks)

    def tokens_per_entry(self, layers: Sequence[int]) -> int:
        """That of the layers in one record."""
        return self._tokens_per_entry[layers[0]] if layers else 1

    def _check(self, writer: Writer) -> None:
        layers = sorted(layer for kind in writer.kinds for layer in kind.layers)
        states = sum(not kind.layers for kind in writer.kinds)
        if layers != list(range(len(self._fields))) or states != bool(self.side.states):
            raise HalError("It has other layers.")
        if any(kind.layers and kind.span % writer.hash_unit for kind in writer.kinds):
            raise HalError("Its records end where it has no hash.")
        for kind in writer.kinds:
            ratio = self.tokens_per_entry(kind.layers)
            if kind.span % ratio or any(self._tokens_per_entry[layer] != ratio for layer in kind.layers):
                raise HalError("Its records do not hold whole entries.")
            self.pieces(kind, writer.tp_size, 0)

    def _describe(self, layer: int, reach: tuple[int | None, int | None]) -> list[object]:
        spec, fields = self.side.layers[layer].spec, [self._whole(field) for field in self._fields[layer]]
        heads, scales = self.side.shards[layer].total_kv_heads, list(self.side.scales[layer].values())
        # These came later, and a layer that does not use them must keep its name.
        later: list[object] = [spec.value_dtype, spec.rotate] if spec.value_dtype or spec.rotate else []
        later += [spec.tokens_per_entry] if spec.tokens_per_entry > 1 else []
        return [heads, spec.dtype, spec.latent_dim, fields, scales, *reach, *later]

    def _whole(self, field: Field) -> list[object]:
        """A field as all ranks have it together."""
        if field.shards is None:
            return [field.name, dtype_name(field.dtype), field.shape]
        runs = [run * self.shard.tp_size for run in field.shards]
        return [field.name, dtype_name(field.dtype), (runs, *field.shape[1:])]

    # Contents. Records are uint8 [records, bytes] on the host.

    def pieces(self, kind: RecordKind, tp_size: int, rank: int) -> list[Piece]:
        """What lies in a record of that rank. In a state's record, `layer` counts the recurrent layers."""
        pieces, start, entries = [], CHECKSUM_BYTES, kind.span // self.tokens_per_entry(kind.layers)
        for layer in kind.layers or range(len(self.side.states)):
            for field in self._fields[layer] if kind.layers else self.side.states[layer]:
                heads = range(1)
                if field.per == "entry":
                    heads = HeadShard(self.side.shards[layer].total_kv_heads, tp_size, rank).heads
                elif field.per == "sequence" and tp_size != self.shard.tp_size:
                    field = _resharded(field, self.shard.tp_size, tp_size)
                pieces.append(Piece(layer, field, heads, start, start + len(heads) * entries * field.nbytes))
                start = pieces[-1].stop
        return pieces

    def new_records(self, count: int, nbytes: int) -> np.ndarray:
        return new_bytes(count * nbytes, self.side.backend.device).view(count, nbytes).numpy()

    def parts(
        self, pieces: list[Piece], records: np.ndarray, slots: LayerSlots
    ) -> Iterator[tuple[int, range, Places, Chunks]]:
        """The arguments by which `side` copies this rank's heads to or from the records, a layer at a time."""
        known: dict[object, Places] = {}  # layers that share their slots share the indices too
        for (layer, per, theirs), own in itertools.groupby(pieces, lambda x: (x.layer, x.field.per, x.heads)):
            ours = self.side.shards[layer].heads if per == "entry" else range(1)
            first, stop = max(theirs.start, ours.start), min(theirs.stop, ours.stop)
            if first >= stop:
                continue
            heads, table = range(first - ours.start, stop - ours.start), slots(layer)
            places = known.setdefault((id(table), len(ours)), Places(table, (table.shape[1],) * len(ours))).part(heads)
            given, chunks = slice(first - theirs.start, stop - theirs.start), {}
            for _, field, _, start, end in own:
                chunks[field] = records[:, start:end].reshape(len(records), len(theirs), -1, field.nbytes)[:, given]
            yield layer, heads, places, chunks

    def unpack_state(self, tp_size: int, records: dict[int, np.ndarray], into: Sequence[Rows]) -> None:
        """Fills each recurrent layer's contiguous tensors from the record of each of `ranks`."""
        for start, (rank, theirs, ours) in self._state_pieces(tp_size):
            ours.of(into).copy_(torch.from_numpy(records[rank][start + theirs.start : start + theirs.stop]))

    def _state_pieces(self, tp_size: int) -> Iterator[tuple[int, StatePiece]]:
        """Each comes with the start of its field in a record."""
        pieces = self.pieces(RecordKind((), 1), tp_size, 0)
        for theirs, ours in zip(pieces, itertools.chain(*self.side.states), strict=True):
            yield from ((theirs.start, x) for x in state_pieces(theirs.layer, theirs.field, tp_size, ours, self.shard))


def _resharded(field: Field, our_ranks: int, their_ranks: int) -> Field:
    if field.shards is None or any(run * our_ranks % their_ranks for run in field.shards):
        raise HalError(f"State {field.name!r} cannot move between these TP degrees.")
    shards = tuple(run * our_ranks // their_ranks for run in field.shards)
    return dataclasses.replace(field, shape=(sum(shards), *field.shape[1:]), shards=shards)
