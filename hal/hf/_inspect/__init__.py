"""Learns what a model is by running it: each layer's attention, its recurrent state, and its identity."""

import dataclasses
import functools
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from hal._core.errors import UnsupportedError
from hal._core.fields import Field
from hal._core.specs import AttentionSpec, CacheSpec
from hal.hf._attention.call import Call, check_formula, token_local
from hal.hf._attention.masks import FARTHEST, Reach
from hal.hf._inspect.runner import ModelRunner
from hal.hf._inspect.sparse import Sparse, Stream
from hal.hf._inspect.stateful import Stateful, cut_off, find_stateful
from hal.models import ModelLayer, ModelSpecs
from hal.transfer import HeadShard

_TOKENS = 3


@dataclass(frozen=True, kw_only=True)
class Layer(ModelLayer):
    """One call of attention, in the model's own dtype, and the module that makes it. `index` counts the calls."""

    module: Any
    settings: tuple[object, ...]
    """What `Call.settings` was."""
    stored_in: int = 0
    """The pool's layer that holds its keys."""
    writes: bool = True
    """False if it reads the keys that an earlier layer wrote."""
    absorbs: bool = False
    """It caches MLA's latent, so its up-projection moves onto the queries and the output."""
    sparse: Sparse | None = None
    """The compressor or indexer that runs before it."""
    rows_in: int = 0
    """The pool's layer that holds that compressor's rows."""
    keys_in: tuple[int, str | None] = 0, None
    """The pool's layer that holds that indexer's keys, and their field unless they are its own keys."""

    @functools.cached_property
    def plain_kind(self) -> str | None:
        """One object for all layers that take a call alike. It is None if one does more than store and attend."""
        if not self.writes or self.absorbs or self.sparse or self.cache.latent_dim or self.attention.top_k:
            return None
        return sys.intern(repr((self.settings, self.attention, self.cache.dtype)))


@dataclass
class ModelInfo:
    """What running a model shows. `specs` is the part that `hal.models` reads from a config."""

    config: Any
    layers: list[Layer] = field(default_factory=list)
    limits: dict[str, int] = field(default_factory=dict)
    """By cause, the most tokens that a sequence can have."""
    compressed: list[Layer] = field(default_factory=list)
    """The pool's layers for compressed rows, and for index keys that stand for groups of tokens."""
    stateful: list[Stateful] = field(default_factory=list)
    counts_cached_tokens: bool = False
    """Its attention modules take positions from their cache's length."""

    @property
    def stored(self) -> list[Layer]:
        """The pool's layers."""
        return [layer for layer in self.layers if layer.writes] + self.compressed

    @property
    def extends_masks(self) -> bool:
        """Its attention modules add compressed rows to their mask, and so must be given one."""
        return any(part.sparse is not None and part.sparse.rows is not None for part in self.stateful)

    @property
    def specs(self) -> ModelSpecs:
        states = tuple(part.state for part in self.stateful if part.state)
        return ModelSpecs(model_type=self.config.model_type, layers=tuple(self.stored), notes=(), states=states)

    @property
    def longest(self) -> int:
        return min(self.limits.values(), default=FARTHEST)

    def require_length(self, tokens: int) -> None:
        for cause, limit in self.limits.items():
            if tokens > limit:
                raise UnsupportedError(
                    f"A sequence would run {tokens} tokens, but hal.hf runs this model for at most {limit}: {cause}. "
                    "Shorten the prompt, or ask for fewer tokens."
                )

    def keep_to_first_chunk(self) -> None:
        """For a backend without chunks. Within the first, attention is plainly causal."""
        for index, layer in enumerate(self.layers):
            if layer.attention.chunk:
                self.add_limit("beyond that it attends in chunks, which the backend cannot do", layer.attention.chunk)
                self.layers[index] = dataclasses.replace(
                    layer, attention=dataclasses.replace(layer.attention, chunk=None)
                )

    def add_limit(self, cause: str, tokens: int) -> None:
        self.limits[cause] = min(tokens, self.limits.get(cause, tokens))


def inspect_model(runner: ModelRunner) -> ModelInfo:
    """Raises UnsupportedError with a clause that says why, if the contract cannot express the model's attention."""
    info, attending = ModelInfo(runner.config), set[Any]()

    def glance(call: Call) -> torch.Tensor:
        attending.add(call.module)
        return token_local(dataclasses.replace(call, value=call.value[:, :, :_TOKENS]))

    try:
        _describe_attention(runner, info)
        info.stateful = find_stateful(runner, {layer.module for layer in info.layers}, has_masks=False)
    except _NotOneKeyEach:  # the further keys may be a compressor's, without which the rest is plain attention
        runner.logits(range(_TOKENS), range(_TOKENS), glance, only=[0], has_masks=True)
        info = ModelInfo(runner.config, stateful=find_stateful(runner, attending, has_masks=True))
        _describe_attention(runner, info)
    for number, part in enumerate(info.stateful):
        if part.keys is not None or part.sparse is not None:
            _give_room(info, number, min(part.before_call, len(info.layers) - 1))
    _add_position_limits(runner.config, info)
    windows = {layer.attention.window or layer.attention.chunk for layer in info.layers}
    for kept in (getattr(layer, "sliding_window", None) for layer in DynamicCache(config=runner.model.config).layers):
        if kept and kept not in windows:
            info.add_limit("beyond that, its own cache drops keys that its mask still sees", kept)
    return info


class _NotOneKeyEach(UnsupportedError):
    pass


def _describe_attention(runner: ModelRunner, info: ModelInfo) -> None:
    calls: list[Call] = []

    def attend(call: Call) -> torch.Tensor:
        name = f"layer {len(calls)}"
        if any(each.ndim != 4 or each.shape[::2] != (1, _TOKENS) for each in (call.q, call.key, call.value)):
            raise _NotOneKeyEach(f"{name} attends over something other than one key for each token")
        if call.q.device != runner.device:
            raise UnsupportedError("its layers are on several devices")
        formula = call.formula if call.formula is not None and call.formula.is_unchanged() else None
        top_k = _top_k(call) if formula is None else None
        if formula is None and top_k is None:
            raise UnsupportedError(f"{name} makes a mask or bias of its own")
        if option := call.unknown_option(*(["indices"] if top_k else [])):
            raise UnsupportedError(f"{name} passes {option}= to attention, which the contract does not have")
        reach = Reach() if formula is None else formula.reach
        if reach.limit is not None:
            info.add_limit("its mask is neither causal nor a sliding window beyond that", reach.limit)
        stated = call.options.get("sliding_window")
        if stated and stated != reach.window:
            info.add_limit("its mask and its sliding_window disagree beyond that", min(stated, reach.window or stated))
        check_formula(call, name)
        attention = call.attention_spec(window=reach.window, chunk=reach.chunk, top_k=top_k)
        cache, absorbs = _cache_spec(call)
        described: dict[str, Any] = {"cache": cache, "attention": attention, "shard": HeadShard(cache.num_kv_heads)}
        layer = Layer(index=len(calls), module=call.module, settings=call.settings(), absorbs=absorbs, **described)
        info.layers.append(_placed(layer, call, info, calls))
        calls.append(call)
        return token_local(call)

    compressors = [part for part in info.stateful if part.sparse is not None and part.sparse.rows is not None]
    without_rows = cut_off(compressors, _TOKENS, runner.device)
    runner.logits(range(_TOKENS), range(_TOKENS), attend, only=[0], has_masks=True, overrides=without_rows)
    if not info.layers:
        raise UnsupportedError("it never calls transformers' attention interface")


def _give_room(info: ModelInfo, number: int, call: int) -> None:
    """Finds places in the pool for what one of `info.stateful` keeps for a call of attention."""
    part, layer = info.stateful[number], info.layers[call]
    home = layer.stored_in

    def add_layer(stream: Stream, attention: AttentionSpec, is_indexer: bool) -> int:
        dtype, ratio = stream.dtype if is_indexer else layer.cache.dtype, stream.tokens_per_entry
        cache = CacheSpec.mla(latent_dim=stream.width, rope_dim=0, dtype=dtype, tokens_per_entry=ratio)
        changes: dict[str, Any] = {"shard": HeadShard(1), "token_fields": (), "is_indexer": is_indexer}
        info.compressed.append(dataclasses.replace(layer, cache=cache, attention=attention, **changes))
        return len(info.stored) - 1

    def add_field(dtype: torch.dtype, shape: tuple[int, ...]) -> Field:
        owner = info.stored[home]
        earlier = len(owner.token_fields)
        added = Field(f"indexer_{earlier}" if earlier else "indexer", dtype, shape, per="token")
        for layers in (info.layers, info.compressed):
            layers[:] = [
                dataclasses.replace(x, token_fields=(*x.token_fields, added)) if x is owner else x for x in layers
            ]
        return added

    if (sparse := part.sparse) is None:
        assert part.keys is not None
        keys = add_field(part.keys.dtype, part.keys.shape)
        info.stateful[number] = dataclasses.replace(part, keys=keys, keys_layer=home)
        return
    rows_in, keys_in, top_k = 0, layer.keys_in, None if sparse.choice is None else sparse.choice.top_k
    if sparse.rows is not None:
        if layer.absorbs or layer.cache.latent_dim != sparse.rows.width:
            raise UnsupportedError(f"layer {call} attends over compressed rows that are not both key and value")
        attention = dataclasses.replace(layer.attention, window=None, chunk=None, sinks=False, top_k=top_k)
        home = rows_in = add_layer(sparse.rows, attention, is_indexer=False)
    if sparse.keys is not None and sparse.keys.tokens_per_entry == 1:
        keys_in = home, add_field(sparse.keys.dtype, (sparse.keys.width,)).name
    elif sparse.keys is not None and sparse.choice is not None:
        attention = AttentionSpec(num_heads=sparse.choice.heads, scale=1.0, top_k=top_k)
        keys_in = add_layer(sparse.keys, attention, is_indexer=True), None
    info.layers[call] = dataclasses.replace(info.layers[call], sparse=sparse, rows_in=rows_in, keys_in=keys_in)


def _top_k(call: Call) -> int | None:
    """How many keys an indexer chooses for each query, if the layer's mask says no more than that choice."""
    indices, mask = call.options.get("indices"), call.mask
    if indices is None or indices.ndim != 3 or mask is None or mask.shape != (1, 1, _TOKENS, _TOKENS):
        return None
    chosen = (indices[0, :, :, None] == torch.arange(_TOKENS, device=indices.device)).any(1)
    only_chooses = torch.where(chosen, mask[0, 0] == 0, mask[0, 0] <= torch.finfo(call.q.dtype).min).all()
    return int(indices.shape[2]) if only_chooses and not chosen.triu(1).any() else None


def _placed(layer: Layer, call: Call, info: ModelInfo, earlier_calls: list[Call]) -> Layer:
    """A layer that is handed the very tensors that an earlier one had, and attends alike, stores nothing."""
    for earlier, its_call in zip(info.layers, earlier_calls, strict=True):
        if its_call.key is call.key and its_call.value is call.value and earlier.attention == layer.attention:
            return dataclasses.replace(layer, stored_in=earlier.stored_in, writes=False)
    return dataclasses.replace(layer, stored_in=len(info.stored))


def _cache_spec(call: Call) -> tuple[CacheSpec, bool]:
    """What a layer stores, and whether it `absorbs`."""
    if call.key is call.value and call.key.shape[1] == 1:
        return CacheSpec.mla(latent_dim=call.key.shape[3], rope_dim=0, dtype=call.q.dtype), False
    up: Any = getattr(call.module, "kv_b_proj", None)
    # A wrapped or quantised projection has no plain weight to absorb, so its keys are cached expanded.
    is_plain = getattr(type(up), "forward", None) is torch.nn.Linear.forward
    if hasattr(call.module, "expand_kv") and is_plain and up.bias is None and up.weight.dtype == call.q.dtype:
        return CacheSpec.mla(latent_dim=up.in_features, rope_dim=call.module.qk_rope_head_dim, dtype=call.q.dtype), True
    return call.cache_spec(), False


def _add_position_limits(config: Any, info: ModelInfo) -> None:
    trained = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None)
    if not rope and trained and trained > 0:
        info.add_limit("it has no more position embeddings", trained)
    for each in (rope, *rope.values()) if isinstance(rope, dict) else ():
        kind = each.get("rope_type", "") if isinstance(each, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            cause = f"beyond that, its {kind} RoPE changes the keys that are already cached"
            info.add_limit(cause, each["original_max_position_embeddings"] if kind == "longrope" else trained or 0)
