"""Caches whose values have a format of their own, or whose rows are rotated."""

import itertools

import pytest
import torch

import hal
from tests.backends.cpu import oracle
from tests.backends.cpu.batches import (
    FLOATS,
    GROUPED,
    QUANTISED,
    REFERENCE,
    TOLERANCE,
    Batch,
    distinct,
    fitting,
    make_batch,
)

PAIRED = [*FLOATS, *QUANTISED, "nvfp4", "mxfp4"]


@pytest.mark.parametrize("keys", PAIRED)
def test_attention_reads_every_pair_of_formats(each_cpu, keys):
    shapes = itertools.cycle([(24, False, torch.bfloat16), (80, True, torch.float32), (64, True, torch.bfloat16)])
    for values, (dim, rotate, dtype) in zip(PAIRED, shapes, strict=False):
        spec = fitting(keys, dim, "token", num_kv_heads=1, value_dtype=values, rotate=rotate)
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


@pytest.mark.parametrize("cache", GROUPED)
def test_rotated_groups_are_as_near_as_the_references(cpu, cache):
    """A rotation's last bit differs, which may move a number across a tie."""
    torch.manual_seed(0)
    spec = fitting(cache, 96, num_kv_heads=1, block_size=64, rotate=True)
    rows = torch.randn(64, 1, spec.head_dim)
    ours, right = cpu.allocate(spec, 1), REFERENCE.allocate(spec, 1)
    for backend, layer in (cpu, ours), (REFERENCE, right):
        backend.write(layer, rows, None if spec.latent_dim else rows, range(64))
    assert (ours.key.flatten() != right.key.flatten()).sum() < 8
    torch.testing.assert_close(cpu.read(right, range(64)), REFERENCE.read(right, range(64)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("cache", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 40])
def test_every_code_is_read_with_every_scale(cpu, cache, dtype, queries):
    """Each head has one key, whose scales are all the head's number."""
    spec = hal.CacheSpec(num_kv_heads=256, head_dim=32, block_size=1, dtype=cache, layout="NHD")
    layer = cpu.allocate(spec, 1)
    layer.value[..., :16] = torch.arange(16) * 16 + torch.arange(16).roll(5)
    layer.value[..., 16:] = torch.arange(256)[:, None]
    right = REFERENCE.read(layer, [0])[1][0]
    torch.testing.assert_close(cpu.read(layer, [0])[1][0], right, atol=0, rtol=0, equal_nan=True)
    plan = cpu.plan(spec, hal.AttentionSpec(num_heads=256 * queries), hal.ForwardMeta([[0]], [1], [1]))
    out = plan.run(torch.zeros(1, 256 * queries, 32, dtype=dtype), layer)[0, ::queries].float()
    assert torch.equal(out.isfinite(), right.isfinite())
    assert (out - right)[right.isfinite()].abs().max() < 2e-38  # subnormals may be flushed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-33, 1, 1e33])
def test_deepseeks_rows_may_have_any_scales(each_cpu, dtype, size):
    """SGLang's are not powers of two, so their products with the numbers are not exact in bf16."""
    torch.manual_seed(0)
    batch = make_batch(fitting("fp8_ds_mla"), hal.AttentionSpec(num_heads=3, scale=0.1), [150] * 3, [1, 5, 30], dtype)
    scales = batch.layer.key[..., 512:528].view(torch.float32)
    scales *= torch.randn(scales.shape) * size
    batch.q /= size
    batch.layer.key[..., 528:].view(torch.bfloat16).mul_(size)
    assert_right(each_cpu, batch, size)


def test_a_narrower_float_side_saturates_finite_numbers(cpu):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32", value_dtype="float16")
    rows = torch.tensor([[[1e9, -1e9, torch.inf, -torch.inf, 1, 0.1, 0, 65519]]])
    layer = cpu.allocate(spec, 1)
    cpu.write(layer, rows, rows, [0])
    keys, values = cpu.read(layer, [0])
    assert torch.equal(keys, rows)
    assert values.flatten().tolist() == [65504, -65504, torch.inf, -torch.inf, 1, 0.0999755859375, 0, 65504]


@pytest.mark.parametrize(("dtype", "layout"), [("int8", "HND"), ("int8", "NHD"), ("int4", "NHD")])
@pytest.mark.parametrize("dim", [8, 72, 128])
def test_a_querys_small_elements_count_in_full_beside_a_huge_one(cpu, dim, dtype, layout):
    """As 16-bit integers, they would all round to zero. Ordinary queries beside it keep their own bits."""
    torch.manual_seed(0)
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=dim, dtype=dtype, layout=layout)
    batch = make_batch(spec, hal.AttentionSpec(num_heads=6), [200], [1], torch.bfloat16)
    batch.layer.key[..., 3 if dtype == "int8" else 1] = 0
    ordinary = batch.run(cpu)[0]
    batch.q[0, 1, 3] = 1e6
    out = batch.run(cpu)[0]
    torch.testing.assert_close(out.double(), oracle.attend(batch)[0], atol=2e-3, rtol=TOLERANCE[torch.bfloat16])
    assert torch.equal(out[:, [0, 2, 3, 4, 5]], ordinary[:, [0, 2, 3, 4, 5]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8", "int4", "nvfp4"])
def test_every_shape_of_patch_gives_the_same_bits(each_cpu, dtype):
    """A query's bits depend neither on its neighbours nor on the layout. 208 leaves every kind of remainder."""
    q_dtype = torch.float16 if dtype == "float16" else torch.bfloat16
    batches = []
    for layout in ("HND", "NHD"):
        torch.manual_seed(0)
        spec = hal.CacheSpec(num_kv_heads=7, head_dim=208, dtype=dtype, layout=layout)
        batches.append(make_batch(spec, hal.AttentionSpec(num_heads=7 * 17), [150], [1], q_dtype))
    right, tolerance = oracle.attend(batches[0])[0], TOLERANCE[q_dtype]
    for cpu in distinct(each_cpu, q_dtype).values():
        first = None
        for batch, group in itertools.product(batches, (15, 13, 11, 9, 8, 7, 6, 5, 4, 3, 2, 1)):
            q = batch.q.unflatten(1, (7, 17))[:, :, :group].flatten(1, 2)
            attention = hal.AttentionSpec(num_heads=7 * group)
            out = Batch(batch.spec, attention, batch.layer, batch.meta, q, {}).run(cpu)[0].unflatten(1, (7, group))
            first = out if first is None else first
            assert torch.equal(out, first[:, :, :group])
        torch.testing.assert_close(
            first.double(), right.unflatten(1, (7, 17))[:, :, :15], atol=tolerance, rtol=tolerance
        )


def test_the_largest_integer_sums_do_not_overflow(cpu):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=576, dtype="int8", scales="layer")
    layer = cpu.allocate(spec, 1)
    layer.key.fill_(-128)
    plan = cpu.plan(spec, hal.AttentionSpec(num_heads=1, scale=1.0), hal.ForwardMeta([[0]], [1], [1]))
    lse = plan.run(torch.full((1, 1, 576), -255.0, dtype=torch.bfloat16), layer, return_lse=True)[1]
    assert lse.item() == 576 * 128 * 255


def written(spec, keys, values, q, scale=None, **scales):
    """A batch of one sequence. keys and values are [tokens, 1, dim], and q is [queries, heads, dim]."""
    blocks = -(-len(keys) // spec.block_size)
    layer = REFERENCE.allocate(spec, blocks, **scales)
    REFERENCE.write(layer, keys.to(q.dtype), values.to(q.dtype), range(len(keys)))
    meta = hal.ForwardMeta([list(range(blocks))], [len(keys)], [len(q)])
    return Batch(spec, hal.AttentionSpec(num_heads=q.shape[1], scale=scale), layer, meta, q, {})


def assert_right(backends, batch, value_size=1.0):
    out, lse, scores = oracle.attend(batch)
    tolerance = TOLERANCE[batch.q.dtype]
    for backend in (*distinct(backends, batch.q.dtype).values(), REFERENCE):
        found_scores = torch.zeros_like(scores, dtype=torch.float32)
        found, found_lse = batch.run(backend, scores=found_scores)
        torch.testing.assert_close(found.double() / value_size, out / value_size, atol=tolerance, rtol=tolerance)
        torch.testing.assert_close(found_lse.double(), lse, atol=2e-3, rtol=1e-6)
        torch.testing.assert_close(found_scores.double(), scores, atol=1e-6, rtol=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", *QUANTISED, "nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    ("q_size", "key_size", "value_size", "scale"),
    [
        (1e36, 1e-36, 1e-31, 1 / 8),
        (5e37, 1e-35, 1, 1 / 4000),
        (1e-37, 1e37, 1, 1 / 8),
        (1e30, 1e8, 3e37, 1e-39),
        (1e-25, 1e-12, 1, 1e36),
        (1e-39, 1e37, 1, 10),
    ],
)
def test_extreme_sizes_whose_logits_are_ordinary(each_cpu, dtype, q_size, key_size, value_size, scale):
    torch.manual_seed(0)
    dim = fitting(dtype, 40, num_kv_heads=1).head_dim
    keys, values = torch.randn(70, 1, dim) * key_size, (torch.rand(70, 1, dim) + 1) * value_size
    ways = [(torch.bfloat16, "token", False), (torch.float32, "token", True), (torch.bfloat16, "layer", True)]
    for (q_dtype, kind, rotate), queries in itertools.product(ways, (1, 12)):
        spec = fitting(dtype, dim, kind, num_kv_heads=1, rotate=rotate)
        scales = {"k_scale": key_size / 2, "v_scale": value_size / 2} if spec.scale_kind == "layer" else {}
        q = (torch.randn(queries, 3, dim).double() * q_size).to(getattr(torch, dtype) if spec.verbatim else q_dtype)
        assert_right(each_cpu, written(spec, keys, values, q, scale, **scales), value_size)


@pytest.mark.parametrize("queries", [1, 12])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8", "int4"])
def test_rotated_keys_with_common_biases(each_cpu, dtype, queries):
    """Keys with the same bias share the rounding error of a rotated query, so it does not average out."""
    torch.manual_seed(0)
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=128, dtype=dtype, rotate=True)
    keys = 8 * torch.randn(2, 1, 128).repeat(150, 1, 1) + 0.3 * torch.randn(300, 1, 128)
    assert_right(each_cpu, written(spec, keys, torch.randn(300, 1, 128), torch.randn(queries, 4, 128).bfloat16()))


@pytest.mark.parametrize("dim", [504, 576])
def test_the_largest_sums_of_a_rotated_query_do_not_overflow(each_cpu, dim):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=dim, dtype="int8", rotate=True)
    row = spec.unrotated(torch.ones(dim))
    keys = row.expand(20, 1, dim)
    assert_right(each_cpu, written(spec, keys, keys / row.max(), row.expand(20, 2, dim).bfloat16(), 1 / dim))
