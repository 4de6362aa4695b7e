"""Numbers at the ends of float32's range, emulated, against attention in float64."""

import pytest
import torch

import hal
from tests.backends.gpu.support import TOLERANCE, emulator

# Of queries, keys and values, and the softmax's scale. The logits are ordinary.
SIZES = {
    "huge-query": (1e36, 1e-36, 1e-30, 1 / 8),
    "huge-query-small-scale": (5e37, 1e-35, 1, -1 / 4000),
    "huge-keys": (1e-37, 1e37, 1, 1 / 8),
    "tiny-scale-huge-values": (1e30, 1e8, 1e38, 1e-39),
    "huge-scale": (1e-25, 1e-12, 1, 1e36),
    "zero-scale": (1e37, 1e37, 1, 0.0),
}
CACHES = {
    "bfloat16": {"dtype": "bfloat16"},
    "int8-token": {"dtype": "int8"},
    "e4m3-layer": {"dtype": "float8_e4m3fn"},
    "e5m2-token": {"dtype": "float8_e5m2", "scales": "token"},
    "int4-head": {"dtype": "int4", "scales": "head"},
    "mxfp4": {"dtype": "mxfp4"},
    "rotated": {"dtype": "int8", "value_dtype": "nvfp4", "rotate": True},
    "float32": {"dtype": "float32"},
    "mla": {"dtype": "int8", "head_dim": 40, "latent_dim": 32},
    "streamed": {"dtype": "int8", "head_dim": 330},
}


def check(name, cache, q, keys, values, scale, softcap=None):
    """q is [queries, heads, dim], and keys and values are [tokens, 1, dim]. Every query sees every key."""
    backend, spec = emulator(name), hal.CacheSpec(**{"num_kv_heads": 1, "head_dim": 32} | CACHES[cache])
    rows = {"k_scale": keys} if spec.latent_dim else {"k_scale": keys, "v_scale": values}
    fixed = spec.scale_kind in ("layer", "head")
    scales = {side: float(numbers.abs().max()) / 7 for side, numbers in rows.items() if fixed}
    blocks, slots = -(-len(keys) // spec.block_size), torch.arange(len(keys))
    layer, written = backend.allocate(spec, blocks, **scales), q.dtype if spec.verbatim else torch.float32
    backend.write(layer, keys.to(written), None if spec.latent_dim else values.to(written), slots)
    attention = hal.AttentionSpec(num_heads=q.shape[1], scale=scale, causal=False, softcap=softcap)
    plan = backend.plan(spec, attention, hal.ForwardMeta([list(range(blocks))], [len(keys)], [len(q)]))
    scores = torch.zeros(1, 1, len(keys))
    out, lse = plan.run(q, layer, return_lse=True, scores=scores)

    keys, values = hal.get_backend("reference").read(layer, slots, dtype=torch.float64)
    values = keys[..., : spec.value_dim] if values is None else values
    logits = q.double() @ keys[:, 0].T * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    # Below that size, a weight times a value's scale is a subnormal number, which has fewer bits.
    weights, size = logits.softmax(-1), values.abs().max().clamp(min=1e-33)
    torch.testing.assert_close(out.double() / size, weights @ values[:, 0] / size, atol=TOLERANCE[q.dtype], rtol=0)
    torch.testing.assert_close(lse.double(), logits.logsumexp(-1), atol=1e-4, rtol=1e-5)
    return scores[0, 0].double(), weights.square().sum((0, 1))


def check_sizes(name, cache, dtype, sizes, queries, tokens=40, softcap=None):
    torch.manual_seed(0)
    q_size, key_size, value_size, scale = sizes
    dim = CACHES[cache].get("head_dim", 32)
    q = torch.randn(queries, 2, dim, dtype=torch.float64) * q_size
    q[:, 1] *= 2.0**-3  # each row has its own shift
    keys, values = torch.randn(tokens, 1, dim) * key_size, (torch.rand(tokens, 1, dim) + 1) * value_size
    torch.testing.assert_close(*check(name, cache, q.to(dtype), keys, values, scale, softcap), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(("name", "cache"), [("cuda", "e4m3-layer"), ("xpu", "int8-token")])
def test_extreme_sizes_whose_logits_are_ordinary(name, cache, sizes):
    check_sizes(name, cache, torch.bfloat16, SIZES[sizes], queries=1)


@pytest.mark.full
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("cache", [name for name in CACHES if name != "rotated"])  # huge rows overflow as they turn
def test_so_in_every_format(cache, sizes):
    """On `cuda`, the decode is CUDA C++ where that takes the format, and the prefill is Triton."""
    dtype = torch.float32 if cache in ("float32", "streamed") else torch.bfloat16
    check_sizes("cuda", cache, dtype, SIZES[sizes], queries=1, softcap=5.0)
    check_sizes("cuda", cache, dtype, SIZES[sizes], queries=12)


@pytest.mark.parametrize("name", ["cuda", "xpu"])
@pytest.mark.parametrize("cache", ["int8-token", "e4m3-layer", "mxfp4", "rotated"])
def test_float16_queries_over_huge_keys(name, cache):
    check_sizes(name, cache, torch.float16, (1e3, 1e37, 1, 2.0**-135), queries=1)


@pytest.mark.parametrize("size", [6e4, 1e-6])
def test_float16_queries_whose_rotation_leaves_their_range(size):
    q, rows = (torch.randn(1, 2, 32).sign() * size).half(), torch.randn(40, 1, 32)
    torch.testing.assert_close(*check("xpu", "rotated", q, rows, rows, 0.2 / size), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("name", ["cuda", "xpu"])
@pytest.mark.parametrize("cache", ["bfloat16", "e4m3-layer"])
def test_huge_values_survive_a_merge(name, cache):
    check_sizes(name, cache, torch.bfloat16, (1, 1, 1.5e38, 0.01), queries=1, tokens=600)


@pytest.mark.parametrize("name", ["cuda", "xpu"])
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_that_would_overflow_in_base_2(name, sign):
    keys, values = torch.zeros(3, 1, 32), torch.arange(3.0).view(3, 1, 1).repeat(1, 1, 32)
    keys[:, 0, 0] = torch.tensor([2.9e19, 3e19, 2.8e19])
    q = torch.full((1, 1, 32), 1e19).bfloat16()
    torch.testing.assert_close(*check(name, "bfloat16", q, keys, values, float(sign)))
