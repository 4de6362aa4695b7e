"""Every release must read the stores in version-*/, which `write` made in the first release of each version.

They are never regenerated.
"""

import shutil
from pathlib import Path

import pytest
import torch

import hal

VERSION_1, VERSION_2 = (Path(__file__).parent / f"version-{number}" for number in (1, 2))
INDEX = hal.Field("index", torch.bfloat16, (3,), per="token")
STATE = hal.Field("ssm", torch.float32, (4, 2), per="sequence", shards=(2, 2))
IDENTITY = {"adapter": "lora", "salt": "tenant"}
KEYS = torch.arange(8 * 2 * 8.0).view(8, 2, 8) % 8  # whole numbers with a 7 in each row, which every format holds
INDICES, SSM = torch.arange(24).view(8, 3).bfloat16(), torch.arange(8.0).view(4, 2)

pytestmark = pytest.mark.filterwarnings("error")


def cache_of(place, block_size):
    formats = ("int4", None), ("bfloat16", 6), ("float8_e4m3fn", None)
    layers = [
        (
            hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=block_size, dtype=dtype),
            hal.AttentionSpec(num_heads=2, window=window),
        )
        for dtype, window in formats
    ]
    fields = {"token_fields": {0: [INDEX]}, "states": [[STATE]], "k_scales": [None, None, 0.5]}
    return hal.KVCache(layers, "256KiB", "reference", prefix_store=place, model="version 1", **fields)


def write(place):
    cache = cache_of(place, 4)
    cache.add("a", range(9), **IDENTITY)
    with cache.step({"a": 8}) as step:
        for layer in range(3):
            cache.set_kv_buffer(layer, step.slots[layer], KEYS.bfloat16(), -KEYS.bfloat16())
        step.write_field(0, "index", INDICES)
        step.set_state(0, "a", {"ssm": SSM})
    cache.flush()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("kv-hal-prefixes/*/*/*")}


def install(fixture, place, request):
    """On a server it has no index and no lifetimes, as the first release left it."""
    if isinstance(place, Path):
        shutil.copytree(fixture, place, dirs_exist_ok=True)
    else:
        client = request.getfixturevalue("server").client
        for path in fixture.glob("kv-hal-prefixes/records/*/*"):
            client.set(f"kv-hal:{path.name}", path.read_bytes())
        for path in fixture.glob("kv-hal-prefixes/groups/*/*"):
            client.sadd(f"kv-hal:{path.parent.name}", path.read_bytes())


@pytest.mark.parametrize("block_size", [2, 4])
@pytest.mark.parametrize("fixture", [VERSION_1, VERSION_2], ids=lambda path: path.name)
def test_it_is_read_from_a_folder_and_from_a_server(place, request, fixture, block_size):
    install(fixture, place, request)
    cache = cache_of(place, block_size)
    assert cache.add("a", range(9), **IDENTITY) == 8
    for layer, first in enumerate((0, 3, 0)):
        key, value = cache.backend.read(cache.layers[layer], cache.slots("a", layer)[first:], dtype="float32")
        assert torch.equal(key, KEYS[first:]) and torch.equal(value, -KEYS[first:])
    with cache.step({"a": 1}) as step:
        assert torch.equal(step.read_field(0, "index", "a")[:8], INDICES)
        assert torch.equal(step.get_state(0, "a")["ssm"], SSM)
        step.abandon()


def test_this_release_writes_the_same_bytes(tmp_path):
    write(tmp_path)
    assert contents(tmp_path) == contents(VERSION_2) != {}
