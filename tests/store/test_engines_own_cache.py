"""`hal.PrefixStore` works on plain layers and slots."""

import dataclasses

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
    store_of(tmp_path, rank).save(TOKENS, rank.slots, start=5, reused=50, wait=True)
    assert [record.read_bytes() == b"old" for record in (first, second, third, fourth)] == [True, False, True, False]


@pytest.mark.parametrize("wait", [False, True])
def test_a_full_queue_drops_the_rest_unless_the_save_waits(tmp_path, monkeypatch, wait):
    monkeypatch.setattr("hal._store.records.QUEUE_BYTES", 1000)
    monkeypatch.setattr("hal._store.prefixes._BATCH_RECORDS", 1)
    store = store_of(tmp_path, rank := Rank(HeadShard(2), 70), staging_memory=1)
    with store._records._changed:  # which keeps the writing thread from its first job until a save waits
        store.save(TOKENS, rank.slots, wait=wait)
    store.flush()
    assert store.find(TOKENS) == (64 if wait else 16)


class Hybrid:
    """An engine with a full layer, a windowed one and a recurrent one, whose two states share a page for each slot."""

    def __init__(self, place, attention=True, **options):
        self.backend, self.pages = hal.get_backend("cpu"), torch.zeros(4, 20)
        self.layers = [self.backend.allocate(toy.layer(block=16)[0], 8) for _ in range(2 * attention)]
        states = [{"conv": self.pages[:, :6].unflatten(1, (2, 3)).transpose(1, 2), "ssm": self.pages[:, 8:]}]
        options = {"windows": [None, 20] * attention, "states": states} | options
        self.store = hal.PrefixStore(place, self.backend, self.layers, model="toy", **options)

    def filled(self):
        self.pages.normal_()[:, 6:8] = 0
        for layer in self.layers:
            self.backend.write(layer, *torch.randn(2, 128, 2, 8), range(128))
        return self

    def keys(self, layer):
        return self.backend.read(self.layers[layer], range(128))[0]


def window_from(first, length):
    return [torch.arange(length), torch.arange(length).masked_fill(torch.arange(length) < first, -1)]


def test_windows_and_states_come_back_and_are_written_again(place, wipe):
    writer, reader = Hybrid(place).filled(), Hybrid(place)
    for reused in (0, 100):
        wipe()
        writer.store.save(range(100), window_from(64, 100), state_slots={48: 1, 96: 2}, reused=reused, wait=True)
        assert [reader.store.find(range(length)) for length in (60, 95, 100)] == [0, 0, 96]  # 48 lacks its window
    assert writer.store.stats().records_written == 2 * (6 + 2 + 2)
    assert reader.store.load(range(96), window_from(64, 96), state_slots={96: [3]}) == 96
    assert torch.equal(reader.keys(0)[:96], writer.keys(0)[:96])
    assert torch.equal(reader.keys(1)[64:96], writer.keys(1)[64:96]) and not reader.keys(1)[:64].any()
    assert torch.equal(reader.pages[3], writer.pages[2]) and not reader.pages[:3].any()


def test_a_shorter_hit_is_loaded_only_if_it_has_slots(tmp_path):
    Hybrid(tmp_path).filled().store.save(range(48), range(48), state_slots={48: 1}, wait=True)
    load = Hybrid(tmp_path).store.load
    assert load(range(96), window_from(64, 96), state_slots={48: 0, 96: 1}) == 0
    assert load(range(96), range(96), state_slots={96: 1}) == 0
    assert load(range(96), range(96), state_slots={48: 0, 96: 1}) == 48


def test_a_model_with_only_recurrent_layers(tmp_path):
    writer, reader = Hybrid(tmp_path, attention=False).filled(), Hybrid(tmp_path, attention=False)
    writer.store.save(range(40), [], state_slots={32: 1}, wait=True)
    assert reader.store.find(range(50)) == reader.store.load(range(32), [], state_slots={32: 0}) == 32
    assert torch.equal(reader.pages[0], writer.pages[1])


@pytest.mark.parametrize(("reach", "first"), [({"window": 20}, 48), ({"chunk": 64}, 64)])
def test_a_window_or_a_chunk_shares_its_records_with_a_pool(tmp_path, reach, first):
    spec, attention = toy.layer(block=16)
    pool = stored([(spec, dataclasses.replace(attention, **reach))], tmp_path, range(81))
    layer, options = pool.backend.allocate(spec, 8), {f"{name}s": [size] for name, size in reach.items()}
    store = hal.PrefixStore(tmp_path, pool.backend, [layer], model="toy", **options)
    assert store.load(range(80), window_from(first, 80)[1]) == 80
    assert torch.equal(
        pool.backend.read(layer, range(first, 80))[0], toy.tensors((spec, attention), 0, range(80))[1][first:]
    )


def test_a_window_with_small_blocks_loads_from_an_engine_that_kept_every_token(tmp_path):
    writer = Hybrid(tmp_path, windows=None, states=()).filled()
    writer.store.save(range(96), range(96), wait=True)
    backend = writer.backend
    layers = [backend.allocate(toy.layer(block=block)[0], 8) for block in (32, 16)]
    assert hal.PrefixStore(tmp_path, backend, layers, model="toy", windows=[None, 10]).find(range(96)) == 0
    store = hal.PrefixStore(tmp_path, backend, layers, model="toy", windows=[None, 10], model_has_windows=True)
    assert store.load(range(96), window_from(80, 96)) == 96
    assert torch.equal(backend.read(layers[1], range(80, 96))[0], writer.keys(1)[80:96])


def test_refusals_for_windows_and_states(tmp_path):
    store = Hybrid(tmp_path).store
    for call, named in (
        (lambda: store.load(range(96), range(96)), "state_slots"),
        (lambda: store.load(range(96), window_from(80, 96), state_slots={96: 0}), "windows see"),
        (lambda: store.save(range(96), window_from(16, 96)[::-1]), "none of -1"),
        (lambda: store.save(range(96), range(96), state_slots={20: 0}), "multiples of 16"),
        (lambda: store.save(range(96), range(96), state_slots={112: 0}), "at most 96"),
        (lambda: store.save(range(96), range(96), state_slots={16: 4}), "state_slots"),
        (lambda: store.save(range(96), range(96), state_slots={16: [0, 1]}), "each of the 1"),
        (lambda: store.save(range(96), range(96), state_slots=3), "must map"),
        (lambda: Hybrid(tmp_path, windows=[0, 1]), "windows"),
        (lambda: Hybrid(tmp_path, chunks=[8]), "chunks lists 1"),
        (lambda: Hybrid(tmp_path, states=[{"ssm": 1}]), "tensor"),
        (lambda: Hybrid(tmp_path, logger=print), "logger"),
    ):
        with pytest.raises(hal.HalError, match=named):
            call()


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
