"""The pool, transfers and a tiny model on `cuda`, against `reference`. Without a GPU, they run emulated."""

import pytest
import torch

import hal
from tests.backends.gpu.support import emulator

pytestmark = pytest.mark.full

LAYERS = [
    (hal.CacheSpec(num_kv_heads=2, head_dim=64, dtype="bfloat16"), hal.AttentionSpec(num_heads=4, window=window))
    for window in (None, 24)
]
PROMPT = list(range(40))


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return hal.get_backend("cuda") if torch.cuda.is_available() else emulator("cuda")


@pytest.fixture
def pools(backend):
    """One on the GPU and one on `reference`, which hold the same request."""
    pair = [hal.KVCache(LAYERS, "1MiB", each, host_memory="1MiB") for each in (backend, hal.get_backend("reference"))]
    for pool in pair:
        pool.add("a", PROMPT)
    assert_same_step(pair, {"a": PROMPT})
    return pair


def assert_same_step(pools, batch):
    tokens = sum(map(len, batch.values()))
    inputs, outputs = [[torch.randn(tokens, heads, 64).bfloat16() for heads in (4, 2, 2)] for _ in LAYERS], []
    for pool in pools:
        with pool.step(batch) as step:
            moved = [[tensor.to(pool.backend.device) for tensor in layer] for layer in inputs]
            outputs.append([step.attend(layer, *tensors).cpu() for layer, tensors in enumerate(moved)])
        pool.backend.check_errors()
    torch.testing.assert_close(*outputs, atol=1.6e-2, rtol=1.6e-2)


def test_a_prefix_hit_a_fork_and_an_offload(pools):
    for pool in pools:
        assert pool.add("b", [*PROMPT, 7]) == 32
        pool.fork("a", "c")
    assert_same_step(pools, {"a": [1], "b": [*PROMPT[32:], 7], "c": [2]})
    pools[0].offload("b")
    pools[0].restore("b", background=True)
    assert_same_step(pools, {"b": [3], "c": [4]})


def test_requests_cross_between_the_gpu_and_the_host(pools):
    for source, target in (pools, pools[::-1]):
        target.import_sequence("arrived", source.export_sequence("a"))
    assert_same_step(pools, {"arrived": [5], "a": [6]})


def test_a_tiny_model_gives_transformers_own_tokens(backend):
    transformers = pytest.importorskip("transformers")
    import hal.hf

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=100, num_hidden_layers=1, eos_token_id=None, initializer_range=0.5, **sizes
    )
    model = transformers.LlamaForCausalLM(config).to(backend.device).eval()
    expected = model.generate(torch.tensor([PROMPT], device=backend.device), max_new_tokens=4, do_sample=False)
    assert hal.hf.Engine(model, backend=backend).generate([PROMPT], 4) == expected[:, len(PROMPT) :].tolist()
