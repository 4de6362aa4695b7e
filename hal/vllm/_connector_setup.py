"""What the connector does as vLLM starts: it reads its options, refuses what it cannot serve, and opens the store."""

import os
from typing import Any

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention, PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

import hal
from hal.transfer import HeadShard
from hal.vllm._backends import HalBackend
from hal.vllm._batch import Impl
from hal.vllm._releases import CacheGroup, cache_groups
from hal.vllm._support import chosen_backend

_DRAFTERS_WITHOUT_LAYERS = ("ngram", "ngram_gpu", "suffix")
_NOT_CAUSAL = "attention that is not causal", "A prefix's keys depend on what follows. Drop the connector."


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
    for name, size in (
        ("pipeline_parallel_size", parallel.pipeline_parallel_size),
        ("decode_context_parallel_size", parallel.decode_context_parallel_size),
        ("prefill_context_parallel_size", parallel.prefill_context_parallel_size),
    ):
        if size > 1:
            raise refusal(f"a {name} over 1", "Each rank must hold every layer and token. Use tensor parallelism.")
    if drafter is not None and drafter.method not in _DRAFTERS_WITHOUT_LAYERS:
        raise refusal(
            f"speculative decoding with {drafter.method}",
            f"The store's key does not cover a drafter. Use one of {', '.join(_DRAFTERS_WITHOUT_LAYERS)}, or none.",
        )
    if config.attention_config.use_non_causal or config.diffusion_config is not None:
        raise refusal(*_NOT_CAUSAL)


def only_group(cache_config: KVCacheConfig) -> CacheGroup:
    """Every layer must keep all its tokens, under one block table."""
    groups = cache_groups(cache_config)
    if len(groups) != 1:
        raise refusal(f"a model with {len(groups)} groups of KV caches", "It needs exactly one. Drop the connector.")
    if not groups[0].keeps_all:
        raise refusal(
            f"layers whose cache is kept by a {groups[0].kind}",
            "It needs layers for which vLLM keeps every token's keys. Drop the connector.",
        )
    return groups[0]


def own_layers(config: VllmConfig, group: CacheGroup, caches: dict[str, torch.Tensor]) -> list[hal.LayerCache]:
    """vLLM's caches as attention sees them, in the model's order, less those that a layer borrows from another."""
    layers = config.compilation_config.static_forward_context
    impls = {name: _impl(name, layer) for name, layer in layers.items() if name in group.specs}
    return [impl.cache.over(caches[name]) for name, impl in impls.items() if impl.kv_sharing_target_layer_name is None]


def _impl(name: str, layer: Attention | MLAAttention) -> Impl:
    """A tensor's shape does not tell its order: CPU_ATTN has the documented shape, and its own order inside it."""
    backend = layer.get_attn_backend()
    if not issubclass(backend, HalBackend):
        raise refusal(
            f"the attention backend {backend.get_name()} of {name}",
            "It does not know the order of the bytes in that backend's cache. Set HAL_VLLM=1, and if you set "
            "VLLM_PLUGINS, add kv_hal to it.",
        )
    if isinstance(layer, PrefillPrefixLMAttention):
        raise refusal(*_NOT_CAUSAL)
    impl: Impl = layer.impl
    return impl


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
