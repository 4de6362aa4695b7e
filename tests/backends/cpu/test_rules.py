"""Chunks, key ranges, masks and top-k, with every other option."""

import dataclasses
import itertools
import mmap
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import hal
from tests.backends.cpu import oracle
from tests.backends.cpu.batches import TOLERANCE, Batch, distinct, make_batch, random_batch, spoil

RULES = ("chunk", "key_ranges", "mask", "top_k")
COMBINATIONS = [rules for count in range(1, 5) for rules in itertools.combinations(RULES, count)]
PAGEMAP = Path("/proc/self/pagemap")
SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=32, dtype="bfloat16")


def random_mask(pick, tokens, heads, longest):
    shape = tokens, pick([1, heads]), pick([1, 5, 32, 150, longest + 1, longest + 70])
    seen = torch.rand(shape) < pick([0.02, 0.5, 0.9, 1.0])
    if pick([False, True]):  # long stretches, which are skipped
        seen &= (torch.rand(*shape[:2], 1) * 30 + torch.arange(shape[2])) // 170 % 2 == 1
    return seen if pick([False, True]) else torch.randn(shape).where(seen, -torch.inf)


def with_rules(batch, rules, seed):
    pick, meta, options = random.Random(seed).choice, batch.meta, dict(batch.options)
    longest = meta.kv_lens.reshape(len(meta.q_lens), -1).amax(1).repeat_interleave(meta.q_lens)[:, None]
    tokens, attention = len(longest), {}
    if "chunk" in rules:
        attention |= {"chunk": pick([1, 24, 64, 250]), "causal": True}
    if "key_ranges" in rules:
        ranges = (torch.rand(tokens, 2) * (longest + 1)).long().sort().values
        if pick([False, True]):  # short, and far apart
            ranges[:, 1] = ranges[:, 1].minimum(ranges[:, 0] + 9)
        attention["key_ranges"] = True
        meta = hal.ForwardMeta(meta.block_tables, meta.kv_lens, meta.q_lens, key_ranges=ranges)
    if "mask" in rules:
        attention["mask"] = True
        options["mask"] = random_mask(pick, tokens, batch.attention.num_heads, int(meta.kv_lens.max()))
    if "top_k" in rules:
        attention["top_k"] = top_k = pick([1, 7, 64, 200, 600])
        indices = torch.rand(tokens, max(top_k, int(meta.kv_lens.max()))).argsort()[:, :top_k]
        options["indices"] = indices.where(indices < longest, -1).int()
    attention = dataclasses.replace(batch.attention, **attention)
    return dataclasses.replace(batch, attention=attention, meta=meta, options=options)


def assert_right(each_cpu, batch):
    right, right_lse, right_scores = oracle.attend(batch)
    for isa, cpu in distinct(each_cpu, batch.q.dtype).items():
        scores = torch.zeros(right_scores.shape)
        out, lse = batch.run(cpu, scores=scores)
        note = {"msg": f"{isa}: {batch.spec} {batch.attention}\n{{}}".format, "check_dtype": False}
        torch.testing.assert_close(out, right, atol=TOLERANCE[out.dtype], rtol=TOLERANCE[out.dtype], **note)
        torch.testing.assert_close(lse, right_lse, atol=3e-5, rtol=1e-5, **note)
        torch.testing.assert_close(scores, right_scores, atol=1e-5, rtol=1e-4, **note)


@pytest.mark.parametrize("rules", COMBINATIONS, ids="+".join)
def test_random_batches_match_the_oracle(each_cpu, rules):
    first_seed = 1000 + 8 * COMBINATIONS.index(rules)
    for seed in range(first_seed, first_seed + 8):
        assert_right(each_cpu, with_rules(random_batch(seed), rules, seed))


@pytest.mark.parametrize("heads", [72, 300])
@pytest.mark.parametrize("rules", [("top_k",), ("mask", "top_k")], ids="+".join)
def test_top_k_serves_more_heads_than_the_narrow_kernel_takes(each_cpu, rules, heads):
    torch.manual_seed(0)
    spec = hal.CacheSpec.mla(latent_dim=32, rope_dim=8, dtype="bfloat16")
    batch = make_batch(spec, hal.AttentionSpec(num_heads=heads, scale=0.2), [900, 3], [2, 1], torch.bfloat16)
    assert_right(each_cpu, with_rules(batch, rules, seed=5))


@pytest.mark.parametrize("cache", ["bfloat16", "int8"])
@pytest.mark.parametrize("rules", [(), *((rule,) for rule in RULES), ("mask", "top_k")], ids="+".join)
def test_a_nan_reaches_only_the_queries_that_see_it(each_cpu, rules, cache):
    torch.manual_seed(0)
    spec = dataclasses.replace(SPEC, dtype=cache)
    batch = make_batch(spec, hal.AttentionSpec(num_heads=4), [200, 200], [3, 40], torch.bfloat16)
    batch = with_rules(batch, rules, seed=0)
    if "key_ranges" in rules:
        batch.meta.key_ranges[:] = torch.tensor([[170, 200], [100, 175], [185, 198]]).repeat(15, 1)[:43]
    if "mask" in rules:
        batch.options["mask"] = torch.randn(43, 4, 100).where(torch.rand(43, 4, 100) < 0.5, -torch.inf)
    spoil(batch.layer, torch.stack([batch.slots(0, 0)[198], batch.slots(1, 0)[180]]))
    right = oracle.attend(batch)[0]
    assert right.isfinite().any()
    assert right.isnan().any()
    for cpu in each_cpu.values():
        torch.testing.assert_close(batch.run(cpu)[0].double(), right, atol=1e-2, rtol=1e-2, equal_nan=True)


@pytest.mark.parametrize("rules", [*((rule,) for rule in RULES), RULES], ids="+".join)
def test_bits_do_not_depend_on_the_batch_or_the_threads(cpu, rules):
    torch.manual_seed(0)
    q_lens = [1, 4, 90]
    batch = make_batch(SPEC, hal.AttentionSpec(num_heads=8), [3000, 700, 1500], q_lens, torch.bfloat16)
    batch = with_rules(batch, rules, seed=5)
    torch.set_num_threads(1)
    right = batch.run(cpu)
    torch.set_num_threads(3)
    for seq, tokens in enumerate(torch.arange(sum(q_lens)).split(q_lens)):
        lists = (each[seq : seq + 1] for each in (batch.meta.block_tables, batch.meta.kv_lens, batch.meta.q_lens))
        meta = hal.ForwardMeta(*lists, key_ranges=batch.meta.key_ranges[tokens] if "key_ranges" in rules else None)
        options = {name: tensor[tokens] for name, tensor in batch.options.items()}
        alone = Batch(SPEC, batch.attention, batch.layer, meta, batch.q[tokens], options).run(cpu)
        assert all(torch.equal(got, whole[tokens]) for got, whole in zip(alone, right, strict=True))


def resident_pages(tensor):
    """The numbers of its pages that have been read or written."""
    with PAGEMAP.open("rb") as pagemap:
        pagemap.seek(tensor.data_ptr() // mmap.PAGESIZE * 8)
        flags = np.frombuffer(pagemap.read(tensor.nbytes // mmap.PAGESIZE * 8), np.uint64)
    return set(np.flatnonzero(flags >> np.uint64(63)).tolist())


@pytest.mark.skipif(not PAGEMAP.exists(), reason="this system does not tell which pages were touched")
@pytest.mark.parametrize("heads", [4, 80])
@pytest.mark.parametrize(
    ("attention", "ranges", "options", "read"),
    [
        ({"chunk": 300}, None, {}, range(900, 1000)),
        ({"key_ranges": True}, [[5, 20], [700, 703]], {}, [*range(5, 20), 700, 701, 702]),
        ({"top_k": 3}, None, {"indices": torch.tensor([[998, -1, 4], [70, 4, 71]]).int()}, [4, 70, 71, 998]),
    ],
)
def test_hidden_keys_are_not_read(cpu, heads, attention, ranges, options, read):
    memory = mmap.mmap(-1, 1000 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    pages = torch.frombuffer(memory, dtype=torch.float32).view(1000, 1, 1, -1)  # a page for each key
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, block_size=1, dtype="float32", layout="NHD")
    layer = cpu.wrap(spec, pages[..., :8], pages[..., 8:16])
    meta = hal.ForwardMeta([list(range(1000))], [1000], [2], key_ranges=ranges)
    plan = cpu.plan(spec, hal.AttentionSpec(num_heads=heads, **attention), meta)
    plan.run(torch.ones(2, heads, 8), layer, **options)
    assert resident_pages(pages) == set(read)
