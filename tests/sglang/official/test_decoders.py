import importlib
from unittest import mock

import pytest
import torch
from sglang.srt.models import lfm2, llama4
from sglang.srt.models.registry import ModelRegistry

import hal
from tests.sglang.official.engines import (
    GEMMA,
    MLA,
    NEW_TOKENS,
    WINDOWS,
    Calls,
    assert_follows,
    chunks_and_a_hit,
    generate,
    in_engine,
    random_prompts,
    save_tiny,
)

# The window's pool is so small that its slots are reused, and differ from those of the other pool.
OWN_POOL = {"swa_full_tokens_ratio": 0.25}
PAGES_OF_5 = {"page_size": 5, "chunked_prefill_size": 30, "max_total_tokens": 1000}
CASES = {
    "mixed steps in pages of 5": ("llama", {}, PAGES_OF_5 | {"enable_mixed_chunk": True}),
    "window and softcap": ("gemma2", GEMMA, OWN_POOL),
    "window in the one pool": ("gemma2", GEMMA, {"page_size": 16, "disable_hybrid_swa_memory": True}),
    "sinks": ("gpt_oss", WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2}, OWN_POOL | {"page_size": 16}),
    "mla": ("deepseek_v2", MLA, {}),
    "a scale that is set late": ("granite", {"attention_multiplier": 0.3}, {"model_impl": "transformers"}),
}


def assert_served(folder, monkeypatch, family, config, options, attending=2, storing=2):
    """`attending` and `storing` are numbers of layers."""
    model, calls = save_tiny(folder, family, **config), Calls(monkeypatch)

    def job(engine):
        results, before = chunks_and_a_hit(engine), calls()
        return results, generate(engine, [[200, 201, 202]]), calls() - before

    results, single, counted = in_engine(folder, job, **options)
    assert_follows(model, results + single)
    assert results[-1][1]["meta_info"]["cached_tokens"] >= 64
    # For a new prompt, MLA's one store is that of its expanded rows. The model itself stores the latent ones.
    assert counted == {"attend": attending * NEW_TOKENS, "store": storing * NEW_TOKENS}


@pytest.mark.parametrize("case", CASES)
def test_greedy_tokens_are_those_of_transformers(tmp_path, monkeypatch, case):
    assert_served(tmp_path, monkeypatch, *CASES[case])


def test_chunked_attention(tmp_path, monkeypatch):
    monkeypatch.setattr(llama4, "_is_npu", True)  # only there does it take the rotation's result
    monkeypatch.setattr("hal.sglang._layers.cpu_has_amx_support", lambda: True)
    config = {"attention_chunk_size": 32, "interleave_moe_layer_step": 9, "intermediate_size_mlp": 64}
    assert_served(tmp_path, monkeypatch, "llama4_text", config | {"head_dim": 32, "use_qk_norm": False}, {})


def test_layers_that_share_a_cache(tmp_path, monkeypatch):
    with mock.patch.object(torch.ops, "sgl_kernel"):  # the module names native operators as it is imported
        gemma4 = importlib.import_module("sglang.srt.models.gemma4_causal")
    monkeypatch.setattr(gemma4, "_is_cpu", False)
    monkeypatch.setitem(ModelRegistry.models, "Gemma4ForCausalLM", gemma4.Gemma4ForCausalLM)
    config = WINDOWS | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": WINDOWS["layer_types"] * 2,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 8,
    }
    assert_served(tmp_path, monkeypatch, "gemma4_text", config, {}, attending=4)


def convolve(x, weight, bias, *, query_start_loc, cache_indices, has_initial_state, conv_states, activation):
    """Stands in for SGLang's short convolution. x: [channels, tokens]."""
    outputs = []
    sequences = x.split(query_start_loc.diff().tolist(), dim=1)
    for new, slot, resumes in zip(sequences, cache_indices, has_initial_state, strict=True):
        tokens = torch.cat((conv_states[slot] * resumes, new), dim=1)
        conv_states[slot] = tokens[:, new.shape[1] :]
        outputs.append(torch.conv1d(tokens, weight[:, None], bias, groups=len(weight)))
    return torch.cat(outputs, dim=1)


def convolve_one(x, states, weight, bias, *, activation, conv_state_indices):
    starts = torch.arange(len(x) + 1)
    batch = {"query_start_loc": starts, "cache_indices": conv_state_indices, "has_initial_state": [True] * len(x)}
    return convolve(x.T, weight, bias, conv_states=states, activation=activation, **batch).T


def test_a_recurrent_hybrid(tmp_path, monkeypatch):
    monkeypatch.setattr(lfm2, "causal_conv1d_fn", convolve)
    monkeypatch.setattr(lfm2, "causal_conv1d_update", convolve_one)
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float32")
    with mock.patch.object(torch.ops, "sgl_kernel"):
        importlib.import_module("sglang.srt.layers.attention.linear.gdn_backend")
    model, calls = save_tiny(tmp_path, "lfm2", layer_types=["conv", "full_attention"]), Calls(monkeypatch)
    results = in_engine(tmp_path, lambda engine: generate(engine, random_prompts(40, 3)), disable_radix_cache=True)
    assert_follows(model, results)
    assert calls()["attend"] >= NEW_TOKENS


def test_another_backend_and_layout(tmp_path, monkeypatch):
    monkeypatch.setenv("HAL_BACKEND", "reference")
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    model, calls = save_tiny(tmp_path, "llama"), Calls(monkeypatch)
    assert_follows(model, in_engine(tmp_path, chunks_and_a_hit, page_size=16))
    assert not calls()


def test_an_emulated_gpu(tmp_path, monkeypatch):
    emulated = type(hal.get_backend("rocm", require_device=False)).emulator("gfx942")
    emulated.proves_kernels = False
    monkeypatch.setattr(hal, "get_backend", lambda device: emulated)
    model, calls = save_tiny(tmp_path, "gemma2", **GEMMA), Calls(monkeypatch)
    assert_follows(model, in_engine(tmp_path, lambda engine: generate(engine, random_prompts(40, 3), 3), **OWN_POOL))
    assert not calls()
