"""The settings of vLLM that a prompt's keys may depend on: all but those that are known to be harmless."""

import dataclasses
import enum
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PretrainedConfig
from vllm import envs
from vllm.config import VllmConfig

from hal.vllm._connector.weights import tensor_digest

# A harmless setting changes at most the rounding of keys, or has its whole effect through what the identity holds
# anyway: the weights, the model's class and config, or the cache's format. Each word is a name or name=value, in which
# * stands for any letters, and ** for dots too.
_HARMLESS_BY_PREFIX = {
    "": """
        load_config scheduler_config offload_config device_config compilation_config optimization_level performance_mode
        speculative_config structured_outputs_config reasoning_config watermark_config mamba_config aux_output_config
        kv_transfer_config kv_events_config ec_transfer_config ec_manager_config weight_transfer_config
        observability_config logging_config profiler_config instance_id shutdown_timeout
        ec_events_config watchdog_config **._name_or_path **.transformers_version
    """,
    "model_config.": """
        model model_weights served_model_name *revision hf_token hf_config_path config_format hf_overrides model_impl
        runner convert trust_remote_code tokenizer* skip_tokenizer_init seed max_model_len enforce_eager *logprobs*
        *generation_config logits_processors return_sampling_mask use_fp64_gumbel pooler_config multimodal_config
        allowed_*media* enable_prompt_embeds io_processor_plugin renderer_num_workers disable_cascade_attn *sleep*
        enable_cumem_allocator enable_nccl_comm_suspend checkpoint_prepare_on_startup
    """,
    "cache_config.": """
        *block_size* kv_cache_layout cache_dtype kv_cache_dtype_skip_layers *memory* num_*pu_blocks* *prefix* *mamba*
        *page_size_padded kv_cache_size_tokens kv_cache_max_concurrency cache_hit_alignment_tokens kv_offloading_*
        *extensible_kv_cache*
    """,
    "parallel_config.": """
        tensor_parallel_size *data_parallel_* dp_sync_interval world_size *rank nnodes master_* *_port _api_process_*
        distributed_executor_backend worker_cls=vllm.** worker_extension_cls ray_* placement_group numa_* *_gpu_ids
        *timeout_seconds max_parallel_loading_workers disable_custom_all_reduce disable_nccl_* enable_shm_tensor_arena
        enable_expert_parallel expert_placement_strategy enable_batch_sharded_sampling *dbo* ubatch_size
        *fault_tolerance* elastic_ep_max_dp_size *cp_kv_cache_interleave_size _allow_auto_resolve_cp_interleave_size
        _numa_bind_auto
    """,
    "kernel_config.": "ir_op_priority enable_*_autotune enable_*_warmup",
    "lora_config.": "max_loras max_cpu_loras max_lora_rank fully_sharded_loras specialize_active_lora",
    "VLLM_": """
        TARGET_DEVICE PLUGINS API_KEY *_IP *_HOST *PORT *_ROOT *_PATH *_DIR *TIMEOUT* *LOG_* *LOGGING* *DEBUG* *USAGE*
        DO_NOT_TRACK BUILD_* IMAGE_TAG SERVER_DEV_MODE PROCESS_NAME_PREFIX KEEP_ALIVE_ON_ENGINE_DEATH USE_MODELSCOPE
        ALLOW_INSECURE_SERIALIZATION ALLOW_LONG_MAX_MODEL_LEN ALLOW_RUNTIME_LORA_UPDATING LORA_RESOLVER_* MEDIA_*
        *MULTIPROC* DP_* *RAY_* *NCCL* ALLREDUCE_USE_* SKIP_P2P_CHECK CPU_KVCACHE_SPACE CPU_OMP_THREADS_BIND
        CPU_NUM_OF_RESERVED_CPU MEMORY_PROFILER_* *_LAYOUT *COMPILE* *CUDAGRAPH* *_STREAM USE_V2_MODEL_RUNNER *_SAMPLER
        OBJECT_STORAGE_SHM_BUFFER_NAME MAX_N_SEQUENCES MAX_COMPLETION_PROMPTS MAX_STOP_STRINGS MAX_*BAD_WORDS* *TOOL_*
        ENABLE_*_API* USE_RUST_FRONTEND DISABLE_REQUEST_ID_RANDOMIZATION V1_* XGRAMMAR_* ASSETS_* MQ_* MSGPACK_*
        *_NANS* *PROFILING TRACE_FUNCTION KV_EVENTS_* ENABLE_INDUCTOR_* *_AOT_* WEIGHT_OFFLOADING_* TUNED_CONFIG_FOLDER
        MAX_MEDIA_* HTTP_MAX_REQUEST_BODY_SIZE MAX_STOP_TOKEN_IDS MAX_TOKENIZE_TOKENS CHAT_TEMPLATE_FUEL
    """,
}
_PATTERNS = "|".join(prefix + name for prefix, names in _HARMLESS_BY_PREFIX.items() for name in names.split())
_HARMLESS = re.compile(_PATTERNS.replace(".", r"\.").replace("**", ".+").replace("*", r"\w*"))
# GPTQ and AWQ make these lists from sets, whose order differs between processes.
_UNORDERED = re.compile(r"quant_config\..*modules_(in_block_to_quantize|to_not_convert)")


def engine_settings(config: VllmConfig) -> dict[str, str]:
    """By dotted name, what a `VllmConfig` and vLLM's variables hold. Those of LoRA bear only on adapters' keys."""
    variables = {name: os.environ[name] for name in envs.environment_variables.keys() & os.environ.keys()}
    settings = _members(config) | {name: value for name, value in variables.items() if name.startswith("VLLM_")}
    del settings["lora_config"]
    return flattened(settings)


def flattened(settings: Mapping[str, Any]) -> dict[str, str]:
    """Every value inside `settings` that is not harmless, as text, by its dotted name."""
    return dict(leaf for name, value in settings.items() for leaf in _leaves(name, value, ()))


def _leaves(name: str, value: Any, parents: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    names = (name, f"{name}={value}") if isinstance(value, str) else (name,)
    if id(value) in parents or any(map(_HARMLESS.fullmatch, names)):
        return
    if _UNORDERED.fullmatch(name) and isinstance(value, list):
        value = sorted(value, key=repr)
    if isinstance(value, torch.Tensor):
        yield name, tensor_digest(value)
    elif members := _members(value):
        yield name, type(value).__qualname__
        for key, member in members.items():
            yield from _leaves(f"{name}.{key}", member, (*parents, id(value)))
    else:
        yield name, repr(value)  # that of an opaque object holds its address, which separates too


def _members(value: object) -> dict[Any, Any]:
    if isinstance(value, enum.Enum) or callable(value):
        return {}
    if isinstance(value, PretrainedConfig):
        return dict(value.to_dict())
    if dataclasses.is_dataclass(value):
        names = dir(value)  # a field that vLLM fills in later is not there yet
        return {
            each.name: getattr(value, each.name) if each.name in names else None for each in dataclasses.fields(value)
        }
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    return dict(vars(value)) if "__dict__" in dir(value) else {}
