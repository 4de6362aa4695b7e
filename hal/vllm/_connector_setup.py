"""What the connector does as vLLM starts: it reads its options, refuses what it cannot serve, and opens the store."""

import os
from typing import Any

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    MLAAttentionSpec,
    UniformTypeKVCacheSpecs,
)

import hal
from hal.transfer import HeadShard
from hal.vllm._backends import HalBackend
from hal.vllm._support import chosen_backend

_DRAFTERS_WITHOUT_LAYERS = ("ngram", "ngram_gpu", "suffix")


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """`kv_connector_extra_config`. `hal.PrefixStore` checks the values."""

    prefix_store: str
    model: str | None = None
    store_limit: int | str | None = None
    store_timeout: float = 2.0
    staging_memory: int | str = "1GiB"


def read_options(config: VllmConfig) -> Options:
    given = config.kv_transfer_config.kv_connector_extra_config
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    try:
        return msgspec.convert(plain, Options)
    except msgspec.ValidationError as error:
        raise hal.HalError(
            f"kv_connector_extra_config is wrong: {error}. It needs prefix_store, a folder or a redis:// URL. "
            "It may have model, store_limit, store_timeout and staging_memory."
        ) from None


def refusal(what: str, reason: str) -> hal.UnsupportedError:
    return hal.UnsupportedError(f"kv-hal's connector cannot serve {what}. {reason}")


def require_engine(config: VllmConfig) -> None:
    transfer, parallel, drafter = config.kv_transfer_config, config.parallel_config, config.speculative_config
    if transfer.is_kv_consumer and transfer.kv_load_failure_policy != "recompute":
        raise refusal(
            f"kv_load_failure_policy {transfer.kv_load_failure_policy!r}",
            "A record that the store drops would fail a request. Set it to 'recompute'.",
        )
    for name in ("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, name) > 1:
            raise refusal(f"a {name} over 1", "Each rank must hold every layer and token. Use tensor parallelism.")
    if drafter is not None and drafter.method not in _DRAFTERS_WITHOUT_LAYERS:
        raise refusal(
            f"speculative decoding with {drafter.method}",
            f"The store's key does not cover a drafter. Use one of {', '.join(_DRAFTERS_WITHOUT_LAYERS)}, or none.",
        )
    if config.attention_config.use_non_causal or config.diffusion_config is not None:
        raise refusal("attention that is not causal", "A prefix's keys depend on what follows. Drop the connector.")


def layer_specs(cache_config: KVCacheConfig) -> dict[str, Any]:
    """vLLM's spec of each layer, by name. Every layer must keep all its tokens, under one block table."""
    groups = cache_config.kv_cache_groups
    if len(groups) != 1:
        raise refusal(f"a model with {len(groups)} groups of KV caches", "It needs exactly one. Drop the connector.")
    shared = groups[0].kv_cache_spec
    unlike = isinstance(shared, UniformTypeKVCacheSpecs)
    specs: dict[str, Any] = shared.kv_cache_specs if unlike else dict.fromkeys(groups[0].layer_names, shared)
    for name, spec in specs.items():
        if type(spec) not in (FullAttentionSpec, MLAAttentionSpec) or spec.non_causal or spec.tokens_per_state != 1:
            raise refusal(
                f"{name}, whose cache is a {type(spec).__name__}",
                "It needs causal layers for which vLLM keeps every token's keys. Drop the connector.",
            )
    return specs


def _require_known_order(name: str, layer: Any) -> None:
    """A tensor's shape does not tell: CPU_ATTN has the documented shape, and an order of its own inside it."""
    backend = layer.get_attn_backend()
    if not issubclass(backend, HalBackend):
        raise refusal(
            f"the attention backend {backend.get_name()} of {name}",
            "It does not know the order of the bytes in that backend's cache. Set HAL_VLLM=1, and if you set "
            "VLLM_PLUGINS, add kv_hal to it.",
        )


def own_layers(config: VllmConfig, specs: dict[str, Any], caches: dict[str, torch.Tensor]) -> list[hal.LayerCache]:
    """vLLM's caches as attention sees them, in the model's order, less those that a layer borrows from another."""
    layers = {name: layer for name, layer in config.compilation_config.static_forward_context.items() if name in specs}
    for name, layer in layers.items():
        _require_known_order(name, layer)
    return [
        layer.impl.cache.over(caches[name])
        for name, layer in layers.items()
        if getattr(layer, "kv_sharing_target_layer_name", None) is None  # an MLA layer has no such attribute
    ]


def open_store(
    config: VllmConfig, options: Options, model: str, layers: list[hal.LayerCache], rank: int
) -> hal.PrefixStore:
    alike = len({layer.spec for layer in layers}) == 1
    shards = [_shard(layer.spec, alike, config, rank) for layer in layers]
    arguments: dict[str, Any] = msgspec.structs.asdict(options) | {"model": model}
    return hal.PrefixStore(backend=chosen_backend(), layers=layers, shard=shards, **arguments)


def _shard(spec: hal.CacheSpec, layers_alike: bool, config: VllmConfig, rank: int) -> HeadShard:
    """Where it is not known whether ranks share a head, each rank's counts as its own. That can only cost a hit."""
    size = config.parallel_config.tensor_parallel_size
    total = spec.num_kv_heads * size
    if spec.latent_dim:
        total = 1
    elif layers_alike and spec.num_kv_heads == 1:
        total = min(size, config.model_config.get_total_num_kv_heads())
    return HeadShard(total, size, rank)
