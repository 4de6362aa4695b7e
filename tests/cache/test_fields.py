"""Fields beside keys and values: scores for each entry, an indexer's keys for each token, state for each sequence."""

import pytest
import torch

import hal
from tests.cache import toy

LAYERS = [toy.layer(), toy.layer(window=6)]
INDEX = hal.Field("index", torch.bfloat16, (3,), per="token")
FIELDS = {"states": toy.STATES, "token_fields": {0: [INDEX]}}


def index_keys(tokens):
    return (torch.tensor(list(tokens)).cumsum(0)[:, None] % 97 + torch.arange(3)).bfloat16()


def run(cache, request, tokens, chunk=None, layers=LAYERS):
    """`toy.run` for a hybrid model with an indexer, which checks what each step finds stored. Returns the hit."""
    tokens = list(tokens)
    hit = cache.length(request) if request in cache else cache.add(request, tokens)
    while (start := cache.length(request)) < len(tokens):
        history = tokens[: start + (chunk or len(tokens))]
        with cache.step({request: history[start:]}) as step:
            step.write_field(0, "index", index_keys(history)[start:])
            assert torch.equal(step.read_field(0, "index", request), index_keys(history))
            toy.attend(cache, step, layers, {request: history})
            toy.recur(step, {request: history})
    return hit


def test_scores_lie_within_the_budget():
    cache = hal.KVCache([toy.layer(per_head=True)], 100 * (256 + 32))
    assert cache.stats().num_blocks == 100
    assert sum(tensor.nbytes for tensor in cache._pool.buffers.tensors) == cache.stats().nbytes == 28_800


def test_forks_keep_scores_of_their_own():
    layers, policy = [toy.layer(per_head=True)], hal.Eviction(8, when="manual", recent=1)
    shared, alone = toy.pool(layers, 100), toy.pool(layers, 100)
    for cache in (shared, alone):
        cache.add("a", range(22), eviction=policy)
        toy.run(cache, layers, "a", range(22))
    shared.fork("a", "fork")
    shared.add("hit", range(22), eviction=hal.Eviction(8, when="manual", queries=2))
    toy.run(shared, layers, "hit", range(22))
    toy.run(shared, layers, "fork", range(40), 1)
    for name in ("scores", "positions"):
        assert torch.equal(*(cache.export_sequence("a").rows[0][name] for cache in (shared, alone)))


@pytest.mark.parametrize("route", ["fork", "offload", "background", "snapshot", "file"])
def test_fields_and_state_go_wherever_their_sequence_goes(route, tmp_path):
    cache = other = toy.pool(LAYERS, 60, **FIELDS)
    run(cache, "a", range(11), 4)
    name = "a" if route in ("offload", "background") else "b"
    if route == "fork":
        cache.fork("a", "b")
        run(cache, "a", [*range(11), 70, 71])
    elif name == "a":
        cache.offload("a")
        assert cache.free_blocks == 60
        run(cache, "spoiler", range(200, 260))
        cache.free("spoiler")
        cache.restore("a", background=route == "background")
    else:
        snapshot, other = cache.export_sequence("a"), toy.pool(LAYERS, 60, "reference", **FIELDS)
        if route == "file":
            snapshot.save(tmp_path / "a")
            snapshot = type(snapshot).load(tmp_path / "a")
        other.import_sequence("b", snapshot)
    run(other, name, range(15), 1)


def test_an_abandoned_step_leaves_the_state_as_it_was():
    cache = hal.KVCache(LAYERS, hal.KVCache.memory_for(LAYERS, [8], **FIELDS), **FIELDS)
    run(cache, "a", range(5))
    with pytest.raises(hal.HalError, match="layer 1 gave no state"), cache.step({"a": [9]}) as step:
        step.set_state(0, "a", toy.state(0, [1]))
    run(cache, "a", range(8), 1)


@pytest.mark.parametrize("chunk", [1, 2, 20])
@pytest.mark.parametrize("back", range(5))
def test_truncate_within_max_truncate_is_right_and_beyond_it_is_refused(chunk, back):
    cache = toy.pool(LAYERS, 90, max_truncate=3, **FIELDS)
    for request in ("computed", "after a hit"):
        assert run(cache, request, range(13), chunk) == (0 if request == "computed" else 8)
        if back > 3:
            with pytest.raises(hal.HalError, match="max_truncate=4"):
                cache.truncate(request, 9)
        else:
            cache.truncate(request, 13 - back)
            run(cache, request, [*range(13 - back), 50, 51])


@pytest.mark.parametrize("host", [False, True])
def test_a_next_turn_resumes_from_a_saved_state(host):
    cache = toy.pool(LAYERS, 50, host_memory="1m" if host else 0, **FIELDS)
    run(cache, "first", range(18))
    run(cache, "first", range(27), 1)
    cache.free("first")
    if host:
        run(cache, "spoiler", range(200, 280))
        cache.free("spoiler")
    for name, tokens, hit in (("reply kept", range(30), 24), ("reply dropped", [*range(18), 7, 7], 16)):
        assert run(cache, name, tokens) == hit
        cache.free(name)


def test_a_state_is_saved_where_two_prompts_part():
    cache = toy.pool(LAYERS, 200, **FIELDS)
    assert [run(cache, tail, [*range(9), *[tail] * 12]) for tail in (50, 51, 52)] == [0, 0, 8]


def test_sequences_fit_in_the_memory_that_was_worked_out_for_them():
    cache = hal.KVCache(
        LAYERS, hal.KVCache.memory_for(LAYERS, [14] * 3, 2, max_truncate=1, **FIELDS), max_truncate=1, **FIELDS
    )
    for name in range(3):
        run(cache, name, range(100 * name, 100 * name + 14), 2)
    assert cache.free_blocks < cache.stats().num_blocks // 6


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"states": [[INDEX]]}, "per='sequence'"),
        ({"states": toy.STATES[0]}, "one or more"),
        ({"token_fields": {2: [INDEX]}}, "layer"),
        ({"token_fields": {0: [INDEX, INDEX]}}, "taken"),
        ({"token_fields": {0: [hal.Field("key", torch.float32, per="token")]}}, "taken"),
        ({"token_fields": {0: [INDEX]}, "layers": [toy.layer(per_head=True)]}, "per_head"),
    ],
)
def test_bad_declarations(options, named):
    with pytest.raises(hal.HalError, match=named):
        hal.KVCache(**{"layers": LAYERS, "memory": "1m"} | options)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda step: step.write_field(0, "other", index_keys(range(3))), "no field"),
        (lambda step: step.write_field(0, "index", index_keys(range(2))), "shape"),
        (lambda step: step.get_state(0, "b"), "not in this step"),
        (lambda step: step.get_state(2, "a"), "layer"),
        (lambda step: step.set_state(0, "a", toy.state(1, [1])), "each of"),
        (lambda step: step.set_state(1, "a", {"ssm": torch.zeros(7)}), "shape"),
        (lambda step: step.set_state(1, "a", toy.state(1, [1]), 1), "state_stops"),
    ],
)
def test_bad_calls(call, named):
    cache = toy.pool(LAYERS, 20, **FIELDS)
    cache.add("a", range(3))
    with pytest.raises(hal.HalError, match=named), cache.step({"a": 3}) as step:
        call(step)
