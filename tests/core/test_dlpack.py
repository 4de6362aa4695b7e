"""Other frameworks' tensors pass the gate in place."""

import numpy as np
import pytest
import torch

import hal
import hal.transfer
from hal.flash_attn import flash_attn_func

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="int8")
ATTENTION = hal.AttentionSpec(num_heads=2, sinks=True, alibi=True, mask=True, top_k=2, key_ranges=True)


class Foreign:
    """Has nothing but the protocol, in its first version."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, stream=None):
        return self._tensor.__dlpack__()

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


def everything(backend, given):
    """Passes each tensor through `given`, and returns all that was written."""
    torch.manual_seed(0)
    (keys, values), scales = torch.zeros(2, 2, 4, 2, 8, dtype=torch.int8), torch.zeros(2, 2, 4, 2)
    (q, key, value, out), scores = torch.randn(4, 4, 2, 8), torch.zeros(1, 2, 3)
    layer = backend.wrap(SPEC, given(keys), given(values), k_scale=given(scales[0]), v_scale=given(scales[1]))
    backend.write(layer, given(key), given(value), given(torch.arange(4, 8)), tokens=3)
    tables, lengths, first = (given(torch.tensor(x)) for x in ([[1]], [3], [0]))
    plan = backend.plan(
        SPEC, ATTENTION, hal.ForwardMeta(tables, lengths, lengths, max_kv_len=lengths, first_keys=first)
    )
    options = {"sinks": torch.randn(2), "alibi_slopes": torch.rand(2), "mask": torch.randn(3, 1, 3), "scores": scores}
    options |= {"indices": torch.tensor([[0, 1]] * 3), "score_queries": torch.ones(3, dtype=torch.bool), "out": out}
    options = {name: given(tensor) for name, tensor in options.items()}
    result, lse = plan.run(given(q), layer, return_lse=True, padded=True, **options)
    assert result is options["out"]
    merged = hal.merge_states(*map(given, (out, lse, q, lse)))
    return keys, values, scales, out, scores, *merged, *backend.read(layer, given(torch.tensor([5])))


@pytest.mark.parametrize("given", [Foreign, torch.Tensor.numpy])
def test_every_tensor_may_be_another_frameworks(backend, given):
    for found, wanted in zip(everything(backend, given), everything(backend, lambda x: x), strict=True):
        assert wanted.any() and torch.equal(found, wanted)


def test_a_wrapped_scale_stays_the_engines(backend):
    scale = np.ones(1, np.float32)
    spec = hal.CacheSpec.mla(latent_dim=8, rope_dim=0, block_size=1, dtype="fp8")
    layer = backend.wrap(spec, np.full((1, 8), 0x38, np.uint8), k_scale=scale)
    scale *= 3
    assert backend.read(layer, [0])[0].tolist() == [[[3.0] * 8]]


def test_a_pool_takes_them_too(backend):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="bfloat16")
    pool = hal.KVCache([(spec, hal.AttentionSpec(num_heads=1))], memory="64KiB", backend=backend)
    rows, out = torch.randn(2, 1, 1, 8).bfloat16()
    pool.add("a", Foreign(torch.tensor([7])))
    with pool.step({"a": Foreign(torch.tensor([7]))}) as step:
        step.attend(0, *[Foreign(rows)] * 3, out=Foreign(out))
    assert torch.equal(out, rows)


def test_read_only_memory_is_read_and_never_written(backend, tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((4, 2, 8), np.float32))
    fixed = np.load(tmp_path / "rows.npy", mmap_mode="r")
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32")
    plan = backend.plan_uncached(spec, hal.AttentionSpec(num_heads=2), hal.ForwardMeta.contiguous([4], [4]))
    torch.testing.assert_close(plan.run(fixed, fixed, fixed, out=torch.empty(4, 2, 8)), torch.ones(4, 2, 8))
    for target in (fixed, hal.as_tensor(fixed)[:]):
        with pytest.raises(hal.HalError, match="out is read-only"):
            plan.run(fixed, fixed, fixed, out=target)
        with pytest.raises(hal.HalError, match="key is read-only"):
            backend.wrap(spec, target, torch.zeros(4, 2, 8))


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (np.ones(4)[::-1], "negative stride"),
        (Foreign(np.ones(4)[::-1]), "negative stride"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), "not aligned"),
        (np.ones(4, ">f4"), "byte order"),
        (np.array(["a"]), "cannot share"),
        (Foreign(torch.ones(4, requires_grad=True)), "gradient"),
        (np.ndarray, "not type"),
        ([1.0], "not list"),
    ],
)
def test_memory_that_torch_cannot_use_is_refused(given, reason):
    with pytest.raises(hal.HalError, match=reason):
        hal.as_tensor(given)


@pytest.mark.parametrize("given", [Foreign, torch.Tensor.numpy])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_compiled_calls_take_them_too(backend, given):
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=8, dtype="float32")
    layer, (q, key, value, out), sinks = backend.allocate(spec, 1), torch.randn(4, 1, 2, 8), torch.randn(2)
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=2, sinks=True), hal.ForwardMeta([[0]], [1], [1]))

    def forward(q, key, value, out, sinks, slots):
        backend.write(layer, key, value, slots)
        _, lse = plan.run(q, layer, out=out, sinks=sinks, return_lse=True)
        return hal.merge_states(out, lse, out, lse)[0]

    torch.compiler.reset()
    compiled = torch.compile(forward, backend="aot_eager", fullgraph=given is not Foreign)
    merged = compiled(*map(given, (q, key, value, out, sinks, torch.tensor([0]))))
    assert torch.equal(backend.read(layer, [0])[1], value)
    assert torch.equal(out, plan.run(q, layer, sinks=sinks)) and torch.equal(merged, out)


def test_a_batch_follows_its_arrays_as_it_does_tensors():
    lengths = np.array([[3, 5]], np.int32)
    meta = hal.ForwardMeta([[0]], lengths[:, 0], lengths[0, ::-1][:1])
    lengths += 1
    assert meta.kv_lens.tolist() == [4] and meta.q_lens.tolist() == [5]  # torch has no view that runs backwards


def test_lists_may_hold_them(backend):
    tables = [Foreign(torch.tensor([1, 2])), Foreign(torch.tensor([3]))]
    assert hal.ForwardMeta(tables, [5, 1], [1, 1]).block_tables.tolist() == [[1, 2], [3, -1]]
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="fp8")
    layers = [(spec, hal.AttentionSpec(num_heads=1))] * 2
    pool = hal.KVCache(layers, "64KiB", backend, k_scales=Foreign(torch.tensor([2.0, 4.0])))
    assert [layer.k_scale.item() for layer in pool.layers] == [2, 4]
    layers = [backend.allocate(spec, 1) for _ in range(2)]
    backend.write(layers[1], *torch.ones(2, 1, 1, 8), [5])
    snapshot = hal.transfer.export_kv(backend, layers, [Foreign(torch.tensor([slot])) for slot in (0, 5)])
    hal.transfer.import_kv(backend, layers, Foreign(torch.tensor([7])), snapshot)
    assert backend.read(layers[1], [7])[0].eq(1).all()


def test_sharing_does_not_part_a_layer_from_its_owner(backend):
    layer = backend.wrap(hal.CacheSpec.mla(latent_dim=8, rope_dim=0, dtype="float32"), np.zeros((16, 8), np.float32))
    with pytest.raises(hal.UnsupportedError, match="another framework's memory"):
        hal.transfer.share(layer)


def test_a_prefix_store_takes_their_states(backend, tmp_path):
    states = np.arange(4, dtype=np.float32).reshape(2, 2)
    store = hal.PrefixStore(tmp_path, backend, [], model="toy", states=[{"ssm": states}])
    store.save(range(16), [], state_slots={16: 1}, wait=True)
    assert store.load(range(16), [], state_slots={16: 0}) == 16 and states.tolist() == [[2, 3]] * 2


def test_a_compiled_flash_attention_call_takes_them():
    rows = torch.randn(3, 1, 4, 2, 8)
    compiled = torch.compile(flash_attn_func, backend="eager")
    assert torch.equal(compiled(*map(Foreign, rows)), flash_attn_func(*rows))
