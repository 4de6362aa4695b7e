import pytest
import torch
from torch._dynamo.utils import counters
from transformers.models.bloom import modeling_bloom
from vllm.config import CompilationMode, VllmConfig

import hal
from hal.vllm._batch import Builder
from hal.vllm._cache import BorrowedCache
from tests.vllm.official.engines import (
    MLA,
    NEW_TOKENS,
    assert_follows,
    generate,
    random_prompts,
    runner_of,
    save_tiny,
    started,
)

MIXED_LAYERS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
SHORT = [pytest.mark.every_release]
FAMILIES = {
    "window and softcap": ("gemma2", MIXED_LAYERS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}),
    "sinks": ("granite_swa", MIXED_LAYERS),
    "alibi": ("bloom", {"head_dim": None}),
    "shared layers": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "sliding_window": 24,
            "layer_types": MIXED_LAYERS["layer_types"] * 2,
            "global_head_dim": 64,
            "vocab_size_per_layer_input": 256,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "chunks": (
        "llama4_text",
        {"attention_chunk_size": 32, "interleave_moe_layer_step": 9, "intermediate_size_mlp": 64},
    ),
    "mla": ("deepseek_v2", MLA),
}


def assert_serves(llm, model):
    """Prompts are cut into chunks and batched with decoding, and then one resumes from a cached prefix."""
    prompts = random_prompts(70, 5, 41, 17, 1)
    results = [*generate(llm, prompts), *generate(llm, [prompts[0] + prompts[1]])]
    assert results[-1].num_cached_tokens == 64
    for result in results:
        assert_follows(model, result)


@pytest.mark.parametrize("feature", [pytest.param(x, marks=SHORT * (x in ("shared layers", "mla"))) for x in FAMILIES])
def test_greedy_tokens_are_those_of_transformers(tmp_path, calls, monkeypatch, feature):
    monkeypatch.setattr(modeling_bloom, "bloom_gelu_forward", torch.nn.functional.gelu)  # vLLM's is the exact one
    family, config = FAMILIES[feature]
    model = save_tiny(tmp_path, family, **config)
    with started(tmp_path, max_num_batched_tokens=32) as llm:
        assert_serves(llm, model)
        before = calls()
        generate(llm, random_prompts(9))
    layers, shared = model.config.num_hidden_layers, config.get("num_kv_shared_layers", 0)
    expanded = layers if feature == "mla" else 0  # a new prompt's expanded rows are copied into blocks
    assert calls() - before == {"attend": layers * NEW_TOKENS, "store": (layers - shared) * NEW_TOKENS + expanded}


def test_another_backend_and_layout(tmp_path, calls, monkeypatch):
    monkeypatch.setenv("HAL_BACKEND", "reference")
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "NHD")
    model = save_tiny(tmp_path, "llama")
    with started(tmp_path, max_num_batched_tokens=32) as llm:
        assert_serves(llm, model)
    assert not calls()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled(tmp_path, calls, compiler):
    compilation = {"mode": CompilationMode.DYNAMO_TRACE_ONCE, "backend": compiler, "custom_ops": ["none"]}
    model = save_tiny(tmp_path, "llama")
    graphs = counters["stats"]["unique_graphs"]
    with started(tmp_path, max_num_batched_tokens=32, enforce_eager=False, compilation_config=compilation) as llm:
        assert counters["stats"]["unique_graphs"] > graphs
        assert_serves(llm, model)
    assert calls()["attend"] == calls()["store"] > 0


@pytest.mark.every_release
def test_the_tokens_of_an_image_see_each_other(tmp_path, calls, monkeypatch):
    """Image processors need torchvision, so the span is put where vLLM's runner would put it.

    Gemma-4 keeps some layers causal, in one way or the other.
    """
    first, last, build, kept_causal = 3, 11, Builder.build, None

    def build_with_image(self, common_prefix_len, common_attn_metadata):
        batch = build(self, 0, common_attn_metadata.replace(mm_req_doc_ranges={0: [(first, last)]}))
        if kept_causal == "by its metadata":
            batch.mm_prefix_range = None
        return batch

    monkeypatch.setattr(Builder, "build", build_with_image)
    model = save_tiny(tmp_path, "llama")
    with started(tmp_path, enable_prefix_caching=False) as llm:
        config = runner_of(llm).vllm_config
        for kept_causal in (None, "by its layer", "by its metadata"):
            with monkeypatch.context() as patch:
                patch.setattr(type(config.model_config), "is_mm_prefix_lm", property(lambda _: True))
                for layer in config.compilation_config.static_forward_context.values():
                    layer.use_mm_prefix = kept_causal != "by its layer"
                    layer.impl.prepare(layer, config.cache_config.block_size, config)
            [result] = generate(llm, random_prompts(20))
            mask = torch.full((20 + NEW_TOKENS - 1,) * 2, -torch.inf).triu(1)
            if not kept_causal:
                mask[first : last + 1, first : last + 1] = 0
            assert_follows(model, result, attention_mask=mask[None, None])


def test_a_cache_that_grows_in_place(calls):
    """On a GPU, vLLM settles its cache's size after the warm-up."""
    spec, memory = hal.CacheSpec(num_kv_heads=1, head_dim=32, dtype="float32"), torch.zeros(8, 1, 16, 64)
    cache = BorrowedCache("a layer", spec, VllmConfig())
    assert [len(cache.over(memory[:blocks]).key) for blocks in (2, 8, 4)] == [2, 8, 4]
