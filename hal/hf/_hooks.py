"""Routes a model's attention calls to the engine for one forward pass, unseen by other threads."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig

from hal.hf._call import IMPLEMENTATION, Call
from hal.hf._interface import Interception, interception
from hal.hf._overrides import Override, overriding
from hal.hf._wrappers import Adapters, causal_model, uncompiled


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
        self._parts = {id(part) for part in (*self.modules, *self._configs)}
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
