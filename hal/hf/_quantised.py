"""Measures what a quantised cache does to a model's logits, and warns if that is much."""

import warnings
from typing import Any

import torch

from hal.hf._hooks import HookedModel
from hal.hf._paged import paged_logits
from hal.hf._recipe import Recipe, Specs

_TOKENS = 64
_LARGE_ERROR = 0.05
_REMEDIES = ("int8", "float8_e4m3fn")


def warn_of_large_error(hooked: HookedModel, recipe: Recipe) -> None:
    tokens = hooked.trial_tokens(min(_TOKENS, recipe.found.longest))

    def logits(specs: Specs, **scales: Any) -> torch.Tensor:
        cache = recipe.trial_pool(specs, len(tokens), **scales)
        cache.add(0, tokens)
        return paged_logits(hooked, recipe.found, cache, {0: tokens}, every_token=True).nan_to_num(neginf=0.0)

    right = logits(recipe.specs_in(None))

    def error_of(specs: Specs, **scales: Any) -> float:
        return float((logits(specs, **scales) - right).norm() / right.norm().clamp_min(1e-30))

    chosen = recipe.specs_in(recipe.format.dtype, recipe.format.scales)
    if (error := error_of(chosen, **recipe.scales)) < _LARGE_ERROR:
        return
    remedy = "Drop kv_dtype to keep the cache in the model's own dtype"
    for dtype in _REMEDIES:
        specs = recipe.specs_in(dtype, "token")
        if not any(recipe.backend.unsupported(*pair) for pair in specs) and (less := error_of(specs)) < _LARGE_ERROR:
            remedy = f"Use kv_dtype={dtype!r} with kv_scales='token', which gives {less:.1%}, or drop kv_dtype"
            break
    warnings.warn(
        f"With a cache in {recipe.format.dtype}, this model's logits have an error of {error:.0%} "
        f"(relative L2, on {len(tokens)} random tokens). {remedy}.",
        stacklevel=4,  # past `prepare` and the constructor that called it
    )
