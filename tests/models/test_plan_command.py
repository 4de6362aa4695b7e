import itertools
import json
from unittest import mock

import pytest
import torch

import hal
import hal.hf
from hal._cache import packing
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


@pytest.mark.parametrize(
    ("name", "dtype", "size"),
    [
        ("llama-3.1-8b", "nvfp4", 32 * 8 * 2 * (64 + 8)),
        ("llama-3.1-8b", "mxfp4", 32 * 8 * 2 * (64 + 4)),
        ("deepseek-v3", "nvfp4", 61 * (288 + 36)),
        ("deepseek-v3", "fp8_ds_mla", 61 * 656),
    ],
)
def test_the_scales_of_groups_are_counted(plan, name, dtype, size):
    assert plan(CONFIGS[name], "--dtype", dtype, "--json")["bytes_per_token"] == size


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
RATES = {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5}}
KINDS = {
    "dense": SMALL | {"model_type": "llama"},
    "windowed": SMALL | {"model_type": "gpt_oss", "sliding_window": 24},
    "chunked": SMALL | {"model_type": "llama4_text", "attention_chunk_size": 32},
    "hybrid": SMALL | DELTA_NET | {"model_type": "qwen3_next"},
    "mla": SMALL | MLA | {"model_type": "deepseek_v3"},
    "sparse": SMALL | MLA | {"model_type": "deepseek_v32", "index_head_dim": 16, "index_topk": 8},
    "compressed": SMALL | RATES | {"model_type": "deepseek_v4", "index_head_dim": 16, "sliding_window": 24},
}


def grow(model, memory, sequences, context, step_tokens=1):
    """Takes sequences together to the context's last token, in a real pool."""
    cache = hal.KVCache(model.specs, memory, "reference", token_fields=model.token_fields, states=model.states)
    for request in range(sequences):
        cache.add(request, [])
    for start in range(0, context, step_tokens):
        with cache.step(dict.fromkeys(range(sequences), min(step_tokens, context - start))) as step:
            for request, (layer, fields) in itertools.product(range(sequences), enumerate(model.states)):
                step.set_state(layer, request, {x.name: torch.zeros(x.shape, dtype=x.dtype) for x in fields})
            step.commit()


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_pool_holds_the_planned_sequences(plan, kind):
    planned = plan(KINDS[kind], "--memory", "600KiB", "--context", 96, "--json")["sequences_windows_freed"]
    assert planned > 5
    grow(read_model(KINDS[kind]), "600KiB", planned, 96)
    with pytest.raises(hal.OutOfBlocksError):
        grow(read_model(KINDS[kind]), "600KiB", planned + 1, 96)


@pytest.mark.parametrize(("tp", "dtype"), [(1, "bfloat16"), (2, "float8_e4m3fn"), (2, "int4")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_real_pool_needs_the_planned_memory_and_holds_the_longest_context(plan, kind, tp, dtype):
    model, flags = read_model(KINDS[kind], dtype=dtype, tp_size=tp), ("--tp", tp, "--dtype", dtype, "--json")
    memory = plan(KINDS[kind], "--sequences", 2, "--context", 50, *flags)["memory_needed_windows_freed"]
    longest = plan(KINDS[kind], "--sequences", 2, "--memory", memory, *flags)["longest_context_windows_freed"]
    fields = {"token_fields": model.token_fields, "states": model.states}
    admitted = [hal.KVCache.memory_for(model.specs, [n] * 2, 1, **fields) for n in (50, longest, longest + 1)]
    assert memory == admitted[0] == admitted[1] < admitted[2]
    grow(model, memory, 2, longest)
    with pytest.raises(hal.OutOfBlocksError):
        grow(model, memory - 1, 2, 50)
    if kind not in ("chunked", "compressed"):  # whose next token may free a block, on which admission does not count
        with pytest.raises(hal.OutOfBlocksError):
            grow(model, memory, 2, longest + 1)


@pytest.mark.parametrize("suffix", ["", "_windows_freed"])
@pytest.mark.parametrize("name", ["gemma-4-26b-a4b", "llama-4-scout", "deepseek-v2-lite", "nemotron-3-nano"])
def test_the_reverse_answers_are_the_edges_of_the_forward_one(plan, name, suffix):
    def ask(key, *flags):
        return plan(CONFIGS[name], "--tp", 2, "--dtype", "fp8", "--json", *flags)[key + suffix]

    memory = ask("memory_needed", "--sequences", 7, "--context", 10_001)
    assert [ask("sequences", "--memory", memory - n, "--context", 10_001) for n in (0, 1)] == [7, 6]
    longest = ask("longest_context", "--sequences", 7, "--memory", "9GiB")
    assert [ask("sequences", "--memory", "9GiB", "--context", longest + n) for n in (0, 1)] == [7, 6]


def test_longer_steps_need_room_beside_the_windows(plan):
    config, model = KINDS["windowed"], read_model(KINDS["windowed"])
    decode, prefill = (
        plan(config, "--sequences", 3, "--context", 200, "--step-tokens", n, "--json")["memory_needed_windows_freed"]
        for n in (1, 64)
    )
    assert prefill == hal.KVCache.memory_for(model.specs, [200] * 3, 64) > decode
    grow(model, prefill, 3, 200, step_tokens=64)
    with pytest.raises(hal.OutOfBlocksError):
        grow(model, decode, 3, 200, step_tokens=64)


ONLY_WINDOWS = SMALL | {"model_type": "mistral", "sliding_window": 32}


@pytest.mark.parametrize(
    ("config", "flags", "sentence"),
    [
        (LLAMA, "--context 8193 --sequences 3", "3 sequences of 8,193 tokens takes 3.01 GiB."),
        (LLAMA, "--context 8193 --sequences 3 --memory 3GiB", "takes 3.01 GiB, which does not fit."),
        (LLAMA, "--context 8192 --sequences 3 --memory 3GiB", "takes 3.00 GiB, which fits."),
        (LLAMA, "--memory 1GiB", "The longest context for 1 sequence is 8,192 tokens."),
        (LLAMA, "--memory 1MiB", "The memory is too small for 1 sequence of even 1 token."),
        (LLAMA, "--memory 3GiB --context 8193", "The memory holds 2 sequences of 8,193 tokens."),
        (LLAMA | {"max_position_embeddings": 4096}, "--memory 1GiB", "handles at most 4,096 tokens."),
        (LLAMA, "--sequences 4", "Pass --memory to find what fits, or --context"),
        (ONLY_WINDOWS, "--memory 1MiB", "holds 1 sequence of any length."),
        ({"model_type": "mamba"}, "--sequences 2", "The cache for 2 sequences takes 6.75 MiB."),
    ],
)
def test_the_answer_is_given_in_words(plan, config, flags, sentence):
    assert sentence in " ".join(plan(config, *flags.split()).split())


def test_keys_and_values_in_two_formats(plan):
    flags = "--dtype", "int8", "--value-dtype", "int4", "--rotate", "--memory", "8MiB"
    report = plan(LLAMA, *flags, "--json")
    assert (report["dtype"], report["value_dtype"], report["rotate"]) == ("int8", "int4", True)
    assert report["bytes_per_token"] == 32 * 8 * (128 + 4 + 64 + 4)
    assert report["quantised"]["int8"]["bytes_per_token"] == 32 * 8 * 2 * (128 + 4)
    spec = hal.CacheSpec(**report["layers"][0]["spec"])
    assert spec == read_model(LLAMA, dtype="int8", value_dtype="int4", rotate=True).layers[0].cache
    assert report["allocated_bytes"] == 32 * hal.get_backend("reference").allocate(spec, report["num_blocks"]).nbytes
    assert "bytes per token 51,200 65,536 67,584 34,816" in " ".join(plan(LLAMA, *flags).split())
    assert "MLA cache stores no values" in plan(KINDS["mla"], *flags, status=2)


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
    [
        *[("--tp", 3), ("--tp", 0), ("--memory", "lots"), ("--context", 0), ("--block-size", 0), ("--dtype", "x")],
        *[("--sequences", 0), ("--step-tokens", -1)],
    ],
)
def test_bad_requests_exit_with_2_and_one_line(plan, arguments):
    (line,) = plan(LLAMA, *arguments, status=2).splitlines()
    assert arguments[0][2:] in line


def test_the_work_is_linear_in_layers_that_all_differ(monkeypatch):
    counts = []
    monkeypatch.setattr(packing, "_merged", mock.Mock(wraps=packing._merged))
    for layers in (130, 260):
        specs = [hal.CacheSpec(num_kv_heads=1, head_dim=8 * (1 + index), dtype="bfloat16") for index in range(layers)]
        packing._merged.reset_mock()
        assert packing.pack(specs, range(layers), None, 0).arena
        counts.append(packing._merged.call_count)
    assert counts[1] <= 2 * counts[0]
