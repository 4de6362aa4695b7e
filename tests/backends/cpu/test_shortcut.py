"""The shortcut against the ordinary way: the same bits or the same refusal, and the same memory afterwards."""

import contextlib
import ctypes
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import hal
from hal_backends.cpu import CpuBackend, _native
from tests.backends.cpu.batches import FLOATS, GROUPED, QUANTISED, fitting
from tests.core.test_tensors import SPOILT, Tagged

pytestmark = [
    pytest.mark.skipif(not _native.has_shortcut, reason="this torch lacks DLPack's exchange API"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


class Ordinary(CpuBackend):
    def store(self, *arguments):
        super().store(*arguments)


BACKENDS = CpuBackend(), Ordinary()
CACHES = [*FLOATS, *QUANTISED, *GROUPED]


def read_only(tensor):
    array = tensor.view(torch.uint8).numpy().copy()
    array.flags.writeable = False
    return hal.as_tensor(array).view(tensor.dtype)


def with_last(tensor, number):
    tensor.view(-1)[-1] = number
    return tensor


def inside(cache, like):
    """A tensor of that form over the cache's own bytes."""
    whole = torch.empty(0, dtype=like.dtype).set_(cache.untyped_storage())
    return whole[: like.numel()].view(like.shape) if len(whole) >= like.numel() else like


def other_dtype(tensor):
    return tensor.to({torch.float32: torch.bfloat16, torch.bfloat16: torch.float16}.get(tensor.dtype, torch.float32))


# Some of these are harmless for some arguments.
CHANGES = SPOILT | {
    "none": lambda t: None,
    "list": lambda t: t.tolist(),
    "numpy": lambda t: t.numpy() if t.dtype is not torch.bfloat16 else np.zeros(t.shape),
    "tagged": lambda t: t.as_subclass(Tagged),
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=t.is_floating_point()),
    "read-only": read_only,
    "copy on write": torch._lazy_clone,
    "other float": other_dtype,
    "float64": lambda t: t.double(),
    "int32": lambda t: t.int(),
    "int16": lambda t: t.short(),
    "unsigned": lambda t: t.to(torch.uint32),
    "bool": lambda t: t.bool(),
    "fp8": lambda t: t.to(torch.float8_e4m3fn),
    "short": lambda t: t[1:],
    "long": lambda t: torch.cat([t, t]),
    "narrow": lambda t: t[..., :-1],
    "one head": lambda t: t[:, :1] if t.ndim > 1 else t[0],
    "leading axis": lambda t: t[None],
    "trailing axis": lambda t: t[..., None],
    "flat": lambda t: t.flatten(),
    "spaced": lambda t: torch.stack([t, t], -1)[..., 0],
    "sliced": lambda t: torch.cat([t, t], -1)[..., t.shape[-1] :],
    "transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1) if t.ndim > 1 else t,
    "expanded": lambda t: t[:1].expand(t.shape),
    "padding": lambda t: with_last(t, -1),
    "negative": lambda t: with_last(t, -2),
    "beyond": lambda t: with_last(t, 10**4),
}
IN_PLACE = {
    "freed": lambda t: t.untyped_storage().resize_(0),
    "shrunk": lambda t: t.untyped_storage().resize_(t.untyped_storage().nbytes() - 1),
    "moved": lambda t: t.set_(t.clone()),
    "resized": lambda t: t.resize_(1, *t.shape),
    "restrided": lambda t: t.as_strided_(t.shape, [0] * t.ndim),
    "retyped": lambda t: setattr(t, "data", t.view({1: torch.bool, 2: torch.int16, 4: torch.int32}[t.itemsize])),
}


class Step:
    """One layer's arguments, which follow from the seed. The backend has met such a layer before."""

    def __init__(self, backend, seed):
        pick, cache = random.Random(seed).choice, CACHES[seed % len(CACHES)]
        torch.manual_seed(seed)
        dtype = getattr(torch, cache if cache in FLOATS else pick(FLOATS))
        shapes = [{"num_kv_heads": 2}, {"num_kv_heads": 3, "value_head_dim": 8}, {"num_kv_heads": 1, "latent_dim": 8}]
        options = {"layout": pick(["NHD", "HND"]), "per_head": pick([False, False, True]), "block_size": 4}
        self.spec = spec = fitting(cache, 16, pick(["layer", "head", "token"]), **pick(shapes), **options)
        rules = pick([{}, {"window": 3}, {"softcap": 2.0}, {"dtype": dtype}])
        attention = hal.AttentionSpec(num_heads=2 * spec.num_kv_heads, scale=0.2, **rules)
        q_lens, heads = pick([[1], [1, 1], [3, 2]]), spec.num_kv_heads
        lists = (len(q_lens), heads) if spec.per_head else (len(q_lens),)
        tables = torch.randperm(2 * np.prod(lists)).view(*lists, 2)
        self.backend, self.layer, tokens = backend, backend.allocate(spec, tables.numel()), sum(q_lens)
        self.plan = backend.plan(spec, attention, hal.ForwardMeta(tables, torch.full(lists, 7), q_lens))

        def rows(count):
            value = None if spec.latent_dim else torch.randn(count, heads, spec.value_dim).to(dtype)
            return torch.randn(count, heads, spec.head_dim).to(dtype), value

        every = torch.randperm(4 * tables.numel()).view(-1, *lists[1:])
        backend.write(self.layer, *rows(len(every)), every)
        key, value = rows(tokens)
        q, out = (torch.randn(tokens, 2 * heads, width).to(dtype) for width in (spec.head_dim, spec.value_dim))
        self.given = {
            "q": q,
            "key": key,
            "value": value,
            "slots": every[:tokens].clone(),
            "out": pick([out, out, None]),
        }
        self.tensors = [x for x in map(vars(self.layer).get, ("key", "value", "k_scale", "v_scale")) if x is not None]
        self.storages = [x.untyped_storage() for x in (*self.tensors, q, out)]

    def memory(self):
        return [ctypes.string_at(storage.data_ptr(), storage.nbytes()) for storage in self.storages]

    def outcome(self, mode=contextlib.nullcontext):
        given, before = self.given, self.memory()
        write = given.get("write", (given["key"], given["value"], given["slots"]))
        result = outcome_of(lambda: self.plan.run(given["q"], self.layer, write=write, out=given["out"]), mode)
        assert result[0] == "served" or self.memory() == before
        return result, self.memory()


def outcome_of(call, mode=contextlib.nullcontext):
    try:
        with mode():
            out = call()
    except hal.HalError as error:
        return type(error), str(error)
    dense = hal.as_tensor(out).detach()
    return "served", type(out), dense.shape, dense.dtype, dense.contiguous().view(torch.uint8).numpy().tobytes()


def compare(seed, change, mode=contextlib.nullcontext):
    steps = [Step(backend, seed) for backend in BACKENDS]
    for step in steps:
        change(step)
    assert steps[0].plan.shortcut is not None and steps[1].plan.shortcut is None
    quick, ordinary = (step.outcome(mode) for step in steps)
    assert quick == ordinary
    return quick[0][0]


@pytest.mark.parametrize("seed", range(3 * len(CACHES)))
def test_plain_arguments_take_the_shortcut(seed):
    def close_the_ordinary_way(step):
        if step.plan.shortcut is not None:
            step.plan._check_and_attend = None

    assert compare(seed, close_the_ordinary_way) == "served"


@pytest.mark.parametrize("name", CHANGES)
def test_any_tensor_gets_the_ordinary_outcome(name):
    seeds = random.Random(name)
    for argument in ("q", "key", "value", "slots", "out") * 2:

        def change(step, argument=argument):
            usual = step.given[argument]
            step.given[argument] = step.given["q"] if usual is None else CHANGES[name](usual)

        compare(seeds.randrange(10**6), change)


@pytest.mark.parametrize("seed", range(len(CACHES)))
def test_tensors_may_overlap(seed):
    for argument in ("q", "key", "value", "out"):

        def change(step, argument=argument):
            if step.given[argument] is not None:
                step.given[argument] = inside(step.tensors[seed % 2 % len(step.tensors)], step.given[argument])

        compare(seed, change)
    compare(seed, lambda step: step.given.update(out=step.given["q"][..., : step.spec.value_dim]))


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_layer_that_changed_gets_the_ordinary_outcome(name):
    found = {
        compare(seed, lambda step, x=seed: IN_PLACE[name](step.tensors[x % len(step.tensors)])) for seed in range(12)
    }
    assert ("served" if name == "moved" else hal.HalError) in found


def known_layer(step, blocks=64, **changes):
    step.layer = step.backend.allocate(dataclasses.replace(step.spec, **changes), blocks)
    step.backend.read(step.layer, torch.zeros(1, *step.given["slots"].shape[1:], dtype=torch.int64))


MISFITS = {
    "no layer": lambda step: setattr(step, "layer", step.layer.key),
    "few blocks": lambda step: known_layer(step, 1) or step.given["slots"].fill_(0),
    "other blocks": lambda step: known_layer(step, block_size=8),
    "rotated": lambda step: known_layer(step, rotate=True),
    "a list to write": lambda step: step.given.update(write=[step.given[x] for x in ("key", "value", "slots")]),
    "a pair to write": lambda step: step.given.update(write=(step.given["key"], step.given["slots"])),
}


@pytest.mark.parametrize("name", MISFITS)
def test_other_misfits_are_refused_alike(name):
    for seed in range(6):
        assert issubclass(compare(seed, MISFITS[name]), hal.HalError)


def test_a_shortcut_whose_blocks_have_grown_serves_no_paged_layer():
    spec, backend = hal.CacheSpec(num_kv_heads=1, head_dim=8, block_size=4, dtype="float32"), BACKENDS[0]
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=1), hal.ForwardMeta([[0]], [4], [1]))
    layer, q = backend.allocate(spec, 1), torch.randn(1, 1, 8)
    assert plan.run(q, layer).equal(plan.shortcut.run(q, layer, None, None))
    assert plan.shortcut.advanced(True).run(q, layer, None, None) is None


def test_a_mode_that_makes_stand_ins_is_refused_before_the_write():
    mode = lambda: FakeTensorMode(allow_non_fake_inputs=True)  # noqa: E731
    assert compare(0, lambda step: step.given.update(out=None), mode) is hal.HalError


@pytest.mark.parametrize("name", ["plain", *CHANGES])
def test_keys_in_no_cache_get_the_ordinary_outcome(name):
    """Both plans have advanced, or were made for the longer cache."""
    dtype = getattr(torch, random.Random(name).choice(FLOATS))
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=16, value_head_dim=8, dtype=dtype)
    attention = hal.AttentionSpec(num_heads=4, key_ranges=True)
    quick, ordinary = (
        backend.plan_uncached(
            spec, attention, hal.ForwardMeta.contiguous([n, n - 2], [1, 1], first_keys=[1, 0]), length=n
        )
        for backend, n in zip(BACKENDS, (4, 6), strict=True)
    )
    assert quick.advance() and quick.advance() and not ordinary.advance()
    shapes = {"q": (2, 4, 16), "key": (2, 2, 6, 16), "value": (2, 2, 6, 8)}
    for argument in random.Random(name).sample([*shapes], 3):
        given = {each: torch.randn(shape).to(dtype) for each, shape in shapes.items()}
        if name != "plain":
            given[argument] = CHANGES[name](given[argument])
        assert outcome_of(lambda: quick.run(**given)) == outcome_of(lambda: ordinary.run(**given))  # noqa: B023
    assert name != "plain" or quick._ahead == 2  # nothing has had to plan
