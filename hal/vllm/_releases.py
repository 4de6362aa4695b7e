"""All that differs between vLLM's releases.

Test `RELEASE` in an `if` statement, against a literal. `python -m hal.vllm` then reads only a wheel's own branch.
"""

from dataclasses import dataclass

import torch
import vllm
from vllm.config import VllmConfig
from vllm.config import cache as cache_config
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.request import Request

from hal.vllm._fit import release_of

RELEASE = release_of(vllm.__version__)


@dataclass
class CacheGroup:
    """Layers that share a block table."""

    block_size: int
    layers: list[str]
    kind: str
    """vLLM's name for the way in which it keeps their tokens."""
    attends: bool = False
    """Whether vLLM keeps a row for each token that they see."""
    window: int | None = None
    chunk: int | None = None
    recurrent: bool = False

    @property
    def keeps_all(self) -> bool:
        return self.attends and not (self.window or self.chunk)


def cache_groups(config: caches.KVCacheConfig) -> list[CacheGroup]:
    return [_cache_group(config, index) for index in range(len(config.kv_cache_groups))]


def _cache_group(config: caches.KVCacheConfig, index: int) -> CacheGroup:
    group, window, chunk = config.kv_cache_groups[index], None, None
    specs: list[caches.AttentionSpec]  # those of recurrent layers are of another class
    if RELEASE >= (0, 35):
        specs, block_size, kind = list(group.kv_cache_specs.values()), group.block_size, group.manager_cls
        plain, recurrent = (caches.AttentionSpec, caches.MLAAttentionSpec), kind is managers.MambaManager
        if kind is managers.SlidingWindowManager and group.prefix_cacheable:
            window = group.sliding_window_reach + 1
        elif kind is managers.ChunkedLocalAttentionManager:
            params: managers.ChunkedLocalAttentionManager.Params = group.manager_config.params
            chunk = params.attention_chunk_size
        known = kind is managers.FullAttentionManager or bool(window or chunk)
    else:
        shared = group.kv_cache_spec
        specs = list(shared.kv_cache_specs.values()) if isinstance(shared, caches.UniformTypeKVCacheSpecs) else [shared]
        block_size, kind, known = shared.block_size, type(specs[0]), True
        plain, recurrent = (caches.FullAttentionSpec, caches.MLAAttentionSpec), kind is caches.MambaSpec
        if kind is caches.SlidingWindowSpec:
            sliding: caches.SlidingWindowSpec = specs[0]
            plain, window = (kind, kind), sliding.sliding_window + sliding.extra_retained_tokens
        elif kind is caches.ChunkedLocalAttentionSpec:
            local: caches.ChunkedLocalAttentionSpec = specs[0]
            plain, chunk = (kind, kind), local.attention_chunk_size
    attends = known and all(type(spec) in plain and spec.tokens_per_state == 1 for spec in specs)
    return CacheGroup(block_size, group.layer_names, kind.__name__, attends, window, chunk, recurrent)


def why_states_cannot_move(config: VllmConfig) -> str | None:
    """Why a connector cannot save and load recurrent layers, if it cannot."""
    if RELEASE >= (0, 36):
        if config.cache_config.use_replayssm:
            return "With ReplaySSM a block need not hold a whole state. Drop use_replayssm."
        if not config.cache_config.enable_prefix_caching:
            return "Only with prefix caching does vLLM keep a state from within a prompt. Set enable_prefix_caching."
        return None
    return "Before 0.36, it does not know after which token a block holds the state. Upgrade vLLM."


def skips_connectors(request: Request) -> bool:
    """Whether the request must compute its prompt, as it does for the prompt's log-probabilities."""
    if RELEASE >= (0, 34):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def register_cache_dtype(name: str) -> bool:
    """Makes `name` a `kv_cache_dtype` of bytes that only its backend understands, if this release allows it."""
    if RELEASE >= (0, 33):

        class Handler:
            def torch_dtype(self) -> torch.dtype:
                return torch.uint8

            def quant_mode(self) -> caches.KVQuantMode:
                return caches.KVQuantMode.CUSTOM

        if not cache_config.is_known_kv_cache_dtype(name):
            cache_config.register_kv_cache_dtype(name)(type(name, (Handler,), {"name": name}))
        return True
    return False


def has_registered_dtype(spec: caches.AttentionSpec) -> bool:
    if RELEASE >= (0, 33):
        return bool(spec.kv_quant_mode == caches.KVQuantMode.CUSTOM)  # until 0.35 it has another mode's name
    return False


class Backend(AttentionBackend):
    """Answers the questions that only some releases ask."""

    if RELEASE >= (0, 34):

        @classmethod
        def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
            return True
