"""A model's layers as cache groups, and the memory that a request takes in them. It needs no device."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from hal._backend.backend import Backend
from hal._backend.capabilities import missing_feature, query_dtypes
from hal._cache.buffers import Extra, Part
from hal._cache.eviction import Eviction
from hal._cache.groups import attention_groups, kind_of, planned
from hal._cache.groups.base import CacheGroup
from hal._cache.groups.evicting import Evicting, needs_positions
from hal._cache.groups.recurrent import Recurrent, state_bytes
from hal._cache.packing import layer_scale_bytes, pack
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import SCORE_FIELDS, Field, attention_fields
from hal._core.specs import AttentionSpec, CacheSpec

LayerSpec = tuple[CacheSpec, AttentionSpec]
TokenFields = Mapping[int, Sequence[Field]]
"""By layer, what it stores for each token besides its key and value."""
States = Sequence[Sequence[Field]]
"""For each recurrent layer, what it stores for each sequence."""

_T = TypeVar("_T")
_MOST_SEQUENCES = 2**22
_MOST_PAGES = 2**29


class Geometry:
    """`groups` are those of attention layers, and then any of recurrent state.

    `evicting` and `recurrent` are the groups that the public calls for eviction and for state address.
    """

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
        self.planned = [attention for _, attention in planned(layers)]
        self.token_fields = _checked_token_fields(self.specs, token_fields)
        self.states = _checked_states(states)
        self.per_head = self.specs[0].per_head
        self.value_dims = _one_if_alike([spec.value_dim for spec in self.specs])
        """For torch.compile: each layer's output width, or a single one if all agree, so one graph serves them all."""
        self.top_ks = _one_if_alike([attention.top_k or 0 for attention in self.attentions])
        self.query_dtypes = _one_if_alike([query_dtypes(backend.capabilities, *x) for x in layers] if backend else [])
        self.takes_indices = any(attention.top_k for attention in self.attentions)
        self.parts: set[Part] = {(layer, x) for layer, own in enumerate(self.token_fields) for x in (None, *own)}
        """All that a step must write."""
        max_truncate = values.integer("max_truncate", max_truncate, least=0)
        kinds = [kind_of(*pair) for pair in layers]
        self.packing = pack(self.specs, kinds, backend, sum(map(state_bytes, self.states)))
        self.attention_groups = attention_groups(layers, self.packing.tables, self.packing.repeats, max_truncate)
        by_layer = {layer: group for group in self.attention_groups for layer in group.lists}
        self.group_of = [by_layer[layer] for layer in range(len(layers))]

        # Eviction shares one budget among all its layers, and trades their pages, so those must be alike.
        evicting = [group for group in self.attention_groups if isinstance(group, Evicting)]
        self.evicting = evicting[0] if len(evicting) == 1 else None
        if self.evicting is not None:
            self.evicting.keep_scores()

        self.extras = [
            Extra(each, [*group.lists], group.size) for group in self.attention_groups for each in group.fields
        ]
        for layer, own in enumerate(self.token_fields):
            self.extras += [Extra(each, [layer], by_layer[layer].size) for each in own]
        self.page_bytes = self.packing.page_bytes + sum(each.field.nbytes * each.page_entries for each in self.extras)
        self.fixed_bytes = sum(map(layer_scale_bytes, self.specs))

        self.recurrent = Recurrent(self.states, self.page_bytes, max_truncate) if self.states else None
        self.groups: list[CacheGroup] = [*self.attention_groups, *filter(None, [self.recurrent])]

        self.hash_unit = math.gcd(*(group.span for group in self.attention_groups))
        """Tokens are hashed this many at a time."""
        self.resume_unit = math.lcm(self.hash_unit, *(group.hit_unit for group in self.groups))
        """A prefix hit is a multiple of this many tokens."""
        for number, group in enumerate(self.groups):
            group.join(number, self.hash_unit, self.resume_unit)

    def peak_pages(self, length: int, step_tokens: int, groups: Sequence[CacheGroup] = ()) -> int:
        """The most pages that a request holds as it grows to `length`, by at most `step_tokens` at a time."""
        return sum(group.width * group.peak_columns(length, step_tokens) for group in groups or self.groups)

    def pages_to_finish(self, prompt: int, new: int, chunk: int, eviction: Eviction | None) -> int:
        peaks = [[group.width * peak for peak in group.peaks(prompt, new, chunk, eviction)] for group in self.groups]
        during_prompt, afterwards = map(sum, zip(*peaks, strict=True))
        return int(max(during_prompt, afterwards if new else 0))

    def bytes_for(self, pages: int) -> int:
        return pages * self.page_bytes + self.fixed_bytes

    def pages_in(self, name: str, memory: int, fixed: int) -> int:
        """The pages that a budget holds, beside `fixed` bytes. It must suffice for one token."""
        pages, least = (memory - fixed) // self.page_bytes, self.peak_pages(1, 1) or 1
        if pages < least:
            needed = least * self.page_bytes + fixed
            raise HalError(f"{name} is {memory:,} bytes, but one block of every layer takes {needed:,}. Give it more.")
        if pages > _MOST_PAGES:
            raise HalError(
                f"{name} is {memory:,} bytes, which is over {_MOST_PAGES:,} blocks. Use less, or larger blocks."
            )
        return pages

    def memory_for(self, lengths: Iterable[int], chunk: int | None) -> int:
        chunk = values.INT32_MAX if chunk is None else values.integer("chunk", chunk)
        if not np.iterable(lengths):
            raise HalError(f"lengths must list each sequence's tokens, not {values.show(lengths)}.")
        listed = list(itertools.islice(lengths, _MOST_SEQUENCES + 1))
        if len(listed) > _MOST_SEQUENCES:
            raise HalError(f"lengths lists more than {_MOST_SEQUENCES:,} sequences, which is the limit. Pass fewer.")
        counts = Counter(values.integer("Each length", length, least=0) for length in listed)
        pages = sum(count * self.peak_pages(length, chunk) for length, count in counts.items())
        return self.bytes_for(max(pages, self.peak_pages(1, 1), 1))

    def require_keys_follow_from_tokens(self) -> None:
        if not all(attention.causal for attention in self.attentions):
            reason = "Without a causal mask, a prefix's keys depend on what follows."
        elif any(attention.mask or attention.key_ranges for attention in self.attentions):
            reason = "With masks or key ranges of your own, a prefix's keys do not follow from its tokens alone."
        else:
            return
        raise UnsupportedError(f"{reason} Pass prefix_caching=False.")

    def require_can_evict(self, backend: Backend, eviction: Eviction | None) -> None:
        if eviction is None:
            return
        values.instance("eviction", eviction, Eviction)
        if not self.per_head:
            reason = "Eviction needs per-head paging. Build the cache from specs with per_head=True."
        elif all(group.expires for group in self.groups):
            reason = "Every layer has a window or a chunk, which needs its keys in order. Drop eviction."
        elif self.evicting is None:
            reason = "Eviction shares one budget among layers, so those without a window must be of one block shape."
        elif any(map(needs_positions, self.evicting.attentions.values())):
            reason = "ALiBi, masks, key ranges and top_k need each key's position, which eviction loses. Drop eviction."
        elif not all(attention.causal for attention in self.evicting.attentions.values()):
            reason = "Eviction needs causal attention. Drop eviction."
        elif not backend.capabilities.scores:
            reason = missing_feature(backend.name, backend.capabilities, "scores")
        else:
            return
        raise UnsupportedError(reason)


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


def _one_if_alike(sizes: list[_T]) -> tuple[_T, ...]:
    return tuple(sizes[:1] if len(set(sizes)) == 1 else sizes)


def _checked_token_fields(specs: Sequence[CacheSpec], given: TokenFields | None) -> list[tuple[Field, ...]]:
    """Each layer's fields."""
    if not isinstance(given, Mapping | None):
        raise HalError(f"token_fields must be a dict from layers to lists of fields, not {values.show(given)}.")
    by_layer: list[tuple[Field, ...]] = [()] * len(specs)
    for layer, fields in (given or {}).items():
        spec = specs[values.integer("Each layer in token_fields", layer, least=0, most=len(specs) - 1)]
        if spec.per_head:
            raise UnsupportedError("With per_head paging a token has no single block. Drop per_head or token_fields.")
        by_layer[layer] = _fields(f"token_fields[{layer}]", fields, "token", (*attention_fields(spec), *SCORE_FIELDS))
    return by_layer


def _checked_states(given: States | None) -> list[tuple[Field, ...]]:
    if not isinstance(given, list | tuple | None):
        raise HalError(f"states must list the fields of each recurrent layer, not {values.show(given)}.")
    return [_fields(f"states[{index}]", fields, "sequence") for index, fields in enumerate(given or ())]


def _fields(name: str, given: object, per: str, reserved: Sequence[Field] = ()) -> tuple[Field, ...]:
    listed = tuple(given) if isinstance(given, list | tuple) else ()
    if not listed or not all(isinstance(field, Field) and field.per == per for field in listed):
        raise HalError(f"{name} must list one or more hal.Field(..., per={per!r}), not {values.show(given)}.")
    names = [field.name for field in (*reserved, *listed)]
    if twice := [each for each in names if names.count(each) > 1]:
        raise HalError(f"In {name}, the name {values.show(twice[0])} is taken. Give each field a name of its own.")
    return listed
