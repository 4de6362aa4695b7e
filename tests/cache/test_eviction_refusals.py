import pytest
import torch

import hal
from tests.cache import toy

LAYERS = [toy.layer(per_head=True)] * 2
TOKENS = list(range(30))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"evict_to_tokens": 0}, "evict_to_tokens"),
        ({"evict_to_tokens": 8.5}, "evict_to_tokens"),
        ({"when": "always"}, "when"),
        ({"recent": 9}, "recent"),
        ({"pool_width": 4}, "odd"),
        ({"slack": 4}, "continual"),
        ({"scorer": "norm"}, "scorer"),
    ],
)
def test_bad_options(options, named):
    with pytest.raises(hal.HalError, match=named):
        hal.Eviction(**{"evict_to_tokens": 8} | options)


@pytest.mark.parametrize(
    ("layers", "named"),
    [
        ([toy.layer()], "per_head=True"),
        ([toy.layer(per_head=True, window=8)], "window"),
        ([toy.layer(per_head=True, attention={"alibi": True})], "ALiBi"),
        ([toy.layer(per_head=True), toy.layer(per_head=True, dim=16)], "one block shape"),
    ],
)
def test_caches_that_cannot_evict(layers, named):
    cache = toy.pool(layers, 20)
    with pytest.raises(hal.UnsupportedError, match=named):
        cache.add("a", TOKENS, eviction=hal.Eviction(8))
    assert "a" not in cache


def test_a_step_that_skipped_a_layers_scores_is_abandoned():
    cache = toy.pool(LAYERS, 40)
    cache.add("a", TOKENS, eviction=hal.Eviction(8))
    with pytest.raises(hal.HalError, match="Layer 1 gathered no scores"), cache.step({"a": 30}) as step:
        toy.attend(cache, step, LAYERS, {"a": TOKENS}, only=[0])
    assert (cache.length("a"), cache.free_blocks) == (0, 40)


def test_a_scorer_of_the_wrong_shape_evicts_nothing():
    cache = toy.pool(LAYERS, 40)
    cache.add("a", TOKENS, eviction=hal.Eviction(8, when="manual", scorer=lambda *_: torch.zeros(3)))
    with pytest.raises(hal.HalError, match="no scores yet"):
        cache.compress("a")
    toy.run(cache, LAYERS, "a", TOKENS)
    with pytest.raises(hal.HalError, match=r"shape \(2, 30\)"):
        cache.compress("a")
    toy.check_next_token(cache, LAYERS, "a", [*TOKENS, 1])


def test_what_an_evicted_sequence_cannot_do():
    cache = toy.pool(LAYERS, 80)
    cache.add("a", TOKENS, eviction=hal.Eviction(8))
    toy.run(cache, LAYERS, "a", TOKENS)
    toy.run(cache, LAYERS, "a", [*TOKENS, 1, 2])
    cache.truncate("a", 30)
    with pytest.raises(hal.HalError, match="reordered"):
        cache.truncate("a", 29)
    with pytest.raises(hal.HalError, match="no running scores"):
        cache.compress("a")
    with pytest.raises(hal.HalError, match="per_head=True"):
        toy.pool([toy.layer()] * 2, 40).import_sequence("a", cache.export_sequence("a"))
    with pytest.raises(hal.HalError, match="dropped its scores"):
        cache.import_sequence("b", cache.export_sequence("a"), eviction=hal.Eviction(8, when="continual"))
    toy.run(cache, LAYERS, "whole", TOKENS)
    with pytest.raises(hal.HalError, match="no scores from its prompt"):
        cache.import_sequence("b", cache.export_sequence("whole"), eviction=hal.Eviction(8))


def test_only_a_request_that_is_evicted_from_by_hand_takes_a_further_prompt():
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=16, dtype="float32", per_head=True)
    cache = hal.KVCache([(spec, hal.AttentionSpec(num_heads=1))], "1MiB")
    cache.add("once", range(4), eviction=hal.Eviction(16))
    with pytest.raises(hal.HalError, match="when='manual'"):
        cache.extend_prompt("once", 60)
    cache.add("chat", range(4), eviction=hal.Eviction(16, when="manual"))
    cache.extend_prompt("chat", 64)
    for _ in range(2):
        with pytest.raises(hal.HalError, match="rest of its prompt"):
            cache.compress("chat")
        with cache.step({"chat": 32}) as step:
            step.attend(0, *torch.randn(3, 32, 1, 16))
    assert cache.compress("chat") == 3
