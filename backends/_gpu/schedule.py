"""Cuts a step into work items on the host: tiles of queries, with long ones split by keys to fill the GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import hal
from hal_backends._gpu.layouts import MERGE_ROWS, Item, Merge, Span

_KEY_STEP = 64  # splits are whole tiles of keys


class Work(NamedTuple):
    """Lists of `Item`, `Item`, `Merge` and `Span` records, and the rows of partial results that they fill."""

    narrow: np.ndarray
    wide: np.ndarray
    merges: np.ndarray
    spans: np.ndarray
    partial_rows: int


class Sizes(NamedTuple):
    """How many there are of each of `Work`."""

    narrow: int
    wide: int
    merges: int
    spans: int
    partial_rows: int


@dataclass(frozen=True)
class Tiling:
    rows: int
    items: int
    """How many work items fill the GPU."""
    least_keys: int
    """Below this, a split costs more than it gains."""


@dataclass(frozen=True)
class Scheduler:
    group: int
    lists: int
    """Block lists of a sequence."""
    causal: bool
    window: int | None
    narrow: Tiling
    wide: Tiling

    def work(self, step: hal.Step) -> Work:
        q_lens = np.repeat(step.q_lens.numpy().astype(np.int64), self.lists)
        spans = np.empty((len(q_lens), len(Span)), np.int64)
        spans[:, Span.TOKEN] = np.repeat(_starts(q_lens[:: self.lists]), self.lists)
        spans[:, Span.QUERIES] = q_lens
        spans[:, Span.TABLE] = np.arange(len(q_lens)) * step.block_tables.shape[2]
        spans[:, Span.END] = step.kv_lens.numpy().ravel()
        spans[:, Span.BEGIN] = self._first_key(spans[:, Span.END] - q_lens)
        is_wide = q_lens * self.group > max(self.narrow.rows, self.group)
        items, merges, partial_rows = [], [], 0
        for tiling, chosen in ((self.narrow, ~is_wide), (self.wide, is_wide)):
            tiles = self._tiles(spans, np.where(chosen, q_lens * self.group, 0), tiling.rows)
            split, joins, partial_rows = self._split(tiles, tiling, partial_rows)
            # The longest start first, so that none is left running alone at the end.
            items.append(split[np.argsort(split[:, Item.BEGIN] - split[:, Item.END], kind="stable")])
            merges.append(joins)
        return Work(items[0], items[1], np.concatenate(merges), spans, partial_rows)

    def most(self, capacity: hal.Capacity) -> Sizes:
        """Bounds on the work of any step within `capacity`."""
        narrow = min(capacity.seqs, capacity.tokens) * -(-self.group // self.narrow.rows)
        wide_seqs = min(capacity.seqs, capacity.tokens // (max(self.narrow.rows // self.group, 1) + 1))
        wide = wide_seqs and capacity.tokens * self.group // self.wide.rows + wide_seqs
        items, merges, partial_rows = [], 0, 0
        for tiling, tiles in ((self.narrow, narrow), (self.wide, wide)):
            # A split is no shorter than all the keys over `tiling.items`, which bounds the cuts and the tiles cut.
            cuts = tiling.items if tiles and capacity.kv_len > tiling.least_keys else 0
            items.append(tiles * self.lists + cuts)
            merges += cuts * -(-tiling.rows // MERGE_ROWS)
            partial_rows += 2 * cuts * tiling.rows
        return Sizes(items[0], items[1], merges, capacity.seqs * self.lists, partial_rows)

    def _first_key(self, position: np.ndarray) -> np.ndarray:
        return np.zeros_like(position) if self.window is None else np.maximum(position - self.window + 1, 0)

    def _tiles(self, spans: np.ndarray, rows: np.ndarray, tile_rows: int) -> np.ndarray:
        owner, place = _expand(-(-rows // tile_rows))
        span, first_row = spans[owner], place * tile_rows
        step, lane = np.divmod(first_row, self.group)
        count = np.minimum(rows[owner] - first_row, tile_rows)
        position = span[:, Span.END] - span[:, Span.QUERIES] + step
        tiles = np.empty((len(owner), len(Item)), np.int64)
        tiles[:, Item.TOKEN] = span[:, Span.TOKEN] + step
        tiles[:, Item.LANE] = lane
        tiles[:, Item.ROWS] = count
        tiles[:, Item.HEAD] = owner % self.lists
        tiles[:, Item.PARTIAL] = -1
        tiles[:, Item.TABLE] = span[:, Span.TABLE]
        tiles[:, Item.POSITION] = position
        tiles[:, Item.BEGIN] = self._first_key(position)
        last_position = position + (lane + count - 1) // self.group
        tiles[:, Item.END] = np.maximum(last_position + 1, 0) if self.causal else span[:, Span.END]
        return tiles

    def _split(self, tiles: np.ndarray, tiling: Tiling, partial_rows: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Work items, merge records, and the partial rows that are taken after them."""
        lengths = tiles[:, Item.END] - tiles[:, Item.BEGIN]
        longest = max(tiling.least_keys, _whole_tiles(-(-int(lengths.sum()) // tiling.items)))
        if lengths.max(initial=0) <= longest:
            return tiles, np.empty((0, len(Merge)), np.int64), partial_rows
        splits = np.maximum(-(-lengths // longest), 1)
        each = -(-lengths // (splits * _KEY_STEP)) * _KEY_STEP
        rows = np.where(splits > 1, tiles[:, Item.ROWS], 0)
        first_partial = partial_rows + _starts(rows * splits)

        owner, place = _expand(splits)
        items = tiles[owner]
        items[:, Item.BEGIN] = np.minimum(items[:, Item.BEGIN] + place * each[owner], items[:, Item.END])
        items[:, Item.END] = np.minimum(items[:, Item.BEGIN] + each[owner], items[:, Item.END])
        items[:, Item.PARTIAL] = np.where(rows[owner], first_partial[owner] + place * rows[owner], -1)

        owner, place = _expand(-(-rows // MERGE_ROWS))
        merges = tiles[owner, : len(Merge)]
        merges[:, Merge.LANE] += place * MERGE_ROWS
        merges[:, Merge.ROWS] = np.minimum(rows[owner] - place * MERGE_ROWS, MERGE_ROWS)
        merges[:, Merge.PARTIAL] = first_partial[owner] + place * MERGE_ROWS
        merges[:, Merge.STRIDE] = rows[owner]
        merges[:, Merge.SPLITS] = splits[owner]
        return items, merges, partial_rows + int((rows * splits).sum())


def _whole_tiles(keys: int) -> int:
    return -(-keys // _KEY_STEP) * _KEY_STEP


def _starts(counts: np.ndarray) -> np.ndarray:
    starts: np.ndarray = np.cumsum(counts) - counts
    return starts


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 0, 1]: owners [0, 0, 2] and places [0, 1, 0]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - _starts(counts)[owner]
