"""A name for what a model computes, which is the same in every process."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel

_PREFIX = "hal.hf:"
# These depend on how the model was loaded or is used, and not on what it computes.
_INCIDENTAL = {"architectures", "dtype", "transformers_version", "use_cache", "training", "gradient_checkpointing"}
_INCIDENTAL |= {"pad_token_id", "bos_token_id", "eos_token_id", "padding_idx"}
_ADAPTER_STATE = {"_active_adapter", "_disable_adapters"}


def identity(model: Any, behaviour: torch.Tensor | None, *, exact: bool) -> str:
    """A hash of the config, the modules' plain attributes and all weights.

    behaviour: a probe's numbers, if the model does something that those do not explain.
    exact: otherwise weights are rounded to bfloat16, so that a checkpoint has one name in that dtype and in float32.
    """
    parts = [module for module in model.modules() if not isinstance(module, PreTrainedModel)]
    settings = [_settings(model.config.to_dict()), *(_plain(_settings(vars(module))) for module in parts)]
    digest = hashlib.sha256(json.dumps(settings, default=lambda _: None).encode())
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            tensor = tensor if exact or not tensor.is_floating_point() else tensor.bfloat16()
            digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    if behaviour is not None:
        digest.update(behaviour.numpy().data)
    # Weights that have been rounded to float16 cannot be compared with any that have not.
    return f"{_PREFIX}{'float16' if model.dtype == torch.float16 else 'any'}:{digest.hexdigest()}"


def switches(modules: Iterable[torch.nn.Module]) -> list[str]:
    """The modules' flags and active adapters. Some act only on certain tokens, so a probe can miss them."""
    return [
        repr(value)
        for module in modules
        for name, value in vars(module).items()
        if name in _ADAPTER_STATE or (type(value) is bool and not name.startswith("_") and name not in _INCIDENTAL)
    ]


def _settings(attributes: dict[Any, Any]) -> dict[str, Any]:
    named = sorted(((str(name), value) for name, value in attributes.items()), key=lambda pair: pair[0])
    return {
        name: _settings(value) if isinstance(value, dict) else value
        for name, value in named
        if name in _ADAPTER_STATE or not (name.startswith("_") or name in _INCIDENTAL)
    }


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in settings.items() if isinstance(value, int | float | str | list | tuple | dict)
    }
