"""Cuts a step into work items on the host: tiles of queries, with long ones split by keys to fill the GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import hal
from hal_backends._arithmetic import cdiv, round_up
from hal_backends._gpu.layouts import MERGE_ROWS, Item, Merge

_SPLIT_UNIT = 64  # splits are whole tiles of keys
_NO_ITEMS, _NO_MERGES = np.empty((0, len(Item)), np.int64), np.empty((0, len(Merge)), np.int64)


class Sizes(NamedTuple):
    """The length of each list in a `Work`, and its rows of partial results."""

    narrow: int
    wide: int
    merges: int
    spans: int
    partial_rows: int


class Work(NamedTuple):
    """A step's work lists.

    Attributes:
        narrow: The `Item` records of sequences with few queries.
        wide: The `Item` records of the other sequences.
        merges: The `Merge` records that join the results of split tiles.
        spans: One `Item` record for each block list, for scoring keys.
        partial_rows: How many rows of partial results the split tiles fill.
    """

    narrow: np.ndarray
    wide: np.ndarray
    merges: np.ndarray
    spans: np.ndarray
    partial_rows: int

    @property
    def sizes(self) -> Sizes:
        return Sizes(len(self.narrow), len(self.wide), len(self.merges), len(self.spans), self.partial_rows)


@dataclass(frozen=True)
class Tiling:
    rows: int
    items: int
    """How many work items fill the GPU."""
    least_keys: int
    """Below this, a split costs more than it gains."""


@dataclass(frozen=True)
class Scheduler:
    attention: hal.AttentionSpec
    group: int
    lists: int
    """How many block lists a sequence has."""
    narrow: Tiling
    wide: Tiling

    @property
    def most_narrow_queries(self) -> int:
        """A sequence with more queries than this takes wide tiles."""
        return max(self.narrow.rows // self.group, 1)

    def work(self, step: hal.Step) -> Work:
        """Schedules a step. If it has only bounds on its lengths, the `settle` kernel later shifts the work to fit."""
        spans = self._spans(step)
        if self.attention.top_k is None:
            is_wide = spans[:, Item.ROWS] > self.most_narrow_queries
            narrow, wide = spans[~is_wide], spans[is_wide]
        else:
            narrow, wide = _span_for_each_query(spans), _NO_ITEMS
        narrow, narrow_merges, partial_rows = self._items(narrow, step, self.narrow, 0)
        wide, wide_merges, partial_rows = self._items(wide, step, self.wide, partial_rows)
        return Work(narrow, wide, np.concatenate([narrow_merges, wide_merges]), spans, partial_rows)

    def most(self, capacity: hal.Capacity, tokens: int) -> Sizes:
        """Bounds on the work of any step within `capacity` that has at most `tokens` queries."""
        seqs, q_len = min(capacity.seqs, tokens), min(capacity.q_len or tokens, tokens)
        if self.attention.top_k is not None:
            seqs, q_len = min(tokens, seqs * q_len), 1  # each query is scheduled as a sequence
        narrow = seqs * cdiv(self.group, self.narrow.rows)
        wide_seqs = min(seqs, tokens // (self.most_narrow_queries + 1)) if q_len > self.most_narrow_queries else 0
        wide = min(
            tokens * self.group // self.wide.rows + wide_seqs, wide_seqs * cdiv(q_len * self.group, self.wide.rows)
        )
        keys, all_rows = self.attention.top_k or capacity.kv_len, tokens * self.group * self.lists
        items, merges, partial_rows = [], 0, 0
        for tiling, tiles in ((self.narrow, narrow * self.lists), (self.wide, wide * self.lists)):
            # A split is no shorter than all the keys over `tiling.items`, nor than `least_keys`.
            cuts = min(tiling.items, tiles * (cdiv(keys, tiling.least_keys) - 1))
            cut_tiles, rows = min(tiles, cuts), min(tiling.rows, q_len * self.group)
            items.append(tiles + cuts)
            merges += min(cut_tiles * cdiv(rows, MERGE_ROWS), cut_tiles + all_rows // MERGE_ROWS)
            partial_rows += (cut_tiles + cuts) * rows
        return Sizes(items[0], items[1], merges, capacity.seqs * self.lists, partial_rows)

    def _spans(self, step: hal.Step) -> np.ndarray:
        q_lens, kv_lens = step.q_lens.numpy().astype(np.int64), step.kv_lens.numpy()
        spans = np.empty((*kv_lens.shape, len(Item)), np.int64)
        spans[..., Item.TOKEN] = _starts(q_lens)[:, None]
        spans[..., Item.MEMBER] = 0
        spans[..., Item.ROWS] = q_lens[:, None]
        spans[..., Item.HEAD] = np.arange(self.lists)
        spans[..., Item.PARTIAL] = -1
        spans[..., Item.LIST] = np.arange(kv_lens.size).reshape(kv_lens.shape)
        spans[..., Item.TABLE] = step.table_starts.numpy()
        spans[..., Item.KEYS] = spans[..., Item.END] = kv_lens
        spans[..., Item.LONGEST] = kv_lens.max(1, keepdims=True)
        spans[..., Item.POSITION] = kv_lens - q_lens[:, None]
        spans[..., Item.BEGIN] = self._first_key(spans[..., Item.POSITION], step)
        return spans.reshape(-1, len(Item))

    def _first_key(self, position: np.ndarray, step: hal.Step) -> np.ndarray | int:
        window, chunk = self.attention.window, self.attention.chunk
        first = 0 if window is None else np.maximum(position - window + 1, 0)
        if chunk is None:
            return first
        # At an unknown length, a chunk may begin anywhere within its size.
        in_chunk = position % chunk if step.device_kv_lens is None else chunk - 1
        first_key: np.ndarray = np.maximum(position - in_chunk, first)
        return first_key

    def _items(
        self, spans: np.ndarray, step: hal.Step, tiling: Tiling, partial_rows: int
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Work items, merge records, and the partial rows that are taken after them."""
        if not len(spans):
            return _NO_ITEMS, _NO_MERGES, partial_rows
        items, merges, partial_rows = _split(self._tiles(spans, step, tiling.rows), tiling, partial_rows)
        # The longest start first, so that none is left running alone at the end.
        return items[np.argsort(items[:, Item.BEGIN] - items[:, Item.END], kind="stable")], merges, partial_rows

    def _tiles(self, spans: np.ndarray, step: hal.Step, tile_rows: int) -> np.ndarray:
        rows = spans[:, Item.ROWS] * self.group
        owner, place = _expand(cdiv(rows, tile_rows))
        tiles: np.ndarray = spans[owner]
        query, tiles[:, Item.MEMBER] = np.divmod(place * tile_rows, self.group)
        tiles[:, Item.ROWS] = np.minimum(rows[owner] - place * tile_rows, tile_rows)
        tiles[:, Item.TOKEN] += query
        tiles[:, Item.POSITION] += query
        if self.attention.top_k is not None:
            tiles[:, Item.BEGIN], tiles[:, Item.END] = 0, self.attention.top_k
            return tiles
        queries = cdiv(tiles[:, Item.MEMBER] + tiles[:, Item.ROWS], self.group)
        tiles[:, Item.BEGIN] = self._first_key(tiles[:, Item.POSITION], step)
        if self.attention.causal:
            tiles[:, Item.END] = np.maximum(tiles[:, Item.POSITION] + queries, 0)
        if step.key_ranges is not None and step.device_kv_lens is None:
            begin, end = _hulls(step.key_ranges.numpy(), tiles[:, Item.TOKEN], queries)
            tiles[:, Item.END] = np.minimum(tiles[:, Item.END], end)
            tiles[:, Item.BEGIN] = np.minimum(np.maximum(tiles[:, Item.BEGIN], begin), tiles[:, Item.END])
        return tiles


def _span_for_each_query(spans: np.ndarray) -> np.ndarray:
    owner, query = _expand(spans[:, Item.ROWS])
    single: np.ndarray = spans[owner]
    single[:, Item.ROWS] = 1
    single[:, Item.TOKEN] += query
    single[:, Item.POSITION] += query
    return single


def _hulls(key_ranges: np.ndarray, first_token: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each run of tokens, the least interval that holds their ranges. If all are empty, it ends at 0."""
    owner, place = _expand(tokens)
    begin, end = key_ranges[first_token[owner] + place].T
    begin, end = np.where(begin < end, begin, np.iinfo(np.int32).max), np.where(begin < end, end, 0)
    return np.minimum.reduceat(begin, _starts(tokens)), np.maximum.reduceat(end, _starts(tokens))


def _split(tiles: np.ndarray, tiling: Tiling, partial_rows: int) -> tuple[np.ndarray, np.ndarray, int]:
    lengths = tiles[:, Item.END] - tiles[:, Item.BEGIN]
    longest = max(tiling.least_keys, round_up(cdiv(int(lengths.sum()), tiling.items), _SPLIT_UNIT))
    if lengths.max(initial=0) <= longest:
        return tiles, _NO_MERGES, partial_rows
    splits = np.maximum(cdiv(lengths, longest), 1)
    each = round_up(cdiv(lengths, splits), _SPLIT_UNIT)
    rows = np.where(splits > 1, tiles[:, Item.ROWS], 0)
    first_partial = partial_rows + _starts(rows * splits)

    owner, place = _expand(splits)
    items = tiles[owner]
    items[:, Item.BEGIN] = np.minimum(items[:, Item.BEGIN] + place * each[owner], items[:, Item.END])
    items[:, Item.END] = np.minimum(items[:, Item.BEGIN] + each[owner], items[:, Item.END])
    items[:, Item.PARTIAL] = np.where(rows[owner], first_partial[owner] + place * rows[owner], -1)

    owner, place = _expand(cdiv(rows, MERGE_ROWS))
    merges = tiles[owner, : len(Merge)]
    merges[:, Merge.MEMBER] += place * MERGE_ROWS
    merges[:, Merge.ROWS] = np.minimum(rows[owner] - place * MERGE_ROWS, MERGE_ROWS)
    merges[:, Merge.PARTIAL] = first_partial[owner] + place * MERGE_ROWS
    merges[:, Merge.STRIDE] = rows[owner]
    merges[:, Merge.SPLITS] = splits[owner]
    return items, merges, partial_rows + int((rows * splits).sum())


def _starts(counts: np.ndarray) -> np.ndarray:
    starts: np.ndarray = np.cumsum(counts) - counts
    return starts


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 0, 1]: owners [0, 0, 2] and places [0, 1, 0]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - _starts(counts)[owner]
