import copy
import dataclasses

import pytest
import torch
import transformers

import hal
import hal.hf
import hal.models
from hal.hf._inspect import inspect_model
from hal.hf._inspect.runner import ModelRunner
from tests.hf.tiny import FAMILIES, on_kv_hal, own_logits, own_tokens, prompts_of, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_equal_transformers_own(family):
    model, prompts = tiny_model(family), prompts_of(1, 40, 7, 17)
    right = own_tokens(model, prompts, 10)
    assert hal.hf.generate(model, prompts, max_new_tokens=10, max_batch_tokens=13, block_size=4) == right
    assert hal.hf.generate(model, prompts, max_new_tokens=10, backend="reference") == right


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_give_the_models_logits(family, dtype):
    model, (prompt,) = tiny_model(family, initializer_range=0.08).to(dtype), prompts_of(30)
    engine = hal.hf.Engine(model, memory="1MiB")
    engine.cache.add(0, prompt)
    ours, theirs = engine.forward({0: prompt}, every_token=True), model(torch.tensor([prompt])).logits[0].float()
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 0.03


@pytest.mark.full
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model_gives_its_own_tokens(name):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        if "SmolLM2" not in name:
            raise
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(["The capital of France is", "Once upon a time, " * 30, "def add(a, b):"])["input_ids"]
    assert hal.hf.generate(model, prompts, max_new_tokens=16, max_batch_tokens=50) == own_tokens(model, prompts, 16)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_mla_caches_the_latent_alone(family):
    key, value = hal.hf.Engine(tiny_model(family), memory="1MiB").cache.get_kv_buffer(0)
    assert value is None
    assert key.shape[-1] == 32 + 8


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_layers_that_read_an_earlier_layers_keys_store_none(family):
    model, prompts = tiny_model(family), prompts_of(40, 3)
    engine = hal.hf.Engine(model, max_batch_tokens=13)
    assert engine.generate(prompts, 6) == own_tokens(model, prompts, 6)
    assert len(engine.cache.layers) == 2
    written = []
    engine.cache.add("a", [1])
    engine.forward({"a": [1]}, after_layer=written.append)
    assert written == [0, 1]


def test_the_model_is_left_as_it_was_found():
    model = tiny_model("deepseek_v3", attention_dropout=0.5).train()
    model.set_attn_implementation("sdpa")
    model.model.norm.eval()

    def state():
        modules = [
            (type(module), module.training, sorted(vars(module)), len(module._forward_hooks))
            for module in model.modules()
        ]
        return modules, copy.deepcopy(vars(model.config))

    before = state()
    tokens = hal.hf.generate(model, prompts_of(9), max_new_tokens=4)
    assert state() == before
    assert tokens == own_tokens(model.eval(), prompts_of(9), 4)


def test_a_model_that_never_calls_the_interface_is_refused():
    config = transformers.BloomConfig(vocab_size=211, hidden_size=32, n_layer=1, n_head=4)
    with pytest.raises(hal.UnsupportedError, match="cannot run this BloomForCausalLM"):
        hal.hf.Engine(transformers.BloomForCausalLM(config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_outside_attention_is_refused_however_faint(dtype):
    model = tiny_model("llama").to(dtype)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + 1e-9 * out.cumsum(1))
    with pytest.raises(hal.UnsupportedError, match="outside attention"):
        hal.hf.Engine(model)


def test_chunked_attention_runs_past_its_first_chunk():
    model, prompts = tiny_model("llama4_text"), prompts_of(40, 3, 11)
    assert hal.hf.generate(model, prompts, 15, max_batch_tokens=17, block_size=4) == own_tokens(model, prompts, 15)


def test_a_backend_without_chunks_runs_the_first_chunk_only():
    backend = type(hal.get_backend("reference"))()
    backend.capabilities = dataclasses.replace(backend.capabilities, chunk=False)
    model = tiny_model("llama4_text", attention_chunk_size=24)
    engine = hal.hf.Engine(model, backend=backend)
    assert engine.generate(prompts_of(18, 3), 7) == own_tokens(model, prompts_of(18, 3), 7)
    with pytest.raises(hal.UnsupportedError, match="at most 24"):
        engine.generate(prompts_of(18), 8)


def test_a_scale_taken_from_the_length_of_the_cache_follows_each_sequence():
    model, prompts = tiny_model("llama4_text", floor_scale=8, attn_scale=2.0), prompts_of(40, 3, 20)
    assert hal.hf.generate(model, prompts, 8, max_batch_tokens=17) == own_tokens(model, prompts, 8)


def test_a_scale_taken_from_the_batch_and_not_the_position_is_refused():
    model = tiny_model("llama")
    projection = model.model.layers[0].self_attn.q_proj
    projection.register_forward_hook(lambda _, __, q: q * torch.arange(1, q.shape[1] + 1)[:, None])
    with pytest.raises(hal.UnsupportedError, match="position_ids"):
        hal.hf.Engine(model)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt2", {}, "position embeddings"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
    ],
)
def test_a_sequence_past_the_models_limit_is_refused_at_once(family, changes, cause):
    model = tiny_model(family, max_position_embeddings=32, **changes)
    engine = hal.hf.Engine(model)
    assert engine.generate(prompts_of(30), 3) == own_tokens(model, prompts_of(30), 3)
    with pytest.raises(hal.UnsupportedError, match=cause):
        engine.stream(prompts_of(30), 4)


def test_an_option_that_only_the_models_own_attention_knows_is_refused(monkeypatch):
    module = transformers.models.llama.modeling_llama
    plain = module.eager_attention_forward
    monkeypatch.setattr(module, "eager_attention_forward", lambda m, q, *a, **k: plain(m, q.clamp(-30, 30), *a, **k))
    with pytest.raises(hal.UnsupportedError, match="does more than its arguments say"):
        hal.hf.Engine(tiny_model("llama"))


def test_a_window_far_wider_than_any_trial_is_read_from_the_mask():
    model = tiny_model("phimoe", sliding_window=200)
    assert hal.hf.generate(model, prompts_of(300), 5) == own_tokens(model, prompts_of(300), 5)


def test_a_window_that_is_switched_off_is_full_attention():
    model = tiny_model("qwen2_moe", use_sliding_window=False, layer_types=None)
    assert hal.hf.generate(model, prompts_of(40), 5) == own_tokens(model, prompts_of(40), 5)


def test_a_window_that_only_the_models_cache_has_is_not_passed():
    with pytest.raises(hal.UnsupportedError, match="at most 20: beyond that, its own cache drops keys"):
        hal.hf.generate(tiny_model("llama", sliding_window=20), prompts_of(40), 5)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma4_text", "deepseek_v3", "qwen3_next"])
def test_running_a_model_finds_what_its_config_states(family):
    model = tiny_model(family)
    found, read = inspect_model(ModelRunner(model)).specs, hal.models.read_model(model.config, dtype="float32")
    assert found.bytes_per_token == read.bytes_per_token
    assert found.state_bytes_per_sequence == read.state_bytes_per_sequence
    assert [(cache, each.window, each.sinks) for cache, each in found.specs] == [
        (cache, each.window, each.sinks) for cache, each in read.specs
    ]


def test_a_hook_may_run_another_model_on_kv_hal():
    model, other, prompts, seen = tiny_model("llama"), on_kv_hal(tiny_model("qwen3")), prompts_of(9, 4), []
    right = own_tokens(model, prompts, 2)
    with model.model.norm.register_forward_hook(lambda *_: seen.append(own_logits(other, prompts[0]))):
        assert hal.hf.generate(model, prompts, 2) == right
    torch.testing.assert_close(seen[-1], own_logits(other, prompts[0]))
