"""A store is private and bounded, and leaves alone what is not its own."""

import os
import shutil
import stat

import pytest

from tests.cache import toy
from tests.store import test_versions
from tests.store.test_hits import cache_of, stored

LAYERS = [toy.layer()]
WEEK = 7 * 24 * 3600

pytestmark = pytest.mark.filterwarnings("error")


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


def serve(place, start, length=17, layers=LAYERS, **options):
    cache = stored(layers, place, range(start, start + length), store_timeout=30, **options)
    cache.free("a")
    cache.flush()
    return cache.stats().hit_tokens


@pytest.mark.parametrize(
    ("prepared", "expected"),
    [(None, {0o700, 0o600}), (0o777, {0o700, 0o600}), (0o2755, {0o2700, 0o600}), (0o2770, {0o2770, 0o660})],
)
def test_only_a_prepared_folder_opens_a_store_to_its_group(tmp_path, umask, prepared, expected):
    folder = tmp_path / "store"
    if prepared:
        folder.mkdir()
        folder.chmod(prepared)
    serve(folder, 0)
    assert modes(folder) == expected
    assert stat.S_IMODE(folder.stat().st_mode) == (prepared or 0o700)


def test_a_store_that_was_left_open_is_closed_by_its_first_lookup(tmp_path):
    root = shutil.copytree(test_versions.VERSION_1, tmp_path / "store") / "kv-hal-prefixes"
    root.chmod(0o755)
    assert test_versions.cache_of(root.parent, 4).add("a", range(9), **test_versions.IDENTITY) == 8
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


def test_foreign_files_are_neither_deleted_nor_in_the_way(tmp_path):
    serve(tmp_path, 500)
    records, outside = tmp_path / "kv-hal-prefixes/records", tmp_path / "outside"
    [group] = tmp_path.glob("kv-hal-prefixes/groups/*")
    for folder in (records / "ab" / ("ab" * 31 + "00"), records / "zz", group / f"{0:064}.json", outside):
        folder.mkdir(parents=True)
    files = [records / "ab" / name for name in ("notes", "cd" * 32, "ab" * 32 + ".bak", "ab" * 32 + ".my.partial")]
    files += [records / "zz" / ("ab" * 32), records / "notes", outside / ("00" * 32)]
    for file in files:
        file.write_bytes(bytes(50_000))
        os.utime(file, (0, 0))
    links = {records / "00": outside, records / "ab" / ("ab" * 32): files[-1], records / "ab/broken": tmp_path / "gone"}
    for link, target in links.items():
        link.symlink_to(target)
    os.mkfifo(group / f"{1:064}.json")
    killed = records / "ab" / f"{'ab' * 32}.{'0' * 16}.partial"
    killed.write_bytes(b"half")
    assert [serve(tmp_path, start, store_limit=28 * 4096) for start in (0, 100, 200, 200)] == [0, 0, 0, 16]
    assert all(map(os.path.lexists, [*files, *links])) and not killed.exists()


def test_a_link_in_place_of_the_count_is_not_written_through(tmp_path):
    (tmp_path / "kv-hal-prefixes").mkdir()
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "kv-hal-prefixes/usage").symlink_to(tmp_path / "notes")
    with pytest.warns(RuntimeWarning, match="usage"):
        serve(tmp_path, 0)
    assert (tmp_path / "notes").read_text() == "mine"


def test_every_key_expires_and_a_hit_renews_it(server):
    serve(server.url, 0)
    keys = server.client.keys()
    assert len(keys) == 6 and all(WEEK - 300 < server.client.ttl(key) <= WEEK for key in keys)
    server.client.delete("kv-hal:usage")
    for key in keys:
        server.client.persist(key)
    reader = cache_of([toy.layer(block=8)], server.url)
    assert reader.add("a", range(17)) == 16
    reader.flush()
    assert all(server.client.ttl(key) > WEEK - 300 for key in keys)


def test_a_server_keeps_within_its_limit_by_dropping_the_least_recently_used(server):
    server.client.mset({"theirs": bytes(100_000), "kv-hal:theirs": "too"})
    hits = [serve(server.url, start, store_limit=9 * 1024) for start in (0, 100, 0, 200)]  # a record counts as 1,024
    assert hits == [0, 0, 16, 0]
    assert [cache_of(LAYERS, server.url).add("a", range(start, start + 17)) for start in (0, 100, 200)] == [16, 4, 16]
    assert [server.client.ttl(key) for key in ("theirs", "kv-hal:theirs")] == [-1, -1]


def test_by_default_a_small_server_keeps_room_for_others(server):
    server.client.config_set("maxmemory", server.client.info()["used_memory"] + (1 << 20))
    for start in range(0, 4000, 400):  # 1.6 MB
        serve(server.url, start, 321, [toy.layer(block=32, heads=8)])
    assert server.client.set("theirs", bytes(100_000))
    assert serve(server.url, 3600, 321, [toy.layer(block=32, heads=8)]) == 320


def test_a_server_that_is_only_ours_to_read_still_hits(server):
    serve(server.url, 0)
    server.client.execute_command("ACL", "SETUSER", "reader", "on", ">word", "~*", "+@read", "+@connection")
    assert serve(server.url.replace(f":{server.password}@", "reader:word@"), 0) == 16
