"""`select` in the Triton kernels, and indices that differ for each KV head."""

import dataclasses

import pytest
import torch

import hal
from hal_backends._gpu import selection
from tests.backends.gpu.support import Problem, emulator, fresh_emulator
from tests.backends.gpu.test_proof import proving, watch
from tests.backends.gpu.test_replay import Graph
from tests.backends.gpu.test_rules import on_device


class Indexer(Problem):
    def __init__(self, backend, lengths, cache=None, **attention):
        spec = hal.CacheSpec.mla(**{"latent_dim": 32, "rope_dim": 0, "dtype": "float32"} | (cache or {}))
        attention = hal.AttentionSpec(**{"num_heads": 3, "top_k": 5, "scale": 0.2} | attention)
        super().__init__(backend, spec, attention, lengths, torch.float32, (1, 30), additive=True)
        self.weights = self.random(*self.q.shape[:2])
        del self.options["indices"]

    def plan(self, meta=None, **options):
        return self.backend.plan(self.spec, self.attention, meta or self.meta, **options)

    def select(self, plan=None):
        return (plan or self.plan()).select(self.q, self.layer, self.weights, **self.options)

    def assert_chosen(self, actual, meta=None):
        """Rows past the step's tokens hold no position."""
        plan = hal.get_backend("reference", device=self.q.device).plan(self.spec, self.attention, meta or self.meta)
        tokens = plan.step.tokens
        expected = plan.select(self.q[:tokens], self.layer, self.weights[:tokens], **self.options)
        assert actual[:tokens].sort().values.tolist() == expected.sort().values.tolist()
        assert (actual[tokens:] == -1).all()


def test_every_rule_holds_while_queries_take_turns(monkeypatch):
    monkeypatch.setattr(selection, "_TURN_WORDS", 2 * (90 + 40 * 32))
    cache = {"dtype": "int4", "rotate": True, "block_size": 5}
    rules = {"window": 90, "chunk": 120, "key_ranges": True, "mask": True, "num_heads": 40, "scale": -0.2}
    case = Indexer(fresh_emulator("rocm"), [(230, 1), (5, 0), (0, 1), (122, 3)], cache, **rules)
    launches = watch(case.backend)
    case.assert_chosen(case.select(case.plan(on_device(case, 250))))
    assert launches.count("rate") == 3


def test_one_query_is_spread_over_programs_and_its_ties_go_to_the_earliest():
    case = Indexer(fresh_emulator("xpu"), [(1100, 1)], top_k=70)
    case.backend.write(case.layer, case.key[torch.arange(1100) % 25], None, case.slots)
    launches = watch(case.backend)
    case.assert_chosen(case.select())
    assert launches == ["rate", "choose", "choose"]


def test_a_wild_block_is_flagged_and_never_read():
    case = Indexer(emulator("rocm"), [(40, 1), (40, 1)])
    expected = case.select()
    case.tables[0, 1] = 2**30
    actual = case.select()
    with pytest.raises(hal.HalError, match="block id outside the layer"):
        case.backend.check_errors()
    assert actual.tolist() == [[-1] * 5, expected[1].tolist()]


def test_one_capture_serves_every_step_that_fits_its_q():
    case = Indexer(fresh_emulator("rocm"), [(150, 2), (150, 1)])
    plan = case.plan(hal.ForwardMeta(case.tables, [4, 4], [2, 1]), capacity=hal.Capacity(seqs=2, tokens=9, kv_len=150))
    with (graph := Graph(case.backend)).capture():
        chosen = case.select(plan)
    for kv_lens, q_lens in [([150, 3], [1, 2]), ([0, 90], [0, 1])]:
        plan.update(meta := hal.ForwardMeta(case.tables, kv_lens, q_lens))
        graph.replay()
        case.assert_chosen(chosen, meta)
    plan.update(hal.ForwardMeta(case.tables, [9, 9], [2, 2]))
    graph.replay()
    with pytest.raises(hal.HalError, match="Capture it with the largest step"):
        case.backend.check_errors()


@pytest.mark.parametrize(("queries", "keys"), [(512, 32768), (8192, 131072), (1, 1 << 20)])
def test_scratch_is_bounded(queries, keys):
    case, sizes = Indexer(fresh_emulator("rocm"), [(16, 1)], top_k=64), []
    case.backend.runtime.processors = 132
    case.q, case.weights = case.q.expand(queries, -1, -1), case.weights.expand(queries, -1)
    watch(case.backend, lambda name, args: sizes.append(args["costs"].untyped_storage().nbytes()))
    case.select(case.plan(hal.ForwardMeta(torch.zeros(1, keys // 16, dtype=torch.int32), [keys], [queries])))
    assert 4 * keys <= max(sizes) <= 192 << 20


@pytest.mark.full
def test_right_kernels_pass_their_proof():
    case = Indexer(proving("rocm"), [(9, 1)], {"dtype": "int8"}, window=4096, key_ranges=True, mask=True)
    case.backend.kernels = ()  # attention's own proof is tested elsewhere
    case.assert_chosen(case.select())


@pytest.mark.full
@pytest.mark.parametrize(
    ("kernel", "change"),
    [
        ("rate", lambda args: {"weights": args["weights"].abs()}),
        ("rate", lambda args: {"window": args["window"] - 1}),
        ("choose", lambda args: {"positions": None} if args["best_costs"] is None else {}),
    ],
    ids=["signs", "window", "second-round"],
)
def test_a_wrong_choice_is_refused(kernel, change):
    case = Indexer(proving("rocm"), [(9, 1)], window=4096)
    case.backend.kernels = ()
    watch(case.backend, lambda name, args: args | change(args) if name == kernel else args)
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match="Its choice of keys"):
        case.select()


@pytest.mark.full
def test_indices_for_each_head_are_proved_when_they_first_come():
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=16, dtype="float32")
    case = Problem(fresh_emulator("rocm"), spec, hal.AttentionSpec(num_heads=8, top_k=2), [(9, 1)])
    case.backend.proves_kernels = True
    plan = case.backend.plan(spec, case.attention, case.meta)
    watch(case.backend, lambda name, args: args | {"A": dataclasses.replace(args["A"], head_indices=False)})
    with pytest.warns(RuntimeWarning), pytest.raises(hal.UnsupportedError, match="No kernel can serve this run"):
        plan.run(case.q, case.layer, indices=torch.tensor([[[0, 1], [2, 3]]]))
