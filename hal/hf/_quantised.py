"""Measures what a quantised cache does to a model's logits, and warns if that is much."""

import warnings
from typing import Any

import torch

from hal._core.specs import CacheSpec
from hal.hf._hooks import HookedModel
from hal.hf._paged import paged_logits
from hal.hf._recipe import Format, Recipe, Specs

_TOKENS = 64
_LARGE_ERROR = 0.05
_REMEDIES = Format("int8", "token"), Format("int8", "token", rotate=True), Format("float8_e4m3fn", "token")


def warn_of_large_error(hooked: HookedModel, recipe: Recipe) -> None:
    tokens = hooked.trial_tokens(min(_TOKENS, recipe.found.longest))

    def logits(specs: Specs, **scales: Any) -> torch.Tensor:
        cache = recipe.trial_pool(specs, len(tokens), **scales)
        cache.add(0, tokens)
        return paged_logits(hooked, recipe.found, cache, {0: tokens}, every_token=True).nan_to_num(neginf=0.0)

    right = logits(recipe.specs_in(Format()))

    def error_of(specs: Specs, **scales: Any) -> float:
        return float((logits(specs, **scales) - right).norm() / right.norm().clamp_min(1e-30))

    if (error := error_of(recipe.specs_in(recipe.options.format), **recipe.scales)) < _LARGE_ERROR:
        return
    spec = recipe.spec
    chosen = recipe.options.format._asdict()
    given = " and ".join(name for name in ("kv_dtype", "value_dtype", "kv_scales") if chosen[name] is not None)
    remedy = f"Drop {given} to keep the cache in the model's own dtype"
    for other in _REMEDIES:
        specs = recipe.specs_in(other)
        if not any(recipe.backend.unsupported(*pair) for pair in specs) and (less := error_of(specs)) < _LARGE_ERROR:
            remedy = f"Use {_as_options(other, spec)}, which gives {less:.1%}, or drop {given}"
            break
    stored = f"{spec.dtype} keys and {spec.value_dtype} values" if spec.value_dtype else spec.dtype
    warnings.warn(
        f"With a cache in {'rotated ' if spec.rotate else ''}{stored}, this model's logits have an error of "
        f"{error:.0%} (relative L2, on {len(tokens)} random tokens). {remedy}.",
        stacklevel=4,  # past `prepare` and the constructor that called it
    )


def _as_options(remedy: Format, current: CacheSpec) -> str:
    """What a user must pass to get from the current format to the remedy."""
    options = [f"kv_scales={remedy.kv_scales!r}"]
    if current.value_dtype:
        options.append("value_dtype=None")
    if remedy.rotate != current.rotate:
        options.append(f"rotate={remedy.rotate}")
    return f"kv_dtype={remedy.kv_dtype!r} with {' and '.join(options)}"
