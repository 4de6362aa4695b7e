"""The transformers families whose caches are known, and how each departs from the common reading.

tests/models/test_families.py compares each of them with transformers' own model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from hal._core import values
from hal._core.arithmetic import round_up
from hal._core.errors import UnsupportedError
from hal.models._view import View


@dataclass
class Indexer:
    """It keeps a key of this width for each `tokens_per_key` tokens, and chooses `top_k` of them."""

    width: int
    heads: int
    top_k: int | None
    tokens_per_key: int = 1
    in_float32: bool = False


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
    attentions: int = 1
    """How many times it attends, each time over values of its own."""
    indexer: Indexer | None = None
    tokens_per_row: int | None = None
    """If it also attends over compressed rows, how many tokens each of those stands for."""
    tails: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By name, the tokens and the width of each unfinished group that it keeps."""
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


def _jetmoe(_: View, layer: Facts) -> None:
    """Its query heads take the KV heads in turn, and not in runs, so each needs a copy."""
    layer.kv_heads = layer.heads


def _encoder(config: View, _: Facts) -> None:
    if not config.get("is_decoder"):
        raise UnsupportedError("is_decoder is not set, so the model is an encoder, and keeps no cache.")


def _dots(_: View, layer: Facts) -> None:
    if layer.indexer is not None:
        layer.indexer.in_float32 = True


def _deepseek_v4(config: View, layer: Facts) -> None:
    """A row is both key and value. An unfinished group has a candidate and a gate for each token."""
    layer.kv_heads, layer.latent_dim, layer.scale, layer.sinks = 1, layer.head_dim, layer.head_dim**-0.5, True
    if (kind := config.get("layer_types")[layer.index]) == "sliding_attention":
        return
    ratio = layer.tokens_per_row = values.integer(f"compress_rates' {kind}", config.get("compress_rates").get(kind))
    layer.tails = {"compressor_tail": (ratio, 2 * layer.head_dim)}
    if kind == "compressed_sparse_attention":  # each group overlaps the one before
        width, heads, top_k = map(config.size, ("index_head_dim", "index_n_heads", "index_topk"))
        layer.indexer = Indexer(width, heads, top_k, ratio)
        layer.tails = {"compressor_tail": (2 * ratio, 4 * layer.head_dim), "tail": (2 * ratio, 4 * width)}


def _qwen4(config: View, layer: Facts) -> None:
    """An unfinished group has each token's key and its rotation. Attention always sees that group."""
    keys = "indexer_head_dim", "indexer_n_heads", "indexer_budget", "indexer_compress_ratio"
    width, heads, budget, ratio = map(config.size, keys)
    share = values.positive("partial_rotary_factor", config.get("rope_parameters").get("partial_rotary_factor", 1.0))
    layer.indexer, layer.top_k = Indexer(width, heads, budget // ratio, ratio), budget + ratio - 1
    layer.tails, layer.beyond_spec = {"tail": (ratio, width + 2 * round_up(int(layer.head_dim * share), 2))}, None


def _glm5_next(config: View, layer: Facts) -> None:
    """An unfinished group has each token's key and gate."""
    ratio, budget = config.size("index_kpool"), config.size("index_topk")
    layer.top_k = budget + (ratio - 1) * bool(config.get("index_kpool_always_select_tail"))
    if layer.indexer is not None:
        layer.indexer.tokens_per_key, layer.indexer.top_k = ratio, budget // ratio
        layer.tails = {"tail": (ratio, 2 * layer.indexer.width)}


_ENCODERS = "bert", "bert-generation", "electra", "ernie", "roc_bert"
ADJUSTMENTS: dict[str, Adjustment] = {
    **dict.fromkeys(_ENCODERS, _encoder),
    **dict.fromkeys(("gemma3n_text", "gemma4_text", "gemma4_unified_text", "gpt_neo"), _sets(scale=1.0)),
    **dict.fromkeys(("gpt_oss", "flint", "granite_swa", "granitemoe_swa", "hy_v4", "hy_v4_vl_text"), _sets(sinks=True)),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), _gpt2),
    **dict.fromkeys(("zamba", "zamba2"), _zamba),
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"), _qwen4),
    "bloom": _sets(alibi=True),
    "dbrx": _dbrx,
    "deepseek_v4": _deepseek_v4,
    "diffllama": _sets(attentions=2),
    "doge": _sets(beyond_spec="a mask that depends on the values"),
    "dots3_note_text": _dots,
    "falcon": _falcon,
    "glm5_next_text": _glm5_next,
    "inkling_text": _inkling,
    "jetmoe": _jetmoe,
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
    axk2 deepseek_v32 glm_moe_dsa hrm_text mllama_text_model
"""
RECURRENT = frozenset({"mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"})
KNOWN = frozenset(_COMMON.split()) | ADJUSTMENTS.keys() | RECURRENT

# Their code takes a head's width from hidden_size, whatever the file's head_dim says.
IGNORE_HEAD_DIM = frozenset(
    {"biogpt", "bloom", "codegen", "ctrl", "gpt2", "gpt_bigcode", "gpt_neo", "gptj", "mpt", "opt", "xglm"}
).union(_ENCODERS)
