"""What one cache has stored, another can hit."""

import dataclasses
import hashlib
import subprocess
import sys

import pytest
import torch

import hal
from hal.transfer import HeadShard
from tests.cache import test_fields, toy

pytestmark = pytest.mark.filterwarnings("error")


def layers(**options):
    latent = hal.CacheSpec.mla(latent_dim=24, rope_dim=8, dtype="float32")
    spec, attention = toy.layer(**options)
    latent = dataclasses.replace(latent, block_size=spec.block_size, layout=spec.layout, per_head=spec.per_head)
    return [
        (spec, attention),
        toy.layer(window=6, heads=4, **options),
        (latent, hal.AttentionSpec(num_heads=2, scale=0.2)),
    ]


def cache_of(specs, place, backend="cpu", **options):
    return hal.KVCache(specs, "1m", backend, **{"prefix_store": place, "model": "toy"} | options)


def stored(specs, place, tokens, **options):
    cache = cache_of(specs, place, **options)
    toy.run(cache, specs, "a", tokens, 7)
    cache.flush()
    return cache


@pytest.mark.parametrize(
    ("options", "backend", "hit"),
    [({}, "cpu", 28), ({"block": 8, "layout": "NHD"}, "reference", 24), ({"block": 6, "per_head": True}, "cpu", 24)],
)
def test_a_hit_needs_neither_the_same_backend_nor_layout_nor_block_size(place, options, backend, hit):
    writer = stored(layers(), place, range(30))
    reader = cache_of(theirs := layers(**options), place, backend)
    assert reader.add("b", range(33)) == hit
    toy.check_next_token(reader, theirs, "b", range(33))
    assert reader.stats().tiers["store"].hit_tokens == reader.stats().hit_tokens == hit
    assert writer.stats().tiers["store"].nbytes == 7 * (4 * 4 * 128 + 2 * 32)


def test_a_cache_goes_on_from_anothers_records_and_a_third_hits_it_all(tmp_path):
    stored(layers(), tmp_path, range(18))
    assert stored(layers(block=8), tmp_path, range(41)).stats().hit_tokens == 16
    third = cache_of(specs := layers(block=2), tmp_path)
    assert third.add("a", range(42)) == 40
    toy.check_next_token(third, specs, "a", range(42))


def test_the_store_adds_only_what_the_pool_lacks(tmp_path):
    reader = cache_of(layers(), tmp_path)
    toy.run(reader, layers(), "short", range(9))
    stored(layers(), tmp_path, range(30))
    assert (reader.add("a", range(30)), reader.add("b", range(30))) == (28, 28)
    assert {name: tier.hit_tokens for name, tier in reader.stats().tiers.items()} == {"device": 8 + 28, "store": 20}
    toy.check_next_token(reader, layers(), "a", range(30))


@pytest.mark.parametrize(("writers", "readers"), [(1, 2), (2, 1), (4, 2), (2, 8), (8, 1)])
def test_any_tp_degree_reads_any_other(tmp_path, writers, readers):
    key, state = torch.randn(13, 4, 8), torch.randn(2, 8, 3)

    def rank_of(size, rank):
        shard, share = HeadShard(4, size, rank), 8 // size
        field = hal.Field("ssm", torch.float32, (2 * share, 3), per="sequence", shards=(share, share))
        cache = cache_of([toy.layer(heads=len(shard.heads))], tmp_path, shard=shard, states=[[field]])
        return cache, key[:, shard.heads], state[:, rank * share : (rank + 1) * share].flatten(0, 1)

    for rank in range(writers):
        cache, own_key, own_state = rank_of(writers, rank)
        assert cache.add("a", range(13)) == 0 or rank
        with cache.step({"a": 12}) as step:
            cache.set_kv_buffer(0, step.slots[0], own_key[:12], -own_key[:12])
            step.set_state(0, "a", {"ssm": own_state})
        cache.flush()
    for rank in range(readers):
        cache, own_key, own_state = rank_of(readers, rank)
        assert cache.add("a", range(13)) == 12
        assert torch.equal(cache.backend.read(cache.layers[0], cache.slots("a", 0))[1], -own_key[:12])
        with cache.step({"a": 1}) as step:
            assert torch.equal(step.get_state(0, "a")["ssm"], own_state)
            step.abandon()


@pytest.mark.parametrize("block", [4, 3, 8])
def test_a_hybrid_with_an_indexer_resumes_from_a_stored_state(place, block):
    writer = cache_of(test_fields.LAYERS, place, **test_fields.FIELDS)
    test_fields.run(writer, "a", range(22))
    writer.flush()
    specs = [toy.layer(block=block), toy.layer(window=6, block=block)]
    for length in (40, 45):  # the second goes on from what the first has added
        reader = cache_of(specs, place, **test_fields.FIELDS)
        assert test_fields.run(reader, "a", range(length), layers=specs) == (20 if length == 40 else 40 - 40 % block)
        reader.flush()


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn", "bfloat16"])
def test_records_come_back_bit_for_bit(tmp_path, dtype):
    writer = stored([toy.layer(dtype=dtype)], tmp_path, range(12))
    reader = cache_of([toy.layer(dtype=dtype, block=6, layout="NHD")], tmp_path)
    assert reader.add("a", range(13)) == 12
    assert torch.equal(toy.stored(reader, "a", 0)[0], toy.stored(writer, "a", 0)[0])


@pytest.mark.parametrize(("dtype", "value_dtype"), [("int8", "int4"), ("int4", None), ("bfloat16", "int4")])
def test_rotated_records_and_two_formats_come_back_bit_for_bit(tmp_path, dtype, value_dtype):
    formats = {"dtype": dtype, "value_dtype": value_dtype, "rotate": True}
    writer = stored([toy.layer(**formats)], tmp_path, range(12), backend="reference")
    reader = cache_of([toy.layer(**formats, block=6, layout="HND")], tmp_path, "reference")
    assert reader.add("a", range(13)) == 12
    found, expected = (each.backend.read(each.layers[0], each.slots("a", 0)) for each in (reader, writer))
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    ("layer", "options", "identity"),
    [
        ({}, {"model": "other"}, {}),
        ({}, {}, {"adapter": "x"}),
        ({}, {}, {"salt": "x"}),
        ({}, {"k_scales": [2.0]}, {}),
        ({}, {"shard": HeadShard(4, 2, 0)}, {}),
        ({"dtype": "float8_e5m2"}, {}, {}),
        ({"window": 9}, {}, {}),
        ({"rotate": True}, {"backend": "reference"}, {}),
        ({"value_dtype": "float8_e5m2"}, {"backend": "reference"}, {}),
    ],
)
def test_nothing_else_can_hit(tmp_path, layer, options, identity):
    fp8 = {"dtype": "float8_e4m3fn"}
    stored([toy.layer(**fp8)], tmp_path, range(12))
    assert cache_of([toy.layer(**fp8 | layer)], tmp_path, **options).add("a", range(13), **identity) == 0
    assert cache_of([toy.layer(**fp8)], tmp_path).add("a", range(13)) == 12


def test_after_a_reset_the_store_waits_for_the_new_models_name(tmp_path):
    cache = stored(specs := [toy.layer()], tmp_path, range(12))
    cache.reset_prefixes()
    assert cache.add("b", range(13)) == 0
    toy.run(cache, specs, "c", range(50, 62))
    cache.reset_prefixes(model="new")
    toy.run(cache, specs, "d", range(70, 82))
    cache.flush()
    old, new = cache_of(specs, tmp_path), cache_of(specs, tmp_path, model="new")
    assert [each.add(start, range(start, start + 13)) for each in (old, new) for start in (0, 50, 70)] == [
        *(12, 0, 0),
        *(0, 0, 12),
    ]


def test_flush_writes_what_a_full_queue_left_in_the_pool(tmp_path, monkeypatch):
    monkeypatch.setattr("hal._store.records.QUEUE_BYTES", 1000)
    monkeypatch.setattr("hal._store.prefixes._BATCH_BYTES", 1000)
    cache = cache_of(specs := [toy.layer()], tmp_path)
    toy.run(cache, specs, "a", range(200))
    cache.flush()
    assert cache_of(specs, tmp_path).add("a", range(201)) == 200


def test_a_caches_model_and_shard_serve_its_transfers():
    specs = [toy.layer()]
    named, other, unnamed = (hal.KVCache(specs, "1m", model=model) for model in ("one", "other", None))
    for cache in (named, unnamed):
        toy.run(cache, specs, "a", range(5))
    with pytest.raises(hal.HalError, match="model differs"):
        other.import_sequence("a", named.export_sequence("a"))
    half = hal.KVCache([toy.layer(heads=1)], "1m", model="one", shard=HeadShard(2, 2, 1))
    assert (
        other.import_sequence("a", unnamed.export_sequence("a")),
        half.import_sequence("a", named.export_sequence("a")),
    ) == (5, 5)
    assert toy.stored(half, "a", 0)[0].equal(toy.stored(named, "a", 0)[0][1:])


def test_a_request_keeps_the_name_of_the_weights_that_made_it():
    cache, other = (hal.KVCache([toy.layer()], "1m", model=model) for model in ("v1", "other"))
    for each in (cache, other):
        toy.run(each, [toy.layer()], "old", range(5))
    cache.reset_prefixes()
    for source in (cache, other):
        with pytest.raises(hal.HalError, match="model differs"):
            cache.import_sequence("b", source.export_sequence("old"))
    cache.reset_prefixes(model="v2")
    toy.run(cache, [toy.layer()], "new", range(5))
    assert [cache.export_sequence(name).model for name in ("old", "new")] == ["v1", "v2"]


def test_processes_share_a_folder_at_once_and_flush_as_they_exit(tmp_path):
    script = (
        "import sys, hal; from tests.cache import toy; layers = [toy.layer()];"
        "cache = hal.KVCache(layers, '1m', 'cpu', prefix_store=sys.argv[1], model='toy');"
        "toy.run(cache, layers, 'a', [*range(40), *[int(sys.argv[2])] * 20], 4)"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script, tmp_path, tail]) for tail in "78"]
    assert [process.wait() for process in processes] == [0, 0]
    cache = cache_of(specs := [toy.layer()], tmp_path)
    for tail in (7, 8):
        tokens = [*range(40), *[tail] * 21]
        assert cache.add(tail, tokens) == 60
        toy.check_next_token(cache, specs, tail, tokens)


def test_a_record_is_as_the_manual_defines_it(tmp_path):
    """If this fails, the format has changed: raise its version, and keep reading this one."""
    spec, attention = toy.layer(block=2, heads=1)
    cache = cache_of([(dataclasses.replace(spec, layout="HND"), attention)], tmp_path)
    cache.add("a", [5, 6], adapter="x")
    with cache.step({"a": 2}) as step:
        cache.set_kv_buffer(0, step.slots[0], *torch.arange(32.0).view(2, 2, 1, 8))
    cache.flush()
    [record] = tmp_path.glob("kv-hal-prefixes/records/*/*")
    assert record.read_bytes()[32:] == torch.arange(32.0).numpy().tobytes()
    [group] = (path.name for path in tmp_path.glob("kv-hal-prefixes/groups/*"))
    chain = hashlib.sha256(hashlib.sha256(b'["x", null]').digest() + torch.tensor([5, 6]).numpy().tobytes()).digest()
    writer = '{"hash_unit":2,"tp_size":1,"kinds":[{"layers":[0],"span":2}],"version":2}'
    digits = hashlib.sha256(f"{group} {writer} 0 ".encode() + chain + bytes(4)).hexdigest()
    tenant = hashlib.sha256(f'["{group[:12]}", null]'.encode()).hexdigest()
    assert record.name == f"{digits[:48]}{group[:12]}{tenant[:12]}00000002"
    assert record.read_bytes()[:32] == hashlib.sha256(record.name.encode() + record.read_bytes()[32:]).digest()


def test_a_rank_of_a_process_group_must_say_which_heads_it_has(tmp_path, monkeypatch):
    specs = [toy.layer()]
    earlier = stored(specs, tmp_path, range(9))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    for call in (lambda: cache_of(specs, tmp_path), lambda: earlier.add("b", range(9))):
        with pytest.raises(hal.HalError, match="needs shard="):
            call()
    shards = HeadShard(2), HeadShard(4, 2, 1)
    assert [cache_of(specs, tmp_path, shard=shard).add("a", range(9)) for shard in shards] == [8, 0]
