"""Takes the choice of attention out of the hands of vLLM's platform, whichever that is.

Registering a backend is not enough. On a CPU vLLM ignores the choice of one, and on a GPU it passes over one that
declines a layer. Either way it would run its own kernel. A platform plugin is no better: vLLM takes only one, which a
vendor may need, and none where VLLM_TARGET_DEVICE is cpu.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import AttentionConfig, CompilationConfig, VllmConfig, get_current_vllm_config_or_none
from vllm.distributed import get_pp_group
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import MLAAttention, MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import Platform, current_platform
from vllm.ray import ray_env
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

import hal
from hal.vllm._backends import HalBackend, LatentBackend, SparseBackend, StandardBackend, backend_path
from hal.vllm._connector.weights import Checkpoint
from hal.vllm._formats import cache_format, register_formats
from hal.vllm._support import AFTER_STEP, WORKERS, chosen_backend, logger, refusal
from hal.vllm._towers import Tower, require_tower

_DevicePlatform: type[Platform] = type(current_platform)


def take_over() -> None:
    register_backend(backend=AttentionBackendEnum.CUSTOM, class_path=".".join(StandardBackend.full_cls_name()))
    current_platform.__class__ = HalPlatform  # in place, because many of vLLM's modules hold the object already
    MMEncoderAttention.forward = Tower.forward_native
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("HAL_")  # Ray's workers inherit only the variables that vLLM copies
    register_formats()
    _follow(EngineArgs, EngineArgs.create_model_config.__name__, _require_format)
    _follow(WorkerWrapperBase, WorkerWrapperBase.init_device.__name__, _adopt_worker)
    _follow(BaseModelLoader, BaseModelLoader.create_model.__name__, _watch_checkpoint)
    _follow(BaseModelLoader, BaseModelLoader.create_model.__name__, _refuse_before_loading)
    _take_over_indexers()


@functools.cache
def _take_over_indexers() -> None:
    _follow(MLAAttention, "__init__", _adopt_indexer)
    CompilationConfig._attention_ops.append("kv_hal::vllm_select")  # noqa: SLF001 - it stays out of CUDA graphs
    # On GPUs, vLLM's default classes for these fuse the indexer with the cache's writes. Ours are its portable ones.
    for name in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel"):
        ModelRegistry.register_model(name, f"hal.vllm._indexer:{name}")


@functools.cache
def _follow(owner: type, name: str, then: Callable[[Any, Any], None]) -> None:
    """Makes a method, once, go on to call `then` with its object and its result."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: object, *args: object, **kwargs: object) -> object:
        result = method(self, *args, **kwargs)
        then(self, result)
        return result

    setattr(owner, name, followed)


def _require_format(arguments: EngineArgs, _model: object) -> None:
    """Runs before vLLM checks the name itself, which would give no reason."""
    cache_format(arguments.kv_cache_dtype)


def _adopt_indexer(layer: MLAAttention, _result: None) -> None:
    """Runs once a layer has been built. Models' modules are slow to import, so only a sparse one loads ours."""
    if layer.use_sparse and layer.indexer is not None:
        from hal.vllm._indexer import adopt

        adopt(layer)


def _adopt_worker(wrapper: WorkerWrapperBase, _result: None) -> None:
    WORKERS[wrapper.vllm_config.instance_id] = wrapper.worker
    kind: type = type(wrapper.worker)
    for method in (WorkerBase.execute_model, WorkerBase.sample_tokens):
        _follow(kind, method.__name__, _check_step)


def _check_step(worker: WorkerBase, output: object) -> None:
    """Only a step's last call has an output, on a pipeline's last stage. It follows any drafter, outside any graph."""
    if output is not None or not get_pp_group().is_last_rank:
        chosen_backend().check_errors()
        if worker in AFTER_STEP:
            AFTER_STEP[worker]()


def _refuse_before_loading(_loader: BaseModelLoader, _model: torch.nn.Module) -> None:
    if (config := get_current_vllm_config_or_none()) is not None:
        _require_our_layers(config)


def _watch_checkpoint(loader: BaseModelLoader, model: torch.nn.Module) -> None:
    """Hashing takes time, so it is only for our connector. A plugin's loader may load more than it hands over."""
    config = get_current_vllm_config_or_none()
    ours = config is not None and "PrefixStoreConnector" in repr(config.kv_transfer_config)
    if ours and type(loader).__module__.startswith("vllm."):
        Checkpoint(model)


class HalPlatform(_DevicePlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Runs before any worker starts."""
        if cls.device_type == "cpu":
            _require_cpu_build()
        _claim_attention(vllm_config.attention_config)
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        if cls.device_type == "cpu" and vllm_config.model_config is not None and vllm_config.model_config.use_mla:
            # The platform has switched these off, for want of them in its own MLA kernel.
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = asked
            logger.info_once(
                "kv-hal serves MLA with chunked prefill and prefix caching, so both stay as they were set."
            )

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        """Runs for each kind of layer, as the model is built."""
        cache_dtype = attn_selector_config.kv_cache_dtype or "auto"
        cache_format(cache_dtype)  # a checkpoint can name one too
        latent = SparseBackend if attn_selector_config.use_sparse else LatentBackend
        backend = latent if attn_selector_config.use_mla else StandardBackend
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise refusal(f"this model's attention as it is configured: {'; '.join(reasons)}")
        return backend_path(backend, cache_dtype)

    @classmethod
    def get_vit_attn_backend(
        cls, head_size: int, dtype: torch.dtype, backend: AttentionBackendEnum | None = None
    ) -> AttentionBackendEnum:
        """Runs as an audio or vision encoder is built. With this answer, its layers get plain `cu_seqlens`."""
        if backend not in (None, AttentionBackendEnum.TORCH_SDPA):
            raise refusal(f"mm_encoder_attn_backend {backend.name}", "Drop that option.")
        require_tower(head_size, dtype)
        return AttentionBackendEnum.TORCH_SDPA

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Runs once the model is loaded, by whichever loader."""
        _require_our_layers(vllm_config)
        super().update_block_size_for_backend(vllm_config)


def _require_our_layers(vllm_config: VllmConfig) -> None:
    """Finds the layers that never asked which backend to use."""
    layers: dict[str, AttentionLayerBase] = vllm_config.compilation_config.static_forward_context
    for name, layer in layers.items():
        if isinstance(layer, AttentionLayerBase):
            backend = layer.get_attn_backend()
            if not (issubclass(backend, HalBackend) or backend.is_ssm()):
                raise refusal(name, f"The model ties that layer to vLLM's {backend.__name__}.")


def _require_cpu_build() -> None:
    """Without it, the worker would fail later with an AttributeError that gives no hint."""
    current_platform.import_kernels()
    try:
        torch.ops._C.init_cpu_memory_env  # noqa: B018, SLF001 - the namespace of vLLM's operators
    except AttributeError:
        raise hal.UnsupportedError(
            "vLLM has chosen the CPU, but its native code for CPUs is missing or did not load. The wheel that "
            "`pip install vllm` gives is built for CUDA. Install a CPU build of vLLM."
        ) from None


def _claim_attention(config: AttentionConfig) -> None:
    """Names us in the attention config. That also keeps our compiled graphs apart from others in vLLM's cache."""
    if config.backend is AttentionBackendEnum.TRITON_ATTN:  # vLLM itself chooses it for some models, such as Gemma-4
        logger.warning_once("HAL_VLLM is set, so kv-hal takes the place of the attention backend TRITON_ATTN.")
        config.backend = None
    for chosen in (config.backend, config.mla_prefill_backend, *config.backend_per_kind.values()):
        if chosen not in (None, AttentionBackendEnum.CUSTOM):
            raise refusal(f"a model whose attention backend is set to {chosen.name}", "Drop that option.")
    config.backend = AttentionBackendEnum.CUSTOM
