"""Finds the calibrated scales of a checkpoint's fp8 cache. transformers drops them when it loads the weights."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from safetensors import SafetensorError

from hal._core import values
from hal._core.errors import HalError, summarise
from hal.hf._checkpoints import checkpoints_of

# The spellings of llm-compressor, ModelOpt, Quark and AutoFP8, after the name of the attention module.
_SCALE = re.compile(
    r"(?P<module>.+?)\.(?:(?:attn\.|[kv]_proj\.)?(?P<of>k|v|kv)_scale|(?P<proj>[kv])_proj\.output_scale)"
)

_Scales = dict[tuple[str, str], float]
"""By a module's name and "k" or "v"."""


def calibrated_scales(model: Any, modules: Sequence[Any]) -> tuple[list[float], list[float]] | None:
    """The k_scale and the v_scale of each attention module, or None if the model has none."""
    found = dict(_by_module(_loaded(model))) or _saved(model)
    if not found:
        return None
    names = {module: _from_layer_number(name) for name, module in model.named_modules()}
    if not {name for name, _ in found} & {names[module] for module in modules}:
        raise HalError(
            f"The checkpoint has scales for {min(found)[0]!r}, which is none of the model's attention modules. "
            "Use kv_scales='token'."
        )
    # A layer that was not calibrated keeps the scale of 1.
    k_scales, v_scales = ([found.get((names[module], side), 1.0) for module in modules] for side in "kv")
    return k_scales, v_scales


def _from_layer_number(name: str) -> str:
    """A module's name without its prefix, which loading may change: "3.self_attn" for "model.layers.3.self_attn"."""
    return re.sub(r"^.*?\.(?=\d+\.)", "", name)


def _by_module(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[tuple[str, str], float]]:
    for name, tensor in tensors:
        if match := _SCALE.fullmatch(name):
            # Of scales for each head, the largest saturates none. An fp8 number's precision does not depend on it.
            scale = values.positive(f"The checkpoint's {name!r}", float(tensor.detach().float().max()))
            for side in match["of"] or match["proj"]:
                yield (_from_layer_number(match["module"]), side), scale


def _loaded(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _saved(model: Any) -> _Scales:
    """The scales in the files that the model was loaded from. If those cannot be identified, it warns."""
    if not model.name_or_path:
        return {}
    try:
        found = {each: dict(_by_module(each.tensors(_SCALE.fullmatch))) for each in checkpoints_of(model.name_or_path)}
        has_scales = any(found.values())
        matching = {each: scales for each, scales in found.items() if not has_scales or each.may_hold(model)}
    except HalError:
        raise
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise HalError(
            f"Cannot read the cache's scales from {model.name_or_path!r} ({summarise(error)}). Use kv_scales='token'."
        ) from None
    candidates = matching or found
    paths = ", ".join(str(each.path) for each in candidates)
    if candidates and _agree(candidates.values()):
        if not matching:
            _warn(f"The cache's scales come from {paths}, whose weights are not the model's, so they may not suit it")
        return next(iter(candidates.values()))
    if candidates:
        cause = f"it may have come from any of {paths}, whose scales differ"
    else:
        cause = f"no safetensors files of {model.name_or_path!r} were found, as happens with cache_dir="
    _warn(f"The cache's scales are 1, even if this model's checkpoint has calibrated ones: {cause}")
    return {}


def _warn(problem: str) -> None:
    fix = "Set model.name_or_path to the checkpoint's file, index or folder, or use kv_scales='token'."
    warnings.warn(f"{problem}. {fix}", stacklevel=8)  # past the recipe, `prepare` and the constructor that called it


def _agree(candidates: Iterable[_Scales]) -> bool:
    return len({frozenset(scales.items()) for scales in candidates}) <= 1
