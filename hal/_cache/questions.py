"""Answers a scheduler's questions. Nothing here changes the pool."""

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np
import torch

from hal._cache.copies import index_on
from hal._cache.eviction.compaction import Compaction, entries_after
from hal._cache.eviction.ranking import check_policy
from hal._cache.geometry import Geometry
from hal._cache.policy import Eviction, protected
from hal._cache.pool import Pool
from hal._cache.prefixes import DEVICE
from hal._cache.retention import pages_touched
from hal._cache.sequence import Sequence
from hal._cache.sharing import Sharing, may_copy, spent_state
from hal._cache.stats import CacheStats, TierStats
from hal._core import values
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError

_MOST_SEQUENCES = 2**22


class Demand:
    """The free pages that one sequence's next step takes, with its restore and any eviction that is due."""

    def __init__(self, pool: Pool, sequence: Sequence, worst_case: bool = False) -> None:
        self._pool, self._sequence, self._worst_case = pool, sequence, worst_case
        self._compaction = None
        self._entries = None if isinstance(sequence.evicted, int) else pool.entries(sequence)
        if sequence.due is not None:
            self._entries = entries_after(pool, sequence, sequence.due)
            if sequence.offloaded is None:
                self._compaction = Compaction(pool, sequence, sequence.due)
        self.eviction_cost = self._compaction.cost if self._compaction else 0

    def pages(self, tokens: int) -> int:
        """The pages that a step of `tokens` takes. The number is negative if an eviction frees more than that."""
        sequence = self._sequence
        pages = self.eviction_cost + self._growth(tokens) + self._state(tokens)
        if sequence.offloaded is not None:
            return pages + len(sequence.offloaded.lists.pages)
        return pages + (self._copies(tokens) if tokens and (self._compaction or may_copy(sequence, tokens)) else 0)

    def _growth(self, tokens: int) -> int:
        geometry, length = self._pool.geometry, self._sequence.length
        if self._entries is None:
            kinds = geometry.attention_kinds
            return sum(len(lanes) * (cdiv(length + tokens, span) - cdiv(length, span)) for lanes, _, span, *_ in kinds)
        growth = cdiv(self._entries + tokens, geometry.spans) - cdiv(self._entries, geometry.spans)
        return int(growth[: geometry.state_lanes.start].sum())

    def _state(self, tokens: int) -> int:
        pool, sequence, geometry = self._pool, self._sequence, self._pool.geometry
        if not geometry.states:
            return 0
        new = len(geometry.state_lanes) * min(tokens, geometry.max_truncate + 1)
        first_kept = geometry.first_columns(np.array([sequence.length + tokens]))
        if sequence.offloaded is None:
            return max(0, new - len(spent_state(pool, pool.table[sequence], first_kept)))
        saved = sequence.offloaded.lists.select(np.asarray(geometry.state_lanes))
        return max(0, new - len(saved.clipped(end=first_kept[0, geometry.state_lanes]).pages))

    def _copies(self, tokens: int) -> int:
        pool, sequence, compaction = self._pool, self._sequence, self._compaction
        sharing = Sharing(pool, self._worst_case)
        if compaction is None:
            return len(sharing.to_copy(sequence, pool.table[sequence], pool.entries(sequence), tokens))
        copied = sharing.to_copy(sequence, compaction.lists, compaction.entries, tokens)
        return int((~compaction.shared_written[copied]).sum())


def blocks_needed(pool: Pool, request: Hashable, tokens: int) -> int:
    return max(0, Demand(pool, pool.find(request), worst_case=True).pages(values.integer("tokens", tokens, least=0)))


def room(pool: Pool, request: Hashable, reserved: int) -> int:
    sequence, geometry = pool.find(request), pool.geometry
    demand, free = Demand(pool, sequence), pool.allocator.available - values.integer("reserved", reserved, 0, 2**62)
    if free < max(0, demand.eviction_cost):
        return 0
    most_columns = (free - demand.eviction_cost) // geometry.state_lanes.start + 1
    counts = range(1, most_columns * int(geometry.spans.max()) + 1)
    return bisect.bisect_right(counts, free, key=demand.pages)


def memory_for(geometry: Geometry, lengths: Iterable[int], chunk: int | None) -> int:
    chunk = values.INT32_MAX if chunk is None else values.integer("chunk", chunk)
    if not isinstance(lengths, Iterable):
        raise HalError(f"lengths must list each sequence's tokens, not {values.show(lengths)}.")
    listed = list(itertools.islice(lengths, _MOST_SEQUENCES + 1))
    if len(listed) > _MOST_SEQUENCES:
        raise HalError(f"lengths lists more than {_MOST_SEQUENCES:,} sequences, which is the limit. Pass fewer.")
    counts = Counter(values.integer("Each length", length, least=0) for length in listed)
    pages = sum(count * geometry.peak_pages(length, chunk) for length, count in counts.items())
    return geometry.bytes_for(max(pages, geometry.peak_pages(1, 1)))


def can_fit(pool: Pool, prompt_tokens: int, new_tokens: int, chunk: int, policy: Eviction | None) -> bool:
    check_policy(pool, policy)
    prompt = values.integer("prompt_tokens", prompt_tokens, least=0, most=2**62)
    new = values.integer("new_tokens", new_tokens, least=0, most=2**62)
    pages = _peak_pages(pool.geometry, prompt, new, values.integer("chunk", chunk), policy)
    return pages <= pool.allocator.num_pages and prompt + new <= values.INT32_MAX


def _peak_pages(geometry: Geometry, prompt: int, new: int, chunk: int, policy: Eviction | None) -> int:
    during_prompt, afterwards = geometry.peak_pages(prompt, chunk), geometry.peak_pages(prompt + new, 1)
    if policy is not None and policy.when != "manual":
        span = geometry.score_span
        # Heads that keep only their protected blocks cannot make up for a budget that is smaller still.
        kept = max(policy.evict_to_tokens + policy.slack, protected(policy) + span - 1)
        most_pages = pages_touched(kept + (chunk if policy.when == "continual" else new), span)

        def saved(length: int) -> int:
            return len(geometry.evictable) * max(0, cdiv(length, span) - most_pages)

        during_prompt -= saved(prompt) if policy.when == "continual" else 0
        afterwards -= saved(prompt + new)
    return max(during_prompt, afterwards if new else 0)


def block_table(pool: Pool, request: Hashable, layer: int) -> torch.Tensor:
    geometry, sequence = pool.geometry, _loaded(pool, request)
    lanes = np.asarray(geometry.lanes[layer])
    blocks = geometry.blocks(layer, pool.table[sequence].select(lanes), pool.entries(sequence)[lanes])
    padded = np.full((len(lanes), blocks.end.max()), -1, dtype=np.int32)
    padded[blocks.coordinates()] = blocks.pages
    table = torch.from_numpy(padded)
    return table if geometry.per_head else table[0]


def slots(pool: Pool, request: Hashable, layer: int) -> torch.Tensor:
    by_lane = pool.slots(_loaded(pool, request), pool.geometry.lanes[layer])
    return index_on(by_lane.T if pool.geometry.per_head else by_lane[0], pool.backend.device)


def _loaded(pool: Pool, request: Hashable) -> Sequence:
    """Finds a request and waits for its restore, since a caller that learns its slots may use them at once."""
    sequence = pool.resident(request)
    if sequence.loading is not None:
        sequence.loading.wait()
    return sequence


def stats(pool: Pool) -> CacheStats:
    allocator, size = pool.allocator, pool.geometry.page_bytes
    used = allocator.num_pages - allocator.available
    held = {DEVICE: (used + allocator.cached) * size} | {tier.name: tier.nbytes for tier in pool.prefixes.tiers}
    offloaded = sum(each.offloaded.host.nbytes for each in pool.sequences.values() if each.offloaded is not None)
    return CacheStats(
        num_blocks=allocator.num_pages,
        used_blocks=used,
        free_blocks=allocator.available,
        cached_blocks=allocator.cached,
        block_bytes=size,
        nbytes=pool.geometry.bytes_for(allocator.num_pages),
        used_bytes=used * size,
        host_bytes=held.get("host", 0) + offloaded,
        prompt_tokens=pool.prompt_tokens,
        hit_tokens=pool.hit_tokens.total(),
        tiers={name: TierStats(hit_tokens=pool.hit_tokens[name], nbytes=nbytes) for name, nbytes in held.items()},
    )
