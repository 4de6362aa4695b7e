"""One call of transformers' attention function, and the attention that its arguments ask for."""

import functools
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from hal._core.errors import UnsupportedError
from hal._core.specs import AttentionSpec, CacheSpec
from hal.hf._attention.masks import Formula, LazyMask

IMPLEMENTATION = "kv_hal"

PACKING = "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids"
"""The options that may say where packed documents begin."""
_HONOURED = {"scaling", "softcap", "s_aux", "is_causal", *PACKING}
# These say nothing about the result, or only what the mask says too.
_HARMLESS = {"sliding_window", "cache_position", "position_embeddings", "deterministic", "use_cache"}
_HARMLESS |= {"return_dict", "output_hidden_states", "output_router_logits", "output_attentions", "logits_to_keep"}
_HARMLESS |= {"num_items_in_batch", "labels", "shift_labels", "token_type_ids", "mm_token_type_ids"}
_HARMLESS |= {"max_length_q", "max_length_k"}
_UNDERSTOOD = frozenset(_HONOURED | _HARMLESS)
USUAL_OPTIONS = _UNDERSTOOD | {"dropout"}
"""A call with no other options, and with no dropout, has no unknown option."""

Repeat = Callable[[Any, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor | None]
"""Attends for a module's q, key and value as an earlier call did. With None, it has done nothing."""

_Result = TypeVar("_Result")


@dataclass(slots=True)
class Call:
    """q, key and value are [batch, heads, tokens, dim], after RoPE."""

    module: Any
    q: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: Any
    options: dict[str, Any]
    past: int = 0
    """How many keys the mask covers before those in `key`. They are in a pool."""
    repeat: Repeat | None = None
    """Whatever serves a call may leave here a quicker way to serve later ones, of one token each, that are like it."""

    @property
    def keys(self) -> int:
        return self.past + self.key.shape[2]

    @property
    def formula(self) -> Formula | None:
        """What the mask was made from, if transformers made it for a call of this size."""
        mask, (batch, _, queries, _), keys = self.mask, self.q.shape, self.past + self.key.shape[2]
        return mask.formula if type(mask) is LazyMask and mask.sizes == (batch, queries, keys) else None

    @property
    def is_causal(self) -> bool:
        stated = self.options.get("is_causal")
        return bool(getattr(self.module, "is_causal", False) if stated is None else stated)

    def once(self, formula: Formula, key: object, work_out: Callable[..., _Result], argument: object) -> _Result:
        """`work_out(self, formula, argument)`, shared by the layers that have the same mask, packing and `key`."""
        packing, known = tuple(map(self.options.get, PACKING)), formula.memo.get(key)
        if known is None or not all(map(operator.is_, packing, known[0])):
            known = formula.memo[key] = packing, work_out(self, formula, argument)
        result: _Result = known[1]
        return result

    def unknown_option(self, *honoured: str) -> str | None:
        """An option that is switched on, and that neither `attention_spec` nor the caller honours."""
        for name, value in self.options.items():
            if name not in _UNDERSTOOD and (isinstance(value, torch.Tensor) or value) and name not in honoured:
                return name
        return None

    def settings(self) -> tuple[object, ...]:
        """The options that a layer's specs are made from. A model may change them after it has been checked."""
        options = self.options
        return options.get("scaling"), options.get("softcap"), options.get("sliding_window")

    def cache_spec(self) -> CacheSpec:
        _, heads, _, head_dim = self.key.shape
        return _cache_spec(heads, head_dim, self.value.shape[3], self.q.dtype)

    def attention_spec(self, **rules: Any) -> AttentionSpec:
        """`rules` are the AttentionSpec's fields that say which keys a query sees."""
        _, heads, _, head_dim = self.q.shape
        scale, softcap = self.options.get("scaling"), self.options.get("softcap")
        return _attention_spec(
            num_heads=heads,
            scale=head_dim**-0.5 if scale is None else float(scale),
            softcap=softcap or None,
            sinks=self.options.get("s_aux") is not None,
            dtype=self.q.dtype,
            **rules,
        )


# Checking a spec's fields costs as much as a short attention, and every layer asks for the same one.
_attention_spec = functools.lru_cache(maxsize=256)(AttentionSpec)


@functools.lru_cache(maxsize=256)
def _cache_spec(heads: int, head_dim: int, value_dim: int, dtype: torch.dtype) -> CacheSpec:
    value_head_dim = None if value_dim == head_dim else value_dim
    return CacheSpec(num_kv_heads=heads, head_dim=head_dim, value_head_dim=value_head_dim, dtype=dtype)


def by_token(tensor: torch.Tensor) -> torch.Tensor:
    """From [batch, heads, tokens, dim] to [batch * tokens, heads, dim]. A decode step needs only one view."""
    batch, heads, tokens, dim = tensor.shape
    return tensor.view(batch, heads, dim) if tokens == 1 else tensor.transpose(1, 2).flatten(0, 1)


def token_local(call: Call) -> torch.Tensor:
    """A stand-in for attention, in which a token sees only itself."""
    return call.value.repeat_interleave(call.q.shape[1] // call.value.shape[1], 1).transpose(1, 2).contiguous()


def check_formula(call: Call, name: str) -> None:
    """Compares the model's own attention function with the spec, in float32 and on logits of every size.

    A whole model's output would hide a softcap that real inputs seldom reach, most of all in bf16.
    """
    own = getattr(sys.modules.get(type(call.module).__module__), "eager_attention_forward", None)
    if own is None:
        return
    attention = call.attention_spec()
    count, scale, generator = 12, attention.scale or 0.0, torch.Generator().manual_seed(0)
    q, key, value = (
        torch.randn(1, each.shape[1], count, each.shape[3], generator=generator, dtype=torch.float32, device="cpu").to(
            each.device
        )
        for each in (call.q, call.key, call.value)
    )
    q *= torch.logspace(2, 0, count, dtype=q.dtype, device=q.device)[:, None] / (abs(scale) * q.shape[3] ** 0.5 or 1)
    mask = q.new_full((1, 1, count, count), -torch.inf).triu(1)
    options = call.options | ({"position_bias": None} if "position_bias" in call.options else {})
    theirs = own(call.module, q, key, value, mask, **options)[0]
    key, value = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (key, value))
    logits = q @ key.mT * scale
    if attention.softcap:
        logits = attention.softcap * torch.tanh(logits / attention.softcap)
    sinks = call.options["s_aux"].float() if attention.sinks else q.new_full((q.shape[1],), -torch.inf)
    logits = torch.cat([logits + mask, sinks.view(1, -1, 1, 1).expand(-1, -1, count, 1)], -1)
    ours = (logits.softmax(-1)[..., :-1] @ value).transpose(1, 2)
    if theirs.shape != ours.shape or not (theirs - ours).norm() <= 5e-3 * ours.norm():
        raise UnsupportedError(f"{name}'s attention does more than its arguments say")
