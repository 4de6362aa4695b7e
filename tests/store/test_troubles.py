"""A store is only ever a help."""

import errno
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

import hal
from hal._store.records import Records, _Job
from hal._store.redis import RedisBackend
from tests.cache import faults, toy
from tests.store.test_hits import cache_of, stored

LAYERS = [toy.layer()]


def records(folder):
    """From the least recently used to the most."""
    return sorted(
        folder.glob("kv-hal-prefixes/records/*/*"), key=lambda path: (path.stat().st_mtime_ns, -int(path.name[-8:], 16))
    )


def serve_twice(cache, named):
    """Runs two requests, which must be right and give one warning. Returns the first one's hit, and the warning."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        hit = cache.add("a", range(21))
        for name, start in (("a", 0), ("b", 100)):
            toy.check_next_token(cache, LAYERS, name, range(start, start + 21))
        cache.flush()
        faults.assert_nothing_leaks(cache)
        cache.flush()
    [warning] = [str(each.message) for each in said]
    assert named in warning
    return hit, warning


@pytest.mark.parametrize(
    "spoil",
    [lambda data, _: data[:-1], lambda data, _: b"", lambda data, _: data + b"0", lambda _, other: other]
    + [lambda data, _, at=at: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 300)],
)
def test_a_damaged_record_ends_the_hit_and_is_written_again(tmp_path, spoil):
    writer = stored(LAYERS, tmp_path, range(21))
    writer.free("a")
    writer.flush()
    last, _, third, *_ = records(tmp_path)
    third.write_bytes(spoil(third.read_bytes(), last.read_bytes()))
    assert serve_twice(cache_of(LAYERS, tmp_path), "damaged")[0] == 8
    assert cache_of(LAYERS, tmp_path).add("a", range(21)) == 20


def test_a_damaged_record_on_a_server(server):
    for spoil in (
        lambda data: data[:40] + b"xx" + data[42:],
        lambda data: data[:-1],
        lambda data: data * 3,
        lambda _: b"",
    ):
        server.client.flushall()
        stored(LAYERS, server.url, range(21))
        for key in server.client.scan_iter(_type="string"):
            server.client.set(key, spoil(server.client.get(key)))
        assert serve_twice(cache_of(LAYERS, server.url), "damaged")[0] == 0


@pytest.mark.parametrize("query", ["", "?protocol=3"])
def test_a_servers_replies_stay_in_order_after_a_missing_record_and_an_error(server, query):
    backend, rows = RedisBackend(server.url + query, 1 << 20, 10), np.zeros((3, 4), np.uint8)
    server.client.mset({"kv-hal:a": "\r\n$1", "kv-hal:b": "far too long"})
    server.client.sadd("kv-hal:set", "x")
    with pytest.raises(OSError, match="WRONGTYPE"):
        backend.read(["set", "b", "b"], rows)
    assert backend.read(["gone", "b", "a"], rows) == [None, 12, 4]
    assert rows[2].tobytes() == b"\r\n$1"


@pytest.mark.parametrize("text", [b"", b"{", b'{"hash_unit":0}', b'{"hash_unit":4,"tp_size":3,"kinds":[]}', b"\xff"])
def test_a_damaged_description_or_count_is_passed_over(tmp_path, text):
    stored([toy.layer(block=2)], tmp_path, range(21))
    [group] = tmp_path.glob("kv-hal-prefixes/groups/*")
    (group / f"{0:064}.json").write_bytes(text)
    (tmp_path / "kv-hal-prefixes/usage").write_bytes(text)
    assert stored(LAYERS, tmp_path, range(30)).stats().hit_tokens == 20


def test_a_full_disk_fails_no_step_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    stored(LAYERS, tmp_path, range(9))

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("hal._store.folder._mark_used", full)
    assert serve_twice(cache_of(LAYERS, tmp_path), "No space left")[0] == 8
    assert len(records(tmp_path)) == 2


@pytest.mark.parametrize("call", ["members", "has", "read", "write"])
def test_a_folder_that_hangs_is_given_up_on(tmp_path, monkeypatch, call):
    stored(LAYERS, tmp_path, range(9))
    released = threading.Event()
    monkeypatch.setattr(f"hal._store.folder.FolderBackend.{call}", lambda *_: released.wait(60))
    try:
        assert serve_twice(cache_of(LAYERS, tmp_path, store_timeout=0.5), "within 0.5 s")[0] == 8 * (call == "write")
    finally:
        released.set()


@pytest.mark.parametrize(
    ("trouble", "named"), [("stalled", "within 0.5 s"), ("dead", "failed"), ("full", "memory"), ("password", "failed")]
)
def test_a_server_in_trouble_gives_one_warning_without_its_password(server, trouble, named):
    cache = cache_of(LAYERS, server.url.replace("@", "x@" if trouble == "password" else "@"), store_timeout=0.5)
    if trouble == "full":
        server.client.config_set("maxmemory", 1)
    elif trouble != "password":
        os.kill(server.pid, signal.SIGSTOP if trouble == "stalled" else signal.SIGKILL)
    hit, warning = serve_twice(cache, named)
    assert hit == 0
    assert server.password not in warning


@pytest.mark.parametrize("form", ["unix://{path}", "unix://:{password}@{path}", "unix://{path}?password={password}"])
def test_a_server_on_a_unix_socket(server, form):
    url = form.format(path=server.socket, password=server.password)
    if server.password not in url:
        server.client.config_set("requirepass", "")
    stored(LAYERS, url, range(21))
    assert cache_of(LAYERS, url).add("a", range(21)) == 20


def test_the_variable_gives_the_password_unless_the_url_has_one(server, monkeypatch):
    monkeypatch.setenv("HAL_REDIS_PASSWORD", server.password)
    stored(LAYERS, server.url.replace(f":{server.password}@", ""), range(21))
    monkeypatch.setenv("HAL_REDIS_PASSWORD", "wrong")
    assert cache_of(LAYERS, server.url).add("a", range(21)) == 20


def test_a_drained_queue_has_freed_its_records():
    """A thread that frees a tensor while Python exits aborts the process."""

    class Job:
        def __call__(self):
            queued.wait(10)

        def __del__(self):
            time.sleep(0.05)
            freed.append(True)

    queue, queued, freed = Records("unused", None, 10), threading.Event(), []
    queue._put(_Job(Job(), 1))
    queued.set()
    assert queue.drain() and freed


def test_a_folder_keeps_within_its_limit_by_dropping_the_least_recently_used(tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    wide = [toy.layer(heads=8, dim=256)]  # a record counts as 68 KiB, and its folder as 4

    def serve(start):
        cache = stored(wide, tmp_path, range(start, start + 17), store_limit="820KiB")
        cache.free("a")
        cache.flush()
        assert len(records(tmp_path)) <= 11
        return cache.stats().hit_tokens

    assert [serve(start) for start in (0, 100, 0, 200)] == [0, 0, 16, 0]
    first, second, third = (cache_of(wide, tmp_path).add("a", range(start, start + 17)) for start in (0, 100, 200))
    assert first == third == 16 > second > 0
    assert (tmp_path / "notes.txt").exists()


def test_a_prefix_that_does_not_fit_is_passed_over(tmp_path):
    stored(LAYERS, tmp_path, range(21))
    cache = toy.pool(LAYERS, 3, prefix_store=tmp_path, model="toy")
    assert cache.add("a", range(21)) == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model": None}, "needs model="),
        ({"model": " "}, "model is empty"),
        ({"prefix_caching": False}, "prefix_caching is off"),
        ({"prefix_store": 5}, "folder"),
        ({"prefix_store": ""}, "folder"),
        ({"prefix_store": __file__}, "is a file"),
        ({"prefix_store": "http://user:hunter2@127.0.0.1"}, "scheme"),
        ({"prefix_store": "redis://:hunter2/x@127.0.0.1"}, "percent-encode"),
        ({"prefix_store": "redis://user:123#hunter2@127.0.0.1"}, "percent-encode"),
        ({"prefix_store": "redis://:x@127.0.0.1/hunter2@127.0.0.1"}, "percent-encode"),
        ({"prefix_store": "redis://:x@127.0.0.1?hunter2@127.0.0.1"}, "percent-encode"),
        ({"prefix_store": "redis+sentinel://:hunter2@127.0.0.1"}, "scheme"),
        ({"prefix_store": "redis://:hunter2@127.0.0.1", "store_limit": "lots"}, "no size"),
        ({"prefix_store": "redis://:hunter2@127.0.0.1/db1"}, "database"),
        ({"store_limit": "lots"}, "no size"),
        ({"store_timeout": 0}, "store_timeout"),
        ({"prefix_store": None, "store_limit": "1g"}, "without a prefix_store"),
    ],
)
def test_refusals(tmp_path, options, named):
    with pytest.raises(hal.HalError, match=named) as refusal:
        cache_of(LAYERS, tmp_path, **options)
    assert "hunter2" not in str(refusal.value)
