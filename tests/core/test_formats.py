"""`value_dtype` and `rotate`, as specs, layers and capabilities know them."""

import dataclasses

import pytest
import torch
from torch._subclasses import FakeTensorMode

import hal
from hal_backends.reference import ReferenceBackend
from hal_conformance import _rotation

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=32, block_size=4, dtype="int8", layout="NHD")
MIXED = dataclasses.replace(SPEC, value_dtype="int4")
ROTATED = dataclasses.replace(SPEC, rotate=True)
WIDTHS = 1, 2, 7, 63, 64, 72, 80, 96, 112, 128, 192, 576


def rotating(width):
    return hal.CacheSpec(num_kv_heads=1, head_dim=width, dtype="float32", rotate=True)


def test_json_keeps_the_options():
    for spec in (MIXED, ROTATED):
        assert hal.CacheSpec.from_json(spec.to_json()) == spec and spec.geometry != SPEC.geometry


def test_a_value_dtype_that_is_the_keys_is_no_option():
    assert dataclasses.replace(SPEC, value_dtype=torch.int8) == SPEC


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_dtype": "nibble"}, "Unknown dtype"),
        ({"rotate": "yes"}, "rotate must be True or False"),
        ({"value_dtype": "int4", "value_head_dim": 7}, "must be even"),
        ({"value_dtype": "int4", "num_kv_heads": 1, "latent_dim": 16}, "Drop value_dtype"),
        ({"dtype": "float32", "value_dtype": "float16", "scales": "token"}, "has no scales"),
    ],
)
def test_a_wrong_format_is_refused(change, message):
    with pytest.raises(hal.HalError, match=message):
        dataclasses.replace(SPEC, **change)


@pytest.mark.parametrize(
    ("dtype", "value_dtype", "tensors", "nbytes"),
    [
        ("int8", "int4", ["key", "value", "k_scale", "v_scale"], 24 * (32 + 16 + 8)),
        ("bfloat16", "int4", ["key", "value", "v_scale"], 24 * (64 + 16 + 4)),
        ("float8_e5m2", "float16", ["key", "value"], 24 * (32 + 64) + 4),
        ("float32", "float16", ["key", "value"], 24 * (128 + 64)),
    ],
)
def test_only_a_quantised_side_has_a_scale(dtype, value_dtype, tensors, nbytes):
    layer = hal.get_backend("reference").allocate(dataclasses.replace(SPEC, dtype=dtype, value_dtype=value_dtype), 3)
    assert list(layer.block_tensors()) == tensors and layer.nbytes == nbytes


def test_a_scale_for_float_rows_is_refused():
    spec = dataclasses.replace(SPEC, dtype="bfloat16", value_dtype="float8_e5m2")
    with pytest.raises(hal.HalError, match="keys are bfloat16, which has no scales"):
        hal.get_backend("reference").allocate(spec, 1, k_scale=0.5)


@pytest.mark.parametrize("width", WIDTHS)
def test_the_rotation_is_orthogonal_and_spreads_every_channel(width):
    spec, identity = rotating(width), torch.eye(width)
    matrix = spec.rotated(identity)
    torch.testing.assert_close(matrix @ matrix.T, identity)
    torch.testing.assert_close(spec.unrotated(matrix), identity)
    assert matrix.abs().max() <= (2.001 / width) ** 0.5
    torch.testing.assert_close(matrix, _rotation.matrix(width).float())


def test_the_rotation_is_the_one_that_saved_caches_have():
    expected = torch.tensor(
        [0.0, -10.3923, -8.6603, 5.1962, 8.366, 5.0981, 5.8301, -8.366, -6.634, 0.0981, 2.8301, 6.634]
    )
    torch.testing.assert_close(rotating(12).rotated(torch.arange(12.0)), expected, atol=1e-4, rtol=0)


def test_the_rotation_can_be_traced():
    spec, rows = rotating(40), torch.randn(2, 40)
    with FakeTensorMode():
        assert spec.rotated(torch.ones(2, 40)).shape == (2, 40)
    compiled = torch.compile(lambda given: spec.rotated(given), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(rows), rows @ _rotation.matrix(40).float())
    torch.testing.assert_close(spec.rotated(rows), compiled(rows))


def test_only_raw_bytes_can_pack_keys_and_values_of_different_dtypes():
    backend, packed = hal.get_backend("reference"), torch.zeros(1, 4, 2, 64, dtype=torch.float16)
    with pytest.raises(hal.HalError, match=r"cannot share a tensor\. Pass the values as value="):
        backend.wrap(dataclasses.replace(SPEC, dtype="float16", value_dtype="bfloat16"), packed)
    fp8 = dataclasses.replace(SPEC, dtype="float8_e4m3fn", value_dtype="float8_e5m2")
    assert backend.wrap(fp8, packed.byte()).value.dtype is torch.float8_e5m2


def test_mla_turns_the_latent_and_the_rest_apart():
    spec, rows = hal.CacheSpec.mla(latent_dim=24, rope_dim=8, dtype="int8", rotate=True), torch.randn(3, 32)
    apart = rotating(24).rotated(rows[:, :24]), rotating(8).rotated(rows[:, 24:])
    torch.testing.assert_close(spec.rotated(rows), torch.cat(apart, 1))
    torch.testing.assert_close(spec.unrotated(apart[0]), rows[:, :24])


def test_no_plugin_comes_by_the_options_without_naming_them():
    class Inherits(ReferenceBackend):
        name = "inherits"

    class CopiesClass(Inherits):
        capabilities = dataclasses.replace(ReferenceBackend.capabilities, alibi=False)

    class Names(Inherits):
        capabilities = dataclasses.replace(ReferenceBackend.capabilities, value_dtype=True, rotate=True)

    narrowed = Names()
    narrowed.capabilities = dataclasses.replace(narrowed.capabilities, alibi=False)
    for spec, option in ((MIXED, "value_dtype"), (ROTATED, "rotate")):
        assert narrowed.unsupported(spec) == []
        for plugin in (Inherits, CopiesClass):
            with pytest.raises(hal.UnsupportedError, match=option):
                plugin().allocate(spec, 1)


@pytest.mark.parametrize("change", [{"rotate": True}, {"value_dtype": "float16"}])
def test_attention_with_no_cache_has_no_format(change):
    spec, meta = dataclasses.replace(SPEC, dtype="float32", **change), hal.ForwardMeta.contiguous([3], [1])
    with pytest.raises(hal.HalError, match="Drop value_dtype and rotate"):
        hal.get_backend("reference").plan_uncached(spec, hal.AttentionSpec(num_heads=2), meta)


def round_trip(spec, rows):
    backend, slots = hal.get_backend("reference"), torch.arange(len(rows))
    layer = backend.allocate(spec, len(rows))
    backend.write(layer, rows, rows, slots)
    return backend.read(layer, slots)[0]


@pytest.mark.parametrize("width", [64, 72, 80, 96, 112, 128, 192])
def test_rotated_int4_survives_one_huge_channel(width):
    rows = torch.randn(64, 2, width, generator=torch.Generator().manual_seed(0))
    rows[..., 5] = 15
    plain = dataclasses.replace(SPEC, dtype="int4", head_dim=width)
    rotated = dataclasses.replace(plain, rotate=True)
    read = round_trip(rotated, rows)
    assert (read - rows).norm() < 0.3 * (round_trip(plain, rows) - rows).norm()
    # A pool moves the entries of a backend's own layout by reading and writing them, which must not wear them down.
    torch.testing.assert_close(round_trip(rotated, read), read, atol=1e-4, rtol=0)
