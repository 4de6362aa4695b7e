"""vLLM's `MLAAttention` layers that attend only over the keys that an indexer has chosen."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention

from hal.vllm._latent import LatentAttention, LatentMetadata
from hal.vllm._support import refusal


class SparseAttention(LatentAttention):
    is_sparse: ClassVar[bool] = True
    supports_dense_mha_prefill = False

    def _take_options(self, options: dict[str, Any]) -> None:
        # The indexer is adopted once the layer is built, and only vLLM's own kernels need groups.
        topk_indices_buffer: torch.Tensor | None = options.get("topk_indices_buffer")
        super()._take_options(options | dict.fromkeys(("topk_indices_buffer", "indexer", "index_group_builder")))
        if topk_indices_buffer is None:
            raise refusal("this model's sparse attention", "Its layers are not told which keys were chosen.")
        self._chosen = topk_indices_buffer
        """[most tokens, top_k]. A layer with no indexer finds an earlier one's choice there."""
        self._attention = dataclasses.replace(self._attention, top_k=topk_indices_buffer.shape[1])
        self.can_expand = False

    def prepare(self, layer: MLAAttention, block_size: int, config: VllmConfig) -> None:
        layers: list[MLAAttention] = list(config.compilation_config.static_forward_context.values())
        if not any(isinstance(each, MLAAttention) and each.indexer is not None for each in layers):
            raise refusal(layer.layer_name, "No indexer of DeepSeek-V3.2's kind chooses its keys.")
        super().prepare(layer, block_size, config)

    def record_logical_topk_ready(self) -> None:
        """Does nothing, because the choice is made and read on one stream."""

    def _indices(self, metadata: LatentMetadata) -> torch.Tensor:
        return self._chosen[: metadata.batch.tokens]
