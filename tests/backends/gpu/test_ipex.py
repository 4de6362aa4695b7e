"""The IPEX adapter. The `full` tests run it on the real CPU wheel (`make ipex-check`), which takes HND."""

import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import sys
import unittest
from types import SimpleNamespace

import pytest
import torch

import hal
import hal_conformance
from hal_backends._gpu.plan import GpuPlan
from hal_backends._gpu.tiled import TiledRun
from hal_backends._gpu.vendors import Library
from hal_backends.xpu import XpuBackend, _backend
from hal_backends.xpu._ipex import Ipex, find_ipex
from tests.backends.gpu.support import Problem, fresh_emulator

DECODE, MIXED = [(200, 1), (64, 1), (1, 1)], [(200, 1), (130, 70), (33, 33)]


def spec_of(**options):
    return hal.CacheSpec(**{"num_kv_heads": 2, "head_dim": 64, "block_size": 64, "dtype": "bfloat16"} | options)


@pytest.fixture
def install(monkeypatch):
    """Makes emulated XPU backends use `attend`. Returns its calls, and for each step whether Triton had work."""

    def use(attend, layout, cumulative):
        seen, launch = SimpleNamespace(calls=[], triton_worked=[]), TiledRun.launch

        def counted(*args, **options):
            seen.calls.append((args, options))
            return attend(*args, **options)

        def watched(run):
            seen.triton_worked.append(bool(run.lists.narrow[0] or run.lists.wide[0]))
            launch(run)

        monkeypatch.setattr(_backend, "find_ipex", lambda device: Ipex(counted, "test", layout, cumulative))
        monkeypatch.setattr(XpuBackend, "capabilities", dataclasses.replace(XpuBackend.capabilities, layouts=(layout,)))
        monkeypatch.setattr(GpuPlan, "bounds_block_ids", False)  # the tables are on the host, as IPEX needs
        monkeypatch.setattr(TiledRun, "launch", watched)
        return seen

    return use


@pytest.fixture
def real(install):
    ipex = pytest.importorskip("intel_extension_for_pytorch", reason="run by `make ipex-check`")
    return install(ipex.llm.modules.PagedAttention.flash_attn_varlen_func, "HND", cumulative=True)


def run(case, **options):
    return case.backend.plan(case.spec, case.attention, case.meta, **options).run(case.q, case.layer, **case.options)


@pytest.mark.full
@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize("options", [{}, {"window": 50}, {"window": 2}, {"window": 999}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize("cache", [{}, {"dtype": "float16", "head_dim": 128, "block_size": 128}], ids=["64", "128"])
def test_ipex_alone_matches_reference(real, cache, options, lengths):
    case = Problem(fresh_emulator("xpu"), spec_of(**cache), hal.AttentionSpec(num_heads=6, **options), lengths)
    for tensor in (case.layer.key, case.layer.value):
        tensor.nan_to_num_(50.0)
    case.assert_close(run(case), case.expected()[0])
    assert (len(real.calls), real.triton_worked) == (1, [False])


@pytest.mark.full
def test_the_conformance_cases_that_ipex_covers(real, monkeypatch):
    narrowed = {"dtypes": ("float16", "bfloat16"), "block_sizes": (64,), "head_dim_multiple": 64, "max_head_dim": 128}
    monkeypatch.setattr(XpuBackend, "capabilities", dataclasses.replace(XpuBackend.capabilities, lse=False, **narrowed))
    for case in hal_conformance.cases("xpu", emulate=True):
        if case.name.startswith(("attend/", "probe/", "plan/")):
            with contextlib.suppress(unittest.SkipTest):
                case.run()
    assert len(real.calls) >= 10


@pytest.mark.parametrize(("cumulative", "keys"), [(True, [0, 200, 330, 363]), (False, [200, 130, 33])])
def test_arguments_are_as_the_xpu_source_reads_them_and_a_nan_is_mended(install, cumulative, keys):
    seen = install(lambda out, *args, **options: out.fill_(torch.nan), "NHD", cumulative)
    case = Problem(fresh_emulator("xpu"), spec_of(), hal.AttentionSpec(num_heads=6, window=50), MIXED)
    case.assert_close(run(case), case.expected()[0])
    [((out, q, key, value, q_starts, kv, *numbers, tables, alibi), options)] = seen.calls
    assert (q_starts.tolist(), kv.tolist(), numbers, alibi) == ([0, 1, 71, 104], keys, [70, 200, 0.125, True], None)
    assert options == {"window_size_left": 49, "window_size_right": 0, "softcap": -1.0}
    assert {q_starts.dtype, kv.dtype, tables.dtype} == {torch.int32}
    assert all(tensor.is_contiguous() for tensor in (out, q, key, value, q_starts, kv, tables))
    assert tables.shape == (3, 4)
    assert 0 <= tables.min() <= tables.max() < case.layer.num_blocks


@pytest.mark.parametrize(
    ("cache", "attention", "lengths", "capacity"),
    [
        ({"block_size": 48}, {}, DECODE, None),
        ({"head_dim": 80}, {}, DECODE, None),
        ({"dtype": "int8"}, {}, DECODE, None),
        ({}, {"scale": 0.3}, DECODE, None),
        ({}, {"sinks": True}, DECODE, None),
        ({}, {"window": 1}, DECODE, None),
        ({}, {}, [(9, 1), (0, 1)], None),
        ({}, {}, [(9, 0), (9, 1)], None),
        ({}, {}, DECODE, hal.Capacity(seqs=3, tokens=3, kv_len=200)),
    ],
)
def test_other_cases_never_reach_ipex(install, cache, attention, lengths, capacity):
    seen = install(None, "NHD", False)
    case = Problem(fresh_emulator("xpu"), spec_of(**cache), hal.AttentionSpec(num_heads=2, **attention), lengths)
    plan = case.backend.plan(case.spec, case.attention, case.meta, capacity=capacity)
    case.assert_close(plan.run(case.q, case.layer, **case.options), case.expected()[0])
    assert (seen.calls, plan.kernel) == ([], "triton")
    assert plan.passed_over["ipex"]


@pytest.mark.parametrize(
    ("version", "cumulative"), [("2.8.10+xpu", True), ("2.10.10+xpu", False), ("2.8.0+cpu", None), ("2.7.10+xpu", None)]
)
def test_only_releases_whose_source_was_read_are_used(monkeypatch, version, cumulative):
    name, attention = "intel_extension_for_pytorch", SimpleNamespace(flash_attn_varlen_func=print)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__version__, module.llm = version, SimpleNamespace(modules=SimpleNamespace(PagedAttention=attention))
    monkeypatch.setitem(sys.modules, name, module)
    properties = SimpleNamespace(has_subgroup_matrix_multiply_accumulate=True)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.xpu, "has_2d_block_array", lambda index: True, raising=False)
    library = Library(lambda: find_ipex(torch.device("xpu:0")))
    assert (
        version in library.why_missing
        if cumulative is None
        else library.found == Ipex(print, version, "NHD", cumulative)
    )
