import os
import subprocess
import sys

import pytest

import hal
from tests.cache import toy

LAYERS = [toy.layer(), toy.mla()]


def serve(cache, tokens, layers=LAYERS, chunk=None, **identity):
    """Runs a request to its end, and returns its hit."""
    hit = cache.add("served", tokens, **identity)
    if hit < len(tokens) - 1:
        toy.run(cache, layers, "served", tokens[:-1], chunk)
    toy.check_next_token(cache, layers, "served", tokens)
    cache.free("served")
    return hit


def test_hits_are_whole_blocks_short_of_the_last_token():
    cache = toy.pool(LAYERS, 20)
    assert [serve(cache, range(length)) for length in (12, 12, 13, 7)] == [0, 8, 12, 4]
    stats = cache.stats()
    assert (stats.hit_rate, stats.used_blocks, stats.cached_blocks) == (24 / 44, 0, 3)


def test_a_block_is_keyed_by_all_before_it():
    cache = toy.pool(LAYERS, 20)
    serve(cache, [1, 1, 1, 1, 2, 2, 2, 2, 0])
    serve(cache, [3, 3, 3, 3, 0])
    assert serve(cache, [3, 3, 3, 3, 2, 2, 2, 2, 0]) == 4


def test_adapter_and_salt_are_part_of_the_key():
    cache = toy.pool(LAYERS, 40)
    identities = [{}, {"adapter": "x"}, {"salt": "x"}, {"salt": ""}, {"adapter": "x", "salt": "y"}, {"adapter": "xy"}]
    assert [serve(cache, range(9), **identity) for identity in identities * 2] == [0] * 6 + [8] * 6


def test_the_tokens_that_ran_are_hashed_not_the_ones_announced():
    cache = toy.pool(LAYERS, 20)
    cache.add("a", range(9))
    toy.run(cache, LAYERS, "a", range(50, 59))
    assert (serve(cache, range(9)), serve(cache, range(50, 59))) == (0, 8)


@pytest.mark.parametrize("prompt", [list(range(21)), [7] * 21])
@pytest.mark.parametrize("counted", [False, True])
def test_a_loop_that_ignores_its_hit_is_refused(prompt, counted):
    cache = toy.pool(LAYERS, 20)
    serve(cache, prompt)
    assert cache.add("b", prompt) == 20
    with pytest.raises(hal.HalError, match="not the next of its prompt"):
        cache.step({"b": len(prompt) if counted else prompt})
    toy.check_next_token(cache, LAYERS, "b", [*prompt, 50, 51])


def test_after_a_hit_other_tokens_need_a_truncate_first():
    cache = toy.pool(LAYERS, 20)
    serve(cache, range(9))
    cache.add("b", range(14))
    toy.run(cache, LAYERS, "b", range(10))
    with pytest.raises(hal.HalError, match="truncate"):
        cache.step({"b": [10, 99]})
    cache.truncate("b", 10)
    toy.check_next_token(cache, LAYERS, "b", [*range(11), 99])


def test_a_prompt_that_was_given_up_does_not_name_the_tokens_that_are_counted_next():
    cache = toy.pool(LAYERS, 20)
    serve(cache, range(9))
    cache.truncate("b", cache.add("b", range(17)))
    cache.step({"b": 8}).commit()
    assert cache.add("c", range(17)) == 8


def test_max_truncate_holds_after_a_hit():
    layers = [toy.layer(window=5)]
    cache = toy.pool(layers, 20, max_truncate=8)
    assert (serve(cache, range(21), layers), cache.add("b", range(21))) == (0, 20)
    cache.truncate("b", 12)
    toy.check_next_token(cache, layers, "b", [*range(12), 99])


@pytest.mark.parametrize("rule", [{"window": 16}, {"attention": {"chunk": 24}}])
def test_expired_blocks_do_not_push_out_what_conversations_resume_from(rule):
    layers = [toy.layer(**rule)] * 5 + [toy.layer()]
    cache = hal.KVCache(layers, 2 * hal.KVCache.memory_for(layers, [300] * 4, 16))

    def turn(prompt, reply):
        for start in range(hit := cache.add("r", prompt), len(prompt), 16):
            toy.fill(cache, {"r": prompt[start : start + 16]})
        for token in reply:
            toy.fill(cache, {"r": [token]})
        cache.free("r")
        return hit

    prompts, reply = [list(range(1000 * chat, 1000 * chat + 250)) for chat in range(4)], [5] * 41
    assert [turn(prompt, reply) for prompt in prompts] == [0] * 4
    assert [turn(prompt + reply + [1] * 5, []) for prompt in prompts[:2]] == [288] * 2
    assert [turn(prompt + [1] * 5, []) for prompt in prompts[2:]] == [248] * 2  # the reply was left out


def test_keys_are_the_same_in_another_process():
    script = (
        "import hal, torch; spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, block_size=4, dtype='float32');"
        "cache = hal.KVCache([(spec, hal.AttentionSpec(num_heads=1))], '1m', 'cpu');"
        "cache.add(0, range(9), adapter='a', salt='s'); step = cache.step({0: 9});"
        "step.attend(0, *torch.ones(3, 9, 1, 8)); step.commit();"
        "keys = [key.hex() for key in cache._pool.blocks.index]"
    )
    here = {}
    exec(script, here)
    there = subprocess.check_output(
        [sys.executable, "-c", script + "; print(*keys)"], env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert len(here["keys"]) == 2
    assert there.decode().split() == here["keys"]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    cache = toy.pool(LAYERS, 5)
    for start in (0, 100, 0):
        serve(cache, range(start, start + 9))
    serve(cache, range(200, 205))
    assert (cache.add("a", range(9)), cache.add("b", range(100, 109))) == (8, 4)


def test_all_layers_resume_at_one_length():
    layers = [toy.layer(window=4), toy.layer()]
    cache = toy.pool(layers, 20)
    toy.run(cache, layers, "a", range(8))
    cache._pool.blocks.unpublish(cache.block_table("a", 0)[1:].numpy())  # the window can now resume only at 4
    assert serve(cache, range(9), layers) == 4


def test_a_window_needs_only_its_last_blocks_to_hit():
    layers = [toy.layer(window=4), toy.layer()]
    cache = toy.pool(layers, 9)
    serve(cache, range(25), layers, chunk=1)
    assert serve(cache, range(25), layers) == 24


def test_an_evicted_prefix_comes_back_from_the_host():
    size = hal.KVCache.memory_for(LAYERS, [4])
    cache = toy.pool(LAYERS, 4, host_memory=6 * size)
    assert [serve(cache, range(start, start + 13)) for start in (0, 100, 0, 100)] == [0, 0, 12, 12]
    assert cache.stats().host_bytes == 6 * size
    cache.reset_prefixes()
    assert (cache.stats().host_bytes, serve(cache, range(13))) == (0, 0)


def test_a_prefix_on_the_host_is_passed_over_if_it_does_not_fit():
    cache = toy.pool(LAYERS, 4, host_memory="1m")
    serve(cache, range(13))
    toy.run(cache, LAYERS, "hog", range(100, 116))
    assert cache.add("a", range(13)) == 0


def test_requests_from_before_a_reset_publish_nothing():
    cache = toy.pool(LAYERS, 20)
    toy.run(cache, LAYERS, "a", range(3))
    cache.reset_prefixes()
    toy.run(cache, LAYERS, "a", range(9))
    assert cache.add("b", range(9)) == 0
