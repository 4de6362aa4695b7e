"""The calls give FlashAttention's results, on every kind of backend."""

import dataclasses
import inspect
import math

import numpy as np
import pytest
import torch

import hal
from examples.x_packed_plugin.hal_x_packed import XPackedBackend
from hal.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from hal_backends.rocm import RocmBackend
from tests.flash_attn.oracle import Draw, assert_close, attend, check_func, check_kvcache, check_varlen, int32

each_call = pytest.mark.parametrize("check", [check_func, check_varlen, check_kvcache])
HALVES = torch.float16, torch.bfloat16


def check_seeds(check, count, **limits):
    for seed in range(count):
        try:
            check(Draw(seed, **limits))
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise


def test_the_arguments_have_flash_attentions_names_order_and_defaults():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(x.name if x.default is x.empty else f"{x.name}={x.default}" for x in parameters)

    rules = "softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0"
    shared = f"dropout_p=0.0 {rules} alibi_slopes=None deterministic=False return_attn_probs=False"
    assert signature(flash_attn_func) == f"q k v {shared}"
    assert signature(flash_attn_varlen_func) == (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {shared} block_table=None"
    )
    assert signature(flash_attn_with_kvcache) == (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None "
        f"cache_leftpad=None block_table=None {rules} rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    )


@each_call
@pytest.mark.parametrize(("name", "count"), [("cpu", 150), ("reference", 30)])
def test_random_calls(check, name, count, monkeypatch):
    monkeypatch.setenv("HAL_BACKEND", name)
    check_seeds(check, count)


@each_call
def test_a_backend_of_one_layout_and_block_size_gets_copies(check, monkeypatch):
    monkeypatch.setenv("HAL_BACKEND", "iluvatar")
    check_seeds(check, 20, dtypes=HALVES, plain=True)


@each_call
def test_a_backend_with_its_own_layout_never_reads_unused_slots(check, use):
    use(XPackedBackend())
    check_seeds(check, 20, dtypes=HALVES, plain=True)


@each_call
def test_a_strided_backend_that_lacks_nhd(check, use):
    backend = hal.get_backend("cpu")
    backend.capabilities = dataclasses.replace(backend.capabilities, layouts=("HND",))
    use(backend)
    check_seeds(check, 20)


@pytest.mark.full
@pytest.mark.parametrize(("check", "count"), [(check_func, 3), (check_varlen, 4), (check_kvcache, 50)])
def test_emulated_gpu_kernels(check, count, use):
    backend = use(RocmBackend.emulator())
    backend.proves_kernels = False
    check_seeds(check, count, dims=(32, 59), longest=40)
    backend.check_errors()


def test_autocast_changes_nothing():
    q, slopes = torch.randn(2, 3, 2, 8).bfloat16(), torch.rand(2, 2)
    with torch.autocast("cpu", torch.float16):
        out = flash_attn_func(q, q, q, alibi_slopes=slopes)
    assert torch.equal(out, flash_attn_func(q, q, q, alibi_slopes=slopes))


def test_more_queries_than_keys_leave_the_first_blind():
    q, k, v = (
        torch.zeros(1, 5, 1, 8),
        torch.zeros(1, 2, 1, 8),
        torch.tensor([2.0, 4.0]).view(1, 2, 1, 1).repeat(1, 1, 1, 8),
    )
    out, lse, probabilities = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert out[0, :, 0, 0].tolist() == pytest.approx([0, 0, 0, 2, 3])
    assert lse[0, 0].tolist() == pytest.approx([math.inf] * 3 + [0, math.log(2)])
    assert probabilities.shape == (0,)


@pytest.mark.parametrize("dim", [8, 59])
def test_a_batch_of_no_sequences(dim):
    q, cache, none = torch.zeros(0, 1, 2, dim), torch.zeros(3, 4, 2, dim), int32([])
    assert flash_attn_func(q, q, q, alibi_slopes=torch.zeros(0, 2)).shape == q.shape
    assert flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=none).shape == q.shape
    assert flash_attn_varlen_func(q[:, 0], q[:, 0], q[:, 0], int32([0]), int32([0]), 0, 0).shape == (0, 2, dim)


def test_a_head_too_wide_for_the_best_backend_goes_to_the_next():
    q, k, v = torch.randn(3, 1, 4, 1, 1000)
    with pytest.warns(UserWarning, match="slow reference"):
        out = flash_attn_func(q, k, v)
    assert_close(out[0], attend(q[0], k[0].unbind(1), v[0].unbind(1))[0], q.dtype)


@pytest.mark.parametrize("dim", [8, 59])
def test_blocks_behind_a_window_may_have_been_freed(dim):
    q, (k, v), options = (
        torch.randn(1, 2, 2, dim),
        torch.randn(2, 3, 4, 2, dim),
        {"causal": True, "window_size": (3, 0)},
    )
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=13, block_table=int32([[-1, 99, 1, 2]]), **options)
    assert_close(out[0], attend(q[0], *(x[1:].flatten(0, 1)[:5].unbind(1) for x in (k, v)), **options)[0], q.dtype)


def test_numpy_arrays_are_taken_in_place():
    rows, caches = torch.randn(3, 2, 1, 2, 8), np.zeros((2, 2, 4, 2, 8), np.float32)
    out = flash_attn_with_kvcache(rows[0].numpy(), *caches, *rows[1:].numpy(), cache_seqlens=np.zeros(2, np.int32))
    assert np.array_equal(caches[:, :, :1], rows[1:])
    assert_close(out, rows[2], out.dtype)


@pytest.mark.parametrize("dim", [8, 59])
def test_a_cache_from_inference_mode_is_appended_to_outside_it(dim):
    with torch.inference_mode():
        k_cache, v_cache = torch.zeros(2, 1, 4, 2, dim)
    q, k, v = torch.randn(3, 1, 1, 2, dim)
    assert_close(flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0), v, q.dtype)
    assert torch.equal(k_cache[:, :1], k)


def test_calls_without_a_cache_compile_into_one_graph():
    def model(qkv, offsets, slopes):
        q, k, v = (qkv * 2).unbind(2)
        out, lse, _ = flash_attn_func(q, k, v, window_size=(2, 1), alibi_slopes=slopes, return_attn_probs=True)
        packed = flash_attn_varlen_func(out[0], k[1], v[1], offsets, offsets, 9, 9, causal=True, softmax_scale=0.3)
        return packed + 1, lse * 2

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for tokens, split in ((5, 1), (5, 3), (7, 2)):
        arguments = torch.randn(2, tokens, 3, 2, 12), int32([0, split, tokens]), torch.rand(2)
        torch.testing.assert_close(compiled(*arguments), model(*arguments))


def test_a_call_on_a_cache_runs_between_compiled_graphs():
    def model(rows, caches, length):
        return flash_attn_with_kvcache(rows[0] * 2, *caches, *rows[1:], cache_seqlens=length) + 1

    ours, theirs = torch.zeros(2, 2, 1, 16, 2, 8)
    compiled = torch.compile(model, backend="aot_eager")
    for length, rows in enumerate(torch.randn(12, 3, 1, 1, 2, 8)):
        torch.testing.assert_close(compiled(rows, ours, length), model(rows, theirs, length))
    assert torch.equal(ours, theirs)
    torch.compiler.reset()
    with pytest.raises(Exception, match="Drop fullgraph"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(rows, ours, 0)
