"""The state behind a `KVCache`, and the changes to a single sequence's pages."""

import dataclasses
import threading
from collections.abc import Hashable

import numpy as np

from hal._backend.backend import Backend
from hal._backend.capabilities import missing_feature
from hal._cache.eviction.policy import Eviction
from hal._cache.geometry import Geometry
from hal._cache.prefixes import Prefixes
from hal._cache.sequence import Sequence, token_array
from hal._cache.storage import Storage
from hal._core import values
from hal._core.errors import HalError, UnsupportedError


class Pool:
    def __init__(
        self, backend: Backend, geometry: Geometry, storage: Storage, prefixes: Prefixes, prefix_caching: bool
    ) -> None:
        self.backend, self.geometry, self.storage, self.prefixes = backend, geometry, storage, prefixes
        self.allocator, self.prefix_caching = prefixes.device, prefix_caching
        self.lock = threading.RLock()
        self.sequences: dict[Hashable, Sequence] = {}
        self.stepping: dict[Hashable, Sequence] | None = None
        self.arriving: dict[Hashable, Sequence] = {}
        self.prompt_tokens = self.hit_tokens = 0

    def find(self, request: Hashable) -> Sequence:
        try:
            return self.sequences[request]
        except (KeyError, TypeError):
            raise HalError(f"The cache has no request {values.show(request)}. Add it first.") from None

    def resident(self, request: Hashable) -> Sequence:
        sequence = self.find(request)
        if sequence.offloaded is not None:
            raise HalError(f"Request {values.show(request)} is offloaded. Restore it first.")
        return sequence

    def all_resident(self, requests: tuple[Hashable, ...]) -> list[Sequence]:
        """As `resident`, but with no call for each request unless one is refused."""
        found = [each for each in map(self.sequences.get, requests) if each is not None and each.offloaded is None]
        return found if len(found) == len(requests) else [self.resident(request) for request in requests]

    def require_idle(self, request: Hashable) -> None:
        if request in (self.stepping or ()):
            raise HalError(f"Request {values.show(request)} is in the open step. Commit or abandon the step first.")

    def settled(self, request: Hashable) -> Sequence:
        """A sequence whose pages are all on the device, and which nothing is writing."""
        sequence = self.resident(request)
        self.require_idle(request)
        sequence.finish_loading()
        return sequence

    def require_new(self, request: Hashable) -> None:
        try:
            taken = request in self.sequences or request in self.arriving
        except TypeError:
            raise HalError(f"A request's id must be hashable, such as an int or a str, not {request!r}.") from None
        if taken:
            raise HalError(f"The cache already has request {values.show(request)}. Free it, or use another id.")

    def blank(self, tokens: object, adapter: str | None, salt: str | None, policy: Eviction | None) -> Sequence:
        """A checked sequence that holds no page and is not yet listed."""
        for name, text in (("adapter", adapter), ("salt", salt)):
            if text is not None:
                values.instance(name, text, str)
        self.check_policy(policy)
        ids, rows = token_array(tokens), len(self.geometry.spans)
        table, first = np.empty((rows, 0), dtype=np.int32), np.zeros(rows, dtype=np.int64)
        return Sequence(table, first, ids, adapter, salt, len(ids), policy, publishes=self.prefix_caching)

    def check_policy(self, policy: Eviction | None) -> None:
        if policy is None:
            return
        values.instance("eviction", policy, Eviction)
        geometry, reason = self.geometry, None
        attentions = [geometry.attentions[layer] for layer in geometry.score_rows]
        if not geometry.per_head:
            reason = "Eviction needs per-head paging. Build the cache from specs with per_head=True."
        elif not attentions:
            reason = "Every layer has a window, which frees its own blocks and needs its keys in order. Drop eviction."
        elif any(attention.alibi for attention in attentions):
            reason = "ALiBi needs each key's position, which eviction's moves lose. Drop eviction."
        elif not all(attention.causal for attention in attentions):
            reason = "Eviction needs causal attention. Drop eviction."
        elif len(set(geometry.spans[geometry.evictable].tolist())) > 1:
            reason = "Eviction trades blocks among layers, so those without a window must be of one block shape."
        elif not self.backend.capabilities.scores:
            reason = missing_feature(self.backend.name, self.backend.capabilities, "scores")
        if reason:
            raise UnsupportedError(reason)

    def pages_needed(self, sequence: Sequence, tokens: int) -> int:
        spans, length = self.geometry.spans, sequence.length
        if sequence.evicted is None:
            pages = sum(
                len(rows) * (-length // span - -(length + tokens) // span) for rows, _, span in self.geometry.kinds
            )
        else:
            pages = int((-sequence.entries() // spans - -(sequence.entries() + tokens) // spans).sum())
        if sequence.offloaded is not None:
            return pages + len(sequence.pages())
        if sequence.may_share_tail and tokens:
            pages += int((self.allocator.refs[sequence.table[self.tails(sequence)]] > 1).sum())
        return pages

    def tails(self, sequence: Sequence) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of its partly filled pages."""
        columns, filled = np.divmod(sequence.entries(), self.geometry.spans)
        rows = np.flatnonzero(filled)
        return rows, columns[rows]

    def share(self, sequence: Sequence) -> Sequence:
        """A second owner of the sequence's pages."""
        self.allocator.retain(sequence.pages())
        sequence.may_share_tail = True
        return dataclasses.replace(sequence, tokens=sequence.tokens[:], digests=sequence.digests[:])

    def trim(self, sequence: Sequence) -> None:
        """Releases the pages before each row's first entry and after its last."""
        spans, columns = self.geometry.spans, np.arange(sequence.table.shape[1])
        ends = -(-sequence.entries() // spans)
        live = (columns >= (sequence.first // spans)[:, None]) & (columns < ends[:, None])
        spare = np.where(live, -1, sequence.table).T[::-1]
        self.allocator.release(spare[spare >= 0])
        sequence.table = np.where(live, sequence.table, np.int32(-1))[:, : ends.max()]

    def expire(self, sequence: Sequence) -> None:
        """Releases the pages that have fallen out of their windows."""
        sequence.first = np.maximum(sequence.first, self.geometry.first_columns(sequence.length) * self.geometry.spans)
        self.trim(sequence)

    def truncate(self, sequence: Sequence, length: int) -> None:
        geometry = self.geometry
        if length < sequence.evicted_at:
            raise HalError(
                f"Eviction reordered the first {sequence.evicted_at} tokens, so they cannot be cut to {length}. "
                "Use Eviction(when='manual'), and compress after truncating."
            )
        if (np.maximum(length + 1 - geometry.windows, 0) < sequence.first).any():
            raise HalError(
                f"At {length} tokens a window would need blocks that it has freed. "
                f"Build the cache with max_truncate={sequence.length - length} or more."
            )
        if length == sequence.length:
            return
        if sequence.length >= sequence.prompt_length:
            sequence.prompt_length = min(sequence.prompt_length, length)
        sequence.length, sequence.may_share_tail = length, True
        del sequence.tokens[length:], sequence.digests[length // geometry.unit + 1 :]
        sequence.published = min(sequence.published, length)
        if (scores := sequence.scores) is not None:
            lengths = scores.new_tensor(sequence.entries()[geometry.evictable, None])
            sequence.scores = scores * (scores.new_ones(scores.shape[1]).cumsum(0) <= lengths)
        self.trim(sequence)
