"""Caches whose values have a format of their own, or whose rows are rotated."""

import itertools

import pytest
import torch

import hal
from tests.cpu import oracle
from tests.cpu.batches import FLOATS, QUANTISED, REFERENCE, TOLERANCE, make_batch


@pytest.mark.parametrize("keys", [*FLOATS, *QUANTISED])
def test_attention_reads_every_pair_of_formats(each_cpu, keys):
    shapes = itertools.cycle([(24, False, torch.bfloat16), (80, True, torch.float32), (64, True, torch.bfloat16)])
    for values, (dim, rotate, dtype) in zip([*FLOATS, *QUANTISED], shapes, strict=False):
        scales = "token" if {keys, values} & set(QUANTISED) else None
        spec = hal.CacheSpec(num_kv_heads=1, head_dim=dim, dtype=keys, value_dtype=values, rotate=rotate, scales=scales)
        dtype = getattr(torch, keys) if spec.verbatim else dtype
        batch = make_batch(spec, hal.AttentionSpec(num_heads=5), [150, 70], [1, 8], dtype)
        right, tolerance = oracle.attend(batch)[0], TOLERANCE[dtype]
        for cpu in each_cpu.values():
            torch.testing.assert_close(batch.run(cpu)[0].double(), right, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "spec",
    [
        *(hal.CacheSpec(num_kv_heads=2, head_dim=dim, dtype="float32", rotate=True) for dim in (8, 72, 96, 128, 568)),
        hal.CacheSpec.mla(latent_dim=40, rope_dim=24, dtype="float32", rotate=True),
    ],
    ids=lambda spec: str(spec.head_dim),
)
def test_the_rotation_is_the_contracts(cpu, spec):
    keys = torch.randn(16, spec.num_kv_heads, spec.head_dim)
    layer = cpu.allocate(spec, 1)
    cpu.write(layer, keys, None if spec.latent_dim else keys, range(16))
    torch.testing.assert_close(layer.as_nhd(layer.key)[0], spec.rotated(keys), atol=1e-5, rtol=0)
    torch.testing.assert_close(cpu.read(layer, range(16))[0], keys, atol=1e-5, rtol=0)


def test_rotated_int4_has_the_references_levels_and_scales(cpu):
    torch.manual_seed(0)
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=72, dtype="int4", rotate=True, layout="HND")
    rows = torch.randn(16, 1, 72)
    rows[0], rows[1, 0, 5], rows[2, 0, 5] = 0, 1e4, torch.nan
    ours, right = cpu.allocate(spec, 1), REFERENCE.allocate(spec, 1)
    cpu.write(ours, rows, rows, range(16))
    REFERENCE.write(right, rows, rows, range(16))
    assert torch.equal(ours.key, right.key)
    torch.testing.assert_close(ours.k_scale, right.k_scale, equal_nan=True)


def test_a_narrower_float_side_saturates_finite_numbers(cpu):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32", value_dtype="float16")
    rows = torch.tensor([[[1e9, -1e9, torch.inf, -torch.inf, 1, 0.1, 0, 65519]]])
    layer = cpu.allocate(spec, 1)
    cpu.write(layer, rows, rows, [0])
    keys, values = cpu.read(layer, [0])
    assert torch.equal(keys, rows)
    assert values.flatten().tolist() == [65504, -65504, torch.inf, -torch.inf, 1, 0.0999755859375, 0, 65504]


@pytest.mark.parametrize("dim", [8, 72, 128])
def test_a_querys_small_elements_count_in_full_beside_a_huge_one(cpu, dim):
    """As 16-bit integers, they would all round to zero. Ordinary queries beside it keep their own bits."""
    torch.manual_seed(0)
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=dim, dtype="int8")
    batch = make_batch(spec, hal.AttentionSpec(num_heads=6), [200], [1], torch.bfloat16)
    batch.layer.key[..., 3] = 0
    ordinary = batch.run(cpu)[0]
    batch.q[0, 1, 3] = 1e6
    out = batch.run(cpu)[0]
    torch.testing.assert_close(out.double(), oracle.attend(batch)[0], atol=2e-3, rtol=TOLERANCE[torch.bfloat16])
    assert torch.equal(out[:, [0, 2, 3, 4, 5]], ordinary[:, [0, 2, 3, 4, 5]])


def test_the_largest_integer_sums_do_not_overflow(cpu):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=576, dtype="int8", scales="layer")
    layer = cpu.allocate(spec, 1)
    layer.key.fill_(-128)
    plan = cpu.plan(spec, hal.AttentionSpec(num_heads=1, scale=1.0), hal.ForwardMeta([[0]], [1], [1]))
    lse = plan.run(torch.full((1, 1, 576), -255.0, dtype=torch.bfloat16), layer, return_lse=True)[1]
    assert lse.item() == 576 * 128 * 255
