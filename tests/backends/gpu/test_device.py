"""What only an NVIDIA GPU can show: graphs, streams, several devices, and that nothing waits. `make gpu-check`."""

import pytest
import torch

import hal
from tests.backends.gpu import test_rules
from tests.backends.gpu.support import Problem
from tests.backends.gpu.test_kernels import problem
from tests.backends.gpu.test_select import Indexer

pytestmark = [pytest.mark.full, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

SPEC = hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16")
ATTENTION = hal.AttentionSpec(num_heads=32)
LENGTHS = [(5000, 1), (300, 1), (700, 150)]
BUSY_CYCLES = 2_000_000_000  # about a second


@pytest.fixture(params=["cuda-cpp", "triton"])
def backend(request):
    backend = hal.get_backend("cuda")
    assert "cupy" in backend.describe(), backend.describe()["kernels"]
    backend.proves_kernels = False  # or Triton would stand in for wrong CUDA C++
    if request.param == "triton":
        backend._launcher.why_missing = "The test asks for Triton alone."
    return backend


@pytest.mark.parametrize("shape", ["plain", "hnd-128-options", "per-head-int8", "e5m2-token", "rotated-int4-nvfp4"])
def test_both_sets_of_kernels_match_reference(backend, shape):
    problem(backend, shape, LENGTHS).check()


@pytest.mark.parametrize("rules", test_rules.RULES)
def test_rules_match_reference_with_the_lengths_on_the_host_and_on_the_device(rules):
    case = test_rules.problem(*test_rules.RULES[rules], backend=hal.get_backend("cuda"))
    case.check()
    case.check(test_rules.on_device(case, 410), longest=410)


@pytest.mark.parametrize("tables_on", ["cpu", "cuda"])
def test_a_graph_is_captured_once_and_replayed(backend, tables_on):
    case, tokens = Problem(backend, SPEC, ATTENTION, [(5000, 1)] * 4), 40
    tables = case.tables.to(tables_on)
    capacity = hal.Capacity(seqs=4, tokens=tokens, kv_len=5000)
    plan = backend.plan(SPEC, ATTENTION, hal.ForwardMeta(tables, [10] * 4, [10] * 4), capacity=capacity)
    q, key, value = (case.random(tokens, heads, 128) for heads in (32, 8, 8))
    slots = torch.full((tokens,), -1, device=backend.device)

    def step():
        backend.write(case.layer, key, value, slots)
        return plan.run(q, case.layer, return_lse=True)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = step()
    for kv_lens, q_lens in [([5000, 17, 900, 1], [1] * 4), ([4000, 40], [3, 37]), ([33], [1])]:
        meta, used = hal.ForwardMeta(tables[: len(q_lens)], kv_lens, q_lens), sum(q_lens)
        plan.update(meta)
        slots.copy_(case.slots[:tokens])
        for tensor in (q, key, value):
            tensor.normal_()
        graph.replay()
        backend.check_errors()
        torch.testing.assert_close(backend.read(case.layer, slots), (key, value), atol=0, rtol=0)
        case.assert_close((out[:used], lse[:used]), case.expected(meta, q[:used]))


def test_select_is_replayed_and_waits_for_nothing():
    case = Indexer(hal.get_backend("cuda"), [(5000, 1), (700, 3)], top_k=64)
    plan, graph = case.plan(capacity=hal.Capacity(seqs=2, tokens=4, kv_len=5000)), torch.cuda.CUDAGraph()
    case.select(plan)
    torch.cuda._sleep(BUSY_CYCLES)
    woken = torch.cuda.current_stream().record_event()
    chosen = case.select(plan)
    assert not woken.query()
    case.assert_chosen(chosen)
    with torch.cuda.graph(graph):
        chosen = case.select(plan)
    for kv_lens, q_lens in [([40, 700], [2, 2]), ([4321, 0], [1, 0])]:
        plan.update(meta := hal.ForwardMeta(case.tables, kv_lens, q_lens))
        graph.replay()
        case.backend.check_errors()
        case.assert_chosen(chosen, meta)


def test_nothing_waits_for_the_device(backend):
    case = Problem(backend, SPEC, ATTENTION, LENGTHS)
    plan = backend.plan(SPEC, ATTENTION, case.meta, capacity=hal.Capacity(seqs=3, tokens=200, kv_len=5000))
    on_device = case.slots.to(backend.device)

    def step():
        for slots in (case.slots, on_device, on_device[:5]):
            backend.write(case.layer, case.key[: len(slots)], case.value[: len(slots)], slots)
        plan.update(case.meta)
        return plan.run(case.q, case.layer)

    step()
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES)
    woken = torch.cuda.current_stream().record_event()
    out = step()
    assert not woken.query()
    case.assert_close(out, case.expected()[0])


def test_kernels_run_on_the_current_stream_and_wait_for_a_plan_made_on_another(backend):
    case, side = Problem(backend, SPEC, ATTENTION, LENGTHS), torch.cuda.Stream()
    backend.plan(SPEC, ATTENTION, hal.ForwardMeta(case.tables, [4000, 200, 600], case.q_lens)).run(case.q, case.layer)
    q = torch.zeros_like(case.q)
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES // 10)
    plan = backend.plan(SPEC, ATTENTION, case.meta)
    with torch.cuda.stream(side):
        q.copy_(case.q)
        first = plan.run(q, case.layer)
        q.zero_()
        torch.cuda._sleep(BUSY_CYCLES // 10)
        second = plan.run(q.copy_(case.q), case.layer)
    torch.cuda.synchronize()
    case.assert_close((first, second), (case.expected()[0],) * 2)


def test_writes_to_one_slot_do_not_tear_it(backend):
    layer = backend.allocate(SPEC, 1)
    for tokens in (1000, 5000):
        key = torch.randn(tokens, 8, 128, device=backend.device).bfloat16()
        backend.write(layer, key, key, torch.zeros(tokens, dtype=torch.int64, device=backend.device))
        assert torch.equal(layer.key[0, 0], key[-1])
        assert torch.equal(layer.value[0, 0], key[-1])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_devices_in_one_process():
    for index in (1, 0, 1):
        Problem(hal.get_backend("cuda", device=f"cuda:{index}"), SPEC, ATTENTION, LENGTHS).check()
        assert torch.cuda.current_device() == 0
