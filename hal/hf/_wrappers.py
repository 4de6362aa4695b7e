"""What peft and torch.compile put around a model."""

import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal.hf._overrides import Override


def causal_model(given: Any) -> Any:
    """The transformers model inside any wrappers. peft's adapters are layers of that model, and so stay."""
    model = given
    while not isinstance(model, PreTrainedModel):
        if hasattr(model, "_orig_mod"):
            model = model.get_submodule("_orig_mod")
        elif hasattr(model, "get_base_model"):
            model = model.get_base_model()
        else:
            break
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder or not model.can_generate():
        raise UnsupportedError(f"hal.hf needs a causal model, not a {type(model).__name__}. Use AutoModelForCausalLM.")
    if model.device.type == "meta":
        raise HalError("The model is on the meta device, so it has no weights. Load them first.")
    return model


def require_plain_adapters(given: Any) -> None:
    """Refuses adapters that act through peft's wrapper, which the engine does not call."""
    for name, config in getattr(given, "peft_config", {}).items():
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise UnsupportedError(f"its adapter {name!r} adds virtual tokens")
        if getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedError(f"its adapter {name!r} acts only after certain tokens")


def uncompiled(modules: Sequence[torch.nn.Module]) -> Iterator[Override]:
    """Runs compiled parts eagerly. Steps of every size, with attention cut out, would recompile them without end."""
    for module in modules:
        if vars(module).get("_compiled_call_impl") is not None:
            yield module, "_compiled_call_impl", None
        forward = vars(module).get("forward")
        if hasattr(forward, "_torchdynamo_orig_callable"):
            yield module, "forward", dict(module.named_children()).get("_orig_mod") or _eager(forward)
        elif isinstance(forward, types.MethodType) and hasattr(forward.__func__, "_torchdynamo_orig_callable"):
            yield module, "forward", types.MethodType(_eager(forward.__func__), module)


def _eager(compiled: Any) -> Any:
    return compiled._torchdynamo_orig_callable  # noqa: SLF001 (torch has no public way)


class Adapters:
    """A model's peft adapters. On a model with none, a request's adapter only keeps its prefixes apart."""

    def __init__(self, model: Any, modules: Sequence[torch.nn.Module]) -> None:
        self._model = model
        self._layers = [module for module in modules if "_active_adapter" in vars(module)]

    def resolve(self, adapter: str | None) -> str | None:
        """The peft adapter that a request runs under, or None for the model as it stands."""
        if adapter is None:
            return None
        values.instance("adapter", adapter, str)
        if not self._layers:
            return None
        if adapter not in (known := getattr(self._model, "peft_config", {})):
            raise HalError(f"The model has no adapter {values.show(adapter)}. Use one of {values.show(list(known))}.")
        return adapter

    def switched_to(self, adapter: str | None) -> Iterator[Override]:
        if (name := self.resolve(adapter)) is None:
            return
        for layer in self._layers:
            if getattr(layer, "merged_adapters", [name]) not in ([], [name]):
                raise HalError(f"Another adapter than {name!r} is merged into the weights. Call unmerge_adapter().")
            yield layer, "_active_adapter", [name]
            yield layer, "_disable_adapters", False
