"""Eviction in the pool, against the policy as its description words it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal._cache.transfers import Sending
from hal.transfer._snapshot.snapshot import take
from tests.cache import toy

LAYERS = [toy.layer(per_head=True), toy.layer(per_head=True, heads=3)]


def kept(cache, layers, request, tokens, tolerance=1e-6):
    """bool [all heads, tokens]"""
    keys = [toy.tensors(pair, index, tokens)[1] for index, pair in enumerate(layers)]
    return torch.cat([toy.kept_tokens(cache, request, index, key, tolerance) for index, key in enumerate(keys)])


def dense_scores(layers, tokens, queries, mask=None):
    masks = [None] * len(layers) if mask is None else mask.split([spec.num_kv_heads for spec, _ in layers])
    scores = []
    for index, pair in enumerate(layers):
        q, key, value = toy.tensors(pair, index, tokens)
        weights = toy.dense(pair, q[-queries:], key, value, masks[index])[1]
        scores.append(weights.square().sum(1).unflatten(0, (pair[0].num_kv_heads, -1)).sum(1))
    return torch.cat(scores)


def plain_policy(scores, budget, block, recent):
    """Evicts one cheapest group at a time."""
    length = scores.shape[1]
    heads = [sorted(range(length), key=lambda t: (t >= length - recent, float(row[t]))) for row in scores]
    while sum(map(len, heads)) > budget * len(heads):
        groups = [order[: len(order) % block or block] for order in heads]
        prices = [(float(scores[h, g].max()), h) for h, g in enumerate(groups) if max(g) < length - recent]
        if not prices:
            break
        head = min(prices)[1]
        heads[head] = heads[head][len(groups[head]) :]
    return torch.tensor([[token in order for token in range(length)] for order in heads])


def recorder(seen):
    def scorer(layer, scores, positions, slots):
        seen[layer] = scores, positions, slots
        return scores

    return scorer


@settings(max_examples=60)
@given(
    block=st.sampled_from([1, 3, 4, 8]),
    length=st.integers(1, 60),
    budget=st.integers(1, 40),
    recent=st.integers(1, 6),
    chunk=st.integers(3, 60),
    seed=st.integers(0, 999),
    prefix_caching=st.booleans(),
    backend=st.sampled_from(["cpu", "reference"]),
)
def test_attention_after_compaction_is_masked_dense_attention(
    block, length, budget, recent, chunk, seed, prefix_caching, backend
):
    layers = [toy.layer(per_head=True, block=block, heads=heads) for heads in (2, 3)]
    tokens, recent = list(range(length + 3)), min(recent, budget)
    scores = torch.rand(5, length, generator=torch.Generator().manual_seed(seed)) ** torch.arange(1, 6)[:, None]
    policy = hal.Eviction(budget, when="manual", recent=recent, scorer=lambda i, *_: scores.split([2, 3])[i])
    cache = toy.pool(layers, 5 * -(-(length + 3) // block), backend, prefix_caching=prefix_caching)
    cache.add("a", tokens[:length], eviction=policy)
    toy.run(cache, layers, "a", tokens[:length], chunk)
    free = cache.free_blocks

    given_up = cache.compress("a")

    mask = plain_policy(scores, budget, block, recent)
    assert torch.equal(kept(cache, layers, "a", tokens[:length]), mask)
    assert cache.free_blocks - free == given_up == int((-(-length // block) + -mask.sum(1) // block).sum())
    masks = torch.nn.functional.pad(mask, (0, 3), value=True).split([2, 3])
    for index, out in enumerate(toy.run(cache, layers, "a", tokens)):
        q, key, value = toy.tensors(layers[index], index, tokens)
        torch.testing.assert_close(
            out, toy.dense(layers[index], q[-3:], key, value, masks[index])[0], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("chunk", [7, 30, 100])
@pytest.mark.parametrize("hit", [False, True])
def test_default_scores_are_the_last_32_queries_pooled_by_7(chunk, hit):
    tokens, seen, cache = list(range(100)), {}, toy.pool(LAYERS, 400)
    if hit:
        toy.run(cache, LAYERS, "first", tokens)
    assert cache.add("a", tokens, eviction=hal.Eviction(64, scorer=recorder(seen))) == 68 * hit
    toy.run(cache, LAYERS, "a", tokens, chunk)
    expected = torch.nn.functional.max_pool1d(dense_scores(LAYERS, tokens, 32), 7, 1, 3).float()
    torch.testing.assert_close(torch.cat([seen[0][0], seen[1][0]]), expected, atol=1e-5, rtol=1e-3)
    mask = kept(cache, LAYERS, "a", tokens)
    assert mask[:, -32:].all()
    assert mask.sum() == 64 * 5
    assert len(set(mask.sum(1).tolist())) > 1


def test_scores_follow_their_entries_and_grow_during_decode():
    tokens, seen, cache = list(range(41)), {}, toy.pool(LAYERS, 100)
    cache.add(
        "a", tokens[:40], eviction=hal.Eviction(20, when="manual", queries=8, pool_width=1, scorer=recorder(seen))
    )
    toy.run(cache, LAYERS, "a", tokens[:40])
    cache.compress("a")
    with cache.step({"a": [99]}) as step:
        toy.attend(cache, step, LAYERS, {"a": [*tokens[:40], 99]})
        step.abandon()
    toy.run(cache, LAYERS, "a", tokens)
    mask = kept(cache, LAYERS, "a", tokens)
    cache.compress("a")
    expected = torch.nn.functional.pad(dense_scores(LAYERS, tokens[:40], 8), (0, 1)) + dense_scores(
        LAYERS, tokens, 1, mask
    )
    scores, positions, _ = (torch.cat(parts) for parts in zip(seen[0], seen[1], strict=True))
    real = positions >= 0
    assert (positions.diff()[real[:, 1:]] < 0).any(), "slot order should differ from token order"
    assert real.sum() == mask.sum()
    torch.testing.assert_close(
        scores[real], expected.gather(1, positions.clamp(min=0))[real].float(), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("slack", [0, 4])
def test_continual_eviction_runs_a_long_prompt_in_a_small_pool(slack):
    policy, tokens = hal.Eviction(16, when="continual", slack=slack), list(range(130))
    blocks = next(n for n in range(5, 99) if toy.pool(LAYERS, n).can_fit(100, 30, 8, policy))
    cache = toy.pool(LAYERS, blocks)
    assert not cache.can_fit(100, chunk=8)
    cache.add("a", tokens[:100], eviction=policy)
    for end in [*range(8, 100, 8), *range(100, 131)]:
        toy.run(cache, LAYERS, "a", tokens[:end])
        mask = kept(cache, LAYERS, "a", tokens[:end])
        assert mask.sum() <= (16 + slack) * 5
        assert mask[:, -8:].all()


@pytest.mark.parametrize("when", ["prompt", "continual"])
def test_a_budget_that_is_never_reached_changes_nothing(when):
    tokens, cache = list(range(30)), toy.pool(LAYERS, 100, prefix_caching=False)
    cache.add("a", tokens[:20], eviction=hal.Eviction(30, when=when))
    for end in range(20, 31):
        assert all(
            map(torch.equal, toy.run(cache, LAYERS, "a", tokens[:end]), toy.run(cache, LAYERS, "b", tokens[:end]))
        )


def test_the_baselines_recent_plus_first_four_and_equal_heads():
    tokens, cache = list(range(50)), toy.pool(LAYERS, 200)
    streaming = hal.Eviction(16, equal_heads=True, scorer=lambda _, s, p, slots: torch.where(p < 4, torch.inf, p))
    for name, policy in (("streaming", streaming), ("equal", hal.Eviction(16, equal_heads=True))):
        cache.add(name, tokens, eviction=policy)
        toy.run(cache, LAYERS, name, tokens)
        assert kept(cache, LAYERS, name, tokens).sum(1).tolist() == [16] * 5
    assert kept(cache, LAYERS, "streaming", tokens)[3].nonzero().flatten().tolist() == [0, 1, 2, 3, *range(38, 50)]


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn", "bfloat16"])
def test_entries_move_bit_for_bit_with_their_scales(dtype):
    layers, tokens = [toy.layer(per_head=True, dtype=dtype)] * 2, list(range(45))
    cache = toy.pool(layers, 48)
    cache.add("a", tokens, eviction=hal.Eviction(16, when="manual"))
    toy.run(cache, layers, "a", tokens)
    before = [cache.backend.read(cache.layers[i], cache.slots("a", i)) for i in range(2)]
    assert cache.compress("a") == 48 - 16
    for index, (key, value) in enumerate(before):
        mask = toy.kept_tokens(cache, "a", index, key, tolerance=0)
        after = cache.backend.read(cache.layers[index], cache.slots("a", index))[1]
        torch.testing.assert_close(after.double().sum(0), (value.double() * mask.T[..., None]).sum(0))


def test_other_owners_and_the_prefix_cache_never_see_an_eviction():
    tokens, cache = list(range(43)), toy.pool(LAYERS, 200)
    cache.add("a", tokens[:42], eviction=hal.Eviction(12, when="manual"))
    toy.run(cache, LAYERS, "a", tokens[:42])
    cache.fork("a", "fork")
    cache.compress("a")
    toy.check_next_token(cache, LAYERS, "fork", tokens)
    cache.compress("fork")
    assert cache.add("later", tokens) == 40
    toy.check_next_token(cache, LAYERS, "later", tokens)


def test_an_eviction_that_cannot_copy_shared_blocks_waits_for_room():
    tokens, policy, outs = list(range(41)), hal.Eviction(24, queries=4, recent=2), []
    for blocks in (56, 200):
        cache = toy.pool(LAYERS, blocks)
        toy.run(cache, LAYERS, "owner", tokens[:40])
        cache.add("a", tokens[:40], eviction=policy)
        toy.run(cache, LAYERS, "a", tokens[:40])
        if blocks == 56:
            assert cache.room("a") == 0
            with pytest.raises(hal.OutOfBlocksError, match="shares its blocks"):
                cache.step({"a": [40]})
            cache.free("owner")
            before = cache.stats()
            assert cache.room("a") > 0 == cache.blocks_needed("a", 1)
            assert cache.stats() == before, "a question evicted"
        outs.append(toy.run(cache, LAYERS, "a", tokens))
    assert all(map(torch.equal, *outs))


@pytest.mark.parametrize("route", ["offload", "snapshot", "file"])
def test_continual_eviction_goes_on_exactly_after_a_move(route, tmp_path):
    tokens, policy = list(range(60)), hal.Eviction(16, when="continual")
    cache, other = toy.pool(LAYERS, 200, prefix_caching=False), toy.pool(LAYERS, 200)
    for name in ("stays", "moves"):
        cache.add(name, tokens[:40], eviction=policy)
        toy.run(cache, LAYERS, name, tokens[:40])
        toy.run(cache, LAYERS, name, tokens[:43], 1)
    if route == "offload":
        cache.offload("moves")
        (other := cache).restore("moves")
    else:
        snapshot = cache.export_sequence("moves")
        if route == "file":
            snapshot.save(tmp_path / "s")
            snapshot = type(snapshot).load(tmp_path / "s")
        assert other.import_sequence("moves", snapshot, eviction=policy) == 43
    assert all(map(torch.equal, toy.run(cache, LAYERS, "stays", tokens, 1), toy.run(other, LAYERS, "moves", tokens, 1)))


def test_a_prompt_sent_during_its_step_is_evicted_from_alike_on_arrival():
    tokens, policy = list(range(50)), hal.Eviction(16)
    sender, receiver = toy.pool(LAYERS, 200), toy.pool(LAYERS, 200)
    sender.add("a", tokens, eviction=policy)
    with sender.step({"a": 50}) as step, Sending(sender._pool, "a", None, None, sender._pool.batch) as source:
        toy.attend(sender, step, LAYERS, {"a": tokens})
        receiver.import_sequence("a", take(source), eviction=policy)
    assert torch.equal(kept(sender, LAYERS, "a", tokens), kept(receiver, LAYERS, "a", tokens))
    assert receiver.stats().used_blocks == sender.stats().used_blocks == 20


@pytest.mark.parametrize("dim", [8, 16])
def test_window_layers_keep_their_order_and_stay_out_of_the_budget(dim):
    layers, tokens = [toy.layer(per_head=True, window=9, dim=dim), toy.layer(per_head=True)], list(range(51))
    cache = toy.pool(layers, 100)
    cache.add("a", tokens[:50], eviction=hal.Eviction(16))
    toy.run(cache, layers, "a", tokens[:50])
    mask = kept(cache, layers, "a", tokens[:50])[2:]
    assert mask.sum() == 32
    masks = [None, torch.nn.functional.pad(mask, (0, 1), value=True)]
    for index, out in enumerate(toy.run(cache, layers, "a", tokens)):
        q, key, value = toy.tensors(layers[index], index, tokens)
        torch.testing.assert_close(
            out, toy.dense(layers[index], q[-1:], key, value, masks[index])[0], atol=1e-4, rtol=0
        )


def test_a_prompt_that_is_truncated_and_run_again_is_still_evicted_from():
    tokens, cache = list(range(60)), toy.pool(LAYERS, 100)
    cache.add("a", tokens, eviction=hal.Eviction(16))
    toy.run(cache, LAYERS, "a", tokens[:20])
    cache.truncate("a", 10)
    toy.run(cache, LAYERS, "a", tokens)
    assert cache.stats().used_blocks == 20


def test_an_evicted_sequence_goes_on_in_a_pool_that_cannot_evict():
    tokens, source = list(range(41)), toy.pool(LAYERS, 100)
    unlike = [toy.layer(per_head=True), toy.layer(per_head=True, heads=3, block=32)]
    source.add("a", tokens[:40], eviction=hal.Eviction(12))
    toy.run(source, LAYERS, "a", tokens[:40])
    target = hal.KVCache(unlike, "1m")
    target.import_sequence("a", source.export_sequence("a"))
    torch.testing.assert_close(toy.run(target, unlike, "a", tokens), toy.run(source, LAYERS, "a", tokens))


def test_requests_that_begin_to_score_one_prefix_together_take_no_more_than_they_said():
    tokens, cache = list(range(40)), toy.pool(LAYERS, 200)
    toy.run(cache, LAYERS, "first", tokens)
    cache.free("first")
    hits = {name: cache.add(name, tokens, eviction=hal.Eviction(8, when="manual", queries=4)) for name in "ab"}
    needed, free = sum(cache.blocks_needed(name, 4) for name in hits), cache.free_blocks
    step = cache.step(dict.fromkeys(hits, 4))
    assert hits == {"a": 36, "b": 36}
    assert free - cache.free_blocks == 55 <= needed
    step.abandon()
