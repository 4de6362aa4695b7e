import pytest
import torch

import hal
from tests.cache import toy

LAYERS = [toy.layer(), toy.layer()]
WINDOWED = [toy.layer(window=6), toy.layer()]


def test_slots_and_plans_serve_an_engine_that_attends_by_itself():
    cache, tokens = toy.pool(LAYERS, 8), list(range(7))
    toy.run(cache, LAYERS, "a", tokens[:6])
    cache.add("b", torch.tensor([9, 8, 7]))
    with cache.step({"b": 3, "a": [6]}) as step:
        assert (step.requests, step.q_lens, step.positions.tolist()) == (("b", "a"), (3, 1), [0, 1, 2, 6])
        assert step.plans[0] is step.plans[1]
        parts = zip(toy.tensors(LAYERS[1], 1, [9, 8, 7]), whole := toy.tensors(LAYERS[1], 1, tokens), strict=True)
        q, key, value = (torch.cat([b, a[-1:]]) for b, a in parts)
        cache.set_kv_buffer(1, step.slots[1], key, value)
        out = step.plans[1].run(q, cache.layers[1])
        assert torch.equal(step.attend(1, q, None), out)
    torch.testing.assert_close(out[-1:], toy.dense(LAYERS[1], q[-1:], *whole[1:])[0])


def test_out_of_blocks_changes_nothing_not_even_a_cached_prefix():
    cache = toy.pool(LAYERS, 5)
    toy.run(cache, LAYERS, "old", range(20, 28))
    cache.free("old")
    toy.run(cache, LAYERS, "a", range(6))
    cache.fork("a", "b")
    before = cache.stats()
    assert (cache.room("a"), cache.room("a", reserved=2), cache.blocks_needed("a", 3)) == (10, 2, 2)
    with pytest.raises(hal.OutOfBlocksError, match="needs 4 blocks, but 3 of 5"):
        cache.step({"a": 3, "b": 7})
    assert cache.stats() == before
    assert cache.add("new", range(20, 29)) == 8


def test_a_failed_step_publishes_nothing_and_can_run_again():
    cache, tokens = toy.pool(LAYERS, 8), list(range(13))
    cache.add("a", tokens)
    with pytest.raises(ZeroDivisionError), cache.step({"a": 13}) as step:
        toy.attend(cache, step, LAYERS, {"a": tokens}, only=[0])
        raise ZeroDivisionError
    assert (cache.length("a"), cache.free_blocks, cache.add("b", tokens)) == (0, 8, 0)
    toy.check_next_token(cache, LAYERS, "a", tokens)


@pytest.mark.parametrize(("again", "hit"), [(False, 0), (True, 12)])
def test_a_step_that_is_committed_after_a_layer_failed_is_no_prefix(again, hit):
    cache, tokens = toy.pool(LAYERS, 8), list(range(13))
    cache.add("a", tokens)
    with cache.step({"a": 13}) as step:
        with pytest.raises(hal.HalError):
            step.attend(0, *torch.zeros(3, 1, 1, 1))
        toy.attend(cache, step, LAYERS, {"a": tokens}, only=[0, 1] if again else [1])
    assert cache.add("b", tokens) == hit


def test_a_step_beyond_the_plans_capacity_takes_no_block():
    cache = toy.pool(LAYERS, 8, capacity=hal.Capacity(seqs=1, tokens=4, kv_len=32))
    cache.add("a", range(9))
    with pytest.raises(hal.HalError, match="capacity"):
        cache.step({"a": 9})
    assert cache.free_blocks == 8
    toy.run(cache, LAYERS, "a", range(9), 4)


def test_with_a_capacity_slots_and_positions_stay_in_place_and_are_padded():
    cache = toy.pool(LAYERS, 8, capacity=hal.Capacity(seqs=1, tokens=4, kv_len=32))
    cache.add("a", range(9))
    with cache.step({"a": 4}) as first:
        slots, positions = first.slots[0], first.positions
    with cache.step({"a": 2}) as second:
        assert slots.tolist() == [*second.slots[0].tolist(), -1, -1]
        assert positions.tolist() == [4, 5, 0, 0]


def test_an_abandoned_step_leaves_forks_of_unequal_length_intact():
    cache = toy.pool(LAYERS, 8)
    toy.run(cache, LAYERS, "long", range(7))
    cache.fork("long", "short")
    cache.truncate("short", 5)
    before = cache.stats()
    step = cache.step({"long": [1], "short": [1]})
    toy.attend(cache, step, LAYERS, {"long": [*range(7), 1], "short": [*range(5), 1]})
    step.abandon()
    assert cache.stats() == before
    toy.check_next_token(cache, LAYERS, "long", range(8))


@pytest.mark.parametrize("rule", [{"chunk": 8}, {"chunk": 6}])
@pytest.mark.parametrize("window", [None, 3])
def test_chunked_layers_free_their_finished_chunks(rule, window):
    layers = [toy.layer(window=window, attention=rule)]
    cache = hal.KVCache(layers, hal.KVCache.memory_for(layers, [10**6], 1))
    assert cache.stats().num_blocks <= 3
    for length in range(1, 40):
        toy.check_next_token(cache, layers, "a", range(length))


def test_a_layers_own_masks_and_ranges_reach_its_plan():
    layers = [toy.layer(attention={"mask": True, "key_ranges": True})]
    with pytest.raises(hal.UnsupportedError, match="prefix_caching=False"):
        hal.KVCache(layers, "1m")
    cache = hal.KVCache(layers, "1m", prefix_caching=False)
    cache.add("a", range(6))
    q, key, value = toy.tensors(layers[0], 0, range(6))
    with cache.step({"a": 6}, key_ranges=[[1, 6]] * 6) as step:
        out = step.attend(0, q, key, value, mask=torch.tensor([False, True]).expand(6, 1, 2))
    seen = torch.tensor([False, True, True, True, False, True]).expand(2, 6)
    torch.testing.assert_close(out[-1:], toy.dense(layers[0], q[-1:], key, value, seen)[0])


def test_forks_copy_a_shared_tail_once():
    cache = toy.pool(LAYERS, 3)
    toy.run(cache, LAYERS, "a", range(6))
    cache.fork("a", "b")
    histories = {"a": [*range(6), 10], "b": [*range(6), 20]}
    with cache.step({"a": [10], "b": [20]}) as step:
        toy.attend(cache, step, LAYERS, histories)
    for name, tokens in histories.items():
        toy.check_next_token(cache, LAYERS, name, [*tokens, 1])


def test_truncating_into_a_published_block_does_not_spoil_the_prefix():
    cache = toy.pool(LAYERS, 2)
    toy.run(cache, LAYERS, "a", range(8))
    cache.truncate("a", 6)
    toy.check_next_token(cache, LAYERS, "a", [*range(6), 50, 51])
    cache.free("a")
    assert cache.add("old", range(9)) == 4
    assert cache.add("new", [*range(6), 50, 51, 52]) == 8


def test_truncating_a_window_needs_the_margin_that_max_truncate_keeps():
    tight, roomy = toy.pool(WINDOWED, 20), toy.pool(WINDOWED, 20, max_truncate=5)
    for cache in (tight, roomy):
        toy.run(cache, WINDOWED, "a", range(21))
    assert tight.block_table("a", 0)[:4].tolist() == [-1] * 4
    with pytest.raises(hal.HalError, match="max_truncate=5"):
        tight.truncate("a", 16)
    roomy.truncate("a", 16)
    toy.check_next_token(roomy, WINDOWED, "a", [*range(16), 99])


def test_a_window_decodes_for_ever_in_a_few_blocks():
    layers = [toy.layer(window=6)]
    assert not toy.pool(layers, 2).can_fit(1, 10**6)
    cache = toy.pool(layers, 3)
    assert cache.can_fit(1, 10**6)
    toy.run(cache, layers, "a", range(40), 1)
    toy.check_next_token(cache, layers, "a", range(41))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda cache: cache.add("a", [1]), "already has"),
        (lambda cache: cache.add([], [1]), "hashable"),
        (lambda cache: cache.add("b", "text"), "token ids"),
        (lambda cache: cache.add("b", torch.ones(1, 3, dtype=torch.int64)), "flat"),
        (lambda cache: cache.add("b", [1], salt=5), "salt"),
        (lambda cache: cache.add("b", range(10**10)), "limit"),
        (lambda cache: cache.add("b", range(10**30)), "limit"),
        (lambda cache: cache.add("b", torch.ones(1, dtype=torch.int64).expand(10**10)), "limit"),
        (lambda cache: cache.step({"a": range(10**10)}), "limit"),
        (lambda cache: cache.memory_for(LAYERS, range(10**10)), "limit"),
        (lambda cache: cache.step({"a": 1}, key_ranges=[[0, 1]]), "key_ranges"),
        (lambda cache: cache.step(["a"]), "dict"),
        (lambda cache: cache.step({"a": [1], "b": [1]}), "no request 'b'"),
        (lambda cache: cache.step({"a": []}), "no token"),
        (lambda cache: cache.step({"a": -1}), "count"),
        (lambda cache: cache.step({"a": 2**31 - 1}), "blocks"),
        (lambda cache: cache.truncate("a", 7), "length"),
        (lambda cache: cache.fork("a", "a"), "already has"),
        (lambda cache: cache.free("b"), "no request"),
        (lambda cache: cache.restore("a"), "not offloaded"),
        (lambda cache: cache.get_kv_buffer(2), "layer"),
    ],
)
def test_bad_calls_change_nothing(call, named):
    cache = toy.pool(LAYERS, 8)
    toy.run(cache, LAYERS, "a", range(6))
    before = cache.stats()
    with pytest.raises(hal.HalError, match=named):
        call(cache)
    assert cache.stats() == before
    toy.check_next_token(cache, LAYERS, "a", range(7))


def test_an_open_step_guards_its_requests_and_ends_once():
    cache = toy.pool(LAYERS, 8)
    cache.add("a", range(6))
    with cache.step({"a": 6}) as step:
        for call in (cache.free, cache.offload, cache.export_sequence, lambda name: cache.step({name: 1})):
            with pytest.raises(hal.HalError, match="Commit or abandon"):
                call("a")
    with pytest.raises(hal.HalError, match="has been committed"):
        step.commit()
    cache.step({}).commit()
    assert cache.length("a") == 6


@pytest.mark.parametrize("change", ["fork", "truncate", "replace", "abandon", "move"])
def test_a_batch_that_decodes_steadily_notices_any_change(change):
    cache, tokens = toy.pool(WINDOWED, 30, max_truncate=2), list(range(10))
    toy.run(cache, WINDOWED, "a", tokens, 1)
    if change == "fork":
        cache.fork("a", "b")
    elif change == "truncate":
        del tokens[8:]
        cache.truncate("a", 8)
    elif change == "replace":
        cache.free("a")
        tokens = [70]
    elif change == "abandon":
        cache.step({"a": 9}).abandon()
    else:
        cache.offload("a")
        toy.run(cache, WINDOWED, "spoiler", range(50, 60))
        cache.restore("a")
    toy.check_next_token(cache, WINDOWED, "a", [*tokens, 98])
    if change == "fork":
        toy.check_next_token(cache, WINDOWED, "b", [*tokens, 97])
    toy.check_next_token(cache, WINDOWED, "a", [*tokens, 98, 99])


def test_a_large_ragged_batch():
    cache, histories = toy.pool(WINDOWED, 400), {n: range(100 * n, 100 * n + 2 + n % 17) for n in range(40)}
    for name, tokens in histories.items():
        toy.run(cache, WINDOWED, name, tokens[:-1])
    with cache.step({name: [tokens[-1]] for name, tokens in histories.items()}) as step:
        outs = toy.attend(cache, step, WINDOWED, histories)
    for index, out in enumerate(outs):
        for name, tokens in histories.items():
            q, key, value = toy.tensors(WINDOWED[index], index, tokens)
            torch.testing.assert_close(out[name], toy.dense(WINDOWED[index], q[-1:], key, value)[0][0])


@pytest.mark.parametrize("layers", [LAYERS, WINDOWED])
def test_decode_steps_stay_right_though_an_engine_moves_a_plan_that_it_was_given(layers):
    cache = toy.pool(layers, 16)
    toy.run(cache, layers, "a", range(8))
    for length in range(9, 20):
        if length != 10:
            toy.check_next_token(cache, layers, "a", range(length))
            continue
        with cache.step({"a": [length - 1]}) as step:
            toy.attend(cache, step, layers, {"a": list(range(length))})
            assert step.plans[1].advance()
