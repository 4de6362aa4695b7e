"""Caches whose values have a format of their own, or whose rows are rotated."""

import dataclasses
import itertools
import json
from pathlib import Path

import pytest
import safetensors
import torch

import hal
from hal.transfer import HeadShard, Snapshot, attach, export_kv, import_kv, share
from tests.transfer.channel.test_channel import transfer
from tests.transfer.support import Rank, channels, group, pool, prefilled, truth

VERSION_3 = Path(__file__).parents[1] / "version-3.safetensors"
FORMATS = [
    {},
    {"dtype": "int4"},
    {"rotate": True},
    {"dtype": "bfloat16", "rotate": True},
    {"dtype": "int4", "rotate": True},
    {"dtype": "int8", "value_dtype": "int4", "rotate": True},
    {"dtype": "bfloat16", "value_dtype": "int4"},
    {"dtype": "float16", "value_dtype": "float32"},
    {"dtype": "float8_e4m3fn", "value_dtype": "bfloat16", "rotate": True},
]


def noisy(rank):
    """Numbers that no format holds exactly."""
    for index in range(rank.depth):
        noise = torch.rand(2, rank.tokens, rank.shard.total_kv_heads, 16, generator=torch.Generator().manual_seed(1))
        rank.write(index, rank.expected(index) + noise[: 2 - rank.mla, :, list(rank.shard.heads)])
    return rank


def assert_like_a_write(target, numbers):
    """The target is as close to the numbers as a write of them would leave it. A tie may round either way."""
    twin = dataclasses.replace(target)
    twin.write(1, numbers)
    found, expected = ((rank.read(1) - numbers).norm(dim=-1) for rank in (target, twin))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("old", FORMATS, ids=str)
def test_a_file_of_any_format_enters_any_other(tmp_path, old):
    for number, rank in enumerate(group(4, 2, **old)):
        export_kv(*noisy(rank).cache, rank.shard).save(tmp_path / str(number))
    snapshots = [Snapshot.load(tmp_path / str(number)) for number in range(2)]
    numbers = noisy(Rank(HeadShard(4), **old)).read(1)
    for new in FORMATS:
        target = Rank(HeadShard(4), layout="HND", block_size=3, **new)
        import_kv(*target.cache, snapshots)
        if new == old:
            assert torch.equal(target.read(1), numbers)
        else:
            assert_like_a_write(target, numbers)


@pytest.mark.parametrize(
    ("options", "formats"),
    [
        ({"mla": True}, FORMATS[:5]),
        ({"per_head": True}, [{}, FORMATS[5]]),
        ({"backend_name": "scrambled"}, [{}, FORMATS[2], FORMATS[6], FORMATS[7]]),
    ],
)
def test_other_caches_convert_alike(options, formats):
    for old, new in itertools.product(formats, repeat=2):
        shard = HeadShard(1 if "mla" in options else 2)
        source, target = noisy(Rank(shard, **options, **old)), Rank(shard, **options, **new)
        import_kv(*target.cache, export_kv(*source.cache))
        assert_like_a_write(target, source.read(1))


def test_a_channel_converts_too(transport):
    ends = channels(transport=transport)
    for old, new in ((FORMATS[5], FORMATS[5]), (FORMATS[2], {}), ({}, FORMATS[2]), (FORMATS[6], FORMATS[4])):
        source, target = noisy(Rank(HeadShard(2), **old)), Rank(HeadShard(2), **new)
        assert transfer(ends, [source], [target]) == [None, None]
        assert_like_a_write(target, source.read(1))


@pytest.mark.parametrize(("rotate", "hit"), [(True, 20), (False, 0)])
def test_only_blocks_that_were_not_turned_serve_as_a_prefix(rotate, hit):
    cache = pool(rotate=rotate)
    cache.import_sequence("a", prefilled(pool(rotate=True)).export_sequence("a"))
    assert cache.add("b", range(21)) == hit


def test_shared_layers_keep_their_formats():
    owner = noisy(Rank(HeadShard(2), **FORMATS[8]))
    layer = attach(owner.backend, share(owner.layers))[1]
    assert torch.equal(torch.stack(owner.backend.read(layer, owner.slots)), owner.read(1))


@pytest.mark.parametrize(("options", "version"), [({}, "1"), (FORMATS[2], "3"), (FORMATS[6], "3")], ids=str)
def test_only_these_formats_make_a_file_that_older_releases_refuse(tmp_path, options, version):
    export_kv(*Rank(HeadShard(2), **options).cache).save(tmp_path / "kv")
    with safetensors.safe_open(tmp_path / "kv", "pt") as file:
        metadata = file.metadata()
    assert metadata["format_version"] == version
    new_keys = {"value_dtype", "rotate"}
    assert json.loads(metadata["manifest"])["layers"][0].keys() & new_keys == options.keys() & new_keys


def test_version_3_opens():
    """The file is never regenerated. It holds five tokens in rotated int8 keys and int4 values."""
    snapshot, target = Snapshot.load(VERSION_3), Rank(HeadShard(2), 5, depth=1)
    assert [(x.dtype, x.value_dtype, x.rotate) for x in snapshot.layers] == [("int8", "int4", True)]
    import_kv(*target.cache, snapshot)
    for found, expected, most in zip(target.read(0), truth(0, 5, 2), (0.01, 0.1), strict=True):
        assert (found - expected).norm() < most * expected.norm()


def test_an_unknown_value_format_is_refused():
    [layer] = Snapshot.load(VERSION_3).layers
    with pytest.raises(hal.UnsupportedError, match="cannot hold dtype 'int64'"):
        dataclasses.replace(layer, value_dtype="int64")
