"""Learns each layer's attention by watching the model call it."""

import functools
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from hal._core.errors import UnsupportedError
from hal._core.specs import AttentionSpec, CacheSpec
from hal.hf._hooks import Call, HookedModel
from hal.hf._masks import MaskRule, read_mask

# Keywords that we honour, or that say nothing about the result.
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids", "cache_position"}
_UNDERSTOOD |= {"return_dict", "use_cache", "output_hidden_states", "output_router_logits", "output_attentions"}
_UNDERSTOOD |= {"logits_to_keep", "position_embeddings", "deterministic"}


@dataclass(frozen=True)
class Layer:
    cache: CacheSpec
    attention: AttentionSpec
    module: Any


@dataclass
class Survey:
    layers: list[Layer] = field(default_factory=list)
    limits: dict[str, int] = field(default_factory=dict)
    """By cause, the most tokens that a sequence can have."""

    def add_limit(self, cause: str, tokens: int) -> None:
        self.limits[cause] = min(tokens, self.limits.get(cause, tokens))


def token_local(call: Call) -> torch.Tensor:
    """A stand-in for attention, in which a token sees only itself."""
    return call.value.repeat_interleave(call.q.shape[1] // call.value.shape[1], 1).transpose(1, 2).contiguous()


def survey(hooked: HookedModel) -> Survey:
    """Raises UnsupportedError with a clause that says why, if the contract cannot express the model's attention."""
    found, tokens = Survey(), 3
    masks: list[tuple[torch.Tensor, MaskRule]] = []
    reach_of = functools.cache(read_mask)

    def make_mask(mask_function: Any, dtype: torch.dtype, **_: object) -> torch.Tensor:
        mask = torch.zeros(1, 1, tokens, tokens, dtype=dtype, device=hooked.device)
        masks.append((mask, mask_function))
        return mask

    def attend(call: Call) -> torch.Tensor:
        if any(each.ndim != 4 or each.shape[::2] != (1, tokens) for each in (call.q, call.key, call.value)):
            raise UnsupportedError(f"layer {call.index} attends over something other than one key for each token")
        if call.q.device != hooked.device:
            raise UnsupportedError("its layers are on several devices")
        rule = next((rule for mask, rule in masks if mask is call.mask and not mask.any()), None)
        if rule is None:
            raise UnsupportedError(f"layer {call.index} makes a mask or bias of its own")
        reach = reach_of(rule, hooked.device)
        if reach.limit is not None:
            found.add_limit("its mask is neither causal nor a sliding window beyond that", reach.limit)
        stated = call.options.get("sliding_window")
        if stated and stated != reach.window:
            found.add_limit("its mask and its sliding_window disagree beyond that", min(stated, reach.window or stated))
        found.layers.append(_layer(call, reach.window))
        _check_formula(call, found.layers[-1].attention)
        return token_local(call)

    hooked.logits(range(tokens), range(tokens), attend, rows=[0], make_mask=make_mask)
    if not found.layers:
        raise UnsupportedError("it never calls transformers' attention interface")
    _add_position_limits(hooked.config, found)
    windows = {layer.attention.window for layer in found.layers}
    for kept in (getattr(layer, "sliding_window", None) for layer in DynamicCache(config=hooked.model.config).layers):
        if kept and kept not in windows:
            found.add_limit("beyond that, its own cache drops keys that its mask still sees", kept)
    return found


def _layer(call: Call, window: int | None) -> Layer:
    options, module = call.options, call.module
    for name, value in options.items():
        if name not in _UNDERSTOOD and (isinstance(value, torch.Tensor) or value):
            raise UnsupportedError(f"layer {call.index} passes {name}= to attention, which the contract does not have")
    scale = options.get("scaling")
    attention = AttentionSpec(
        num_heads=call.q.shape[1],
        scale=call.q.shape[3] ** -0.5 if scale is None else float(scale),
        window=window,
        softcap=options.get("softcap") or None,
        sinks=options.get("s_aux") is not None,
        dtype=call.q.dtype,
    )
    up = getattr(module, "kv_b_proj", None)
    # A wrapped or quantised projection has no plain weight to absorb, so its keys are cached expanded.
    if (
        hasattr(module, "expand_kv")
        and type(up) is torch.nn.Linear
        and up.bias is None
        and up.weight.dtype == call.q.dtype
    ):
        cache = CacheSpec.mla(latent_dim=up.in_features, rope_dim=module.qk_rope_head_dim, dtype=call.q.dtype)
        return Layer(cache, attention, module)
    _, heads, _, head_dim = call.key.shape
    value_dim = None if call.value.shape[3] == head_dim else call.value.shape[3]
    return Layer(
        CacheSpec(num_kv_heads=heads, head_dim=head_dim, value_head_dim=value_dim, dtype=call.q.dtype),
        attention,
        module,
    )


def _check_formula(call: Call, attention: AttentionSpec) -> None:
    """Compares the model's own attention function with the spec, in float32 and on logits of every size.

    A whole model's output would hide a softcap that real inputs seldom reach, most of all in bf16.
    """
    own = getattr(sys.modules.get(type(call.module).__module__), "eager_attention_forward", None)
    if own is None:
        return
    count, scale, generator = 12, attention.scale or 0.0, torch.Generator().manual_seed(0)
    q, key, value = (
        torch.randn(1, each.shape[1], count, each.shape[3], generator=generator, dtype=torch.float32, device="cpu").to(
            each.device
        )
        for each in (call.q, call.key, call.value)
    )
    q *= torch.logspace(2, 0, count, dtype=q.dtype, device=q.device)[:, None] / (abs(scale) * q.shape[3] ** 0.5 or 1)
    mask = q.new_full((1, 1, count, count), -torch.inf).triu(1)
    theirs = own(call.module, q, key, value, mask, **call.options)[0]
    key, value = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (key, value))
    logits = q @ key.mT * scale
    if attention.softcap:
        logits = attention.softcap * torch.tanh(logits / attention.softcap)
    sinks = call.options["s_aux"].float() if attention.sinks else q.new_full((q.shape[1],), -torch.inf)
    logits = torch.cat([logits + mask, sinks.view(1, -1, 1, 1).expand(-1, -1, count, 1)], -1)
    ours = (logits.softmax(-1)[..., :-1] @ value).transpose(1, 2)
    if theirs.shape != ours.shape or not (theirs - ours).norm() <= 5e-3 * ours.norm():
        raise UnsupportedError(f"layer {call.index}'s attention does more than its arguments say")


def _add_position_limits(config: Any, found: Survey) -> None:
    trained = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None)
    if not rope and trained and trained > 0:
        found.add_limit("it has no more position embeddings", trained)
    for each in (rope, *rope.values()) if isinstance(rope, dict) else ():
        kind = each.get("rope_type", "") if isinstance(each, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            cause = f"beyond that, its {kind} RoPE changes the keys that are already cached"
            found.add_limit(cause, each["original_max_position_embeddings"] if kind == "longrope" else trained or 0)
