"""One forward pass of a padded batch over the pool. Each sequence of the batch is a request, without its padding."""

import dataclasses
from collections.abc import Hashable, Sequence

import torch

from hal._cache.cache import KVCache
from hal._cache.eviction import Eviction
from hal._core.errors import UnsupportedError
from hal.hf._attention.call import Call, by_token
from hal.hf._attention.in_place import attend_in_place, dense_mask
from hal.hf._attention.masks import Formula
from hal.hf._attention.packing import document_ranges
from hal.hf._cache.forward import PagedPass, changed
from hal.hf._inspect import Layer
from hal.hf._inspect.sparse import Notes

Tensors = tuple[torch.Tensor, ...]
"""q, key and value, each [batch, heads, tokens, dim]."""


class PaddedPass(PagedPass):
    """In a batch's first step, sequences that are exactly alike, as beams and samples are, are stored once.

    call: the pass's first.
    kept: bool [batch, past + tokens], the tokens that its mask says are not padding, or None for all.
    requests: those of the batch so far. If there are none, the pass adds them.
    stored: bool [batch, past], the earlier tokens that were not padding, or None for all.
    ahead: if the step is part of a prompt that will be evicted from, how many tokens each sequence has after the step.
    """

    plain_kind: str | None = None
    """That of the last layer, if its call did nothing but pass all its tokens to the step."""

    def __init__(
        self,
        layers: Sequence[Layer],
        pool: KVCache,
        call: Call,
        kept: torch.Tensor | None,
        requests: list[Hashable],
        stored: torch.Tensor | None,
        eviction: Eviction | None,
        ahead: list[int] | None,
    ) -> None:
        self.layers, self.backend, self.calls = layers, pool.backend, 0
        self._pool, self._eviction, self._is_first = pool, eviction, not requests
        self.ahead = ahead
        batch, _, tokens, _ = call.key.shape
        self.requests = requests or [object() for _ in range(batch)]
        self.stored = kept
        """bool [batch, past + tokens], or None for all."""
        self._kept = None if self.stored is None or self.stored[:, -tokens:].all() else self.stored[:, -tokens:]
        self._padding_agrees = _same(None if self.stored is None else self.stored[:, :-tokens], stored)
        if not self._padding_agrees:
            parts = zip((stored, self._kept), (call.past, tokens), strict=True)
            self.stored = torch.cat([call.q.new_ones(batch, n).bool() if x is None else x for x, n in parts], 1)
        self.counts: list[int] = [tokens] * batch if self._kept is None else self._kept.sum(1).tolist()
        self._done: list[tuple[Layer, Tensors, torch.Tensor | None, Notes]] = []
        """The layers so far, for as long as a later one may show that two sequences differ after all."""
        originals = list(range(batch))
        for index in range(1, batch) if self._is_first else ():  # transformers puts a prompt's copies side by side
            if self._alike((call.q, call.key, call.value), index, originals[index - 1]):
                originals[index] = originals[index - 1]
        self._open(originals)

    def attend_call(self, call: Call, given: tuple[torch.Tensor, torch.Tensor] | None, notes: Notes) -> torch.Tensor:
        """[batch, queries, heads, value_dim]. `given` is what the layer has just passed to the cache's `update`."""
        layer, formula, sinks = self.next_layer(call), call.formula, call.options.get("s_aux")
        if call.module is not layer.module:
            raise changed()
        self.plain_kind = None
        queries, tokens = call.q.shape[2], call.key.shape[2]
        # A layer that stores nothing may leave out the queries whose logits are not wanted.
        q = call.q if queries == tokens else torch.nn.functional.pad(call.q, (0, 0, tokens - queries, 0))
        # An MLA layer hands the cache its latent and its rotary part, and attention their expansion.
        tensors: Tensors = q, torch.cat(given, -1) if layer.absorbs and given else call.key, call.value
        dtype = layer.cache.storage_dtype
        if not q.dtype is tensors[1].dtype is call.value.dtype is dtype:  # under autocast
            tensors = tuple(each.to(dtype) for each in tensors)
        if self._copies and all(
            self._alike((*tensors, *notes.values()), index, self._originals[index]) for index in self._copies
        ):
            self._done.append((layer, tensors, sinks, notes))
        elif self._copies:
            self.abandon()
            self._open(list(range(len(self.requests))))
            for earlier in self._done:
                self._attend_causally(*earlier)
        reach = layer.attention.window, layer.attention.chunk
        if layer.attention.top_k:  # the mask that comes with the choice covers only the new tokens
            is_causal = document_ranges(call) is None
        else:
            is_causal = bool(formula and formula.unread and call.once(formula, reach, _is_causal, reach))
        if self._padding_agrees and is_causal:
            out = self._attend_causally(layer, tensors, sinks, notes)
            if self._runs is None and call.q.dtype is dtype:
                self.plain_kind = layer.plain_kind
            out = out if queries == tokens else out[:, -queries:].contiguous()
            return out if out.dtype is call.value.dtype else out.to(call.value.dtype)
        if layer.attention.top_k or layer.sparse:
            raise UnsupportedError(
                "Sparse attention in a PagedCache takes only a causal mask, whose padding extends the earlier mask's. "
                "Pass such a mask, or use transformers' own cache."
            )
        if self._eviction is not None:
            self._attend_causally(layer, tensors, sinks, notes)  # for its scores
        elif layer.writes:
            key, value = map(self._rows, tensors[1:])
            slots = self.step.slots[layer.stored_in]
            self._pool.set_kv_buffer(layer.stored_in, slots, key, None if layer.cache.latent_dim else value)
        if not call.past:
            return attend_in_place(call, self.backend)[0]
        mask = dense_mask(call).expand(len(q), -1, queries, -1)
        return torch.cat([self._attend_by_mask(layer, call, index, mask[index]) for index in range(len(q))])

    def commit(self) -> list[Hashable]:
        """Returns the requests that now exist. `fork_copies` makes the rest."""
        self.finish()
        self.step.commit()
        return [self.requests[index] for index in dict.fromkeys(self._originals)]

    def fork_copies(self) -> None:
        for index in self._copies:
            self._pool.fork(self.requests[self._originals[index]], self.requests[index])

    def abandon(self) -> None:
        self.step.abandon()
        self._undo_open()

    def _undo_open(self) -> None:
        for request in self.requests if self._is_first else ():
            if request in self._pool:
                self._pool.free(request)

    def _open(self, originals: list[int]) -> None:
        """`originals` has, for each sequence, the first one that is like it."""
        self._originals, self._copies = originals, [index for index, first in enumerate(originals) if first != index]
        distinct = [index for index, first in enumerate(originals) if first == index]
        self._runs = self._kept
        if self._copies:
            self._runs = torch.zeros(len(originals), 1, dtype=torch.bool, device=self.backend.device)
            self._runs[distinct] = True
            self._runs = self._runs.expand(-1, self.counts[0]) if self._kept is None else self._runs & self._kept
        try:
            for index in distinct if self._is_first else ():
                # transformers tells a cache no token ids. Eviction needs only a prompt's length, and more than none.
                self._pool.add(self.requests[index], [0] * (self.counts[index] or 1), eviction=self._eviction)
            if self.ahead is not None:
                needs = (self._pool.blocks_needed(self.requests[i], self.counts[i] + self.ahead[i]) for i in distinct)
                if any(self.ahead) and sum(needs) > self._pool.free_blocks:  # then each chunk is evicted from
                    self.ahead = [0] * len(originals)
                for index in distinct:
                    self._pool.extend_prompt(self.requests[index], self.counts[index] + self.ahead[index])
            self.step = self._pool.step({self.requests[i]: self.counts[i] for i in distinct if self.counts[i]})
        except BaseException:
            self._undo_open()
            raise

    def _alike(self, tensors: Tensors, one: int, other: int) -> bool:
        compared = tensors if self._kept is None else (self._kept, *tensors)
        return all(each[one].equal(each[other]) for each in compared)

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return by_token(tensor) if self._runs is None else tensor.transpose(1, 2)[self._runs]

    def _attend_causally(
        self, layer: Layer, tensors: Tensors, sinks: torch.Tensor | None, notes: Notes
    ) -> torch.Tensor:
        """Stores the new tokens, and attends in the pool. Padding gives 0."""
        batch, heads, tokens, _ = tensors[0].shape
        q, key, value = map(self._rows, tensors)
        own = {name: each.flatten(0, 1) if self._runs is None else each[self._runs] for name, each in notes.items()}
        out = self.attend(layer, q, key, value, sinks, own)
        if self._runs is None:
            return out.view(batch, tokens, heads, -1)
        padded = out.new_zeros(batch, tokens, *out.shape[1:])
        padded[self._runs] = out
        return padded[self._originals] if self._copies else padded

    def _attend_by_mask(self, layer: Layer, call: Call, index: int, mask: torch.Tensor) -> torch.Tensor:
        """Attends one sequence over a copy of its earlier keys. `mask` is [heads or 1, queries, keys]."""
        heads, queries = call.q.shape[1:3]
        mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        stored = mask.new_ones(call.keys, dtype=torch.bool) if self.stored is None else self.stored[index]
        seen = mask[:, stored[-queries:], : call.past]
        positions = stored[: call.past].nonzero()[:, 0]
        slots = self._pool.slots(self.requests[index], layer.stored_in)
        held = (slots if slots.ndim == 2 else slots[:, None]).T >= 0
        if layer.attention.window or layer.attention.chunk or (len(slots) == len(positions) and held.all()):
            slots, positions = slots[held[0]], positions[held[0]]
            past = mask[..., positions]
        elif seen[..., positions].any():
            raise UnsupportedError(
                "Eviction has reordered the cached keys, so a mask cannot tell them apart. Drop evict_to_tokens."
            )
        else:
            past = torch.where(held, 0.0, -torch.inf).repeat_interleave(heads // len(held), 0)[:, None]
            past, mask = past.expand(-1, queries, -1), mask.expand(heads, -1, -1)
        if (seen.index_fill(2, positions, -torch.inf) > torch.finfo(mask.dtype).min).any():
            raise UnsupportedError(
                "attention_mask differs from that of the tokens in the cache: it shows some that were dropped, as "
                "padding or behind a window. Extend the earlier mask, or use transformers' own cache."
            )
        rows = self.backend.read(self._pool.layers[layer.stored_in], slots, dtype=call.value.dtype)
        earlier = [each.transpose(0, 1)[None] for each in rows if each is not None]
        if layer.absorbs and len(slots):
            earlier = call.module.expand_kv(*earlier[0].tensor_split([layer.cache.value_dim], -1))
        q, key, value = (each[index, None] for each in (call.q, call.key, call.value))
        if len(slots):
            key, value = torch.cat([earlier[0], key], 2), torch.cat([earlier[-1], value], 2)
        options = {name: call.options.get(name) for name in ("scaling", "softcap", "s_aux")}
        mask = torch.cat([past, mask[..., call.past :]], -1)[None]
        alone = dataclasses.replace(call, q=q, key=key, value=value, mask=mask, options=options, past=0)
        return attend_in_place(alone, self.backend)[0]


def _is_causal(call: Call, formula: Formula, reach: tuple[int | None, int | None]) -> bool:
    """Whether the mask says, for every token that is not padding, just what the pool's layer does."""
    return formula.is_causal_within(*reach) and document_ranges(call) is None


def _same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return one is other or all(each is None or bool(each.all()) for each in (one, other))
    return one.equal(other)
