"""What kv-hal declares to vLLM. Whatever depends on a layer's specs is asked of the backend in `prepare`."""

from typing import ClassVar

import torch
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, KVCacheSpec

from hal.vllm._attention import Attention
from hal.vllm._batch import Builder
from hal.vllm._cache import LAYOUTS
from hal.vllm._formats import OUR_NAMES, sized
from hal.vllm._latent import LatentAttention, LatentBuilder
from hal.vllm._releases import Backend
from hal.vllm._sparse import SparseAttention
from hal.vllm._support import chosen_backend


class HalBackend(Backend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = []  # empty means any; `cache_format` refuses with a reason
    _our_name: ClassVar[str | None] = None

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # it must name a member of AttentionBackendEnum

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int | MultipleOf]:
        return list(chosen_backend().capabilities.block_sizes or [MultipleOf(1)])

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return tuple(layout for name, layout in LAYOUTS.items() if name in chosen_backend().capabilities.layouts)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return sized(spec, cls._our_name)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # plans take the query lengths from the host


class StandardBackend(HalBackend):
    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return chosen_backend().capabilities.batch_invariant


class LatentBackend(HalBackend):
    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


class SparseBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type[SparseAttention]:
        return SparseAttention

    @classmethod
    def is_sparse(cls) -> bool:
        return True


def backend_path(backend: type[HalBackend], cache_dtype: str) -> str:
    """vLLM asks a backend's class for the size of a row, so each format that we name has a class of its own."""
    name = backend.__name__
    if cache_dtype in OUR_NAMES:
        name = f"{name}_{cache_dtype}"
        globals().setdefault(name, type(name, (backend,), {"_our_name": cache_dtype, "__module__": __name__}))
    return f"{__name__}.{name}"
