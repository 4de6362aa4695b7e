"""nvfp4, mxfp4 and fp8_ds_mla against their published definitions, with ml_dtypes' numbers and rounding."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
import torch

import hal

E2M1, E4M3, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
DS_MLA = hal.CacheSpec.mla(latent_dim=512, rope_dim=64, block_size=4, dtype="fp8_ds_mla", layout="NHD")


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return hal.get_backend(request.param)


def spec_in(name, width, **options):
    return hal.CacheSpec(num_kv_heads=1, head_dim=width, block_size=1, dtype=name, layout="NHD", **options)


def written(backend, spec, rows, **scales):
    layer, key = backend.allocate(spec, len(rows), **scales), torch.as_tensor(rows)[:, None]
    backend.write(layer, key, None if spec.latent_dim else key, range(len(rows)))
    return layer


def key_bytes(layer):
    return layer.key.flatten(0, 2).numpy()


def of_all_sizes(width):
    """Every finite bfloat16 from 2^-20 to 2^20, which includes every tie, among neighbours of like and unlike sizes."""
    sizes = np.arange(107 << 7, 147 << 7, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    random = np.random.default_rng(0)
    orders = [np.argsort(np.arange(len(sizes)) + spread * random.random(len(sizes))) for spread in (1, 500, 1000, 9999)]
    numbers = np.concatenate(
        [sizes[order] * random.choice([-1, 1], len(sizes)) for order in orders] + [np.zeros(2 * width)]
    )
    return numbers[: len(numbers) // width * width].astype(np.float32).reshape(-1, width)


def four_bit_rows(groups, scales):
    codes = (groups / scales.astype(np.float32)).clip(-6, 6).astype(E2M1).view(np.uint8).reshape(len(groups), -1)
    return np.concatenate([codes[:, 0::2] | codes[:, 1::2] << 4, scales.view(np.uint8)[..., 0]], 1)


def ds_mla_rows(rows, scale_of):
    groups = rows[:, :512].reshape(-1, 4, 128)
    scales = scale_of(np.abs(groups).max(-1, keepdims=True) / np.float32(448)).astype(np.float32)
    parts = (groups / scales).clip(-448, 448).astype(E4M3), scales, rows[:, 512:].astype(ml_dtypes.bfloat16)
    numbers = np.concatenate([(parts[0].astype(np.float32) * scales).reshape(-1, 512), parts[2].astype(np.float32)], 1)
    return np.concatenate([part.reshape(len(rows), -1).view(np.uint8) for part in parts], 1), numbers


def vllms_scale(wanted):
    return np.exp2(np.ceil(np.log2(np.maximum(wanted, 1e-4).astype(np.float64))))


@pytest.mark.parametrize(("name", "group", "scale_type", "count"), [("nvfp4", 16, E4M3, 128), ("mxfp4", 32, E8M0, 256)])
def test_every_code_with_every_scale(name, group, scale_type, count):
    codes, scales = np.arange(group, dtype=np.uint8) % 16, np.arange(count, dtype=np.uint8)[:, None]
    stored = np.concatenate([np.tile(codes[0::2] | codes[1::2] << 4, (count, 1)), scales], 1)
    with np.errstate(over="ignore"):
        expected = codes.view(E2M1).astype(np.float32) * scales.view(scale_type).astype(np.float32)
    np.testing.assert_array_equal(hal.Format.named(name).decode(torch.from_numpy(stored), group), expected)


@pytest.mark.parametrize("layer_scale", [1.0, 2.0**-9, 0.3])
def test_nvfp4_is_written_as_nvidia_defines_it(backend, layer_scale):
    rows = of_all_sizes(80)
    groups = (rows / np.float32(layer_scale)).reshape(-1, 5, 16)
    scales = (np.abs(groups).max(-1, keepdims=True) / np.float32(6)).clip(2.0**-9, 448).astype(E4M3)
    layer = written(backend, spec_in("nvfp4", 80), rows, k_scale=layer_scale)
    np.testing.assert_array_equal(key_bytes(layer), four_bit_rows(groups, scales))


def test_mxfp4_is_written_as_the_ocp_defines_it(backend):
    rows = of_all_sizes(96)
    groups = rows.reshape(-1, 3, 32)
    largest = np.abs(groups).max(-1, keepdims=True).astype(np.float64).clip(2.0**-125)
    scales = np.exp2(np.floor(np.log2(largest)) - 2).astype(E8M0)
    np.testing.assert_array_equal(
        key_bytes(written(backend, spec_in("mxfp4", 96), rows)), four_bit_rows(groups, scales)
    )


def waves():
    places = torch.arange(64 * 128).view(64, 128)
    return (places * places * 7919 % 2003 - 1001) * (1 + places // 128) / 997


@pytest.mark.parametrize(("name", "digest"), [("nvfp4", "3979eb4f3a63929b"), ("mxfp4", "1142540527fc7c2b")])
def test_the_bytes_are_torchaos(backend, name, digest):
    """The digests are of what torchao 0.18's `nvfp4_quantize` and `to_mx` give: a row's numbers, then its scales."""
    assert hashlib.sha256(key_bytes(written(backend, spec_in(name, 128), waves()))).hexdigest()[:16] == digest


def test_fp8_ds_mla_is_written_as_vllm_writes_it(backend):
    rows = of_all_sizes(576)
    found = key_bytes(written(backend, DS_MLA, rows))[: len(rows)]
    np.testing.assert_array_equal(found, ds_mla_rows(rows, vllms_scale)[0])


@pytest.mark.parametrize("scale_of", [vllms_scale, lambda wanted: wanted], ids=["vllm", "sglang"])
def test_an_engines_buffer_serves_top_k_in_place(backend, scale_of):
    random = torch.Generator().manual_seed(0)
    stored, numbers = map(torch.from_numpy, ds_mla_rows(torch.randn(12, 576, generator=random).numpy(), scale_of))
    layer = backend.wrap(DS_MLA, stored.view(3, 4, 1, 656))
    assert layer.key.data_ptr() == stored.data_ptr()
    assert torch.equal(backend.read(layer, range(12))[0][:, 0], numbers)
    q, chosen = torch.randn(1, 3, 576, generator=random), torch.tensor([[9, 0, -1, 6]], dtype=torch.int32)
    attention = hal.AttentionSpec(num_heads=3, scale=0.05, top_k=4)
    out = backend.plan(DS_MLA, attention, hal.ForwardMeta([[0, 1, 2]], [11], [1])).run(q, layer, indices=chosen)
    seen = numbers[[9, 0, 6]]
    torch.testing.assert_close(out, (0.05 * q @ seen.T).softmax(-1) @ seen[:, :512], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shape", [(3, 4, 1, 656), (3, 4, 656), (12, 1, 656), (12, 656)])
@pytest.mark.parametrize("label", [torch.uint8, torch.float8_e4m3fn])
def test_an_engines_buffer_is_wrapped_in_any_shape_and_dtype_that_it_is_kept_in(backend, shape, label):
    stored, numbers = map(torch.from_numpy, ds_mla_rows(waves()[:54].view(12, 576).numpy(), vllms_scale))
    layer = backend.wrap(DS_MLA, stored.view(shape).view(label))
    assert layer.key.data_ptr() == stored.data_ptr()
    assert torch.equal(backend.read(layer, range(12))[0][:, 0], numbers)


def test_a_buffer_that_is_not_in_fp8_ds_mla_is_refused_with_advice_that_keeps_its_bytes(backend):
    stored = torch.zeros(12, 656, dtype=torch.uint8)
    with pytest.raises(hal.HalError, match=r"float8_e4m3fnuz, but must be uint8\. Packed rows are bytes"):
        backend.wrap(DS_MLA, stored.view(torch.float8_e4m3fnuz))
    for shapeless in (stored.flatten(), stored[0, 0]):
        with pytest.raises(hal.HalError, match=r"or be a flat pool \[slots, 1, head_dim\]"):
            backend.wrap(DS_MLA, shapeless)


@pytest.mark.parametrize(("size", "most"), [(400, 0.1), (1, 0.1), (0.05, 0.1), (0.005, 0.15)])
def test_nvfp4_needs_no_calibration_for_a_models_small_values(backend, size, most):
    rows = size * torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    found = backend.read(written(backend, spec_in("nvfp4", 64), rows), range(200))[0][:, 0]
    assert (found - rows).norm() < most * rows.norm()


def test_a_second_scale_makes_rotated_nvfp4_more_accurate(backend):
    rows = torch.randn(500, 64, generator=torch.Generator().manual_seed(0))
    plain, rotated = (
        (backend.read(written(backend, spec_in("nvfp4", 64, rotate=rotate), rows), range(500))[0][:, 0] - rows).norm()
        for rotate in (False, True)
    )
    assert rotated < 0.95 * plain


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "nvfp4", "head_dim": 72}, "multiples of 16, not 72"),
        ({"dtype": "mxfp4", "head_dim": 80}, "multiples of 32, not 80"),
        ({"dtype": "int8", "value_dtype": "mxfp4", "head_dim": 64, "value_head_dim": 48}, "multiples of 32, not 48"),
        ({"dtype": "mxfp4", "head_dim": 64, "scales": "layer"}, "mxfp4 cache has no scales to choose"),
        ({"dtype": "fp8_ds_mla", "head_dim": 576}, "only for MLA with latent_dim=512 and rope_dim=64, not for heads"),
        ({"dtype": "bf16", "value_dtype": "fp8_ds_mla", "head_dim": 576}, "only for MLA"),
        ({"dtype": "fp8_ds_mla", "head_dim": 576, "latent_dim": 448}, "not for 448 and 128"),
        ({"dtype": "fp8_ds_mla", "head_dim": 576, "latent_dim": 512, "scales": "token"}, "no scales to choose"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_with_the_reason(options, reason):
    with pytest.raises(hal.HalError, match=reason):
        hal.CacheSpec(num_kv_heads=1, **options)
