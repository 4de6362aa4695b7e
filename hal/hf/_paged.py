"""One forward pass over a ragged batch, with attention through the pool."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hal._cache.cache import KVCache
from hal._cache.step import CacheStep
from hal._core.errors import UnsupportedError
from hal.hf._hooks import Call, HookedModel
from hal.hf._survey import Layer


def paged_logits(
    hooked: HookedModel,
    layers: Sequence[Layer],
    cache: KVCache,
    batch: Mapping[Any, Sequence[int]],
    *,
    every_token: bool = False,
    after_call: Callable[[Call], object] | None = None,
) -> torch.Tensor:
    """float32 [requests, vocab] for each request's last token, or [tokens, vocab]."""
    with cache.step(batch) as step:

        def attend(call: Call) -> torch.Tensor:
            if call.index >= len(layers) or call.mask is not None:
                raise _changed()
            out = _attend(step, layers[call.index], call)
            if after_call is not None:
                after_call(call)
            return out

        logits, calls = hooked.logits(
            [token for tokens in batch.values() for token in tokens],
            step.positions,
            attend,
            rows=None if every_token else [end - 1 for end in itertools.accumulate(step.q_lens)],
            latent_modules=[layer.module for layer in layers if layer.cache.latent_dim],
        )
        if calls != len(layers):
            raise _changed()
    return logits


def _changed() -> UnsupportedError:
    return UnsupportedError("The model's attention calls differ from those that were proved. Make a new Engine for it.")


def _attend(step: CacheStep, layer: Layer, call: Call) -> torch.Tensor:
    q, key = call.q[0].transpose(0, 1), call.key[0].transpose(0, 1)
    sinks = call.options.get("s_aux")
    if not layer.cache.latent_dim:
        return step.attend(call.index, q, key, call.value[0].transpose(0, 1), sinks=sinks)[None]
    # The keys' up-projection moves onto the queries, and the values' onto the output.
    latent_dim = layer.cache.value_dim
    plain_dim = q.shape[2] - (layer.cache.head_dim - latent_dim)
    up = layer.module.kv_b_proj.weight.view(q.shape[1], -1, latent_dim)
    q = torch.cat([call.q[0, :, :, :plain_dim] @ up[:, :plain_dim], call.q[0, :, :, plain_dim:]], -1).transpose(0, 1)
    latents = step.attend(call.index, q, key, sinks=sinks)
    out: torch.Tensor = latents.transpose(0, 1) @ up[:, plain_dim:].mT
    return out.transpose(0, 1).contiguous()[None]
