"""How a model's layers map to lanes of pages, and how many pages a sequence takes. It needs no device."""

import math
from typing import NamedTuple

import numpy as np

from hal._backend.backend import Backend
from hal._cache.declared import States, TokenFields, checked_states, checked_token_fields
from hal._cache.lists import PageLists
from hal._cache.packing import ALIGNMENT, LayerSpec, layer_scale_bytes, pack
from hal._cache.retention import Evicting, Length, Recurrent, Retention, retention_of
from hal._core import values
from hal._core.arithmetic import cdiv, round_up
from hal._core.errors import HalError
from hal._core.fields import SCORE_FIELDS

_MOST_STATE_PAGES = 2**18


class Kind(NamedTuple):
    """Lanes that gain and lose pages together. `span` is the number of tokens in a page."""

    lanes: np.ndarray
    retention: Retention
    span: int
    number: int
    tag: bytes
    """The suffix of its prefixes' keys, which tells them from those of other kinds."""

    def first_column(self, length: Length, margin: int) -> Length:
        """The first page that a sequence keeps, if it must be able to go back by `margin` tokens."""
        shortest = (length - margin) * (length > margin)
        return self.retention.first_needed(shortest) // self.span


def tag_of(number: int) -> bytes:
    return number.to_bytes(4, "little")


class Geometry:
    """The pool's lanes. Those of attention layers come first, and those of recurrent state last."""

    def __init__(
        self,
        layers: list[LayerSpec],
        backend: Backend | None = None,
        max_truncate: int = 0,
        token_fields: TokenFields | None = None,
        states: States | None = None,
    ) -> None:
        self.specs = [spec for spec, _ in layers]
        self.attentions = [attention for _, attention in layers]
        self.retentions = [retention_of(*pair) for pair in layers]
        self.token_fields = checked_token_fields(self.specs, token_fields)
        self.states = checked_states(states)
        self.per_head = self.specs[0].per_head
        self.max_truncate = values.integer("max_truncate", max_truncate, least=0)
        state_bytes = sum(round_up(field.nbytes, ALIGNMENT) for fields in self.states for field in fields)
        self.packing = pack(layers, backend, state_bytes)
        self.fixed_bytes = sum(map(layer_scale_bytes, self.specs))

        self.lanes = [range(0)] * len(layers)
        self.repeats = [1] * len(layers)
        described = self._assign_lanes()
        attention_spans = {span for _, span in described}
        self.hash_unit = math.gcd(*attention_spans)
        self.resume_unit = math.lcm(*attention_spans)
        """A prefix hit is a multiple of this many tokens."""

        self.evictable = np.flatnonzero([isinstance(retention, Evicting) for retention, _ in described])
        self.score_lanes = {
            layer: slice(*np.searchsorted(self.evictable, (lanes.start, lanes.stop)).tolist())
            for layer, lanes in enumerate(self.lanes)
            if isinstance(self.retentions[layer], Evicting)
        }
        """For each layer that can be evicted from, where its lanes lie among the `evictable` ones."""
        evictable_spans = {described[lane][1] for lane in self.evictable}
        self.score_span = evictable_spans.pop() if len(evictable_spans) == 1 else 0
        """The span of the evictable lanes, or 0 if they differ. Eviction needs pages that are all alike."""

        self.page_bytes = self.packing.page_bytes + self._extra_bytes()
        self.state_lanes = range(len(described), len(described) + cdiv(state_bytes, self.page_bytes))
        if len(self.state_lanes) > _MOST_STATE_PAGES:
            raise HalError(
                f"One sequence's states fill {len(self.state_lanes):,} blocks, and the limit is {_MOST_STATE_PAGES:,}. "
                "Use a larger block_size."
            )
        described += [(Recurrent(), 1)] * len(self.state_lanes)

        self.spans = np.array([span for _, span in described], dtype=np.int64)
        self.kinds = [
            Kind(np.flatnonzero([each == kind for each in described]), *kind, number, tag_of(number))
            for number, kind in enumerate(dict.fromkeys(described))
        ]
        self.attention_kinds = [kind for kind in self.kinds if not isinstance(kind.retention, Recurrent)]
        self.lasting_kinds = [kind for kind in self.kinds if not kind.retention.expires]
        self.expiring_kinds = [kind for kind in self.kinds if kind.retention.expires]

    def _assign_lanes(self) -> list[tuple[Retention, int]]:
        """Fills `lanes` and `repeats`, and returns the rule and the span of each lane."""
        described: list[tuple[Retention, int]] = []
        for group, repeat in sorted(zip(self.packing.groups, self.packing.repeats, strict=True)):
            spec = self.specs[group[0]]
            lanes = range(len(described), len(described) + (spec.num_kv_heads if self.per_head else 1))
            described += [(self.retentions[group[0]], spec.block_size * repeat)] * len(lanes)
            for layer in group:
                self.lanes[layer], self.repeats[layer] = lanes, repeat
        return described

    def _extra_bytes(self) -> int:
        """A page's bytes in the fields that attention does not read."""
        scores = self.score_span * sum(field.nbytes for field in SCORE_FIELDS)
        tokens = (self.span_of(layer) * field.nbytes for layer, own in enumerate(self.token_fields) for field in own)
        return scores + sum(tokens)

    def span_of(self, layer: int) -> int:
        return self.specs[layer].block_size * self.repeats[layer]

    def bytes_for(self, pages: int) -> int:
        return pages * self.page_bytes + self.fixed_bytes

    def pages_in(self, memory: int) -> int:
        return max(0, memory - self.fixed_bytes) // self.page_bytes

    def peak_pages(self, length: int, step_tokens: int) -> int:
        """The most pages that a sequence holds as it grows to `length`, by at most `step_tokens` at a time."""
        return sum(
            len(lanes) * retention.peak_pages(length, span, step_tokens, self.max_truncate)
            for lanes, retention, span, *_ in self.kinds
        )

    def first_columns(self, lengths: np.ndarray) -> np.ndarray:
        """[seqs, lanes]: the first page that each lane keeps, for sequences of `lengths` [seqs]."""
        columns = np.zeros((len(lengths), len(self.spans)), dtype=np.int64)
        for kind in self.expiring_kinds:
            columns[:, kind.lanes] = kind.first_column(lengths, self.max_truncate)[:, None]
        return columns

    def list_numbers(self, sequences: np.ndarray, lanes: np.ndarray | range) -> np.ndarray:
        """Returns [sequences, lanes]: the index of each of these lanes in a batch's joined `PageLists`."""
        numbers: np.ndarray = sequences[:, None] * len(self.spans) + np.asarray(lanes)
        return numbers

    def blocks(self, layer: int, lists: PageLists, lengths: np.ndarray) -> PageLists:
        """Turns lists of pages that hold `lengths` entries into lists of the layer's own block ids."""
        if (repeat := self.repeats[layer]) == 1:
            return lists
        ids = (lists.pages[:, None] * repeat + np.arange(repeat, dtype=np.int32)).ravel()
        whole_pages = PageLists(lists.first * repeat, lists.end * repeat, ids)
        return whole_pages.clipped(end=cdiv(lengths, self.specs[layer].block_size))

    def slots(self, lists: PageLists, lanes: np.ndarray | range, first: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Returns the slots [lanes, entries] of one sequence in lanes of equal span.

        Entries before `first` [lanes], and those from `end` [lanes] on, get slot -1.
        """
        entries, span = np.arange(end.max()), self.spans[lanes[0]]
        held = (entries >= first[:, None]) & (entries < end[:, None])
        if not held.any():
            return np.full(held.shape, -1)
        indices = lists.locate(np.asarray(lanes)[:, None], entries // span)
        return np.where(held, lists.pages[indices * held] * span + entries % span, -1)
