"""Copies between a layer's tensors and packed rows.

Rows move as opaque words, so every bit is kept, and any layout or strides reduce to one index a row.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from types import EllipsisType

import numpy as np
import torch

from hal.transfer._rows.packed import as_bytes

_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Places:
    """Where some heads' entries lie. Layers that share their slots share one, and so its indices.

    slots: [heads, entries], or [1, entries] if the heads share them. Head i has the first `lengths[i]`.
        A slot of -1 among those is not written.
    first_head: the first head's number in the layer.
    """

    def __init__(self, slots: np.ndarray, lengths: tuple[int, ...], first_head: int = 0) -> None:
        self.slots, self.lengths, self._first_head = slots, lengths, first_head
        self._indices: dict[object, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._whole_blocks: dict[object, tuple[range, torch.Tensor]] = {}
        self._known_runs: dict[object, tuple[int, np.ndarray, np.ndarray, np.ndarray | EllipsisType]] = {}
        self._parts: dict[tuple[range, range], Places] = {}
        self.entries = sum(lengths)

    def part(self, heads: range, entries: range | None = None) -> "Places":
        """Where some entries, by default all, of some of a whole layer's heads lie."""
        entries = range(self.slots.shape[1]) if entries is None else entries
        if (heads, entries) not in self._parts:
            lengths = clip(self.lengths[heads.start : heads.stop], entries)
            slots = self.slots if len(self.slots) == 1 else self.slots[heads.start : heads.stop]
            slots = slots[:, entries.start : entries.start + max(lengths)]
            self._parts[heads, entries] = Places(slots, lengths, heads.start)
        return self._parts[heads, entries]

    @cached_property
    def shared_slots(self) -> torch.Tensor:
        """[entries of one head], where the heads share their slots."""
        return torch.from_numpy(np.ascontiguousarray(self.slots[0]))

    def spread(self, span: int, gap: int) -> torch.Tensor:
        """`shared_slots`, with `gap` slots of -1 between each `span` and the next."""
        spread = np.full((self.slots.shape[1] // span, span + gap), -1)
        spread[:, :span] = self.slots.reshape(-1, span)
        return torch.from_numpy(spread.ravel()[: spread.size - gap])

    def held(self) -> torch.Tensor:
        """bool [heads, entries]: which entries each head has."""
        return torch.from_numpy(np.arange(self.slots.shape[1]) < np.array(self.lengths)[:, None])

    def gather(self, cache: torch.Tensor, out: torch.Tensor) -> None:
        """Fills `out` from `cache` [blocks, block_size, kv_heads, ...], which may be on another device."""
        words = _as_words(cache)
        rows, index, _ = self._flatten(words, range(0))
        out = self._packed(out, words)
        if out.device == cache.device:
            torch.index_select(rows, 0, index, out=out)
        else:
            out.copy_(rows.index_select(0, index))

    def scatter(self, cache: torch.Tensor, packed: torch.Tensor) -> None:
        """The inverse of `gather`. `packed` is on the cache's device."""
        words = _as_words(cache)
        packed = self._packed(packed, words)
        span, blocks = self._blocks(words)
        if span:
            # A block at a time fills each cache line once, whichever axis is innermost.
            heads = len(self.lengths)
            source = packed.view(heads, -1, packed.shape[1])[:, span.start : span.stop]
            source = source.unflatten(1, (len(blocks), -1)).permute(1, 2, 0, 3)
            words.narrow(2, self._first_head, heads).index_put_((blocks,), source)
        if len(span) < self.slots.shape[1]:
            rows, index, chosen = self._flatten(words, span)
            _put_rows(rows, index, packed if chosen is None else packed.index_select(0, chosen))

    def copy_runs(self, cache: np.ndarray, chunks: np.ndarray, to_cache: bool) -> None:
        """Copies between a cache's `host_bytes` and one field's `Chunks`, where the heads share their slots.

        numpy moves whole runs of tokens, on one thread. A team of torch's would wait for those that read the chunks.
        """
        run, blocks, within, wanted = self._runs(cache.shape[1], chunks.shape[2])
        held = cache[:, :, self._first_head : self._first_head + len(self.lengths)]
        held = held.reshape(len(held), -1, run, *held.shape[2:]).swapaxes(2, 3)
        chunks = chunks.reshape(*chunks.shape[:2], -1, run, chunks.shape[3]).swapaxes(1, 2)
        if to_cache:
            held[blocks, within] = chunks[wanted]
        else:
            chunks[wanted] = held[blocks, within]

    def _runs(self, block_size: int, span: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray | EllipsisType]:
        """How many tokens are neighbours on both sides, each run's block and its place there, and which have slots."""
        if (block_size, span) not in self._known_runs:
            slots = self.slots[0]
            goes_on = np.where(slots[:-1] < 0, slots[1:] < 0, slots[1:] == slots[:-1] + 1)
            starts = np.flatnonzero(np.append(True, ~goes_on))
            run = math.gcd(block_size, span, *starts.tolist(), *slots[starts].clip(0).tolist())
            firsts = slots[::run].reshape(-1, span // run)
            wanted = ... if firsts.min() >= 0 else firsts >= 0
            blocks, within = np.divmod(firsts[wanted] // run, block_size // run)
            self._known_runs[block_size, span] = run, blocks, within, wanted
        return self._known_runs[block_size, span]

    def _packed(self, rows: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
        return as_bytes(rows).view(words.dtype).view(self.entries, words.shape[3])

    def _blocks(self, words: torch.Tensor) -> tuple[range, torch.Tensor]:
        """The entries that fill whole blocks in order, for all heads alike, and those blocks."""
        size = words.shape[1]
        if (size, words.device) not in self._whole_blocks:
            slots = self.slots[0]
            start = int((slots % size == 0).argmax())
            grid = slots[start : start + (len(slots) - start) // size * size].reshape(-1, size)
            blocks = grid[:, 0] // size
            whole = (grid == blocks[:, None] * size + np.arange(size)).all() and (blocks >= 0).all()
            span = range(start, start + grid.size) if whole and len(self.slots) == 1 else range(0)
            self._whole_blocks[size, words.device] = span, torch.from_numpy(blocks).to(words.device)
        return self._whole_blocks[size, words.device]

    def _flatten(self, words: torch.Tensor, done: range) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """`words` as rows, the row of each entry outside `done`, and which entries those are if not all."""
        size, strides = words.shape[1], words.stride()[:3]
        unit = math.gcd(*strides) or 1
        key = size, strides, words.device, done
        if key not in self._indices:
            slots, positions = self.slots, np.arange(self.slots.shape[1])
            heads = np.arange(len(self.lengths))[:, None] + self._first_head
            block_stride, slot_stride, head_stride = (stride // unit for stride in strides)
            index = slots // size * block_stride + slots % size * slot_stride + heads * head_stride
            held = self.held().numpy()
            wanted = held & (slots >= 0) & ((positions < done.start) | (positions >= done.stop))
            chosen = np.flatnonzero(wanted[held])
            self._indices[key] = (
                torch.from_numpy(index[wanted]).to(words.device),
                None if len(chosen) == self.entries else torch.from_numpy(chosen).to(words.device),
            )
        count = sum((extent - 1) * stride for extent, stride in zip(words.shape, strides, strict=False)) // unit + 1
        return words.as_strided((count, words.shape[3]), (unit, 1)), *self._indices[key]


def clip(lengths: Sequence[int], entries: range) -> tuple[int, ...]:
    """How many of `entries` each head has."""
    return tuple(max(0, min(length, entries.stop) - entries.start) for length in lengths)


def without_padding(table: np.ndarray, heads: int) -> Places:
    real = table >= 0
    lengths = tuple(np.broadcast_to(real.sum(1), heads).tolist())
    if not real.all():
        table = np.take_along_axis(table, np.argsort(~real, axis=1, kind="stable"), 1)[:, : max(lengths)]
    return Places(table, lengths)


def leading_padding(table: np.ndarray) -> int:
    """The number of tokens before the first that has a slot."""
    used = (table >= 0).any(0)
    return int(used.argmax()) if used.any() else table.shape[1]


def host_bytes(cache: torch.Tensor) -> np.ndarray:
    """The same memory as uint8 [blocks, block_size, kv_heads, bytes]."""
    return _as_words(cache).numpy().view(np.uint8)


def _as_words(cache: torch.Tensor) -> torch.Tensor:
    """The same memory as [blocks, block_size, kv_heads, words], in the widest word that its strides allow."""
    item, outer = cache.element_size(), cache.shape[:3]
    row, offset = item * math.prod(cache.shape[3:]), item * int(cache.storage_offset())
    strides = [item * stride if size > 1 else 0 for size, stride in zip(outer, cache.stride(), strict=False)]
    word = math.gcd(16 if cache.is_cpu else 8, row, offset, cache.data_ptr(), *strides)
    view = torch.empty(0, dtype=_WORDS[word], device=cache.device)
    return view.set_(cache.untyped_storage(), offset // word, (*outer, row // word), (*(s // word for s in strides), 1))


def _put_rows(rows: torch.Tensor, index: torch.Tensor, source: torch.Tensor) -> None:
    if rows.is_cpu and torch.get_num_threads() <= 2:
        # numpy moves a row with one memcpy and torch word by word, which takes it three threads to make up for.
        row = f"V{rows.shape[1] * rows.element_size()}"
        rows.numpy().view(row)[:, 0][index.numpy()] = source.numpy().view(row)[:, 0]
    else:
        rows.index_put_((index,), source)
