"""A store gets back what it lost, keeps starts before tails, and stays within its own limit."""

import contextlib
import multiprocessing
import os
import threading

import pytest
import torch

import hal
from hal._store import folder
from hal._store.backend import open_backend
from tests.cache import test_fields, toy
from tests.store.test_hits import cache_of, stored
from tests.store.test_safety import serve
from tests.store.test_troubles import records

LAYERS = [toy.layer()]

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*fork:DeprecationWarning")


def hit(place, tokens, layers=LAYERS, **options):
    return cache_of(layers, place, **options).add("a", tokens)


def count(place):
    return sum(item.kind == "record" for item in open_backend(place, None, 10).scan())


@pytest.mark.parametrize("layers", [LAYERS, [toy.layer(window=6)], [toy.layer(window=6), toy.layer()]])
def test_after_a_wipe_one_more_turn_brings_back_every_hit(place, wipe, layers):
    server, chats = cache_of(layers, place), [list(range(12)) for _ in range(3)]

    def turn():
        for number, chat in enumerate(chats):
            chat += range(100 * number + len(chat), 100 * number + len(chat) + 9)
            toy.run(server, layers, "a", chat)
            server.free("a")
        server.flush()

    turn()
    turn()
    asked = [[*range(12), 999], *map(list, chats)]
    before = [hit(place, chat, layers) for chat in asked]
    wipe()
    turn()
    assert [hit(place, chat, layers) for chat in asked] == before == [12, 28, 28, 28]


def test_a_prompt_that_the_pool_holds_whole_is_written_again_and_only_once(place, wipe):
    cache = stored(LAYERS, place, range(21))
    wipe()
    assert cache.add("b", range(21)) == cache.add("c", range(21)) == 20
    cache.flush()
    cache.add("d", range(21))
    cache.flush()
    reader = cache_of(LAYERS, place)
    assert reader.add("a", range(21)) == 20
    toy.check_next_token(reader, LAYERS, "a", range(21))
    assert cache.stats().store.records_written == 10


def test_a_state_is_written_again(place, wipe):
    cache = cache_of(test_fields.LAYERS, place, **test_fields.FIELDS)
    for name in "ab":
        wipe()
        test_fields.run(cache, name, range(22))
        cache.flush()
    assert test_fields.run(cache_of(test_fields.LAYERS, place, **test_fields.FIELDS), "a", range(22)) == 20


@pytest.mark.parametrize("frees", [False, True])
def test_a_wipe_under_a_running_request(place, wipe, frees):
    cache = stored(LAYERS, place, range(21))
    wipe()
    toy.run(cache, LAYERS, "a", range(41))
    if frees:
        cache.free("a")
    cache.flush()
    assert hit(place, range(41)) == 40


def test_a_late_answer_does_not_store_new_weights_under_the_old_name(tmp_path):
    cache = stored(LAYERS, tmp_path, range(9))
    for record in records(tmp_path):
        record.unlink()
    with cache._store.records._changed:  # which holds the answer back
        cache.free("a")
        cache.reset_prefixes(model="new")
        toy.run(cache, LAYERS, "a", range(9))
    cache.flush()
    assert [hit(tmp_path, range(9), model=model) for model in ("toy", "new")] == [0, 8]


def test_a_prompt_that_outgrows_the_store_keeps_its_start(place):
    cache = cache_of(LAYERS, place, store_limit="16KiB" if isinstance(place, str) else "160KiB")
    for length in range(20, 200, 20):
        toy.run(cache, LAYERS, "a", range(length))
        cache.flush()
        assert hit(place, range(200)) == 4 * count(place) > 0
    assert count(place) < 20


def test_new_prompts_push_out_the_tail_of_one_that_is_still_running(place):
    running = stored(LAYERS, place, range(49), store_limit="16KiB" if isinstance(place, str) else "160KiB")
    serve(place, 500, 33)
    assert 0 < hit(place, range(49)) == 4 * (count(place) - 8) < 48 and "a" in running


@pytest.mark.skipif(os.getuid(), reason="only root can become another user")
def test_another_users_hit_counts_as_use(tmp_path, monkeypatch):
    tmp_path.chmod(0o2770)
    serve(tmp_path, 0)
    first = records(tmp_path)
    serve(tmp_path, 100)
    for age, record in enumerate(records(tmp_path)):
        os.utime(record, (age, age))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "getcwd", lambda: ".")  # the folders above are closed to that user
    cache = cache_of(LAYERS, ".")

    def use():
        os.setuid(65534)
        assert cache.add("a", range(17)) == 16

    assert in_worker(use) == 0
    assert records(tmp_path)[4:] == first


def test_all_that_is_in_a_folder_counts_towards_its_limit(tmp_path):
    cache = cache_of(LAYERS, tmp_path, store_limit="128KiB", store_timeout=30)
    for number in range(60):
        cache.reset_prefixes(model=f"step {number}")
        toy.run(cache, LAYERS, number, range(5))
    cache.flush()
    assert sum(path.stat().st_blocks * 512 for path in tmp_path.rglob("*")) <= 128 << 10
    assert hit(tmp_path, range(5), [toy.layer(block=2)], model="step 59") == 4
    assert cache.stats().store.records_evicted == 60 - count(tmp_path)


def test_the_limit_is_the_one_that_the_store_was_given_last(place, monkeypatch):
    small = 16 << 10 if isinstance(place, str) else 160 << 10
    for module in ("folder", "redis"):
        monkeypatch.setattr(f"hal._store.{module}.DEFAULT_LIMIT", small)
    earlier = stored(LAYERS, place, range(5), store_limit=small)
    serve(place, 100, 121, store_limit="1MiB")
    serve(place, 300)
    toy.run(earlier, LAYERS, "b", range(400, 405))
    earlier.flush()
    assert count(place) == 1 + 30 + 4 + 1
    serve(place, 500, store_limit=small // 2)
    serve(place, 600, 121)
    assert 0 < count(place) <= 10


def test_a_default_writer_keeps_a_larger_store_that_never_recorded_its_limit(place, monkeypatch):
    serve(place, 0, 201)
    for module in ("folder", "redis"):
        monkeypatch.setattr(f"hal._store.{module}.DEFAULT_LIMIT", 8 << 10)
    serve(place, 300, 5)
    assert count(place) >= 50


def in_worker(call, *arguments, method="fork"):
    worker = multiprocessing.get_context(method).Process(target=call, args=arguments, daemon=True)
    worker.start()
    worker.join(120)
    return worker.exitcode


def write_and_return(place):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    cache = hal.KVCache(LAYERS, "1m", "cpu", prefix_store=place, model="toy", store_timeout=30)
    cache.add("a", range(2001))
    with cache.step({"a": 2000}) as step:
        cache.set_kv_buffer(0, step.slots[0], *torch.ones(2, 2000, 2, 8))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.full)])
def test_a_worker_that_returns_writes_its_queue(tmp_path, method):
    serve(tmp_path, 5000)
    assert in_worker(write_and_return, tmp_path, method=method) == 0
    assert hit(tmp_path, range(2001), store_timeout=30) == 2000


def test_a_forked_child_has_none_of_its_parents_locks(tmp_path):
    cache, held, forked = stored(LAYERS, tmp_path, range(9)), threading.Event(), threading.Event()
    usage = tmp_path / "kv-hal-prefixes/usage"

    def hold():
        with cache._store.records._changed, folder._lock(str(usage), 0o700) as descriptor:
            held.descriptor = descriptor
            held.set()
            forked.wait(120)

    def child():
        assert cache.stats().store == hal.StoreStats()
        with contextlib.suppress(OSError):  # the number is free, or another file's
            assert not os.path.samestat(os.fstat(held.descriptor), usage.stat())

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    status = in_worker(child)
    forked.set()
    thread.join()
    assert status == 0
