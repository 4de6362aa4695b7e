"""One forward pass of a padded batch over the pool. Each sequence of the batch is a request, without its padding."""

from collections.abc import Hashable

import torch

from hal._cache.cache import KVCache
from hal._cache.policy import Eviction
from hal._core.errors import UnsupportedError
from hal._core.specs import AttentionSpec
from hal.hf._call import by_token
from hal.hf._lazy_mask import Visibility
from hal.hf._paged import attend_in_pool
from hal.hf._survey import Layer

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""q, key and value, each [batch, heads, tokens, dim]."""


class PaddedStep:
    """One step of the pool. `kept` is bool [batch, tokens]: the tokens that are not padding, or None for all.

    In a batch's first step, sequences that are exactly alike, as beams and samples are, are stored once.
    """

    def __init__(
        self,
        pool: KVCache,
        requests: list[Hashable],
        kept: torch.Tensor | None,
        first: Tensors,
        eviction: Eviction | None,
        is_first: bool,
    ) -> None:
        self._pool, self.requests, self._kept, self._eviction = pool, requests, kept, eviction
        self._counts: list[int] = [first[0].shape[2]] * len(requests) if kept is None else kept.sum(1).tolist()
        self._is_first = is_first
        self._done: list[tuple[Layer, Tensors, torch.Tensor | None]] = []
        """The layers so far, for as long as a later one may show that two sequences differ after all."""
        self._open(self._originals(first) if self._is_first else list(range(len(requests))))

    def attend(self, layer: Layer, tensors: Tensors, sinks: torch.Tensor | None) -> torch.Tensor:
        """[batch, tokens, heads, value_dim]. Padding gives 0."""
        if self._copies:
            if all(self._alike(tensors, index, self._original[index]) for index in self._copies):
                self._done.append((layer, tensors, sinks))
            else:
                self.abandon()
                self._open(list(range(len(self.requests))))
                for earlier in self._done:
                    self._attend(*earlier)
        return self._attend(layer, tensors, sinks)

    def commit(self) -> None:
        self._step.commit()
        for index in self._copies:
            self._pool.fork(self.requests[self._original[index]], self.requests[index])

    def abandon(self) -> None:
        self._step.abandon()
        self._free_new_requests()

    def _free_new_requests(self) -> None:
        for request in self.requests if self._is_first else ():
            if request in self._pool:
                self._pool.free(request)

    def _open(self, original: list[int]) -> None:
        """`original` has, for each sequence, the first one that is like it."""
        self._original, self._copies = original, [index for index, first in enumerate(original) if first != index]
        stored = [index for index, first in enumerate(original) if first == index]
        self._runs = self._kept
        if self._copies:
            self._runs = torch.zeros(len(original), 1, dtype=torch.bool, device=self._pool.backend.device)
            self._runs[stored] = True
            self._runs = self._runs.expand(-1, self._counts[0]) if self._kept is None else self._runs & self._kept
        try:
            for index in stored if self._is_first else ():
                # transformers tells a cache no token ids. Eviction needs only the prompt's length.
                self._pool.add(self.requests[index], [0] * self._counts[index], eviction=self._eviction)
            self._step = self._pool.step({self.requests[i]: self._counts[i] for i in stored if self._counts[i]})
        except BaseException:
            self._free_new_requests()
            raise

    def _attend(self, layer: Layer, tensors: Tensors, sinks: torch.Tensor | None) -> torch.Tensor:
        batch, heads, tokens, _ = tensors[0].shape
        if self._runs is None:
            q, key, value = map(by_token, tensors)
            return attend_in_pool(self._step, layer, q, key, value, sinks).view(batch, tokens, heads, -1)
        q, key, value = (each.transpose(1, 2)[self._runs] for each in tensors)
        out = attend_in_pool(self._step, layer, q, key, value, sinks)
        padded = out.new_zeros(batch, tokens, *out.shape[1:])
        padded[self._runs] = out
        return padded[self._original] if self._copies else padded

    def _originals(self, tensors: Tensors) -> list[int]:
        """transformers puts the copies of a prompt next to each other."""
        original = [0]
        for index in range(1, len(self.requests)):
            original.append(original[-1] if self._alike(tensors, index, original[-1]) else index)
        return original

    def _alike(self, tensors: Tensors, one: int, other: int) -> bool:
        compared = tensors if self._kept is None else (self._kept, *tensors)
        return all(each[one].equal(each[other]) for each in compared)


def require_same_rule(visibility: Visibility, attention: AttentionSpec) -> None:
    """Refuses a mask that differs, at a token that is not padding, from what the pool's layer does."""
    reach = attention.window, attention.chunk
    if (visibility.is_causal and reach == (None, None)) or reach in visibility.memo:
        return
    batch, queries, keys = visibility.shape
    kept = visibility.kept
    kept = torch.ones(batch, keys, dtype=torch.bool, device=visibility.device) if kept is None else kept
    positions = kept.cumsum(1) - 1
    for part, seen in visibility.in_parts():
        last = positions[:, keys - queries :][:, part, None]
        first = last - attention.window + 1 if attention.window else torch.zeros_like(last)
        first = first.maximum(last - last % attention.chunk) if attention.chunk else first
        ours = kept[:, None] & (first <= positions[:, None]) & (positions[:, None] <= last)
        if ((ours != seen) & kept[:, keys - queries :][:, part, None]).any():
            raise other_mask()
    visibility.memo[reach] = True


def other_mask() -> UnsupportedError:
    return UnsupportedError(
        "PagedCache serves causal masks, with padding and with the model's own windows or chunks, and this mask is "
        "another. Leave the cache out: over transformers' own, kv_hal takes any mask."
    )
