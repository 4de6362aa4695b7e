"""The receiving end: pairs the offered entries with slots, and writes them."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from hal._core.errors import HalError
from hal._core.formats import dtype_name
from hal.transfer._rows.convert import Encoding, convert
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import LayerMatch, Piece, match_states
from hal.transfer._rows.packed import Rows, new_bytes
from hal.transfer._rows.places import Places, leading_padding, without_padding
from hal.transfer._rows.side import Side, SlotMapping

_WORKING_COPIES = 3  # of a piece: one on the device, the entries that are chosen from it, and room for their indices


class Target:
    """One rank's slots for an arriving sequence. They are all checked at once, so no write can be refused later."""

    def __init__(
        self, side: Side, manifests: Sequence[Manifest], matches: list[LayerMatch], slot_mapping: SlotMapping
    ) -> None:
        self.side, self.manifests, self.matches = side, manifests, matches
        self.places: list[Places] = []
        known: dict[object, Places] = {}
        for index, (table, found) in enumerate(zip(side.tables(slot_mapping), matches, strict=True)):
            _require_extras(index, side, [manifests[piece.source] for piece in found.pieces])
            per_head = side.layers[index].spec.per_head
            key = id(table), found.lengths, found.first_position, per_head
            if key not in known:
                known[key] = _pair(index, table, found, per_head)
            self.places.append(known[key])
        self.state_pieces = match_states(side.states, side.shards[0], manifests)
        self.states = [
            {x.name: new_bytes(x.nbytes, side.backend.device).view(x.dtype).view(x.shape) for x in fields}
            for fields in side.states
        ]
        """Each recurrent layer's tensors, on the host. They are whole once the data has landed."""

    def write(self, index: int, piece: Piece, entries: range | None, rows: Rows) -> None:
        """Stores some entries of a piece, given in its source's format."""
        self.store(index, piece, entries, self.convert(index, piece, entries, rows))

    def convert(self, index: int, piece: Piece, entries: range | None, rows: Rows) -> Rows:
        """`rows` in this side's format: the same rows if they need no change, and else new ones on its device."""
        old = Encoding.described(self.manifests[piece.source].layers[index], piece.theirs)
        new = self.side.format(index, piece.ours)
        if old.equals(new) or piece.per != "entry":
            return rows
        return convert(self._on_device(rows), self.places[index].part(piece.ours, entries).lengths, old, new)

    def store(self, index: int, piece: Piece, entries: range | None, rows: Rows) -> None:
        """Stores what `convert` gave."""
        places = self.places[index].part(piece.ours, entries)
        if places.entries:
            self.side.scatter(index, piece.ours, places, self._on_device(rows))

    def working_bytes(self, index: int, rows: Rows) -> int:
        """An estimate, on the high side, of the device memory that `store` takes for a moment."""
        layer, nbytes = self.side.layers[index], sum(tensor.nbytes for tensor in rows.values())
        if layer.own_layout is not None:  # all its heads pass through float32
            entries = self.places[index].slots.shape[1] * layer.spec.num_kv_heads
            nbytes = max(nbytes, entries * (layer.spec.head_dim + layer.spec.value_dim) * torch.float32.itemsize)
        return _WORKING_COPIES * nbytes

    def _on_device(self, rows: Rows) -> Rows:
        return {name: tensor.to(self.side.backend.device) for name, tensor in rows.items()}


def _require_extras(index: int, side: Side, sources: Sequence[Manifest]) -> None:
    for source, field in itertools.product(sources, side.extras[index]):
        if field not in source.layers[index].extras:
            raise HalError(
                f"Layer {index} keeps {field.name!r} here, as {dtype_name(field.dtype)} {list(field.shape)}, but the "
                "source has no such field. Export from a pool with the same layers."
            )


def _pair(index: int, table: np.ndarray, found: LayerMatch, per_head: bool) -> Places:
    real = np.sort(table[table >= 0])
    if len(twice := real[1:][real[1:] == real[:-1]]):
        raise HalError(f"slot_mapping names slot {twice[0]} twice in layer {index}. Give each entry its own slot.")
    slots = without_padding(table, len(found.lengths))
    if slots.lengths == found.lengths:
        return slots
    # Else -1 may stand for a token that is not wanted, if there is a slot for each entry or for each position.
    length, skipped = found.lengths[0], leading_padding(table)
    extra = table.shape[1] - length
    aligned = len(set(found.lengths)) == 1 and extra in (0, found.first_position) and skipped >= extra
    if aligned and (not per_head or (table[:, skipped:] >= 0).all()):
        return Places(table[:, extra:], found.lengths)
    if len(set(found.lengths)) > 1 and not per_head:
        raise HalError(
            f"The heads' lengths differ in layer {index}: the source has {list(found.lengths)} tokens. "
            "Evicted heads need a cache with per_head=True."
        )
    theirs, ours = (list(each) if per_head else each[0] for each in (found.lengths, slots.lengths))
    raise HalError(
        f"The token count differs in layer {index}: the source has lengths of {theirs} tokens from first_position "
        f"{found.first_position} on, but slot_mapping has {ours} slots. Pass one slot for each."
    )
