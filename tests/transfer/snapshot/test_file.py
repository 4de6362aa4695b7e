import json
import os
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

import hal
from hal.transfer import HeadShard, Snapshot, export_kv, import_kv
from hal.transfer._rows.manifest import Manifest
from tests.transfer.support import Rank

VERSION_1 = Path(__file__).parents[1] / "version-1.safetensors"


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "kv.safetensors"
    export_kv(*Rank(HeadShard(2), tokens=3, dtype="int4", depth=1).filled().cache, model="m").save(path)
    return path


def rewrite(path, change):
    """Edits the JSON header, and leaves the tensors' bytes."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize("tokens", [0, 21])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fnuz", "int4"])
def test_a_round_trip(tmp_path, dtype, tokens):
    source, target = Rank(HeadShard(2), tokens, dtype).filled(), Rank(HeadShard(2), tokens, dtype, "HND", 3)
    export_kv(*source.cache, model="é").save(tmp_path / "kv")
    import_kv(*target.cache, Snapshot.load(tmp_path / "kv"), model="é")
    target.check()


def test_version_1_opens():
    """The file is never regenerated. Entry t of global head h holds t - h as its key, and h - t as its value."""
    snapshot = Snapshot.load(VERSION_1)
    assert (snapshot.model, snapshot.num_tokens) == ("version-1", 6)
    assert [(x.dtype, x.scales, x.heads, x.lengths, x.first_position, x.scores) for x in snapshot.layers] == [
        ("bfloat16", None, (2, 3), (6, 6), 0, False),
        ("float8_e4m3fn", "layer", (1,), (4,), 2, False),
        ("int4", "token", (2, 3), (3, 5), 0, True),
        ("float32", None, (0,), (6,), 0, False),
    ]
    backend, layers, slots = hal.get_backend("reference"), [], []
    for held in snapshot.layers:
        geometry = {"num_kv_heads": len(held.heads), "head_dim": 8, "latent_dim": held.latent_dim}
        layers.append(backend.allocate(hal.CacheSpec(**geometry, block_size=8, dtype="float32", per_head=True), 2))
        slots.append([[8 * h + t if t < n else -1 for h, n in enumerate(held.lengths)] for t in range(6)])
    import_kv(backend, layers, slots, snapshot, [HeadShard(x.total_kv_heads, 2, 1) for x in snapshot.layers])
    for held, layer in zip(snapshot.layers, layers, strict=True):
        for block, (head, length) in enumerate(zip(held.heads, held.lengths, strict=True)):
            expected = (torch.arange(length) - float(head))[:, None].expand(-1, 8)
            torch.testing.assert_close(layer.key[block, :length], expected)
            if held.latent_dim is None:
                torch.testing.assert_close(layer.value[block, :length], -expected)


def test_every_truncation_and_every_flipped_byte_is_refused(saved):
    data = saved.read_bytes()
    flips = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    for damaged in (*(data[:size] for size in range(0, len(data), 7)), data + b"\0", *flips):
        saved.write_bytes(damaged)
        with pytest.raises(hal.HalError, match=r"damaged|truncated|not a kv-hal snapshot"):
            Snapshot.load(saved)


def test_a_newer_file_says_to_upgrade(saved):
    rewrite(saved, lambda header: header["__metadata__"].update(format_version="5"))
    with pytest.raises(hal.HalError, match=r"version 5.*Upgrade"):
        Snapshot.load(saved)


@pytest.mark.parametrize(
    "claim",
    [{"lengths": [2**31 - 1] * 2}, {"head_dim": 2**30}, {"total_kv_heads": 2**62}, {"heads": None}, {"dtype": []}],
)
def test_absurd_claims_allocate_nothing(saved, claim, monkeypatch):
    def change(header):
        manifest = json.loads(header["__metadata__"]["manifest"]) | {"num_tokens": None}
        manifest["layers"][0] |= claim
        header["__metadata__"]["manifest"] = json.dumps(manifest)

    rewrite(saved, change)
    monkeypatch.setattr(safetensors.torch, "load", lambda _: pytest.fail("the tensors were read"))
    with pytest.raises(hal.HalError, match="damaged"):
        Snapshot.load(saved)


def test_an_absurd_tensor_table_is_refused(saved):
    rewrite(saved, lambda header: header["layers.0.key"].update(shape=[2**40, 8], data_offsets=[0, 2**43]))
    with pytest.raises(hal.HalError, match="damaged"):
        Snapshot.load(saved)


def test_other_files_are_named_for_what_they_are(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "model")
    for name, cause in (("model", "not a kv-hal snapshot"), ("absent", "No such file"), (".", "not a plain file")):
        with pytest.raises(hal.HalError, match=cause):
            Snapshot.load(tmp_path / name)


def test_a_failed_save_leaves_the_old_file_and_no_other(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(hal.HalError, match="No space"):
        export_kv(*Rank(HeadShard(2)).cache).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_what_needs_no_more_is_saved_as_version_1_was(tmp_path):
    """The library reads it, and the manifest's text, the checksum and the tensors are those of the released writer."""
    Snapshot.load(VERSION_1).save(tmp_path / "again")
    with safetensors.safe_open(VERSION_1, "pt") as old, safetensors.safe_open(tmp_path / "again", "pt") as new:
        assert (new.metadata(), new.keys()) == (old.metadata(), old.keys())
        assert all(torch.equal(new.get_tensor(name), old.get_tensor(name)) for name in old.keys())  # noqa: SIM118


def test_a_key_that_this_release_does_not_know_is_not_dropped(saved):
    def change(header):
        manifest = json.loads(header["__metadata__"]["manifest"])
        manifest["layers"][0]["shuffle"] = True
        header["__metadata__"]["manifest"] = json.dumps(manifest)

    rewrite(saved, change)
    with pytest.raises(hal.HalError, match="unknown field `shuffle`"):
        Snapshot.load(saved)


@pytest.mark.parametrize("kept", [0.5, 1])
def test_a_file_that_is_overwritten_while_it_loads_is_refused(tmp_path, monkeypatch, kept):
    path, from_object = tmp_path / "kv", Manifest.from_object
    export_kv(*Rank(HeadShard(2), tokens=200).filled().cache).save(path)
    data = path.read_bytes()

    def overwrite(manifest):  # once the header has been read
        path.write_bytes((data[:-100] + bytes(100))[: int(len(data) * kept)])
        return from_object(manifest)

    monkeypatch.setattr(Manifest, "from_object", overwrite)
    with pytest.raises(hal.HalError, match="truncated" if kept < 1 else "checksum"):
        Snapshot.load(path)


def test_a_file_with_a_huge_tail_is_refused_unread(saved):
    os.truncate(saved, 1 << 40)
    with pytest.raises(hal.HalError, match="its header gives"):
        Snapshot.load(saved)


def test_a_load_needs_no_temporary_folder(saved, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/no/such/folder")
    assert Snapshot.load(saved).model == "m"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_killed_saves_leave_no_pile(saved):
    snapshot = Snapshot.load(saved)
    for number in range(3):
        if not (child := os.fork()):
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            try:
                snapshot.save(saved.with_name(f"request-{number}"))
            finally:
                os._exit(0)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert len(list(saved.parent.glob(".*/*"))) == 1
    snapshot.save(saved)
    assert list(saved.parent.iterdir()) == [saved]


def test_a_save_leaves_another_that_is_under_way_alone(saved, monkeypatch):
    snapshot, fsync = Snapshot.load(saved), os.fsync

    def save_another(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        snapshot.save(saved.with_name("inner"))

    monkeypatch.setattr(os, "fsync", save_another)
    snapshot.save(saved.with_name("outer"))
    assert sorted(os.listdir(saved.parent)) == ["inner", saved.name, "outer"]


@pytest.mark.parametrize(("folder", "expected"), [(0o777, 0o600), (0o2755, 0o600), (0o2770, 0o660)])
def test_a_snapshot_is_closed_to_other_users_even_while_it_is_written(saved, umask, monkeypatch, folder, expected):
    saved.parent.chmod(folder)
    saved.chmod(0o644)
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.extend(x.stat().st_mode & 0o777 for x in saved.parent.glob(".*/*")))
    Snapshot.load(saved).save(saved)
    assert [*seen, saved.stat().st_mode & 0o777] == [expected, expected]


@pytest.mark.parametrize("linked", [False, True])
def test_a_save_removes_only_its_own_temporary_files(saved, linked):
    hidden = saved.with_name(f".kv-hal-{os.getuid()}.partial")
    (folder := saved.with_name("elsewhere") if linked else hidden).mkdir()
    if linked:
        hidden.symlink_to(folder)
    (folder / f"{'0' * 16 if linked else 'thesis'}.partial").write_text("mine")
    (folder / f"{'1' * 16}.partial").symlink_to(saved)
    (folder / f"{'2' * 16}.partial").mkdir()
    Snapshot.load(saved).save(saved)
    assert len(os.listdir(folder)) == 3
