"""The connector with vLLM's hybrid allocator: windows and recurrent layers."""

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

import hal
from hal.vllm._releases import RELEASE
from hal.vllm.connector import PrefixStoreConnector
from tests.vllm.official.engines import (
    assert_follows,
    connected,
    flush,
    generate,
    hits,
    random_prompts,
    records,
    save_tiny,
    started,
)

WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 16}
HYBRID = MAMBA | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "head_dim": None,
    "num_local_experts": 0,
    "shared_intermediate_size": 64,
}
SMALL_STEPS = {"max_num_batched_tokens": 48, "max_model_len": 256}
PROMPT, OTHER = random_prompts(140, 40)

pytestmark = pytest.mark.usefixtures("calls")
with_states = pytest.mark.skipif(RELEASE < (0, 36), reason="The connector refuses recurrent layers.")


def capacity(llm):
    cache = llm.llm_engine.vllm_config.cache_config
    return cache.kv_cache_max_concurrency, cache.num_gpu_blocks


def survives_losses(llm, model, folder, monkeypatch):
    """Of an engine whose store and own cache both have 128 tokens of PROMPT."""
    flush()
    for record in records(folder):
        record.unlink()
    assert generate(llm, [PROMPT])[0].num_cached_tokens == 128
    flush()
    assert hits(llm, model, PROMPT) == [128]

    flush()
    load, ends = hal.PrefixStore.load, []

    def load_after_a_loss(*arguments, **options):
        max(records(folder), key=lambda record: record.name[-8:]).unlink()  # one of those that end last
        ends.append(load(*arguments, **options))
        return ends[-1]

    with monkeypatch.context() as patch:
        patch.setattr(hal.PrefixStore, "load", load_after_a_loss)
        hits(llm, model, PROMPT)
    assert len(ends) == 1 and ends[0] < 128
    flush()
    assert hits(llm, model, PROMPT) == [128]


@pytest.mark.every_release
def test_windows_beside_full_attention(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "gemma2", **WINDOWS)
    with started(tmp_path, **SMALL_STEPS) as llm:
        alone = capacity(llm)
    with connected(tmp_path, "kv_producer", **SMALL_STEPS) as llm:
        assert capacity(llm) == alone
        assert hits(llm, model, PROMPT) == [0]
    with connected(tmp_path, "kv_consumer", disable_hybrid_kv_cache_manager=True, **SMALL_STEPS) as llm:
        assert capacity(llm) < alone
        assert hits(llm, model, PROMPT) == [128]
    with connected(tmp_path, extra={"staging_memory": 1}, block_size=32, **SMALL_STEPS) as llm:
        assert hits(llm, model, PROMPT[:70] + OTHER) == [64]
        [resumed] = generate(llm, [PROMPT])  # vLLM's own hit, and then the store's
        assert resumed.num_cached_tokens == 128
        assert_follows(model, resumed, tolerance=1e-3)
        survives_losses(llm, model, tmp_path, monkeypatch)


def test_a_model_whose_layers_all_have_windows(tmp_path):
    model = save_tiny(tmp_path, "mistral", sliding_window=8)
    with connected(tmp_path, **SMALL_STEPS) as llm:
        assert hits(llm, model, PROMPT) == [0]
        flush()
        assert hits(llm, model, PROMPT, PROMPT[:70] + OTHER) == [128, 64]


@with_states
def test_recurrent_layers_beside_attention(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "granitemoehybrid", **HYBRID)
    options = SMALL_STEPS | {"block_size": 32}
    with started(tmp_path, **options) as llm:
        alone = capacity(llm)
    with connected(tmp_path, "kv_producer", **options) as llm:
        assert capacity(llm) == alone
        assert hits(llm, model, PROMPT) == [0]
    with connected(tmp_path, extra={"staging_memory": 1}, **options) as llm:
        assert hits(llm, model, PROMPT[:70] + OTHER) == [64]
        [resumed] = generate(llm, [PROMPT])
        assert resumed.num_cached_tokens == 128
        assert_follows(model, resumed, tolerance=1e-3)
        survives_losses(llm, model, tmp_path, monkeypatch)


@with_states
def test_a_model_with_only_recurrent_layers(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "mamba2", intermediate_size=128, num_heads=4, state_size=8, n_groups=1, chunk_size=16)
    with connected(tmp_path, "kv_producer", enable_prefix_caching=True) as llm:
        assert hits(llm, model, PROMPT[:100]) == [0]  # the kernel keeps the state after 96 tokens in passing
    with connected(tmp_path, "kv_consumer", enable_prefix_caching=True, block_size=32) as llm:
        assert hits(llm, model, PROMPT[:110], PROMPT[:90]) == [96, 0]
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        for name, value in (("enable_prefix_caching", False), ("use_replayssm", True)):
            with monkeypatch.context() as patch, pytest.raises(hal.UnsupportedError, match=f"recurrent.*{name}"):
                patch.setattr(scheduler.vllm_config.cache_config, name, value)
                PrefixStoreConnector(scheduler.vllm_config, KVConnectorRole.WORKER, scheduler.kv_cache_config)


@pytest.mark.every_release
@pytest.mark.skipif(RELEASE >= (0, 36), reason="The connector serves recurrent layers.")
def test_older_releases_refuse_recurrent_layers(tmp_path):
    save_tiny(tmp_path, "granitemoehybrid", **HYBRID)
    with pytest.raises(hal.UnsupportedError, match=r"recurrent layers.*Upgrade vLLM"), connected(tmp_path):
        pass
