"""How a model's layers map to rows of pages, and how many pages a sequence takes. Needs no device."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hal._cache.eviction.policy import Eviction
from hal._cache.packing import LayerSpec, layer_scale_bytes, pack
from hal._core import values
from hal._core.errors import HalError
from hal._core.specs import AttentionSpec, CacheSpec

NO_WINDOW = 2**40


class Kind(NamedTuple):
    """Rows that gain and lose pages together. `span` is the number of tokens in a page."""

    rows: np.ndarray
    window: int
    span: int


def checked_layers(layers: Iterable[LayerSpec]) -> list[LayerSpec]:
    try:
        pairs = [(spec, attention) for spec, attention in layers]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise HalError(f"layers must list a (CacheSpec, AttentionSpec) for each layer, not {values.show(layers)}.")
    for index, (spec, attention) in enumerate(pairs):
        values.instance(f"Layer {index}'s first spec", spec, CacheSpec)
        values.instance(f"Layer {index}'s second spec", attention, AttentionSpec)
        if spec.per_head != pairs[0][0].per_head:
            raise HalError(f"Layers 0 and {index} differ in per_head. Set it in every layer's spec, or in none.")
    return pairs


class Geometry:
    def __init__(self, layers: list[LayerSpec], strided: bool = True, max_truncate: int = 0) -> None:
        self.specs = [spec for spec, _ in layers]
        self.attentions = [attention for _, attention in layers]
        self.per_head = self.specs[0].per_head
        self.max_truncate = values.integer("max_truncate", max_truncate, least=0)
        self.packing = pack(layers, strided)
        self.page_bytes = self.packing.page_bytes
        self.fixed_bytes = sum(map(layer_scale_bytes, self.specs))

        self.rows = [slice(0)] * len(layers)
        self.repeats = [1] * len(layers)
        described: list[tuple[int, int]] = []
        for group, repeat in sorted(zip(self.packing.groups, self.packing.repeats, strict=True)):
            spec, attention = layers[group[0]]
            rows = slice(len(described), len(described) + (spec.num_kv_heads if self.per_head else 1))
            described += [(attention.window or NO_WINDOW, spec.block_size * repeat)] * (rows.stop - rows.start)
            for index in group:
                self.rows[index], self.repeats[index] = rows, repeat
        self.windows, self.spans = np.array(described, dtype=np.int64).T.copy()
        self.kinds = [
            Kind(np.flatnonzero((self.windows == window) & (self.spans == span)), window, span)
            for window, span in dict.fromkeys(described)
        ]
        self.windowed = bool((self.windows != NO_WINDOW).any())
        self.unit = math.gcd(*(kind.span for kind in self.kinds))

        # A window finds its keys by their order, so only layers without one are evicted from.
        self.evictable = np.flatnonzero((self.windows == NO_WINDOW) & self.per_head)
        self.score_rows: dict[int, slice] = {}
        for index, rows in enumerate(self.rows):
            if self.per_head and self.attentions[index].window is None:
                self.score_rows[index] = slice(*np.searchsorted(self.evictable, (rows.start, rows.stop)).tolist())

    def bytes_for(self, pages: int) -> int:
        return pages * self.page_bytes + self.fixed_bytes

    def pages_in(self, memory: int) -> int:
        return max(0, memory - self.fixed_bytes) // self.page_bytes

    def first_columns(self, lengths: int | np.ndarray) -> np.ndarray:
        """Each row's first page that a sequence still needs: [rows], or [seqs, rows] for lengths [seqs, 1]."""
        columns: np.ndarray = np.maximum(lengths - self.max_truncate + 1 - self.windows, 0) // self.spans
        return columns

    def peak_pages(self, length: int, chunk: int, most_entries: int = NO_WINDOW) -> int:
        """The most pages that a sequence holds as it grows to `length`, by at most `chunk` tokens a step."""
        pages = 0
        for rows, window, span in self.kinds:
            # A run of entries that starts anywhere may touch one page more than it fills.
            run = most_entries if window == NO_WINDOW else window + self.max_truncate + chunk - 1
            pages += len(rows) * min(-(-length // span), -(-(run - 1) // span) + 1)
        return pages

    def peak_pages_of_request(self, prompt: int, new: int, chunk: int, policy: Eviction | None) -> int:
        entries = NO_WINDOW
        if policy is not None:
            span = int(self.spans[self.evictable[0]])
            # Heads that keep only their protected blocks cannot make up for a budget that is smaller still.
            kept = max(policy.evict_to_tokens + policy.slack, policy._protected + span - 1)
            if policy.when == "continual":
                entries = kept + chunk
            elif policy.when == "prompt":
                entries = kept + new
        during_prompt = self.peak_pages(prompt, chunk, entries if policy and policy.when == "continual" else NO_WINDOW)
        return max(during_prompt, self.peak_pages(prompt + new, 1, entries) if new else 0)

    def blocks(self, layer: int, pages: np.ndarray) -> np.ndarray:
        """The layer's block ids for pages [..., n], as [..., n * repeat]. -1 stays -1."""
        repeat = self.repeats[layer]
        if repeat == 1:
            return pages
        blocks: np.ndarray = np.maximum(pages[..., None] * repeat + np.arange(repeat, dtype=pages.dtype), -1)
        return blocks.reshape(*pages.shape[:-1], pages.shape[-1] * repeat)
