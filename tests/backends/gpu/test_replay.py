"""Graph capture, without a GPU: launches are recorded with their arguments, and repeated after the plan moves on."""

import contextlib
import dataclasses
import math
from unittest import mock

import pytest
import torch

import hal
from hal_backends._gpu.runtime import StreamOrder
from tests.backends.gpu.support import Problem, fresh_emulator

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=64, dtype="bfloat16")
ATTENTION = hal.AttentionSpec(num_heads=8, sinks=True)
CAPACITY = hal.Capacity(seqs=3, tokens=12, kv_len=400)


class Graph:
    def __init__(self, backend):
        self.backend, self.launches, self.allocations = backend, [], []

    @contextlib.contextmanager
    def capture(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.backend.runtime, "capturing", lambda: True)
            for owner in filter(None, (self.backend.runtime, getattr(self.backend, "launcher", None))):
                patch.setattr(owner, "launch", lambda *args, run=owner.launch: self.launches.append((run, args)))
            # A graph's pool keeps what was allocated under it.
            allocate = torch.Tensor.new_empty
            patch.setattr(torch.Tensor, "new_empty", lambda *a, **k: self._keep(allocate(*a, **k)))
            yield

    def _keep(self, tensor):
        self.allocations.append(tensor)
        return tensor

    def replay(self):
        for run, args in self.launches:
            run(*args)


@pytest.fixture(params=["cuda", "rocm"])
def case(request):
    return Problem(fresh_emulator(request.param), SPEC, ATTENTION, [(400, 1)] * 3)


def meta_of(case, kv_lens, q_lens):
    return hal.ForwardMeta(case.tables.roll(sum(kv_lens) % 3, 0)[: len(q_lens)], kv_lens, q_lens)


def test_one_capture_serves_every_step_within_the_capacity(case):
    plan, graph = case.backend.plan(SPEC, ATTENTION, meta_of(case, [12], [12]), capacity=CAPACITY), Graph(case.backend)
    q, scores = case.random(12, 8, 64), torch.zeros(3, 2, 400)
    plan.update(meta_of(case, [4, 4, 4], [4, 4, 4]))
    with graph.capture():
        out, lse = plan.run(q, case.layer, return_lse=True, scores=scores, **case.options)
    for kv_lens, q_lens in [([400, 3, 130], [1, 1, 1]), ([391], [12]), ([70, 0, 302], [9, 0, 2]), ([5], [1])]:
        meta, tokens = meta_of(case, kv_lens, q_lens), sum(q_lens)
        plan.update(meta)
        scores.zero_()
        graph.replay()
        case.backend.check_errors()
        expected_scores = torch.zeros(3, 2, 400)
        expected = case.expected(meta, q[:tokens], scores=expected_scores[: len(q_lens)])
        case.assert_close((out[:tokens], lse[:tokens], scores), (*expected, expected_scores))


def test_a_rotated_cache_is_replayed_with_one_scratch_tensor_and_turns_only_the_steps_outputs():
    spec = dataclasses.replace(SPEC, dtype="int8", value_dtype="mxfp4", rotate=True)
    case = Problem(fresh_emulator("cuda"), spec, ATTENTION, [(200, 1)] * 3)
    plan, graph = case.backend.plan(spec, ATTENTION, case.meta, capacity=CAPACITY), Graph(case.backend)
    key, out = torch.zeros_like(case.key[:1]), torch.full_like(case.q, 5.0)
    with graph.capture():
        case.backend.write(case.layer, key, key, case.slots[:1])
        plan.run(case.q, case.layer, out=out, **case.options)
    assert len(graph.allocations) == 1
    key.copy_(case.key[1:2])
    case.q.neg_()
    plan.update(meta := meta_of(case, [200, 4], [1, 1]))
    graph.replay()
    case.assert_close(out[:2], case.expected(meta, case.q[:2])[0])
    assert (out[2] == 5).all()
    assert torch.equal(*case.backend.read(case.layer, case.slots[:2])[0])


@pytest.mark.parametrize("q_lens", [[1, 1, 1], [9]])
def test_a_replay_that_outgrows_its_q_is_flagged_and_writes_nothing_beyond_it(case, q_lens):
    plan, graph = case.backend.plan(SPEC, ATTENTION, meta_of(case, [9], [1]), capacity=CAPACITY), Graph(case.backend)
    out = torch.full((12, 8, 64), 5.0, dtype=torch.bfloat16)
    with graph.capture():
        plan.run(case.q[:1], case.layer, out=out[:1], **case.options)
    plan.update(meta_of(case, [400] * len(q_lens), q_lens))
    graph.replay()
    assert (out[1:] == 5).all()
    with pytest.raises(hal.HalError, match="Capture it with the largest step"):
        case.backend.check_errors()


def test_a_replay_bounds_block_ids_that_no_run_has_checked(case):
    plan, graph = case.backend.plan(SPEC, ATTENTION, case.meta, capacity=CAPACITY), Graph(case.backend)
    with graph.capture():
        out = plan.run(case.q, case.layer, **case.options)
    tables = case.tables.clone()
    tables[1, 20] = 2**32  # wraps to block 0 if it is cast
    plan.update(hal.ForwardMeta(tables, case.kv_lens, case.q_lens))
    graph.replay()
    with pytest.raises(hal.HalError, match="block id outside the layer"):
        case.backend.check_errors()
    case.backend.check_errors()
    case.assert_close(out[::2], case.expected()[0][::2])


def test_what_a_graph_cannot_replay_is_refused(case):
    plan = case.backend.plan(SPEC, ATTENTION, case.meta)
    with Graph(case.backend).capture():
        plan.run(case.q, case.layer, **case.options)
        with pytest.raises(hal.HalError, match="Plan before the capture"):
            case.backend.plan(SPEC, ATTENTION, case.meta)
        with pytest.raises(hal.HalError, match="after a replay"):
            case.backend.check_errors()
    with pytest.raises(hal.HalError, match="capacity="):
        plan.update(case.meta)


def test_write_and_run_read_no_tensor_on_the_host(case, monkeypatch):
    """On a GPU, each of these calls would wait for the device."""
    plan = case.backend.plan(SPEC, ATTENTION, case.meta)
    scores, chosen = torch.zeros(3, 2, 400), torch.ones(3, dtype=torch.bool)
    graph = Graph(case.backend)
    with graph.capture(), monkeypatch.context() as patch:
        for name in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__", "__float__"):
            patch.setattr(torch.Tensor, name, lambda *args, name=name: pytest.fail(f"Tensor.{name} waits"))
        for count in (3, len(case.slots)):
            case.backend.write(case.layer, case.key[:count], case.value[:count], case.slots[:count])
        plan.run(case.q, case.layer, scores=scores, score_queries=chosen, **case.options)
    assert len(graph.launches) == 5  # two writes, decode, merge and scores


def test_rules_and_lengths_on_the_device_are_replayed():
    attention = hal.AttentionSpec(num_heads=2, chunk=300, key_ranges=True, mask=True, top_k=70)
    case = Problem(fresh_emulator("rocm"), SPEC, attention, [(400, 2), (400, 1)])
    plan, graph = case.backend.plan(SPEC, attention, case.meta, capacity=CAPACITY), Graph(case.backend)
    case.options["indices"] = (torch.arange(70) * 4).int().repeat(3, 1)  # sorted, so the captured copy stays right
    with graph.capture():
        out = plan.run(case.q, case.layer, **case.options)
    batch, ranges = (case.tables.flip(0), torch.tensor([290, 280]), [1, 2]), [[0, 100], [50, 280], [200, 201]]
    plan.update(hal.ForwardMeta(*batch, key_ranges=ranges, max_kv_len=400))
    graph.replay()
    case.backend.check_errors()
    case.assert_close(out, case.expected(hal.ForwardMeta(*batch, key_ranges=ranges))[0])


@pytest.mark.parametrize(
    ("q_len", "captured"),
    [(None, [("attend", 64), ("attend", 592), ("merge", 192)]), (1, [("attend", 592), ("merge", 64)])],
)
def test_a_small_step_under_a_large_capacity_launches_few_idle_programs(q_len, captured):
    """An H100's 132 processors, and 8 sequences that are each split in 8."""
    backend, spec = fresh_emulator("rocm"), hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16")
    backend.runtime.processors, backend.runtime.least_keys, backend.runtime.launch = 132, 256, mock.Mock()
    meta = hal.ForwardMeta(torch.zeros(8, 128, dtype=torch.int32), [2048] * 8, [1] * 8)
    capacity = hal.Capacity(seqs=256, tokens=256, kv_len=8192, q_len=q_len)
    plan, layer = (
        backend.plan(spec, hal.AttentionSpec(num_heads=32), meta, capacity=capacity),
        backend.allocate(spec, 1),
    )

    def programs():
        backend.runtime.launch.reset_mock()
        plan.run(torch.empty(8, 32, 128, dtype=torch.bfloat16), layer)
        return [(call.args[0].__name__, math.prod(call.args[1])) for call in backend.runtime.launch.mock_calls]

    assert programs() == captured, "the first run compiles all that a capture needs"
    assert programs() == [("attend", 512), ("merge", 64)]
    backend.runtime.capturing = lambda: True
    assert programs() == captured


def test_after_an_interrupted_update_the_last_step_still_runs(case):
    plan = case.backend.plan(SPEC, ATTENTION, case.meta, capacity=CAPACITY)
    with mock.patch.object(StreamOrder, "after_write", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        plan.update(meta_of(case, [5, 6, 7], [1, 1, 1]))
    case.assert_close(plan.run(case.q, case.layer, **case.options), case.expected()[0])
