"""What is remembered between calls saves work, stays right, and holds nothing of the caller's."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import hal
from hal.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.flash_attn.oracle import assert_close, attend, int32


def paged(seed):
    generator = torch.Generator().manual_seed(seed)
    call = {name: torch.randn(2, 1, 2, 8, generator=generator) for name in ("q", "k", "v")}
    call |= {name: torch.randn(6, 4, 2, 8, generator=generator) for name in ("k_cache", "v_cache")}
    table = torch.randperm(6, generator=generator).int().view(2, 3)
    slopes = torch.rand(2, generator=generator)
    return call | {"block_table": table, "cache_seqlens": int32([5, 8]) + seed % 3, "alibi_slopes": slopes}


def check(call):
    out = flash_attn_with_kvcache(**call)
    for seq, length in enumerate(call["cache_seqlens"].tolist()):
        first = int(call["cache_leftpad"][seq]) if "cache_leftpad" in call else 0
        blocks = call.get("block_table", call.get("cache_batch_idx"))[seq].view(-1)
        k, v = (call[name][blocks].flatten(0, 1)[first : length + 1] for name in ("k_cache", "v_cache"))
        assert torch.equal(k[-1], call["k"][seq, 0])
        expected = attend(call["q"][seq], k.unbind(1), v.unbind(1), alibi_slopes=call["alibi_slopes"])
        assert_close(out[seq], expected[0], out.dtype)


def contiguous(seed):
    call = paged(seed)
    rows, lengths = call.pop("block_table")[:, 0].clone(), int32([2, 3]).roll(seed)
    return call | {"cache_batch_idx": rows, "cache_seqlens": lengths, "cache_leftpad": int32([seed, 1])}


def moved(tensor, new):
    tensor.resize_(10_000).resize_(new.shape).copy_(new)


CHANGES = {
    "copy_": torch.Tensor.copy_,
    "data.copy_": lambda tensor, new: tensor.data.copy_(new),
    "data =": lambda tensor, new: setattr(tensor, "data", new),
    "numpy": lambda tensor, new: np.copyto(tensor.numpy(), new.numpy()),
    "set_": torch.Tensor.set_,
    "resize_": moved,
}


@pytest.mark.parametrize("make", [paged, contiguous])
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_any_tensor_may_change_in_place(change, inference, make):
    with torch.inference_mode(inference):
        call = make(0)
        for name, new in make(1).items():
            check(call)
            CHANGES[change](call[name], new)
            call["k"].add_(1)
        check(call)


@pytest.mark.parametrize("shape", [(2,), (2, 1), (2, 2)], ids=["paged", "one head", "per head"])
def test_only_the_lengths_change_from_step_to_step(shape):
    kv_heads, per_head = shape[-1], len(shape) == 2
    table, lengths = torch.randperm(12)[: 3 * math.prod(shape)].view(*shape, 3), torch.zeros(shape, dtype=torch.int32)
    caches, rows = torch.zeros(2, 12, 4, *[kv_heads] * (not per_head), 8), torch.randn(3, 2, 9, kv_heads, 8)
    table[..., 2] = -1
    for length in [*range(8), 2]:
        lengths[:], (q, k, v) = length, rows[:, :, length : length + 1]
        out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table)
        assert_close(out[1], attend(q[1], *rows[1:, 1, : length + 1].transpose(1, 2))[0], q.dtype)
    with pytest.raises(hal.HalError, match="block_table holds -1"):
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths + 6, block_table=table)


def test_a_cache_may_be_laid_out_anew_at_the_same_address():
    call = paged(0)
    check(call)
    call["k_cache"].as_strided_((6, 4, 2, 8), (64, 8, 32, 1))
    check(call)
    call["k_cache"].untyped_storage().resize_(0)
    with pytest.raises(hal.HalError, match="freed"):
        check(call)


def test_offsets_may_change_in_place():
    call, offsets = paged(0), [int32([0, 1, 2]), int32([0, 3, 9])]
    q, caches, table = call["q"][:, 0], [call["k_cache"], call["v_cache"]], call["block_table"]
    for tensor, new in ((table, table), (offsets[1], [0, 4, 9]), (table, table.flip(0)), (offsets[0], [0, 0, 2])):
        tensor.numpy()[:] = np.asarray(new)
        out = flash_attn_varlen_func(q, *caches, *offsets, 2, 9, block_table=table)
        k, v = (cache[table[1]].flatten(0, 1)[: 9 - offsets[1][1]].unbind(1) for cache in caches)
        assert_close(out[offsets[0][1] :], attend(q[offsets[0][1] :], k, v)[0], q.dtype)


def test_a_step_is_planned_once_for_each_kind_of_layer(monkeypatch):
    updates, update = [], hal.BasePlan.update
    monkeypatch.setattr(hal.BasePlan, "update", lambda plan, meta: (updates.append(plan), update(plan, meta)))
    for step in range(3):
        for layer in range(6):
            call = paged(0)
            call["cache_seqlens"] += step
            flash_attn_with_kvcache(**call, window_size=(4 if layer % 2 else -1, 0))
    assert (len(updates), len(set(updates))) == (6, 2)


def test_no_tensor_is_kept_alive():
    call = paged(0)
    check(call)
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in call.values()]
    del call
    assert all(storage.expired() for storage in storages)


def test_ever_new_shapes_do_not_pile_up():
    def plans_after(lengths):
        for length in lengths:
            flash_attn_func(torch.ones(1, 1, 1, 8), *torch.ones(2, 1, length, 1, 8))
        gc.collect()
        return sum(issubclass(type(each), hal.BasePlan) for each in gc.get_objects())

    assert plans_after(range(1, 100)) >= plans_after(range(100, 200))


def test_threads_with_batches_of_one_shape():
    def work(seed):
        call = paged(seed)
        for _ in range(40):
            call["k"].add_(0.1)
            check(call)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
