"""`select`, and indices for each KV head."""

import dataclasses
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import hal
from tests.backends.cpu import oracle
from tests.backends.cpu.batches import FLOATS, GROUPED, QUANTISED, fitting, make_batch, spoil
from tests.backends.cpu.test_rules import assert_right, with_rules

KEYS = hal.CacheSpec.mla(latent_dim=32, rope_dim=0, dtype="bfloat16")
FORGET_PEAK = Path("/proc/self/clear_refs")


def select(backend, batch, weights, top_k):
    plan = backend.plan(batch.spec, dataclasses.replace(batch.attention, top_k=top_k), batch.meta)
    return plan.select(batch.q, batch.layer, weights, **batch.options)


def exact_scores(batch, weights):
    """For each token, the positions that it sees and their scores."""
    first = 0
    for seq, q_len in enumerate(batch.meta.q_lens.tolist()):
        keys = oracle.rows(batch, seq, 0)[0]
        for token in range(first, first + q_len):
            bias = oracle.biases(batch, seq, 0, token)[0]
            with np.errstate(invalid="ignore"):
                sums = weights[token].double().numpy() @ np.maximum(batch.q[token].double().numpy() @ keys.T, 0)
                scores = sums * batch.attention.scale + bias
            seen = np.flatnonzero(bias != -np.inf)
            yield seen, np.where(np.isnan(scores), -np.inf, scores)[seen]
        first += q_len


def exact_choice(batch, weights, top_k):
    best = [sorted(seen[np.argsort(-scores, kind="stable")[:top_k]]) for seen, scores in exact_scores(batch, weights)]
    return [positions + [-1] * (top_k - len(positions)) for positions in best]


def whole_numbers(spec, heads, kv_lens, q_lens, **rules):
    """A batch and weights whose sums are exact, and often equal."""
    torch.manual_seed(0)
    batch = make_batch(spec, hal.AttentionSpec(num_heads=heads, scale=0.3, **rules), kv_lens, q_lens, torch.bfloat16)
    batch.layer.key.round_(), batch.q.round_()
    return batch, torch.randint(-1, 3, batch.q.shape[:2]).float()


@pytest.mark.parametrize("cache", [*FLOATS, *QUANTISED, *GROUPED])
def test_random_batches_get_their_best_keys(each_cpu, cache):
    for index in range(4):
        seed = f"{cache} {index}"
        pick = random.Random(seed).choice
        torch.manual_seed(pick(range(1000)))
        form = {"block_size": pick([1, 3, 16, 64]), "scales": pick(["layer", "token"]), "per_head": index == 2}
        form["rotate"] = index == 3 and cache in ("int8", "int4", "nvfp4")
        spec = fitting(cache, pick([8, 40, 128]), num_kv_heads=1, **form)
        dtype = getattr(torch, cache if cache in FLOATS else ["bfloat16", "float32", "float16", "bfloat16"][index])
        causal, top_k = pick([True, True, False]), pick([1, 20, 100])
        attention = hal.AttentionSpec(
            num_heads=pick([1, 4, 7, 33]),
            scale=pick([0.1, -0.2]),
            causal=causal,
            window=pick([None, 150]) if causal else None,
        )
        kv_lens = [[length] if spec.per_head else length for length in (pick([0, 5, 129]), 333, 700)]
        batch = make_batch(spec, attention, kv_lens, [pick([0, 7]), pick([2, 40]), 1], dtype)
        batch = with_rules(batch, pick([(), ("chunk",), ("key_ranges",), ("mask",), ("key_ranges", "mask")]), seed)
        if "mask" in batch.options:
            batch.options["mask"] = batch.options["mask"][:, :1]
        weights = torch.randn(batch.q.shape[:2])
        right = list(exact_scores(batch, weights))
        for isa, cpu in each_cpu.items():
            for line, (seen, scores) in zip(select(cpu, batch, weights, top_k).numpy(), right, strict=True):
                chosen, note = np.isin(seen, line), f"{isa}: {spec} {batch.attention}"
                assert chosen.sum() == min(top_k, len(seen)), note
                assert (line[chosen.sum() :] == -1).all(), note
                room = 2e-3 if spec.rotate else 1e-4
                assert scores[chosen].min(initial=np.inf) >= scores[~chosen].max(initial=-np.inf) - room, note


@pytest.mark.parametrize(("heads", "q_lens"), [(1, [300, 2, 1]), (5, [1, 60, 0]), (64, [1, 0, 0]), (300, [2, 1, 1])])
def test_the_earlier_of_equal_keys_wins_on_any_number_of_threads(each_cpu, heads, q_lens):
    batch, weights = whole_numbers(KEYS, heads, [9000 if heads > 1 else 1500, 130, 7], q_lens)
    right = exact_choice(batch, weights, 100)
    for count, cpu in zip((5, 1, 2, 3), each_cpu.values(), strict=False):
        torch.set_num_threads(count)
        assert select(cpu, batch, weights, 100).tolist() == right


@pytest.mark.parametrize("top_k", [1, 150, 299, 100_000])
def test_scores_that_are_not_finite_keep_their_places(each_cpu, top_k):
    batch, weights = whole_numbers(KEYS, 3, [300], [6], causal=False, mask=True)
    spoil(batch.layer, batch.slots(0, 0)[5:200:3])
    weights[0, 1], weights[1], weights[2], batch.q[3, 0, 0] = torch.nan, torch.inf, -torch.inf, torch.nan
    biases = torch.tensor([0, 0, 0, torch.nan, torch.inf, -torch.inf])
    batch.options["mask"] = biases[torch.randint(6, (6, 1, 250))]
    right = exact_choice(batch, weights, top_k)
    for cpu in each_cpu.values():
        assert select(cpu, batch, weights, top_k).tolist() == right


def resident_mib(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.skipif(not os.access(FORGET_PEAK, os.W_OK), reason="this system does not tell a call's peak memory")
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitiser takes memory of its own")
@pytest.mark.parametrize(("queries", "heads"), [(512, 64), (4096, 1)])
def test_memory_does_not_grow_with_queries_times_keys(queries, heads):
    batch, weights = whole_numbers(KEYS, heads, [32768], [queries])
    FORGET_PEAK.write_text("5")
    before = resident_mib("VmRSS")
    with ThreadPoolExecutor(1) as fresh:  # a thread keeps its working memory from earlier calls
        indices = fresh.submit(select, hal.get_backend("cpu"), batch, weights, 2048).result()
    assert resident_mib("VmHWM") - before - indices.nbytes / 2**20 < 16 + 3 * torch.get_num_threads()
    assert indices.min() >= 0


@pytest.mark.parametrize("group", [2, 80])
def test_one_plan_takes_indices_for_each_kv_head_or_for_all(each_cpu, group):
    torch.manual_seed(0)
    spec = hal.CacheSpec(num_kv_heads=3, head_dim=32, dtype="bfloat16")
    batch = make_batch(spec, hal.AttentionSpec(num_heads=3 * group, top_k=40), [300, 90], [1, 3], torch.bfloat16)
    indices = batch.options["indices"] = torch.rand(4, 3, 90).argsort()[..., :40].int()
    assert_right(each_cpu, batch)
    for cpu in each_cpu.values():
        plan = cpu.plan(spec, batch.attention, batch.meta)
        shared = plan.run(batch.q, batch.layer, indices=indices[:, 2])
        by_head = plan.run(batch.q, batch.layer, indices=indices)
        assert torch.equal(by_head, batch.run(cpu)[0])
        torch.testing.assert_close(by_head[:, -group:], shared[:, -group:])
