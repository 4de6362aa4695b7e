"""One step of a group of layers, and the builder through which vLLM describes it."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata

import hal
from hal.vllm._ranges import Spans


def plan_kind(*settings: object) -> str:
    """A key of `Batch.plans` for the layers with these settings. Specs are slow to hash for every layer of a step."""
    return sys.intern(repr(settings))


@dataclass
class Batch:
    """What vLLM calls attention metadata. The first layer of each kind plans the step, and the others reuse that."""

    common: CommonAttentionMetadata
    slot_mapping: torch.Tensor
    """It is apart from `common` because vLLM replaces it for cross-attention."""
    tokens: int
    """How many queries the step has, without padding."""
    kv_lens: torch.Tensor
    """[seqs], on the host."""
    plans: dict[str, Any] = field(default_factory=dict)

    def paged(self, seqs: int | None = None, key_ranges: torch.Tensor | None = None) -> hal.ForwardMeta:
        """The first `seqs` sequences, or all of them, over the cache."""
        common = self.common
        kv_lens = self.kv_lens[:seqs]
        return hal.ForwardMeta(
            common.block_table_tensor[: len(kv_lens)],
            kv_lens,
            cu_seqlens_q=common.query_start_loc_cpu[: len(kv_lens) + 1],
            key_ranges=key_ranges,
        )

    def q_lens(self) -> torch.Tensor:
        q_lens: torch.Tensor = self.common.query_start_loc_cpu.diff()
        return q_lens

    def open_spans(self) -> Spans:
        """The images that hold a query of this step. The others change no mask, so decoding stays causal."""
        if not self.common.mm_req_doc_ranges:
            return {}
        first_queries = (self.kv_lens - self.q_lens()).tolist()
        return {
            sequence: reached
            for sequence, images in self.common.mm_req_doc_ranges.items()
            if (reached := [(first, last) for first, last in images if last >= first_queries[sequence]])
        }


class Builder(AttentionMetadataBuilder):
    """vLLM makes one for each group of layers at start-up, once the weights and the block size are settled."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in self.layers:
            layer.impl.prepare(layer, kv_cache_spec, vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        # The lengths are fetched because vLLM's bounds on the host are too low for a drafter's passes.
        return Batch(common, common.slot_mapping, int(common.query_start_loc_cpu[-1]), common.seq_lens.cpu())
