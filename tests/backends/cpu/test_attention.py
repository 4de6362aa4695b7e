import threading

import pytest
import torch
import torch.nn.functional as F

import hal
from tests.backends.cpu.batches import (
    FLOATS,
    GROUPED,
    QUANTISED,
    REFERENCE,
    TOLERANCE,
    Batch,
    distinct,
    fitting,
    make_batch,
    random_batch,
    spoil,
)


def results_of(backend, batch, seed):
    scores = torch.ones(len(batch.meta.q_lens), batch.spec.num_kv_heads, 700)
    chosen = torch.rand(len(batch.q), generator=torch.Generator().manual_seed(seed)) < 0.7 if seed % 2 else None
    return *batch.run(backend, scores=scores, score_queries=chosen), scores


@pytest.mark.parametrize("first_seed", range(0, 180, 30))
def test_random_batches_match_the_reference(each_cpu, first_seed):
    for seed in range(first_seed, first_seed + 30):
        batch = random_batch(seed)
        right, right_lse, right_scores = results_of(REFERENCE, batch, seed)
        for isa, cpu in distinct(each_cpu, batch.q.dtype).items():
            out, lse, scores = results_of(cpu, batch, seed)
            note = {"msg": f"seed {seed}, {isa}: {batch.spec} {batch.attention}\n{{}}".format}
            torch.testing.assert_close(out, right, atol=TOLERANCE[out.dtype], rtol=TOLERANCE[out.dtype], **note)
            torch.testing.assert_close(lse, right_lse, atol=3e-5, rtol=1e-5, **note)
            torch.testing.assert_close(scores, right_scores, atol=1e-5, rtol=1e-4, **note)


@pytest.mark.parametrize(
    ("cache", "layout", "prompt", "threads"),
    [
        ("float32", "NHD", 150, (2, 7)),
        ("float32", "HND", 2, (7, 2)),
        ("bfloat16", "NHD", 2, (2, 7)),
        ("bfloat16", "HND", 150, (7, 2)),
        ("int8", "NHD", 2, (7, 2)),
        ("int8", "HND", 150, (2, 7)),
    ],
)
def test_bits_do_not_depend_on_the_batch_or_the_threads(each_cpu, cache, layout, prompt, threads):
    """threads: how many run the whole batch, and how many run each sequence alone."""
    spec = hal.CacheSpec(num_kv_heads=3, head_dim=64, dtype=cache, layout=layout)
    kv_lens, q_lens = [5000, 40, 2300, 900, 3000], [1, 1, 20, prompt, 3]
    dtype = torch.float32 if cache == "float32" else torch.bfloat16
    batch = make_batch(spec, hal.AttentionSpec(num_heads=12), kv_lens, q_lens, dtype)
    for isa, cpu in distinct(each_cpu, dtype).items():
        torch.set_num_threads(1)
        out, lse = batch.run(cpu)
        torch.set_num_threads(threads[0])
        assert all(map(torch.equal, batch.run(cpu), (out, lse))), isa
        torch.set_num_threads(threads[1])
        for seq, (q, right) in enumerate(zip(batch.q.split(q_lens), out.split(q_lens), strict=True)):
            meta = hal.ForwardMeta(batch.meta.block_tables[seq : seq + 1], [kv_lens[seq]], [q_lens[seq]])
            assert torch.equal(Batch(spec, batch.attention, batch.layer, meta, q, {}).run(cpu)[0], right), isa


@pytest.mark.parametrize("cache", QUANTISED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 40])
def test_attention_decodes_every_byte(cpu, cache, dtype, queries):
    spec = hal.CacheSpec(
        num_kv_heads=1, head_dim=512 if cache == "int4" else 256, block_size=1, dtype=cache, scales="layer"
    )
    layer = cpu.allocate(spec, 1)
    layer.value.view(torch.uint8).copy_(torch.arange(256))
    plan = cpu.plan(spec, hal.AttentionSpec(num_heads=queries), hal.ForwardMeta([[0]], [1], [1]))
    out = plan.run(torch.zeros(1, queries, spec.head_dim, dtype=dtype), layer)[0, -1].float()
    right = REFERENCE.read(layer, [0])[1][0, 0]
    assert torch.equal(out.isfinite(), right.isfinite())
    assert torch.equal(out[right.isfinite()], right[right.isfinite()])


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("q_len", [1, 40])
def test_each_head_has_its_own_fixed_scale(cpu, per_head, q_len):
    spec = hal.CacheSpec(num_kv_heads=3, head_dim=16, dtype="float8_e4m3fn", scales="head", per_head=per_head)
    scales = {"k_scale": torch.tensor([1.0, 0.25, 4.0]), "v_scale": torch.tensor([8.0, 1.0, 0.125])}
    stored = torch.randn(2, 48, 3, 16).to(torch.float8_e4m3fn).float()
    keys, values = (rows * scale[:, None] for rows, scale in zip(stored, scales.values(), strict=True))
    layer, q = cpu.allocate(spec, 9, **scales), torch.randn(q_len, 6, 16)
    cpu.write(layer, keys, values, torch.arange(144).view(3, 48).T if per_head else range(48))
    lists = (torch.arange(9).view(1, 3, 3), [[48] * 3]) if per_head else ([[0, 1, 2]], [48])
    plan = cpu.plan(spec, hal.AttentionSpec(num_heads=6, causal=False), hal.ForwardMeta(*lists, [q_len]))
    right = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, keys, values)), enable_gqa=True)
    torch.testing.assert_close(plan.run(q, layer), right.transpose(0, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (128, 128), (192, 72)])
def test_packed_rows_give_the_same_bits(cpu, layout, head_dim, value_dim):
    spec = hal.CacheSpec(num_kv_heads=3, head_dim=head_dim, value_head_dim=value_dim, dtype="bfloat16", layout=layout)
    batch = make_batch(spec, hal.AttentionSpec(num_heads=9), [700, 50, 300], [1, 4, 30], torch.bfloat16)
    right = batch.run(cpu)
    batch.layer = cpu.wrap(spec, torch.cat([batch.layer.key, batch.layer.value], -1))
    assert all(map(torch.equal, batch.run(cpu), right))


@pytest.mark.parametrize("cache", GROUPED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_may_lie_at_any_byte(cpu, cache, dtype):
    spec = fitting(cache, 80, num_kv_heads=2, layout="HND")
    batch = make_batch(spec, hal.AttentionSpec(num_heads=6, scale=0.1), [150, 70], [1, 30], dtype)
    right = batch.run(cpu)
    padded = [F.pad(tensor, (1, 2), value=255)[..., 1:-2] for tensor in batch.layer.block_tensors().values()]
    batch.layer = cpu.wrap(spec, *padded, k_scale=batch.layer.k_scale, v_scale=batch.layer.v_scale)
    assert all(map(torch.equal, batch.run(cpu), right))


@pytest.mark.parametrize("length", [1, 77, 1001])
def test_a_contiguous_cache_gives_the_same_bits_as_blocks(cpu, length):
    spec = hal.CacheSpec(num_kv_heads=3, head_dim=64, dtype="bfloat16")
    batch = make_batch(spec, hal.AttentionSpec(num_heads=9), [length] * 2, [1, 30], torch.bfloat16)
    rows = cpu.read(batch.layer, torch.cat([batch.slots(0, 0), batch.slots(1, 0)]))
    keys, values = (each.unflatten(0, (2, length)).transpose(1, 2).contiguous() for each in rows)
    plan = cpu.plan_uncached(spec, batch.attention, hal.ForwardMeta.contiguous([length] * 2, [1, 30]), length=length)
    assert plan.in_place
    assert torch.equal(plan.run(batch.q, keys, values), batch.run(cpu)[0])


@pytest.mark.parametrize("cache", FLOATS)
@pytest.mark.parametrize("queries", [1, 40])
def test_a_nan_in_a_live_key_reaches_the_output(cpu, cache, queries):
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype=cache)
    layer = cpu.allocate(spec, 1)
    layer.key[0, 0, 2, 0] = torch.nan
    plan = cpu.plan(spec, hal.AttentionSpec(num_heads=queries), hal.ForwardMeta([[0]], [5], [1]))
    assert plan.run(torch.ones(1, queries, 8, dtype=layer.key.dtype), layer).isnan().all()


@pytest.mark.parametrize("cache", ["bfloat16", "int8"])
def test_numbers_that_are_not_finite_stay_in_their_sequence(cpu, cache):
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=72, dtype=cache)
    kv_lens, q_lens = [700, 700, 3, 70, 133, 33], [1, 70, 1, 2, 41, 19]
    batch = make_batch(spec, hal.AttentionSpec(num_heads=6), kv_lens, q_lens, torch.bfloat16)

    def results():
        scores = torch.zeros(6, 2, 700)
        out, lse = batch.run(cpu, scores=scores)
        return out[71:], lse[71:], scores[2:]

    right = results()
    for number in torch.nan, torch.inf:
        batch.q[:71:2] = number
        spoil(batch.layer, torch.cat([batch.slots(0, 0), batch.slots(1, 0)]), number)
        assert all(map(torch.equal, results(), right)), number


def test_python_threads_can_share_a_plan(cpu):
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=64, dtype="float32")
    batch = make_batch(spec, hal.AttentionSpec(num_heads=8), [3000, 200], [1, 50], torch.float32)
    plan = cpu.plan(spec, batch.attention, batch.meta)
    right, results = plan.run(batch.q, batch.layer), []
    threads = [
        threading.Thread(target=lambda: results.extend(plan.run(batch.q, batch.layer) for _ in range(5)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 20
    assert all(torch.equal(result, right) for result in results)


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("HAL_CPU_ISA", "sse9")
    with pytest.raises(hal.HalError, match=r"HAL_CPU_ISA is 'sse9'.*portable"):
        hal.get_backend("cpu")


@pytest.mark.parametrize("group", [2, 12])
def test_bits_do_not_depend_on_the_layout(cpu, group):
    results = []
    for layout in ("NHD", "HND"):
        torch.manual_seed(0)
        spec = hal.CacheSpec(num_kv_heads=3, head_dim=128, dtype="bfloat16", layout=layout)
        results.append(make_batch(spec, hal.AttentionSpec(num_heads=3 * group), [700], [1], torch.bfloat16).run(cpu))
    assert all(map(torch.equal, *results))
