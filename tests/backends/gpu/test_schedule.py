"""Work lists cover each visible (query, key) pair once, and stay within what a capacity sets aside."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal_backends._gpu.layouts import Item, Merge
from hal_backends._gpu.schedule import Scheduler, Tiling


def step_of(kv_lens, q_lens, key_ranges=None):
    kv_lens = torch.tensor(kv_lens, dtype=torch.int32)
    sizes = {"kv_lens": kv_lens, "q_lens": torch.tensor(q_lens), "table_starts": torch.zeros_like(kv_lens)}
    return SimpleNamespace(**sizes, key_ranges=key_ranges, device_kv_lens=None)


def scheduler_of(group, lists, tilings, **attention):
    return Scheduler(hal.AttentionSpec(num_heads=group, **attention), group, lists, *tilings)


@st.composite
def problems(draw):
    lists, window = draw(st.sampled_from([1, 3])), draw(st.sampled_from([None, None, 1, 70, 300]))
    tilings = [Tiling(draw(st.sampled_from(rows)), draw(st.integers(1, 40)), 64) for rows in ([16, 32], [32, 128])]
    chunk, top_k = draw(st.sampled_from([None, None, 9, 256])), draw(st.sampled_from([None, None, None, 5, 300]))
    rules = {"causal": bool(window or chunk) or draw(st.booleans()), "window": window, "chunk": chunk, "top_k": top_k}
    scheduler = scheduler_of(draw(st.sampled_from([1, 3, 8, 71])), lists, tilings, **rules)
    q_lens = draw(st.lists(st.sampled_from([0, 1, 1, 2, 5, 17, 40]), min_size=1, max_size=4))
    kv_lens = [[draw(st.integers(0, 700)) for _ in range(lists)] for _ in q_lens]
    ranges = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 700, (sum(q_lens), 2), dtype=np.int32)
    return scheduler, kv_lens, q_lens, torch.from_numpy(np.sort(ranges)) if draw(st.booleans()) else None


@settings(max_examples=120)
@given(problems())
def test_work_is_complete_disjoint_and_within_capacity(problem):
    scheduler, kv_lens, q_lens, ranges = problem
    work, group, tokens = scheduler.work(step_of(kv_lens, q_lens, ranges)), scheduler.group, sum(q_lens)
    visits = np.zeros((scheduler.lists, tokens * group, 700), np.int8)
    finished = np.zeros(visits.shape[:2], int)
    partial_owner = {}
    for item in (*work.narrow, *work.wide):
        rows = item[Item.TOKEN] * group + item[Item.MEMBER] + np.arange(item[Item.ROWS])
        visits[item[Item.HEAD], rows, item[Item.BEGIN] : item[Item.END]] += 1
        if item[Item.PARTIAL] < 0:
            finished[item[Item.HEAD], rows] += 1
        for place, row in enumerate(rows if item[Item.PARTIAL] >= 0 else ()):
            assert partial_owner.setdefault(item[Item.PARTIAL] + place, (item[Item.HEAD], row))[1] == row
    assert sorted(partial_owner) == list(range(work.partial_rows))
    for merge in work.merges:
        for place in range(merge[Merge.ROWS]):
            target = merge[Merge.HEAD], merge[Merge.TOKEN] * group + merge[Merge.MEMBER] + place
            finished[target] += 1
            for split in range(merge[Merge.SPLITS]):
                assert partial_owner.pop(merge[Merge.PARTIAL] + split * merge[Merge.STRIDE] + place) == target
    assert not partial_owner
    assert (finished == 1).all()
    assert visits.max(initial=0) <= 1

    keys, start, attention = np.arange(700), 0, scheduler.attention
    for lengths, q_len in zip(kv_lens, q_lens, strict=True):
        for head, kv_len in enumerate(lengths):
            position = kv_len - q_len + np.arange(q_len).repeat(group)[:, None]
            seen = (keys < kv_len) & ((keys <= position) | (not attention.causal))
            seen &= position - keys < (attention.window or 999)
            seen &= (keys // attention.chunk == position // attention.chunk) if attention.chunk else True
            visited = visits[head, start * group : (start + q_len) * group].astype(bool)
            if attention.top_k:
                assert (visited == (keys < attention.top_k)).all()
                continue
            assert not visited[:, ~seen.any(0)].any(), "a key that no query sees may hold NaN, or have no block"
            if ranges is not None:
                begin, end = ranges.numpy()[start : start + q_len].repeat(group, 0).T[..., None]
                seen &= (begin <= keys) & (keys < end)
            assert visited[seen].all()
        start += q_len

    sizes = {"seqs": len(q_lens), "tokens": max(tokens, 1), "kv_len": max(*map(max, kv_lens), 1)}
    for capacity in (hal.Capacity(**sizes), hal.Capacity(**sizes, q_len=max(*q_lens, 1))):
        assert all(
            need <= most for need, most in zip(work.sizes, scheduler.most(capacity, capacity.tokens), strict=True)
        )


def test_one_long_sequence_fills_the_gpu_and_a_window_bounds_the_work():
    tilings = Tiling(16, 64, 256), Tiling(128, 16, 1024)
    step = step_of([[32768]], [1])
    items = scheduler_of(4, 1, tilings).work(step).narrow
    assert (items[:, Item.END] - items[:, Item.BEGIN]).tolist() == [512] * 64
    items = scheduler_of(4, 1, tilings, window=200).work(step).narrow
    assert items[:, [Item.BEGIN, Item.END]].tolist() == [[32568, 32768]]
    items = scheduler_of(4, 1, tilings, chunk=100).work(step).narrow
    assert items[:, [Item.BEGIN, Item.END]].tolist() == [[32700, 32768]]
    items = scheduler_of(4, 1, tilings).work(step_of([[32768]], [1], torch.tensor([[500, 700]]))).narrow
    assert items[:, [Item.BEGIN, Item.END]].tolist() == [[500, 700]]
