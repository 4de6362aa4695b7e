"""vLLM's `Attention` layers: decoders, encoders and cross-attention."""

import dataclasses
from collections.abc import Callable

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention as Layer
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer, AttentionType

import hal
from hal.vllm._batch import Batch, plan_kind
from hal.vllm._cache import BorrowedCache
from hal.vllm._formats import in_format
from hal.vllm._ranges import key_ranges
from hal.vllm._support import chosen_backend, refuse_options, require, unpaged_spec


class Attention(AttentionImpl):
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
        sinks: torch.Tensor | None = None,
        **options: object,
    ) -> None:
        refuse_options(**options)
        # vLLM reads these.
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name

        self._backend = chosen_backend()
        self._attn_type = attn_type
        self._is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        dtype = torch.get_default_dtype()  # the model's, while vLLM builds it
        self._dtype = dtype
        self._sinks = sinks
        self._slopes = None
        if alibi_slopes is not None:
            self._slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=self._backend.device)

        # Each step takes one of three masks.
        self._causal = hal.AttentionSpec(
            num_heads=num_heads,
            scale=scale,
            window=sliding_window,
            softcap=logits_soft_cap or None,
            sinks=sinks is not None,
            alibi=alibi_slopes is not None,
            dtype=dtype,
        )
        unmasked = dataclasses.replace(self._causal, causal=False, window=None)
        self._ranged = dataclasses.replace(unmasked, key_ranges=True)
        band = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self._two_sided = dataclasses.replace(unmasked, band=band)

    def prepare(self, layer: Layer, block_size: int, config: VllmConfig) -> None:
        self._window_cuts_spans: bool = layer.mm_prefix_clamp_sliding_window
        self._sees_images: bool = layer.use_mm_prefix and config.model_config.is_mm_prefix_lm
        self._spec = unpaged_spec(self.num_kv_heads, self.head_size, layer.head_size_v, self._dtype)
        if not self._is_encoder:
            # Rows that another layer wrote must be read with that layer's scales.
            layers = config.compilation_config.static_forward_context
            writer: AttentionLayer = layers[layer.kv_sharing_target_layer_name or layer.layer_name]
            paged = in_format(dataclasses.replace(self._spec, block_size=block_size), self.kv_cache_dtype)
            self.cache = BorrowedCache(layer.layer_name, paged, config, writer._k_scale, writer._v_scale)  # noqa: SLF001
            self._spec = self.cache.spec
        for attention in self._possible_masks(layer, config):
            require(layer.layer_name, self._spec, attention)
        self._kind = plan_kind(self._spec, self._causal, self._sees_images, self._window_cuts_spans)

    def _possible_masks(self, layer: Layer, config: VllmConfig) -> list[hal.AttentionSpec]:
        if self._attn_type != AttentionType.DECODER:
            return [self._two_sided]
        masks = [self._causal]
        if config.attention_config.use_non_causal or isinstance(layer, PrefillPrefixLMAttention):
            masks.append(self._two_sided)
        if self._sees_images or config.diffusion_config is not None:
            masks.append(self._ranged)
        return masks

    def forward(
        self,
        layer: Layer,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> torch.Tensor:
        """query, output: [tokens, heads, dim]. key, value: [tokens, kv_heads, dim]. All may be padded."""
        batch = attn_metadata
        if batch is None:  # a warm-up, before there is a cache
            return output.zero_()
        if self._is_encoder:
            assert key is not None and value is not None
            run = batch.uncached.get(self._kind) or self._plan_uncached(batch)
            run(query, key, value, out=output, padded=True, sinks=self._sinks, alibi_slopes=self._slopes)
            return output
        plan = batch.plans.get(self._kind) or self._plan(batch)
        cache, padded, write = self.cache.over(kv_cache), query.shape[0] != batch.tokens, None
        # Cross-attention has keys only in a request's first step.
        if key is not None and value is not None and layer.kv_sharing_target_layer_name is None:
            if key.shape[0] == batch.slot_mapping.shape[0]:
                write = key, value, batch.slot_mapping
            else:
                self.cache.write(kv_cache, key, value, batch.slot_mapping, key.shape[0])
        plan.run(query, cache, write=write, out=output, padded=padded, sinks=self._sinks, alibi_slopes=self._slopes)
        return output

    def do_kv_cache_update(
        self, layer: Layer, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        """vLLM's drafters call this to store keys without attending."""
        self.cache.write(kv_cache, key, value, slot_mapping, key.shape[0])

    def _plan(self, batch: Batch) -> hal.Plan:
        attention, ranges = self._mask(batch)
        plan = batch.plans[self._kind] = self._backend.plan(self._spec, attention, batch.paged(key_ranges=ranges))
        return plan

    def _plan_uncached(self, batch: Batch) -> Callable[..., object]:
        attention, ranges = self._mask(batch)
        meta = hal.ForwardMeta.contiguous(batch.q_lens(), batch.q_lens(), key_ranges=ranges)
        run = batch.uncached[self._kind] = self._backend.plan_uncached(self._spec, attention, meta).run
        return run

    def _mask(self, batch: Batch) -> tuple[hal.AttentionSpec, torch.Tensor | None]:
        """This step's rules, and its key ranges if it needs any."""
        common, window = batch.common, self._causal.window
        causal = False if self._is_encoder else common.causal
        spans = batch.open_spans() if self._sees_images else {}
        if isinstance(causal, torch.Tensor):
            causal = causal.cpu()
        elif not spans:
            return self._causal if causal else self._two_sided, None
        kv_lens = batch.q_lens() if self._is_encoder else batch.kv_lens
        return self._ranged, key_ranges(batch.q_lens(), kv_lens, causal, window, spans, self._window_cuts_spans)
