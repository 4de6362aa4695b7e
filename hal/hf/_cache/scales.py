"""Finds the calibrated scales of a checkpoint's fp8 cache. transformers drops them when it loads the weights."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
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
_FEW_WEIGHTS = 8  # enough to recognise a checkpoint from which nothing is taken

_Scales = dict[tuple[str, str], float]
"""By a module's name and "k" or "v"."""


class UnknownScalesError(HalError):
    """The model's own checkpoint was not found, and it may have scales."""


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
    """The scales in the checkpoint that the model names, provided that it holds the model's weights."""
    if not (name := str(model.name_or_path or "")):
        return {}
    try:
        files = _files(name)
        scales = dict(_by_module(_tensors(files, _SCALE.fullmatch)))
        if _holds_weights(files, model, None if scales else _FEW_WEIGHTS):
            return scales
        cause = "its safetensors files hold other weights" if files else "no safetensors files of it were found"
    except HalError:
        raise
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        cause = f"reading it failed ({summarise(error)})"
    raise UnknownScalesError(
        f"Cannot tell which scales of an fp8 cache suit this model from {name!r}: {cause}. "
        "Use kv_scales='token', or set model.name_or_path to the checkpoint's file, index or folder."
    )


def _files(name: str) -> list[Path]:
    """Those that the name alone gives. transformers forgets `subfolder=`, `variant=`, `revision=` and `cache_dir=`."""
    found = (_local_file(name, file) for file in ("model.safetensors", "model.safetensors.index.json"))
    path = Path(name) if Path(name).is_file() else next(filter(None, found), None)
    if path is None or path.suffix != ".json":
        return [path] if path else []
    return [path.parent / file for file in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def _local_file(name: str, file: str) -> Path | None:
    try:
        path = cached_file(name, file, local_files_only=True)
    except OSError:  # it is absent
        return None
    return Path(path) if path else None


def _tensors(files: list[Path], wanted: Callable[[str], object]) -> Iterator[tuple[str, torch.Tensor]]:
    for path in files:
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in filter(wanted, file.keys()))


def _holds_weights(files: list[Path], model: Any, most: int | None) -> bool:
    """Whether the files have weights under the model's names, and those equal the model's."""
    weights = {name.replace(".base_layer.", "."): each for name, each in model.named_parameters() if not each.is_meta}
    equal = [
        saved.to(weights[name]).equal(weights[name])
        for name, saved in itertools.islice(_tensors(files, weights.__contains__), most)
        if saved.is_floating_point() and saved.itemsize > 1  # loading may have scaled a quantised weight
    ]
    return bool(equal) and all(equal)
