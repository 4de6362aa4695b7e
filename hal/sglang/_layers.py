"""A model's attention layers, each checked at start-up and described by kv-hal's specs."""

import dataclasses
import itertools
import sys
from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_memory, get_schedule
from sglang.srt.utils import cpu_has_amx_support

import hal
from hal.sglang._options import refusal

_ANOTHER_BACKEND = "HAL_BACKEND can name another of the backends that `hal backends` lists."
_LAYOUTS = {"nhd": "NHD", "hnd": "HND"}
# A layer's settings that change its result, with the one value of each that is served.
_PLAIN = {
    "is_cross_attention": False,
    "pos_encoding_mode": "NONE",
    "logit_capping_method": "tanh",
    "xai_temperature_len": -1,
    "window_anchor_at_start": False,
    "out_dtype": None,
}
# These call SGLang's kernels themselves, or need arguments or methods that only its own backends have.
_TIED = {
    "Ernie5_5MlaAttention",
    "Inkling2Attention",
    "InklingAttention",
    "NemotronDecisionRadixAttention",
    "UnlimitedOCRV2Attention",
}


def layers_of(runner: Any, backend: hal.Backend) -> dict[Any, "Layer"]:
    """Refuses the model unless every step of each `RadixAttention` in it can be served."""
    if runner.prefill_aware_swa:
        raise refusal("this model", "Its windows also keep the prompt.")
    layers: dict[Any, Layer] = {}
    writers: dict[int, Any] = {}
    for path, parent in runner.model.named_modules():
        _refuse_unseen_needs(parent, runner)
        sinks = any("sink" in name for name, _ in parent.named_parameters(recurse=False))
        # One of these dicts has the children. A model that SGLang takes from transformers keeps its layers in another.
        tables = (table for table in vars(parent).values() if isinstance(table, dict))
        for name, module in itertools.chain.from_iterable(table.items() for table in tables):
            if isinstance(module, RadixAttention) and module not in layers:
                layers[module] = Layer(f"{path}.{name}", module, sinks, writers, runner, backend)
    return layers


def _refuse_unseen_needs(module: Any, runner: Any) -> None:
    """These models would run without a feature that they need, or fail only at their first request."""
    classes = {kind.__name__ for kind in type(module).__mro__}
    if classes & _TIED:
        raise refusal("this model", f"Its {type(module).__name__} is tied to SGLang's own kernels.")
    if "BaiChuanAttention" in classes and module.position_embedding == "ALIBI":
        raise refusal("ALiBi", "SGLang does not pass this model's slopes to the backend.")
    if "IQuestQ1Attention" in classes and module.enable_sink_attention:
        raise refusal("this model", "It applies its sinks to the LSE of SGLang's own kernel.")
    if "Llama4Attention" in classes and runner.device == "cpu" and not cpu_has_amx_support():
        raise refusal("Llama-4 on this CPU", "Without its AMX operators, SGLang drops this model's rotary embedding.")
    images = classes & {"Gemma3ForConditionalGeneration", "Gemma4ForConditionalGeneration"}
    if images and runner.model_config.is_multimodal:
        raise refusal(
            "this model's images",
            "Their tokens see each other, which SGLang tells only to its own backends.",
            "Text is served if you pass --language-model-only.",
        )


class Layer:
    """One `RadixAttention`, and its share of SGLang's cache."""

    def __init__(
        self, name: str, module: Any, sinks: bool, writers: dict[int, Any], runner: Any, backend: hal.Backend
    ) -> None:
        """`writers` has the first module of each layer id. Later ones read its rows, and so need its scales."""
        for setting, plain in _PLAIN.items():
            if (value := getattr(module, setting)) != plain:
                raise refusal(f"{name}, which has {setting}={value!r}")
        self._backend, self._router, self._id = backend, runner.token_to_kv_pool.layer_router, module.layer_id
        self.in_window_pool: bool = self._router.plays(self._id, IdSpaceKind.SLIDING_WINDOW)
        self.attention = _attention(name, module, sinks, runner)
        pool = self._router.layer(self._id).view
        self.spec = _cache_spec(name, pool, runner.page_size)
        self.expanded: bool = bool(self.spec.latent_dim) and module.qk_head_dim != self.spec.head_dim
        """Whether this is MLA's second module, which is given whole keys and values that are in no cache."""
        if self.expanded:
            self.spec = hal.CacheSpec(
                num_kv_heads=module.tp_k_head_num,
                head_dim=module.qk_head_dim,
                value_head_dim=module.v_head_dim,
                block_size=(backend.capabilities.block_sizes or (16,))[0],
                dtype=runner.dtype,
            )
        else:
            if reasons := backend.unsupported(self.spec, self.attention):
                raise refusal(name, *reasons, _ANOTHER_BACKEND)
            self._writer, self._wrapped_for = writers.setdefault(self._id, module), tuple[object, ...]()
            self.cache()
        self.kind = sys.intern(repr((self.spec, self.attention, self.in_window_pool, self.expanded)))
        """Equal for layers that share a plan. Specs are slow to hash for every layer of a step."""

    def cache(self) -> hal.LayerCache:
        """Waits if the layer is being loaded from the host. It is wrapped again if its memory or scales changed."""
        stored, writer = self._router.read(self._id), self._writer
        key = stored.key()
        state = key.data_ptr(), key.shape[0], writer.k_scale_float, writer.v_scale_float
        if state != self._wrapped_for:
            value = None if self.spec.latent_dim else stored.value()
            scales = {"k_scale": writer.k_scale, "v_scale": None if value is None else writer.v_scale}
            given = {name: float(scale) for name, scale in scales.items() if scale is not None and self.spec.scale_kind}
            self._cache, self._wrapped_for = self._backend.wrap(self.spec, key, value, **given), state
        return self._cache


def _attention(name: str, module: Any, sinks: bool, runner: Any) -> hal.AttentionSpec:
    causal = module.attn_type == AttentionType.DECODER
    if not causal and not (get_memory().disable_radix_cache and get_schedule().chunked_prefill_size <= 0):
        raise refusal(
            f"{name} on a part of a prompt",
            "Its tokens see later ones too. Pass --disable-radix-cache --chunked-prefill-size -1.",
        )
    # SGLang counts the keys beside the query's own.
    reach = module.sliding_window_size if module.sliding_window_size >= 0 else None
    chunk = runner.attention_chunk_size if module.use_irope else None
    if chunk and reach is not None:
        raise refusal(f"{name}, which has both a window and chunks")
    attention = hal.AttentionSpec(
        num_heads=module.tp_q_head_num,
        scale=module.scaling,
        causal=causal,
        chunk=chunk,
        softcap=module.logit_cap or None,
        sinks=sinks,
        dtype=runner.dtype,
    )
    if reach is None:
        return attention
    if causal:
        return dataclasses.replace(attention, window=reach + 1)
    return dataclasses.replace(attention, band=(reach, reach))


def _cache_spec(name: str, pool: Any, page_size: int) -> hal.CacheSpec:
    """Subclasses of the two pools keep scales or an indexer's keys beside the rows, or order them otherwise."""
    dtype: torch.dtype = pool.dtype
    if type(pool) is MLATokenToKVPool and not pool.use_dsa:
        return hal.CacheSpec.mla(
            latent_dim=pool.kv_lora_rank,
            rope_dim=pool.qk_rope_head_dim,
            block_size=page_size,
            dtype=dtype,
            layout="NHD",
        )
    if type(pool) is not MHATokenToKVPool or pool.is_quantized_kv_cache:
        raise refusal(f"{name} in SGLang's {type(pool).__name__}", "That holds more than dense keys and values.")
    if pool.kv_cache_layout not in _LAYOUTS:
        raise refusal(f"a cache in the layout {pool.kv_cache_layout}", f"It takes {' and '.join(_LAYOUTS)}.")
    return hal.CacheSpec(
        num_kv_heads=pool.head_num,
        head_dim=pool.head_dim,
        value_head_dim=pool.v_head_dim,
        block_size=page_size,
        dtype=dtype,
        layout=_LAYOUTS[pool.kv_cache_layout],
    )
