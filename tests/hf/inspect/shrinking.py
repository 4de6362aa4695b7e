"""A tiny random model of any causal family."""

import copy

import torch
import transformers

from tests.hf.tiny import COMPRESSED, EXPERTS, HYBRID, MLA, SIZES

SHRUNK = {
    **SIZES, **EXPERTS, "num_hidden_layers": 4, "sliding_window": 9, "num_experts": 4, "n_routed_experts": 4,
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "n_group": 1, "topk_group": 1,
    "vocab_size_per_layer_input": 211, "num_kv_shared_layers": 0, "ffn_dim": 64, "word_embed_proj_dim": 64,
    "intermediate_size_mlp": 64, "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "is_decoder": True,
    "attention_chunk_size": 12, "num_experts_per_token": 2, "num_expert_group": 1, "n_shared_experts": 1,
    "unpadded_vocab_size": 211, "shared_intermediate_size": 32, "shared_experts_intermediate_size": 32,
    "decoder_layers": 4, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "depth": 1, "num_heads": 4,
    # Recurrent layers.
    "linear_head_dim": 8, "linear_num_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    # Indexers. With few heads, many of their scores are exactly 0, and which of those are chosen is arbitrary.
    "index_topk": 8, "index_head_dim": 16, "index_n_heads": 32, "indexer_budget": 8, "indexer_n_heads": 32,
}  # fmt: skip
MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
OWN_SIZES = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v4": COMPRESSED,
    "falcon_h1": {"mamba_d_ssm": 128},
    "glm5_next_text": {"qk_rope_head_dim": 0, "index_kpool": 4},
    "hy_v4_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "granitemoehybrid": MIXED,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": MIXED,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "nemotron_h": HYBRID["nemotron_h"],
    "dots3_note_text": {
        "head_dim": 24, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_q_lora_rank": 24,
        "swa_kv_lora_rank": 32, "swa_head_dim": 24, "swa_qk_nope_head_dim": 16, "swa_v_head_dim": 24,
    },
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * 4, "adapter_in_dim": 64, "adapter_out_dim": 64},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_output_size": 64},
    "kolibri1_1": {"num_hidden_layers": 5, "index_num_heads": 2, "index_pool_size": 32, "index_compression": 4,
                   "index_num_local_tokens": 2, "index_num_sink_tokens": 1, "mlp_only_intermediate_size": 64},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 4},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "mamba_dt_rank": 8},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "chunk_size": 8},
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip


def shrunk_config(default):
    stated = vars(default)
    sizes = dict(SHRUNK)
    if stated.get("kv_lora_rank"):
        sizes |= MLA | {"q_lora_rank": stated.get("q_lora_rank") and 24}
    known = {*stated, *default.attribute_map}
    sizes = {name: size for name, size in sizes.items() if name in known} | OWN_SIZES.get(default.model_type, {})
    for name in ("text_config", "vision_config", "audio_config"):
        if isinstance(stated.get(name), transformers.PreTrainedConfig):
            sizes[name] = shrunk_config(stated[name])
    return type(default)(**copy.deepcopy(sizes))


def shrunk_model(family):
    config = shrunk_config(transformers.AutoConfig.for_model(family))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 2e7:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model
