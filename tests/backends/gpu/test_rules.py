"""Chunks, key ranges, masks and top-k in the Triton kernels, and the inputs that stay on the device."""

import pytest
import torch

import hal
from tests.backends.gpu.support import Problem, emulator

LENGTHS = [(300, 1), (0, 1), (5, 0), (70, 2), (3, 6), (330, 20)]
FEW_QUERIES = [(300, 1), (0, 1), (5, 0), (3, 4), (150, 2)]
LOGIT_OPTIONS = {"softcap": 3.0, "sinks": True, "alibi": True}
MLA = {"head_dim": 40, "latent_dim": 32}

# Each is (cache, attention, the rest of the Problem).
RULES = {
    "chunk": ({}, {"chunk": 200}, {}),
    "chunk-window-int8": ({"dtype": "int8", "block_size": 5}, {"chunk": 7, "window": 5, "alibi": True}, {}),
    "ranges-both-ways": ({}, {"key_ranges": True, "causal": False}, {}),
    "tree": ({}, {"mask": True}, {"mask_shape": (1, 20)}),
    "float-mask-mla": (MLA, {"mask": True, "scale": 0.2, **LOGIT_OPTIONS}, {"mask_shape": (4, 340), "additive": True}),
    "top-k-mla-fp8": (MLA | {"dtype": "float8_e4m3fn"}, {"top_k": 130, "scale": 0.2}, {"lengths": FEW_QUERIES}),
    "all-per-head": (
        {"num_kv_heads": 2, "per_head": True, "dtype": "int4"},
        {"chunk": 160, "window": 120, "key_ranges": True, "mask": True, "top_k": 60, **LOGIT_OPTIONS},
        {"lengths": FEW_QUERIES, "mask_shape": (4, 50)},
    ),
    "all-but-top-k": ({}, {"chunk": 320, "window": 250, "key_ranges": True, "mask": True}, {"mask_shape": (4, 50)}),
}


def problem(cache, attention, rest=None, backend=None):
    spec = hal.CacheSpec(**{"num_kv_heads": 1, "head_dim": 32, "dtype": "float16"} | cache)
    attention = hal.AttentionSpec(**{"num_heads": 4} | attention)
    return Problem(backend or emulator("cuda"), spec, attention, **{"lengths": LENGTHS} | (rest or {}))


def run(case, meta=None, **options):
    plan = case.backend.plan(case.spec, case.attention, meta or case.meta)
    return plan.run(case.q, case.layer, return_lse=True, **case.options | options)


@pytest.mark.parametrize("rules", RULES)
def test_rules_match_reference_over_ragged_tables(rules):
    case = problem(*RULES[rules])
    case.check(case.ragged_meta())


def test_a_rule_sends_decode_to_triton_and_the_plan_says_so():
    case = problem({}, {"chunk": 8}, {"lengths": [(9, 1)]})
    plan = case.backend.plan(case.spec, case.attention, case.meta)
    assert (plan.kernel, plan.passed_over["cuda-cpp"]) == ("triton", "It has no chunk.")


def test_the_lowest_float_in_a_mask_is_a_number_and_not_a_hidden_key():
    case = problem({}, {"mask": True}, {"lengths": [(200, 1)]})
    case.options["mask"] = torch.full((1, 1, 200), torch.finfo(torch.float32).min)
    scores = torch.zeros(1, 1, 200)
    out, lse = run(case, scores=scores)
    torch.testing.assert_close(scores, torch.full_like(scores, 4 / 200**2), rtol=1e-4, atol=0)
    case.assert_close(out[0], case.value.float().mean(0).expand(4, -1).half())
    assert lse.unique().tolist() == [torch.finfo(torch.float32).min]


@pytest.mark.parametrize("wild", [-2, 40, 2**31 - 1, -(2**31), 7])
def test_a_bad_or_repeated_index_is_flagged_and_spoils_no_other_query(wild):
    case = problem({}, {"top_k": 3, "causal": False}, {"lengths": [(40, 2)]})
    case.options["indices"] = torch.tensor([[7, 39, -1], [0, -1, -1]], dtype=torch.int32)
    expected = case.expected()[0]
    case.options["indices"][0, 2] = wild
    out, _ = run(case)
    with pytest.raises(hal.HalError, match="indices held"):
        case.backend.check_errors()
    case.assert_close(out[1], expected[1])


def test_a_picked_key_in_a_wild_block_is_flagged_and_never_read():
    case = problem({}, {"top_k": 1}, {"lengths": [(40, 1)]})
    case.tables[0, 1] = 2**30
    run(case, indices=torch.tensor([[3]], dtype=torch.int32))
    case.backend.check_errors()
    run(case, indices=torch.tensor([[20]], dtype=torch.int32))
    with pytest.raises(hal.HalError, match="block id outside the layer"):
        case.backend.check_errors()


def on_device(case, bounds):
    """The batch with its lengths unknown to the host, and no block where attention does not read."""
    tables = torch.nn.functional.pad(case.followed_tables(), (0, 10), value=-1)
    tables, kv_lens = tables.to(case.backend.device), case.kv_lens.to(case.backend.device)
    return hal.ForwardMeta(tables, kv_lens, case.q_lens, key_ranges=case.key_ranges, max_kv_len=bounds)


@pytest.mark.parametrize(
    "rules",
    [({}, {"window": 100}), ({}, {"causal": False}), RULES["chunk"], RULES["all-per-head"], RULES["all-but-top-k"]],
    ids=["window", "both-ways", "chunk", "all-per-head", "all-but-top-k"],
)
def test_lengths_may_stay_on_the_device(rules):
    case = problem(*rules)
    meta = on_device(case, 410)
    assert case.backend.plan(case.spec, case.attention, meta).step.device_kv_lens is not None
    case.check(meta, longest=410)


@pytest.mark.parametrize("wild", [-1, 65, 2**31 - 1])
def test_a_length_beyond_its_bound_is_flagged_and_spoils_no_other_sequence(wild):
    case = problem({}, {}, {"lengths": [(40, 1), (50, 1)]})
    expected = case.expected()[0]
    meta = on_device(case, 64)
    case.kv_lens[0] = wild
    out, _ = run(case, meta)
    with pytest.raises(hal.HalError, match="max_kv_len"):
        case.backend.check_errors()
    case.assert_close(out[1], expected[1])


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_each_head_may_have_a_scale_of_its_own(name):
    cache = {"num_kv_heads": 2, "dtype": "float8_e4m3fn", "scales": "head"}
    problem(cache, {}, {"lengths": [(100, 1), (20, 9)]}, emulator(name)).check()
