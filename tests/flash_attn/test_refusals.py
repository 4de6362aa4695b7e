"""A refused call names its cause, and appends nothing."""

import dataclasses
import math

import pytest
import torch

import hal
from hal.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from hal_backends.rocm import RocmBackend
from tests.flash_attn.oracle import int32


def decode(dim=8):
    (q, k, v), (k_cache, v_cache) = torch.randn(3, 2, 1, 2, dim), torch.zeros(2, 3, 4, 2, dim)
    return {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": int32([1, 3])}


def rotary(*shape):
    return {"rotary_cos": torch.ones(shape), "rotary_sin": torch.ones(shape)}


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


WRONG = [
    ("has 5 keys, but the cache has room for 4", lambda x: {"cache_seqlens": int32([1, 4])}),
    ("room for 4", lambda x: {"cache_seqlens": 2**70}),
    ("block_table has room for 4", lambda x: {"cache_seqlens": 4, "block_table": int32([[0], [1]])}),
    ("cannot be negative", lambda x: {"cache_seqlens": int32([1, -1])}),
    ("cache_seqlens, which is missing", lambda x: {"cache_seqlens": None}),
    ("cache_seqlens has shape", lambda x: {"cache_seqlens": int32([1])}),
    ("int32 or int64", lambda x: {"cache_seqlens": torch.ones(2)}),
    ("cache_batch_idx holds 3 for sequence 1", lambda x: {"cache_batch_idx": int32([0, 3])}),
    ("cache_batch_idx holds -1", lambda x: {"cache_batch_idx": int32([-1, 0])}),
    ("block_table holds 7", lambda x: {"cache_seqlens": 4, "block_table": int32([[0, 1], [7, 2]])}),
    ("block_table holds -1", lambda x: {"cache_seqlens": 7, "block_table": int32([[0, 1], [2, -1]])}),
    ("block_table has shape", lambda x: {"block_table": int32([0, 1])}),
    ("takes no cache_batch_idx", lambda x: {"block_table": int32([[0], [1]]), "cache_batch_idx": int32([0, 1])}),
    (r"must be \[blocks, block_size, dim\]", lambda x: {"block_table": int32([[[0], [1]], [[2], [2]]])}),
    ("cache_leftpad must be", lambda x: {"cache_leftpad": int32([2, 0])}),
    ("has one of 1", lambda x: {"k_cache": x["k_cache"][:1], "v_cache": x["v_cache"][:1]}),
    ("must agree", lambda x: {"v_cache": x["v_cache"][:, :3]}),
    ("overlap", lambda x: {"v_cache": x["k_cache"]}),
    ("multiple of the 2 KV heads", lambda x: {"q": x["q"][:, :, :1]}),
    ("Make them alike", lambda x: {"q": x["q"].half()}),
    ("Convert it to float16", lambda x: {"q": x["q"].double()}),
    ("q's storage was freed", lambda x: {"q": freed(x["q"])}),
    ("v must be a torch.Tensor", lambda x: {"v": None}),
    ("v is torch.float16", lambda x: {"v": x["v"].half()}),
    ("k is torch.float32 of shape", lambda x: {"k": x["k"].transpose(0, 1)}),
    ("q requires gradients", lambda x: {"q": x["q"].clone().requires_grad_()}),
    ("alibi_slopes is", lambda x: {"alibi_slopes": torch.ones(3)}),
    ("window_size must be", lambda x: {"window_size": 4}),
    ("scale must be a finite", lambda x: {"softmax_scale": math.inf}),
    ("softcap must be", lambda x: {"softcap": math.nan}),
    ("must be numbers", lambda x: {"softcap": None}),
    ("has 3 positions, but this call needs 4", lambda x: rotary(3, 2)),
    ("rotary_dim of at most", lambda x: rotary(4, 30)),
    ("rotary_sin must be", lambda x: {"rotary_cos": torch.ones(4, 2)}),
    ("only when appending", lambda x: rotary(4, 2) | {"k": None, "v": None}),
]


@pytest.mark.parametrize("dim", [8, 59])
@pytest.mark.parametrize(("message", "change"), WRONG, ids=[message for message, _ in WRONG])
def test_bad_input(message, change, dim):
    call = decode(dim)
    expected = flash_attn_with_kvcache(**call)
    call["k_cache"].zero_(), call["v_cache"].zero_()
    with pytest.raises(hal.HalError, match=message):
        flash_attn_with_kvcache(**call | change(call))
    assert not call["k_cache"].any()
    assert not call["v_cache"].any()
    assert torch.equal(flash_attn_with_kvcache(**call), expected)


@pytest.mark.parametrize(
    ("lacks", "option"),
    [("lse", {"return_softmax_lse": True}), ("softcap", {"softcap": 5.0}), ("window", {"window_size": (1, 0)})],
)
def test_an_option_that_the_backend_lacks(use, lacks, option):
    backend, call = hal.get_backend("cpu"), decode()
    backend.capabilities = dataclasses.replace(backend.capabilities, **{lacks: False})
    use(backend)
    with pytest.raises(hal.UnsupportedError, match=f"(?i){lacks}"):
        flash_attn_with_kvcache(**call, **option)
    assert not call["k_cache"].any()


def test_the_variable_is_read_at_each_call(monkeypatch):
    call = decode()
    flash_attn_with_kvcache(**call)
    monkeypatch.setenv("HAL_BACKEND", "iluvatar")
    with pytest.raises(hal.UnsupportedError, match="iluvatar does not support cache dtype float32"):
        flash_attn_with_kvcache(**call)


def test_a_graph_may_not_capture_a_remembered_plan(monkeypatch):
    capturing, q = [], torch.randn(1, 4, 2, 8)
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: bool(capturing), raising=False)
    flash_attn_func(q, q, q)
    capturing.append(True)
    with pytest.raises(hal.UnsupportedError, match="captured"):
        flash_attn_func(q, q, q)


def test_dropout_and_gradients():
    q, offsets = torch.randn(1, 4, 2, 8), int32([0, 4])
    with pytest.raises(hal.UnsupportedError, match="dropout_p"):
        flash_attn_func(q, q, q, 0.1)
    with pytest.raises(hal.UnsupportedError, match="dropout_p"):
        flash_attn_varlen_func(q[0], q[0], q[0], offsets, offsets, 4, 4, 0.1)
    learned = torch.nn.Parameter(q)
    for call in (flash_attn_func, torch.compile(flash_attn_func, backend="eager")):
        with pytest.raises(hal.UnsupportedError, match="v requires gradients"):
            call(q, q, learned)
    with torch.no_grad():
        assert torch.equal(flash_attn_func(q, q, learned), flash_attn_func(q, q, q))


@pytest.mark.parametrize(
    ("cu_q", "cu_k", "message"),
    [
        ([0, 5], [0, 4], "cu_seqlens_q ends at 5"),
        ([0, 4], [0, 5], "cu_seqlens_k ends at 5"),
        ([0, 3, 2], [0, 2, 4], "never decrease"),
        ([-1, 4], [0, 4], "not negative"),
        ([0, 4], [0, 2, 4], "cu_seqlens_k has shape"),
        ([], [], "cu_seqlens_q has shape"),
    ],
)
def test_bad_offsets(cu_q, cu_k, message):
    q = torch.randn(4, 2, 8)
    with pytest.raises(hal.HalError, match=message):
        flash_attn_varlen_func(q, q, q, int32(cu_q), int32(cu_k), 4, 4)


@pytest.mark.full
@pytest.mark.parametrize(
    "wrong",
    [
        {"cache_seqlens": int32([1, 4])},
        {"cache_seqlens": int32([1, -1])},
        {"block_table": int32([[0], [-1]])},
        {"block_table": torch.tensor([[0], [2**62]])},
    ],
)
def test_on_a_gpu_a_bad_index_is_flagged_without_waiting_and_writes_no_other_slot(use, wrong):
    backend, call = use(RocmBackend.emulator()), decode()
    backend.proves_kernels = False
    flash_attn_with_kvcache(**call | wrong)
    with pytest.raises(hal.HalError, match="slot outside the layer"):
        backend.check_errors()
    assert call["k_cache"].flatten(2).any(2).nonzero().tolist() == [[0, 1]]
