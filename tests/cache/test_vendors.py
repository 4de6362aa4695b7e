"""The pool on a backend with a layout of its own, which reads whole blocks."""

import runpy
from pathlib import Path

import pytest
import torch

import hal
from hal._cache.copies import EntryMove
from tests.cache import toy


@pytest.fixture(scope="module")
def backend():
    [source] = (Path(__file__).parents[2] / "examples/x_packed_plugin").glob("*.py")
    [backend_class] = runpy.run_path(str(source))["hal_backends"]()
    return backend_class()


def spoil(cache):
    for layer in cache.layers:
        for tensor in layer.block_tensors().values():
            tensor.fill_(torch.nan)


def test_unused_slots_stay_finite_in_blocks_that_are_reused(backend):
    layers = [toy.layer(block=8), toy.layer(block=8, heads=1)]
    cache, other = toy.pool(layers, 12, backend), toy.pool(layers, 12)
    spoil(cache)
    toy.check_next_token(cache, layers, "a", range(10))
    for drop in (lambda step: step.abandon(), lambda step: (step.commit(), cache.truncate("a", 11))):
        start = cache.length("a")
        step = cache.step({"a": 2})
        for layer in range(2):
            step.attend(
                layer, *(torch.full((2, heads, 8), torch.nan) for heads in (4 >> layer, 2 >> layer, 2 >> layer))
            )
        drop(step)
        cache.truncate("a", start)
        toy.check_next_token(cache, layers, "a", range(start + 1))
    toy.run(other, layers, "b", range(50, 61))
    cache.import_sequence("b", other.export_sequence("b"))
    toy.check_next_token(cache, layers, "b", range(50, 62))


def test_forks_offload_and_the_store_keep_its_blocks_exact(backend, tmp_path):
    layers, options = [toy.layer(block=8)], {"prefix_store": tmp_path, "model": "toy"}
    cache = hal.KVCache(layers, "64k", backend, **options)
    toy.run(cache, layers, "a", range(19))
    cache.fork("a", "b")
    cache.offload("b")
    cache.restore("b")
    toy.check_next_token(cache, layers, "b", range(20))
    cache.flush()
    for reader in (hal.KVCache(layers, "64k", each, **options) for each in (backend, "cpu")):
        assert reader.add("c", range(20)) == 16
        toy.check_next_token(reader, layers, "c", range(20))


def test_entries_move_through_its_store_and_load(backend):
    layers = [toy.layer(block=8)]
    cache = toy.pool(layers, 4, backend)
    toy.run(cache, layers, "a", range(6))
    with cache.step({"a": 4}) as step:
        cache.set_kv_buffer(0, step.slots[0], *[torch.arange(4.0)[:, None, None].expand(4, 2, 8)] * 2)
    slots = cache.slots("a", 0).numpy()
    EntryMove(cache._pool.buffers, 0, slots[[7, 9]], slots[[6, 7]])()
    assert backend.read(cache.layers[0], slots[6:8])[1][:, 1, 5].tolist() == [1, 3]
