"""Gives a batch the pages for its next tokens, all or none."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._cache.storage import copy_pages

_MANY = 16


class Reservation(NamedTuple):
    tables: np.ndarray
    """int32 [seqs, rows, columns]"""
    kv_lens: np.ndarray
    """[seqs, rows], with the new tokens"""
    slots: np.ndarray
    """[rows, tokens]"""
    positions: np.ndarray
    """[tokens]"""


def reserve(pool: Pool, sequences: list[Sequence], q_lens: np.ndarray) -> Reservation:
    """Extends the sequences' tables, but not their lengths. `Pool.trim` undoes it."""
    spans = pool.geometry.spans
    lengths = np.array([sequence.length for sequence in sequences], dtype=np.int64)
    held = np.repeat(lengths[:, None], len(spans), axis=1)
    if pool.geometry.per_head:
        for entries, sequence in zip(held, sequences, strict=True):
            if sequence.evicted is not None:
                entries -= sequence.evicted
    kv_lens = held + q_lens[:, None]
    starts, ends = -(-held // spans), -(-kv_lens // spans)
    growth = ends - starts
    sharers = [sequence for sequence in sequences if sequence.may_share_tail]
    copied = _tails_to_copy(pool, sharers)
    pool.allocator.require(int(growth.sum()) + sum(len(rows) for rows, _ in copied), "This step")

    for sequence, (rows, columns) in zip(sharers, copied, strict=True):
        _own_tails(pool, sequence, rows, columns)
    tables = _stacked(sequences, starts.max(1), (*held.shape, ends.max(initial=0)))
    lists, offsets = _runs(growth.ravel())
    tables.reshape(held.size, tables.shape[2])[lists, starts.ravel()[lists] + offsets] = pool.allocator.take(len(lists))
    for index in np.flatnonzero(growth.any(1)).tolist():
        sequences[index].table = tables[index, :, : max(ends[index].tolist())].copy()

    owners, offsets = _runs(q_lens)
    columns, within = np.divmod(held[owners].T + offsets, spans[:, None])
    slots = tables[owners, np.arange(len(spans))[:, None], columns] * spans[:, None] + within
    return Reservation(tables, kv_lens, np.ascontiguousarray(slots), lengths[owners] + offsets)


def _stacked(sequences: list[Sequence], widths: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    tables = np.full(shape, -1, dtype=np.int32)
    if shape[1] * _MANY < len(sequences):  # a numpy call costs more than copying a short table
        filled = np.arange(shape[2], dtype=np.int32) < widths.astype(np.int32)[:, None, None]
        pages = np.frombuffer(b"".join([sequence.table.tobytes() for sequence in sequences]), np.int32)
        tables[np.broadcast_to(filled, shape)] = pages
    else:
        for table, sequence in zip(tables, sequences, strict=True):
            table[:, : sequence.table.shape[1]] = sequence.table
    return tables


def _runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 1]: the owners [0, 0, 1] and the offsets [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _tails_to_copy(pool: Pool, sequences: list[Sequence]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows and columns that each must copy before it writes. A page's last owner needs no copy."""
    leaving: Counter[int] = Counter()
    copied = []
    for sequence in sequences:
        rows, columns = pool.tails(sequence)
        pages = sequence.table[rows, columns]
        shared = pool.allocator.refs[pages] - [leaving[page] for page in pages.tolist()] > 1
        leaving.update(pages[shared].tolist())
        copied.append((rows[shared], columns[shared]))
    return copied


def _own_tails(pool: Pool, sequence: Sequence, rows: np.ndarray, columns: np.ndarray) -> None:
    if len(rows):
        sequence.finish_loading()
        table, shared = sequence.table.copy(), sequence.table[rows, columns]
        table[rows, columns] = copies = pool.allocator.take(len(rows))
        copy_pages(pool.storage.pages, shared, pool.storage.pages, copies)
        pool.allocator.release(shared)
        sequence.table = table
    pool.allocator.unpublish(sequence.table[pool.tails(sequence)])  # truncation may have cut into a published page
    sequence.may_share_tail = False
