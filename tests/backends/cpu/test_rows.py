import pytest
import torch

import hal
from hal_backends.cpu import _native
from tests.backends.cpu.batches import BORROWERS, FLOATS, GROUPED, QUANTISED, REFERENCE, fitting

each_row_kernel = pytest.mark.parametrize(
    "cpu", [isa for isa in _native.supported_isas() if isa not in BORROWERS], indirect=True
)


def assert_same_bytes(layer, right):
    for name, tensor in layer.block_tensors().items():
        assert torch.equal(tensor.view(torch.uint8), right.block_tensors()[name].view(torch.uint8)), name


@each_row_kernel
@pytest.mark.parametrize("cache", FLOATS + QUANTISED + GROUPED)
@pytest.mark.parametrize("dim", [8, 40, 128, 576])
def test_writes_and_reads_equal_the_references_bit_for_bit(cpu, cache, dim):
    for scales, per_head in [("token", False), ("layer", True)]:
        spec = fitting(cache, dim, scales, num_kv_heads=3, block_size=5, layout="HND", per_head=per_head)
        heads = spec.num_kv_heads
        for dtype in [cache] if cache in FLOATS else FLOATS:
            rows = torch.randn(2, 40, heads, spec.head_dim) * torch.logspace(-4, 3, 40)[:, None, None]
            rows[:, 3] = 0
            key, value = rows.to(getattr(torch, dtype))
            slots = torch.randperm(40 * heads).view(40, heads) - 1 if per_head else torch.randperm(41)[:40] - 1
            layer, right = cpu.allocate(spec, 24), REFERENCE.allocate(spec, 24)
            cpu.write(layer, key, None if spec.latent_dim else value, slots)
            REFERENCE.write(right, key, None if spec.latent_dim else value, slots)
            assert_same_bytes(layer, right)
            torch.testing.assert_close(cpu.read(layer, slots), REFERENCE.read(right, slots), atol=0, rtol=0)


@pytest.mark.parametrize("cache", GROUPED)
def test_groups_of_every_size_are_stored_as_the_reference_stores_them(cpu, cache):
    """Numbers of few bits make many ties. They go from subnormal to infinite."""
    torch.manual_seed(0)
    spec = fitting(cache, 576, num_kv_heads=1, block_size=600)
    sizes = 2 ** torch.arange(-150, 150, 0.5).floor().double()
    rows = (torch.randint(-96, 97, (600, 1, 576)) / 16 * sizes[:, None, None]).float()
    rows[1::2] *= torch.rand(300, 1, 1)
    rows[7, 0, 5], rows[300, 0, 550] = torch.nan, torch.nan
    layer, right = cpu.allocate(spec, 1), REFERENCE.allocate(spec, 1)
    for backend, each in (cpu, layer), (REFERENCE, right):
        backend.write(each, rows, None if spec.latent_dim else rows, range(600))
    numbers = ~rows.isnan().any(2).flatten()  # the bits of a NaN are free
    assert torch.equal(layer.as_nhd(layer.key)[0, numbers], right.as_nhd(right.key)[0, numbers])
    torch.testing.assert_close(
        cpu.read(layer, range(600)), REFERENCE.read(right, range(600)), atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("cache", QUANTISED)
def test_every_float16_is_rounded_as_torch_rounds_it(cpu, cache):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=256, block_size=256, dtype=cache, scales="layer")
    rows = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(256, 1, 256)
    layer, right = cpu.allocate(spec, 1), REFERENCE.allocate(spec, 1)
    cpu.write(layer, rows, rows, range(256))
    REFERENCE.write(right, rows, rows, range(256))
    torch.testing.assert_close(
        cpu.read(layer, range(256)), REFERENCE.read(right, range(256)), atol=0, rtol=0, equal_nan=True
    )


def test_a_slot_written_twice_by_several_threads_holds_one_whole_token(cpu):
    torch.set_num_threads(4)
    spec = hal.CacheSpec(num_kv_heads=4, head_dim=128, dtype="float32")
    layer = cpu.allocate(spec, 8)
    rows = torch.arange(2048.0)[:, None, None].expand(-1, 4, 128)
    cpu.write(layer, rows, rows, torch.arange(2048) % 128)
    key, value = cpu.read(layer, range(128))
    assert torch.equal(key, value)
    assert torch.equal(key, key[:, :1, :1].expand_as(key))
    assert torch.equal(key[:, 0, 0] % 128, torch.arange(128.0))


@pytest.mark.parametrize("slot", [-2, 32, 2**32, 2**63 - 1])
def test_a_refused_write_writes_nothing(cpu, slot):
    layer = cpu.allocate(hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32"), 2)
    with pytest.raises(hal.HalError, match=f"slot {slot}"):
        cpu.write(layer, torch.ones(2, 1, 8), torch.ones(2, 1, 8), [0, slot])
    assert not layer.key.any()


@pytest.mark.parametrize("size", [0, 64])
def test_a_tensor_whose_storage_shrank_is_refused(cpu, size):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32")
    layer, rows = cpu.allocate(spec, 2), torch.ones(1, 1, 8)
    layer.value.untyped_storage().resize_(size)
    with pytest.raises(hal.HalError, match="resized"):
        cpu.write(layer, rows, rows, [31])


@each_row_kernel
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("dim", [128, 72])
def test_a_copy_large_enough_to_bypass_the_processors_caches_is_exact(cpu, layout, dim):
    torch.set_num_threads(3)
    spec = hal.CacheSpec(num_kv_heads=4, head_dim=dim, dtype="float32", layout=layout)
    rows, slots = torch.randn(2, 2001, 4, dim), torch.randperm(2049)[:2001] - 1
    slots[5] = -1
    layer, right = cpu.allocate(spec, 128), REFERENCE.allocate(spec, 128)
    cpu.write(layer, *rows, slots)
    REFERENCE.write(right, *rows, slots)
    assert_same_bytes(layer, right)
    assert all(map(torch.equal, cpu.read(layer, slots), REFERENCE.read(right, slots)))
