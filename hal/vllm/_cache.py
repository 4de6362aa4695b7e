"""One layer's share of vLLM's KV cache, as a `hal.LayerCache`."""

import dataclasses
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheLayout

import hal
from hal.vllm._formats import row_parts
from hal.vllm._support import ANOTHER_BACKEND, chosen_backend, refusal

# HND comes first because a head's keys then lie together in a block, which is how decoding reads them.
LAYOUTS = {"HND": KVCacheLayout.LBHNC, "NHD": KVCacheLayout.LBNHC}


class BorrowedCache:
    """Wraps the tensor that vLLM passes with each call, and keeps the result while its memory stays the same."""

    def __init__(self, name: str, spec: hal.CacheSpec, config: VllmConfig, *scales: torch.Tensor) -> None:
        """Refuses the layer `name` unless the backend can work in vLLM's memory.

        `scales` are vLLM's tensors for the key and the value, each with one number or one for each KV head. They are
        calibrated for fp8, so they count only if `spec` asks for a layer's scales.
        """
        self._backend = chosen_backend()
        self._scales = dict(zip(("k_scale", "v_scale"), scales, strict=False)) if spec.scales == "layer" else {}
        by_head = any(scale.numel() > 1 for scale in self._scales.values())
        layout = "NHD" if config.cache_config.kv_cache_layout == LAYOUTS["NHD"].name else "HND"
        self.spec = dataclasses.replace(spec, layout=layout, scales="head" if by_head else spec.scales)
        self._layer: hal.LayerCache | None = None
        self._place = 0, 0

        shape = 2, spec.num_kv_heads, spec.block_size, sum(size for _, size in row_parts(spec).values())
        try:
            self._wrap(torch.zeros(shape, dtype=torch.uint8, device=self._backend.device))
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
        # vLLM's dtype tells nothing: it holds most formats as uint8, and its MLA layer passes them as e4m3.
        rows, parts = blocks.view(torch.uint8), row_parts(self.spec)
        sizes = [size for _, size in parts.values()]
        tensors = {name: piece.view(parts[name][0]) for name, piece in zip(parts, rows.split(sizes, -1), strict=True)}
        scales = {name: tensors.pop(name)[..., 0] for name in parts if name.endswith("scale")}
        return self._backend.wrap(self.spec, **tensors, **scales, **self._scales)
