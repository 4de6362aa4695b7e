"""Every family that the reader knows, against what transformers' own model attends over and caches."""

import copy

import pytest
import transformers

from hal.models import read_model
from hal.models._families import KNOWN
from tests.models.tracing import trace

QUICK = ("llama", "gemma4_text", "deepseek_v3", "qwen3_next", "deepseek_v32")
LAYERS = 8
# What a family's defaults lack to make a model that runs, or to make one with attention.
NEEDS = {
    **{family: {"is_decoder": True} for family in ("bert", "bert-generation", "electra", "ernie", "roc_bert")},
    "bamba": {"attn_layer_indices": [1, 5]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * (LAYERS // 2)},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 64,
        "indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 1,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * (LAYERS // 2)},
}  # fmt: skip
# Each is tried whether or not the family reads it, as a stray key must not be believed. Windows outlast the trace.
HEADS, WIDTH = {"num_key_value_heads": 2}, {"head_dim": 96}
WINDOW = {"sliding_window": 101, "use_sliding_window": True, "max_window_layers": 3}
TYPES = WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2)}
YARN = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale_all_dim": 0.7}}
SWITCHES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {"multi_query": False, "scale_attn_weights": False},
    "falcon": {"multi_query": False},
    "gemma3_text": {"query_pre_attn_scalar": 168},
    "gemma4_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 1},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * (LAYERS // 2)},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * (LAYERS // 2)},
    "lfm2": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "falcon_h1": {"mamba_d_ssm": None, "mamba_d_head": "auto", "mamba_n_groups": 2},
    "ergo": {"global_attention_scale": 0.3},
}
# tests/hf runs these two, and compares the plan with what the engine allocates.
TRACED = KNOWN - {"deepseek_v4", "jetmoe"}


def compare(family, changes):
    """False if the family's own model cannot run with these changes."""
    settings = copy.deepcopy({"num_hidden_layers": LAYERS} | NEEDS.get(family, {}) | changes)
    try:
        config = transformers.CONFIG_MAPPING[family](**settings)
        calls, cached, state_bytes = trace(config)
    except Exception:
        if not changes:
            raise
        return False
    model = read_model(config, dtype="float32")
    if cached or not calls:
        assert model.bytes_per_token == 4 * sum(cached or ()) * (2 if family == "diffllama" else 1)
    assert read_model(config, dtype="bfloat16").state_bytes_per_sequence == state_bytes
    if calls and not model._beyond_spec:
        owners = calls[: len(calls) - getattr(config, "num_kv_shared_layers", 0)]
        attending = [(layer.cache, layer.attention) for layer in model.layers if not layer.is_indexer]
        for call, (spec, attention) in zip(owners, attending, strict=True):
            if spec.latent_dim is None:
                assert call["kv"] == (spec.num_kv_heads, spec.head_dim, spec.value_dim)
            found = attention.num_heads, attention.window or attention.chunk, attention.softcap, attention.sinks
            assert (call["heads"], call["window"], call["softcap"], call["sinks"]) == found
            if family != "opt":  # it scales q before the call
                assert call["scale"] == pytest.approx(attention.scale or spec.head_dim**-0.5)
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in sorted(TRACED)]
)
def test_specs_equal_what_the_model_does(family):
    compare(family, {})
    if not compare(family, HEADS | WIDTH | WINDOW):
        for change in (HEADS, WIDTH, WINDOW):
            compare(family, change)
    compare(family, TYPES)
    if hasattr(transformers.CONFIG_MAPPING[family], "kv_lora_rank"):
        compare(family, YARN)
    if family in SWITCHES:
        assert compare(family, SWITCHES[family])
