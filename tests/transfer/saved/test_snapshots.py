"""What a pool of release 0.1.0 exported opens whole. tests/transfer/snapshot opens a file of `export_kv`."""

import hashlib
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hal.transfer import Snapshot
from tests.transfer.saved import exports

HERE = Path(__file__).parent


def imported(name, snapshot):
    cache = exports.pool(name)
    cache.import_sequence("a", snapshot, model="released", eviction=exports.policy(name))
    return cache


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", exports.EXPORTS)
def test_an_imported_request_goes_on_as_it_did_in_the_release(name, saved_again, tmp_path):
    snapshot = Snapshot.load(HERE / f"{name}.safetensors")
    assert (snapshot.num_tokens, snapshot.model) == (exports.PROMPT, "released")
    assert [layer.scores for layer in snapshot.layers] == [name != "windows", False]
    assert snapshot.layers[1].first_position > 0
    assert (sum(snapshot.layers[0].lengths) < 2 * exports.PROMPT) == (name == "evicted")
    if saved_again:
        snapshot.save(tmp_path / "again")
        snapshot = Snapshot.load(tmp_path / "again")
    expected = safetensors.torch.load_file(HERE / "decoded.safetensors")[name]
    torch.testing.assert_close(exports.decoded(name, imported(name, snapshot)), expected, atol=1e-4, rtol=1e-4)


def test_its_tokens_adapter_and_salt_still_make_a_prefix():
    cache = imported("windows", Snapshot.load(HERE / "windows.safetensors"))
    prompt = range(exports.PROMPT + 1)
    assert cache.add("other tenant", prompt, adapter="lora") == 0
    assert cache.add("same tenant", prompt, adapter="lora", salt="tenant") == exports.PROMPT


def test_the_first_file_was_never_regenerated():
    digest = hashlib.sha256((HERE.parent / "version-1.safetensors").read_bytes()).hexdigest()
    assert digest == "3bed20fd15830d14119516083e01e192b4f8d1253d86c3d728f2346e68db975d"
