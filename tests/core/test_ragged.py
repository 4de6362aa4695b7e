import dataclasses
import itertools
import tracemalloc

import pytest
import torch

import hal

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32")
PER_HEAD = dataclasses.replace(SPEC, per_head=True)
ATTENTION = hal.AttentionSpec(num_heads=2)
WINDOW = hal.AttentionSpec(num_heads=2, window=3)


def ragged(lists, kv_lens, q_lens, **options):
    offsets = [0, *itertools.accumulate(map(len, lists))]
    return hal.ForwardMeta.ragged([*itertools.chain(*lists)], offsets, kv_lens, q_lens, **options)


@pytest.mark.parametrize(
    ("spec", "attention", "lists", "dense", "kv_lens", "q_lens"),
    [
        (SPEC, ATTENTION, [[5, 2, 7], [], [1]], [[5, 2, 7], [], [1]], [9, 0, 4], [2, 1, 4]),
        (SPEC, WINDOW, [[2, 7], [-1, 3], [99]], [[-1, 2, 7], [-1, 3], [0, 0]], [9, 8, 8], [2, 1, 0]),
        (PER_HEAD, WINDOW, [[4], [1, 0]], [[[-1, -1, 4], [1, 0]]], [[12, 5]], [1]),
    ],
)
def test_ragged_tables_attend_as_dense_ones(backend, spec, attention, lists, dense, kv_lens, q_lens):
    layer, q = backend.allocate(spec, 8), torch.randn(sum(q_lens), 2, 8)
    layer.key.normal_(), layer.value.normal_()
    plan = backend.plan(spec, attention, ragged(lists, kv_lens, q_lens))
    dense_plan = backend.plan(spec, attention, hal.ForwardMeta(dense, kv_lens, q_lens))
    assert torch.equal(plan.run(q, layer), dense_plan.run(q, layer))
    assert torch.equal(plan.step.block_tables, dense_plan.step.block_tables)
    assert plan.step.blocks_needed == dense_plan.step.blocks_needed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], [0, 1], [5], [1]), "has 1 ids for sequence 0, but its keys fill 2"),
        (([0, 1], [0, 2], [4], [1]), "has 2 ids for sequence 0, but its keys fill 1"),
        (([0, 1, -3], [0, 1, 3], [4, 5], [1, 1]), "block id -3 at entry 1 of sequence 1"),
        (([2**32], [0, 1], [4], [1]), "block id 4294967296"),
        (([0, 1], [0, 1], [4], [1]), "end at the 2 block_ids"),
        (([0], [0, 2, 1], [4, 4], [1, 1]), "never decrease"),
        (([0], [0], [4], [1]), "table_offsets has shape"),
        (([0], [0, 1], [-4], [1]), "kv_lens holds -4"),
        (([0], [0, 1], [[4]], [1]), "not per_head"),
    ],
)
def test_wrong_ragged_tables_are_refused(backend, arguments, message):
    with pytest.raises(hal.HalError, match=message):
        backend.plan(SPEC, ATTENTION, hal.ForwardMeta.ragged(*arguments))


def test_dense_tables_are_made_on_demand_and_can_be_replaced():
    meta = ragged([[2, 7], [3]], [9, 4], [1, 1], block_size=4)
    assert meta.block_tables.tolist() == [[-1, 2, 7], [3, -1, -1]]
    step = hal.get_backend("reference").plan(SPEC, WINDOW, meta).step
    replaced = dataclasses.replace(step, block_tables=step.block_tables + 1)
    assert replaced.block_ids[replaced.table_starts[0, 0] + 2] == 8


def test_very_uneven_python_lists_mean_what_padded_ones_do(backend):
    lists, kv_lens, q_lens = [[1, 0] * 200, [2, 99], [], *[[3]] * 200], [1597, 4, 9, *[2] * 200], [2, 1, 0, *[1] * 200]
    layer, q, meta = backend.allocate(SPEC, 4), torch.randn(203, 2, 8), hal.ForwardMeta(lists, kv_lens, q_lens)
    layer.key.normal_(), layer.value.normal_()
    assert meta.ragged_tables is not None and meta.block_tables[1, :3].tolist() == [2, 99, -1]
    padded = hal.ForwardMeta(meta.block_tables, kv_lens, q_lens)
    assert torch.equal(*(backend.plan(SPEC, ATTENTION, each).run(q, layer) for each in (meta, padded)))
    with pytest.raises(hal.HalError, match="block id -1 at entry 2 of sequence 1"):
        backend.plan(SPEC, WINDOW, hal.ForwardMeta(lists, [1597, 12, *kv_lens[2:]], q_lens))


@pytest.mark.parametrize("make", [ragged, hal.ForwardMeta])
def test_a_long_list_beside_short_ones_is_never_made_dense(backend, make):
    meta = make([range(250_000), *[[0]] * 1000], [10**6, *[4] * 1000], [1] * 1001)
    tracemalloc.start()
    plan = backend.plan(SPEC, ATTENTION, meta)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    assert "block_tables" not in {**vars(meta), **vars(plan.step)}


@pytest.mark.parametrize(
    ("lengths", "kv_lens", "q_lens"),
    [
        ({"cu_seqlens_k": [0, 3, 7], "cu_seqlens_q": [0, 2, 3]}, [3, 4], [2, 1]),
        ({"cu_seqlens_k": [0, 3, 7], "q_lens": [2]}, [[3, 4]], [2]),
        ({"kv_lens": [0, 3, 7], "cu_seqlens_q": [0, 2]}, [[3, 4]], [2]),
        ({"kv_lens": [3, 4], "q_lens": [2]}, [[3, 4]], [2]),
    ],
)
def test_lengths_come_in_every_form_that_dense_tables_take(lengths, kv_lens, q_lens):
    meta = hal.ForwardMeta.ragged([5, 2], [0, 1, 2], **lengths)
    assert (meta.kv_lens.tolist(), meta.q_lens.tolist()) == (kv_lens, q_lens)
