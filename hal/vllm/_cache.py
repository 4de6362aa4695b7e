"""One layer's share of vLLM's KV cache, as a `hal.LayerCache`."""

import dataclasses
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheLayout

import hal
from hal.vllm._support import ANOTHER_BACKEND, chosen_backend, refusal

# HND comes first because a head's keys then lie together in a block, which is how decoding reads them.
LAYOUTS = {"HND": KVCacheLayout.LBHNC, "NHD": KVCacheLayout.LBNHC}
# vLLM's names. One is listed only once we lay its rows out as vLLM does.
_FORMATS = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


def cache_dtype(name: str, model_dtype: torch.dtype) -> str:
    """The dtype that vLLM's `kv_cache_dtype` stands for."""
    if name not in _FORMATS:
        raise refusal(f"kv_cache_dtype {name}", f"It takes {', '.join(_FORMATS)}.")
    stored = hal.Format.named(model_dtype if name == "auto" else name)
    e4m3 = hal.Format.named("fp8")
    return str(current_platform.fp8_dtype()) if stored == e4m3 else stored.name  # ROCm's e4m3 differs


class BorrowedCache:
    """Wraps the tensor that vLLM passes with each call, and keeps the result while its memory stays the same."""

    def __init__(self, name: str, spec: hal.CacheSpec, config: VllmConfig, *scales: torch.Tensor) -> None:
        """Refuses the layer `name` unless the backend can work in vLLM's memory.

        `scales` are vLLM's tensors for the key and the value, each with one number or one for each KV head.
        """
        self._backend = chosen_backend()
        self._scales = dict(zip(("k_scale", "v_scale"), scales, strict=False)) if spec.scale_kind else {}
        by_head = any(scale.numel() > 1 for scale in self._scales.values())
        layout = "NHD" if config.cache_config.kv_cache_layout == LAYOUTS["NHD"].name else "HND"
        self.spec = dataclasses.replace(spec, layout=layout, scales="head" if by_head else None)
        self._layer: hal.LayerCache | None = None
        self._place = 0, 0

        width = sum(stored.row_length(spec.width(side)) for side, stored in spec.formats.items())
        shape = 2, spec.num_kv_heads, spec.block_size, width
        try:
            self._wrap(torch.zeros(shape, dtype=spec.storage_dtype, device=self._backend.device))
        except hal.HalError as error:
            raise refusal(f"{name} in vLLM's cache", str(error), ANOTHER_BACKEND) from None

    def over(self, kv_cache: torch.Tensor) -> hal.LayerCache:
        """kv_cache: [blocks, kv_heads, block_size, key and then value], or [blocks, block_size, width] for MLA."""
        place = kv_cache.data_ptr(), kv_cache.shape[0]  # an extensible cache keeps its address
        if self._layer is None or place != self._place:
            self._layer = self._wrap(kv_cache)
            self._place = place
        return self._layer

    def write(self, kv_cache: torch.Tensor, key: Any, value: Any, slots: torch.Tensor, rows: int) -> None:
        """Stores a step's keys and values, which have `rows` tokens. Either they or the slots may be padded."""
        count = slots.shape[0]
        self._backend.write(self.over(kv_cache), key, value, slots, tokens=None if rows == count else min(rows, count))

    def _wrap(self, blocks: torch.Tensor) -> hal.LayerCache:
        if self.spec.layout == "NHD" and blocks.dim() == 4:
            blocks = blocks.transpose(1, 2)
        # vLLM holds fp8 as uint8, and its MLA layer passes every kind of fp8 as e4m3.
        return self._backend.wrap(self.spec, blocks.view(self.spec.storage_dtype), **self._scales)
