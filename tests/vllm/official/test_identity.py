"""Engines share prompts exactly when they would compute the same keys."""

import copy
import functools
import json
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import vllm
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.rotary_embedding import Phi3LongRoPEScaledRotaryEmbedding
from vllm.model_executor.models.llama4 import Llama4Attention

from hal.vllm._connector import identity as naming
from hal.vllm._connector.identity import Identity
from hal.vllm._connector.scheduler import Job, Jobs
from hal.vllm._connector.settings import engine_settings
from hal.vllm._connector.weights import Weights
from tests.vllm.official.engines import (
    OPTIONS,
    connected,
    flush,
    generate,
    hits,
    random_prompts,
    records,
    runner_of,
    save_tiny,
)

PROMPT, OTHER = random_prompts(70, 70)
KEYS = "model.layers.0.self_attn.k_proj"

pytestmark = pytest.mark.usefixtures("calls")


@torch.no_grad()
def tuned(model, change):
    model = copy.deepcopy(model)
    model.get_submodule(KEYS).weight += change
    return model


def test_the_weights_that_were_loaded_are_what_counts(tmp_path):
    first = save_tiny(tmp_path, "llama")
    second = tuned(first, torch.randn(64, 64))
    shutil.copytree(tmp_path, tmp_path / "elsewhere")
    extra = {"prefix_store": tmp_path / "store", "model": "one text"}

    with connected(tmp_path, extra=extra) as llm:
        second.save_pretrained(tmp_path)
        assert hits(llm, first, PROMPT) == [0]
    with connected(tmp_path, extra=extra, load_format="dummy") as llm:
        assert [each.num_cached_tokens for each in generate(llm, [PROMPT, OTHER])] == [0, 0]
    assert len(records(tmp_path)) == 12
    with connected(tmp_path, extra=extra) as llm:
        assert hits(llm, second, PROMPT, OTHER) == [0, 0]

    (tmp_path / "elsewhere/model.safetensors").unlink()
    first.save_pretrained(tmp_path / "elsewhere", max_shard_size="50KB")
    unlike = {"max_model_len": 96, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**23, "seed": 5, "enable_lora": True}
    with connected(tmp_path / "elsewhere", extra=extra, **unlike) as llm:
        assert hits(llm, first, PROMPT, OTHER) == [64, 0]
        flush()
        before = records(tmp_path)

        weight = runner_of(llm).get_model().get_submodule("model.layers.0.self_attn.qkv_proj.base_layer").weight
        weight.data[128:192] = second.get_submodule(KEYS).weight.data
        assert hits(llm, second, PROMPT, PROMPT[::-1]) == [0, 0]
    assert records(tmp_path) == before


@pytest.mark.every_release
def test_pauses_and_reloads(tmp_path):
    first = save_tiny(tmp_path, "llama")
    second = tuned(first, torch.randn(64, 64))
    with connected(tmp_path) as llm:
        core = llm.llm_engine.engine_core.engine_core
        assert hits(llm, first, PROMPT) == [0]
        flush()
        core.pause_scheduler()
        core.resume_scheduler()
        assert hits(llm, first, PROMPT, OTHER) == [64, 0]
        flush()

        for model, expected in ((first, [64, 64]), (second, [0, 0])):
            llm.sleep(level=2)
            model.save_pretrained(tmp_path)
            llm.collective_rpc("reload_weights")
            llm.wake_up()
            assert hits(llm, model, PROMPT, OTHER) == expected
    assert len(records(tmp_path)) == 8


def test_only_steps_that_move_keys_read_the_weights(tmp_path, monkeypatch):
    model, reads = save_tiny(tmp_path, "llama"), []
    with connected(tmp_path, "kv_producer") as llm:
        monkeypatch.setattr(Weights, "changed", lambda weights: reads.append(weights))
        try:
            raise KeyError
        except KeyError:  # the caller's own exception is no failed step
            generate(llm, [PROMPT])
        assert len(reads) == 1
    with connected(tmp_path, "kv_consumer") as llm:
        assert (hits(llm, model, OTHER), len(reads)) == ([0], 1)
        assert (hits(llm, model, PROMPT), len(reads)) == ([64], 3)


def save_adapter(folder, model, seed, alpha=8):
    """Overwrites any files in place, and returns the model with the adapter merged in."""
    down, up = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(seed)) * 0.3
    tensors = {
        f"base_model.model.{KEYS}.lora_A.weight": down.clone(),
        f"base_model.model.{KEYS}.lora_B.weight": up.T.contiguous(),
    }
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors))
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": alpha, "target_modules": ["k_proj"]}))
    return tuned(model, up.T @ down * alpha / 8)


def test_the_adapters_that_were_loaded_are_what_counts(tmp_path):
    base = save_tiny(tmp_path, "llama")
    with connected(tmp_path, enable_lora=True, max_cpu_loras=8) as llm:

        def hit(model, number, folder, prompt=PROMPT, **options):
            request = LoRARequest("one name", number, str(tmp_path / folder), **options)
            [count] = hits(llm, model, prompt, lora_request=request)
            flush()
            return count

        assert hits(llm, base, PROMPT) == [0]
        old = save_adapter(tmp_path / "a", base, seed=1)
        llm.llm_engine.add_lora(LoRARequest("one name", 1, str(tmp_path / "a")))  # as the server does at start-up
        new = save_adapter(tmp_path / "a", base, seed=2)
        assert hit(save_adapter(tmp_path / "b", base, seed=2), 2, "b") == 0
        assert hit(old, 1, "a") == 0
        assert hit(save_adapter(tmp_path / "c", base, seed=1), 3, "c") == 64
        assert hit(save_adapter(tmp_path / "d", base, seed=1, alpha=16), 4, "d") == 0
        save_adapter(tmp_path / "c", base, seed=2)
        assert hit(old, 3, "c") == 64  # vLLM does not read it again

        before = records(tmp_path)
        assert hit(new, 5, "a", OTHER) == 0  # vLLM's own prefixes of that name and path may be of the old weights
        assert hit(new, 3, "c", load_inplace=True) == 0
        assert hit(new, 3, "c", OTHER) == 0
        assert records(tmp_path) == before
        assert hit(new, 2, "b") == 64


def test_a_model_that_pools_all_its_tokens(tmp_path):
    model = save_tiny(tmp_path, "llama")
    mean = model.model(torch.tensor([PROMPT])).last_hidden_state[0].mean(0).detach()
    with connected(tmp_path, runner="pooling", convert="embed", pooler_config={"pooling_type": "MEAN"}) as llm:
        for _ in range(2):
            [result] = llm.embed([PROMPT], use_tqdm=False)
            torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm(), atol=2e-5, rtol=0)
            flush()
            assert len(records(tmp_path)) == 4


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, "llama")
    return lambda **options: vllm.EngineArgs(str(folder), **OPTIONS | options).create_engine_config()


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 32, "gpu_memory_utilization": 0.3, "enable_prefix_caching": False, "cpu_offload_gb": 1},
        {"tensor_parallel_size": 2, "max_num_batched_tokens": 64, "scheduling_policy": "priority"},
        {"data_parallel_size": 2, "served_model_name": "other", "load_format": "safetensors", "max_model_len": 64},
        {"enforce_eager": False, "speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
)
def test_harmless_settings(configured, options):
    assert engine_settings(configured(**options)) == engine_settings(configured())


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": {"a_revision": 1}},
        {"additional_config": {"unheard_of": 1}},
        {"worker_cls": "mine.Worker"},
    ],
)
def test_other_settings(configured, options):
    assert engine_settings(configured(**options)) != engine_settings(configured())


def test_variables_and_quantisation(configured, monkeypatch):
    config = configured()
    seen = [engine_settings(config)]
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "4")
    monkeypatch.setenv("VLLM_SERVICE_HOST", "set by Kubernetes")
    assert engine_settings(config) == seen[0]
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "medium")
    seen.append(engine_settings(config))
    for ignored in ("q_proj", "k_proj"):
        config.model_config.quantization_config = {"ignore": [ignored]}
        seen.append(engine_settings(config))
        config.quant_config = SimpleNamespace(ignored={ignored}, owner=config.quant_config)
        seen.append(engine_settings(config))
    assert all(seen.count(each) == 1 for each in seen)


@pytest.mark.parametrize(("kind", "method"), [(AutoGPTQConfig, "gptq"), (AutoAWQConfig, "awq")])
def test_the_order_in_which_vllm_lists_quantised_layers(configured, tmp_path, kind, method):
    tensors = {f"{x}.qweight": torch.zeros(1, dtype=torch.int32) for x in "ab"} | {
        f"{x}.w": torch.ones(1) for x in "cd"
    }
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config, given = configured(), {"bits": 4, "group_size": 128, "desc_act": False, "sym": True, "zero_point": True}
    config.quant_config = kind.from_config(given | {"quant_method": method})
    config.quant_config.maybe_update_config(str(tmp_path))
    [layers] = [x for x in vars(config.quant_config).values() if isinstance(x, list) and len(x) == 2]
    before = engine_settings(config)
    layers.reverse()  # as another process may have it
    assert engine_settings(config) == before
    layers.pop()
    assert engine_settings(config) != before


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = torch.nn.Parameter(torch.randn(301, 64, generator=generator).bfloat16().T)
        self.register_buffer("scale", torch.tensor(1.0))

    def load_weights(self, weights):
        """Like a layer whose kernel keeps the weights to itself."""
        self.packed = dict(weights)


def identity(config, model, label=None, adapters=None):
    return Identity(config, SimpleNamespace(get_model=lambda: model, lora_manager=adapters), label)


@pytest.fixture
def group(monkeypatch):
    group = SimpleNamespace(world_size=1, rank_in_group=0, cpu_group=None)
    monkeypatch.setattr(naming, "get_tp_group", lambda: group)
    return group


def unbuilt(kind):
    torch.nn.Module.__init__(module := kind.__new__(kind))
    return module


def test_the_text_and_what_layers_work_out_only_separate(configured, group):
    config, models = configured(), [Model() for _ in range(4)]
    for index, model in enumerate(models):
        model.tuned, model.rotary = unbuilt(Llama4Attention), unbuilt(Phi3LongRoPEScaledRotaryEmbedding)
        model.tuned.attn_temperature_tuning, model.rotary.use_long_rope = index == 1, index == 2
    models[3].scale += 1
    names = [identity(config, model, label).model for model in models for label in (None, "v1", "v2")]
    assert len(set(names)) == 12
    assert identity(config, copy.deepcopy(models[0]), "v1").model == names[1]


def test_an_adapter_is_named_with_the_settings_that_apply_it(configured, group):
    def name(**options):
        adapter = SimpleNamespace(id=1, loras={"k": SimpleNamespace(lora_a=torch.ones(2))}, modules_to_save={})
        manager = SimpleNamespace(_load_adapter=lambda _: adapter, add_adapter=None, list_adapters=set)
        job = Job("a", PROMPT, 0, [], lora=LoRARequest("a", 1, "a"))
        named = identity(configured(enable_lora=True, **options), Model(), adapters=manager).named(Jobs([job]))
        return named.lookups[0].adapter

    assert name() == name(max_loras=2, max_lora_rank=32) != name(lora_target_modules=["o_proj"])


def test_weights_that_cannot_be_read_or_have_changed_on_another_rank(configured, group, monkeypatch):
    config, jobs, packed = configured(), Jobs(saves=[Job("a", PROMPT, 0, [])]), Model()
    packed.weight = torch.nn.Parameter(torch.empty(0))
    assert not identity(config, packed).named(jobs).saves[0].named

    def gather(by_rank, own, group, other=None):
        by_rank[:] = own, other or own

    alone = identity(config, Model())
    group.world_size = 2
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    rank = identity(config, Model())
    assert (rank.model, rank.holds(True, True)) == (alone.model, True)
    monkeypatch.setattr(torch.distributed, "all_gather_object", functools.partial(gather, other=["other weights"]))
    assert identity(config, Model()).model != alone.model
    monkeypatch.setattr(torch.distributed, "all_gather_object", functools.partial(gather, other=[None]))
    assert not rank.holds(True, False)


CHANGES = {
    "one bit": lambda model: model.weight.data.view(torch.int16)[3, 5].bitwise_xor_(1),
    "the last number": lambda model: model.weight.data[-1, -1].add_(1),
    "every sign": lambda model: model.weight.data.neg_(),
    "two rows swapped": lambda model: model.weight.data[:, :2].copy_(model.weight.data[:, :2].flip(1)),
    "a buffer": lambda model: model.scale.mul_(2),
    "a new parameter": lambda model: setattr(model, "weight", torch.nn.Parameter(model.weight * 2)),
    "a hook": lambda model: model.register_forward_hook(lambda *_: None),
    "another forward": lambda model: setattr(model, "forward", abs),
    "a kernel's own": lambda model: model.load_weights([("weight", torch.ones(1))]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_weights_is_noticed(change):
    model = Model()
    weights = Weights(model, rank=0)
    assert not weights.changed()
    CHANGES[change](model)
    assert weights.changed()
