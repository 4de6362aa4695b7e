"""DeepSeek-V3.2's sparse attention, against transformers as it is."""

import dataclasses

import pytest
import transformers
from torch._dynamo.utils import counters
from vllm.config import CompilationMode

import hal
from hal._backend.plan import BasePlan
from tests.vllm.official.engines import (
    MLA,
    NEW_TOKENS,
    assert_follows,
    connected,
    generate,
    hits,
    random_prompts,
    save_tiny,
    started,
)
from tests.vllm.official.test_decoders import assert_serves
from tests.vllm.official.test_formats import TOLERANCE, RoundingCache, assert_holds_what_is_planned

pytestmark = pytest.mark.usefixtures("calls")

# With few heads, many keys would tie at a score of 0, and transformers has no rule for ties.
SPARSE = MLA | {"index_topk": 8, "index_n_heads": 16, "index_head_dim": 32}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """For these models vLLM replaces transformers' config class, and sets a variable that switches compiling off."""
    monkeypatch.setattr(transformers.CONFIG_MAPPING, "_extra_content", {})
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "")
    monkeypatch.delenv("VLLM_USE_BREAKABLE_CUDAGRAPH")


@pytest.fixture
def selects(monkeypatch):
    """The number of queries in each call of `select`."""
    seen, select = [], BasePlan.select

    def counted(plan, q, *rest):
        seen.append(len(q))
        return select(plan, q, *rest)

    monkeypatch.setattr(BasePlan, "select", counted)
    return seen


@pytest.mark.every_release
def test_greedy_tokens_are_those_of_transformers(tmp_path, capsys, monkeypatch, selects):
    model = save_tiny(tmp_path, "deepseek_v32", **SPARSE)
    with started(tmp_path, max_num_batched_tokens=32) as llm:
        assert_holds_what_is_planned(llm, tmp_path, capsys)
        assert_serves(llm, model)
        selects.clear()
        generate(llm, random_prompts(40))
        assert selects == [32, 32, 8, 8] + [1, 1] * (NEW_TOKENS - 1)

        select = BasePlan.select
        monkeypatch.setattr(BasePlan, "select", lambda plan, q, keys, weights: select(plan, q, keys, weights.abs()))
        [misled] = generate(llm, random_prompts(30))
    with pytest.raises(AssertionError):
        assert_follows(model, misled)


def test_compiled_with_layers_that_share_a_choice(tmp_path, selects, monkeypatch):
    """GLM's second layer has no indexer."""
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")  # or vLLM would not compile these models
    kinds = {"num_hidden_layers": 3, "first_k_dense_replace": 3, "index_topk_pattern": "FSF"}
    model = save_tiny(tmp_path, "glm_moe_dsa", **SPARSE | kinds, indexer_rope_interleave=True)
    compilation = {"mode": CompilationMode.DYNAMO_TRACE_ONCE, "backend": "aot_eager", "custom_ops": ["none"]}
    graphs = counters["stats"]["unique_graphs"]
    with started(tmp_path, enforce_eager=False, compilation_config=compilation) as llm:
        assert counters["stats"]["unique_graphs"] > graphs
        selects.clear()
        results = generate(llm, random_prompts(40, 20))
    assert len(selects) == 2 * NEW_TOKENS
    for result in results:
        assert_follows(model, result)


def test_fp8_ds_mla(tmp_path, capsys):
    wide = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
    model = save_tiny(tmp_path, "deepseek_v32", **SPARSE | wide)
    with started(tmp_path, kv_cache_dtype="fp8_ds_mla", max_num_batched_tokens=32) as llm:
        assert_holds_what_is_planned(llm, tmp_path, capsys, dtype="fp8_ds_mla")
        for result in generate(llm, random_prompts(41, 3)):
            cache = RoundingCache(latent=True, config=model.config, dtype="fp8_ds_mla")
            assert_follows(model, result, TOLERANCE, past_key_values=cache)


def test_the_connector_carries_the_index_keys(tmp_path):
    model, [prompt] = save_tiny(tmp_path, "deepseek_v32", **SPARSE), random_prompts(70)
    for hit in (0, 64):
        with connected(tmp_path) as llm:
            assert hits(llm, model, prompt) == [hit]


def test_what_cannot_be_served(tmp_path, monkeypatch):
    def assert_refused(reason, **options):
        with pytest.raises(hal.UnsupportedError, match=reason), started(tmp_path, **options):
            pass

    save_tiny(tmp_path, "deepseek_v32", **SPARSE)
    assert_refused("indexer_kv_dtype fp8", attention_config={"indexer_kv_dtype": "fp8"})

    backend = hal.get_backend("cpu")
    backend.capabilities = dataclasses.replace(backend.capabilities, select=False)
    monkeypatch.setattr("hal.vllm._support._backend_on", lambda device, name: backend)
    assert_refused("cpu does not support choosing keys")

    from vllm.model_executor.models.deepseek_v2 import Indexer

    build, another = Indexer.__init__, type("Another", (Indexer,), {})

    def build_another(indexer, *arguments, **options):
        build(indexer, *arguments, **options)
        indexer.__class__ = another

    monkeypatch.setattr(Indexer, "__init__", build_another)
    assert_refused("the indexer .*Another")


def test_deepseek_v4_is_refused_before_its_weights_are_read(tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 1, "n_routed_experts": 8}
    config = transformers.DeepseekV4Config(**sizes, moe_intermediate_size=64, architectures=["DeepseekV4ForCausalLM"])
    config.save_pretrained(tmp_path)
    options = {"skip_tokenizer_init": True, "dtype": "bfloat16"}
    with pytest.raises(hal.UnsupportedError, match="ties that layer"), started(tmp_path, **options):
        pass
