"""Tiny random models, with weights large enough that a fault in attention changes their tokens."""

import random

import torch
import transformers

SIZES = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED_WINDOW = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MLA = {
    "num_key_value_heads": 4, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24,
    "head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1,
}  # fmt: skip
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "rope_theta": 1e4,
    "mscale_all_dim": 1.0,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 9},
    "gemma2": {**MIXED_WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": MIXED_WINDOW,
    "gpt_oss": {**MIXED_WINDOW, **EXPERTS, "rope_parameters": YARN},
    "deepseek_v2": {**MLA, "q_lora_rank": None},
    "deepseek_v3": {**MLA, "q_lora_rank": 24, "rope_parameters": YARN},
    # These two state their window in the mask alone.
    "phimoe": {**EXPERTS, "sliding_window": 9},
    "qwen2_moe": {**MIXED_WINDOW, "use_sliding_window": True, "num_experts": 4, "num_experts_per_tok": 2,
                  "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
}  # fmt: skip


def tiny_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES.get(family, {}), **changes})
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def prompts_of(*lengths, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(3, 200), k=length) for length in lengths]


def own_tokens(model, prompts, count, **options):
    outputs = (
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
        for ids in (torch.tensor([prompt]) for prompt in prompts)
    )
    return [output[0, len(prompt) :].tolist() for output, prompt in zip(outputs, prompts, strict=True)]


def own_logits(model, prompt):
    with torch.no_grad():
        return model(torch.tensor([prompt])).logits[0]
