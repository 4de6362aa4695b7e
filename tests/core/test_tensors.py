"""Every tensor argument is honoured or refused, whatever stands between its address and its numbers."""

import dataclasses

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import hal

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float8_e4m3fn", layout="NHD")
PLAIN = dataclasses.replace(SPEC, dtype="float32")
ATTENTION = hal.AttentionSpec(num_heads=2, sinks=True, alibi=True, key_ranges=True, mask=True, top_k=2)


def arguments():
    torch.manual_seed(0)
    rows = dict(zip(("key", "value", "q", "out"), (torch.randn(2, 2, 8) for _ in range(4)), strict=True))
    lists = {"slots": [0, 1], "tables": [[0]], "kv_lens": [2], "q_lens": [2], "ranges": [[0, 2]] * 2}
    lists |= {"indices": [[0, -1], [1, 0]], "score_queries": [True, False], "k_scale": [0.5]}
    floats = {"sinks": (2,), "alibi_slopes": (2,), "mask": (2, 1, 2), "scores": (1, 2, 2), "lse": (2, 2)}
    cache = {name: torch.zeros(1, 4, 2, 8, dtype=torch.uint8) for name in ("key_cache", "value_cache")}
    return (
        rows | cache | {n: torch.tensor(x) for n, x in lists.items()} | {n: torch.randn(s) for n, s in floats.items()}
    )


def step(
    backend, key_cache, value_cache, k_scale, key, value, slots, tables, kv_lens, q_lens, ranges, q, lse, **options
):
    layer = backend.wrap(SPEC, key_cache, value_cache, k_scale=k_scale)
    backend.write(layer, key, value, slots)
    plan = backend.plan(SPEC, ATTENTION, hal.ForwardMeta(tables, kv_lens, q_lens, key_ranges=ranges))
    out = plan.run(q, layer, **options)
    return hal.merge_states(out, lse, out, lse)[0].tolist(), options["scores"].tolist()


class Tagged(torch.Tensor):
    pass


class Reinterprets(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("kv-hal must not compute with it")


def with_storage_of(tensor, nbytes):
    """A view that starts inside its storage, as a slice of a fused projection does."""
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(nbytes)
    return view


SPOILT = {
    "freed": lambda t: with_storage_of(t, 0),
    "shrunk": lambda t: with_storage_of(t, 2 * t.nbytes - 1),
    "negated": torch._neg_view,
    "functional": torch._to_functional_tensor,
    "batched": lambda t: torch._C._functorch._add_batch_dim(t[None], 0, 1),
    "zero": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "wrapper": lambda t: TwoTensor(t, t),
    "subclass": lambda t: t.as_subclass(Reinterprets),
    "sparse": lambda t: t.to_sparse(),
    "nested": lambda t: torch.nested.nested_tensor([t]),
    "meta": lambda t: t.to("meta"),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("spoil", SPOILT)
def test_a_tensor_without_its_numbers_is_refused(backend, spoil):
    for name, tensor in arguments().items():
        with pytest.raises(hal.HalError):
            step(backend, **arguments() | {name: SPOILT[spoil](tensor)})
            pytest.fail(f"{name} was accepted")


@pytest.mark.parametrize(
    "dress", [lambda t: torch.nn.Parameter(t, t.is_floating_point()), lambda t: t.as_subclass(Tagged)]
)
def test_parameters_and_plain_subclasses_are_honoured(backend, dress):
    assert step(backend, **{name: dress(t) for name, t in arguments().items()}) == step(backend, **arguments())


def two_layers(backend):
    """A function that writes and attends with one plan, as every layer of a step does. It has run once."""
    layer = backend.allocate(PLAIN, 1)
    plan = backend.plan(PLAIN, hal.AttentionSpec(num_heads=2), hal.ForwardMeta([[0]], [2], [2]))
    usual = {name: arguments()[name] for name in ("key", "value", "slots", "q", "out")}

    def attend(**changes):
        given = usual | changes
        backend.write(layer, given["key"], given["value"], given["slots"])
        return plan.run(given["q"], layer, out=given["out"]).clone()

    attend()
    return attend, usual, layer, plan


MISFITS = {"short": lambda t: t[:1], "other dtype": lambda t: t.view(torch.float64 if t.itemsize == 8 else torch.int32)}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("spoil", SPOILT | MISFITS)
def test_a_later_layers_tensors_are_checked_as_the_first_layers_are(backend, spoil):
    attend, usual, *_ = two_layers(backend)
    for name, tensor in usual.items():
        attend()
        with pytest.raises(hal.HalError):
            attend(**{name: (SPOILT | MISFITS)[spoil](tensor)})
            pytest.fail(f"{name} was accepted")
    meta = hal.ForwardMeta.contiguous([3, 3], [1, 1])
    plan = backend.plan_uncached(PLAIN, hal.AttentionSpec(num_heads=2), meta, length=3)
    usual = {"q": torch.randn(2, 2, 8), "key": torch.randn(2, 2, 3, 8), "value": torch.randn(2, 2, 3, 8)}
    for name, tensor in usual.items():
        plan.run(**usual)
        with pytest.raises(hal.HalError):
            plan.run(**usual | {name: (SPOILT | MISFITS)[spoil](tensor)})
            pytest.fail(f"{name} was accepted with no cache")


def test_a_later_layers_tensors_may_overlap_and_must_fit_the_step(backend):
    attend, usual, layer, plan = two_layers(backend)
    right, q = attend(), usual["q"].clone()
    assert attend(q=q, out=q).equal(right)
    for name in ("key", "value"):
        attend()
        attend(**{name: getattr(layer, name)[0, :2]}, slots=torch.tensor([1, 2]))
        assert getattr(layer, name)[0, 1:3].equal(usual[name])
    with pytest.raises(hal.HalError, match="holds slot 4"):
        attend(slots=torch.tensor([0, 4]))
    plan.update(hal.ForwardMeta([[0]], [2], [1]))
    with pytest.raises(hal.HalError, match="q has shape"):
        attend()
    with pytest.raises(hal.HalError, match="out has shape"):
        attend(q=q[:1])


def test_what_is_freed_after_it_was_checked_is_refused(backend):
    layer, table = backend.wrap(PLAIN, torch.ones(2, 4, 2, 8)[1:], torch.ones(1, 4, 2, 8)), torch.tensor([[0]])
    meta = hal.ForwardMeta(table, [1], [1])
    table.untyped_storage().resize_(0)
    with pytest.raises(hal.HalError, match="block_tables's storage was freed"):
        backend.plan(PLAIN, hal.AttentionSpec(num_heads=2), meta)
    layer.key.untyped_storage().resize_(0)
    with pytest.raises(hal.HalError, match="resized or replaced"):
        backend.read(layer, [0])
    layer.key.untyped_storage().resize_(512)
    layer.key.fill_(3)
    assert (backend.read(layer, [0])[0] == 3).all()


def test_a_mode_that_makes_stand_ins_is_refused(backend):
    layer, q, slots = backend.allocate(PLAIN, 1), torch.ones(1, 2, 8), torch.tensor([0])
    plan = backend.plan(PLAIN, hal.AttentionSpec(num_heads=2), hal.ForwardMeta([[0]], [1], [1]))
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(hal.HalError, match="no memory"):
        plan.run(q, layer)
    with pytest.raises(hal.HalError, match="no memory"):
        torch.func.grad(lambda x: backend.read(layer, slots)[0].sum() * x)(torch.ones(()))


@pytest.mark.parametrize(
    "huge", [range(10**10), [range(10**10)], [[0] * 10**5] * 10**5, torch.zeros(1, dtype=torch.int64).expand(10**10)]
)
def test_an_absurd_size_is_refused_at_once(backend, huge):
    with pytest.raises(hal.HalError, match="more than 268,435,456 numbers"):
        backend.read(backend.allocate(PLAIN, 1), huge)
    with pytest.raises(hal.HalError, match="more than 268,435,456 numbers"):
        hal.ForwardMeta(huge, [1], [1])


def test_running_out_of_memory_is_a_hal_error(backend, monkeypatch):
    layer, rows, meta = backend.allocate(PLAIN, 1), torch.ones(1, 2, 8), hal.ForwardMeta([[0]], [1], [1])
    plan = backend.plan(PLAIN, hal.AttentionSpec(num_heads=2), meta)
    for owner, hook in ((backend, "store"), (backend, "load"), (plan, "schedule"), (plan, "attend")):
        monkeypatch.setattr(owner, hook, lambda *args: torch.empty(2**60, dtype=torch.uint8))
    calls = (
        lambda: backend.write(layer, rows, rows, [0]),
        lambda: backend.read(layer, [0]),
        lambda: plan.run(rows, layer),
        lambda: plan.update(meta),
    )
    for call in calls:
        with pytest.raises(hal.HalError, match="Cannot allocate memory"):
            call()
