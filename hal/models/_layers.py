"""What each layer of a decoder attends over."""

import math
from collections.abc import Sequence

from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal.models._families import ADJUSTMENTS, IGNORE_HEAD_DIM, RECURRENT, Facts, Indexer
from hal.models._source import MOST_LAYERS
from hal.models._view import View

FULL, SLIDING, CHUNKED, INDEXED = "full_attention", "sliding_attention", "chunked_attention", "indexed_attention"
STATE, SHARED, CROSS = "state", "shared", "cross"
_KINDS = {
    **dict.fromkeys((FULL, "attention", "global"), frozenset({FULL})),
    **dict.fromkeys(
        (SLIDING, "local", "compressed_sparse_attention", "heavily_compressed_attention"), frozenset({SLIDING})
    ),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent"), frozenset({STATE})),
    **dict.fromkeys(("mlp", "moe"), frozenset[str]()),
    **dict.fromkeys((INDEXED, "deepseek_sparse_attention"), frozenset({INDEXED})),
    CHUNKED: frozenset({CHUNKED}),
    "hybrid": frozenset({FULL, STATE}),
    "hybrid_sliding": frozenset({SLIDING, STATE}),
}


def layer_kinds(config: View) -> list[frozenset[str]]:
    """For each layer, the kind of attention that it has, if any, and whether it has state of a fixed size."""
    if config.option("add_cross_attention"):
        raise UnsupportedError(
            "add_cross_attention is set. A cross-attention cache grows with the input, and is not counted."
        )
    if config.option("use_bidirectional_attention") in (True, "all"):
        raise UnsupportedError("use_bidirectional_attention is set, so the model is an encoder, and keeps no cache.")
    count = config.size("num_hidden_layers", most=MOST_LAYERS)
    names = _layer_names(config, count)
    for index, name in enumerate(names):
        if not isinstance(name, str) or name not in _KINDS:
            raise UnsupportedError(
                f"Layer {index} is of type {values.show(name)}, whose state is not known and would go uncounted. "
                "Write this model's CacheSpec by hand."
            )
    shared = config.size("num_kv_shared_layers", 0, count - 1) if config.option("num_kv_shared_layers") else 0
    reuses = [index >= count - shared for index in range(count)]
    if config.option("kv_sharing_modes") is not None:
        modes = config.listed("kv_sharing_modes", count)
        if unknown := [mode for mode in modes if mode not in (None, "store", "reuse")]:
            raise UnsupportedError(
                f"Layer {modes.index(unknown[0])} shares a part of another's cache ({values.show(unknown[0])}), which "
                "cannot be sized. Write this model's CacheSpec by hand."
            )
        reuses = [mode == "reuse" for mode in modes]
    kinds = [frozenset({SHARED}) if reuse else _KINDS[name] for name, reuse in zip(names, reuses, strict=True)]
    crossing = set(config.option("cross_attention_layers") or ())
    return [frozenset({CROSS}) if index in crossing else kind for index, kind in enumerate(kinds)]


def _layer_names(config: View, count: int) -> Sequence[str]:
    if config.family in RECURRENT:
        return ["recurrent"] * count
    if config.family == "recurrent_gemma":
        return [SLIDING if name == "attention" else name for name in config.listed("layers_block_type", count)]
    for key in ("layer_types", "layers_block_type", "attention_layers"):
        if config.option(key) is not None:
            return config.listed(key, count)
    windowed = config.option("sliding_window") is not None and config.get("use_sliding_window") is not False
    return [SLIDING if windowed else FULL] * count


def layer_facts(config: View, index: int, kinds: frozenset[str]) -> Facts:
    heads = config.size("num_attention_heads")
    layer = _latent(config, index, heads) if config.option("kv_lora_rank") is not None else _plain(config, index, heads)
    if SLIDING in kinds:
        key = "window_size" if config.family == "gpt_neo" else "sliding_window"
        layer.window = config.size(key, most=values.INT32_MAX)
    if CHUNKED in kinds:
        layer.chunk = config.size("attention_chunk_size", most=values.INT32_MAX)
    if INDEXED in kinds:
        _add_indexer(config, layer)
    layer.softcap = config.option("attn_logit_softcapping")
    layer.alibi = bool(config.option("alibi"))
    if config.family in ADJUSTMENTS:
        ADJUSTMENTS[config.family](config, layer)
    if layer.heads % layer.kv_heads:
        raise HalError(
            f"num_attention_heads ({layer.heads}) is no multiple of num_key_value_heads ({layer.kv_heads}) "
            f"in layer {index}. Mend the config."
        )
    return layer


def _add_indexer(config: View, layer: Facts) -> None:
    if config.option("index_topk") is not None:
        layer.top_k = config.size("index_topk")
    else:
        layer.beyond_spec = "an indexer that chooses blocks of keys for each head"
    listed = config.option("indexer_types") is not None
    # A "shared" layer attends to the keys that an earlier layer's indexer chose.
    shared = listed and config.listed("indexer_types", config.size("num_hidden_layers"))[layer.index] == "shared"
    if config.declares("index_head_dim") and not shared:
        layer.indexer = Indexer(config.size("index_head_dim"), config.size("index_n_heads"), layer.top_k)


def _plain(config: View, index: int, heads: int) -> Facts:
    stated = config.get("head_dim") is not None and config.family not in IGNORE_HEAD_DIM
    layer = Facts(index, heads, heads, config.size("head_dim") if stated else config.width_of_a_head())
    if config.option("num_key_value_heads") is not None:
        layer.kv_heads = config.size("num_key_value_heads")
    if config.option("v_head_dim") not in (None, layer.head_dim):
        layer.value_dim = config.size("v_head_dim")
    if (scalar := config.option("query_pre_attn_scalar")) is not None:
        layer.scale = values.positive("query_pre_attn_scalar", scalar) ** -0.5
    if (multiplier := config.option("attention_multiplier")) is not None:
        layer.scale = values.real("attention_multiplier", multiplier)
    return layer


def _latent(config: View, index: int, heads: int) -> Facts:
    latent, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim", least=0)
    scale = (config.size("qk_nope_head_dim") + rope) ** -0.5
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    values.instance("rope_scaling", scaling, dict)
    if scaling.get("rope_type", scaling.get("type", "default")) != "default" and scaling.get("mscale_all_dim"):
        stretch = math.log(max(1.0, values.positive("rope_scaling's factor", scaling.get("factor"))))
        scale *= (1 + 0.1 * values.real("mscale_all_dim", scaling["mscale_all_dim"]) * stretch) ** 2
    return Facts(index, heads, 1, latent + rope, latent_dim=latent, scale=scale)
