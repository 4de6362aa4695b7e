"""`hal store`, on a folder and on a server."""

import io
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from hal._cli import arguments, main
from hal._store.backend import open_backend
from tests.cache import toy
from tests.store import test_versions
from tests.store.conftest import place, server  # noqa: F401
from tests.store.test_hits import cache_of

# ruff: noqa: F811
LAYERS = [toy.layer()]
RECORD = 32 + 4 * 128
ODD = "../[bold]é\x1b[2J\n* 'x'"
PROMPTS = [("one", None), ("one", "alice"), (ODD, "alice"), (ODD, ODD)]


def write(place, model, salt, length=13, **options):
    cache = cache_of(LAYERS, place, model=model, **options)
    hit = cache.add("a", range(length), salt=salt)
    with cache.step({"a": length - hit}) as step:
        step.attend(0, *toy.tensors(LAYERS[0], 0, range(hit, length)))
    cache.flush()


def hits(place):
    """It reads with another block size, so it needs the groups too."""
    readers = [cache_of([toy.layer(block=2)], place, model=model) for model, _ in PROMPTS]
    return [reader.add("a", range(13), salt=salt) for reader, (_, salt) in zip(readers, PROMPTS, strict=True)]


@pytest.fixture
def filled(place):
    for model, salt in PROMPTS:
        write(place, model, salt)
    return place


@pytest.fixture
def hal(capsys):
    def run(action, place, *flags, status=0):
        assert main(["store", action, str(place), *flags]) == status, capsys.readouterr().err
        out, run.err = capsys.readouterr()
        assert "s3cret" not in out + run.err and "\x1b" not in out + run.err
        return json.loads(out) if "--json" in flags else out

    return run


def test_info_shows_each_model(filled, hal):
    write(filled, "one", None, 21, store_limit="1GiB")
    report = hal("info", filled, "--json")
    assert [(x["model"], x["records"], x["bytes"] // RECORD) for x in report["models"]] == [("one", 8, 8), (ODD, 6, 6)]
    assert all(0 <= x["newest_seconds"] < x["oldest_seconds"] < 600 for x in report["models"])
    assert (report["records"], report["limit_bytes"]) == (14, 1 << 30) and report["used_bytes"] > report["bytes"]
    text = hal("info", filled)
    assert "../[bold]é\\x1b[2J\\n* 'x'" in text and "14 records (7.44 KiB)" in text and "limit of 1.00 GiB" in text


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (["--model", ODD], [12, 12, 0, 0]),
        (["--model", " one\r\n"], [0, 0, 12, 12]),
        (["--model", "../[bold]é\\x1b[2J\\n* 'x' "], [12, 12, 0, 0]),
        (["--salt", "alice"], [12, 0, 0, 12]),
        (["--salt", "alice", "--salt", ""], [12, 0, 0, 12]),
        (["--salt", ODD, "--salt", "alice"], [12, 0, 0, 0]),
        (["--salt", "alice", "--model", "one"], [12, 0, 12, 12]),
        (["--salt", ""], [12] * 4),
        (["--older-than", "1h"], [12] * 4),
        (["--older-than", "0s"], [0] * 4),
        (["--to-size", "0", "--model", "one"], [0, 0, 12, 12]),
        (["--to-size", "0", "--dry-run"], [12] * 4),
    ],
)
def test_prune(filled, hal, flags, left):
    report = hal("prune", filled, *flags, "--yes", "--json")
    assert hits(filled) == left and ("such a salt" in hal.err) == ("" in flags)
    assert report["records"] == (12 if "--dry-run" in flags else 3 * left.count(0))


def test_spaces_count_where_they_tell_two_models_apart(tmp_path, hal):
    for model in ("one", "one "):
        write(tmp_path, model, None)
    hal("prune", tmp_path, "--model", " one", "-y", status=2)
    assert "could be any" in hal.err
    hal("prune", tmp_path, "--model", "one ", "-y")
    assert [row["model"] for row in hal("info", tmp_path, "--json")["models"]] == ["one"]


def test_a_folder_that_holds_no_store_is_named(tmp_path, hal):
    write(tmp_path / "store", "one", None)
    assert hal("clear", tmp_path, "-y", "--json")["records"] == 0 and "No engine has stored" in hal.err
    assert hal("info", tmp_path / "store", "--json")["records"] == 3 and not hal.err


def test_a_url_that_other_programs_use_too(server, hal):
    write(url := f"{server.url[:-1]}3?decode_responses=True", "one", None)
    assert hits(url)[0] == 12 and hal("verify", url, "--json")["records"] == 3
    hal("clear", url, status=2)
    assert "(database 3)" in hal.err


def test_prune_to_a_size_takes_the_oldest_tail_first(filled, hal):
    most = hal("info", filled, "--json")["used_bytes"] - 1
    hal("prune", filled, "--to-size", str(most), "-y")
    assert hal("info", filled, "--json")["used_bytes"] <= most and hits(filled) == [8, 12, 12, 12]


def test_a_prompt_that_is_larger_than_the_limit_keeps_its_start(tmp_path, hal):
    write(tmp_path, "one", None, 1001, store_limit="200KiB")
    assert hits(tmp_path)[0] == 12 and 140 << 10 < hal("info", tmp_path, "--json")["used_bytes"] <= 200 << 10


def test_prune_by_age_and_by_id(tmp_path, hal):
    write(tmp_path, "one", None)
    for record in tmp_path.glob("*/records/*/*"):
        os.utime(record, (then := time.time() - 3 * 86400, then))
    write(tmp_path, ODD, ODD)
    assert "3 d ago" in hal("info", tmp_path)
    assert hal("prune", tmp_path, "--older-than", "2 days", "-y") == "Deleted 3 records (1.60 KiB).\n"
    [row] = hal("info", tmp_path, "--json")["models"]
    assert row["model"] == ODD and hal("prune", tmp_path, "--model", row["id"], "-y", "--json")["records"] == 3
    assert not [*tmp_path.glob("*/*/*")]


@pytest.mark.parametrize(("age", "seconds"), [("90m", 5400), (" 1.5 H ", 5400), ("2 weeks", 1209600), ("30sec", 30)])
def test_ages(age, seconds):
    assert arguments.parse(["store", "prune", "x", "--older-than", age]).older_than == seconds


def test_no_salt_is_stored(tmp_path):
    write(tmp_path, "one", "alice")
    assert not any("alice" in x.name or (x.is_file() and b"alice" in x.read_bytes()) for x in tmp_path.rglob("*"))


@pytest.mark.parametrize("spoil", [lambda data: data[:-1] + b"?", lambda data: data[:9], lambda data: b""])
def test_verify_finds_damage_and_prune_deletes_it(filled, hal, request, spoil):
    assert "All sound" in hal("verify", filled)
    record = max(item for item in open_backend(filled, None, 10).scan() if item.kind == "record")
    if isinstance(filled, str):
        client = request.getfixturevalue("server").client
        client.set(f"kv-hal:{record.name}", spoil(client.get(f"kv-hal:{record.name}")))
    else:
        (path := filled / record.address).write_bytes(spoil(path.read_bytes()))
    assert hal("verify", filled, "--json", status=1)["damaged"] == [record.name]
    assert record.name in hal("verify", filled, status=1)
    hal("prune", filled, "--damaged", "--yes")
    assert hal("verify", filled, "--json") == {"records": 11, "bytes": 11 * RECORD, "damaged": []}


@pytest.mark.parametrize(("answer", "deletes"), [(None, False), ("", False), ("no\n", False), (" Y \r\n", True)])
def test_it_asks_before_deleting(tmp_path, hal, monkeypatch, answer, deletes):
    write(tmp_path, "one", None)
    monkeypatch.setattr(sys, "stdin", stdin := io.StringIO("yes\n" if answer is None else answer))
    stdin.isatty = lambda: answer is not None
    for action, *flags in (["prune", "--model", "one", "--to-size", "9k"], ["clear"]):
        stdin.seek(0)
        hal(action, tmp_path, *flags, status=0 if deletes else 2)
        assert ("--yes" if answer is None else "[y/N]") in hal.err
    assert hits(tmp_path)[0] == (0 if deletes else 12)


def test_clear_leaves_what_is_not_ours_in_a_folder(tmp_path, hal):
    write(store := tmp_path / "store", "one", None)
    root, outside = store / "kv-hal-prefixes", tmp_path / "outside"
    record, [group] = next(root.glob("records/*/*")), root.glob("groups/*")
    outside.mkdir()
    files = [store / "notes", root / "notes", record.with_suffix(".bak"), group / "notes", outside / ("00" * 40)]
    for file in files:
        file.write_text("mine")
    links = {record.with_name(record.name[:2] * 40): files[0], root / "groups" / ("00" * 32): outside}
    links[root / "records" / ("00" if not (root / "records/00").exists() else "01")] = outside
    for link, target in links.items():
        link.symlink_to(target)
    (killed := record.with_suffix(f".{'0' * 16}.partial")).write_text("half")
    assert hal("clear", store, "--yes", "--json")["records"] == 3
    assert all(file.read_text() == "mine" for file in files) and all(link.is_symlink() for link in links)
    assert not killed.exists() and not record.exists()


def test_clear_leaves_what_is_not_ours_on_a_server_even_a_full_one(server, hal):
    write(server.url, "one", None)
    server.client.delete(next(server.client.scan_iter(_type="string")))  # as if it had expired
    server.client.mset({"theirs": 1, "kv-hal:theirs": 2, f"kv-hal:{'0' * 64} 5": 3})
    server.client.hset(f"kv-hal:{'1' * 64}", "a", 4)
    server.client.config_set("maxmemory", 1)
    assert hal("clear", server.url, "--yes", "--json")["records"] == 2
    assert server.client.dbsize() == 4


def test_clear_keeps_the_limit(place, hal):
    write(place, "one", None, store_limit="1MiB")
    hal("clear", place, "--yes")
    assert hal("info", place, "--json") == {
        "records": 0,
        "bytes": 0,
        "used_bytes": 0,
        "limit_bytes": 1 << 20,
        "models": [],
    }


def test_a_store_of_version_1(place, hal, request):
    test_versions.install(test_versions.VERSION_1, place, request)
    write(place, "one", "tenant")
    models = hal("info", place, "--json")["models"]
    assert {row["model"]: row["records"] for row in models} == {None: 5, "one": 3}
    assert hal("verify", place, "--json")["records"] == 8
    hal("prune", place, "--salt", "tenant", "--yes")
    assert "5 stay" in hal.err
    assert hal("prune", place, "--older-than", "9000d", "--yes", "--json")["records"] == 0
    assert test_versions.cache_of(place, 4).add("a", range(9), **test_versions.IDENTITY) == 8
    assert hal("prune", place, "--model", "unknown", "--yes", "--json")["records"] == 5
    assert hal("info", place, "--json")["used_bytes"] == 0


@pytest.mark.filterwarnings("error")
def test_an_engine_goes_on_while_its_store_is_cleared(place, hal):
    write(place, "one", None)
    cache, done = cache_of(LAYERS, place, store_timeout=30), threading.Event()

    def serve():
        for number in range(30):
            toy.check_next_token(cache, LAYERS, number, [*range(20), *[number] * 9])
            cache.free(number)
        done.set()

    (thread := threading.Thread(target=serve)).start()
    while thread.is_alive():
        hal("verify", place)
        hal("clear", place, "--yes")
    cache.add("a", range(21))
    cache.flush()
    assert done.is_set() and not cache.stats().store.errors
    assert cache_of(LAYERS, place).add("a", range(21)) == 20


def test_progress(filled, hal, monkeypatch):
    monkeypatch.setattr("hal._cli.output._SECONDS_BETWEEN_LOG_LINES", 0)
    monkeypatch.setattr("hal._cli.store._BATCH", 5)
    hal("verify", filled)
    assert "listing, 10 so far" in hal.err and "checking, 10 of 12 records" in hal.err
    hal("clear", filled, "--yes")
    assert "deleting, 10 of" in hal.err


def test_it_imports_no_torch(filled):
    script = """import sys; from hal._cli import main
for action, *flags in (["info"], ["verify"], ["prune", "--salt", "alice", "-y"], ["clear", "-y"]):
    assert main(["store", action, sys.argv[1], *flags]) == 0
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script, filled], check=True, capture_output=True)


def test_refusals(tmp_path, hal):
    write(tmp_path, "one", None)
    for line, named in (
        (["info", tmp_path / "gone"], "no folder"),
        (["info", "user:s3cret@127.0.0.1"], "no folder"),
        (["info", tmp_path / "kv-hal-prefixes"], "holds it"),
        (["info", f"unix://:s3cret@{tmp_path}/gone"], "failed"),
        (["prune", tmp_path, "-y"], "Say what"),
        (["prune", tmp_path, "-y", "--model", "on"], "no model 'on'"),
        (["prune", tmp_path, "-y", "--model", ""], "no model ''"),
        (["prune", tmp_path, "-y", "--to-size", "1,5g"], "no size"),
        *((["prune", tmp_path, "-y", f"--older-than={age}"], "no age") for age in ("7", "-1d", "3M", "1,5h", "5ms")),
    ):
        hal(*line, status=2)
        assert named in hal.err
    assert hits(tmp_path)[0] == 12 and not (tmp_path / "gone").exists()


@pytest.mark.parametrize("line", ["redis://:s3cret@127.0.0.1", "info x unix:///socket?password=s3cret"])
def test_a_usage_error_hides_the_password(line, capsys):
    with pytest.raises(SystemExit):
        main(["store", *line.split()])
    assert "s3cret" not in capsys.readouterr().err
