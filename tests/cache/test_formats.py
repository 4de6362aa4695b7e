"""The pool carries rows of any pair of formats, rotated or not, through everything that copies or moves them."""

import dataclasses

import pytest
import torch

import hal
from tests.cache import toy
from tests.conformance.test_own_layout import Mirrored

FORMATS = {
    "rotated-int4": {"dtype": "int4", "rotate": True},
    "rotated-int8-int4": {"dtype": "int8", "value_dtype": "int4", "rotate": True},
    "float32-fp8": {"dtype": "float32", "value_dtype": "float8_e4m3fn"},
    "int8-bfloat16": {"dtype": "int8", "value_dtype": "bfloat16"},
    "rotated-float32": {"dtype": "float32", "rotate": True},
    "nvfp4": {"dtype": "nvfp4"},
    "rotated-mxfp4-nvfp4": {"dtype": "mxfp4", "value_dtype": "nvfp4", "rotate": True},
}
pytestmark = [
    pytest.mark.parametrize("stored", FORMATS.values(), ids=FORMATS),
    pytest.mark.parametrize("backend", [hal.get_backend("cpu"), Mirrored()], ids=["cpu", "own layout"]),
]


def rounded(backend, pair, key, value):
    """The rows as a layer of their own gives them back."""
    layer = backend.allocate(dataclasses.replace(pair[0], per_head=False), len(key))
    backend.write(layer, key, value, range(len(key)))
    return backend.read(layer, range(len(key)))


def check_next_token(cache, layers, request, tokens, kept=None):
    for index, out in enumerate(toy.run(cache, layers, request, tokens)):
        q, *rows = toy.tensors(layers[index], index, tokens)
        expected = toy.dense(layers[index], q[-1:], *rounded(cache.backend, layers[index], *rows), kept)[0]
        torch.testing.assert_close(out[-1:], expected, atol=1e-4, rtol=1e-4)


def test_the_estimate_is_what_the_layers_take(backend, stored):
    layers = [toy.layer(dim=96, **stored)] * 2
    memory = hal.KVCache.memory_for(layers, [19], backend=backend)
    cache = hal.KVCache(layers, memory, backend)
    assert sum(layer.nbytes for layer in cache.layers) == cache.stats().nbytes == memory
    assert cache.layers[0].num_blocks == 5


def test_forks_offload_and_host_prefixes_keep_every_field(backend, stored):
    layers = [toy.layer(dim=96, window=6, **stored), toy.layer(dim=32, heads=1, **stored), toy.layer()]
    memory = hal.KVCache.memory_for(layers, [20, 20], backend=backend)
    cache = hal.KVCache(layers, memory, backend, host_memory=4 * memory)
    toy.run(cache, layers, "a", range(17))
    cache.fork("a", "b")
    check_next_token(cache, layers, "b", [*range(17), 99])
    cache.free("b")
    cache.offload("a")
    cache.restore("a")
    check_next_token(cache, layers, "a", range(18))
    cache.free("a")
    for start in (100, 200, 300):  # these push the first prompt out to the host
        toy.run(cache, layers, start, range(start, start + 20))
        cache.free(start)
    assert cache.add("again", range(17)) == 16 and cache.stats().tiers["host"].hit_tokens > 0
    check_next_token(cache, layers, "again", range(17))


def test_eviction_moves_entries_with_their_scales(backend, stored):
    layers, scores = [toy.layer(dim=96, per_head=True, **stored)], torch.arange(24.0).expand(2, -1) % 2
    cache = toy.pool(layers, 16, backend)
    policy = hal.Eviction(12, when="manual", recent=1, equal_heads=True, scorer=lambda *_: scores)
    cache.add("a", range(24), eviction=policy)
    toy.run(cache, layers, "a", range(24))
    assert cache.compress("a") == 6
    check_next_token(cache, layers, "a", range(25), kept=torch.nn.functional.pad(scores > 0, (0, 1), value=True))


def test_a_compiled_step_and_read_equal_eager_ones(backend, stored):
    layers = [toy.layer(dim=32, **stored)]

    def forward(step, cache, q, key, value):
        return step.attend(0, q, key, value), *backend.read(cache, torch.arange(4))

    def run(forward):
        cache = toy.pool(layers, 1, backend)
        cache.add("a", range(4))
        with cache.step({"a": 4}) as step:
            return forward(step, cache.layers[0], *toy.tensors(layers[0], 0, range(4)))

    torch.compiler.reset()
    torch.testing.assert_close(
        run(torch.compile(forward, backend="eager", fullgraph=True)), run(forward), atol=0, rtol=0
    )
