import json

import pytest

import hal
from hal._cli import main
from hal.models import read_model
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


def test_the_table_has_shapes_formats_and_both_counts(plan):
    text = " ".join(plan(CONFIGS["gpt-oss-20b"], "--memory", "40GiB", "--context", 8192).split())
    assert "(54613, 16, 8, 64)" in text
    assert "bfloat16 float8_e4m3fn int8 int4" in text
    assert "sequences that fit 106 213 200 379 with windows freed 209 419 394 745" in text


def test_a_model_without_attention(plan):
    assert plan({"model_type": "mamba"}, "--memory", "1g", "--json")["bytes_per_token"] == 0
    assert "Fixed-size state" in plan({"model_type": "mamba"})


@pytest.mark.parametrize(
    "arguments",
    [("--tp", 3), ("--tp", 0), ("--memory", "lots"), ("--context", 0), ("--block-size", 0), ("--dtype", "x")],
)
def test_bad_requests_exit_with_2_and_one_line(plan, arguments):
    (line,) = plan(LLAMA, *arguments, status=2).splitlines()
    assert arguments[0][2:] in line
