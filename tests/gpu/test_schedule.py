"""Work lists cover each visible (query, key) pair once, and stay within what a capacity sets aside."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal_backends._gpu.layouts import Item, Merge
from hal_backends._gpu.schedule import Scheduler, Tiling


def step_of(kv_lens, q_lens):
    kv_lens = torch.tensor(kv_lens, dtype=torch.int32)
    tables = torch.zeros((*kv_lens.shape, 1), dtype=torch.int32)
    return hal.Step(tables, kv_lens, torch.tensor(q_lens, dtype=torch.int32), sum(q_lens), int(kv_lens.max()), 1)


@st.composite
def problems(draw):
    lists, window = draw(st.sampled_from([1, 3])), draw(st.sampled_from([None, None, 1, 70, 300]))
    tilings = [Tiling(draw(st.sampled_from(rows)), draw(st.integers(1, 40)), 64) for rows in ([16, 32], [32, 128])]
    causal = window is not None or draw(st.booleans())
    scheduler = Scheduler(draw(st.sampled_from([1, 3, 8, 71])), lists, causal, window, *tilings)
    q_lens = draw(st.lists(st.sampled_from([0, 1, 1, 2, 5, 17, 40]), min_size=1, max_size=4))
    kv_lens = [[draw(st.integers(0, 700)) for _ in range(lists)] for _ in q_lens]
    return scheduler, kv_lens, q_lens


@settings(max_examples=120)
@given(problems())
def test_work_is_complete_disjoint_and_within_capacity(problem):
    scheduler, kv_lens, q_lens = problem
    work, group, tokens = scheduler.work(step_of(kv_lens, q_lens)), scheduler.group, sum(q_lens)
    visits = np.zeros((scheduler.lists, tokens * group, 700), np.int8)
    finished = np.zeros(visits.shape[:2], int)
    partial_owner = {}
    for item in (*work.narrow, *work.wide):
        rows = item[Item.TOKEN] * group + item[Item.LANE] + np.arange(item[Item.ROWS])
        visits[item[Item.HEAD], rows, item[Item.BEGIN] : item[Item.END]] += 1
        if item[Item.PARTIAL] < 0:
            finished[item[Item.HEAD], rows] += 1
        for place, row in enumerate(rows if item[Item.PARTIAL] >= 0 else ()):
            assert partial_owner.setdefault(item[Item.PARTIAL] + place, (item[Item.HEAD], row))[1] == row
    assert sorted(partial_owner) == list(range(work.partial_rows))
    for merge in work.merges:
        for place in range(merge[Merge.ROWS]):
            target = merge[Merge.HEAD], merge[Merge.TOKEN] * group + merge[Merge.LANE] + place
            finished[target] += 1
            for split in range(merge[Merge.SPLITS]):
                assert partial_owner.pop(merge[Merge.PARTIAL] + split * merge[Merge.STRIDE] + place) == target
    assert not partial_owner
    assert (finished == 1).all()
    assert visits.max(initial=0) <= 1

    keys, start = np.arange(700), 0
    for lengths, q_len in zip(kv_lens, q_lens, strict=True):
        for head, kv_len in enumerate(lengths):
            distance = kv_len - q_len + np.arange(q_len).repeat(group)[:, None] - keys
            seen = (keys < kv_len) & ((distance >= 0) | (not scheduler.causal)) & (distance < (scheduler.window or 999))
            visited = visits[head, start * group : (start + q_len) * group].astype(bool)
            assert visited[seen].all()
            assert not visited[:, ~seen.any(0)].any(), "a key that no query sees may hold NaN, or have no block"
        start += q_len

    capacity = hal.Capacity(seqs=len(q_lens), tokens=max(tokens, 1), kv_len=max(*map(max, kv_lens), 1))
    needed = (*map(len, work[:4]), work.partial_rows)
    assert all(need <= most for need, most in zip(needed, scheduler.most(capacity), strict=True))


def test_one_long_sequence_fills_the_gpu_and_a_window_bounds_the_work():
    tilings = Tiling(16, 64, 256), Tiling(128, 16, 1024)
    step = step_of([[32768]], [1])
    items = Scheduler(4, 1, True, None, *tilings).work(step).narrow
    assert (items[:, Item.END] - items[:, Item.BEGIN]).tolist() == [512] * 64
    items = Scheduler(4, 1, True, 200, *tilings).work(step).narrow
    assert items[:, [Item.BEGIN, Item.END]].tolist() == [[32568, 32768]]
