"""Draft trees."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from tests.cache import toy

MODELS = {
    "plain": [toy.layer(), toy.mla()],
    "local": [toy.layer(window=3), toy.layer(attention={"chunk": 5}), toy.layer(dim=16, heads=1, layout="NHD")],
    "per_head": [toy.layer(per_head=True, window=6), toy.layer(per_head=True)],
}
PARENTS = st.lists(st.integers(0, 99), min_size=1, max_size=9).map(
    lambda xs: [x % (i + 1) - 1 for i, x in enumerate(xs)]
)


def path_to(parents, token):
    return [] if token < 0 else [*path_to(parents, parents[token]), token]


def verify(cache, step, layers, lines):
    """Attends a step whose tokens each end one of `lines`, and compares each with attention over its line alone."""
    assert step.positions.tolist() == [len(line) - 1 for line in lines]
    for index, pair in enumerate(layers):
        whole = [toy.tensors(pair, index, line) for line in lines]
        rows = (None if each[0] is None else torch.cat([x[-1:] for x in each]) for each in zip(*whole, strict=True))
        expected = torch.cat([toy.dense(pair, q[-1:], key, value)[0] for q, key, value in whole])
        torch.testing.assert_close(step.attend(index, *rows), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=20)
@given(st.integers(1, 14), PARENTS, st.integers(0, 99), st.sampled_from(["cpu", "reference"]))
def test_each_draft_sees_its_own_line_and_the_accepted_one_goes_on(model, length, parents, leaf, backend):
    layers, stem, drafts = MODELS[model], list(range(length)), list(range(100, 100 + len(parents)))
    cache, plain = toy.pool(layers, 80, backend), toy.pool(layers, 80)
    toy.run(cache, layers, "a", stem)
    cache.add("b", range(50, 53))
    path = path_to(parents, leaf % (len(parents) + 1) - 1)
    lines = [stem + [drafts[token] for token in path_to(parents, end)] for end in range(len(parents))]
    with cache.step({"a": drafts, "b": 3}, parents={"a": parents}) as step:
        verify(cache, step, layers, lines + [list(range(50, end)) for end in (51, 52, 53)])
        step.commit(accepted={"a": path})
    kept = stem + [drafts[token] for token in path]
    toy.run(plain, layers, "a", kept)
    cache.free("b")
    assert (cache.length("a"), cache.stats().used_blocks) == (len(kept), plain.stats().used_blocks)
    toy.check_next_token(cache, layers, "a", [*kept, 1])
    for name, tokens in (("in slot order", [*stem, *drafts, 2]), ("accepted", [*kept, 2])):
        assert cache.add(name, tokens) == plain.add(name, tokens)
        toy.check_next_token(cache, layers, name, tokens)


@pytest.mark.parametrize(
    ("parents", "accepted", "named"),
    [
        ({"a": [-1, 0]}, None, "each of its 3 tokens"),
        ({"a": [-1, 2, 0]}, None, "an earlier one"),
        ({"b": [-1]}, None, "not in this step"),
        ([-1, 0, 0], None, "dict"),
        ({"a": [-1, 0, 0]}, None, "commit\\(accepted="),
        ({"a": [-1, 0, 0]}, {"a": [0, 1, 2]}, "no path"),
        ({"a": [-1, 0, 0]}, {"a": [1]}, "no path"),
        ({"a": [-1, 0, 0]}, {"a": [0, 3]}, "no path"),
        (None, {"a": [0]}, "no draft tree"),
        (None, torch.tensor([0, 1]), "no draft tree"),
        (torch.tensor([-1, 0, 0]).numpy(), None, "dict"),
    ],
)
def test_a_bad_tree_or_path_changes_nothing(parents, accepted, named):
    cache = toy.pool(MODELS["plain"], 8)
    toy.run(cache, MODELS["plain"], "a", range(6))
    with pytest.raises(hal.HalError, match=named), cache.step({"a": [1, 2, 3]}, parents=parents) as step:
        step.commit(accepted)
    assert (cache.length("a"), cache.free_blocks) == (6, 6)


@pytest.mark.parametrize(
    ("layer", "options", "eviction"),
    [
        (toy.layer(attention={"alibi": True}), {}, None),
        (toy.layer(), {"states": toy.STATES}, None),
        (toy.layer(per_head=True), {}, hal.Eviction(2)),
    ],
)
def test_what_cannot_follow_a_tree_is_refused(layer, options, eviction):
    cache = hal.KVCache([layer], "1m", **options)
    cache.add("a", range(3), eviction=eviction)
    with pytest.raises(hal.UnsupportedError, match="single chain"):
        cache.step({"a": 3}, parents={"a": [-1, 0, 0]})
