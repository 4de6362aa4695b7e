"""The sequences of a `PagedCache`, and the attention of a forward pass over them."""

import copy
import dataclasses
import inspect
import itertools
import logging
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Self

import torch

from hal._cache.cache import KVCache
from hal._cache.eviction import Eviction
from hal._core.errors import HalError, OutOfBlocksError, UnsupportedError
from hal.hf._attention import Route, forget_running, running
from hal.hf._attention.call import Call
from hal.hf._cache.config import spare_memory
from hal.hf._cache.padded import PaddedPass
from hal.hf._inspect import ModelInfo
from hal.hf._inspect.sparse import Notes, Stream
from hal.transfer._snapshot.snapshot import Snapshot

_log = logging.getLogger(__name__)

_MOST_DRAFTS = 256
_SMALLEST_DEFAULT_POOL = 64 << 20
_SECONDS_BETWEEN_LOOKS = 0.05


class SharedPool:
    """`arguments` are KVCache's keywords. If they give no memory, there is room for `context` tokens a sequence."""

    def __init__(self, arguments: dict[str, Any], context: int) -> None:
        self.arguments, self.context = arguments, context
        self.cache = None if arguments["memory"] is None else KVCache(**arguments)
        self.dropped: list[Hashable] = []
        """The requests of copies that no longer exist. They are freed when the next turn begins."""
        self.lock = threading.RLock()
        self.turns = threading.Condition(self.lock)
        self._turn: tuple[weakref.ref[Route], int] | None = None
        """The forward pass that has the turn, and its thread."""

    def for_batch(self, sequences: int) -> KVCache:
        if self.cache is None:
            sizing = {name: self.arguments[name] for name in ("layers", "backend", "max_truncate", "token_fields")}
            whole = KVCache.memory_for(lengths=[self.context] * sequences, **sizing)
            memory = spare_memory(self.arguments["backend"].device, max(whole, _SMALLEST_DEFAULT_POOL))
            self.cache = KVCache(**dict[str, Any](self.arguments, memory=memory))
        return self.cache

    def take_turn(self, route: Route) -> None:
        """Waits until no other copy has a step open. Nothing tells a cache that a forward pass failed, so it looks."""
        with self.lock:
            while self._turn is not None and (holder := self._turn[0]()) is not None and not holder.ended:
                if self._turn[1] == threading.get_ident() or not _runs_a_model(self._turn[1]):
                    holder.abandon()
                else:
                    self.turns.wait(_SECONDS_BETWEEN_LOOKS)
            self._turn = weakref.ref(route), threading.get_ident()
        while self.cache is not None and self.dropped:
            self.cache.free(self.dropped.pop())


def _runs_a_model(thread: int) -> bool:
    top = sys._current_frames().get(thread)  # noqa: SLF001 (it is documented)
    return top is not None and any(frame.f_code.co_name == "forward" for frame, _ in traceback.walk_stack(top))


class PagedBatch:
    """A padded batch, each of whose sequences is a request in the pool."""

    info: ModelInfo

    def __init__(self, shared: SharedPool, eviction: Eviction | None) -> None:
        self.shared, self.eviction = shared, eviction
        self.requests: list[Hashable] = []
        self.length = 0
        """The number of tokens so far, padding included."""
        self.stored: torch.Tensor | None = None
        """bool [batch, length]: the tokens that are not padding. It is None if there is no padding."""
        self.drafts = False
        """Whether a step may be followed by a `truncate` that rejects some of its tokens."""
        self.unevicted = 0
        """How many tokens that call for an eviction have run since the last one."""
        self._in_prompt = False
        """Whether the last step left more chunks of its prompt to come."""
        self._route: Route | None = None
        self.running_pass: PaddedPass | None = None
        self._updated: tuple[torch.Tensor, torch.Tensor] | None = None
        self._notes = Notes()
        self._counts: torch.Tensor | None = None
        """The running count of tokens that the last indexer or compressor was given."""
        self.on_commit: list[Callable[[], object]] = []
        """Changes outside the pool, which wait so that a failed pass leaves none."""
        self._is_spoilt = False

    def __del__(self) -> None:
        self.shared.dropped.extend(self.requests)  # this may run in the middle of one of the pool's calls

    @property
    def pool(self) -> KVCache:
        if self.shared.cache is None:
            raise HalError("A PagedCache without memory= has no pool until the model has run.")
        return self.shared.cache

    # Between forward passes.

    def select(self, indices: torch.Tensor) -> None:
        """Keeps the sequences at these indices, in this order. One that is named twice is forked."""
        parents = [self.requests[index] for index in indices.tolist()]
        children = [self._fork(parent) if parent in parents[:index] else parent for index, parent in enumerate(parents)]
        self._replace_requests(children)
        self.stored = None if self.stored is None else self.stored[indices.to(self.stored.device)]

    def truncate(self, length: int, truncate_state: Callable[[], None]) -> None:
        """Keeps the first `length` tokens. If the pool or `truncate_state` refuses, nothing changes."""
        stored = None if self.stored is None else self.stored[:, :length]
        lengths = [length] * len(self.requests) if stored is None else stored.sum(1).tolist()
        shorter = [self._fork(request) for request in self.requests]
        try:
            for request, own_length in zip(shorter, lengths, strict=True):
                self.pool.truncate(request, own_length)
            truncate_state()
        except BaseException:
            self.shared.dropped.extend(shorter)
            raise
        self._replace_requests(shorter)
        self.length, self.stored = length, stored

    def clear(self) -> None:
        self.abandon()
        self._replace_requests([])
        self._is_spoilt = False
        self.length, self.stored, self.drafts, self.unevicted, self._in_prompt = 0, None, False, 0, False

    def forked(self) -> Self:
        """A copy that lives in the same pool, and shares the blocks so far."""
        self.abandon()
        requests = [self._fork(request) for request in self.requests]
        twin = copy.copy(self)
        twin.requests = requests
        twin.abandon()  # gives it notes of its own
        if self.shared.cache is None:
            twin.shared = SharedPool(self.shared.arguments, self.shared.context)
        return twin

    def expect_drafts(self) -> None:
        """Makes windows keep more tokens, and evictions wait, so that drafts can be taken back."""
        self.abandon()
        shared, arguments = self.shared, self.shared.arguments
        if not arguments["max_truncate"] and any(each.window or each.chunk for _, each in arguments["layers"]):
            if self.requests and set(self.pool.requests) - {*self.requests, *shared.dropped}:
                raise UnsupportedError(
                    "Drafts need windows that keep more tokens, and this cache shares its pool with a copy. "
                    f"Make the first cache with max_truncate={_MOST_DRAFTS}."
                )
            shared = SharedPool(arguments | {"max_truncate": _MOST_DRAFTS}, shared.context)
        if shared is not self.shared or self._policy(drafts=True) != self._policy(self.drafts):
            self.take_in(self.snapshots(), shared, drafts=True)
        self.drafts = True

    def snapshots(self) -> list[Snapshot | None]:
        """One for each sequence, or None if it has had only padding."""
        self._require_unspoilt()
        self._end_prompt_in(0, self.requests)
        return [self.pool.export_sequence(each) if self.pool.length(each) else None for each in self.requests]

    def take_in(self, snapshots: Sequence[Snapshot | None], shared: SharedPool, drafts: bool) -> None:
        """Replaces the requests with these, in that pool."""
        requests: list[Hashable] = []
        try:
            for snapshot in snapshots:
                pool, request = shared.for_batch(len(snapshots)), object()
                if snapshot is None:
                    pool.add(request, [0], eviction=self._policy(drafts))
                else:
                    pool.import_sequence(request, snapshot, eviction=self._policy(drafts))
                requests.append(request)
        except BaseException:
            shared.dropped.extend(requests)
            raise
        self._replace_requests(requests)
        self.shared, self.drafts = shared, drafts

    def evict_if_due(self, requests: Sequence[Hashable]) -> None:
        if self.eviction is None or self._in_prompt or self.unevicted <= self.eviction.slack:
            return
        self._end_prompt_in(0, requests)
        try:
            for request in requests:
                if self.pool.length(request) > self.eviction.evict_to_tokens:
                    self.pool.compress(request)
            self.unevicted = 0
        except OutOfBlocksError as error:
            _log.info("An eviction waits for the next step: %s", error)

    # In a forward pass.

    def update(self, key: torch.Tensor, value: torch.Tensor) -> bool:
        """Notes a layer's new keys and values, and says whether attention has taken those of the layer before."""
        if self._route is None or running.route() is not self._route:
            forget_running()
            self.abandon()
            self._route = Route(self._serves, self._attend, self.abandon)
            running.route = weakref.ref(self._route)
        unattended, self._updated = self._updated, (key, value)
        return unattended is None

    def note(self, stream: Stream, entries: torch.Tensor, counts: torch.Tensor, tokens: int) -> torch.Tensor:
        """Notes an indexer's new keys or a compressor's rows for the next attention, and gives their stand-in."""
        sparse = self.info.layers[self.running_pass.calls if self.running_pass else 0].sparse
        if sparse is None or counts.ndim != 2:
            self.abandon()
            raise UnsupportedError(
                "PagedCache serves sparse attention only as it was proved, and not over packed documents. "
                "Use transformers' own cache."
            )
        self._counts = counts
        return sparse.keep(self._notes, stream, entries, counts[:, -tokens - 1 :])

    def _serves(self, module: torch.nn.Module) -> bool:
        """Whether the module's call of attention is part of a forward pass over this batch."""
        if self._updated is not None:
            return True
        # A layer that reads an earlier layer's keys does not call `update`.
        return self.running_pass is not None and module is self.info.layers[self.running_pass.calls].module

    def _attend(self, call: Call) -> torch.Tensor:
        """Gives [batch, queries, heads, value_dim]. The first layer opens a step, and the last one commits it."""
        given, self._updated, call.past, layers = self._updated, None, self.length, self.info.layers
        notes, self._notes = self._notes, {}
        try:
            if (
                self.running_pass is not None
                and layers[0].module is call.module is not layers[self.running_pass.calls].module
            ):
                self.abandon()  # it failed, and this one was given its mask instead of making one
                self.update(call.key, call.value)
                self._updated = None
            paged = self.running_pass = self.running_pass or self._begin(call)
            out = paged.attend_call(call, given, notes)
            if paged.plain_kind is not None and (formula := call.formula) is not None and formula.shape[1] == 1:
                batch, heads, _, _ = call.q.shape
                call.repeat = partial(self._repeat, paged, paged.plain_kind, batch, heads, call.key.shape[1])
            if paged.calls == len(layers):
                self._commit(paged, call.key.shape[2])
        except BaseException:
            self.abandon()
            raise
        return out

    def _repeat(
        self, paged: PaddedPass, kind: str, batch: int, heads: int, kv_heads: int, module: Any, *tensors: torch.Tensor
    ) -> torch.Tensor | None:
        if paged is not self.running_pass:
            return None
        layer, (q, key, value) = paged.layers[paged.calls], tensors
        if module is not layer.module or layer.plain_kind is not kind:
            return None
        self._updated, paged.calls = None, paged.calls + 1
        try:
            rows = key.view(batch, kv_heads, -1), value.view(batch, kv_heads, -1)
            out: torch.Tensor = paged.step.attend(layer.stored_in, q.view(batch, heads, -1), *rows)
            if paged.calls == len(paged.layers):
                self._commit(paged, 1)
        except BaseException:
            self.abandon()
            raise
        return out.view(batch, 1, heads, -1)

    def abandon(self) -> None:
        """Forgets a forward pass that did not reach its last layer, and lets the next copy run."""
        if self._route is not None:  # a recurrent module changes its state in place
            calls = self.running_pass.calls if self.running_pass else 0
            self._is_spoilt |= any(x.state and not x.sparse and x.before_call <= calls for x in self.info.stateful)
        self._end_pass()

    def _end_pass(self) -> None:
        with self.shared.lock:
            if self.running_pass is not None:
                self.running_pass.abandon()
            if self._route is not None:
                self._route.ended = True
            self._route = self.running_pass = self._updated = self._counts = None
            self._notes, self.on_commit = {}, []
            self.shared.turns.notify()

    def _require_unspoilt(self) -> None:
        if self._is_spoilt:
            raise HalError("A forward pass failed after it had changed this cache's recurrent state. Call reset().")

    def _begin(self, call: Call) -> PaddedPass:
        self._require_unspoilt()
        batch, formula = call.q.shape[0], call.formula
        if self.requests and batch != len(self.requests):
            raise HalError(
                f"The cache holds {len(self.requests)} sequences, not {batch}. Call reset(), or make another."
            )
        kept = None if formula is None else formula.kept
        if formula is None and self._counts is not None and not (real := self._counts.diff() > 0).all():
            kept = real
        self.info.require_length(call.keys if kept is None else int(kept.sum(1).max()))
        assert self._route is not None
        self.shared.take_turn(self._route)
        pool = self.shared.for_batch(batch)
        self.evict_if_due(self.requests)
        tokens, ahead = call.key.shape[2], None
        if self.eviction is not None and self.eviction.when == "prompt":
            goes_on = self._in_prompt or not self.length
            rest = _rest_of_prompt(call) if goes_on or tokens > 1 else [0]
            ahead = rest if goes_on or any(rest) or tokens > self.eviction.queries else None
            if ahead is None:  # a token that is generated scores no keys, so it counts as the start of the next prompt
                self._end_prompt_in(0 if tokens > 1 else 1 + self.eviction.queries, self.requests)
        return PaddedPass(
            self.info.layers, pool, call, kept, self.requests, self.stored, self._policy(self.drafts), ahead
        )

    def _commit(self, paged: PaddedPass, tokens: int) -> None:
        distinct = paged.commit()
        for change in self.on_commit:
            change()
        self._in_prompt = any(paged.ahead or ())
        if paged.ahead is None:
            self._end_prompt_in(0, distinct)
        if self.eviction is not None and (self.drafts or self.eviction.when == "prompt"):
            self.unevicted += tokens if tokens > 1 or paged.ahead or self.eviction.when == "continual" else 0
            if paged.ahead and not self.drafts:  # otherwise `crop` may still take tokens back, so the next step evicts
                self.evict_if_due(distinct)
        paged.fork_copies()
        self.running_pass, self.requests = None, paged.requests
        self.length, self.stored = self.length + tokens, paged.stored
        self._end_pass()

    def _end_prompt_in(self, tokens: int, requests: Sequence[Hashable]) -> None:
        for request in requests if self.eviction is not None and self.eviction.when == "prompt" else ():
            self.pool.extend_prompt(request, tokens)

    def _policy(self, drafts: bool) -> Eviction | None:
        """The pool cannot know where a prompt ends, or which drafts stay. So `evict_if_due` tells it when to evict."""
        if self.eviction is None or (self.eviction.when == "continual" and not drafts):
            return self.eviction
        return dataclasses.replace(self.eviction, when="manual", slack=0)

    def _fork(self, parent: Hashable) -> Hashable:
        child = object()
        self.pool.fork(parent, child)
        return child

    def _replace_requests(self, requests: list[Hashable]) -> None:
        dropped, self.requests = set(self.requests) - set(requests), requests
        for request in dropped:
            self.pool.free(request)


def _rest_of_prompt(call: Call) -> list[int]:
    """How many tokens of each sequence `generate` has yet to prefill. Only its frame says so.

    If a release of transformers hides them, the count is 0, and each chunk is evicted from as a prompt of its own.
    """
    frames = (
        frame.f_locals
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_code.co_name == "_prefill"
    )
    known = next((each for each in frames if each.get("current_length") == call.keys and "input_chunk" in each), {})
    later = itertools.takewhile(lambda chunk: chunk is not known["input_chunk"], known.get("input_chunks", ())[::-1])
    count, mask = sum(chunk.shape[-1] for chunk in later), known.get("attention_mask")
    return [count] * len(call.q) if mask is None or not count else list(map(int, mask[:, -count:].sum(1)))
