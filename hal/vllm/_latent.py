"""vLLM's `MLAAttention` layers.

vLLM divides a step in two. Its leading tokens attend over the latent cache, with the up-projections folded into their
queries. The rest attend over expanded keys and values, which takes fewer operations for each key. Here the rest are the
trailing sequences that have nothing in the cache yet, so nothing is ever read back to be expanded.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.mla_attention import MLACommonDecodeMetadata, MLACommonMetadata
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata, MLAAttentionImpl

import hal
from hal.vllm._batch import Batch, Builder, plan_kind
from hal.vllm._cache import BorrowedCache
from hal.vllm._formats import in_format
from hal.vllm._support import chosen_backend, refusal, refuse_options, require, unpaged_spec


@dataclass(kw_only=True)
class LatentMetadata(MLACommonMetadata):
    """To vLLM, a "decode" is any sequence that attends over the cache. Its KV connectors go by the base class."""

    batch: Batch


class LatentBuilder(Builder):
    reorder_batch_threshold = 1  # makes vLLM put new prompts last
    _impls: "list[LatentAttention]"  # type: ignore[assignment]

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> LatentMetadata:
        common = common_attn_metadata
        batch = super().build(common_prefix_len, common)
        starts = common.query_start_loc_cpu.tolist()
        over_cache = common.num_reqs
        if common.max_query_len > 1 and all(impl.can_expand for impl in self._impls):
            resumed = (batch.kv_lens > batch.q_lens()).nonzero()
            over_cache = int(resumed[-1]) + 1 if len(resumed) else 0
        return LatentMetadata(
            batch=batch,
            num_reqs=common.num_reqs,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            num_actual_tokens=starts[-1],
            query_start_loc=common.query_start_loc,
            slot_mapping=common.slot_mapping,
            num_decodes=over_cache,
            num_decode_tokens=starts[over_cache],
            num_prefills=common.num_reqs - over_cache,
            decode=MLACommonDecodeMetadata(
                block_table=common.block_table_tensor[:over_cache],
                seq_lens=common.seq_lens[:over_cache],
                dcp_tot_seq_lens=None,
            ),
        )


class LatentAttention(MLAAttentionImpl):
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        indexer: object = None,
        q_pad_num_heads: int | None = None,
        **options: object,
    ) -> None:
        refuse_options(
            alibi_slopes=alibi_slopes,
            logits_soft_cap=logits_soft_cap,
            kv_sharing_target_layer_name=kv_sharing_target_layer_name,
            q_pad_num_heads=q_pad_num_heads,
        )
        # vLLM reads these.
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name

        self._backend = chosen_backend()
        dtype = torch.get_default_dtype()  # the model's, while vLLM builds it
        self._attention = hal.AttentionSpec(num_heads=num_heads, scale=scale, window=sliding_window, dtype=dtype)
        self._latent_dim, self._rope_dim, self._up_projection = kv_lora_rank, qk_rope_head_dim, kv_b_proj
        self._expanded_widths = [qk_nope_head_dim, v_head_dim]
        self._expanded = unpaged_spec(num_heads, qk_head_dim, v_head_dim, dtype)
        self.can_expand = not self._backend.unsupported(self._expanded, self._attention)
        self._take_options(options | {"indexer": indexer})

    def _take_options(self, options: dict[str, Any]) -> None:
        refuse_options(**options)

    def prepare(self, layer: MLAAttention, block_size: int, config: VllmConfig) -> None:
        if layer.non_causal_multi_token_decode:
            raise refusal(layer.layer_name, "Its MLA is not causal.")
        spec = hal.CacheSpec.mla(
            latent_dim=self._latent_dim,
            rope_dim=self._rope_dim,
            block_size=block_size,
            dtype=self._expanded.dtype,
        )
        scaled: AttentionLayer = layer
        self.cache = BorrowedCache(layer.layer_name, in_format(spec, self.kv_cache_dtype), config, scaled._k_scale)  # noqa: SLF001
        require(layer.layer_name, self.cache.spec, self._attention)
        self.can_expand &= not self.cache.spec.formats["key"].quantised  # or a result would depend on the batch
        self._latent_kind = plan_kind(self.cache.spec, self._attention)
        self._expanded_kind = plan_kind(self._expanded, self._attention)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        """kv_c_normed: [tokens, latent]. k_pe: [tokens, 1, rope]. Either they or the slots may be padded."""
        if kv_cache.numel():  # a warm-up has no cache yet
            self.cache.write(kv_cache, (kv_c_normed, k_pe), None, slot_mapping, k_pe.shape[0])

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentMetadata,
        layer: MLAAttention,
    ) -> tuple[torch.Tensor, None]:
        """q: [tokens, heads, latent] and [tokens, heads, rope]. Gives [tokens, heads, latent], and no LSE."""
        batch, kind = attn_metadata.batch, self._latent_kind
        if kind not in batch.plans:
            meta = batch.paged(attn_metadata.num_decodes)
            batch.plans[kind] = self._backend.plan(self.cache.spec, self._attention, meta)
        return batch.plans[kind].run(
            q, self.cache.over(kv_c_and_k_pe_cache), indices=self._indices(attn_metadata)
        ), None

    def _indices(self, metadata: LatentMetadata) -> torch.Tensor | None:
        """The keys that each query attends over, [tokens, top_k], or None for all."""
        return None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: None = None,
    ) -> None:
        """q: [tokens, heads, nope + rope], of whole new prompts. output: [tokens, heads * value_dim]."""
        batch, kind = attn_metadata.batch, self._expanded_kind
        if kind not in batch.uncached:
            lengths = batch.q_lens()[attn_metadata.num_decodes :]
            meta = hal.ForwardMeta.contiguous(lengths, lengths)
            batch.uncached[kind] = self._backend.plan_uncached(self._expanded, self._attention, meta).run
        expanded, _bias = self._up_projection(kv_c_normed)
        key, value = expanded.view(len(q), self.num_heads, -1).split(self._expanded_widths, dim=-1)
        key = torch.cat((key, k_pe.expand(-1, self.num_heads, -1)), dim=-1)
        batch.uncached[kind](q, key, value, out=output.view(len(q), self.num_heads, -1))
