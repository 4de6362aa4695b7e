"""A transfer converts between any two formats, whatever their scales and rotation."""

import itertools
from functools import partial
from pathlib import Path

import pytest
import safetensors
import torch

import hal
from hal.transfer import Snapshot, attach, export_kv, import_kv, share
from tests.transfer.support import channels, together

VERSION_4 = Path(__file__).parents[1] / "version-4-formats.safetensors"
BACKEND, SLOTS = hal.get_backend("reference"), range(5)
GROUPED = "nvfp4", "mxfp4", "fp8_ds_mla"


def numbers(spec):
    """[1 or 2, tokens, kv_heads, head_dim], from their places alone."""
    places = torch.arange(2 * len(SLOTS) * spec.num_kv_heads * spec.head_dim).view(2, len(SLOTS), -1, spec.head_dim)
    return ((places * places * 7919 % 2003 - 1001) / 500)[: len(spec.formats)]


def latent(dtype, **options):
    """The one shape that every format fits."""
    return hal.CacheSpec.mla(latent_dim=512, rope_dim=64, block_size=2, dtype=dtype, **options)


def heads(dtype, **options):
    return hal.CacheSpec(num_kv_heads=3, head_dim=32, block_size=2, dtype=dtype, **options)


def layer_of(spec, scale=1.0, rows=None):
    scaled = [side for side, each in spec.formats.items() if each.scales and spec.scale_kind != "token"]
    scale = [scale, 2 * scale, 3 * scale] if spec.scale_kind == "head" else scale
    layer = BACKEND.allocate(spec, 3, **{f"{side[0]}_scale": scale for side in scaled})
    if rows is not None:
        key, *value = rows.to(spec.storage_dtype if spec.verbatim else torch.float32)
        BACKEND.write(layer, key, value[0] if value else None, SLOTS)
    return layer


def read(layer):
    return torch.stack(BACKEND.read(layer, SLOTS, dtype="float32")[: len(layer.spec.formats)])


def assert_like_a_write(target, scale, held):
    """Rotated rows that go straight into another format meet ties, which a write of them rounds either way."""
    found, most = ((read(layer) - held).norm(dim=-1) for layer in (target, layer_of(target.spec, scale, held)))
    assert (found <= (1.1 if target.spec.rotate else 1.001) * most + 1e-3).all()


def variants(make, name):
    kinds = ("layer", "token", "head")[: 2 + (make is heads)] if name == "nvfp4" else (None,)
    return [make(name, scales=kind, rotate=rotate) for kind in kinds for rotate in (False, True)]


@pytest.mark.parametrize("make", [latent, heads])
def test_every_format_enters_every_other(make, tmp_path):
    names = [name for name in hal.Format.names() if make is latent or name != "fp8_ds_mla"]
    specs = [spec for name in names for spec in variants(make, name)]
    specs += [heads("int8", value_dtype="nvfp4"), heads("mxfp4", value_dtype="fp8")] if make is heads else []
    for old in specs:
        source = layer_of(old, 0.03, numbers(old))
        export_kv(BACKEND, [source], SLOTS).save(tmp_path / "kv")
        snapshot, held = Snapshot.load(tmp_path / "kv"), read(source)
        # `heads` has all the other pairs.
        others = [new for new in specs if make is heads or new == old or "fp8_ds_mla" in (old.dtype, new.dtype)]
        for new, scale in [*((spec, 0.07) for spec in others), (old, 0.03)]:
            target = layer_of(new, scale)
            import_kv(BACKEND, [target], SLOTS, snapshot)
            if (new, scale) == (old, 0.03):
                assert torch.equal(target.key.view(torch.uint8), source.key.view(torch.uint8))
            elif (new.formats, new.rotate, new.scale_kind) == (old.formats, old.rotate, "token"):
                assert torch.equal(read(target)[0], held[0])
            else:
                assert_like_a_write(target, scale, held)


def test_a_channel_carries_and_converts_them(transport):
    sender, receiver = channels(transport=transport)
    for old, new in [*zip(GROUPED, GROUPED, strict=True), *itertools.pairwise(("bfloat16", *GROUPED, "int8"))]:
        source, target = layer_of(latent(old), rows=numbers(latent(old))), layer_of(latent(new))
        calls = partial(sender.send, BACKEND, [source], SLOTS), partial(receiver.receive, BACKEND, [target], SLOTS)
        assert together(*calls) == [None, None]
        assert_like_a_write(target, 1.0, read(source))


@pytest.mark.parametrize("name", GROUPED)
def test_shared_layers_keep_them(name):
    layer = layer_of(latent(name), 0.5, numbers(latent(name)))
    assert torch.equal(read(attach(BACKEND, share([layer]))[0]), read(layer))


@pytest.mark.parametrize("spec", [*map(latent, GROUPED), heads("int8", value_dtype="nvfp4")])
def test_their_files_tell_older_releases_to_upgrade(spec, tmp_path):
    export_kv(BACKEND, [layer_of(spec)], SLOTS).save(tmp_path / "kv")
    with safetensors.safe_open(tmp_path / "kv", "pt") as file:
        assert file.metadata()["format_version"] == "4"


def test_version_4_opens():
    """It is never regenerated. Its layers are nvfp4 with scales of 0.03, rotated mxfp4 and nvfp4, and fp8_ds_mla."""
    snapshot, specs = Snapshot.load(VERSION_4), (heads("float32"), heads("float32"), latent("float32"))
    targets = [layer_of(spec) for spec in specs]
    import_kv(BACKEND, targets, SLOTS, snapshot)
    for target, most in zip(targets, (0.11, 0.13, 0.03), strict=True):
        assert (read(target) - numbers(target.spec)).norm() < most * numbers(target.spec).norm()
