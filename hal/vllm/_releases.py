"""All that differs between vLLM's releases.

Test `RELEASE` in an `if` statement, against a literal. `python -m hal.vllm` then reads only a wheel's own branch.
"""

from dataclasses import dataclass

import torch
import vllm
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
    specs: dict[str, caches.AttentionSpec]
    """By layer. Those of recurrent layers are of another class."""
    kind: str
    """vLLM's name for the way in which it keeps their tokens."""
    keeps_all: bool
    """Whether they attend, and vLLM keeps a row for each of their tokens."""


def cache_groups(config: caches.KVCacheConfig) -> list[CacheGroup]:
    groups = []
    specs: dict[str, caches.AttentionSpec]
    for group in config.kv_cache_groups:
        if RELEASE >= (0, 35):
            specs, block_size, kind = group.kv_cache_specs, group.block_size, group.manager_cls
            whole, plain = kind is managers.FullAttentionManager, (caches.AttentionSpec, caches.MLAAttentionSpec)
        else:
            shared = group.kv_cache_spec
            specs, block_size, kind = dict.fromkeys(group.layer_names, shared), shared.block_size, type(shared)
            if isinstance(shared, caches.UniformTypeKVCacheSpecs):
                specs = shared.kv_cache_specs
            whole, plain = True, (caches.FullAttentionSpec, caches.MLAAttentionSpec)
        keeps_all = whole and all(type(spec) in plain and spec.tokens_per_state == 1 for spec in specs.values())
        groups.append(CacheGroup(block_size, specs, kind.__name__, keeps_all))
    return groups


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
