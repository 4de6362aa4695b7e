"""Snapshots, and the calls that make them from a cache and put them into one."""

import os
from collections.abc import Sequence

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError
from hal._core.memory import allocating
from hal.transfer._rows.manifest import Manifest, SnapshotLayer, packed_fields
from hal.transfer._rows.match import match
from hal.transfer._rows.packed import Rows, allocate, new_bytes
from hal.transfer._rows.side import Layers, Shards, Side, SlotMapping
from hal.transfer._rows.source import Source
from hal.transfer._rows.target import Target
from hal.transfer._snapshot import file


class Snapshot:
    """One rank's heads of one sequence, in host memory and free of any layout or block size.

    Get one from `export_kv`, `KVCache.export_sequence` or `Snapshot.load`. A snapshot of a device's cache is
    pinned. A large one of a CPU cache reuses the memory of the last that was freed, unless the system took it back.
    """

    def __init__(self, _manifest: Manifest, _rows: list[Rows]) -> None:
        self.manifest, self.rows = _manifest, _rows  # the rows of each layer, and then of each recurrent layer

    @property
    def layers(self) -> tuple[SnapshotLayer, ...]:
        """What it holds of each layer."""
        return self.manifest.layers

    @property
    def num_tokens(self) -> int | None:
        """The sequence's length, with freed and evicted tokens. It is None if `export_kv` could not know it."""
        return self.manifest.num_tokens

    @property
    def model(self) -> str | None:
        """The model's identity, if it was exported with one."""
        return self.manifest.model

    @property
    def nbytes(self) -> int:
        """The size of all its tensors, in bytes."""
        return sum(tensor.nbytes for rows in self.rows for tensor in rows.values())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the snapshot as a safetensors file.

        Args:
            path: The file. If the save fails or is cut short, whatever was there is left as it was.

        Raises:
            HalError: If the file cannot be written.
        """
        with allocating("saving a snapshot"):
            file.save(path, self.manifest, self.rows)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Snapshot":
        """Reads a file that `save` wrote, in any version of the format, and verifies its checksum.

        The sizes that it states are checked against the file's before anything is allocated. The file is never mapped,
        because the system ends a process whose mapped file shrinks.

        Args:
            path: The file.

        Returns:
            The snapshot.

        Raises:
            HalError: If the file is missing, truncated, damaged or not a snapshot.
            UnsupportedError: If a later release wrote it in a newer version of the format.
        """
        return cls(*file.load(path))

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
    """Copies one sequence out of a cache, into a snapshot on the host.

    Args:
        backend: The backend that the layers belong to.
        layers: One layer, or a list of them.
        slot_mapping: The sequence's slots, `[tokens]`, or `[tokens, kv_heads]` with per-head paging. It may also be a
            list of those, with one for each layer. Slot -1 stands for a freed token, or pads a shorter head.
        shard: This rank's heads, or a list with one shard for each layer. By default the layers hold every head.
        model: Any text that identifies the weights, for `import_kv` to check.
        num_tokens: The sequence's length. By default it is the longest layer's, and unknown with per-head paging.
        first_position: The position of the first entry, for all layers or for each. By default a layer holds the
            sequence's last tokens, and a per-head layer starts after its leading slots of -1.

    Returns:
        The snapshot.

    Raises:
        HalError: If an argument is malformed, a slot is out of range, or memory runs out.
        UnsupportedError: If the backend cannot serve a layer.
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
    """Writes this rank's heads of one sequence into a cache. A refusal writes nothing.

    Rows in the cache's own format are copied bit for bit. Rows with another dtype, fixed scale or rotation are
    converted by value, and numbers that are too large saturate. An import that converts holds the whole converted
    sequence on the host before it writes, so that running out of memory changes nothing.

    A backend with its own layout is read and written through its `load` and `store`. An export from it is exact. An
    import of quantised data is exact if the format and the kind of scales agree, and the backend accepts float32
    inputs. Rotated rows, and those with a scale for each group of numbers, enter and leave it only up to rounding.

    A pool's snapshot with token fields or recurrent state is refused, as plain layers have nowhere to put them.

    Args:
        backend: The backend that the layers belong to.
        layers: One layer, or a list of them.
        slot_mapping: The slots to fill, shaped as for `export_kv`. Each head's entries go, in order, to its slots that
            are not -1. If there is a slot for every token, -1 skips that token.
        snapshots: One snapshot, or those of several ranks in any order. Together they must hold this rank's heads.
        shard: This rank's heads, as for `export_kv`.
        model: If it is given, the snapshots must name the same model.

    Raises:
        HalError: If a head is missing, the model, the head sizes or the token count differ, or memory runs out.
        UnsupportedError: If the backend cannot serve a layer.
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
    """Writes the snapshots. It allocates before its first write, so that running out of memory changes nothing."""
    prepared = []
    for index, found in enumerate(target.matches):
        for piece in found.pieces:
            snapshot = snapshots[piece.source]
            rows = _rows_of(snapshot.rows[index], snapshot.layers[index], piece.per, piece.theirs)
            converted = target.convert(index, piece, None, rows)
            prepared.append((index, piece, {name: tensor.cpu() for name, tensor in converted.items()}))
    working_bytes = max(target.working_bytes(index, rows) for index, _, rows in prepared)
    new_bytes(working_bytes, target.side.backend.device, on_device=True)  # only to see that there is room
    for index, piece, rows in prepared:
        target.store(index, piece, None, rows)
    for source, theirs, ours in target.state_pieces:
        ours.of(target.states).copy_(theirs.of(snapshots[source].rows[len(target.matches) :]))


def _rows_of(rows: Rows, layer: SnapshotLayer, per: str, heads: range) -> Rows:
    """Some neighbouring heads of a layer's fields for each "entry" or each "token"."""
    part = slice(sum(layer.lengths[: heads.start]), sum(layer.lengths[: heads.stop]))
    return {field.name: rows[field.name][part] for field in packed_fields(layer, per)}
