"""A path that has never run on its processor proves itself. Here the fastest one stands in for such a path."""

import collections
import dataclasses
import json
import logging
import threading

import pytest
import torch

import hal
import hal_conformance
from hal._cli import main
from hal_backends.cpu import CpuBackend, _native, _paths, _proof
from hal_backends.cpu._kernel import NativeKernel
from tests.backends.cpu.batches import REFERENCE, make_batch

FIRST, *OTHERS = _native.supported_isas()
pytestmark = pytest.mark.skipif(not OTHERS, reason="this processor has one path")

SPEC = hal.CacheSpec(num_kv_heads=1, head_dim=32, dtype="bfloat16")
ATTENTION = hal.AttentionSpec(num_heads=4, dtype="bfloat16")
INT8 = dataclasses.replace(SPEC, dtype="int8")


@pytest.fixture(autouse=True)
def _unproven(monkeypatch):
    monkeypatch.delenv("HAL_CPU_ISA", raising=False)
    monkeypatch.setattr(CpuBackend, "proves_kernels", True)
    monkeypatch.setattr(_paths, "UNPROVEN", {FIRST})
    monkeypatch.setattr(_proof, "_verdicts", {})


class Planted:
    """Notes each path's calls, and lets a test spoil the first path's results."""

    def __init__(self, monkeypatch):
        self.served, self.samples, self.faults = collections.defaultdict(list), 0, {}
        choose, self._local = _paths.Paths.choose, threading.local()

        def choosing(paths, *work):
            self._local.layers = choose(paths, *work)
            return self._local.layers

        monkeypatch.setattr(_paths.Paths, "choose", choosing)
        for owner, name in (NativeKernel, "run"), (NativeKernel, "select"), (CpuBackend, "store"), (CpuBackend, "load"):
            monkeypatch.setattr(owner, name, self._spoiling(name, getattr(owner, name)))

    def _spoiling(self, name, right):
        def method(owner, *arguments):
            right(owner, *arguments)
            isa = self._local.layers._isa_name
            if threading.current_thread().name == "hal-cpu-proof":
                self.samples += 1
            else:
                self.served[name].append(isa)
            if isa == FIRST and name in self.faults:
                self.faults[name](*arguments)

        return method


@pytest.fixture
def planted(monkeypatch):
    return Planted(monkeypatch)


def batch_of(spec=SPEC, attention=ATTENTION):
    return make_batch(spec, attention, [90, 40], [1, 30], torch.bfloat16)


def wrong_where(condition):
    return lambda plan, state, call: condition(plan, call) and call.out[-1, -1].add_(0.5)


def raising(*_):
    raise RuntimeError("no such instruction")


def test_a_right_path_serves_and_is_proved_once(planted, caplog):
    cpu = hal.get_backend("cpu")
    assert not planted.samples
    batch_of(attention=dataclasses.replace(ATTENTION, window=9)).run(cpu)
    samples = planted.samples
    later = dataclasses.replace(SPEC, block_size=33, layout="NHD"), dataclasses.replace(ATTENTION, window=70, scale=0.3)
    batch_of(*later).run(hal.get_backend("cpu"))
    assert planted.samples == samples > 0
    assert (planted.served["run"], caplog.records) == ([FIRST] * 2, [])


def test_a_proven_path_runs_no_sample(planted):
    _paths.UNPROVEN.clear()
    batch_of().run(cpu := hal.get_backend("cpu"))
    assert (planted.samples, FIRST in cpu.describe()) == (0, False)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (wrong_where(lambda plan, call: plan.step.q_lens.max() == 1), "output in decode"),
        (wrong_where(lambda plan, call: plan.step.q_lens.max() > 16), "output in prefill"),
        (wrong_where(lambda plan, call: plan.step.max_kv_len > 256), "output in a long context"),
        (wrong_where(lambda plan, call: call.layer.spec.layout == "NHD"), "output in a later chunk"),
        (lambda plan, state, call: call.lse.add_(0.2), "LSE"),
        (lambda plan, state, call: call.scores is None or call.scores.mul_(1.1), "score of keys"),
        (raising, "raised RuntimeError in decode (no such instruction)"),
    ],
)
def test_wrong_attention_gives_way_from_the_first_call(planted, caplog, fault, cause):
    planted.faults["run"], batch = fault, batch_of()
    results = [batch.run(hal.get_backend("cpu")) for _ in range(2)]
    assert planted.served["run"] == [OTHERS[0]] * 2
    assert all(map(torch.equal, results[0], batch.run(CpuBackend(isa=OTHERS[0]))))
    [record] = caplog.get_records("call")
    assert record.levelno == logging.WARNING
    assert f"{FIRST} kernels for attention in bfloat16" in record.message
    assert cause in record.message


def test_other_formats_keep_the_path(planted):
    planted.faults["run"], cpu = wrong_where(lambda plan, call: plan.spec.dtype == "int8"), hal.get_backend("cpu")
    for spec in SPEC, INT8, SPEC:
        batch_of(spec).run(cpu)
    assert planted.served["run"] == [FIRST, OTHERS[0], FIRST]


@pytest.mark.parametrize(
    ("rules", "condition"),
    [
        ({"dtype": None}, lambda plan, call: call.q.dtype == torch.float16),
        ({"mask": True}, lambda plan, call: call.mask.is_floating_point()),
        ({"top_k": 5}, lambda plan, call: call.indices.ndim == 3),
    ],
)
def test_a_plan_is_proved_for_all_that_its_runs_may_bring(planted, monkeypatch, rules, condition):
    monkeypatch.setenv("HAL_CPU_ISA", FIRST)
    planted.faults["run"], meta = wrong_where(condition), hal.ForwardMeta([[0]], [1], [1])
    with pytest.raises(hal.HalError, match=f"HAL_CPU_ISA is '{FIRST}'.* attention in int8. Its output.* Unset it"):
        hal.get_backend("cpu").plan(
            dataclasses.replace(INT8, num_kv_heads=2), dataclasses.replace(ATTENTION, **rules), meta
        )


def test_a_wrong_select_gives_way(planted):
    planted.faults["select"], cpu = lambda plan, call: call.out[-1].zero_(), hal.get_backend("cpu")
    batch = batch_of(attention=dataclasses.replace(ATTENTION, top_k=5))
    plan = cpu.plan(SPEC, batch.attention, batch.meta)
    plan.run(batch.q, batch.layer, indices=plan.select(batch.q, batch.layer, torch.ones(31, 4)))
    assert planted.served == {"select": [OTHERS[0]], "run": [FIRST]}


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("hook", ["store", "load"])
def test_wrong_rows_never_reach_the_users_cache(planted, monkeypatch, hook, forced):
    planted.faults[hook] = {"store": lambda layer, *_: layer.value.neg_(), "load": lambda *given: given[2].neg_()}[hook]
    monkeypatch.setenv("HAL_CPU_ISA", FIRST * forced)
    cpu, rows = hal.get_backend("cpu"), torch.randn(3, 1, 32).bfloat16()
    layer, right, meta = cpu.allocate(SPEC, 1), REFERENCE.allocate(SPEC, 1), hal.ForwardMeta([[0]], [3], [3])
    for write in (
        lambda: cpu.write(layer, rows, rows, range(3)),
        lambda: cpu.plan(SPEC, ATTENTION, meta).run(rows.repeat(1, 4, 1), layer, write=(rows, rows, range(3))),
    ):
        if forced:
            with pytest.raises(hal.HalError, match=r"HAL_CPU_ISA .* differs from plain torch"):
                write()
        else:
            write(), REFERENCE.write(right, rows, rows, range(3))
        assert torch.equal(layer.value, right.value.view_as(layer.value))
    # A shortcut writes with its plan's path.
    assert planted.served == ({} if forced else {"store": [OTHERS[0]] * 2, "run": [OTHERS[0]]})


@pytest.mark.skipif(not _native.has_shortcut, reason="this torch shows no tensors")
def test_the_shortcut_has_the_path_that_was_chosen(monkeypatch):
    monkeypatch.setattr(_paths, "UNPROVEN", {FIRST, *OTHERS[:-1]})
    monkeypatch.setattr(_proof, "_faults", lambda backend, work: iter(["It is wrong."]))
    spec = dataclasses.replace(SPEC, dtype="float32")
    batch = make_batch(spec, hal.AttentionSpec(num_heads=4), [90], [1], torch.float32)
    plan = hal.get_backend("cpu").plan(spec, batch.attention, batch.meta)
    plan.run(batch.q, batch.layer)
    assert torch.equal(plan.shortcut.run(batch.q, batch.layer, None, None), batch.run(CpuBackend(isa="portable"))[0])


def test_a_proof_neither_sees_nor_changes_torchs_state(planted, caplog):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.add(function.__name__)
            return function(*args, **kwargs or {})

    seen, batch, cpu = set(), batch_of(INT8), hal.get_backend("cpu")
    before = torch.get_rng_state().tolist(), torch.get_num_threads()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode(), Watching():
            cpu.plan(INT8, ATTENTION, batch.meta)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (torch.get_rng_state().tolist(), torch.get_num_threads()) == before
    assert planted.samples
    assert "rand" not in seen
    assert not caplog.records


def test_threads_share_one_proof(planted, caplog):
    planted.faults["run"], batch, cpu = raising, batch_of(), hal.get_backend("cpu")
    threads = [threading.Thread(target=batch.run, args=[cpu]) for _ in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert (planted.served["run"], len(caplog.records)) == ([OTHERS[0]] * 4, 1)


@pytest.mark.full
def test_a_first_use_may_be_in_a_compiled_graph(planted):
    planted.faults["store"], cpu = raising, hal.get_backend("cpu")
    layer, rows = cpu.allocate(SPEC, 1), torch.randn(3, 1, 32).bfloat16()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def write_and_read(slots):
        cpu.write(layer, rows, rows, slots)
        return cpu.read(layer, slots)[1]

    assert torch.equal(write_and_read(torch.arange(3)), rows)
    assert planted.served["store"] == [OTHERS[0]]


@pytest.mark.full
def test_hal_backends_shows_what_a_path_gets_wrong(planted, capsys):
    planted.faults["run"] = wrong_where(lambda plan, call: plan.spec.dtype == "nvfp4")
    main(["backends", "--json"])
    [facts] = [row["details"] for row in json.loads(capsys.readouterr().out)["backends"] if row["name"] == "cpu"]
    assert facts[FIRST].startswith("passed over for attention in nvfp4. Its output in decode differs")


def test_conformance_tests_the_path_that_it_names(planted):
    planted.faults["run"] = wrong_where(lambda plan, call: True)
    [case] = [case for case in hal_conformance.cases("cpu") if case.name == "attend/bfloat16-NHD-decode"]
    with pytest.raises(AssertionError):
        case.run()
    assert (planted.served["run"], planted.samples) == ([FIRST], 0)
