"""A step's work follows its own blocks. Work is counted as the memory that it allocates."""

import tracemalloc

import pytest
import torch

import hal
from hal._cache.groups import base
from hal._cache.groups.scores import add_step
from hal._core.prefix_keys import digest
from tests.cache import toy


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_long_request_does_not_widen_a_thousand_short_ones():
    cache = hal.KVCache([toy.layer(heads=1, block=16, dtype="bfloat16")], "64MiB")
    for request in range(1001):
        cache.add(request, [request])
    cache.step({0: 1_000_000} | dict.fromkeys(range(1, 1001), 20)).commit()
    assert peak_bytes(lambda: cache.step(dict.fromkeys(range(1001), 1)).commit()) < 4 << 20


@pytest.mark.parametrize("rule", [{"window": 128}, {"attention": {"chunk": 128}}])
def test_a_step_behind_a_window_or_a_chunk_costs_the_same_at_any_length(rule):
    cache, peaks = hal.KVCache([toy.layer(heads=1, block=16, **rule)], "16MiB"), []
    cache.add("a", [1])
    for length in (10_240, 1_024_000):
        while (left := length - cache.length("a")) > 0:
            cache.step({"a": min(left, 100_000)}).commit()
        peaks.append(peak_bytes(lambda: cache.step({"a": 1}).commit()))
    assert peaks[1] < 1.1 * peaks[0]


def test_a_long_request_does_not_widen_the_scores_of_short_ones(monkeypatch):
    layers, widths, zeros = [toy.layer(per_head=True, block=16)], [], torch.zeros
    histories = {name: range(name, name + 20) for name in range(40)}
    skewed, alone = (hal.KVCache(layers, "8MiB", prefix_caching=False) for _ in range(2))
    skewed.add("long", [0])
    skewed.step({"long": 30_000}).commit()
    monkeypatch.setattr(torch, "zeros", lambda shape, **options: widths.append(shape[-1]) or zeros(shape, **options))
    for cache, others in ((skewed, {"long": [0]}), (alone, {})):
        for name, tokens in histories.items():
            cache.add(name, tokens, eviction=hal.Eviction(8, when="manual", queries=5))
        with cache.step(histories | others) as step:
            toy.attend(cache, step, layers, histories | others)
    assert max(widths) == 20
    monkeypatch.undo()
    torch.testing.assert_close(*(cache.export_sequence(39).rows[0]["scores"] for cache in (skewed, alone)))


def test_pooling_scores_follows_the_entries_and_not_their_positions():
    positions, scores = torch.tensor([[2**40, 3, 2**40 - 3, 7, -1]]), torch.tensor([[1.0, 2.0, 3.0, 4.0, 0.0]])
    pooled = add_step(hal.Eviction(4, when="continual"), scores * 0, scores, positions, False)
    assert pooled.tolist() == [[3.0, 2.0, 3.0, 4.0, 0.0]]


def test_a_search_for_a_saved_state_does_not_look_through_a_window_at_every_length(monkeypatch):
    cache, keys = hal.KVCache([toy.layer(window=400)], "1MiB", states=toy.STATES), []
    cache.add("a", range(2000))
    with cache.step({"a": 2000}) as step:
        step.attend(0, *toy.tensors(toy.layer(), 0, range(2000)))
        toy.recur(step, {"a": range(2000)})
    monkeypatch.setattr(base, "digest", lambda *arguments: keys.append(arguments) or digest(*arguments))
    assert cache.add("b", [*range(1990), 0]) == 0
    assert len(keys) < 2000
