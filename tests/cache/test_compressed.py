"""Layers that keep one entry for each group of tokens. The pool's state machine has such layers too."""

import dataclasses
from pathlib import Path

import pytest
import torch

import hal
from tests.cache import toy
from tests.transfer.support import channels, together

LAYERS = [toy.layer(window=6), toy.layer(tokens_per_entry=3), toy.mla(tokens_per_entry=8)]
TOKENS = list(range(1, 71))


def run(cache, layers, request, tokens, chunk=99):
    """Brings a request up to `tokens`, checks each step's states and output, and returns its hit."""
    hit = cache.length(request) if request in cache else cache.add(request, tokens)
    for start in range(hit, len(tokens), chunk):
        known = tokens[: start + chunk]
        with cache.step({request: known[start:]}) as step:
            toy.recur(step, {request: known})
            for index, out in enumerate(toy.attend(cache, step, layers, {request: known})):
                q, key, value = toy.tensors(layers[index], index, known)
                wanted = toy.dense(layers[index], q[start:], key, value, length=len(known))[0]
                torch.testing.assert_close(out, wanted, atol=1e-4, rtol=1e-4)
    return hit


def pool(layers=LAYERS, **options):
    return hal.KVCache(layers, "256KiB", "cpu", states=toy.STATES, **options)


def test_it_takes_the_room_of_its_entries():
    plain, compressed = [toy.layer()], [toy.layer(tokens_per_entry=8)]
    assert hal.KVCache.memory_for(plain, [3200]) == 8 * hal.KVCache.memory_for(compressed, [3207])
    cache = toy.pool(compressed, 3)
    cache.add("a", [1])
    assert (cache.blocks_needed("a", 7), cache.blocks_needed("a", 8), cache.room("a")) == (0, 1, 103)


@pytest.mark.parametrize("chunk", [1, 5, 99])
def test_a_hit_ends_within_a_page_and_a_group_again_and_again(chunk):
    cache = pool()
    run(cache, LAYERS, "a", TOKENS[:45], chunk)
    cache.free("a")
    for turn in range(3):
        assert run(cache, LAYERS, turn, [*TOKENS[:45], *[turn] * 9], chunk) == 44
        cache.free(turn)


def test_a_shared_start_is_hit_once_two_prompts_have_shown_it():
    cache = pool()
    assert [run(cache, LAYERS, last, [*TOKENS[:22], *[last] * 20]) for last in range(3)] == [0, 0, 20]


def test_a_published_page_holds_no_later_entry():
    cache = pool()
    run(cache, LAYERS, "a", TOKENS[:47])
    assert cache.add("b", [*TOKENS[:44], 0]) == 44
    page = cache.layers[1].key[cache.block_table("b", 1)[-1]]
    assert cache.layers[1].as_nhd(page[None])[0].flatten(1).any(1).tolist() == [True, True, False, False]


def test_truncation_into_a_group_is_right_within_max_truncate_and_refused_beyond():
    cache = pool(max_truncate=4)
    run(cache, LAYERS, "a", TOKENS[:33])
    with pytest.raises(hal.HalError, match="max_truncate=5"):
        cache.truncate("a", 28)
    cache.fork("a", "b")
    cache.truncate("b", 29)
    run(cache, LAYERS, "b", [*TOKENS[:29], *[0] * 9], 2)
    run(cache, LAYERS, "a", TOKENS[:41])


@pytest.mark.parametrize("block", [4, 2, 8])
def test_the_store_carries_it_to_a_pool_of_any_block_size(block, tmp_path):
    first = pool(prefix_store=tmp_path, model="toy")
    run(first, LAYERS, "a", TOKENS[:45])
    first.flush()
    layers = [(dataclasses.replace(spec, block_size=block), attention) for spec, attention in LAYERS]
    assert run(pool(layers, prefix_store=tmp_path, model="toy"), layers, "b", TOKENS) == 44

    other = [*LAYERS[:2], toy.mla(tokens_per_entry=9)]
    assert pool(other, prefix_store=tmp_path, model="toy").add("c", TOKENS) == 0


def test_the_host_tier_carries_it():
    cache = pool(host_memory="1MiB")
    run(cache, LAYERS, "a", TOKENS[:45])
    cache.free("a")
    cache.add("filler", [0])
    cache.step({"filler": cache.room("filler")}).abandon()
    assert run(cache, LAYERS, "b", TOKENS) == 44
    assert cache.stats().tiers["host"].hit_tokens == 44


@pytest.mark.parametrize("length", [2, 29])
def test_a_snapshot_carries_it_and_names_its_ratio(length, tmp_path):
    first, second = pool(), pool()
    run(first, LAYERS, "a", TOKENS[:length])
    first.export_sequence("a").save(tmp_path / "a")
    snapshot = hal.transfer.Snapshot.load(tmp_path / "a")
    second.import_sequence("a", snapshot)
    run(second, LAYERS, "a", TOKENS, 7)
    with pytest.raises(hal.HalError, match="tokens_per_entry differs in layer 2"):
        pool([*LAYERS[:2], toy.mla(tokens_per_entry=9)]).import_sequence("a", snapshot)


def test_a_file_of_version_4_still_opens():
    cache = pool()
    cache.import_sequence("a", hal.transfer.Snapshot.load(Path(__file__).parents[1] / "transfer/version-4.safetensors"))
    for index, pair in enumerate(LAYERS[1:], 1):
        assert toy.kept_tokens(cache, "a", index, toy.tensors(pair, index, TOKENS[:29])[1], 1e-5).all()


@pytest.mark.parametrize("length", [2, 29])
def test_a_channel_carries_it_while_its_prompt_runs(length):
    first, second, (sender, receiver) = pool(), pool(), channels()
    first.add("a", TOKENS[:length])

    def prefill():
        with first.stream_sequence("a", sender):
            run(first, LAYERS, "a", TOKENS[:length], 13)

    assert together(prefill, lambda: second.receive_sequence("a", receiver)) == [None, length]
    run(second, LAYERS, "a", TOKENS, 7)


def test_a_step_that_ends_no_group_need_not_write_it():
    layers = LAYERS[::2]
    cache = toy.pool(layers, 20)
    cache.add("a", TOKENS[:6])
    with cache.step({"a": TOKENS[:6]}) as step:
        toy.attend(cache, step, layers, {"a": TOKENS[:6]}, only=[0])
    assert cache.add("b", TOKENS[:6]) == 4


def test_a_window_and_compressed_rows_merge_into_one_softmax():
    cache, q, rows = toy.pool(LAYERS[:2], 20), torch.randn(11, 4, 8), torch.randn(14, 2, 8)
    cache.add("a", TOKENS[:11])

    def both(step):
        recent = step.attend(0, q, rows[:11], rows[:11], return_lse=True)
        return hal.merge_states(*recent, *step.attend(1, q, rows[11:], rows[11:], return_lse=True))[0]

    with cache.step({"a": 11}) as step:
        eager, traced = both(step), torch.compile(both, fullgraph=True, backend="aot_eager")(step)
    last = toy.dense(toy.layer(), q[-1:], rows[5:], rows[5:])[0]
    torch.testing.assert_close(eager[-1:], last)
    torch.testing.assert_close(traced, eager)


def test_what_it_cannot_serve_is_refused(tmp_path):
    for options in ({"window": 4}, {"per_head": True}, {"attention": {"causal": False}}):
        with pytest.raises(hal.UnsupportedError, match="tokens_per_entry above 1"):
            hal.KVCache([toy.layer(tokens_per_entry=2, **options)], "1MiB")
    cache = toy.pool(LAYERS, 9)
    cache.add("a", [1])
    with pytest.raises(hal.UnsupportedError, match="pools tokens in one order"):
        cache.step({"a": [1, 2]}, parents={"a": [-1, -1]})
    with pytest.raises(hal.UnsupportedError, match="causal=False with key_ranges"):
        cache.backend.plan(*LAYERS[1], hal.ForwardMeta([[0]], [1], [1]))
    with pytest.raises(hal.UnsupportedError, match="a slot for each token"):
        hal.PrefixStore(tmp_path, cache.backend, cache.layers, model="toy")


@pytest.mark.parametrize("states", [None, toy.STATES])
def test_blocks_needed_holds_if_another_request_then_hits_the_same_pages(states):
    cache = hal.KVCache(LAYERS, "256KiB", "cpu", states=states)
    cache.add("a", TOKENS[:45])
    with cache.step({"a": TOKENS[:45]}) as step:
        toy.attend(cache, step, LAYERS, {"a": TOKENS[:45]})
        if states:
            toy.recur(step, {"a": TOKENS[:45]})
    cache.free("a")
    needs = []
    for request in "bc":
        assert cache.add(request, TOKENS[:45]) == 44
        needs.append(cache.blocks_needed(request, 1))
    assert needs[0] == cache.blocks_needed("b", 1)
    free = cache.free_blocks
    with cache.step({"b": 1, "c": 1}) as step:
        assert free - cache.free_blocks <= sum(needs)
        step.abandon()
