"""Snapshots, and the calls that make them from a cache and put them into one."""

import os
from collections.abc import Sequence

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError
from hal._core.memory import allocating
from hal.transfer import _file
from hal.transfer._manifest import Manifest, SnapshotLayer, packed_fields
from hal.transfer._match import match
from hal.transfer._rows import Rows, allocate, new_bytes
from hal.transfer._side import Layers, Shards, Side, SlotMapping
from hal.transfer._source import Source
from hal.transfer._target import Target


class Snapshot:
    """One rank's heads of one sequence, in host memory and free of any layout or block size.

    Get one from `export_kv`, `KVCache.export_sequence` or `Snapshot.load`.
    """

    def __init__(self, _manifest: Manifest, _rows: list[Rows]) -> None:
        self.manifest, self.rows = _manifest, _rows  # the rows of each layer, and then of each recurrent layer

    @property
    def layers(self) -> tuple[SnapshotLayer, ...]:
        """What it holds of each layer."""
        return self.manifest.layers

    @property
    def num_tokens(self) -> int | None:
        """The sequence's length, freed and evicted tokens included. None if `export_kv` could not know it."""
        return self.manifest.num_tokens

    @property
    def model(self) -> str | None:
        """The model's identity, if it was exported with one."""
        return self.manifest.model

    @property
    def nbytes(self) -> int:
        """Bytes of all its tensors."""
        return sum(tensor.nbytes for rows in self.rows for tensor in rows.values())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. If that fails or is cut short, whatever was at `path` is left as it was."""
        with allocating("saving a snapshot"):
            _file.save(path, self.manifest, self.rows)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Snapshot":
        """Reads what `save` wrote in this or any earlier release, and verifies its checksum."""
        return cls(*_file.load(path))

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self.layers)} layers, num_tokens={self.num_tokens}, {self.nbytes:,} bytes>"


@allocating("an export")
def export_kv(
    backend: Backend,
    layers: Layers,
    slot_mapping: SlotMapping,
    shard: Shards = None,
    *,
    model: str | None = None,
    num_tokens: int | None = None,
    first_position: int | Sequence[int] | None = None,
) -> Snapshot:
    """Copies one sequence out of `layers`.

    slot_mapping: [tokens], or [tokens, kv_heads] with per-head paging; or a list of those, one a layer.
        Slot -1 is no entry: it stands for a freed token, or pads a shorter head.
    shard: this rank's heads, or a list with one a layer. By default the layers hold every head.
    model: any text that identifies the model, for `import_kv` to check.
    num_tokens: the sequence's length. By default the longest layer's, and unknown with per-head paging.
    first_position: of each layer's first entry. By default a layer holds the sequence's last tokens, and a
        per-head layer starts after its leading rows of -1.
    """
    return take(Source(Side(backend, layers, shard), slot_mapping, num_tokens, first_position, model=model))


@allocating("an import")
def import_kv(
    backend: Backend,
    layers: Layers,
    slot_mapping: SlotMapping,
    snapshots: Snapshot | Sequence[Snapshot],
    shard: Shards = None,
    *,
    model: str | None = None,
) -> None:
    """Writes the heads that `shard` owns into `layers`, from snapshots in any order. A refusal writes nothing.

    slot_mapping and shard are as for `export_kv`: each head's entries go, in order, to its slots that are not -1.
    With a slot for every token, -1 skips that token. Equal dtypes are copied bit for bit. Other dtypes, and other
    "layer" scales, are converted by value, saturating. With `model`, the snapshots must name the same one.
    """
    side, listed = Side(backend, layers, shard), snapshot_list(snapshots)
    manifests = [snapshot.manifest for snapshot in listed]
    fill(Target(side, manifests, match(side, manifests, model), slot_mapping), listed)


def snapshot_list(snapshots: Snapshot | Sequence[Snapshot]) -> list[Snapshot]:
    listed = [snapshots] if isinstance(snapshots, Snapshot) else snapshots
    if isinstance(listed, str) or not isinstance(listed, Sequence) or not listed:
        raise HalError(f"snapshots must be a Snapshot or a list of one or more, not {values.show(snapshots)}.")
    return [values.instance("Each of snapshots", snapshot, Snapshot) for snapshot in listed]


@allocating("an export")
def take(source: Source) -> Snapshot:
    layers = source.manifest.layers
    rows = allocate(source.manifest.tensor_counts(), source.side.backend.device)
    for index, layer in enumerate(layers):
        for per, heads in (("entry", range(len(layer.heads))), ("token", range(1))):
            if part := _rows_of(rows[index], layer, per, heads):
                source.read(index, heads, None, part)
    for held, state in zip(rows[len(layers) :], source.states, strict=True):
        for name, tensor in held.items():
            tensor[0] = state[name]
    return Snapshot(source.manifest, rows)


@allocating("an import")
def fill(target: Target, snapshots: list[Snapshot]) -> None:
    """All that needs much memory comes before the first write, so that running out of it changes nothing."""
    prepared = []
    for index, found in enumerate(target.matches):
        for piece in found.pieces:
            snapshot = snapshots[piece.source]
            rows = _rows_of(snapshot.rows[index], snapshot.layers[index], piece.per, piece.theirs)
            converted = target.convert(index, piece, None, rows)
            prepared.append((index, piece, {name: tensor.cpu() for name, tensor in converted.items()}))
    working_bytes = max(target.working_bytes(index, rows) for index, _, rows in prepared)
    new_bytes(working_bytes, target.side.backend.device, on_device=True)  # tried, and freed again
    for index, piece, rows in prepared:
        target.store(index, piece, None, rows)
    for source, theirs, ours in target.state_pieces:
        ours.of(target.states).copy_(theirs.of(snapshots[source].rows[len(target.matches) :]))


def _rows_of(rows: Rows, layer: SnapshotLayer, per: str, heads: range) -> Rows:
    """Some neighbouring heads of a layer's fields for each "entry" or each "token"."""
    part = slice(sum(layer.lengths[: heads.start]), sum(layer.lengths[: heads.stop]))
    return {field.name: rows[field.name][part] for field in packed_fields(layer, per)}
