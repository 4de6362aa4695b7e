"""Tiny random models, with weights large enough that a fault in attention changes their tokens."""

import copy
import random

import torch
import transformers

import hal
from hal.models import read_model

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
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8,
}  # fmt: skip
INDEXER = {**MLA, "q_lora_rank": 24, "index_topk": 8, "index_head_dim": 16, "index_n_heads": 32}
HYBRID = {
    "qwen3_next": {**DELTA_NET, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                   "shared_expert_intermediate_size": 32},
    "qwen3_5_text": DELTA_NET,
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "num_hidden_layers": 3,
                   "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {**MAMBA2, "mamba_d_ssm": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 8},
    "bamba": {**MAMBA2, "attn_layer_indices": [1]},
}  # fmt: skip
COMPRESSED = {
    "num_hidden_layers": 3, "num_key_value_heads": 1, "sliding_window": 9, "q_lora_rank": 24, "o_groups": 2,
    "layer_types": ["compressed_sparse_attention", "sliding_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 10}, "o_lora_rank": 16,
    "index_topk": 3, "index_head_dim": 8, "index_n_heads": 32, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32, "partial_rotary_factor": 0.25, "hc_sinkhorn_iters": 2,
}  # fmt: skip
SPARSE = {
    "deepseek_v32": INDEXER,
    "glm_moe_dsa": {**INDEXER, "indexer_types": ["full", "shared"]},
    "qwen4_text": {**DELTA_NET, "indexer_budget": 8, "indexer_n_heads": 32, "indexer_head_dim": 16, "hc_lowrank": 8},
    "deepseek_v4": COMPRESSED,
}
OTHERS = {
    "llama4_text": {**EXPERTS, "attention_chunk_size": 12, "intermediate_size_mlp": 64, "no_rope_layers": [1, 0]},
    "gemma4_text": {
        "num_hidden_layers": 6, "num_kv_shared_layers": 4, "layer_types": MIXED_WINDOW["layer_types"] * 3,
        "vocab_size_per_layer_input": 211, "hidden_size_per_layer_input": 8, "global_head_dim": 16,
        "sliding_window": 11,
    },
}  # fmt: skip
OTHERS["gemma3n_text"] = OTHERS["gemma4_text"]


def tiny_model(family, **changes):
    torch.manual_seed(0)
    sizes = {**SIZES, **(FAMILIES | HYBRID | SPARSE | OTHERS).get(family, {}), **changes}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes))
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


def assert_the_plan_is_what_it_allocates(model, engine):
    plan, stats = read_model(model.config, dtype=model.dtype), engine.cache.stats()
    specs = [(layer.cache, layer.attention) for layer in plan.layers]
    engine.cache.add("planned", [1])
    for tokens in (1, 100, 5000):
        planned = hal.KVCache.memory_for(specs, [tokens], token_fields=plan.token_fields, states=plan.states)
        assert planned == engine.cache.blocks_needed("planned", tokens) * stats.block_bytes


def on_kv_hal(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("kv_hal")
    return twin


def padded(prompts):
    ids = torch.tensor([[0] * (max(map(len, prompts)) - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": ids.ne(0).long()}


def generated(model, batch, **options):
    torch.manual_seed(0)
    return model.generate(**batch, max_new_tokens=8, **options).tolist()


def _several(**options):
    return lambda: (padded(prompts_of(30, 5, 19)), options)


DECODING = {
    "beams": _several(num_beams=3, num_return_sequences=2),
    "sampling": _several(do_sample=True, top_p=0.9, num_return_sequences=2),
    "penalties": _several(repetition_penalty=1.5, no_repeat_ngram_size=2),
    "prefill in chunks": _several(prefill_chunk_size=7),
    "prompt lookup": lambda: (padded([list(range(3, 200)) * 2]), {"prompt_lookup_num_tokens": 9}),
    "assisted": lambda: (padded(prompts_of(30)), {"assistant_model": tiny_model("qwen3")}),
}
"""Each gives a batch, and options for `generate`."""
