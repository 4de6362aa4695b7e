"""What the pool allocates, and what sequences take of it."""

import dataclasses
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal_backends.reference import ReferenceBackend
from tests.cache import toy


def real(heads, dim, window=None, dtype="bfloat16"):
    return toy.layer(heads, dim, 16, window, dtype)


def allocated(cache):
    tensors = [t for layer in cache.layers for t in (layer.key, layer.value, layer.k_scale, layer.v_scale)]
    tensors += [tensor for extras in cache._pool.buffers.extras for tensor in extras.values()]
    starts = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t is not None}
    return sum(starts.values())


def grow(cache, request, length, chunk):
    cache.add(request, [])
    while (left := length - cache.length(request)) > 0:
        cache.step({request: min(chunk, left)}).commit()


def test_llama_8b_has_512_blocks_in_a_gibibyte():
    cache = hal.KVCache([real(8, 128)] * 32, "1GiB")
    assert cache.stats().num_blocks == cache.layers[31].num_blocks == 512
    assert allocated(cache) == cache.stats().nbytes == 2**30


def test_mla_has_no_value_tensor_anywhere():
    spec = hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype="bfloat16")
    cache = hal.KVCache([(spec, hal.AttentionSpec(num_heads=16, scale=0.1))] * 61, 70_272 * 64)
    grow(cache, "a", 17, 17)
    cache.fork("a", "b")
    cache.step({"b": 1}).commit()
    cache.offload("a")
    assert cache.get_kv_buffer(60)[1] is None
    assert allocated(cache) == 70_272 * 64
    assert cache.stats().host_bytes == 70_272 * 32


@pytest.mark.parametrize(
    ("layers", "ideal"),
    [
        ([real(8, 64, 128), real(8, 64)] * 12, 204_472_320),
        ([real(16, 128, 1024)] * 52 + [real(16, 128)] * 10, (52 * 1024 + 10 * 8192) * 8192),
        (([real(8, 256, 1024)] * 5 + [real(2, 512)]) * 5, 25 * 1024 * 8192 + 5 * 8192 * 4096),
        (([real(8, 256, 1024, "int8")] * 5 + [real(2, 512, None, "int8")]) * 5, 25 * 1024 * 4160 + 5 * 8192 * 2064),
    ],
    ids=["gpt-oss-20b", "gemma-3-27b", "gemma-4-26b", "gemma-4-26b-int8"],
)
def test_8192_tokens_fit_in_a_pool_within_a_tenth_of_the_ideal(layers, ideal):
    cache = hal.KVCache(layers, int(ideal * 1.1))
    assert cache.can_fit(8192, chunk=128)
    assert not cache.can_fit(8192, chunk=8192)
    grow(cache, "a", 8192, 128)
    assert ideal <= cache.stats().used_bytes <= 1.02 * ideal
    assert allocated(cache) == cache.stats().nbytes <= ideal * 1.1


LAYER = st.builds(
    toy.layer,
    heads=st.integers(1, 3),
    dim=st.sampled_from([8, 16, 24]),
    block=st.sampled_from([2, 4, 4, 4, 3]),
    window=st.sampled_from([None, 3, 9]),
    dtype=st.sampled_from(["float32", "bfloat16", "int8", "int4", "float8_e4m3fn"]),
    layout=st.sampled_from(["NHD", "HND"]),
) | st.just(toy.mla())


class Contiguous(ReferenceBackend):
    capabilities = dataclasses.replace(ReferenceBackend.capabilities, strided=False)


@settings(max_examples=50)
@given(st.lists(LAYER, min_size=1, max_size=5), st.booleans(), st.booleans(), st.integers(1, 9))
def test_any_mix_of_layers_fits_its_estimate_and_never_overlaps(layers, per_head, strided, chunk):
    layers = [(dataclasses.replace(spec, per_head=per_head), attention) for spec, attention in layers]
    backend, histories = hal.get_backend("cpu") if strided else Contiguous(), {"a": range(19), "b": range(50, 64)}
    memory = hal.KVCache.memory_for(layers, [19, 14], chunk, backend=backend)
    cache = hal.KVCache(layers, memory, backend)
    assert allocated(cache) == cache.stats().nbytes == memory
    for name, tokens in histories.items():
        toy.run(cache, layers, name, tokens, chunk)
    for name, tokens in histories.items():
        for index, pair in enumerate(layers):
            alone = backend.allocate(dataclasses.replace(pair[0], per_head=False), 10)
            backend.write(alone, *toy.tensors(pair, index, tokens)[1:], range(len(tokens)))
            start = max(0, len(tokens) + 1 - (pair[1].window or 99))
            found = backend.read(cache.layers[index], cache.slots(name, index)[start:])
            torch.testing.assert_close(found, backend.read(alone, range(start, len(tokens))), atol=0, rtol=0)


def test_per_head_layers_share_one_tensor_but_not_their_scales():
    layers = [toy.layer(per_head=True, heads=heads, dtype="float8_e4m3fn") for heads in (2, 3)]
    cache = toy.pool(layers, 30, k_scales=[0.5, 0.25], v_scales=[None, 2.0])
    assert cache.get_kv_buffer(0)[0].shape == (30, 4, 8)
    assert cache.get_kv_buffer(0)[0].data_ptr() == cache.get_kv_buffer(1)[0].data_ptr()
    assert [(float(layer.k_scale), float(layer.v_scale)) for layer in cache.layers] == [(0.5, 1), (0.25, 2)]
    toy.run(cache, layers, "a", range(6))
    assert cache.block_table("a", 1).shape == (3, 2)


@pytest.mark.parametrize(
    ("text", "size"), [("1MiB", 2**20), (" 1 mb", 10**6), ("1m", 2**20), ("0.5Mi", 2**19), (1e6, 10**6)]
)
def test_memory_as_people_write_it(text, size):
    assert hal.KVCache([toy.layer()], text).stats().num_blocks == size // 512


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"memory": 100}, "takes 512"),
        ({"memory": "lots"}, "no size"),
        ({"memory": "-1g"}, "no size"),
        ({"memory": 0.9}, "integer"),
        ({"memory": "900PiB"}, "Use less"),
        ({"layers": []}, "for each layer"),
        ({"layers": [toy.layer()[0]]}, "for each layer"),
        ({"layers": [toy.layer(), toy.layer(per_head=True)]}, "per_head"),
        ({"layers": [toy.layer(), toy.layer(dim=5)], "backend": "cpu"}, "Layer 1.*head_dim"),
        ({"layers": [toy.layer(attention={"causal": False})]}, "prefix_caching=False"),
        ({"k_scales": [1.0, 2.0]}, "each of 1 layers"),
        ({"k_scales": [2.0]}, "no scales"),
        ({"host_memory": "1m", "prefix_caching": False}, "host_memory"),
    ],
)
def test_refusals(options, named):
    with pytest.raises(hal.HalError, match=named):
        hal.KVCache(**{"layers": [toy.layer()], "memory": "1m"} | options)


def test_a_pool_that_is_dropped_frees_its_memory_at_once(tmp_path):
    layers = [toy.layer(), toy.layer(window=6)]
    cache = hal.KVCache(layers, "1m", host_memory="1m", prefix_store=tmp_path, model="toy")
    toy.run(cache, layers, "a", range(9))
    cache.flush()
    layer = weakref.ref(cache.layers[0])
    gc.disable()
    try:
        del cache
        assert layer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("lengths", [100, torch.tensor(100)])
def test_one_number_is_no_list_of_lengths(lengths):
    with pytest.raises(hal.HalError, match="must list each sequence's tokens"):
        hal.KVCache.memory_for([toy.layer()], lengths)


def test_each_head_gets_neighbouring_blocks_in_a_fresh_pool():
    cache = toy.pool([toy.layer(per_head=True)], 8)
    cache.add("a", range(16))
    with cache.step({"a": 16}) as step:
        assert step.slots[0].diff(dim=0).unique().tolist() == [1]
