"""Every causal model that transformers has is right or refused."""

import contextlib
import warnings

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hal
import hal.hf
from tests.hf.tiny import EXPERTS, MLA, SIZES, own_tokens, prompts_of

SHRUNK = {
    **SIZES, **EXPERTS, "num_hidden_layers": 4, "sliding_window": 9, "num_experts": 4, "n_routed_experts": 4,
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "n_group": 1, "topk_group": 1,
    "vocab_size_per_layer_input": 211, "num_kv_shared_layers": 0, "ffn_dim": 64, "word_embed_proj_dim": 64,
    "intermediate_size_mlp": 64, "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "is_decoder": True,
}  # fmt: skip


def shrunk_model(family):
    default = transformers.AutoConfig.for_model(family)
    sizes = {**SHRUNK, **MLA} if getattr(default, "kv_lora_rank", None) else SHRUNK
    known = {*vars(default), *default.attribute_map}
    config = type(default)(**{name: size for name, size in sizes.items() if name in known})
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 2e7:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


@pytest.mark.full
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_it_is_right_or_refused(family):
    prompts = prompts_of(45, 3, 20)
    with warnings.catch_warnings(action="ignore"):
        try:
            model = shrunk_model(family)
            right = own_tokens(model, prompts, 6)
        except Exception as error:
            pytest.skip(f"no tiny model: {type(error).__name__}")
        with contextlib.suppress(hal.UnsupportedError):
            assert hal.hf.generate(model, prompts, 6, max_batch_tokens=17) == right
