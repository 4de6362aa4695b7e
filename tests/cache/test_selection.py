"""A step chooses among index keys: by the backend's `select`, and on a backend that has none."""

import dataclasses

import pytest
import torch

import hal
from hal._cache import selection
from tests.cache import toy

TOP_K, HEADS, DIM = 5, 3, 16
PLAIN = {"latent_dim": DIM, "rope_dim": 0, "block_size": 4, "dtype": "bfloat16"}
WAYS = {  # a pool's first layer, and the dtype of its field
    "own keys": ((hal.CacheSpec.mla(**PLAIN), hal.AttentionSpec(num_heads=HEADS, scale=0.5, top_k=TOP_K)), None),
    "groups": (
        (hal.CacheSpec.mla(**PLAIN, tokens_per_entry=3), hal.AttentionSpec(num_heads=HEADS, scale=0.5, top_k=TOP_K)),
        None,
    ),
    "field": (toy.layer(attention={"top_k": TOP_K, "softcap": 9.0}), torch.bfloat16),
    "fp8 field in a window": (toy.layer(window=9, attention={"top_k": TOP_K}), torch.float8_e4m3fn),
    "field of groups": (toy.layer(tokens_per_entry=3, attention={"top_k": TOP_K}), torch.bfloat16),
}


def pool(way, backend="reference", **options):
    pair, dtype = WAYS[way]
    fields = {0: [hal.Field("keys", dtype, (DIM,), per="token")]} if dtype else None
    return hal.KVCache([pair], "64KiB", backend, token_fields=fields, prefix_caching=False, **options)


def numbers(seed, *shape):
    """Small integers, so that every score is exact, and many tie."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def best(q, weights, keys, first):
    scores = [sum(w * max(0, float(head @ key)) for head, w in zip(q, weights.tolist(), strict=True)) for key in keys]
    chosen = sorted(range(first, len(keys)), key=lambda entry: -scores[entry])[:TOP_K]
    return sorted(chosen + [-1] * (TOP_K - len(chosen)))


@pytest.mark.parametrize("backend", ["reference", "cpu", "without select"])
@pytest.mark.parametrize("way", WAYS)
def test_each_query_gets_its_best_keys_in_any_batch(way, backend, monkeypatch):
    cache = pool(way, "reference" if backend == "without select" else backend)
    if backend == "without select":
        monkeypatch.setattr(
            cache.backend, "capabilities", dataclasses.replace(cache.backend.capabilities, select=False)
        )
    elif cache.backend.capabilities.select:
        monkeypatch.delattr(selection, "read_entries")
    (pair, dtype), done = WAYS[way], {0: 0, 1: 0}
    ratio = pair[0].tokens_per_entry
    data = {r: (numbers(r, 40, HEADS, DIM), numbers(r + 2, 40, HEADS), numbers(r + 4, 40 // ratio, DIM)) for r in done}
    for request in done:
        cache.add(request, [1])
    for batch in ({0: 2}, {0: 17, 1: 1}, {1: 26, 0: 1}, {0: 1, 1: 1}, {0: 1, 1: 1}):
        tokens = [(r, at) for r, count in batch.items() for at in range(done[r], done[r] + count)]
        q, weights = (torch.stack([data[r][part][at] for r, at in tokens]) for part in (0, 1))
        keys = torch.cat([data[r][2][done[r] // ratio : (done[r] + count) // ratio] for r, count in batch.items()])
        with cache.step(batch) as step:
            chosen = step.select(0, q, weights, keys.to(dtype or keys.dtype), field=dtype and "keys")
        for row, (r, at) in enumerate(tokens):
            seen = data[r][2][: (at + 1) // ratio]
            assert sorted(chosen[row].tolist()) == best(q[row], weights[row], seen, toy.first_needed(pair, at))
        done |= {r: done[r] + count for r, count in batch.items()}


@pytest.mark.parametrize("way", ["own keys", "field"])
def test_it_compiles_and_keeps_within_a_capacity(way):
    cache, field = pool(way, capacity=hal.Capacity(seqs=1, tokens=9, kv_len=18)), WAYS[way][1] and "keys"
    q, weights, keys = numbers(0, 9, HEADS, DIM), numbers(1, 9, HEADS), numbers(2, 9, DIM)
    traced = torch.compile(lambda x: x.select(0, q, weights, keys, field=field), fullgraph=True, backend="aot_eager")
    cache.add("a", [1])
    for count in (1, 2):
        with cache.step({"a": 9}) as step:
            assert sorted(traced(step)[-1].tolist()) == best(q[-1], weights[-1], keys.repeat(count, 1), 0)


def test_what_holds_no_index_keys_is_refused():
    fields = {1: [hal.Field("ids", torch.int32, (DIM,), per="token"), hal.Field("keys", torch.half, (8,), per="token")]}
    cache = hal.KVCache([toy.layer(), WAYS["field"][0]], "64KiB", "reference", token_fields=fields)
    cache.add("a", [1])
    step, q, weights = cache.step({"a": 2}), numbers(0, 2, HEADS, DIM), numbers(1, 2, HEADS)
    causes = {(0, None): "needs top_k", (1, None): "one KV head", (1, "ids"): "no index keys", (1, "keys"): "q has"}
    for (layer, field), cause in (causes | {(1, "other"): "has no field"}).items():
        with pytest.raises(hal.HalError, match=cause):
            step.select(layer, q, weights, field=field)
    with pytest.raises(hal.HalError, match=r"must have shape \[entries, dim\]"):
        step.select(1, q, weights, torch.tensor(1.0))
