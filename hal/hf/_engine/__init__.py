"""The engine: a checked model, its pool, and the loop that generates tokens."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import torch

from hal._backend.backend import Backend
from hal._cache.cache import KVCache
from hal._cache.eviction import Eviction
from hal._cache.tokens import require_few
from hal._core import values
from hal._core.errors import HalError
from hal._core.meta import Capacity
from hal._store.stats import StoreStats
from hal.hf._cache.config import CacheOptions, spare_memory
from hal.hf._cache.forward import Batch, paged_logits
from hal.hf._cache.validation import prepare
from hal.hf._engine.pool import EngineCache
from hal.hf._engine.sampling import Sampling, SamplingOptions
from hal.hf._engine.scheduler import Request, Scheduler, fixed_chunk
from hal.hf._inspect.identity import Identity
from hal.hf._inspect.runner import ModelRunner

_SMALLEST_DEFAULT_POOL = 256 << 20
_BATCH_TOKENS = 1024

Prompts = Sequence[Sequence[int]]
Labels = str | Sequence[str | None] | None
"""One adapter or salt for all prompts, or one for each."""


class Engine:
    """Runs a transformers causal model on a pool, and keeps the pool between calls. It serves one call at a time.

    Making an engine runs the model a few times, to check that it gives its own results on a paged cache. A model that
    `torch.compile` has wrapped runs eagerly. The engine's own steps run without autocast, and in eval mode.

    The pool holds only the latent of an MLA layer, the current chunk of a chunked one, and nothing for a layer that
    reads another's keys. It also holds indexers' keys, compressed rows, and each sequence's recurrent state. A hybrid's
    prefix can be hit only where its state was saved, which includes the last full block of each prompt. A scan that
    ignores the earlier state, as Jamba's does, runs token by token after a sequence's first chunk, which is slower.

    A sparse model's keys are chosen by the pool's `select`, which takes the earliest of those whose scores tie. An
    indexer that would choose otherwise gets a copy of all its keys in each step, and chooses for itself.

    A hook is left out of the model's identity if its bytecode shows that it only watches. It must return nothing, call
    only functions such as `len`, `numel` and `detach` or helpers like itself, and write only to numbers, lists, sets
    and dicts that the model does not read. Any other hook or `forward` counts with its state, apart from variables that
    it only appends or adds to. If a step changes that state, its requests go on, but their keys are not shared.

    A snapshot whose model's name begins with `hal.hf:` is imported only if running its tokens again gives its rows.
    Under hooks that act or patched code they must agree exactly. If they do not, or if keys were evicted, such a model
    needs `model=snapshot.model`.

    Args:
        model: A transformers causal model, which may be wrapped by peft or `torch.compile`.
        backend: A backend or its name. By default it is the best one on the model's device.
        memory: The pool's size, as bytes or a text such as `"2GiB"`. By default the pool grows to fit each call,
            up to a quarter of the RAM or 80% of a GPU's free memory.
        max_batch_tokens: The most tokens in one step of `generate` or `stream`. The default is 1,024.
        evict_to_tokens: A budget of tokens for each sequence, or a `hal.Eviction`. It switches on per-head paging.
        kv_dtype: The format of the keys, and by default of the values. None is the model's dtype.
        kv_scales: `"layer"` or `"token"`, for a quantised format. Integer formats take only `"token"`. For the others
            the default is `"layer"`: the checkpoint's calibrated `k_scale` and `v_scale`, or 1 if it has none. Unless
            the model holds them, they are read from the safetensors files that `model.name_or_path` names, provided
            that those hold the model's weights. After `subfolder=`, `variant=`, `revision=` or `cache_dir=`, or a
            change to the weights, they may not. The default is then `"token"`, and `"layer"` is refused until you set
            `model.name_or_path` to the checkpoint's file, index or folder.
        value_dtype: The format of the values, if it differs from that of the keys. An MLA model refuses it.
        rotate: Whether rows are rotated before they are stored, which makes integer formats more accurate.
        block_size: The number of slots in a block.
        layout: `"NHD"` or `"HND"`. By default it is the backend's.
        prefix_caching: As for `hal.KVCache`.
        host_memory: As for `hal.KVCache`.
        max_truncate: As for `hal.KVCache`.
        capacity: As for `hal.KVCache`. The steps of `generate` and `stream` keep within it.
        prefix_store: As for `hal.KVCache`. The engine names the model by all that it computes with.
        store_limit: As for `hal.KVCache`.
        store_timeout: As for `hal.KVCache`.
        frozen: A promise that nothing changes the model while the engine lasts. Otherwise the engine reads all weights
            at the start of `generate`, between the steps of `stream`, and in `forward`, `add`, an import or an export.

    Raises:
        UnsupportedError: If the model fails the check, or the backend cannot serve it with these options.
        HalError: If an option has a wrong value.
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
        value_dtype: str | torch.dtype | None = None,
        rotate: bool = False,
        block_size: int = 16,
        layout: str | None = None,
        prefix_caching: bool = True,
        host_memory: int | str = 0,
        max_truncate: int = 0,
        capacity: Capacity | None = None,
        prefix_store: str | os.PathLike[str] | None = None,
        store_limit: int | str | None = None,
        store_timeout: float = 2.0,
        frozen: bool = False,
    ) -> None:
        self._frozen = values.flag("frozen", frozen)
        self._runner = ModelRunner(model)
        self._budget = values.integer(
            "max_batch_tokens", _BATCH_TOKENS if max_batch_tokens is None else max_batch_tokens
        )
        if capacity is not None:
            values.instance("capacity", capacity, Capacity)
            self._budget = min(self._budget, capacity.tokens, capacity.q_len or capacity.tokens)
        self._pool_config = prepare(self._runner, CacheOptions.among(locals()))
        self._identity = Identity(self._runner)
        self._store = {"prefix_store": prefix_store, "store_limit": store_limit, "store_timeout": store_timeout}
        self._grows = memory is None
        self._cache = None if memory is None else self._new_pool(memory)
        if prefix_store is not None:  # a bad store is refused now, and the first request does not wait for the hash
            self._pool()

    @property
    def cache(self) -> KVCache:
        """The pool. If no `memory` was given, a call that needs a larger pool replaces it."""
        return self._pool()

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int = 32,
        *,
        adapter: Labels = None,
        salt: Labels = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[list[int]]:
        """Generates a continuation of each prompt. Decoding is greedy unless a sampling option says otherwise.

        Prompts within one call share their prefixes too, so several samples of a prompt compute and store it once.

        Args:
            prompts: A list of token ids for each prompt.
            max_new_tokens: The most tokens to generate for each prompt.
            adapter: One name for all prompts, or a list with a name or None for each. On a peft model, a prompt runs
                under the adapter that it names. Only prompts with the same adapter share prefixes.
            salt: One text for all prompts, or a list with a text or None for each. Only prompts with the same salt
                share prefixes.
            **sampling: `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`, `seed` and `eos_token_id`.
                The last is one id or a list. By default it is the model's, and `[]` never stops.

        Returns:
            Each prompt's new token ids. They end with an EOS, or else there are `max_new_tokens` of them.

        Raises:
            HalError: If a prompt or an option is wrong, a request can never fit in the pool, or the model's numbers
                are not finite. Such a step stores nothing.
            UnsupportedError: If a request is longer than the engine can run on this model.
        """
        stream = self._start(prompts, max_new_tokens, adapter, salt, sampling, pauses=False)
        new_tokens: list[list[int]] = [[] for _ in prompts]
        for index, token in stream:
            new_tokens[index].append(token)
        return new_tokens

    def stream(
        self,
        prompts: Prompts,
        max_new_tokens: int = 32,
        *,
        adapter: Labels = None,
        salt: Labels = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Iterator[tuple[int, int]]:
        """Gives each token as soon as it is chosen. The arguments and the errors are those of `generate`.

        Returns:
            An iterator of pairs: the index of a prompt, and its next token id. Closing it frees the requests.
        """
        return self._start(prompts, max_new_tokens, adapter, salt, sampling, pauses=True)

    def _start(
        self,
        prompts: Prompts,
        max_new_tokens: int,
        adapter: Labels,
        salt: Labels,
        sampling: SamplingOptions,
        pauses: bool,
    ) -> Iterator[tuple[int, int]]:
        if unknown := sampling.keys() - SamplingOptions.__annotations__:
            known = ", ".join(SamplingOptions.__annotations__)
            raise HalError(f"There is no option {', '.join(sorted(unknown))}. The sampling options are: {known}.")
        eviction = self._pool_config.eviction
        if eviction is not None and eviction.when == "manual":
            raise HalError("With when='manual' nothing would evict here. Use 'prompt' or 'continual', or call forward.")
        sampler, new = Sampling(**sampling), values.integer("max_new_tokens", max_new_tokens, least=0)
        stops = sampler.stop_tokens(self._runner.model)
        listed = [self._token_ids(f"Prompt {index}", each) for index, each in enumerate(_listed("prompts", prompts))]
        adapters, salts = _for_each("adapter", adapter, len(listed)), _for_each("salt", salt, len(listed))
        if not new or not listed:
            return iter(())
        lengths = [len(tokens) + new - 1 for tokens in listed]  # the last token is never run
        self._require_length(max(lengths))
        cache = self._pool(lengths)
        chunk = fixed_chunk(eviction, self._budget) or 1
        for index, tokens in enumerate(listed):
            if not cache.can_fit(len(tokens), new - 1, chunk, eviction):
                raise HalError(
                    f"Prompt {index} ({len(tokens)} tokens, and {new} new) can never fit in a cache of "
                    f"{cache.stats().nbytes:,} bytes. Give it more memory, or ask for fewer tokens."
                )
        requests = [
            Request(index, listed[index], len(listed[index]) + new, generator, adapters[index], salts[index])
            for index, generator in enumerate(sampler.generators(len(listed)))
        ]
        return self._run(cache, requests, sampler, stops, pauses)

    def forward(
        self,
        batch: Mapping[Hashable, Sequence[int]],
        *,
        every_token: bool = False,
        after_layer: Callable[[int], object] | None = None,
        parents: Mapping[Hashable, Sequence[int]] | None = None,
        accept: Callable[[torch.Tensor], Mapping[Hashable, Sequence[int]]] | None = None,
    ) -> torch.Tensor:
        """Runs one step, of any size, for requests that the caller has added to `cache`.

        Args:
            batch: For each request, its next token ids.
            every_token: Whether to return the logits of every token, and not only of each request's last one.
            after_layer: A function that is called with each layer's index, once that layer holds the step's tokens.
            parents: For each request with a tree of drafts, each token's parent, as for `KVCache.step`.
            accept: With `parents`, a function that takes the logits and returns the `accepted` of `CacheStep.commit`.

        Returns:
            float32 logits `[requests, vocab]`, or with `every_token` `[tokens, vocab]`.

        Raises:
            OutOfBlocksError: If the pool lacks room for the step.
            HalError: If a request is unknown, the model has changed since a request got its keys, the requests have
                different adapters, or the model's numbers are not finite.
        """
        if not isinstance(batch, Mapping) or not batch:
            raise HalError(f"batch must map at least one request to its token ids, not {values.show(batch)}.")
        if after_layer is not None and not callable(after_layer):
            raise HalError(f"after_layer must be a function of the layer's index, not {values.show(after_layer)}.")
        if (parents is None) != (accept is None) or not (accept is None or callable(accept)):
            raise HalError("parents and accept go together, and accept must be a function of the logits.")
        checked = {request: self._token_ids(f"Request {values.show(request)}", ids) for request, ids in batch.items()}
        cache, every_token = self._pool(), values.flag("every_token", every_token)
        self._require_length(max(cache.length(request) + len(ids) for request, ids in checked.items()))
        cache.require_fresh(checked)
        runs_under = {self._runner.adapters.resolve(cache.adapter(request)) for request in checked}
        if len(runs_under) > 1:
            raise HalError("A step runs under one adapter, but these requests have several. Give each its own call.")
        if after_layer is not None:  # it may run the model itself, and must find it as the caller left it
            after_layer = _in_this_context(after_layer)
        options = {"every_token": every_token, "after_layer": after_layer, "parents": parents, "accept": accept}
        return self._logits(cache, checked, runs_under.pop(), **options)

    def _run(
        self, cache: EngineCache, requests: list[Request], sampler: Sampling, stops: set[int], pauses: bool
    ) -> Iterator[tuple[int, int]]:
        """`pauses` says that the caller's code runs between two tokens, and so may change the model."""
        adapters = {request.adapter for request in requests}
        cache.check_model(adapters)
        with contextlib.closing(Scheduler(cache, self._pool_config, requests, self._budget)) as scheduler:
            while scheduler:
                picked, digest = self._next_tokens(cache, scheduler.next_batch(), sampler), cache.model_digest
                for request, token in picked:
                    request.tokens.append(token)
                    if token in stops or len(request.tokens) == request.end:
                        scheduler.finish(request)
                    yield request.index, token
                if pauses and picked and scheduler and cache.check_model(adapters) != digest:
                    scheduler.restart()

    def _next_tokens(
        self, cache: EngineCache, batch: dict[Request, list[int]], sampler: Sampling
    ) -> list[tuple[Request, int]]:
        """Runs a step for each adapter in the batch, and picks a token for each request that has none left to run."""
        by_adapter: dict[str | None, dict[Request, list[int]]] = {}
        for request, tokens in batch.items():
            by_adapter.setdefault(self._runner.adapters.resolve(request.adapter), {})[request] = tokens
        picked: list[tuple[Request, int]] = []
        for adapter, part in by_adapter.items():
            logits = self._logits(cache, part, adapter)
            if ready := {index: each for index, each in enumerate(part) if cache.length(each) == len(each.tokens)}:
                histories, generators = zip(*((each.tokens, each.generator) for each in ready.values()), strict=True)
                picked += zip(ready.values(), sampler.pick(logits[list(ready)], histories, generators), strict=True)
        return picked

    def _logits(
        self, cache: EngineCache, batch: Batch, adapter: str | None, accept: Any = None, **options: Any
    ) -> torch.Tensor:
        def before_commit(logits: torch.Tensor) -> Any:
            cache.note_own_changes(read_all=options.get("after_layer") is not None)
            return None if accept is None else accept(logits)

        options |= {"overrides": list(self._runner.adapters.switched_to(adapter)), "accept": before_commit}
        return paged_logits(self._runner, self._pool_config.info, cache, batch, **options)

    def _pool(self, lengths: Sequence[int] = ()) -> EngineCache:
        """The pool, replaced by a larger one if it may grow, holds no request, and lacks room for the lengths."""
        if self._cache is not None and not (self._grows and lengths and not self._cache.requests):
            return self._cache
        wanted = self._pool_config.memory_for(lengths, self._budget)
        held = 0 if self._cache is None else self._cache.stats().nbytes
        # Twice the need leaves room for prefixes, and makes regrowing rare.
        size = spare_memory(self._pool_config.backend.device, max(2 * wanted, _SMALLEST_DEFAULT_POOL))
        if self._cache is None or (held < wanted and size > 1.1 * held):
            store_stats = None
            if self._cache is not None:
                self._cache.flush()
                store_stats = self._cache.stats().store
            self._cache = None  # frees the old pool first
            self._cache = self._new_pool(size, store_stats)
        return self._cache

    def _new_pool(self, memory: int | str, store_stats: StoreStats | None = None) -> EngineCache:
        return EngineCache(
            self._runner, self._pool_config, self._identity, self._frozen, store_stats, memory=memory, **self._store
        )

    def _token_ids(self, name: str, tokens: object) -> list[int]:
        most = self._runner.vocab_size - 1
        listed = _listed(f"{name}'s token ids", tokens)
        if not listed:
            raise HalError(f"{name} is empty. Give it at least one token, such as the model's BOS.")
        return [
            token if type(token) is int and 0 <= token <= most else values.integer(f"{name}'s token id", token, 0, most)
            for token in listed
        ]

    def _require_length(self, tokens: int) -> None:
        capacity = self._pool_config.arguments["capacity"]
        if capacity is not None and tokens > capacity.kv_len and self._pool_config.eviction is None:
            raise HalError(f"A sequence would run {tokens} tokens, but capacity.kv_len is {capacity.kv_len}. Raise it.")
        self._pool_config.info.require_length(tokens)


def _in_this_context(callback: Callable[[int], object]) -> Callable[[int], object]:
    context = contextvars.copy_context()
    return lambda layer: context.run(callback, layer)


def _for_each(name: str, labels: Labels, prompts: int) -> list[str | None]:
    listed: list[Any] = list(labels) if isinstance(labels, list | tuple) else [labels] * prompts
    if len(listed) != prompts or not all(isinstance(label, str | None) for label in listed):
        raise HalError(
            f"{name} must be a str, or a list with a str or None for each prompt, not {values.show(labels)}."
        )
    return listed


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, list | tuple | range) or getattr(items, "ndim", 0) > 0:
        require_few(items)
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, list | tuple | range):
        raise HalError(f"{name} must be a list, not {values.show(items)}. Prompts are lists of token ids.")
    return list(items)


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
    value_dtype: str | torch.dtype | None = None,
    rotate: bool = False,
    block_size: int = 16,
    layout: str | None = None,
    prefix_caching: bool = True,
    host_memory: int | str = 0,
    max_truncate: int = 0,
    capacity: Capacity | None = None,
    prefix_store: str | os.PathLike[str] | None = None,
    store_limit: int | str | None = None,
    store_timeout: float = 2.0,
    adapter: Labels = None,
    salt: Labels = None,
    **sampling: Unpack[SamplingOptions],
) -> list[list[int]]:
    """Makes an `Engine`, generates a continuation of each prompt, and flushes the prefix store if there is one.

    The keywords from `backend` to `store_timeout` are those of `Engine`, and the others are those of `Engine.generate`.

    Args:
        model: A transformers causal model.
        prompts: A list of token ids for each prompt.
        max_new_tokens: The most tokens to generate for each prompt.

    Returns:
        Each prompt's new token ids. They end with an EOS, or else there are `max_new_tokens` of them.

    Raises:
        UnsupportedError: If the engine cannot run the model, or a request as long as one of these.
        HalError: If a prompt or an option is wrong, or a request can never fit in the pool.
    """
    given, keywords = dict(locals()), Engine.__init__.__kwdefaults__ or {}
    options = {name: given[name] for name in keywords if name != "frozen"}
    engine = Engine(model, **options, frozen=prefix_store is None)  # without a store, no keys outlast the call
    new_tokens = engine.generate(prompts, max_new_tokens, adapter=adapter, salt=salt, **sampling)
    if prefix_store is not None:
        engine.cache.flush()
    return new_tokens
