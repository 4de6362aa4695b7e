import itertools
import json

import pytest
import torch

import hal
import hal.hf
from hal._cli import main
from hal.models import read_model
from tests.hf.tiny import MIXED_WINDOW, tiny_model
from tests.models.configs import CONFIGS, LLAMA


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, *arguments, status=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["plan", str(tmp_path), *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.mark.parametrize(("memory", "blocks"), [("1GiB", 512), ("40g", 20_480), ("40 GB", 19_073), ("1000", 0)])
def test_blocks_count_keys_and_values(plan, memory, blocks):
    report = plan(LLAMA, "--memory", memory, "--json")
    assert (report["bytes_per_token"], report["num_blocks"]) == (131_072, blocks)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8", "int4"])
@pytest.mark.parametrize("name", ["llama-3.1-8b", "deepseek-v2-lite", "gemma-4-26b-a4b"])
def test_the_estimate_is_what_allocation_takes(plan, name, dtype):
    report = plan(CONFIGS[name], "--memory", "8MiB", "--dtype", dtype, "--tp", 2, "--block-size", 8, "--json")
    specs, backend = read_model(CONFIGS[name], dtype=dtype, tp_size=2, block_size=8).specs, hal.get_backend("cpu")
    fits, over = (sum(backend.allocate(spec, report["num_blocks"] + n).nbytes for spec, _ in specs) for n in (0, 1))
    assert report["allocated_bytes"] == fits <= 8 << 20 < over


def test_the_pool_holds_as_many_sequences_as_planned(plan):
    report = plan(CONFIGS["gpt-oss-20b"], "--memory", "1GiB", "--context", 8192, "--json")
    assert (report["bytes_per_sequence"], report["bytes_per_sequence_ideal"]) == (402_653_184, 204_472_320)
    assert (report["sequences"], report["sequences_windows_freed"]) == (2, 5)
    cache = hal.KVCache(read_model(CONFIGS["gpt-oss-20b"]).specs, "1GiB")
    for request in range(5):
        cache.add(request, [])
        for count in [512] * 15 + [506]:
            cache.step({request: count}).commit()
    assert cache.stats().used_bytes == 5 * report["bytes_per_sequence_windows_freed"]


@pytest.mark.parametrize(
    ("name", "state_bytes", "sequences"),
    [("qwen3.5-35b-a3b", 64_880_640, 288), ("nemotron-3-nano", 49_364_992, 576), ("llama-3.1-8b", 0, 80)],
)
def test_sequences_allow_for_their_state(plan, name, state_bytes, sequences):
    report = plan(CONFIGS[name], "--memory", "40GiB", "--context", 4096, "--json")
    assert report["state_bytes_per_sequence"] == state_bytes
    assert report["sequences"] == report["sequences_windows_freed"] == sequences


def test_freed_chunks_are_counted(plan):
    report = plan(CONFIGS["llama-4-scout"], "--memory", "40GiB", "--context", 65536, "--json")
    assert report["bytes_per_sequence_ideal"] == (12 * 65536 + 36 * 8192) * 4096
    assert (report["sequences"], report["sequences_windows_freed"]) == (3, 9)


SMALL = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
MLA = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "num_key_value_heads": 4, "head_dim": 8}
KINDS = {
    "dense": SMALL | {"model_type": "llama"},
    "windowed": SMALL | {"model_type": "gpt_oss", "sliding_window": 24},
    "chunked": SMALL | {"model_type": "llama4_text", "attention_chunk_size": 32},
    "hybrid": SMALL | DELTA_NET | {"model_type": "qwen3_next"},
    "sparse": SMALL | MLA | {"model_type": "deepseek_v32", "index_head_dim": 16, "index_topk": 8},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_pool_holds_the_planned_sequences(plan, kind):
    """They all decode together up to the context's last token, and one more sequence does not fit."""
    planned = plan(KINDS[kind], "--memory", "600KiB", "--context", 96, "--json")["sequences_windows_freed"]
    model = read_model(KINDS[kind])

    def decode(sequences):
        cache = hal.KVCache(model.specs, "600KiB", token_fields=model.token_fields, states=model.states)
        for request in range(sequences):
            cache.add(request, [])
        for _ in range(96):
            with cache.step(dict.fromkeys(range(sequences), 1)) as step:
                for request, (layer, fields) in itertools.product(range(sequences), enumerate(model.states)):
                    step.set_state(layer, request, {x.name: torch.zeros(x.shape, dtype=x.dtype) for x in fields})
                step.commit()

    assert planned > 5
    decode(planned)
    with pytest.raises(hal.OutOfBlocksError):
        decode(planned + 1)


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_the_engine_takes_what_is_planned_where_layers_share_keys(plan, family):
    layers = {"num_hidden_layers": 6, "num_kv_shared_layers": 4, "layer_types": MIXED_WINDOW["layer_types"] * 3}
    sizes = {"vocab_size_per_layer_input": 211, "hidden_size_per_layer_input": 8, "global_head_dim": 32}
    model = tiny_model(family, **layers, **sizes, sliding_window=64)
    report = plan(model.config.to_dict(), "--dtype", "float32", "--context", 32, "--json")
    cache = hal.hf.Engine(model, memory="1MiB").cache
    cache.add("a", range(32))
    cache.step({"a": 32}).commit()
    assert len(cache.layers) == sum(len(kind["indices"]) for kind in report["layers"]) == 2
    assert cache.stats().used_bytes == report["bytes_per_sequence_windows_freed"]


def test_the_table_has_shapes_formats_and_both_counts(plan):
    text = " ".join(plan(CONFIGS["gpt-oss-20b"], "--memory", "40GiB", "--context", 8192).split())
    assert "(54613, 16, 8, 64)" in text
    assert "bfloat16 float8_e4m3fn int8 int4" in text
    assert "sequences that fit 106 213 200 379 with windows freed 209 419 394 745" in text


def test_a_model_without_attention(plan):
    assert plan({"model_type": "mamba"}, "--memory", "1g", "--json")["bytes_per_token"] == 0
    report = plan({"model_type": "mamba"}, "--memory", "1g", "--json")
    assert (report["state_bytes_per_sequence"], report["sequences"]) == (32 * 1536 * (4 * 2 + 16 * 4), 303)
    assert "Fixed-size state" in plan({"model_type": "mamba"})


@pytest.mark.parametrize(
    "arguments",
    [("--tp", 3), ("--tp", 0), ("--memory", "lots"), ("--context", 0), ("--block-size", 0), ("--dtype", "x")],
)
def test_bad_requests_exit_with_2_and_one_line(plan, arguments):
    (line,) = plan(LLAMA, *arguments, status=2).splitlines()
    assert arguments[0][2:] in line
