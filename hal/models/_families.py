"""The transformers families whose caches are known, and how each departs from the common reading.

tests/models/test_families.py compares each of them with transformers' own model.
"""

from collections.abc import Callable
from dataclasses import dataclass

from hal._core import values
from hal._core.errors import UnsupportedError
from hal.models._view import View


@dataclass
class Facts:
    """One attention layer, before it is split over ranks."""

    index: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    latent_dim: int | None = None
    window: int | None = None
    chunk: int | None = None
    top_k: int | None = None
    indexer_dim: int | None = None
    """The width of the key that a sparse attention's indexer keeps for each token."""
    indexer_in_float32: bool = False
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    beyond_spec: str | None = None
    """What its attention does that an AttentionSpec cannot describe, in words for the user."""


Adjustment = Callable[[View, Facts], None]


def _sets(**fields: object) -> Adjustment:
    return lambda _, layer: vars(layer).update(fields)


def _falcon(config: View, layer: Facts) -> None:
    if config.get("new_decoder_architecture"):
        layer.kv_heads = config.size("num_kv_heads")
    elif config.get("multi_query"):
        layer.kv_heads = 1


def _gpt2(config: View, layer: Facts) -> None:
    if config.option("multi_query"):
        layer.kv_heads = 1
    if not config.get("scale_attn_weights"):
        layer.scale = 1.0
    if config.option("scale_attn_by_inverse_layer_idx"):
        layer.scale = (layer.scale or layer.head_dim**-0.5) / (layer.index + 1)


def _mpt(config: View, layer: Facts) -> None:
    attention = config.get("attn_config")
    if attention.attn_type != "multihead_attention" or getattr(attention, "sliding_window_size", -1) != -1:
        raise UnsupportedError("This MPT's attn_config needs its own code, so its cache is not known.")
    layer.alibi, layer.scale = bool(attention.alibi), attention.softmax_scale


def _dbrx(config: View, layer: Facts) -> None:
    layer.kv_heads = values.integer("kv_n_heads", config.get("attn_config").kv_n_heads)


def _zamba(config: View, layer: Facts) -> None:
    layer.head_dim = config.size("attention_head_dim")
    layer.scale = (layer.head_dim / 2) ** -0.5


def _mimo(_: View, layer: Facts) -> None:
    if layer.window is not None:
        layer.kv_heads, layer.sinks = 2 * layer.kv_heads, True


def _laguna(config: View, layer: Facts) -> None:
    heads = config.listed("num_attention_heads_per_layer", config.size("num_hidden_layers"))
    layer.heads = values.integer("num_attention_heads_per_layer", heads[layer.index])


def _inkling(config: View, layer: Facts) -> None:
    if layer.window is not None:
        layer.heads, layer.kv_heads = config.size("swa_num_attention_heads"), config.size("swa_num_key_value_heads")
        layer.head_dim = config.size("swa_head_dim")
    layer.beyond_spec = "a learnt relative bias"


def _mistral_large(config: View, layer: Facts) -> None:
    if layer.latent_dim and not config.listed("no_rope_layers", config.size("num_hidden_layers"))[layer.index]:
        layer.head_dim = layer.latent_dim


def _minimax(config: View, layer: Facts) -> None:
    if config.get("sliding_window") is not None:
        layer.window = config.size("sliding_window", most=values.INT32_MAX)


ADJUSTMENTS: dict[str, Adjustment] = {
    **dict.fromkeys(("gemma3n_text", "gemma4_text", "gemma4_unified_text", "gpt_neo"), _sets(scale=1.0)),
    **dict.fromkeys(("gpt_oss", "flint", "granite_swa", "granitemoe_swa", "hy_v4"), _sets(sinks=True)),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), _gpt2),
    **dict.fromkeys(("zamba", "zamba2"), _zamba),
    "bloom": _sets(alibi=True),
    "dbrx": _dbrx,
    "diffllama": _sets(beyond_spec="the difference of two attentions"),
    "doge": _sets(beyond_spec="a mask that depends on the values"),
    "dots3_note_text": _sets(indexer_in_float32=True),
    "falcon": _falcon,
    "inkling_text": _inkling,
    "laguna": _laguna,
    "mimo_v2_flash": _mimo,
    "minimax": _minimax,
    "mistral_large4_text": _mistral_large,
    "mpt": _mpt,
}

_COMMON = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 bailing_hybrid bamba beam biogpt bitnet codegen cohere cohere2
    cohere2_moe cosmos3_edge_text ctrl cwm deepseek_v2 deepseek_v3 dots1 emu3_text_model ergo ernie4_5 ernie4_5_moe
    ernie4_5_vl_moe_text exaone exaone4 exaone_moe falcon_h1 flex_olmo gemma gemma2 gemma3_text glm glm4 glm4_moe
    glm4_moe_lite glm4v_moe_text glm4v_text glm_ocr_text gpt_neox gpt_neox_japanese gptj granite granite4_vision_text
    granite_docling_text granitemoe granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3
    hyperclovax internlm3 iquestcoder jais2 jamba kimi_linear kolibri1 lara_mini lfm2 lfm2_moe lfm3 llama llama4_text
    longcat_flash mellum minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral4
    mixtral modernbert-decoder molmo2_text molmo3_text muse_glimmer_text muse_spark_text nanochat nemotron nemotron_h
    olmo olmo2 olmo3 olmo_hybrid olmoe opt paddleocr_vl_text param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2
    qwen2_5_omni_text qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen3_vl_moe_text qwen3_vl_text recurrent_gemma sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm
    starcoder2 step3p5 vaultgemma xglm youtu zaya
    axk2 deepseek_v32 glm_moe_dsa
"""
RECURRENT = frozenset({"mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"})
KNOWN = frozenset(_COMMON.split()) | ADJUSTMENTS.keys() | RECURRENT

# Their code takes a head's width from hidden_size, whatever the file's head_dim says.
IGNORE_HEAD_DIM = frozenset(
    {"biogpt", "bloom", "codegen", "ctrl", "gpt2", "gpt_bigcode", "gpt_neo", "gptj", "mpt", "opt", "xglm"}
)
