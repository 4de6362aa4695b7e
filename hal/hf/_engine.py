"""A proved model, its pool, and the loop that generates."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import torch
from transformers import PreTrainedModel

from hal._backend.backend import Backend
from hal._backend.registry import get_backend
from hal._cache.cache import KVCache
from hal._cache.eviction.policy import Eviction
from hal._core import values
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.specs import AttentionSpec, CacheSpec
from hal.hf._hooks import HookedModel
from hal.hf._paged import paged_logits
from hal.hf._proof import prove
from hal.hf._sampling import Sampling, SamplingOptions
from hal.hf._scheduler import Request, Scheduler, fixed_chunk
from hal.hf._survey import survey

_SMALLEST_DEFAULT_POOL = 256 << 20
_BATCH_TOKENS = 1024

Prompts = Sequence[Sequence[int]]
Specs = list[tuple[CacheSpec, AttentionSpec]]


class Engine:
    """Proves a transformers causal model or refuses it, and keeps its cache between calls. One call at a time.

    memory: the pool's size, as bytes or a text like "2GiB". By default it grows to fit each call.
    max_batch_tokens: the most tokens in one forward pass.
    evict_to_tokens: a budget for each sequence, or a whole `hal.Eviction`. It turns on per-head paging.
    kv_dtype, kv_scales, block_size, layout: the CacheSpec's dtype (by default the model's), scales and so on.
    """

    def __init__(
        self,
        model: Any,
        *,
        backend: Backend | str | None = None,
        memory: int | str | None = None,
        max_batch_tokens: int | None = None,
        evict_to_tokens: int | Eviction | None = None,
        kv_dtype: str | torch.dtype | None = None,
        kv_scales: str | None = None,
        block_size: int = 16,
        layout: str | None = None,
    ) -> None:
        if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder or not model.can_generate():
            raise UnsupportedError(
                f"hal.hf needs a causal model, not a {type(model).__name__}. Use AutoModelForCausalLM."
            )
        if model.device.type == "meta":
            raise HalError("The model is on the meta device, so it has no weights. Load them first.")
        self._budget = values.integer(
            "max_batch_tokens", _BATCH_TOKENS if max_batch_tokens is None else max_batch_tokens
        )
        self._eviction = evict_to_tokens if isinstance(evict_to_tokens, Eviction | None) else Eviction(evict_to_tokens)
        with _refusing(model):
            self._hooked = HookedModel(model)
            self._survey = survey(self._hooked)
        plain = [
            (dataclasses.replace(layer.cache, block_size=block_size, layout=layout), layer.attention)
            for layer in self._survey.layers
        ]
        stored: dict[str, Any] = {"per_head": self._eviction is not None, "scales": kv_scales}
        stored |= {} if kv_dtype is None else {"dtype": kv_dtype}
        self._specs = [(dataclasses.replace(spec, **stored), attention) for spec, attention in plain]
        if kv_scales is not None and (first := self._specs[0][0]).scale_kind == "layer" and "int" in str(first.dtype):
            raise UnsupportedError(
                f"{first.dtype} with 'layer' scales needs calibrated scales, which hal.hf lacks. Use kv_scales='token'."
            )
        self._backend = _backend_for(backend, self._specs + plain, self._hooked.device)
        self._grows = memory is None
        self._cache = None if memory is None else KVCache(self._specs, memory, self._backend)

        def small_cache(tokens: int) -> KVCache:
            return KVCache(plain, KVCache.memory_for(plain, [tokens] * 2, backend=self._backend), self._backend)

        with _refusing(model):
            prove(self._hooked, self._survey, small_cache)
        self._stamp = self._hooked.weights_stamp()

    @property
    def cache(self) -> KVCache:
        """The pool. Without `memory`, a call that needs a larger one replaces it."""
        return self._cache or self._grow([])

    def generate(
        self, prompts: Prompts, max_new_tokens: int = 32, **sampling: Unpack[SamplingOptions]
    ) -> list[list[int]]:
        """Each prompt's new tokens, up to and including an EOS. It is greedy unless told otherwise.

        sampling: temperature, top_k, top_p, min_p, repetition_penalty, seed, and eos_token_id (by default the
        model's; [] never stops).
        """
        stream = self.stream(prompts, max_new_tokens, **sampling)
        new_tokens: list[list[int]] = [[] for _ in prompts]
        for index, token in stream:
            new_tokens[index].append(token)
        return new_tokens

    def stream(
        self, prompts: Prompts, max_new_tokens: int = 32, **sampling: Unpack[SamplingOptions]
    ) -> Iterator[tuple[int, int]]:
        """As `generate`, but yields (the prompt's index, a token) as each token is chosen."""
        if unknown := sampling.keys() - SamplingOptions.__annotations__:
            known = ", ".join(SamplingOptions.__annotations__)
            raise HalError(f"There is no option {', '.join(sorted(unknown))}. The sampling options are: {known}.")
        if self._eviction is not None and self._eviction.when == "manual":
            raise HalError("With when='manual' nothing would evict here. Use 'prompt' or 'continual', or call forward.")
        sampler, new = Sampling(**sampling), values.integer("max_new_tokens", max_new_tokens, least=0)
        stops = sampler.stop_tokens(self._hooked.model)
        listed = [self._token_ids(f"Prompt {index}", each) for index, each in enumerate(_listed("prompts", prompts))]
        if not new or not listed:
            return iter(())
        lengths = [len(tokens) + new - 1 for tokens in listed]  # the last token is never run
        self._require_length(max(lengths))
        cache = self._grow(lengths) if self._grows else self.cache
        chunk = fixed_chunk(self._eviction, self._budget) or 1
        for index, tokens in enumerate(listed):
            if not cache.can_fit(len(tokens), new - 1, chunk, self._eviction):
                raise HalError(
                    f"Prompt {index} ({len(tokens)} tokens, and {new} new) can never fit in a cache of "
                    f"{cache.stats().nbytes:,} bytes. Give it more memory, or ask for fewer tokens."
                )
        pairs = enumerate(zip(listed, sampler.generators(len(listed)), strict=True))
        requests = [Request(index, tokens, len(tokens) + new, generator) for index, (tokens, generator) in pairs]
        return self._run(cache, requests, sampler, stops)

    def forward(
        self,
        batch: Mapping[Hashable, Sequence[int]],
        *,
        every_token: bool = False,
        after_layer: Callable[[int], object] | None = None,
    ) -> torch.Tensor:
        """One step, of any size, for requests that the caller added to `cache`, from each to its next token ids.

        Returns float32 logits [requests, vocab] of each one's last token, or with `every_token` [tokens, vocab].
        `after_layer(i)` is called once the cache's layer i holds the step's tokens.
        """
        if not isinstance(batch, Mapping) or not batch:
            raise HalError(f"batch must map at least one request to its token ids, not {values.show(batch)}.")
        if after_layer is not None and not callable(after_layer):
            raise HalError(f"after_layer must be a function of the layer's index, not {values.show(after_layer)}.")
        checked = {request: self._token_ids(f"Request {values.show(request)}", ids) for request, ids in batch.items()}
        self._require_length(max(self.cache.length(request) + len(ids) for request, ids in checked.items()))
        return paged_logits(
            self._hooked,
            self._survey.layers,
            self.cache,
            checked,
            every_token=values.flag("every_token", every_token),
            after_call=None if after_layer is None else lambda call: after_layer(call.index),
        )

    def _run(
        self, cache: KVCache, requests: list[Request], sampler: Sampling, stops: set[int]
    ) -> Iterator[tuple[int, int]]:
        if (stamp := self._hooked.weights_stamp()) != self._stamp:
            if [each[:2] for each in stamp] != [each[:2] for each in self._stamp]:
                raise HalError("The model's weights have changed in number, dtype or device. Make a new Engine for it.")
            self._stamp = stamp
            cache.reset_prefixes()
        with contextlib.closing(Scheduler(cache, requests, self._budget, self._eviction)) as scheduler:
            while scheduler:
                batch = scheduler.next_batch()
                logits = paged_logits(self._hooked, self._survey.layers, cache, batch)
                ready = {row: each for row, each in enumerate(batch) if cache.length(each) == len(each.tokens)}
                if not ready:
                    continue
                histories, generators = zip(*((each.tokens, each.generator) for each in ready.values()), strict=True)
                for request, token in zip(
                    ready.values(), sampler.pick(logits[list(ready)], histories, generators), strict=True
                ):
                    request.tokens.append(token)
                    if token in stops or len(request.tokens) == request.end:
                        scheduler.finish(request)
                    yield request.index, token

    def _grow(self, lengths: Sequence[int]) -> KVCache:
        wanted = KVCache.memory_for(self._specs, lengths, self._budget, backend=self._backend)
        stats = None if self._cache is None else self._cache.stats()
        if self._cache is not None and stats is not None and (stats.nbytes >= wanted or self._cache._in_use()):
            return self._cache
        # Twice the need leaves room for prefixes, and makes regrowing rare.
        size = min(max(2 * wanted, _SMALLEST_DEFAULT_POOL), _spare_memory(self._backend.device))
        if self._cache is None or stats is None or size > 1.1 * stats.nbytes:
            self._cache = None  # frees the old pool first
            self._cache = KVCache(self._specs, size, self._backend)
        return self._cache

    def _token_ids(self, name: str, tokens: object) -> list[int]:
        most = self._hooked.vocab_size - 1
        listed = _listed(f"{name}'s token ids", tokens)
        if not listed:
            raise HalError(f"{name} is empty. Give it at least one token, such as the model's BOS.")
        return [
            token if type(token) is int and 0 <= token <= most else values.integer(f"{name}'s token id", token, 0, most)
            for token in listed
        ]

    def _require_length(self, tokens: int) -> None:
        for cause, limit in self._survey.limits.items():
            if tokens > limit:
                raise UnsupportedError(
                    f"A sequence would run {tokens} tokens, but hal.hf runs this model for at most {limit}: {cause}. "
                    "Shorten the prompt, or ask for fewer tokens."
                )


def generate(
    model: Any,
    prompts: Prompts,
    max_new_tokens: int = 32,
    *,
    backend: Backend | str | None = None,
    memory: int | str | None = None,
    max_batch_tokens: int | None = None,
    evict_to_tokens: int | Eviction | None = None,
    kv_dtype: str | torch.dtype | None = None,
    kv_scales: str | None = None,
    block_size: int = 16,
    layout: str | None = None,
    **sampling: Unpack[SamplingOptions],
) -> list[list[int]]:
    """`Engine(model, ...).generate(prompts, ...)`: lists of token ids in, and each one's new tokens out."""
    engine = Engine(
        model,
        backend=backend,
        memory=memory,
        max_batch_tokens=max_batch_tokens,
        evict_to_tokens=evict_to_tokens,
        kv_dtype=kv_dtype,
        kv_scales=kv_scales,
        block_size=block_size,
        layout=layout,
    )
    return engine.generate(prompts, max_new_tokens, **sampling)


@contextlib.contextmanager
def _refusing(model: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        why = error if isinstance(error, UnsupportedError) else f"a trial run failed ({summarise(error)})"
        raise UnsupportedError(
            f"hal.hf cannot run this {type(model).__name__}: {str(why).rstrip('.')}. Use its own generate()."
        ) from error


def _listed(name: str, items: Any) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, list | tuple | range):
        raise HalError(f"{name} must be a list, not {values.show(items)}. Prompts are lists of token ids.")
    return list(items)


def _backend_for(backend: Backend | str | None, specs: Specs, device: torch.device) -> Backend:
    if not isinstance(backend, Backend):
        able = [get_backend(backend, spec=spec, attention=each, device=device) for spec, each in dict.fromkeys(specs)]
        backend = min(able, key=lambda each: each.priority)
    if backend.device != device:
        raise HalError(f"The model is on {device}, but the backend is on {backend.device}. Move the model with .to().")
    if reasons := dict.fromkeys(reason for pair in specs for reason in backend.unsupported(*pair)):
        raise UnsupportedError(" ".join(reasons))
    return backend


def _spare_memory(device: torch.device) -> int:
    """The most that a pool takes without being told to."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    return int(torch.get_device_module(device).mem_get_info(device)[0] * 0.8)
