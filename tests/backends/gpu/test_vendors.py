"""FlashInfer and vllm-xpu-kernels. The `full` tests run the packages' own Python (`make vendors-check`).

Their native kernels need a device. FlashInfer's are replaced by torch code that reads the arguments as its CUDA source
does. vllm-xpu-kernels has such code of its own, which it uses for a kernel that was not compiled.
"""

import importlib.machinery
import importlib.util
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import hal
from hal_backends._gpu.plan import GpuPlan
from hal_backends.cuda import _flashinfer
from hal_backends.xpu import _vllm_kernels
from tests.backends.gpu.support import Problem, fresh_emulator

DECODE, MIXED = [(200, 1), (64, 1), (1, 1)], [(200, 1), (130, 20), (33, 33)]
KERNELS = {"cuda": "flashinfer", "xpu": "vllm-xpu-kernels"}
MLA = {"num_kv_heads": 1, "head_dim": 576, "latent_dim": 512}


@pytest.fixture(autouse=True)
def _tables_on_the_host(monkeypatch):
    """An emulator's device is the host, so it would leave them unchecked."""
    monkeypatch.setattr(GpuPlan, "bounds_block_ids", False)


@pytest.fixture
def ask(monkeypatch):
    def problem(name, cache, attention, lengths):
        monkeypatch.setenv("HAL_KERNEL", KERNELS[name])
        spec = hal.CacheSpec(**{"num_kv_heads": 2, "head_dim": 64, "dtype": "bfloat16"} | cache)
        return Problem(fresh_emulator(name), spec, hal.AttentionSpec(**{"num_heads": 6} | attention), lengths)

    return problem


def assert_computed_by_the_library(case, with_lse):
    """The Triton kernels would hide a wrong output that is not finite, so none may run."""
    for tensor in case.layer.block_tensors().values():
        tensor.copy_(tensor.float().nan_to_num(50.0))
    plan = case.backend.plan(case.spec, case.attention, case.ragged_meta())
    with mock.patch.object(case.backend.runtime, "launch"):
        actual = plan.run(case.q, case.layer, return_lse=with_lse)
    assert plan.kernel == KERNELS[case.backend.name], plan.passed_over
    expected = case.expected()
    case.assert_close(actual, expected if with_lse else expected[0])


def test_neither_is_imported_or_used_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(_flashinfer, "find_flashinfer", pytest.fail)
    monkeypatch.setattr(_vllm_kernels, "find_vllm_kernels", pytest.fail)
    spec, meta = hal.CacheSpec(num_kv_heads=2, head_dim=64, dtype="bfloat16"), hal.ForwardMeta([[0]], [1], [1])
    for name, kernel in KERNELS.items():
        plan = fresh_emulator(name).plan(spec, hal.AttentionSpec(num_heads=2), meta)
        assert "HAL_KERNEL" in plan.passed_over[kernel]


@pytest.mark.parametrize(("name", "module"), [("cuda", "flashinfer"), ("xpu", "vllm_xpu_kernels")])
def test_a_missing_library_is_named_in_the_plans_account(ask, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    case = ask(name, {}, {}, DECODE)
    assert "Install" in case.backend.plan(case.spec, case.attention, case.meta).passed_over[KERNELS[name]]


@pytest.mark.parametrize(
    ("name", "cache", "attention", "lengths", "reason"),
    [
        ("cuda", {"dtype": "int8"}, {}, DECODE, "only float16"),
        ("cuda", {"rotate": True}, {}, DECODE, "no value_dtype or rotate"),
        ("cuda", {"head_dim": 80}, {}, DECODE, "64, 128 or 256"),
        ("cuda", {"per_head": True}, {}, DECODE, "per-head"),
        ("cuda", {}, {"sinks": True}, DECODE, "sinks"),
        ("cuda", {}, {"scale": -1.0}, DECODE, "positive scale"),
        ("cuda", {}, {"chunk": 8}, DECODE, "no chunk"),
        ("cuda", MLA, {"scale": 0.1, "window": 9}, DECODE, "no window"),
        ("cuda", {}, {}, [(9, 1), (0, 1)], "a key for each query"),
        ("xpu", {}, {"softcap": 2.0}, DECODE, "ignore it"),
        ("xpu", {"value_dtype": "float8_e5m2"}, {}, DECODE, "no value_dtype or rotate"),
        ("xpu", {}, {"alibi": True}, DECODE, "ALiBi"),
        ("xpu", {"block_size": 8}, {}, DECODE, "multiple of 16"),
        ("xpu", {"dtype": "float8_e5m2", "scales": "token"}, {}, DECODE, "'layer' scales"),
    ],
)
def test_what_a_library_would_get_wrong_goes_to_our_kernels(ask, monkeypatch, name, cache, attention, lengths, reason):
    monkeypatch.setattr(_flashinfer, "find_flashinfer", object)
    monkeypatch.setattr(_vllm_kernels, "find_vllm_kernels", object)
    case = ask(name, cache, attention, lengths)
    plan = case.backend.plan(case.spec, case.attention, case.meta)
    assert reason in plan.passed_over[KERNELS[name]]


@pytest.mark.parametrize("name", KERNELS)
def test_tables_that_the_host_has_not_checked_never_reach_a_library(ask, monkeypatch, name):
    monkeypatch.setattr(_flashinfer, "find_flashinfer", object)
    monkeypatch.setattr(_vllm_kernels, "find_vllm_kernels", object)
    monkeypatch.setattr(GpuPlan, "bounds_block_ids", True)
    case = ask(name, {}, {}, DECODE)
    assert "bounds no block id" in case.backend.plan(case.spec, case.attention, case.meta).passed_over[KERNELS[name]]


class Absent:
    """An importer of mocks for the packages that FlashInfer needs only to build, fetch and launch its kernels."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("tvm_ffi", "pynvml", "einops", "requests"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


def attend_pages(q, key, value, q_starts, offsets, ids, kv_lens, out, lse, causal, left, cap, scale):
    """key and value: [pages, page_size, heads, dim]. The LSE is in base 2."""
    assert {q_starts.dtype, offsets.dtype, ids.dtype} == {torch.int32}
    assert out.is_contiguous()
    for seq, kv_len in enumerate(kv_lens.tolist()):
        rows, pages = slice(*q_starts[seq : seq + 2]), ids[offsets[seq] : offsets[seq + 1]]
        k, v = (
            t[pages].flatten(0, 1)[:kv_len].repeat_interleave(q.shape[1] // t.shape[2], 1).float() for t in (key, value)
        )
        logits = torch.einsum("qhd,khd->qhk", q[rows].float(), k) * scale
        logits = cap * torch.tanh(logits / cap) if cap else logits
        distance = torch.arange(kv_len - len(logits), kv_len)[:, None, None] - torch.arange(kv_len)
        logits = logits.masked_fill((distance < 0) & causal | (distance > left) & (left >= 0), -math.inf)
        out[rows] = torch.einsum("qhk,khd->qhd", logits.softmax(-1), v)
        if lse is not None:
            lse[rows] = logits.logsumexp(-1) / math.log(2)


def paged_module(*build):
    def paged_run(
        _floats, _ints, _plan, q, k, v, q_starts, offsets, ids, last_page, out, lse, mode, layout, left, *rest
    ):
        cap, scale = rest[7:9]
        assert (layout, build[8], build[9]) == (0, left >= 0, cap > 0)
        kv_lens = (offsets.diff() - 1) * k.shape[1] + last_page
        attend_pages(q, k, v, q_starts, offsets, ids, kv_lens, out, lse, mode == 1, left, cap, scale)

    return SimpleNamespace(plan=lambda *args: args, paged_run=paged_run)


def mla_module(*build):
    def run(
        _floats,
        _ints,
        plan,
        q_latent,
        q_rope,
        latent,
        rope,
        ids,
        out,
        lse,
        mode,
        heads,
        page_size,
        scale,
        base_e,
        *rest,
    ):
        assert (heads, page_size, base_e, build[5:7]) == (q_latent.shape[1], latent.shape[1], False, (512, 64))
        q, key, (q_starts, offsets, kv_lens) = (
            torch.cat([q_latent, q_rope], -1),
            torch.cat([latent, rope], -1),
            plan[3:6],
        )
        attend_pages(
            q, key[:, :, None], latent[:, :, None], q_starts, offsets, ids, kv_lens, out, lse, mode == 1, -1, 0, scale
        )

    return SimpleNamespace(plan=lambda *args: args, run=run)


@pytest.fixture
def flashinfer(monkeypatch, tmp_path):
    if "flashinfer" not in sys.modules and importlib.util.find_spec("flashinfer") is None:
        pytest.skip("run by `make vendors-check`")
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    monkeypatch.setattr(sys, "meta_path", [Absent(), *sys.meta_path])
    import flashinfer

    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory=False, **options: empty(*args, **options))
    monkeypatch.setattr(flashinfer.prefill, "device_support_pdl", lambda device: False)
    monkeypatch.setattr(flashinfer.prefill, "get_batch_prefill_module", paged_module)
    monkeypatch.setattr(flashinfer.utils, "is_sm90a_supported", lambda device: False)
    for name in ("device", "Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    stand_ins = {
        "get_device_sm_count": lambda device: 132,
        "get_compute_capability": lambda device: (9, 0),
        "_get_fa_shared_memory_limits": lambda device: (228 << 10, 227 << 10),
        "get_batch_mla_module": mla_module,
    }
    for module in [module for name, module in sys.modules.items() if name.startswith("flashinfer.mla.")]:
        for name in stand_ins.keys() & vars(module).keys():  # each release has them in other modules
            monkeypatch.setattr(module, name, stand_ins[name])


@pytest.mark.full
@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize(
    ("cache", "attention"),
    [
        ({}, {}),
        ({"layout": "HND", "head_dim": 128, "dtype": "float16", "block_size": 7}, {"softcap": 2.0, "scale": 0.2}),
        ({}, {"window": 50}),
        ({}, {"window": 1}),
        ({}, {"causal": False}),
        (MLA, {"scale": 0.05}),
    ],
)
def test_flashinfers_wrappers_compute_what_reference_does(flashinfer, ask, cache, attention, lengths):
    assert_computed_by_the_library(ask("cuda", cache, attention, lengths), with_lse=True)


@pytest.mark.full
def test_a_nan_behind_the_window_does_not_survive_flashinfer(flashinfer, ask):
    case = ask("cuda", {}, {"window": 5}, [(14, 1)])
    case.layer.value[case.tables[0, 0], 0] = torch.nan
    plan = case.backend.plan(case.spec, case.attention, case.meta)
    case.assert_close(plan.run(case.q, case.layer), case.expected()[0])
    assert plan.kernel == "flashinfer"


@pytest.fixture
def vllm_kernels(monkeypatch):
    interface = pytest.importorskip("vllm_xpu_kernels.flash_attn_interface", reason="run by `make vendors-check`")
    native = SimpleNamespace(varlen_fwd=mock.Mock(side_effect=RuntimeError("not compiled")))
    monkeypatch.setattr(interface, "FA2_AVAILABLE", True)
    monkeypatch.setattr(torch.ops, "_vllm_fa2_C", native, raising=False)


@pytest.mark.full
@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize(
    ("cache", "attention"),
    [
        ({}, {}),
        ({"head_dim": 128, "dtype": "float16", "block_size": 64}, {"scale": 0.05}),
        ({"dtype": "float16"}, {"window": 50}),
        ({"dtype": "float16"}, {"causal": False}),
        ({"dtype": "float8_e4m3fn"}, {}),
    ],
)
def test_vllm_xpu_kernels_own_reference_computes_what_ours_does(vllm_kernels, ask, cache, attention, lengths):
    assert_computed_by_the_library(ask("xpu", cache, attention, lengths), with_lse=False)
