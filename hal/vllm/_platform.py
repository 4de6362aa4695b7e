"""Takes the choice of attention out of the hands of vLLM's platform, whichever that is.

Registering a backend is not enough. On a CPU vLLM ignores the choice of one, and on a GPU it passes over one that
declines a layer. Either way it would run its own kernel. A platform plugin is no better: vLLM takes only one, which a
vendor may need, and none where VLLM_TARGET_DEVICE is cpu.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.ray import ray_env
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.worker_base import WorkerWrapperBase

import hal
from hal.vllm import _towers
from hal.vllm._backends import HalBackend, LatentBackend, StandardBackend
from hal.vllm._connector_weights import Checkpoint
from hal.vllm._support import RUNNERS, chosen_backend, logger, refusal

_DevicePlatform: Any = type(current_platform)


def take_over() -> None:
    register_backend(AttentionBackendEnum.CUSTOM, ".".join(StandardBackend.full_cls_name()))
    current_platform.__class__ = HalPlatform  # in place, because many of vLLM's modules hold the object already
    MMEncoderAttention.forward = _towers.forward
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("HAL_")  # Ray's workers inherit only the variables that vLLM copies
    _follow(WorkerWrapperBase, "init_device", _adopt_runner)
    _follow(BaseModelLoader, "create_model", _watch_checkpoint)


@functools.cache
def _follow(owner: type, name: str, then: Callable[..., None]) -> None:
    """Makes a method, once, go on to call `then` with its result and its arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        then(result, *args, **kwargs)
        return result

    setattr(owner, name, followed)


def _adopt_runner(_result: None, wrapper: Any) -> None:
    runner = RUNNERS[wrapper.vllm_config.instance_id] = wrapper.worker.model_runner
    runner.hal_after_step = lambda: None  # the connector replaces it
    kind: type = type(runner)
    for name in ("execute_model", "sample_tokens", "pool"):
        if hasattr(kind, name):
            _follow(kind, name, _check_step)


def _check_step(output: Any, runner: Any, *_args: Any, **_kwargs: Any) -> None:
    """Only the last of a step's calls has an output. It comes after any drafter, and outside any graph."""
    if output is not None:
        chosen_backend().check_errors()
        runner.hal_after_step()


def _watch_checkpoint(model: Any, loader: Any, vllm_config: VllmConfig, *_args: Any, **_kwargs: Any) -> None:
    """Hashing takes time, so it is only for our connector. A plugin's loader may load more than it hands over."""
    if "PrefixStoreConnector" in repr(vllm_config.kv_transfer_config) and type(loader).__module__.startswith("vllm."):
        Checkpoint(model)


class HalPlatform(_DevicePlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Runs before any worker starts."""
        if cls.device_type == "cpu":
            _require_cpu_build(cls)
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
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        """Runs for each kind of layer, as the model is built."""
        backend = LatentBackend if attn_selector_config.use_mla else StandardBackend
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise refusal(f"this model's attention as it is configured: {'; '.join(reasons)}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_vit_attn_backend(cls, head_size: int, dtype: torch.dtype, backend: Any = None) -> Any:
        """Runs as an audio or vision encoder is built. With this answer, its layers get plain `cu_seqlens`."""
        if backend not in (None, AttentionBackendEnum.TORCH_SDPA):
            raise refusal(f"mm_encoder_attn_backend {backend.name}", "Drop that option.")
        _towers.require_tower(head_size, dtype)
        return AttentionBackendEnum.TORCH_SDPA

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Runs once the model is built, so it can find the layers that never asked which backend to use."""
        for name, layer in vllm_config.compilation_config.static_forward_context.items():
            if isinstance(layer, AttentionLayerBase):
                backend = layer.get_attn_backend()
                if not (issubclass(backend, HalBackend) or backend.is_ssm()):
                    raise refusal(name, f"The model ties that layer to vLLM's {backend.__name__}.")
        super().update_block_size_for_backend(vllm_config)


def _require_cpu_build(platform: Any) -> None:
    """Without it, the worker would fail later with an AttributeError that gives no hint."""
    platform.import_kernels()
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):  # noqa: SLF001 - the namespace of vLLM's operators
        raise hal.UnsupportedError(
            "vLLM has chosen the CPU, but its native code for CPUs is missing or did not load. The wheel that "
            "`pip install vllm` gives is built for CUDA. Install a CPU build of vLLM."
        )


def _claim_attention(config: Any) -> None:
    """Names us in the attention config. That also keeps our compiled graphs apart from others in vLLM's cache."""
    if config.backend is AttentionBackendEnum.TRITON_ATTN:  # vLLM itself chooses it for some models, such as Gemma-4
        logger.warning_once("HAL_VLLM is set, so kv-hal takes the place of the attention backend TRITON_ATTN.")
        config.backend = None
    for chosen in (config.backend, config.mla_prefill_backend, *config.backend_per_kind.values()):
        if chosen not in (None, AttentionBackendEnum.CUSTOM):
            raise refusal(f"a model whose attention backend is set to {chosen.name}", "Drop that option.")
    config.backend = AttentionBackendEnum.CUSTOM
