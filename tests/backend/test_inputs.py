"""Caches, rows and lengths in the forms in which engines hold them."""

import dataclasses
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import hal
from hal._core.step import make_step
from hal_backends.reference import ReferenceBackend

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32")
FP8 = dataclasses.replace(SPEC, dtype="float8_e4m3fn", value_head_dim=16)
ATTENTION = hal.AttentionSpec(num_heads=4)


def test_a_packed_uint8_buffer_is_wrapped_in_place(backend):
    buffer, key, value = torch.zeros(2, 2, 4, 24, dtype=torch.uint8), torch.randn(1, 2, 8), torch.randn(1, 2, 16)
    backend.write(backend.wrap(FP8, buffer), key, value, [5])
    assert torch.equal(buffer[1, :, 1], torch.cat([key, value], 2)[0].to(torch.float8_e4m3fn).view(torch.uint8))
    with pytest.raises(hal.HalError, match=r"\.view\("):
        backend.wrap(FP8, buffer.view(torch.int8))


def test_each_head_may_have_its_own_scale(backend):
    spec, scales = dataclasses.replace(FP8, scales="head"), torch.tensor([2.0**-12, 2.0**12])
    buffer, rows = torch.zeros(1, 2, 4, 24, dtype=torch.uint8), scales[:, None] * torch.arange(16.0)[None, None]
    layer = backend.wrap(spec, buffer, k_scale=scales.tolist(), v_scale=scales)
    backend.write(layer, rows[..., :8], rows, [0])
    assert torch.equal(backend.read(layer, [0])[0], rows[..., :8])
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=2), hal.ForwardMeta([[0]], [1], [1]))
    scales *= 2
    assert torch.equal(plan.run(torch.zeros(1, 2, 8), layer), 2 * rows)
    assert backend.allocate(spec, 1, k_scale=0.5).k_scale.tolist() == [0.5, 0.5]
    with pytest.raises(hal.HalError, match="scales='head'"):
        backend.wrap(FP8, buffer, k_scale=scales)
    with pytest.raises(hal.HalError, match="positive"):
        backend.allocate(spec, 1, k_scale=[1.0, 0.0])


def test_mla_is_written_from_its_two_parts(backend):
    layer = backend.allocate(hal.CacheSpec.mla(latent_dim=16, rope_dim=8, dtype="float32"), 1)
    latent, rope = torch.randn(3, 16), torch.randn(3, 1, 8)
    backend.write(layer, (latent, rope), None, [4, 5, 6, 7], tokens=2)
    assert torch.equal(backend.read(layer, [4, 5])[0], torch.cat([latent[:2, None], rope[:2]], 2))
    assert not backend.read(layer, [6, 7])[0].any()
    with pytest.raises(hal.HalError, match="latent part has shape"):
        backend.write(layer, (rope, latent), None, [0, 1, 2])


def test_rows_and_slots_may_be_padded(backend):
    layer, (key, value), q = backend.allocate(SPEC, 1), torch.randn(2, 4, 2, 8), torch.randn(5, 4, 8)
    backend.write(layer, key, value, [0, 1, 99], tokens=2)
    plan, out = backend.plan(SPEC, ATTENTION, hal.ForwardMeta([[0]], [2], [2])), torch.full_like(q, math.nan)
    _, lse = plan.run(q, layer, out=out, return_lse=True, padded=True)
    assert torch.equal(out[:2], plan.run(q[:2], layer)) and torch.equal(out[0, ::2], value[0])
    assert not out[2:].any() and lse[:2].isfinite().all() and (lse[2:] == -math.inf).all() and len(lse) == 5
    with pytest.raises(hal.HalError, match="at least 2 rows"):
        plan.run(q[:1], layer, padded=True)
    with pytest.raises(hal.HalError, match="at least 4 rows"):
        backend.write(layer, key, value, [0, 1, 2], tokens=4)


def test_offsets_stand_for_lengths():
    meta = hal.ForwardMeta([[0], [1], [0]], cu_seqlens_k=torch.tensor([0, 3, 7, 7]).int(), cu_seqlens_q=[0, 1, 3, 3])
    assert (meta.kv_lens.tolist(), meta.q_lens.tolist()) == ([3, 4, 0], [1, 2, 0])
    for wrong in ({"cu_seqlens_q": [1, 2]}, {"cu_seqlens_q": [0, -1]}, {"q_lens": [1], "cu_seqlens_q": [0, 1]}, {}):
        with pytest.raises(hal.HalError, match="cu_seqlens_q"):
            hal.ForwardMeta([[0]], [1], **wrong)


def test_a_bound_lets_lengths_stay_with_a_backend_that_can_check_them(backend):
    class KeepsLengths(ReferenceBackend):
        capabilities = dataclasses.replace(ReferenceBackend.capabilities, device_lengths=True)

        class plan_class(hal.BasePlan):
            bounds_block_ids = True

    meta = hal.ForwardMeta([[0, 1], [2, -1]], [7, 3], [1, 1], max_kv_len=[100, 5])
    step = KeepsLengths().plan(SPEC, ATTENTION, meta).step
    assert (step.kv_lens.tolist(), step.device_kv_lens.tolist()) == ([[8], [5]], [[7], [3]])
    step = backend.plan(SPEC, ATTENTION, meta).step
    assert (step.kv_lens.tolist(), step.device_kv_lens) == ([[7], [3]], None)
    with pytest.raises(hal.HalError, match="max_kv_len is 6"):
        backend.plan(SPEC, ATTENTION, dataclasses.replace(meta, max_kv_len=6))


class Transposed(ReferenceBackend):
    """Keeps a block as [heads, dim, slots], and attends through its own `load`."""

    name = "transposed"
    capabilities = hal.Capabilities(dtypes=("float32",), non_causal=True, own_layout=True)

    def get_kv_cache_shape(self, spec, num_blocks):
        return ((num_blocks, spec.num_kv_heads, spec.head_dim, spec.block_size),) * 2

    def store(self, layer, key, value, slots):
        real, size = slots >= 0, layer.spec.block_size
        for cache, rows in ((layer.key, key), (layer.value, value)):
            cache[slots[real] // size, :, :, slots[real] % size] = rows[real]

    def load(self, layer, slots, key, value):
        for cache, rows in ((layer.key, key), (layer.value, value)):
            rows.copy_(cache[slots // layer.spec.block_size, :, :, slots % layer.spec.block_size])

    class plan_class(ReferenceBackend.plan_class):
        def attend(self, call):
            slots, standard = torch.arange(call.layer.num_blocks * 4), ReferenceBackend()
            rows, call.layer = self.backend.read(call.layer, slots), standard.allocate(self.spec, len(slots) // 4)
            standard.write(call.layer, *rows, slots)
            super().attend(call)


class OnlyNhd(ReferenceBackend):
    capabilities = dataclasses.replace(ReferenceBackend.capabilities, layouts=("NHD",))


def test_a_layer_in_a_backends_own_layout_is_for_that_backend_alone(backend):
    own = Transposed()
    layer = own.allocate(SPEC, 3)
    assert (layer.key.shape, layer.own_layout, layer.nbytes) == ((3, 2, 8, 4), "transposed", 1536)
    assert own.wrap(SPEC, layer.key, layer.value).own_layout == "transposed"
    with pytest.raises(hal.HalError, match=r"must have shape \(3, 2, 8, 4\)"):
        own.wrap(SPEC, torch.zeros(3, 2, 4, 8), torch.zeros(3, 2, 4, 8))
    for call in (
        lambda: backend.read(layer, [0]),
        lambda: own.read(backend.allocate(SPEC, 1), [0]),
        lambda: layer.as_nhd(layer.key),
    ):
        with pytest.raises(hal.UnsupportedError, match="layout"):
            call()


def sdpa(q, key, value):
    """Of one sequence, each [tokens, heads, dim]."""
    return scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, key, value)), enable_gqa=True).transpose(0, 1)


BACKENDS = {"cpu": lambda: hal.get_backend("cpu"), "nhd": OnlyNhd, "own": Transposed}
BOTH_WAYS = hal.AttentionSpec(num_heads=4, causal=False)


@pytest.mark.parametrize("name", BACKENDS)
def test_attention_needs_no_cache(name):
    meta = hal.ForwardMeta.contiguous(cu_seqlens_k=[0, 5, 5, 7], cu_seqlens_q=[0, 2, 2, 6])
    plan = BACKENDS[name]().plan_uncached(SPEC, BOTH_WAYS, meta)
    for _layer in range(2):
        q, (key, value) = torch.randn(6, 4, 8), torch.randn(2, 7, 2, 8)
        wanted = torch.cat([sdpa(q[:2], key[:5], value[:5]), sdpa(q[2:], key[5:], value[5:])])
        torch.testing.assert_close(plan.run(q, key, value), wanted)
    with pytest.raises(hal.HalError, match="key has shape"):
        plan.run(q, key[1:], value[1:])


@pytest.mark.parametrize("name", BACKENDS)
def test_a_contiguous_cache_is_read_in_place_where_the_backend_can(name):
    plan = BACKENDS[name]().plan_uncached(SPEC, BOTH_WAYS, hal.ForwardMeta.contiguous([7, 3], [1, 2]), length=7)
    assert plan.in_place == (name != "own")
    shared = torch.randn(1, 2, 7, 8).expand(2, -1, -1, -1)
    for key, value in (*torch.randn(2, 2, 2, 2, 7, 8), torch.randn(2, 2, 7, 2, 8).transpose(2, 3), (shared, shared)):
        q, keys, values = torch.randn(3, 4, 8), key.transpose(1, 2), value.transpose(1, 2)
        wanted = torch.cat([sdpa(q[:1], keys[0], values[0]), sdpa(q[1:], keys[1, :3], values[1, :3])])
        torch.testing.assert_close(plan.run(q, key, value), wanted)
    for wrong in ((key[:, :, :6], value), (key, None), (key.double(), value.double())):
        with pytest.raises(hal.HalError):
            plan.run(q, *wrong)


def test_attention_with_no_cache_refuses_block_tables():
    with pytest.raises(hal.HalError, match="no block table"):
        hal.get_backend("cpu").plan_uncached(SPEC, BOTH_WAYS, hal.ForwardMeta([[1], [0]], [7, 3], [1, 2]), length=7)


def test_a_refused_cache_does_not_hide_a_refused_query_dtype():
    class Halves(ReferenceBackend):
        capabilities = dataclasses.replace(
            ReferenceBackend.capabilities, dtypes=("float16",), query_dtypes=("float16",)
        )

    cache_reason, query_reason = Halves().unsupported(FP8, hal.AttentionSpec(num_heads=4, dtype="float32"))
    assert "cache dtype float8_e4m3fn" in cache_reason
    assert "query dtype float32" in query_reason


MLA = hal.CacheSpec.mla(latent_dim=16, rope_dim=8, block_size=4, dtype="float32")
INT8 = dataclasses.replace(SPEC, dtype="int8")


class OnlyHnd(ReferenceBackend):
    capabilities = dataclasses.replace(ReferenceBackend.capabilities, layouts=("HND",))


@pytest.mark.parametrize("make", [lambda: hal.get_backend("cpu"), OnlyHnd])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_flat_pool_is_wrapped_in_place(make, size):
    backend, rows, scales = make(), torch.zeros(12, 2, 16, dtype=torch.int8), torch.zeros(2, 12, 2)
    layer = backend.wrap(dataclasses.replace(INT8, block_size=size), rows, k_scale=scales[0], v_scale=scales[1])
    key, value = torch.randn(2, 1, 2, 8)
    backend.write(layer, key, value, [7])
    assert layer.num_blocks == 12 // size
    torch.testing.assert_close(rows[7, :, 8:] * scales[1, 7, :, None], value[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("shape", [(3, 4), (12, 1), (12,)])
@pytest.mark.parametrize("layout", [None, "NHD", "HND"])
def test_an_mla_cache_needs_no_head_axis(backend, shape, layout):
    rows, key = torch.zeros(*shape, 24), torch.randn(1, 1, 24)
    backend.write(backend.wrap(dataclasses.replace(MLA, layout=layout), rows), key, None, [6])
    assert torch.equal(rows.view(12, 24)[6], key[0, 0]) and rows.count_nonzero() == 24


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [((10, 2, 8), (10, 2, 8), "first 8 slots"), ((8, 3, 8), (8, 3, 8), "flat pool"), ((8, 2, 8), (4, 2, 8), "value")],
)
def test_a_flat_pool_that_does_not_fit_is_refused(backend, key, value, reason):
    with pytest.raises(hal.HalError, match=reason):
        backend.wrap(SPEC, torch.zeros(key), torch.zeros(value))


@pytest.mark.parametrize("compiled", [False, True])
def test_mla_is_attended_from_a_query_in_two_parts(backend, compiled):
    layer, q = backend.wrap(MLA, torch.randn(4, 24)), torch.randn(3, 4, 24)
    plan = backend.plan(MLA, hal.AttentionSpec(num_heads=4, scale=0.2), hal.ForwardMeta([[0]], [4], [2]))
    run = torch.compile(plan.run, backend="aot_eager", fullgraph=True) if compiled else plan.run
    assert torch.equal(run(q.split([16, 8], 2), layer, padded=True), plan.run(q, layer, padded=True))
    with pytest.raises(hal.HalError, match="rotary part has shape"):
        plan.run((q[:2, :, :16], q[:2, :2, 16:]), layer)


@pytest.mark.parametrize("compiled", [False, True])
def test_queries_may_be_fp8(backend, compiled):
    layer, q = backend.allocate(FP8, 1), torch.randn(2, 4, 8).to(torch.float8_e4m3fn)
    backend.write(layer, torch.randn(4, 2, 8), torch.randn(4, 2, 16), range(4))
    plan, by_head = backend.plan(FP8, ATTENTION, hal.ForwardMeta([[0]], [4], [2])), torch.rand(4) + 0.5
    run = torch.compile(plan.run, backend="aot_eager", fullgraph=True) if compiled else plan.run
    assert torch.equal(run(q, layer, q_scale=0.5), plan.run(q.bfloat16() * 0.5, layer))
    exact = run(q, layer, q_scale=by_head, out=torch.empty(2, 4, 16))
    assert torch.equal(exact, plan.run(q.float() * by_head[:, None], layer))
    for queries, scale in ((q.float(), 0.5), (q, 0.0), (q, by_head[:3])):
        with pytest.raises(hal.HalError, match="q_scale"):
            plan.run(queries, layer, q_scale=scale)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pool_takes_fp8_queries_and_rows(backend, compiled):
    pool = hal.KVCache([(FP8, ATTENTION)], "64KiB", backend)
    q, key, value = (torch.randn(2, *shape).to(torch.float8_e4m3fn) for shape in ((4, 8), (2, 8), (2, 16)))
    pool.add("a", [1, 2])
    with pool.step({"a": 2}) as step:
        attend = torch.compile(step.attend, backend="aot_eager", fullgraph=True) if compiled else step.attend
        found = attend(0, q, key, value, q_scale=0.5)
        assert torch.equal(found, step.attend(0, q.bfloat16() * 0.5, key.bfloat16(), value.bfloat16()))


@pytest.mark.parametrize("scale", [1e-20, 0.37, 1.0, 1e20])
def test_fp8_rows_are_stored_as_they_are(backend, scale):
    spec = hal.CacheSpec.mla(latent_dim=128, rope_dim=128, dtype="float8_e4m3fn")
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    layer, row = backend.allocate(spec, 1, k_scale=scale), codes.view(torch.float8_e4m3fn)[None, None]
    backend.write(layer, row, None, [0])
    backend.write(layer, row[:, 0].split(128, 1), None, [1])
    assert (layer.key.view(torch.uint8).view(16, 256)[:2] == codes).all()
    for change in ({"dtype": "float8_e5m2"}, {"scales": "token"}, {"rotate": True}, {"dtype": "float32"}):
        with pytest.raises(hal.HalError, match="Multiply them by their scale"):
            backend.write(backend.allocate(dataclasses.replace(spec, **change), 1), row, None, [0])


@pytest.mark.parametrize("band", [(2, 1), (0, 0), (None, 3), (1, None), (None, None), (2**31 - 1, 2**31 - 1), None])
@pytest.mark.parametrize("length", [None, 9])
def test_bands_and_first_keys_hide_what_a_dense_mask_would(backend, band, length):
    kv_lens, q_lens, first = [9, 2, 5, 0], [4, 5, 5, 1], [3, 0, 5, 0]
    attention = hal.AttentionSpec(num_heads=4, causal=False, band=band, key_ranges=True)
    assert hal.AttentionSpec.from_json(attention.to_json()) == attention
    meta = hal.ForwardMeta.contiguous(kv_lens, q_lens, first_keys=first)
    q, cache = torch.randn(15, 4, 8), torch.randn(2, 4, 2, 9, 8)
    rows = [torch.cat([x[seq, :, :n].transpose(0, 1) for seq, n in enumerate(kv_lens)]) for x in cache]
    out = backend.plan_uncached(SPEC, attention, meta, length=length).run(q, *(cache if length else rows))
    before, after = (math.inf if side is None else side for side in band or (None, None))
    tokens = [(seq, kv_lens[seq] - n + i) for seq, n in enumerate(q_lens) for i in range(n)]
    for token, (seq, at) in enumerate(tokens):
        seen = [key for key in range(first[seq], kv_lens[seq]) if at - before <= key <= at + after]
        wanted = sdpa(q[token, None], *cache[:, seq, :, seen].transpose(1, 2))[0] if seen else torch.zeros(4, 8)
        torch.testing.assert_close(out[token], wanted)


def test_a_band_goes_by_exact_lengths_and_works_in_a_pool(backend):
    attention = hal.AttentionSpec(num_heads=4, causal=False, band=(1, 1))
    meta = hal.ForwardMeta([[0, 1]], [6], [2], max_kv_len=8, key_ranges=[[0, 5], [0, 6]])
    step = make_step(SPEC, attention, meta, torch.device("cpu"), keep_lengths=True)
    assert (step.key_ranges.tolist(), step.device_kv_lens) == ([[3, 5], [4, 6]], None)
    pool = hal.KVCache([(SPEC, attention)], "64KiB", backend, prefix_caching=False)
    q, (key, value) = torch.randn(4, 4, 8), torch.randn(2, 4, 2, 8)
    pool.add("a", [1, 2, 3, 4])
    with pool.step({"a": [1, 2, 3, 4]}) as step:
        torch.testing.assert_close(step.attend(0, q, key, value)[:1], sdpa(q[:1], key[:2], value[:2]))


def test_wrong_bands_and_first_keys_are_refused(backend):
    for band in ((1,), (-1, 0), (0.5, 0), 3, (1, 1)):
        with pytest.raises(hal.HalError, match="band"):
            hal.AttentionSpec(num_heads=4, band=band)
    assert (
        "band"
        in backend.unsupported(dataclasses.replace(SPEC, per_head=True), hal.AttentionSpec(num_heads=4, band=(1, 0)))[0]
    )
    for ranged, first in ((False, [0]), (True, [4]), (True, [-1]), (True, [0, 0])):
        with pytest.raises(hal.HalError, match="first_keys"):
            meta = hal.ForwardMeta([[0]], [3], [1], first_keys=first)
            backend.plan(SPEC, hal.AttentionSpec(num_heads=4, key_ranges=ranged), meta)
