"""Finds the calibrated scales of a checkpoint's fp8 cache. transformers drops them when it loads the weights."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from hal._core import values
from hal._core.errors import HalError, summarise

# The spellings of llm-compressor, ModelOpt, Quark and AutoFP8, after the name of the attention module.
_SCALE = re.compile(
    r"(?P<module>.+?)\.(?:(?:attn\.|[kv]_proj\.)?(?P<of>k|v|kv)_scale|(?P<proj>[kv])_proj\.output_scale)"
)


def calibrated_scales(model: Any, modules: Sequence[Any]) -> tuple[list[float], list[float]] | None:
    """The k_scale and the v_scale of each attention module, or None if the model has none."""
    found = dict(_by_module(_loaded(model))) or dict(_by_module(_saved(model)))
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


def _by_module(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[tuple[str, str], float]]:
    for name, tensor in tensors:
        if match := _SCALE.fullmatch(name):
            # Of scales for each head, the largest saturates none. An fp8 number's precision does not depend on it.
            scale = values.positive(f"The checkpoint's {name!r}", float(tensor.detach().float().max()))
            for side in match["of"] or match["proj"]:
                yield (_from_layer_number(match["module"]), side), scale


def _loaded(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _saved(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    try:
        for path in _weight_files(model):
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in filter(_SCALE.fullmatch, file.keys()))
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise HalError(
            f"Cannot read the cache's scales from {model.name_or_path!r} ({summarise(error)}). Use kv_scales='token'."
        ) from None


def _weight_files(model: Any) -> list[Path]:
    """The safetensors files that the model was loaded from, as far as they are still on this machine."""

    def find(name: str) -> Path | None:
        revision = getattr(model.config, "_commit_hash", None)
        try:
            found = cached_file(model.name_or_path, name, revision=revision, local_files_only=True)
        except (OSError, ValueError):
            return None
        return None if found is None else Path(found)

    if not model.name_or_path:
        return []
    if single := find("model.safetensors"):
        return [single]
    if index := find("model.safetensors.index.json"):
        files = json.loads(index.read_bytes())["weight_map"]
        return [index.with_name(file) for file in {files[name] for name in filter(_SCALE.fullmatch, files)}]
    return []
