"""The connector on the prefix store. Only the example starts another process."""

import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.layers.attention import Attention, PrefillPrefixLMAttention
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.sampling_params import SamplingParams
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.request import Request

import hal
from hal.vllm._connector.scheduler import Hits
from hal.vllm._connector.setup import Options, open_store
from hal.vllm._support import chosen_backend
from hal.vllm.connector import PrefixStoreConnector
from tests.store.conftest import server  # noqa: F401
from tests.vllm.official.engines import (
    MLA,
    OPTIONS,
    assert_follows,
    connected,
    flush,
    generate,
    hits,
    random_prompts,
    records,
    save_tiny,
)
from tests.vllm.official.test_fp8 import add_scales

EXAMPLE = Path(__file__).parents[3] / "examples/vllm_disaggregated.py"
LONG = 1280

pytestmark = pytest.mark.usefixtures("calls")


def test_the_example(tmp_path, monkeypatch, capsys):
    save_tiny(tmp_path, "llama", max_position_embeddings=LONG)
    options = json.dumps(OPTIONS | {"max_model_len": LONG})
    monkeypatch.setattr(sys, "argv", ["", "--model", str(tmp_path), "--options", options])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "loaded 672 of 700" in printed
    assert "same tokens" in printed


@pytest.mark.every_release
def test_prompts_longer_than_staging_memory_and_a_store_in_trouble(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "llama", max_position_embeddings=LONG)
    long, short, other = random_prompts(1100, 64, 512)
    with connected(tmp_path, "kv_producer", max_model_len=LONG, max_num_batched_tokens=200) as llm:
        assert hits(llm, model, long, short) == [0, 0]
    assert len(records(tmp_path)) == 1100 // 16 + 64 // 16

    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "NHD")
    with connected(tmp_path, "kv_consumer", max_model_len=LONG, block_size=48) as llm:
        assert hits(llm, model, long, short, long[:600] + short, other + long[512:], [5]) == [1056, 48, 576, 0, 0]
        assert hits(llm, model, {"prompt_token_ids": long, "cache_salt": "another tenant"}) == [0]
        assert len(records(tmp_path)) == 72

        generate(llm, [long[:100]])
        [resumed] = generate(llm, [long])  # vLLM's own hit, and then the store's
        assert resumed.num_cached_tokens == 1056
        assert_follows(model, resumed, tolerance=1e-3)

        shutil.copytree(tmp_path / "store", tmp_path / "kept")
        for record in records(tmp_path):
            record.write_bytes(record.read_bytes()[::-1])
        with pytest.warns(RuntimeWarning, match="damaged record"):
            assert hits(llm, model, long)[0] <= 512  # what staging memory still holds

        shutil.copytree(tmp_path / "kept", tmp_path / "store", dirs_exist_ok=True)
        load, ends = hal.PrefixStore.load, []

        def load_after_a_loss(*arguments, **options):
            for record in sorted(records(tmp_path))[::2]:
                record.unlink()
            ends.append(load(*arguments, **options))
            return ends[-1]

        monkeypatch.setattr(hal.PrefixStore, "load", load_after_a_loss)
        hits(llm, model, long)
        assert len(ends) == 1 and ends[0] < 1056


def test_a_redis_server_that_serves_and_then_stalls(tmp_path, server, monkeypatch):  # noqa: F811
    model = save_tiny(tmp_path, "llama", max_position_embeddings=LONG)
    long, other = random_prompts(1100, 600)
    monkeypatch.setenv("HAL_REDIS_PASSWORD", server.password)
    extra = {"prefix_store": server.url.replace(f":{server.password}@", ""), "store_timeout": 1.0}
    with connected(tmp_path, extra=extra, max_model_len=LONG) as llm:
        assert server.password not in repr(llm.llm_engine.vllm_config)
        assert "HAL_REDIS_PASSWORD" in get_env_vars_to_copy()  # to Ray's workers; others inherit it
        assert hits(llm, model, long, other) == [0, 0]
        flush()
        server.client.flushall()
        generate(llm, [long])  # a hit in vLLM's own cache, which the store gets back
        flush()
        assert hits(llm, model, long) == [1088]  # more than staging memory holds
        os.kill(server.pid, signal.SIGSTOP)
        with pytest.warns(RuntimeWarning, match="did not answer within 1 s") as said:
            assert hits(llm, model, other, long[::-1]) == [0, 0]
        assert [server.password in str(each.message) for each in said if each.category is RuntimeWarning] == [False]


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("deepseek_v2", MLA, {}),
        ("llama", {}, {"kv_cache_dtype": "fp8"}),
    ],
)
def test_other_caches(tmp_path, family, config, options):
    save_tiny(tmp_path, family, **config)
    if "kv_cache_dtype" in options:
        add_scales(tmp_path, "attn_head", [0.3, 1.7], [0.7, 0.1])
    replies = []
    for block_size, expected in ((32, 0), (16, 64)):
        with connected(tmp_path, block_size=block_size, **options) as llm:
            [result] = generate(llm, random_prompts(70))
        assert result.num_cached_tokens == expected
        replies.append(result.outputs[0])
    assert replies[0].token_ids == replies[1].token_ids
    assert replies[0].cumulative_logprob == pytest.approx(replies[1].cumulative_logprob, abs=1e-3)


@pytest.fixture
def engine(tmp_path):
    """What vLLM gave a real connector, from which the tests make further ones."""
    save_tiny(tmp_path, "llama")
    with connected(tmp_path) as llm:
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        yield SimpleNamespace(llm=llm, config=scheduler.vllm_config, caches=scheduler.kv_cache_config, folder=tmp_path)


def new_store(engine, rows, rank):
    """The store of a rank whose only layer holds `rows`: [blocks, kv_heads, 16, 64]."""
    spec = hal.CacheSpec(num_kv_heads=rows.shape[1], head_dim=32, dtype="float32", layout="HND")
    cache = SimpleNamespace(layers=[chosen_backend().wrap(spec, rows)], windows=None, chunks=None, states=())
    return open_store(engine.config, Options(str(engine.folder / "store")), "tiny", cache, rank)


def test_ranks(engine, monkeypatch):
    tokens, rows, parallel = range(32), torch.randn(2, 2, 16, 64), engine.config.parallel_config
    monkeypatch.setattr(parallel, "tensor_parallel_size", 2)
    new_store(engine, rows[:, :1], 0).save(tokens, tokens, wait=True)
    found = [Hits({"a": new_store(engine, rows[:, :1], rank).find(tokens)}) for rank in (0, 1)]
    assert (found[0].ends, found[0].aggregate(found[1]).ends) == ({"a": 32}, {"a": 0})
    new_store(engine, rows[:, 1:], 1).save(tokens, tokens, wait=True)

    for size, rank, heads in ((4, 1, [0]), (4, 2, [1]), (1, 0, [0, 1])):
        parallel.tensor_parallel_size, loaded = size, torch.zeros(2, len(heads), 16, 64)
        assert new_store(engine, loaded, rank).load(tokens, tokens) == 32
        assert torch.equal(loaded, rows[:, heads])


@pytest.mark.every_release
def test_which_requests_use_the_store(engine):
    scheduler = PrefixStoreConnector(engine.config, KVConnectorRole.SCHEDULER, engine.caches)

    def saved(**inputs):
        """The tokens that are saved for such a request. It is looked up only if there are some."""
        request = Request("a", list(range(40)), SamplingParams(), None, **inputs)
        scheduler.on_new_request(request)
        matched, _ = scheduler.get_num_new_matched_tokens(request, 0)
        blocks = SimpleNamespace(get_block_ids=lambda _: ([1, 2, 3],), boundary_state_offloads={})
        step = SimpleNamespace(num_scheduled_tokens={"a": 40}, kv_connector_block_state=blocks)
        jobs = scheduler.build_connector_meta(step)
        scheduler.request_finished_all_groups(request, ([],))
        assert len(jobs.lookups) == len(jobs.saves) == (matched is None)
        return jobs.saves[0].tokens if jobs.saves else None

    assert saved() == list(range(40))
    assert saved(mm_features=[object()]) is None
    assert saved(prompt_embeds=torch.zeros(40, 64)) is None
    assert saved(resumable=True) is None
    scheduler.on_new_request(scored := Request("b", list(range(40)), SamplingParams(prompt_logprobs=1), None))
    assert scheduler.get_num_new_matched_tokens(scored, 0) == (0, False)


def test_the_saves_of_a_chunked_prompt_take_linear_work(engine):
    scheduler = PrefixStoreConnector(engine.config, KVConnectorRole.SCHEDULER, engine.caches)
    scheduler.on_new_request(request := Request("a", list(range(2**15)), SamplingParams(), None))
    blocks, saves = SimpleNamespace(get_block_ids=lambda _: ([],), boundary_state_offloads={}), []
    step = SimpleNamespace(num_scheduled_tokens={"a": 16}, kv_connector_block_state=blocks)
    for request.num_computed_tokens in range(64, 2**15 + 64, 16):
        saves += scheduler.build_connector_meta(step).saves
    assert [job.start for job in saves] + [2**15] == [0] + [len(job.tokens) for job in saves]
    assert {job.reused for job in saves} == {64}
    assert sum(len(job.tokens) for job in saves) < 20 * 2**15


def test_preemption_and_aborts_under_a_small_cache(tmp_path):
    model = save_tiny(tmp_path, "llama")
    prompts = random_prompts(62, 61, 60, 59)
    with connected(tmp_path, num_gpu_blocks_override=10, max_num_batched_tokens=40) as llm:
        engine, scheduler = llm.llm_engine, llm.llm_engine.engine_core.engine_core.scheduler
        preempt, preempted = scheduler._preempt_request, []
        scheduler._preempt_request = lambda *given, **named: preempted.append(preempt(*given, **named))
        hits(llm, model, *prompts)
        flush()
        for steps in (1, 2, 3):  # after its lookup, after its load, and as it runs
            llm.reset_prefix_cache()
            engine.add_request("aborted", prompts[0], SamplingParams(temperature=0))
            for _ in range(steps):
                engine.step()
            engine.abort_request(["aborted"])
            engine.step()
        assert hits(llm, model, *prompts) == [48] * 4
        assert preempted


@pytest.mark.every_release
def test_refusals(engine, monkeypatch):
    config = engine.config
    transfer = config.kv_transfer_config
    extra = transfer.kv_connector_extra_config
    for owner, name, value, reason in (
        (transfer, "kv_connector_extra_config", {"model": "tiny"}, "missing required field `prefix_store`"),
        (transfer, "kv_connector_extra_config", extra | {"limit": 1}, "unknown field `limit`"),
        (transfer, "kv_load_failure_policy", "fail", "Set it to 'recompute'"),
        (config.parallel_config, "pipeline_parallel_size", 2, "pipeline_parallel_size"),
        (config, "speculative_config", SimpleNamespace(method="eagle"), "speculative decoding with eagle"),
        (config.attention_config, "use_non_causal", True, "not causal"),
        (engine.caches, "kv_cache_groups", [], "without a KV cache"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            with pytest.raises(hal.HalError, match=reason):
                PrefixStoreConnector(config, KVConnectorRole.WORKER, engine.caches)

    layer = next(iter(config.compilation_config.static_forward_context.values()))
    with monkeypatch.context() as patch, pytest.raises(hal.UnsupportedError, match="not causal"):
        patch.setattr(layer, "__class__", PrefillPrefixLMAttention)
        PrefixStoreConnector(config, KVConnectorRole.WORKER, engine.caches).register_kv_caches({})

    monkeypatch.setattr(Attention, "get_attn_backend", lambda self: CPUAttentionBackend)
    with pytest.raises(hal.UnsupportedError, match=r"CPU_ATTN.*order of the bytes.*HAL_VLLM=1.*VLLM_PLUGINS"):
        PrefixStoreConnector(config, KVConnectorRole.WORKER, engine.caches).register_kv_caches({})
