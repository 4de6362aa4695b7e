"""The two calls that make a decode step cheap: `advance`, and a run that writes."""

import weakref

import pytest
import torch

import hal

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32", layout="NHD")
TABLES = [[3, 1], [0, 2]]


def filled(backend):
    return backend.wrap(SPEC, *torch.randn(2, 4, 4, 2, 8))


@pytest.mark.parametrize("capacity", [None, hal.Capacity(seqs=2, tokens=2, kv_len=8)])
@pytest.mark.parametrize("rules", [{}, {"window": 2}, {"chunk": 3}, {"key_ranges": True}])
def test_an_advanced_plan_is_the_next_steps(backend, rules, capacity):
    attention, layer, q = hal.AttentionSpec(num_heads=2, **rules), filled(backend), torch.randn(2, 2, 8)

    def plan_for(more):
        first_keys = [2, 0] if attention.key_ranges else None
        meta = hal.ForwardMeta(TABLES, [5 + more, 1 + more], [1, 1], first_keys=first_keys)
        return backend.plan(SPEC, attention, meta, capacity=capacity)

    plan = plan_for(0)
    for more in (1, 2, 3):
        assert plan.advance()
        assert plan.run(q, layer).equal(plan_for(more).run(q, layer))
        if more > 1:  # an option that only the ordinary way takes
            assert plan.run(q, layer, return_lse=True)[1].equal(plan_for(more).run(q, layer, return_lse=True)[1])
    assert not plan.advance()
    assert plan.run(q, layer).equal(plan_for(3).run(q, layer))


@pytest.mark.parametrize(
    ("rules", "batch"),
    [
        ({}, {"q_lens": [1, 0]}),
        ({}, {"q_lens": [2, 1]}),
        ({}, {"kv_lens": [5, 0]}),
        ({"key_ranges": True}, {"key_ranges": [[0, 5], [0, 1]]}),
        ({"key_ranges": True}, {"first_keys": [0, 1], "q_lens": [2, 1]}),
        ({"causal": False, "band": (1, 1)}, {}),
    ],
)
def test_a_step_that_does_not_tell_the_next_stays(backend, rules, batch):
    meta = hal.ForwardMeta(TABLES, **{"kv_lens": [5, 2], "q_lens": [1, 1]} | batch)
    plan, layer = backend.plan(SPEC, hal.AttentionSpec(num_heads=2, **rules), meta), filled(backend)
    before = plan.run(q := torch.randn(int(meta.q_lens.sum()), 2, 8), layer)
    assert not plan.advance()
    assert plan.run(q, layer).equal(before)


def test_advancing_keeps_to_the_capacity_and_a_refused_update_keeps_what_was_advanced(backend):
    attention, meta = hal.AttentionSpec(num_heads=2), hal.ForwardMeta(TABLES, [5, 2], [1, 1])
    with pytest.raises(hal.HalError, match="kv_len=6"):
        backend.plan(SPEC, attention, meta, capacity=hal.Capacity(seqs=2, tokens=2, kv_len=5)).advance()
    plan, layer, q = backend.plan(SPEC, attention, meta), filled(backend), torch.randn(2, 2, 8)
    first = plan.run(q, layer)
    assert plan.advance()
    second = plan.run(q, layer)
    with pytest.raises(hal.HalError, match="needs 3 blocks"):
        plan.update(hal.ForwardMeta(TABLES, [9, 2], [1, 1]))
    assert plan.run(q, layer, return_lse=True)[0].equal(second)
    plan.update(meta)
    assert plan.run(q, layer, return_lse=True)[0].equal(first)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_writes_first_and_not_at_all_if_it_is_refused(backend, compiled):
    layer, twin, (q, key, value) = backend.allocate(SPEC, 4), backend.allocate(SPEC, 4), torch.randn(3, 2, 2, 8)
    plan = backend.plan(SPEC, hal.AttentionSpec(num_heads=2), hal.ForwardMeta(TABLES, [5, 2], [1, 1]))
    write = key, value, torch.tensor([4, 1])

    def attend(q):
        return plan.run(q, layer, write=write)

    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    with pytest.raises(hal.HalError, match="q has dtype"):
        attend(q.half())
    assert not layer.key.any()
    backend.write(twin, *write)
    assert attend(q).equal(plan.run(q, twin))


def test_a_plan_with_no_cache_neither_writes_nor_keeps_the_keys(backend):
    plan = backend.plan_uncached(SPEC, hal.AttentionSpec(num_heads=2), hal.ForwardMeta.contiguous([3], [1]), length=3)
    q, key = torch.randn(1, 2, 8), torch.randn(1, 2, 3, 8)
    with pytest.raises(hal.HalError, match="nowhere to write"):
        plan.run(q, key, key, write=(q, q, [0]))
    plan.run(q, key, key, return_lse=True)
    key = weakref.ref(key)
    assert key() is None
