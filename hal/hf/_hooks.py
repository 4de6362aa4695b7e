"""Routes a model's attention calls to the engine for one forward pass, unseen by other threads."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from hal.hf._call import Call
from hal.hf._overrides import Override, overriding
from hal.hf._wrappers import Adapters, causal_model, uncompiled

_NAME = "kv_hal_engine"

Attend = Callable[[Call], torch.Tensor]
"""Gives [1, tokens, heads, value_dim]."""


@dataclass
class _Pass:
    attend: Attend
    make_mask: Callable[..., object] | None
    calls: int = 0


_pass: ContextVar[_Pass] = ContextVar("hal.hf pass")


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    current = _pass.get()
    current.calls += 1
    return current.attend(Call(current.calls - 1, module, query, key, value, attention_mask, options)), None


def _mask(**options: Any) -> object:
    make_mask = _pass.get().make_mask
    return None if make_mask is None else make_mask(**options)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)


class HookedModel:
    """Runs a model with its attention replaced. `given` is what the user passed, and `model` is the model inside."""

    def __init__(self, given: Any) -> None:
        self.given, self.model = given, causal_model(given)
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
        self._uncompiled = list(uncompiled(self.modules))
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
        attend: Attend,
        *,
        only: Sequence[int] | None = None,
        make_mask: Callable[..., object] | None = None,
        overrides: Iterable[Override] = (),
        **inputs: object,
    ) -> tuple[torch.Tensor, int]:
        """float32 [tokens, vocab] with attention done by `attend`, and how many times that was called.

        only: the indices of the tokens whose logits are wanted, if not all are.
        """
        ids, position_ids = self._batch_of_one(tokens), self._batch_of_one(positions)
        inputs = {"input_ids": ids, "position_ids": position_ids, "use_cache": False, **inputs}
        if only is not None and self._picks_rows:
            inputs["logits_to_keep"] = self._batch_of_one(only)[0]
        current = _Pass(attend, make_mask)
        token = _pass.set(current)
        try:
            with self._borrowed(_NAME, overrides):
                logits = self.model(**inputs, return_dict=True).logits[0]
        finally:
            _pass.reset(token)
        return (logits if only is None or self._picks_rows else logits[list(only)]).float(), current.calls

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
