"""Sequences that share their leading blocks. Their prefix is read once, and no bit shows it."""

import dataclasses
import random

import pytest
import torch

import hal
from tests.backends.cpu import oracle
from tests.backends.cpu.batches import GROUPED, TOLERANCE, distinct, fitting, make_batch, spoil

RULES = [{}, {}, {"window": 700}, {"chunk": 1024}, {"softcap": 3.0, "alibi": True, "sinks": True}, {"causal": False}]


def share(batch, seq, source, tokens):
    """Gives a sequence the source's whole blocks for its first tokens."""
    blocks = tokens // batch.spec.block_size
    batch.meta.block_tables[seq, :blocks] = batch.meta.block_tables[source, :blocks]


def forest(seed):
    """Each sequence branches off an earlier one, anywhere or nowhere."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    cache, dtype = pick([("bfloat16", torch.bfloat16), ("float32", torch.float32), ("int8", torch.bfloat16)])
    options = {"block_size": pick([1, 16, 16, 48]), "dtype": cache, "layout": pick(["NHD", "HND"])}
    if pick(range(5)):
        spec = hal.CacheSpec(num_kv_heads=pick([1, 2, 9]), head_dim=pick([8, 24, 96]), **options)
    else:
        spec = hal.CacheSpec.mla(latent_dim=32, rope_dim=8, **options)
    attention = hal.AttentionSpec(num_heads=spec.num_kv_heads * pick([1, 3, 4, 7]), scale=0.3, **pick(RULES))
    kv_lens = [pick([64, 130, 600, 600, 641, 1100]) for _ in range(pick([2, 5, 12]))]
    batch = make_batch(spec, attention, kv_lens, [pick([0, 1, 1, 1, 1, 2, 4, 40]) for _ in kv_lens], dtype)
    for seq in range(1, len(kv_lens)):
        source = pick(range(seq))
        share(batch, seq, source, min(pick([0, 100, 333, 576, 2000, 2000]), kv_lens[seq], kv_lens[source]))
    return batch


def one_by_one(batch, backend):
    meta, results = batch.meta, []
    for seq, q in enumerate(batch.q.split(meta.q_lens.tolist())):
        own = hal.ForwardMeta(*(part[seq : seq + 1] for part in (meta.block_tables, meta.kv_lens, meta.q_lens)))
        results.append(dataclasses.replace(batch, meta=own, q=q).run(backend))
    return map(torch.cat, zip(*results, strict=True))


@pytest.mark.parametrize("cache", GROUPED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_formats_with_groups_have_the_same_bits_in_a_party_as_alone(each_cpu, cache, dtype):
    batch = make_batch(
        fitting(cache, num_kv_heads=1), hal.AttentionSpec(num_heads=3, scale=0.1), [600] * 5, [1] * 5, dtype
    )
    for seq in range(1, 5):
        share(batch, seq, 0, 576)
    for isa, cpu in distinct(each_cpu, dtype).items():
        assert all(map(torch.equal, batch.run(cpu), one_by_one(batch, cpu))), isa


@pytest.mark.parametrize("first_seed", range(0, 24, 8))
def test_a_sequence_has_the_same_bits_in_a_forest_as_alone(each_cpu, first_seed):
    threads = torch.get_num_threads()
    for seed in range(first_seed, first_seed + 8):
        batch = forest(seed)
        for isa, cpu in distinct(each_cpu, batch.q.dtype).items():
            torch.set_num_threads(1 + seed % 3)
            together = batch.run(cpu)
            torch.set_num_threads(threads)
            assert all(map(torch.equal, together, one_by_one(batch, cpu))), (seed, isa)


def test_samples_of_one_prompt_match_the_oracle(each_cpu):
    spec, kv_lens = hal.CacheSpec(num_kv_heads=2, head_dim=32, dtype="bfloat16"), range(700, 1000, 25)
    batch = make_batch(spec, hal.AttentionSpec(num_heads=8), list(kv_lens), [1] * len(kv_lens), torch.bfloat16)
    for seq in range(1, len(kv_lens)):
        share(batch, seq, 0, 688)
    right, tolerance = oracle.attend(batch)[0], TOLERANCE[torch.bfloat16]
    for cpu in each_cpu.values():
        torch.testing.assert_close(batch.run(cpu)[0].double(), right, atol=tolerance / 4, rtol=tolerance)


def test_a_nan_stays_in_its_own_branch(cpu):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=16, dtype="bfloat16")
    batch = make_batch(spec, hal.AttentionSpec(num_heads=3), [300] * 4, [1] * 4, torch.bfloat16)
    for seq in range(1, 4):
        share(batch, seq, 0, 256)
    right = batch.run(cpu)[0]
    batch.q[1] = torch.nan
    spoil(batch.layer, batch.slots(2, 0)[256:257])
    out = batch.run(cpu)[0]
    assert out[1:3].isnan().all()
    assert torch.equal(out[[0, 3]], right[[0, 3]])


def test_a_longer_neighbour_does_not_change_the_sign_of_a_zero(each_cpu):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=32, dtype="float32")
    keys, values, table = torch.zeros(768, 1, 32), torch.zeros(768, 1, 32), list(range(48))
    values[0], keys[300, 0, 0] = -1e-12, 80  # the only value's share underflows to a negative zero
    for isa, cpu in each_cpu.items():
        layer, bits = cpu.allocate(spec, 48), []
        cpu.write(layer, keys, values, range(768))
        for lengths in [512], [512, 768]:
            meta = hal.ForwardMeta([table] * len(lengths), lengths, [1] * len(lengths))
            plan = cpu.plan(spec, hal.AttentionSpec(num_heads=1, scale=1.0), meta)
            bits.append(plan.run(torch.ones(len(lengths), 1, 32), layer)[0].view(torch.int32))
        assert torch.equal(*bits), isa
