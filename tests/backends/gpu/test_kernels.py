"""The kernels against `reference`, emulated, at shapes that reach each of their paths."""

import pytest
import torch

import hal
from tests.backends.gpu.support import Problem, emulator

MIXED = [(300, 1), (0, 1), (5, 0), (70, 2), (150, 40), (3, 6)]
ALL_OPTIONS = {"window": 37, "softcap": 3.0, "sinks": True, "alibi": True}
MLA = {"num_kv_heads": 1, "head_dim": 576, "latent_dim": 512}

# Each is (cache, attention, q's dtype unless the cache is verbatim).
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
    "mla": (MLA, {"scale": 0.05}, None),
    "small-mla-int4": ({"num_kv_heads": 1, "head_dim": 40, "latent_dim": 24, "dtype": "int4"}, {"scale": 0.1}, None),
    "streamed": ({"num_kv_heads": 1, "head_dim": 330, "dtype": "float32"}, {"num_heads": 2}, None),
}
ONLY_IN_TRITON = {
    "foreign-fp8": ({"dtype": "float8_e4m3fnuz"}, {}, torch.float16),
    "nvfp4": ({"head_dim": 80, "dtype": "nvfp4", "per_head": True}, {}, torch.float16),
    "mxfp4-int8": ({"head_dim": 96, "dtype": "mxfp4", "value_dtype": "int8"}, {}, torch.float16),
    "ds-mla": (MLA | {"dtype": "fp8_ds_mla"}, {"scale": 0.05}, torch.bfloat16),
    "ds-mla-streamed": (MLA | {"dtype": "fp8_ds_mla"}, {"scale": 0.05, "num_heads": 1}, torch.float16),
    "rotated-int4-nvfp4": ({"head_dim": 96, "dtype": "int4", "value_dtype": "nvfp4", "rotate": True}, {}, None),
    "rotated-mla": (
        {"num_kv_heads": 1, "head_dim": 184, "latent_dim": 136, "dtype": "float16", "rotate": True},
        {"scale": 0.1, "sinks": True},
        torch.float16,
    ),
}


def problem(backend, shape, lengths=MIXED):
    cache, attention, dtype = (SHAPES | ONLY_IN_TRITON)[shape]
    spec = hal.CacheSpec(**{"num_kv_heads": 2, "head_dim": 64, "dtype": "bfloat16"} | cache)
    return Problem(backend, spec, hal.AttentionSpec(**{"num_heads": 8} | attention), lengths, dtype)


@pytest.mark.parametrize("shape", SHAPES)
def test_cuda_matches_reference(shape):
    """Where CUDA C++ does not decode, one short sequence will do: the next test gives Triton the whole batch."""
    declined = shape in ("unaligned", "group-71", "int8-layer-single", "int4", "mla", "streamed")
    problem(emulator("cuda"), shape, [(70, 2)] if declined else MIXED).check()


@pytest.mark.full
@pytest.mark.parametrize("shape", SHAPES | ONLY_IN_TRITON)
def test_triton_alone_matches_reference(shape):
    problem(emulator("rocm", "gfx1200"), shape).check()


@pytest.mark.parametrize("options", [{}, {"window": 400, "sinks": True}])
def test_a_chunk_over_a_long_context_is_split_and_merged(options):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=32, dtype="float8_e4m3fnuz")
    case = Problem(emulator("rocm", "gfx942"), spec, hal.AttentionSpec(num_heads=3, **options), [(900, 21)])
    plan = case.backend.plan(spec, case.attention, case.meta)
    assert plan.scheduler.work(plan.step).sizes.merges
    case.check()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ("cuda", "xpu") for dtype in ("float8_e4m3fn", "float8_e5m2", "int8", "int4")]
    + [("rocm", "float8_e4m3fnuz")],
)
def test_every_tie_and_special_value_is_stored_as_reference_stores_it(name, dtype):
    halves = torch.arange(-(2**15), 2**15, 64).to(torch.int16).view(torch.float16).float()  # holds every tie
    halves = torch.cat([halves, torch.arange(-128, 128) + 0.5])
    numbers = torch.stack([halves, halves.nextafter(halves * 2), halves.nextafter(halves / 2), halves * 1e30])
    key, spec = numbers.view(-1, 1, 64), hal.CacheSpec(num_kv_heads=1, head_dim=64, dtype=dtype, scales="layer")
    rows = []
    for backend in (emulator(name), hal.get_backend("reference")):
        layer = backend.allocate(spec, 5)
        backend.write(layer, key, key, torch.arange(80))
        rows.append(backend.read(layer, torch.arange(80)))
    torch.testing.assert_close(*rows, atol=0, rtol=0, equal_nan=True)


def spec_of(dtype, **options):
    sizes = MLA if dtype == "fp8_ds_mla" else {"num_kv_heads": 1, "head_dim": 160}
    return hal.CacheSpec(**sizes, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("nvfp4", {}),
        ("nvfp4", {"scales": "token", "value_dtype": "float8_e4m3fnuz"}),
        ("mxfp4", {"value_dtype": "float16"}),
        ("float32", {"value_dtype": "bfloat16"}),
        ("fp8_ds_mla", {}),
    ],
)
def test_rows_of_every_size_are_stored_bit_for_bit_as_their_format_encodes_them(dtype, options):
    spec, sizes = spec_of(dtype, **options), torch.arange(-150.0, 128).exp2().view(-1, 1, 1)
    ties = torch.randint(-48, 49, (len(sizes), 1, spec.head_dim)) / 8
    key = torch.cat([ties * sizes, torch.randn(ties.shape) * sizes, (4 * sizes).nextafter(0 * sizes).expand_as(ties)])
    key = key.nan_to_num() if spec.scale_kind == "token" else key
    key[0, 0, 5] = torch.nan
    layers = []
    for backend in (emulator("xpu"), hal.get_backend("reference")):
        layers.append(backend.allocate(spec, 53))
        backend.write(layers[-1], key, None if spec.latent_dim else key, torch.arange(len(key)))
    read = [backend.read(layer, torch.arange(len(key))) for layer in layers]
    torch.testing.assert_close(*read, atol=0, rtol=0, equal_nan=True)
    for actual, expected in zip(*(layer.block_tensors().values() for layer in layers), strict=True):
        assert torch.equal(*(tensor.flatten(0, 1)[1:].view(torch.uint8) for tensor in (actual, expected)))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950"])
@pytest.mark.parametrize("dtype", [name for name in hal.Format.names() if hal.Format.named(name).quantised])
def test_any_bytes_are_read_as_their_format_decodes_them_wherever_they_lie(dtype, arch):
    spec, backend = spec_of(dtype, block_size=256), emulator("rocm", arch)
    stored, scales = spec.formats["key"], {}
    rows = (torch.arange(256).view(1, -1, 1, 1) + 37 * torch.arange(stored.row_bytes(spec.head_dim) + 1)).byte()
    rows = rows[..., 1:].view(stored.dtype)
    if spec.scale_kind == "token":
        scales = {"k_scale": torch.ones(1, 256, 1), "v_scale": torch.ones(1, 256, 1)}
    layer = backend.wrap(spec, rows, None if spec.latent_dim else rows.clone(), **scales)
    actual, expected = backend.read(layer, torch.arange(256))[0][:, 0], stored.decode(rows[0, :, 0], spec.head_dim)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("arch", "cache"),
    [("sm_80", {"dtype": "float8_e4m3fn"}), ("sm_90", {"dtype": "int8", "value_dtype": "float8_e4m3fn"})],
)
def test_cuda_cpp_declines_a_format_that_it_cannot_read(arch, cache):
    spec, meta = hal.CacheSpec(num_kv_heads=1, head_dim=64, **cache), hal.ForwardMeta([[0]], [1], [1])
    assert emulator("cuda", arch).plan(spec, hal.AttentionSpec(num_heads=1), meta).kernel == "triton"


@pytest.mark.parametrize("name", ["cuda", "rocm"])
@pytest.mark.parametrize("tokens", [300, 1100])
def test_of_writes_to_one_slot_only_one_stores_anything(name, tokens):
    """On a GPU they would run at once, and tear the row. The emulators run the last token first."""
    backend = emulator(name)
    layer = backend.allocate(hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32"), 1)
    key, slots = torch.arange(tokens).float().view(-1, 1, 1).repeat(1, 1, 8), torch.arange(tokens) % 10
    backend.write(layer, key, key, slots)
    assert layer.key[0, :10, 0, 0].tolist() == list(range(tokens - 10, tokens))


@pytest.mark.parametrize("name", ["cuda", "rocm"])
@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_float16_weights_survive_scales_beyond_their_range(name, size):
    """One key's value is huge and its weight tiny, or the reverse; the other's value is 1."""
    backend, spec = emulator(name), hal.CacheSpec(num_kv_heads=1, head_dim=16, dtype="int8")
    layer, key, value = backend.allocate(spec, 1), torch.zeros(2, 1, 16), torch.ones(2, 1, 16)
    key[0, 0, 0], value[0] = -16.0 if size > 1 else 8.0, size
    backend.write(layer, key, value, [0, 1])
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=1, scale=1.0), hal.ForwardMeta([[0]], [2], [1]))
    out = plan.run(torch.ones(1, 1, 16, dtype=torch.float16), layer)
    expected = key[:, 0, 0].softmax(0) @ value[:, 0]
    torch.testing.assert_close(out[0, 0].float(), expected, rtol=2e-3, atol=0)


def test_cuda_cpp_takes_aligned_calls_and_leaves_the_rest_to_triton(monkeypatch):
    backend, launched = emulator("cuda"), []
    launch = backend.launcher.launch
    monkeypatch.setattr(backend.launcher, "launch", lambda call: (launched.append(call.program.name), launch(call)))
    case = problem(backend, "plain", [(20, 1)])
    case.check()
    assert launched == ["write", "decode"]
    case.q = torch.cat([case.q[..., :1], case.q], -1)[..., 1:]
    backend.write(case.layer, torch.cat([case.key[..., :4], case.key], -1)[..., 4:], case.value, case.slots)
    case.check()
    assert launched == ["write", "decode"]
    plan = backend.plan(case.spec, case.attention, case.meta)
    assert plan.kernel == "cuda-cpp"
    plan.run(case.q, case.layer)
    assert plan.kernel == "triton"
    assert "start on 16 bytes" in plan.passed_over["cuda-cpp"]


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_offsets_past_32_bits(name):
    """Untouched pages cost no memory. Blocks 131,072 and 262,144 start at elements 2**31 and 2**32."""
    backend, spec = emulator(name), hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="float8_e5m2")
    layer, blocks = backend.allocate(spec, 262_150), torch.tensor([131_072, 262_144, 262_149])
    value = torch.tensor([5.0, 6.0, 7.0]).view(3, 1, 1).repeat(1, 8, 128).bfloat16()
    backend.write(layer, value, value, (blocks * 16).int())
    assert torch.equal(layer.value.view(torch.uint8)[blocks, 0].view(torch.float8_e5m2).bfloat16(), value)
    assert torch.equal(backend.read(layer, blocks * 16, dtype="bfloat16")[1], value)
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=8), hal.ForwardMeta(blocks[:, None], [1] * 3, [1] * 3))
    assert torch.equal(plan.run(value, layer), value)
