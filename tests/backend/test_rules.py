import dataclasses
import itertools
import math

import pytest
import torch

import hal
from hal_backends.cpu._backend import CpuBackend
from hal_backends.reference import ReferenceBackend

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32")
RULES = {"chunk": 6, "key_ranges": True, "mask": True, "top_k": 5}
KV_LENS, Q_LENS, TABLES = [15, 3, 9], [7, 4, 1], [[0, 1, 2, 3], [4], [5, 6, 7]]
LENGTHS = [length for length, count in zip(KV_LENS, Q_LENS, strict=True) for _ in range(count)]


def by_definition(attention, q, keys, values, ranges, mask, indices):
    """One query and one key at a time."""
    out, token = torch.zeros_like(q), itertools.count()
    for table, kv_len, q_len in zip(TABLES, KV_LENS, Q_LENS, strict=True):
        for at, row in zip(range(kv_len - q_len, kv_len), token, strict=False):
            for head in range(4):
                seen = {}
                for position in range(min(at + 1, kv_len)):
                    slot = table[position // 4] * 4 + position % 4
                    logit = 2 * math.tanh(q[row, head] @ keys[slot, head // 2] / 8**0.5 / 2)
                    if attention.mask and kv_len - position <= mask.shape[2]:
                        entry = mask[row, head % mask.shape[1], position - kv_len].item()
                        logit += {True: 0, False: -math.inf}[entry] if mask.dtype is torch.bool else entry
                    if (
                        (not attention.chunk or position // 6 == at // 6)
                        and (not attention.key_ranges or ranges[row][0] <= position < ranges[row][1])
                        and (not attention.top_k or position in indices[row])
                        and logit > -math.inf
                    ):
                        seen[slot] = logit
                if seen:
                    out[row, head] = torch.tensor([*seen.values()]).softmax(0) @ values[[*seen], head // 2]
    return out


@pytest.mark.parametrize(
    ("rules", "mask"),
    [
        (["chunk"], None),
        (["key_ranges"], None),
        (["top_k"], None),
        (["mask"], lambda: torch.rand(12, 1, 5) > 0.4),
        (["mask"], lambda: torch.ones(12, 1, 0)),
        (["mask"], lambda: torch.randn(20, 1, 1).bfloat16().transpose(0, 2).expand(12, 4, 20)),
        (list(RULES), lambda: torch.randn(12, 4, 11).clamp(min=0).log()),
    ],
)
def test_rules_follow_their_definitions(backend, rules, mask):
    attention = hal.AttentionSpec(num_heads=4, softcap=2, **{rule: RULES[rule] for rule in rules})
    layer, q, (keys, values) = backend.allocate(SPEC, 8), torch.randn(12, 4, 8), torch.randn(2, 32, 2, 8)
    backend.write(layer, keys, values, range(32))
    ranges = [sorted(torch.randint(length + 1, (2,)).tolist()) for length in LENGTHS]
    indices = torch.stack([torch.randperm(length + 3)[:5].sub(3).clamp(min=-1) for length in LENGTHS]).int()
    mask = mask and mask()
    meta = hal.ForwardMeta(TABLES, KV_LENS, Q_LENS, key_ranges=ranges if attention.key_ranges else None)
    out = backend.plan(SPEC, attention, meta).run(q, layer, mask=mask, indices=indices if attention.top_k else None)
    torch.testing.assert_close(out, by_definition(attention, q, keys, values, ranges, mask, indices))


def test_blocks_behind_a_chunk_may_be_missing(backend):
    layer = backend.allocate(SPEC, 1)
    layer.value.fill_(3)
    for meta in (hal.ForwardMeta([[-1, -1, 0]], [10], [2]), hal.ForwardMeta.ragged([0], [0, 1], [10], [2])):
        plan = backend.plan(SPEC, hal.AttentionSpec(num_heads=2, chunk=8), meta)
        assert (plan.run(torch.zeros(2, 2, 8), layer) == 3).all()
    with pytest.raises(hal.HalError, match="block id -1 at entry 0"):
        plan.update(hal.ForwardMeta([[-1, -1, 0]], [10], [3]))


def test_a_hidden_key_that_is_not_finite_reaches_no_query(backend):
    layer, rows = backend.allocate(SPEC, 1), torch.tensor([math.nan, 2.0])[:, None, None].expand(2, 2, 8)
    backend.write(layer, rows, rows, [0, 1])
    meta = hal.ForwardMeta([[0]], [2], [2], key_ranges=[[0, 0], [1, 2]])
    plan = backend.plan(SPEC, hal.AttentionSpec(num_heads=2, causal=False, key_ranges=True), meta)
    out, lse = plan.run(torch.zeros(2, 2, 8), layer, return_lse=True)
    assert (out[:, 0, 0].tolist(), lse[:, 0].tolist()) == ([0, 2], [-math.inf, 0])


@pytest.mark.parametrize(
    ("rule", "ranges", "options", "message"),
    [
        ("key_ranges", None, {}, "needs key_ranges="),
        ("chunk", [[0, 1]], {}, "plan has key_ranges=False"),
        ("key_ranges", [0, 1], {}, r"must have shape \(1, 2\)"),
        ("key_ranges", [[-1, 1]], {}, r"holds \[-1, 1\]"),
        ("key_ranges", [[2, 1]], {}, r"holds \[2, 1\]"),
        ("key_ranges", [[0, 2**32 + 1]], {}, "end <= 3"),
        ("mask", None, {}, "needs mask="),
        ("chunk", None, {"mask": torch.ones(1, 1, 3)}, "plan has mask=False"),
        ("mask", None, {"mask": torch.ones(1, 3)}, r"must be \[1, 2 or 1, width\]"),
        ("mask", None, {"mask": torch.ones(1, 1, 3, dtype=torch.int64)}, "mask has dtype int64"),
        ("top_k", None, {}, "needs indices="),
        ("chunk", None, {"indices": torch.zeros(1, 5).int()}, "plan has top_k=None"),
        ("top_k", None, {"indices": torch.zeros(1, 4).int()}, r"must have shape \(1, 5\)"),
        ("top_k", None, {"indices": torch.tensor([[0, 3, -1, -1, -1]]).int()}, "holds 3 for query 0"),
        ("top_k", None, {"indices": torch.tensor([[0, -2, -1, -1, -1]]).int()}, "holds -2 for query 0"),
        ("top_k", None, {"indices": torch.tensor([[2**32, -1, -1, -1, -1]])}, "holds 4294967296"),
        ("top_k", None, {"indices": torch.tensor([[1, -1, 1, -1, -1]]).int()}, "holds 1 twice"),
    ],
)
def test_a_wrong_rule_is_refused(backend, rule, ranges, options, message):
    attention = hal.AttentionSpec(num_heads=2, **{rule: RULES[rule]})
    with pytest.raises(hal.HalError, match=message):
        plan = backend.plan(SPEC, attention, hal.ForwardMeta([[0]], [3], [1], key_ranges=ranges))
        plan.run(torch.zeros(1, 2, 8), backend.allocate(SPEC, 1), **options)


def served(backend):
    return {r for r in RULES if not backend.unsupported(SPEC, hal.AttentionSpec(num_heads=2, **{r: RULES[r]}))}


def test_a_plugin_has_only_the_rules_that_it_names():
    class Inherits(ReferenceBackend):
        pass

    class Declares(ReferenceBackend):
        capabilities = dataclasses.replace(ReferenceBackend.capabilities, chunk=True)

    assert served(hal.get_backend("reference")) == set(RULES)
    assert (served(Inherits()), served(Declares())) == (set(), {"chunk"})


def test_what_the_base_of_plugins_declares_never_grows():
    claims = {name for name, claim in vars(ReferenceBackend.capabilities).items() if claim is True}
    layers = {"mla", "value_head_dim", "per_head", "strided"}
    assert claims == layers | {"non_causal", "window", "softcap", "sinks", "alibi", "lse", "scores"}


def test_capabilities_are_plain_data():
    assert dataclasses.replace(CpuBackend.capabilities) == CpuBackend.capabilities == CpuBackend().capabilities


@pytest.mark.parametrize("low", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_a_mask_that_drowns_every_logit_gives_each_key_an_equal_score(backend, low):
    layer, scores = backend.allocate(SPEC, 1), torch.zeros(1, SPEC.num_kv_heads, 4)
    layer.key.normal_()
    attention = hal.AttentionSpec(num_heads=SPEC.num_kv_heads, mask=True)
    plan = backend.plan(SPEC, attention, hal.ForwardMeta([[0]], [4], [1]))
    plan.run(torch.randn(1, SPEC.num_kv_heads, 8), layer, mask=torch.full((1, 1, 4), low), scores=scores)
    torch.testing.assert_close(scores, torch.full_like(scores, 1 / 16))
