"""Continuous batching: first come, first served, within a token budget and the pool's blocks."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from hal._cache.cache import KVCache
from hal._cache.eviction.policy import Eviction

_SHORTEST_FIXED_CHUNK = 32


@dataclass(eq=False)
class Request:
    index: int
    tokens: list[int]
    """The prompt, and then what was generated."""
    end: int
    """It is done at this many tokens."""
    generator: torch.Generator | None
    started: bool = False
    offloaded: bool = False


def fixed_chunk(eviction: Eviction | None, max_batch_tokens: int) -> int | None:
    """Continual eviction acts at each chunk's end, so a prompt is cut at multiples of this, whatever else runs."""
    if eviction is None or eviction.when != "continual":
        return None
    return max(1, min(max(eviction.evict_to_tokens, _SHORTEST_FIXED_CHUNK), max_batch_tokens // 2))


class Scheduler:
    def __init__(
        self, cache: KVCache, requests: Iterable[Request], max_batch_tokens: int, eviction: Eviction | None
    ) -> None:
        self._cache, self._max_batch_tokens, self._eviction = cache, max_batch_tokens, eviction
        self._chunk = fixed_chunk(eviction, max_batch_tokens)
        self._waiting = deque(requests)
        self._running: list[Request] = []

    def __bool__(self) -> bool:
        return bool(self._running or self._waiting)

    def next_batch(self) -> dict[Request, list[int]]:
        """Each request's tokens for one step. The oldest always advances, at the cost of the youngest if need be."""
        cache, running = self._cache, self._running
        batch: dict[Request, list[int]] = {}
        budget, reserved, may_admit = self._max_batch_tokens, 0, True
        while budget and (len(batch) < len(running) or (may_admit and self._admit())):
            request = running[len(batch)]
            if reserved > cache.free_blocks:  # its prefix hit took cached blocks that this step had counted on
                self._preempt(running.pop())
                break
            start = cache.length(request)
            pending = len(request.tokens) - start
            # Starting what cannot finish its prompt would only get it preempted.
            if batch and not request.started and reserved + cache.blocks_needed(request, pending) > cache.free_blocks:
                break
            least, count = 1, min(pending, budget)
            if self._chunk is not None:
                least = count = min(pending, self._chunk - start % self._chunk)
                if count > budget:
                    break
            needed = cache.blocks_needed(request, count)
            if self._eviction is not None or reserved + needed > cache.free_blocks:
                count = min(count, cache.room(request, reserved))
                if count < least and request is not running[-1]:
                    self._preempt(running.pop())
                    may_admit = False
                    continue
                if count < least and batch:
                    break
                count = max(count, least)  # if others hold the pool's blocks, the step says so
                needed = cache.blocks_needed(request, count)
            if request.offloaded:
                held = cache.free_blocks
                cache.restore(request)
                needed -= held - cache.free_blocks
            request.started, request.offloaded = True, False
            batch[request] = request.tokens[start : start + count]
            budget, reserved = budget - count, reserved + needed
        return batch

    def finish(self, request: Request) -> None:
        self._running.remove(request)
        self._cache.free(request)

    def close(self) -> None:
        for request in (*self._running, *self._waiting):
            if request in self._cache:
                self._cache.free(request)

    def _admit(self) -> bool:
        if not self._waiting:
            return False
        request = self._waiting.popleft()
        self._running.append(request)
        if not request.offloaded:
            self._cache.add(request, request.tokens, eviction=self._eviction)
        return True

    def _preempt(self, request: Request) -> None:
        self._waiting.appendleft(request)
        if self._eviction is None or not (request.started or request.offloaded):
            self._cache.free(request)
        elif not request.offloaded:
            # Running its tokens again would evict other keys, and so give other tokens.
            self._cache.offload(request)
            request.offloaded = True
        request.started = False
