"""Finds the safetensors files that a model may have been loaded from.

transformers keeps only the name that it was given, and forgets `subfolder=`, `variant=`, `revision=` and `cache_dir=`.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import safe_open

# A whole checkpoint or the index of a sharded one, each with or without a variant's name. A shard is neither.
_CHECKPOINT = re.compile(r"model(?!.*-of-\d+\.)(\..+)?\.safetensors|model\.safetensors\.index(\..+)?\.json")
_WEIGHTS_TO_COMPARE = 8


@dataclass(frozen=True)
class Checkpoint:
    """`path` is its only file, or the index of its `files`."""

    path: Path
    files: tuple[Path, ...]

    def tensors(self, wanted: Callable[[str], object]) -> Iterator[tuple[str, torch.Tensor]]:
        """Reads the tensors whose names are wanted."""
        for path in self.files:
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in filter(wanted, file.keys()))

    def may_hold(self, model: Any) -> bool:
        """False if one of its first weights differs from the model's weight of that name."""
        weights = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
        for name, saved in itertools.islice(self.tensors(weights.__contains__), _WEIGHTS_TO_COMPARE):
            is_quantised = saved.itemsize == 1 or not saved.is_floating_point()  # loading may have scaled it
            if not is_quantised and not saved.to(weights[name]).equal(weights[name]):
                return False
        return True


def checkpoints_of(name: str) -> list[Checkpoint]:
    """Every whole checkpoint in a folder and its subfolders, or in each revision of a hub name that is on this machine.

    The name may also be the path of one checkpoint.
    """
    place = Path(name)
    if not place.exists():
        place = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    paths = (
        [place] if place.is_file() else [each for each in place.rglob("model.*") if _CHECKPOINT.fullmatch(each.name)]
    )
    found = (Checkpoint(path, _files(path)) for path in sorted(paths))
    return [each for each in found if all(file.is_file() for file in each.files)]


def _files(path: Path) -> tuple[Path, ...]:
    if path.suffix != ".json":
        return (path,)
    return tuple(path.parent / file for file in sorted(set(json.loads(path.read_bytes())["weight_map"].values())))
