"""Runs a model with its attention intercepted, unseen by other threads, and inside any wrapper of peft or torch."""

import contextlib
import inspect
import random
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal.hf._attention import Interception, interception
from hal.hf._attention.call import IMPLEMENTATION, Call
from hal.hf._inspect.overrides import Override, overriding


class ModelRunner:
    """Runs a model with its attention replaced. `given` is what the user passed, and `model` is the model inside."""

    def __init__(self, given: Any) -> None:
        self.given, self.model = given, _causal_model(given)
        self.config = self.model.config.get_text_config(decoder=True)
        self.embedding = self.model.get_input_embeddings()
        self.device: torch.device = next(self.embedding.parameters()).device
        self.vocab_size: int = getattr(self.embedding, "num_embeddings", None) or self.config.vocab_size
        parameters = inspect.signature(type(self.model).forward).parameters
        self._picks_rows = "logits_to_keep" in parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"
        self.find_parts()

    def find_parts(self) -> None:
        """Lists the model's modules and configs. It is called again after the model has changed."""
        self.modules: list[torch.nn.Module] = list(self.given.modules())
        found = (getattr(module, "config", None) for module in self.modules)
        self._configs = list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())
        self._parts = {id(part) for part in (*self.modules, *self._configs)}
        self._uncompiled = list(_uncompiled(self.modules))
        self.adapters = Adapters(self.given, self.modules)

    def trial_tokens(self, count: int) -> list[int]:
        """The same random text each time, without the tokens that a model treats apart."""
        tokens = random.Random(0).choices(range(self.vocab_size), k=count)
        special = {getattr(self.config, name, None) for name in ("pad_token_id", "image_token_id", "video_token_id")}
        return [(token + 1) % self.vocab_size if token in special else token for token in tokens]

    def own_output(self, tokens: Sequence[int], overrides: Iterable[Override] = ()) -> Any:
        """The model's output by its own plain attention. Its SDPA path drops options such as softcap."""
        with self._borrowed("eager", overrides):
            ids = self._batch_of_one(tokens)
            return self.given(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True)

    def logits(
        self,
        tokens: Sequence[int],
        positions: Sequence[int] | torch.Tensor,
        attend: Callable[[Call], torch.Tensor],
        *,
        only: Sequence[int] | None = None,
        has_masks: bool = False,
        overrides: Iterable[Override] = (),
        **inputs: object,
    ) -> torch.Tensor:
        """float32 [tokens, vocab], with attention done by `attend`, which gives [1, tokens, heads, value_dim].

        only: the indices of the tokens whose logits are wanted, if not all are.
        """
        ids, position_ids = self._batch_of_one(tokens), self._batch_of_one(positions)
        inputs = {"input_ids": ids, "position_ids": position_ids, "use_cache": False, **inputs}
        if only is not None and self._picks_rows:
            inputs["logits_to_keep"] = self._batch_of_one(only)[0]
        token = interception.set(Interception(self._parts, attend, has_masks))
        try:
            with self._borrowed(IMPLEMENTATION, overrides):
                logits: torch.Tensor = self.model(**inputs, return_dict=True).logits[0]
        finally:
            interception.reset(token)
        return (logits if only is None or self._picks_rows else logits[list(only)]).float()

    def _batch_of_one(self, numbers: Sequence[int] | torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(numbers, dtype=torch.int64, device=self.device)[None]

    @contextlib.contextmanager
    def _borrowed(self, implementation: str, overrides: Iterable[Override]) -> Iterator[None]:
        changes: list[Override] = [(module, "training", False) for module in self.modules if module.training]
        changes += [(config, "_attn_implementation_internal", implementation) for config in self._configs]
        with (
            overriding([*changes, *self._uncompiled, *overrides]),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield


def _causal_model(given: Any) -> Any:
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


def _uncompiled(modules: Sequence[torch.nn.Module]) -> Iterator[Override]:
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
