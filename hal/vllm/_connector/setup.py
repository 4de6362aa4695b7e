"""What the connector does as vLLM starts: it reads its options, refuses what it cannot serve, and opens the store."""

import os

import msgspec
from vllm.config import VllmConfig

import hal
from hal.transfer import HeadShard
from hal.vllm._connector.cache import NOT_CAUSAL, Cache, refusal
from hal.vllm._support import chosen_backend, logger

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
        raise refusal(*NOT_CAUSAL)


def open_store(config: VllmConfig, options: Options, model: str, cache: Cache, rank: int) -> hal.PrefixStore:
    layers, size = cache.layers, config.parallel_config.tensor_parallel_size
    alike = len({layer.spec for layer in layers}) == 1
    return hal.PrefixStore(
        options.prefix_store,
        chosen_backend(),
        layers,
        model=model,
        label=str(config.model_config.served_model_name),
        windows=cache.windows,
        chunks=cache.chunks,
        model_has_windows=True,
        states=cache.states,
        shard=[_shard(layer.spec, alike, config, rank) for layer in layers] or HeadShard(size, size, rank),
        store_limit=options.store_limit,
        store_timeout=options.store_timeout,
        staging_memory=options.staging_memory,
        logger=logger,
    )


def _shard(spec: hal.CacheSpec, layers_alike: bool, config: VllmConfig, rank: int) -> HeadShard:
    """Where it is not known whether ranks share a head, each rank's counts as its own. That can only cost a hit."""
    size = config.parallel_config.tensor_parallel_size
    total = spec.num_kv_heads * size
    if spec.latent_dim:
        total = 1
    elif layers_alike and spec.num_kv_heads == 1:
        total = min(size, config.model_config.get_total_num_kv_heads())
    return HeadShard(total, size, rank)
