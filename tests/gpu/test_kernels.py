"""The kernels against `reference`, emulated, at shapes that reach each of their paths."""

import pytest
import torch

import hal
from tests.gpu.support import Problem, emulator

MIXED = [(300, 1), (0, 1), (5, 0), (70, 2), (150, 40), (3, 6)]
ALL_OPTIONS = {"window": 37, "softcap": 3.0, "sinks": True, "alibi": True}

# Each is (cache, attention, q's dtype if the cache is quantised).
SHAPES = {
    "plain": ({}, {}, None),
    "hnd-128-options": ({"layout": "HND", "head_dim": 128, "dtype": "float16"}, ALL_OPTIONS, None),
    "odd-sizes": (
        {"head_dim": 80, "value_head_dim": 24, "block_size": 7},
        {"num_heads": 14, "causal": False, "alibi": True},
        None,
    ),
    "unaligned": ({"head_dim": 13, "dtype": "float32"}, {"window": 100}, None),
    "group-71": ({"num_kv_heads": 1}, {"num_heads": 71}, None),
    "per-head-int8": ({"per_head": True, "dtype": "int8"}, {"window": 200}, torch.float16),
    "e4m3": ({"head_dim": 96, "dtype": "float8_e4m3fn"}, {}, torch.bfloat16),
    "e5m2-token": ({"dtype": "float8_e5m2", "scales": "token"}, {"sinks": True}, torch.float16),
    "int8-layer-single": ({"dtype": "int8", "scales": "layer"}, {}, torch.float32),
    "int4": ({"head_dim": 96, "dtype": "int4"}, {}, torch.bfloat16),
    "mla": ({"num_kv_heads": 1, "head_dim": 576, "latent_dim": 512}, {"scale": 0.05}, None),
    "small-mla-int4": ({"num_kv_heads": 1, "head_dim": 40, "latent_dim": 24, "dtype": "int4"}, {"scale": 0.1}, None),
    "streamed": ({"num_kv_heads": 1, "head_dim": 330, "dtype": "float32"}, {"num_heads": 2}, None),
}


def problem(backend, shape, lengths=MIXED):
    cache, attention, dtype = SHAPES[shape]
    spec = hal.CacheSpec(**{"num_kv_heads": 2, "head_dim": 64, "dtype": "bfloat16"} | cache)
    return Problem(backend, spec, hal.AttentionSpec(**{"num_heads": 8} | attention), lengths, dtype)


@pytest.mark.parametrize("shape", SHAPES)
def test_cuda_matches_reference(shape):
    problem(emulator("cuda"), shape).check()


@pytest.mark.full
@pytest.mark.parametrize("shape", SHAPES)
def test_triton_alone_matches_reference(shape):
    problem(emulator("rocm", "gfx1200"), shape).check()


@pytest.mark.parametrize("options", [{}, {"window": 400, "sinks": True}])
def test_a_chunk_over_a_long_context_is_split_and_merged(options):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=32, dtype="float8_e4m3fnuz")
    case = Problem(emulator("rocm", "gfx942"), spec, hal.AttentionSpec(num_heads=3, **options), [(900, 21)])
    assert case.backend.plan(spec, case.attention, case.meta).buffers.sizes.merges
    case.check()
