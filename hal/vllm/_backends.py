"""What kv-hal declares to vLLM. Whatever depends on a layer's specs is asked of the backend in `prepare`."""

from typing import ClassVar

import torch
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout, KVCacheSpec

from hal.vllm._attention import Attention
from hal.vllm._batch import Builder
from hal.vllm._cache import LAYOUTS
from hal.vllm._latent import LatentAttention, LatentBuilder
from hal.vllm._releases import Backend
from hal.vllm._support import chosen_backend


class HalBackend(Backend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = []  # empty means any; `cache_dtype` refuses with a reason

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
