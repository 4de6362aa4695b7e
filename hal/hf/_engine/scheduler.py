"""Continuous batching: first come, first served, within a token budget and the pool's blocks."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from hal._cache.eviction import Eviction
from hal.hf._cache.config import PoolConfig
from hal.hf._engine.pool import EngineCache

_SHORTEST_FIXED_CHUNK = 32


@dataclass(eq=False)
class Request:
    index: int
    tokens: list[int]
    """The prompt, and then what was generated."""
    end: int
    """It is done at this many tokens."""
    generator: torch.Generator | None
    adapter: str | None = None
    salt: str | None = None
    started: bool = False
    offloaded: bool = False
    leader: "Request | None" = None
    """A running request whose prompt starts with the same `shared` tokens. This one waits to hit them."""
    shared: int = 0


def fixed_chunk(eviction: Eviction | None, max_batch_tokens: int) -> int | None:
    """Continual eviction acts at each chunk's end, so a prompt is cut at multiples of this, whatever else runs."""
    if eviction is None or eviction.when != "continual":
        return None
    return max(1, min(max(eviction.evict_to_tokens, _SHORTEST_FIXED_CHUNK), max_batch_tokens // 2))


class Scheduler:
    """Chooses each step's tokens. When memory runs out, it preempts the youngest request."""

    def __init__(
        self, cache: EngineCache, pool_config: PoolConfig, requests: Iterable[Request], max_batch_tokens: int
    ) -> None:
        self._cache, self._max_batch_tokens, self._eviction = cache, max_batch_tokens, pool_config.eviction
        self._chunk = fixed_chunk(pool_config.eviction, max_batch_tokens)
        self._block_size, self._shares = pool_config.spec.block_size, pool_config.arguments["prefix_caching"]
        self._has_state = bool(pool_config.fields["states"])
        capacity = pool_config.arguments["capacity"]
        self._most_running = max_batch_tokens if capacity is None else capacity.seqs
        self._waiting = deque(requests)
        self._following: list[Request] = []
        """Requests that wait for their leader, oldest first. They are older than those in `_waiting`."""
        self._running: list[Request] = []

    def __bool__(self) -> bool:
        return bool(self._running or self._waiting or self._following)

    def next_batch(self) -> dict[Request, list[int]]:
        """Each request's tokens for one step. The oldest request always advances, even if others must be preempted."""
        self._release_followers()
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
        if self._has_state and self._shares:
            self._cut_for_followers(batch)
        return batch

    def finish(self, request: Request) -> None:
        self._running.remove(request)
        self._cache.free(request)

    def restart(self) -> None:
        """Drops all that is stored, so that every request runs its tokens again."""
        self.close()
        self._waiting.extendleft(reversed(self._running + self._following))
        self._running, self._following = [], []
        for request in self._waiting:
            request.started = request.offloaded = False

    def close(self) -> None:
        for request in (*self._running, *self._waiting):
            if request in self._cache:
                self._cache.free(request)

    def _admit(self) -> bool:
        while self._waiting and len(self._running) < self._most_running:
            request = self._waiting.popleft()
            if self._shares and not request.offloaded and self._finds_leader(request):
                self._following.append(request)
                continue
            self._running.append(request)
            if not request.offloaded:
                labels = {"adapter": request.adapter, "salt": request.salt}
                self._cache.add_unchecked(request, request.tokens, eviction=self._eviction, **labels)
            return True
        return False

    def _finds_leader(self, request: Request) -> bool:
        """Whether a running request is about to store blocks that this one would otherwise store again."""
        size = self._block_size
        for other in self._running if len(request.tokens) > size else ():
            stored = self._cache.length(other)
            if len(other.tokens) - stored > 1 and (other.adapter, other.salt) == (request.adapter, request.salt):
                # The last token must run in any case, to give logits.
                shared = _common_blocks(request.tokens, other.tokens, len(request.tokens) - 1, size) * size
                if shared > stored:
                    request.leader, request.shared = other, shared
                    return True
        return False

    def _cut_for_followers(self, batch: dict[Request, list[int]]) -> None:
        """A hybrid's prefix can be hit only where its state was saved, as it is when a step ends with a block."""
        for request in self._following:
            if request.leader in batch:
                del batch[request.leader][request.shared - self._cache.length(request.leader) :]

    def _release_followers(self) -> None:
        running = set(self._running)
        for request in self._following:
            if request.leader not in running or self._cache.length(request.leader) >= request.shared:
                request.leader = None
        self._waiting.extendleft(request for request in reversed(self._following) if request.leader is None)
        self._following = [request for request in self._following if request.leader is not None]

    def _preempt(self, request: Request) -> None:
        self._waiting.appendleft(request)
        if self._eviction is None or not (request.started or request.offloaded):
            self._cache.free(request)
        elif not request.offloaded:
            # Running its tokens again would evict other keys, and so give other tokens.
            self._cache.offload(request)
            request.offloaded = True
        request.started = False


def _common_blocks(first: list[int], second: list[int], most_tokens: int, block_size: int) -> int:
    blocks = min(most_tokens, len(second)) // block_size
    spans = (slice(block * block_size, (block + 1) * block_size) for block in range(blocks))
    return next((block for block, span in enumerate(spans) if first[span] != second[span]), blocks)
