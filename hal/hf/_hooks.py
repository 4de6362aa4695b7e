"""Routes a model's attention calls to us for one forward pass, and then puts the model back."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

_NAME = "kv_hal"


@dataclass(frozen=True)
class Call:
    """One call of the attention function. q, key and value are [1, heads, tokens, dim], after RoPE."""

    index: int
    module: Any
    q: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: object
    options: dict[str, Any]


Attend = Callable[[Call], torch.Tensor]
"""Gives [1, tokens, heads, value_dim]."""


@dataclass
class _Pass:
    attend: Attend
    make_mask: Callable[..., object] | None
    calls: int = 0


_pass: ContextVar[_Pass] = ContextVar("hal.hf pass")
_locks: weakref.WeakKeyDictionary[torch.nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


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


def _latent_only(latent: torch.Tensor, rope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cat([latent, rope], -1), latent


def _sample(weight: torch.Tensor) -> str:
    """Its first numbers, because torch does not track changes through `.data`, by which adapters are merged."""
    if type(weight) is not torch.nn.Parameter or weight.is_meta or not weight.numel():
        return ""
    row = weight.detach()[None][(0,) * weight.ndim]
    return repr(row.reshape(-1)[:8].tolist())  # as text, so that a NaN equals itself


class HookedModel:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config(decoder=True)
        self.embedding = model.get_input_embeddings()
        self.device: torch.device = next(self.embedding.parameters()).device
        self.vocab_size: int = getattr(self.embedding, "num_embeddings", None) or self.config.vocab_size
        self._modules = list(model.modules())
        found = (getattr(module, "config", None) for module in self._modules)
        self._configs = list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())
        parameters = inspect.signature(model.forward).parameters
        self._picks_rows = "logits_to_keep" in parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"
        self.lock = _locks.setdefault(model, threading.RLock())

    def own_logits(self, tokens: Sequence[int]) -> torch.Tensor:
        """[tokens, vocab], by the model's own plain attention. Its SDPA path drops options such as softcap."""
        with self._borrowed("eager", ()):
            ids = self._row(tokens)
            logits: torch.Tensor = self.model(
                input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True
            ).logits
            return logits[0].float()

    def logits(
        self,
        tokens: Sequence[int],
        positions: Sequence[int] | torch.Tensor,
        attend: Attend,
        *,
        rows: Sequence[int] | None = None,
        make_mask: Callable[..., object] | None = None,
        latent_modules: Sequence[Any] = (),
        **inputs: object,
    ) -> tuple[torch.Tensor, int]:
        """float32 [rows, vocab] with attention done by `attend`, and how many times that was called."""
        inputs = {"input_ids": self._row(tokens), "position_ids": self._row(positions), "use_cache": False, **inputs}
        if rows is not None and self._picks_rows:
            inputs["logits_to_keep"] = self._row(rows)[0]
        current = _Pass(attend, make_mask)
        token = _pass.set(current)
        try:
            with self._borrowed(_NAME, latent_modules):
                logits = self.model(**inputs, return_dict=True).logits[0]
        finally:
            _pass.reset(token)
        return (logits if rows is None or self._picks_rows else logits[list(rows)]).float(), current.calls

    def weights_stamp(self) -> list[tuple[object, ...]]:
        """Each weight's dtype and device, then what changes when the weight does."""
        return [
            (each.dtype, each.device, each.data_ptr(), 0 if each.is_inference() else each._version, _sample(each))
            for each in self.model.parameters()
        ]

    def _row(self, numbers: Sequence[int] | torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(numbers, dtype=torch.int64, device=self.device)[None]

    @contextlib.contextmanager
    def _borrowed(self, implementation: str, latent_modules: Sequence[Any]) -> Iterator[None]:
        with (
            self.lock,
            contextlib.ExitStack() as undo,
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            changes: list[tuple[object, str, object]] = [(m, "training", False) for m in self._modules if m.training]
            changes += [(config, "_attn_implementation_internal", implementation) for config in self._configs]
            changes += [(module, "expand_kv", _latent_only) for module in latent_modules]
            for owner, name, value in changes:
                state = vars(owner)
                undo.callback(state.__setitem__, name, state[name]) if name in state else undo.callback(state.pop, name)
                state[name] = value
            yield
