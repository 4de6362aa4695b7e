"""`hal.PrefixStore` works on plain layers and slots."""

import pytest
import torch

import hal
from hal.transfer import HeadShard
from tests.cache import toy
from tests.store.test_hits import cache_of, stored
from tests.store.test_troubles import records
from tests.transfer.support import Rank

pytestmark = pytest.mark.filterwarnings("error")
TOKENS = range(100, 170)


def store_of(place, rank, **options):
    return hal.PrefixStore(place, rank.backend, rank.layers, **{"model": "toy", "shard": rank.shard} | options)


def saved(place, **options):
    rank = Rank(HeadShard(2), 70, **options).filled()
    store_of(place, rank).save(TOKENS, rank.slots, wait=True)
    return rank


@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "HND", "block_size": 6}, {"per_head": True}, {"backend_name": "scrambled"}, {"dtype": "int4"}],
)
@pytest.mark.parametrize("order", [torch.arange, torch.randperm])
def test_a_load_fills_the_slots_of_the_hit_and_no_others(tmp_path, options, order):
    writer, reader = (Rank(HeadShard(2, size, size - 1), 70, **options) for size in (1, 2))
    writer.slots, reader.slots = writer.slots[order(70)], reader.slots[order(70)]
    store_of(tmp_path, writer.filled()).save(TOKENS, writer.slots, wait=True)
    store, hit = store_of(tmp_path, reader), 64 - 64 % reader.block_size
    assert store.find(TOKENS, start=19) == store.load(TOKENS, reader.slots[19:], start=19) == hit
    for layer in range(2):
        found = reader.read(layer)
        assert torch.equal(found[:, 19:hit], writer.read(layer)[:, 19:hit, 1:])
        assert not found[:, :19].any() and not found[:, hit:].any()
    assert (store.find(TOKENS, salt="other"), store.find(TOKENS, adapter="other", start=5)) == (0, 5)


def test_a_pool_and_an_engine_hit_each_others_prompts(place):
    specs = [toy.layer()]
    pool = stored(specs, place, range(40))
    layer = pool.backend.allocate(specs[0][0], 10)
    store = hal.PrefixStore(place, pool.backend, layer, model="toy")
    assert store.load(range(40), range(40)) == 40
    store.save(range(40), range(40), salt="engine", wait=True)
    reader = cache_of(specs, place)
    assert reader.add("a", range(40), salt="engine") == 32
    assert torch.equal(toy.stored(reader, "a", 0)[0], toy.stored(pool, "a", 0)[0][:, :32])


def test_a_rank_of_a_process_group_must_say_which_heads_it_has(tmp_path, monkeypatch):
    rank = saved(tmp_path)
    earlier = store_of(tmp_path, rank, shard=None)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    for call in (
        lambda: hal.PrefixStore(tmp_path, rank.backend, rank.layers, model="toy"),
        lambda: store_of(tmp_path, rank, shard=[None, None]),
        lambda: earlier.load(TOKENS, rank.slots),
        lambda: earlier.save(TOKENS, rank.slots),
    ):
        with pytest.raises(hal.HalError, match="needs shard="):
            call()
    assert [store_of(tmp_path, rank, shard=x).find(TOKENS) for x in (HeadShard(2), HeadShard(4, 2, 1))] == [64, 0]


@pytest.mark.parametrize(("staging", "loaded"), [("1MiB", 64), (1, 0)])
def test_a_load_reads_again_only_what_staging_memory_could_not_hold(tmp_path, staging, loaded):
    rank = saved(tmp_path)
    store = store_of(tmp_path, rank, staging_memory=staging)
    assert store.find(TOKENS) == 64
    for record in records(tmp_path):
        record.write_bytes(b"damaged")
    with pytest.warns(RuntimeWarning, match="damaged") if not loaded else torch.no_grad():
        assert store.load(TOKENS, rank.slots) == loaded


def test_a_damaged_record_ends_the_hit_after_whatever_was_loaded(tmp_path):
    writer, reader = saved(tmp_path), Rank(HeadShard(2), 70)
    records(tmp_path)[1].write_bytes(b"")  # the third
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert store_of(tmp_path, reader).load(TOKENS, reader.slots) == 32
    assert torch.equal(reader.read(1)[:, :32], writer.read(1)[:, :32])


def test_reused_tokens_are_written_only_if_the_store_lacks_them(tmp_path):
    rank = saved(tmp_path)
    fourth, third, second, first = records(tmp_path)
    second.unlink()
    for record in (first, third, fourth):
        record.write_bytes(b"old")
    store_of(tmp_path, rank).save(TOKENS, rank.slots, start=20, reused=50, wait=True)
    assert [record.read_bytes() == b"old" for record in (first, second, third, fourth)] == [True, False, True, False]


@pytest.mark.parametrize("wait", [False, True])
def test_a_full_queue_drops_the_rest_unless_the_save_waits(tmp_path, monkeypatch, wait):
    monkeypatch.setattr("hal._store.records.QUEUE_BYTES", 0)
    monkeypatch.setattr("hal._store.prefixes._BATCH_RECORDS", 1)
    store = store_of(tmp_path, rank := Rank(HeadShard(2), 70), staging_memory=1)
    with store._records._changed:  # which keeps the writing thread from its first job until a save waits
        store.save(TOKENS, rank.slots, wait=wait)
    store.flush()
    assert store.find(TOKENS) == (64 if wait else 16)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"tokens": [[1, 2]]}, "flat"),
        ({"tokens": [0.5, 1]}, "tokens"),
        ({"slot_mapping": [0]}, "each of 2"),
        ({"slot_mapping": [0, -1]}, "none of -1"),
        ({"slot_mapping": [0, 10**6]}, "slot 1000000"),
        ({"slot_mapping": [1, 1]}, "twice"),
        ({"start": 3}, "start"),
        ({"salt": b"x"}, "salt"),
    ],
)
def test_refusals(tmp_path, arguments, named):
    store = store_of(tmp_path, Rank(HeadShard(2)))
    for method in (store.load, store.save):
        with pytest.raises(hal.HalError, match=named):
            method(**{"tokens": [1, 2], "slot_mapping": [0, 1]} | arguments)
    with pytest.raises(hal.HalError, match="model is empty"):
        store_of(tmp_path, Rank(HeadShard(2)), model=" ")
