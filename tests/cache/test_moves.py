"""Offload, export and import."""

import threading

import pytest

import hal
from hal._cache.host import Loading
from hal._cache.transfers import Arrival, Sending
from hal.transfer import HeadShard, export_kv
from hal.transfer._snapshot.snapshot import fill, take
from tests.cache import toy

LAYERS = [toy.layer(window=6), toy.layer(), toy.layer(dim=16, heads=1)]


def test_offload_frees_every_block_and_restore_is_exact():
    cache = toy.pool(LAYERS, 12)
    toy.run(cache, LAYERS, "a", range(18), 4)
    used = cache.stats().used_blocks
    cache.offload("a")
    assert (cache.free_blocks, cache.blocks_needed("a", 0)) == (12, used)
    with pytest.raises(hal.HalError, match="Restore it first"):
        cache.step({"a": 1})
    toy.run(cache, LAYERS, "b", range(100, 118))
    with pytest.raises(hal.OutOfBlocksError):
        cache.restore("a")
    cache.free("b")
    assert cache.restore("a").done == 3
    toy.check_next_token(cache, LAYERS, "a", range(19))


@pytest.fixture
def loading(monkeypatch):
    """A cache that is restoring "a", whose last layer waits for the gate, and fails if there is a fault."""
    cache, gate, faults = toy.pool(LAYERS, 12), threading.Event(), []

    def gated(layers, load):
        def load_late(layer):
            if layer == 2 and gate.wait(30) and faults:
                raise faults[0]
            load(layer)

        return Loading(layers, load_late)

    toy.run(cache, LAYERS, "a", range(10))
    cache.offload("a")
    toy.run(cache, LAYERS, "b", range(100, 118))
    cache.free("b")
    monkeypatch.setattr("hal._cache.lifecycle.Loading", gated)
    yield cache, cache.restore("a", background=True), gate, faults
    gate.set()


def test_early_layers_attend_while_later_ones_load(loading):
    cache, counter, gate, _ = loading
    with cache.step({"a": [10]}) as step:
        toy.attend(cache, step, LAYERS, {"a": range(11)}, only=[0, 1])
        assert counter.done == 2
        threading.Timer(0.05, gate.set).start()
        toy.attend(cache, step, LAYERS, {"a": range(11)}, only=[2])
    toy.check_next_token(cache, LAYERS, "a", range(12))


@pytest.mark.parametrize(
    "reach", [lambda c, step: step.slots, lambda c, step: step.plans, lambda c, _: c.slots("a", 2)]
)
def test_slots_and_plans_for_work_by_hand_wait_for_the_whole_restore(loading, reach):
    cache, counter, gate, _ = loading
    with cache.step({"a": [10]}) as step:
        threading.Timer(0.05, gate.set).start()
        reach(cache, step)
        assert counter.done == 3


def test_a_failed_load_is_raised_and_leaks_nothing(loading):
    cache, _, gate, faults = loading
    faults.append(RuntimeError("bus error"))
    gate.set()
    with pytest.raises(hal.HalError, match=r"layer 2 failed.*bus error"):
        toy.run(cache, LAYERS, "a", range(11))
    cache.free("a")
    assert cache.free_blocks == 12


@pytest.mark.parametrize("options", [{"block": 2}, {"block": 8, "layout": "NHD"}, {"block": 3, "per_head": True}])
def test_a_sequence_moves_to_another_pool_with_its_windows(options):
    others = [toy.layer(window=6, **options), toy.layer(**options), toy.layer(dim=16, heads=1, **options)]
    source, target = toy.pool(LAYERS, 20), toy.pool(others, 90, "reference")
    toy.run(source, LAYERS, "a", range(26))
    assert target.import_sequence("a", source.export_sequence("a", model="toy"), model="toy") == 26
    toy.check_next_token(target, others, "a", range(27))
    source.import_sequence("back", target.export_sequence("a"))
    toy.check_next_token(source, LAYERS, "back", range(28))
    target.add("same prompt", range(28))
    toy.check_next_token(target, others, "same prompt", range(28))


def test_a_rank_takes_its_own_heads():
    whole, half = toy.pool([toy.layer()], 9), toy.pool([toy.layer(heads=1)], 9)
    toy.run(whole, [toy.layer()], "a", range(7))
    half.import_sequence("a", whole.export_sequence("a"), HeadShard(2, 2, 1))
    assert toy.stored(half, "a", 0)[0].equal(toy.stored(whole, "a", 0)[0][1:])


def test_an_import_that_lacks_keys_or_room_is_refused():
    windowed, full = toy.pool([toy.layer(window=6)], 9), toy.pool([toy.layer()], 3)
    toy.run(windowed, [toy.layer(window=6)], "a", range(20))
    with pytest.raises(hal.HalError, match="same window"):
        full.import_sequence("a", windowed.export_sequence("a"))
    with pytest.raises(hal.OutOfBlocksError):
        full.import_sequence("a", export_kv(windowed.backend, windowed.layers, range(13)))
    assert ("a" in full, full.free_blocks) == (False, 3)


def test_blocks_are_not_reused_while_data_may_land_in_them():
    layers = [toy.layer()]
    source, cache = toy.pool(layers, 1), toy.pool(layers, 1)
    toy.run(source, layers, "a", range(4))
    snapshot = source.export_sequence("a")
    cache.add("b", range(50, 54))
    with (
        pytest.raises(hal.HalError, match="freed while"),
        Arrival(cache._pool, "a", None, None, None, [snapshot.manifest]) as target,
    ):
        assert "a" not in cache
        cache.free("a")
        assert cache.room("b") == 0
        fill(target, [snapshot])
    assert ("a" in cache, cache.free_blocks, cache.stats().cached_blocks) == (False, 1, 0)
    toy.check_next_token(cache, layers, "b", range(50, 54))


def test_blocks_that_are_being_sent_outlive_their_request():
    cache, other = toy.pool(LAYERS, 12), toy.pool(LAYERS, 12)
    toy.run(cache, LAYERS, "a", range(10))
    with Sending(cache._pool, "a", None, None, None) as source:
        cache.free("a")
        toy.run(cache, LAYERS, "b", range(100, 108))
        other.import_sequence("a", take(source))
    cache.free("b")
    assert cache.free_blocks == 12
    toy.check_next_token(other, LAYERS, "a", range(11))


@pytest.mark.parametrize(("dtype", "hit"), [("float32", 16), ("int4", 0)])
def test_only_an_exact_import_serves_as_a_prefix(dtype, hit):
    source, target = toy.pool([toy.layer(dtype=dtype)], 8), toy.pool([toy.layer()], 8)
    source.add("a", range(18))
    toy.fill(source, {"a": 18})
    target.import_sequence("a", source.export_sequence("a"))
    assert target.add("b", range(18)) == hit


@pytest.mark.parametrize("cause", ["conversion", "reset"])
def test_barred_blocks_stay_barred_through_any_number_of_moves(cause):
    source, first = (
        toy.pool([toy.layer(dtype="int4" if cause == "conversion" else "float32")], 8),
        toy.pool(LAYERS[1:2], 8),
    )
    source.add("a", range(18))
    toy.fill(source, {"a": 18})
    if cause == "reset":
        source.reset_prefixes()
    first.import_sequence("a", source.export_sequence("a"))
    second = toy.pool(LAYERS[1:2], 16)
    second.import_sequence("a", first.export_sequence("a"))
    second.step({"a": range(18, 30)}).commit()
    assert (first.add("b", range(31)), second.add("b", range(31))) == (0, 0)


def test_a_pool_without_prefix_caching_still_exports_prefixes():
    source, target = toy.pool(LAYERS, 20, prefix_caching=False), toy.pool(LAYERS, 20)
    toy.run(source, LAYERS, "a", range(16))
    target.import_sequence("a", source.export_sequence("a"))
    assert target.add("b", range(17)) == 16


@pytest.mark.parametrize("layers", [LAYERS[1:], LAYERS, [toy.layer(per_head=True), toy.layer(per_head=True, window=9)]])
def test_an_import_shares_the_prefix_that_the_pool_holds(layers):
    sender, histories = toy.pool(layers, 200), {name: [*range(32), name, name] for name in range(4)}
    for name, tokens in histories.items():
        toy.run(sender, layers, name, tokens)
    receiver = toy.pool(layers, sender.stats().used_blocks)
    for name in histories:
        receiver.import_sequence(name, sender.export_sequence(name))
    assert receiver.free_blocks == 0
    for name, tokens in histories.items():
        toy.check_next_token(receiver, layers, name, [*tokens, 9])


def test_a_request_that_waits_to_evict_cannot_leave_within_its_prompt():
    cache = toy.pool([toy.layer(per_head=True)], 64)
    cache.add("a", range(100), eviction=hal.Eviction(8))
    cache.step({"a": 20}).commit()
    with pytest.raises(hal.HalError, match="Run the rest of it first"):
        cache.export_sequence("a")
    cache.free("a")
    assert cache.free_blocks == 64


def test_an_id_that_cannot_be_hashed_is_no_request():
    cache = toy.pool(LAYERS, 12)
    assert (1, [2]) not in cache
    with pytest.raises(hal.HalError, match="no request"):
        cache.free((1, [2]))


@pytest.mark.parametrize(
    ("source", "target", "asked", "hit"),
    [(None, None, None, 16), ("m", None, None, 16), ("m", "m", None, 16), (None, "m", None, 0), ("x", "m", "x", 0)],
)
def test_an_import_becomes_a_prefix_of_a_named_pool_only_if_it_names_the_same_model(source, target, asked, hit):
    source, target, third = (toy.pool([toy.layer()], 10, model=name) for name in (source, target, target))
    toy.run(source, [toy.layer()], "a", range(18))
    target.import_sequence("a", source.export_sequence("a"), model=asked)
    third.import_sequence("a", target.export_sequence("a"))
    assert (target.add("b", range(18)), third.add("b", range(18))) == (hit, hit)


@pytest.mark.parametrize(("before", "after", "hit"), [(None, None, 0), ("m", None, 0), ("m", "n", 16), (None, "n", 16)])
def test_after_the_weights_change_an_import_becomes_a_prefix_only_if_they_got_a_name(before, after, hit):
    source, target = (toy.pool([toy.layer()], 10, model=before) for _ in range(2))
    for cache in (source, target):
        cache.reset_prefixes()
        cache.reset_prefixes(model=after)
    toy.run(source, [toy.layer()], "a", range(18))
    assert (target.import_sequence("a", source.export_sequence("a")), target.add("b", range(18))) == (18, hit)
