import copy
import math

import pytest
import torch

import hal

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32")
PER_HEAD = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32", per_head=True)
ATTENTION = hal.AttentionSpec(num_heads=2)


@pytest.mark.parametrize(("q_lens", "mode"), [([1, 0, 1], "DECODE"), ([3, 0, 2], "EXTEND"), ([3, 1, 0], "MIXED")])
def test_the_mode_follows_the_lengths(q_lens, mode):
    found = hal.ForwardMeta([[0]] * 3, [3] * 3, q_lens).mode
    assert found is hal.ForwardMode[mode]
    assert (found.is_decode(), found.is_prefill(), found.is_mixed()) == tuple(
        mode == m for m in ("DECODE", "EXTEND", "MIXED")
    )


@pytest.mark.parametrize("kv_lens", [[[1, 2], [3, 4]], [1, 2, 3, 4], [0, 1, 3, 6, 10]])
def test_per_head_lengths_come_in_three_forms(kv_lens):
    assert hal.ForwardMeta([[[0], [1]], [[2], [3]]], kv_lens, [1, 1]).kv_lens.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        (SPEC, ([[0]], [5], [1]), "needs 2 blocks"),
        (SPEC, ([[0, -1]], [5], [1]), "block id -1 at entry 1"),
        (SPEC, ([[2**32]], [1], [1]), "block id 4294967296"),
        (SPEC, ([[0]], [-1], [1]), "kv_lens holds -1"),
        (SPEC, ([[0]], [1, 1], [1]), "kv_lens has shape"),
        (SPEC, (torch.zeros(1, 1), [1], [1]), "int32 or int64"),
        (SPEC, ([[[0], [1]]], [1, 1], [1]), "rank 3"),
        (PER_HEAD, ([[0]], [1], [1]), "rank 2"),
    ],
)
def test_a_wrong_batch_is_refused(backend, spec, arguments, message):
    with pytest.raises(hal.HalError, match=message):
        backend.plan(spec, ATTENTION, hal.ForwardMeta(*arguments))


def test_a_plan_keeps_its_own_copy_and_survives_a_refused_update(backend):
    layer, table = backend.allocate(SPEC, 2), torch.tensor([[1]], dtype=torch.int32)
    layer.value[1] = 7
    plan = backend.plan(
        SPEC, ATTENTION, hal.ForwardMeta(table, [2], [1]), capacity=hal.Capacity(seqs=1, tokens=1, kv_len=4)
    )
    table[0] = 10**9
    with pytest.raises(hal.HalError, match="kv_len=5"):
        plan.update(hal.ForwardMeta([[0, 1]], [5], [1]))
    assert isinstance(plan, hal.Plan)
    assert (plan.run(torch.zeros(1, 2, 8), layer) == 7).all()


def test_a_copy_of_a_plan_and_its_layer_is_independent():
    backend, q = hal.get_backend("reference"), torch.zeros(1, 2, 8)
    plan, layer = backend.plan(SPEC, ATTENTION, hal.ForwardMeta([[0]], [1], [1])), backend.allocate(SPEC, 2)
    other_plan, other_layer = copy.deepcopy((plan, layer))
    other_layer.value[1] = 7
    other_plan.update(hal.ForwardMeta([[1]], [1], [1]))
    assert (other_plan.run(q, other_layer) == 7).all()
    assert not plan.run(q, other_layer).any() and not other_plan.run(q, layer).any()


def test_the_output_may_be_the_query(backend):
    layer = backend.allocate(SPEC, 1)
    backend.write(layer, *torch.randn(2, 4, 2, 8), range(4))
    plan, q = backend.plan(SPEC, ATTENTION, hal.ForwardMeta([[0]], [4], [4])), torch.randn(4, 2, 8)
    right = plan.run(q, layer)
    assert plan.run(q, layer, out=q) is q
    assert torch.equal(q, right)


def test_overlapping_cache_tensors_are_refused(backend):
    key = torch.zeros(1, 2, 4, 8)
    with pytest.raises(hal.HalError, match="overlap"):
        backend.wrap(SPEC, key, key)
    with pytest.raises(hal.HalError, match="overlaps itself"):
        backend.wrap(SPEC, key.expand(3, -1, -1, -1), torch.zeros(3, 2, 4, 8))


def test_an_absurd_allocation_is_an_error(backend):
    with pytest.raises(hal.HalError, match="Cannot allocate"):
        backend.allocate(hal.CacheSpec(num_kv_heads=2**20, head_dim=512, dtype="float32"), 2**31 - 1)


def test_merging_weighs_by_the_natural_logarithm():
    one, three = torch.zeros(1, 1), torch.full((1, 1), math.log(3))
    out, lse = hal.merge_states(torch.zeros(1, 1, 2), one, torch.full((1, 1, 2), 4.0), three)
    assert (out[0, 0, 0].item(), lse.item()) == pytest.approx((3.0, math.log(4)))


def test_merging_nothing_gives_nothing():
    nothing = torch.full((1, 1, 2), math.nan), torch.full((1, 1), -math.inf)
    out, lse = hal.merge_states(*nothing, *nothing)
    assert (out.tolist(), lse.item()) == ([[[0.0, 0.0]]], -math.inf)
