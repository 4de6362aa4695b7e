"""DeepSeek-V3.2's indexer, on `plan.select`.

vLLM's hook, `SparseAttnIndexer`, gets queries that are already fp8, and a cache sized for fp8 keys. We take the whole
indexer's place, so that it computes in the model's dtype, as transformers does and as `hal plan` counts it.
"""

import functools

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP as DeepseekV32MTPModel
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM as DeepseekV32ForCausalLM
from vllm.model_executor.models.deepseek_v2 import GlmMoeDsaForCausalLM

import hal
from hal.vllm._backends import HalBackend
from hal.vllm._batch import Batch, Builder, plan_kind
from hal.vllm._cache import BorrowedCache
from hal.vllm._support import ANOTHER_BACKEND, chosen_backend, refusal, require

__all__ = ["DeepseekV32ForCausalLM", "DeepseekV32MTPModel", "GlmMoeDsaForCausalLM", "IndexCache", "adopt"]


def adopt(layer: MLAAttention) -> None:
    """Changes the layer's indexer in place, so that its weights load as before."""
    indexer: deepseek_v2.Indexer = layer.indexer
    config, dtype = get_current_vllm_config().attention_config, torch.get_default_dtype()
    if type(indexer) is not deepseek_v2.Indexer:
        kind = f"{type(indexer).__module__}.{type(indexer).__name__}"
        raise refusal(f"the indexer {kind}", "It knows only DeepSeek-V3.2's.")
    if config.indexer_kv_dtype not in ("auto", "bf16" if dtype is torch.bfloat16 else "auto"):
        reason = "It keeps an indexer's keys in the model's dtype. Drop that option."
        raise refusal(f"indexer_kv_dtype {config.indexer_kv_dtype}", reason)
    if config.hisparse_config is not None:
        raise refusal("hisparse_config", "It needs all keys on the device. Drop that option.")
    if not (backend := chosen_backend()).capabilities.select:
        raise refusal("sparse attention", f"{backend.name} does not support choosing keys (select).", ANOTHER_BACKEND)

    keys = indexer.k_cache
    indexer.__class__, keys.__class__ = Indexer, IndexCache
    keys.head_dim, keys.dtype = indexer.head_dim, dtype
    vars(keys)["impl"] = Selector(indexer, dtype)
    vars(indexer)["_due"] = []
    layer.register_forward_pre_hook(functools.partial(Indexer._choose, indexer))  # noqa: SLF001


class Selector:
    """Stores a step's index keys, and writes each query's choice where the attention layers read it."""

    kv_sharing_target_layer_name = None

    def __init__(self, indexer: deepseek_v2.Indexer, dtype: torch.dtype) -> None:
        self._chosen: torch.Tensor = indexer.topk_indices_buffer
        self._attention = hal.AttentionSpec(
            num_heads=indexer.n_head, top_k=indexer.topk_tokens, scale=indexer.softmax_scale, dtype=dtype
        )

    def prepare(self, layer: "IndexCache", block_size: int, config: VllmConfig) -> None:
        spec = hal.CacheSpec.mla(latent_dim=layer.head_dim, rope_dim=0, block_size=block_size, dtype=layer.dtype)
        self.cache = BorrowedCache(layer.prefix, spec, config)
        require(layer.prefix, self.cache.spec, self._attention)
        self._kind = plan_kind(self.cache.spec, self._attention)

    def select(
        self, batch: Batch, kv_cache: torch.Tensor, q: torch.Tensor, key: torch.Tensor, weights: torch.Tensor
    ) -> None:
        """q: [tokens, heads, dim]. key: [tokens, 1, dim]. weights: [tokens, heads]. All may be padded."""
        if self._kind not in batch.plans:
            batch.plans[self._kind] = chosen_backend().plan(self.cache.spec, self._attention, batch.paged())
        self.cache.write(kv_cache, key, None, batch.slot_mapping, len(key))
        plan, real = batch.plans[self._kind], slice(batch.tokens)
        self._chosen[real] = plan.select(q[real], self.cache.over(kv_cache), weights[real])


class IndexBackend(HalBackend):
    @staticmethod
    def get_impl_cls() -> type[Selector]:
        return Selector

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


class IndexCache(deepseek_v2.DeepseekV32IndexerCache):
    impl: Selector

    def get_attn_backend(self) -> type[IndexBackend]:
        return IndexBackend


class Indexer(deepseek_v2.Indexer):
    _due: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]

    def forward(
        self, hidden_states: torch.Tensor, qr: torch.Tensor, positions: torch.Tensor, rotary_emb: torch.nn.Module
    ) -> None:
        """hidden_states: [tokens, hidden]. qr: [tokens, q_lora_rank]. vLLM calls it just before the attention layer."""
        if self._due:
            raise refusal(self.prefix, "The model does not call that indexer's attention layer as DeepSeek-V3.2 does.")
        layers: list[torch.nn.Module] = [self.wq_b, self.wk_weights_proj, self.k_norm]
        to_queries, to_key_and_weights, norm = layers
        key, weights = to_key_and_weights(hidden_states)[0].split([self.head_dim, self.n_head], -1)
        rows = to_queries(qr)[0].view(-1, self.n_head, self.head_dim), norm(key)[:, None]
        rotary = [each[..., : self.rope_dim].contiguous() for each in rows]
        q, key = (
            torch.cat((turned.reshape(-1, each.shape[1], self.rope_dim), each[..., self.rope_dim :]), -1)
            for each, turned in zip(rows, rotary_emb(positions, *rotary), strict=True)
        )
        self._due.append((q, key, weights.float() * self.n_head_scale))

    def _choose(self, _layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        """Runs as the attention layer is called. A drafter's later passes skip `forward`, and keep the last choice."""
        if self._due:
            _select(*self._due.pop(), inputs[1], self.k_cache.prefix)


@torch.library.custom_op("kv_hal::vllm_select", mutates_args=["latent"])
@eager_break_during_capture  # type: ignore[untyped-decorator]
def _select(q: torch.Tensor, key: torch.Tensor, weights: torch.Tensor, latent: torch.Tensor, name: str) -> None:
    """It only claims to change `latent`, attention's input, so that a compiler runs it before attention."""
    batch: Batch | None
    keys: IndexCache
    batch, keys, kv_cache, _slots = get_attention_context(name)
    if batch is not None:  # a warm-up has no cache yet
        keys.impl.select(batch, kv_cache, q, key, weights)
