"""The store's format: how records are named, and what lies in them. docs/prefix-store.md defines it."""

import dataclasses
import json
from hashlib import sha256
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from hal._cache.geometry import Geometry
from hal._cache.storage import PoolStorage
from hal._core.dtypes import dtype_name
from hal._core.errors import HalError
from hal._core.fields import Field, attention_fields
from hal.transfer._shard import HeadShard
from hal.transfer._side import Shards, Side

VERSION = 1
CHECKSUM_BYTES = 32

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**20)]


class WriterKind(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Some layers, and how many tokens of them a record holds. Recurrent state has no layers, and a span of 1."""

    layers: tuple[int, ...]
    span: _Size


class Writer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a pool cuts a sequence into records. It adds this to the store, so that any other pool can find them."""

    hash_unit: _Size
    tp_size: _Size
    kinds: tuple[WriterKind, ...]


class Piece(NamedTuple):
    """One field of one layer in a record, as `heads` runs of a span of entries."""

    layer: int
    field: Field
    heads: range
    """Their global numbers. A field for each token counts as head 0."""
    start: int
    stop: int


class Format:
    """What one rank of one model stores, and the records that a pool with the same format would make of it."""

    def __init__(self, geometry: Geometry, storage: PoolStorage, model: str, shard: Shards) -> None:
        self.geometry = geometry
        pairs = zip(geometry.token_fields, storage.extras, strict=True)
        extras = [{field: tensors[field] for field in fields} for fields, tensors in pairs]
        self.side = Side(storage.backend, storage.layers, shard, extras, geometry.states)
        self.shard = self.side.shards[0]
        if any((each.tp_size, each.tp_rank) != (self.shard.tp_size, self.shard.tp_rank) for each in self.side.shards):
            raise HalError("The layers' shards differ in tp_size or tp_rank. Give them all this rank's.")
        kinds = (
            WriterKind(tuple(layer for layer, own in enumerate(geometry.lanes) if own.start in kind.lanes), kind.span)
            for kind in geometry.kinds
        )
        self.writer = Writer(geometry.hash_unit, self.shard.tp_size, tuple(kinds))
        layers = [self._describe(layer) for layer in range(len(geometry.specs))]
        states = [[self._whole(field) for field in fields] for fields in geometry.states]
        self.group = sha256(json.dumps([VERSION, model, layers, states]).encode()).hexdigest()
        """Names everything but the tokens that a record's numbers depend on."""

    def writers(self, texts: list[bytes]) -> list[Writer]:
        """This pool's own, and then those of the others that it can read. Any other text is ignored."""
        found = {self.writer: None}
        for text in texts:
            try:
                writer = msgspec.json.decode(text, type=Writer)
                self._check(writer)
            except (msgspec.DecodeError, HalError):
                continue
            found[writer] = None
        return list(found)

    def names(self, writer: Writer, rank: int, keys: list[bytes]) -> list[str]:
        """The names of a rank's records, for keys as the writer's pool has them."""
        stem = b"%s %s %d " % (self.group.encode(), msgspec.json.encode(writer), rank)
        return [sha256(stem + key).hexdigest() for key in keys]

    def pieces(self, kind: WriterKind, tp_size: int, rank: int) -> list[Piece]:
        pieces, start = [], CHECKSUM_BYTES
        for layer in kind.layers:
            heads = HeadShard(self.side.shards[layer].total_kv_heads, tp_size, rank).heads
            for field in (*attention_fields(self.geometry.specs[layer]), *self.geometry.token_fields[layer]):
                own = heads if field.per == "entry" else range(1)
                pieces.append(Piece(layer, field, own, start, start + len(own) * kind.span * field.nbytes))
                start = pieces[-1].stop
        return pieces

    def state_pieces(self, tp_size: int) -> list[Piece]:
        """The fields of a state as a rank of `tp_size` has them. Their `layer` is the recurrent layer."""
        pieces, start = [], CHECKSUM_BYTES
        for layer, fields in enumerate(self.geometry.states):
            for field in fields:
                if tp_size != self.shard.tp_size:
                    field = _resharded(field, self.shard.tp_size, tp_size)
                pieces.append(Piece(layer, field, range(1), start, start + field.nbytes))
                start = pieces[-1].stop
        return pieces

    def _check(self, writer: Writer) -> None:
        retentions = self.geometry.retentions
        layers = sorted(layer for kind in writer.kinds for layer in kind.layers)
        states = sum(not kind.layers for kind in writer.kinds)
        if layers != list(range(len(retentions))) or states != bool(self.geometry.states):
            raise HalError("It has other layers.")
        if any(kind.layers and kind.span % writer.hash_unit for kind in writer.kinds):
            raise HalError("Its records end where it has no hash.")
        for kind in writer.kinds:
            self.pieces(kind, writer.tp_size, 0)
        self.state_pieces(writer.tp_size)

    def _describe(self, layer: int) -> list[object]:
        spec, attention = self.geometry.specs[layer], self.geometry.attentions[layer]
        fields = [self._whole(field) for field in (*attention_fields(spec), *self.geometry.token_fields[layer])]
        heads, scales = self.side.shards[layer].total_kv_heads, list(self.side.scales[layer].values())
        # These two came later, and a layer that uses neither must keep its name.
        later = [spec.value_dtype, spec.rotate] if spec.value_dtype or spec.rotate else []
        return [heads, spec.dtype, spec.latent_dim, fields, scales, attention.window, attention.chunk, *later]

    def _whole(self, field: Field) -> list[object]:
        """A field as all ranks have it together."""
        if field.shards is None:
            return [field.name, dtype_name(field.dtype), field.shape]
        runs = [run * self.shard.tp_size for run in field.shards]
        return [field.name, dtype_name(field.dtype), (runs, *field.shape[1:])]


def _resharded(field: Field, our_ranks: int, their_ranks: int) -> Field:
    if field.shards is None or any(run * our_ranks % their_ranks for run in field.shards):
        raise HalError(f"State {field.name!r} cannot move between these TP degrees.")
    shards = tuple(run * our_ranks // their_ranks for run in field.shards)
    return dataclasses.replace(field, shape=(sum(shards), *field.shape[1:]), shards=shards)


def checksum(name: str, record: np.ndarray) -> bytes:
    """Covers the name too, so that one record cannot pass for another."""
    digest = sha256(name.encode())
    digest.update(record[CHECKSUM_BYTES:].data)
    return digest.digest()
