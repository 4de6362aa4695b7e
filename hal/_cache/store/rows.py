"""Copies between the pool's pages and records."""

import math

import numpy as np
import torch

from hal._cache.geometry import Kind
from hal._cache.state import StateLayout
from hal._cache.store.records import Format, Piece, WriterKind
from hal._core.fields import Field
from hal._core.layer import LayerCache
from hal.transfer._rows import Places, new_bytes
from hal.transfer._states import state_runs


def _new_records(count: int, pieces: list[Piece], device: torch.device) -> torch.Tensor:
    """uint8 [count, bytes] on the host."""
    return new_bytes(count * pieces[-1].stop, device).view(count, -1)


def pack(form: Format, kind: Kind, described: WriterKind, pages: np.ndarray) -> torch.Tensor:
    """This rank's records, without their checksums, of columns with `pages` [columns, lanes]."""
    device, count = form.side.backend.device, len(pages)
    pieces = form.pieces(described, form.shard.tp_size, form.shard.tp_rank)
    records, tokens = _new_records(count, pieces, device), count * kind.span
    slots = (pages.T[:, :, None].astype(np.int64) * kind.span + np.arange(kind.span)).reshape(len(kind.lanes), tokens)
    places = _Places(form, kind, slots)
    for own in _by_layer_and_count(pieces):
        index, heads = own[0].layer, range(len(own[0].heads))
        layer = form.side.layers[index]
        if _copies_in_runs(layer, own):
            run = layer.spec.block_size
            where = _runs(places.of(index, heads), layer, run)
            for piece in own:
                held = _record_runs(records, piece, kind.span, run)
                held[...] = _cache_runs(layer, piece, run)[where].reshape(held.shape)
            continue
        rows = {piece.field.name: _new_rows(piece.field, len(heads) * tokens, device) for piece in own}
        form.side.gather(index, heads, places.of(index, heads), rows)
        for piece in own:
            by_head = _as_bytes(rows[piece.field.name]).view(len(heads), count, -1)
            records[:, piece.start : piece.stop].unflatten(1, (len(heads), -1)).copy_(by_head.transpose(0, 1))
    return records


def unpack(
    form: Format, kind: Kind, pieces: list[Piece], records: torch.Tensor, tokens: range, slots: np.ndarray, span: int
) -> None:
    """Writes `tokens` of consecutive records, each of `span` tokens, to `slots` [the kind's lanes, tokens].

    A piece's heads are those that the records hold. Any of them that this rank owns are written.
    """
    device, places = form.side.backend.device, _Places(form, kind, slots)
    for own in _by_layer_and_count(pieces):
        index, theirs = own[0].layer, own[0].heads
        layer = form.side.layers[index]
        ours = form.side.shards[index].heads if own[0].field.per == "entry" else range(1)
        first, stop = max(theirs.start, ours.start), min(theirs.stop, ours.stop)
        if first >= stop:
            continue
        given, heads = slice(first - theirs.start, stop - theirs.start), range(first - ours.start, stop - ours.start)
        if _copies_in_runs(layer, own):
            run = math.gcd(span, layer.spec.block_size, tokens.start, tokens.stop)
            where = *_runs(places.of(index, heads), layer, run), slice(heads.start, heads.stop)
            for piece in own:
                held = _record_runs(records, piece, span, run)[:, :, given]
                runs = held.reshape(-1, *held.shape[2:])[tokens.start // run : tokens.stop // run]
                _cache_runs(layer, piece, run)[where] = runs
            continue
        rows = {}
        for piece in own:
            by_record = records[:, piece.start : piece.stop].unflatten(1, (len(theirs), span, -1))
            data = by_record[:, given].transpose(0, 1).flatten(1, 2)[:, tokens.start : tokens.stop]
            rows[piece.field.name] = _new_rows(piece.field, len(heads) * len(tokens), device)
            _as_bytes(rows[piece.field.name]).view(data.shape).copy_(data)
        form.side.scatter(index, heads, places.of(index, heads), rows)


def pack_state(form: Format, layout: StateLayout, pages: np.ndarray) -> torch.Tensor:
    """This rank's records, without their checksums, of the states in `pages` [states, lanes]."""
    pieces = form.state_pieces(form.shard.tp_size)
    records = _new_records(len(pages), pieces, form.side.backend.device)
    for record, own in zip(records, pages, strict=True):
        states = [layout.read(own, layer) for layer in range(len(form.geometry.states))]
        for piece in pieces:
            record[piece.start : piece.stop].copy_(_as_bytes(states[piece.layer][piece.field.name]))
    return records


def state_ranks(form: Format, tp_size: int) -> list[int]:
    """The ranks of a group of `tp_size` that hold this rank's state."""
    pairs = zip(form.state_pieces(tp_size), form.state_pieces(form.shard.tp_size), strict=True)
    runs = (state_runs(ours.layer, theirs.field, tp_size, ours.field, form.shard) for theirs, ours in pairs)
    return sorted({rank for own in runs for rank, *_ in own})


def unpack_state(
    form: Format, layout: StateLayout, tp_size: int, records: dict[int, torch.Tensor], pages: np.ndarray
) -> None:
    """Writes this rank's state from the record of each of `state_ranks`."""
    whole = layout.blank()
    for theirs, ours in zip(form.state_pieces(tp_size), form.state_pieces(form.shard.tp_size), strict=True):
        target = _as_bytes(layout.fields(whole, ours.layer)[ours.field.name])
        for rank, read, write, size in state_runs(ours.layer, theirs.field, tp_size, ours.field, form.shard):
            target[write : write + size].copy_(records[rank][theirs.start + read :][:size])
    layout.write(pages, whole)


class _Places:
    """Layers that share their lanes share the indices that are worked out for them."""

    def __init__(self, form: Format, kind: Kind, slots: np.ndarray) -> None:
        self._geometry, self._kind, self._slots = form.geometry, kind, slots
        self._known: dict[tuple[range, range], Places] = {}

    def of(self, layer: int, heads: range) -> Places:
        lanes = self._geometry.lanes[layer]
        if (lanes, heads) not in self._known:
            chosen = lanes[heads.start : heads.stop] if self._geometry.per_head else lanes
            slots = self._slots[np.searchsorted(self._kind.lanes, chosen)]
            self._known[lanes, heads] = Places(slots, (slots.shape[1],) * len(heads), heads.start)
        return self._known[lanes, heads]


def _copies_in_runs(layer: LayerCache, pieces: list[Piece]) -> bool:
    """Whether runs of tokens can move straight between records and blocks.

    numpy makes that copy on one thread. A team of torch's threads would wait for those that read and hash the records.
    """
    standard = layer.own_layout is None and not layer.spec.per_head
    return layer.device.type == "cpu" and standard and pieces[0].field.per == "entry"


def _runs(places: Places, layer: LayerCache, run: int) -> tuple[np.ndarray, np.ndarray]:
    """For each `run` of the places' tokens, its block and its number within that block."""
    return np.divmod(places.slots[0, ::run] // run, layer.spec.block_size // run)


def _cache_runs(layer: LayerCache, piece: Piece, run: int) -> np.ndarray:
    """One of the layer's tensors as a view [blocks, runs, heads, run, bytes]."""
    tensor = layer.as_nhd(layer.block_tensors()[piece.field.name]).detach()
    as_bytes = (tensor if piece.field.shape else tensor[..., None]).view(torch.uint8)
    runs: np.ndarray = as_bytes.unflatten(1, (-1, run)).transpose(2, 3).numpy()
    return runs


def _record_runs(records: torch.Tensor, piece: Piece, span: int, run: int) -> np.ndarray:
    """A piece of each record as a view [records, runs, heads, run, bytes]."""
    held = records.numpy()[:, piece.start : piece.stop]
    return held.reshape(len(held), len(piece.heads), span // run, run, -1).swapaxes(1, 2)


def _by_layer_and_count(pieces: list[Piece]) -> list[list[Piece]]:
    """A layer's fields for each entry move together, and so do those for each token."""
    groups: dict[tuple[int, str], list[Piece]] = {}
    for piece in pieces:
        groups.setdefault((piece.layer, piece.field.per), []).append(piece)
    return list(groups.values())


def _new_rows(field: Field, count: int, device: torch.device) -> torch.Tensor:
    return torch.empty((count, *field.shape), dtype=field.dtype, device=device)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
