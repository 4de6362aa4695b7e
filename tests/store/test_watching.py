"""The counters and the log."""

import dataclasses
import errno
import logging
import pickle

import pytest

import hal
from hal._store.folder import FolderBackend
from hal.transfer import HeadShard
from tests.cache import toy
from tests.store.test_engines_own_cache import TOKENS, store_of
from tests.store.test_hits import cache_of, stored
from tests.store.test_troubles import records
from tests.transfer.support import Rank

LAYERS = [toy.layer()]
RECORD = 32 + 4 * 128

pytestmark = pytest.mark.filterwarnings("ignore:The prefix store")


def counts(stats):
    return {name: value for name, value in dataclasses.asdict(stats).items() if value and name != "wait_seconds"}


def events(caplog):
    return [(x.levelname, x.getMessage().partition("' is ")[2].partition(":")[0].rstrip(".")) for x in caplog.records]


def test_writes_and_reads_are_counted_and_add_up(place):
    writer, reader = stored(LAYERS, place, range(21)), cache_of(LAYERS, place)
    reader.add("a", range(13))
    total = writer.stats().store + pickle.loads(pickle.dumps(reader.stats().store))
    assert counts(total) == {
        "records_written": 5,
        "bytes_written": 5 * RECORD,
        "records_read": 3,
        "bytes_read": 3 * RECORD,
    }
    assert total.wait_seconds > writer.stats().store.wait_seconds > 0
    assert hal.KVCache(LAYERS, "1m").stats().store is None


def test_a_damaged_record_counts_as_failed(tmp_path):
    stored(LAYERS, tmp_path, range(5))
    records(tmp_path)[0].write_bytes(b"")
    (reader := cache_of(LAYERS, tmp_path)).add("a", range(5))
    assert counts(reader.stats().store) == {"records_failed": 1, "bytes_failed": RECORD}


def test_an_outage_is_logged_and_counted_and_then_mended(server, caplog):
    caplog.set_level(logging.INFO, "hal._store")
    server.client.execute_command("ACL", "SETUSER", "engine", "on", ">its-word", "~*", "+@all")
    cache = stored(LAYERS, server.url.replace(f":{server.password}@", "engine:its-word@"), range(100, 105))
    server.client.execute_command("ACL", "SETUSER", "engine", "-@all")
    toy.run(cache, LAYERS, "system", range(13))
    cache.free("system")
    cache.flush()
    assert (cache.stats().store.records_failed, cache.stats().store.errors > 1) == (3, True)
    server.client.execute_command("ACL", "SETUSER", "engine", "+@all")
    toy.run(cache, LAYERS, "chat", range(21))
    cache.flush()
    assert events(caplog) == [("INFO", "reached"), ("WARNING", "lost"), ("WARNING", "back")]
    assert cache_of(LAYERS, server.url).add("a", range(21)) == 20 and "its-word" not in caplog.text


def test_a_full_disk_is_not_back_until_it_takes_a_write(tmp_path, caplog, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    caplog.set_level(logging.INFO, "engine")
    store = store_of(tmp_path, rank := Rank(HeadShard(2), 70), logger=logging.getLogger("engine"))
    with monkeypatch.context() as patch:
        patch.setattr(FolderBackend, "write", full)
        for _ in range(3):
            store.save(TOKENS, rank.slots, reused=store.find(TOKENS), wait=True)
    assert events(caplog) == [("INFO", "reached"), ("WARNING", "lost")]
    store.save(TOKENS, rank.slots, start=70, wait=True)
    assert events(caplog)[2:] == [("WARNING", "back")] and {record.name for record in caplog.records} == {"engine"}
    assert (store.stats().records_failed, store.stats().records_written) == (12, 4)


def test_what_fills_while_a_slow_store_is_left_alone_counts_as_dropped(tmp_path):
    cache = cache_of(LAYERS, tmp_path)
    with cache._store.records.reporting():
        raise TimeoutError
    toy.run(cache, LAYERS, "a", range(13))
    cache.flush()
    assert counts(cache.stats().store) == {"records_dropped": 3, "bytes_dropped": 3 * RECORD, "errors": 1}
