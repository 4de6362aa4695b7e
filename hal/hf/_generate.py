"""Generation in one call, with an engine that lasts only for that call."""

import os
from typing import Any, Unpack

import torch

from hal._backend.backend import Backend
from hal._cache.policy import Eviction
from hal._core.meta import Capacity
from hal.hf._engine import Engine, Labels, Prompts
from hal.hf._sampling import SamplingOptions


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
    engine = Engine(
        model,
        backend=backend,
        memory=memory,
        max_batch_tokens=max_batch_tokens,
        evict_to_tokens=evict_to_tokens,
        kv_dtype=kv_dtype,
        kv_scales=kv_scales,
        value_dtype=value_dtype,
        rotate=rotate,
        block_size=block_size,
        layout=layout,
        prefix_caching=prefix_caching,
        host_memory=host_memory,
        max_truncate=max_truncate,
        capacity=capacity,
        prefix_store=prefix_store,
        store_limit=store_limit,
        store_timeout=store_timeout,
        frozen=prefix_store is None,  # no keys outlast the call
    )
    new_tokens = engine.generate(prompts, max_new_tokens, adapter=adapter, salt=salt, **sampling)
    if prefix_store is not None:
        engine.cache.flush()
    return new_tokens
