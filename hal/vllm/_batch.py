"""One step of a group of layers, and the builder through which vLLM describes it."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheSpec

import hal
from hal.vllm._cache import BorrowedCache
from hal.vllm._ranges import Spans
from hal.vllm._support import chosen_backend


class Impl(Protocol):
    """What the builder and the connector ask of a layer's `impl`, whatever its kind."""

    cache: BorrowedCache
    kv_sharing_target_layer_name: str | None

    def prepare(self, layer: Attention | MLAAttention, block_size: int, config: VllmConfig) -> None:
        """Settles the cache's spec, and refuses the layer unless every step of it can be served."""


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
    mm_prefix_range: Spans | None
    """The images. Gemma-4 clears it, by this name, for the layers in which they are causal."""
    bounds: torch.Tensor | int | None
    """Upper bounds of the lengths, [seqs] on the host or one for all. None if the backend needs the lengths there."""
    plans: dict[str, hal.Plan] = field(default_factory=dict)
    uncached: dict[str, Callable[..., object]] = field(default_factory=dict)
    """The `run` of each plan for keys that are in no cache."""

    @functools.cached_property
    def kv_lens(self) -> torch.Tensor:
        """[seqs], on the host. That waits for the device.

        With `device_lengths`, only images, windows on both sides, and MLA with several queries a sequence need them.
        """
        kv_lens: torch.Tensor = self.common.seq_lens.cpu()
        return kv_lens

    def paged(self, seqs: int | None = None, key_ranges: torch.Tensor | None = None) -> hal.ForwardMeta:
        """The first `seqs` sequences, or all of them, over the cache."""
        common, bounds = self.common, self.bounds if key_ranges is None else None
        kv_lens = (self.kv_lens if bounds is None else common.seq_lens)[:seqs]
        return hal.ForwardMeta(
            common.block_table_tensor[: len(kv_lens)],
            kv_lens,
            cu_seqlens_q=common.query_start_loc_cpu[: len(kv_lens) + 1],
            key_ranges=key_ranges,
            max_kv_len=bounds[: len(kv_lens)] if isinstance(bounds, torch.Tensor) else bounds,
        )

    def q_lens(self) -> torch.Tensor:
        q_lens: torch.Tensor = self.common.query_start_loc_cpu.diff()
        return q_lens

    def open_spans(self) -> Spans:
        """The images that hold a query of this step. The others change no mask, so decoding stays causal."""
        if not self.mm_prefix_range:
            return {}
        first_queries = (self.kv_lens - self.q_lens()).tolist()
        return {
            sequence: reached
            for sequence, images in self.mm_prefix_range.items()
            if (reached := [(first, last) for first, last in images if last >= first_queries[sequence]])
        }


class Builder(AttentionMetadataBuilder):
    """vLLM makes one for each group of layers at start-up, once the weights and the block size are settled."""

    def __init__(
        self, kv_cache_spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers: list[Attention | MLAAttention] = [
            vllm_config.compilation_config.static_forward_context[name] for name in layer_names
        ]
        self._impls: list[Impl] = [layer.impl for layer in layers]
        for index, impl in enumerate(self._impls):
            impl.prepare(layers[index], kv_cache_spec.block_size, vllm_config)
        self._on_device = chosen_backend().capabilities.device_lengths
        # vLLM's bounds leave out the tokens that a drafter adds to its first pass.
        self._drafted: int = vllm_config.num_speculative_tokens

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common, bounds = common_attn_metadata, None
        if self._on_device:
            each = common.seq_lens_cpu_upper_bound
            bounds = (common.max_seq_len if each is None else each) + self._drafted
        return Batch(common, common.slot_mapping, int(common.query_start_loc_cpu[-1]), common.mm_req_doc_ranges, bounds)
