"""Indexers and compressors, whose keys stay in the pool. test_stateful.py has their chunks, hits and preemption."""

import copy
import dataclasses
import functools
import pickle
from unittest import mock

import pytest
import torch

import hal
import hal.hf
from hal._cache import selection
from hal.hf._inspect import stateful
from hal.hf._inspect.sparse import TiesToTheFirst
from tests.hf.tiny import DECODING, SPARSE, generated, on_kv_hal, own_logits, own_tokens, padded, prompts_of, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

model_of = functools.cache(tiny_model)
BATCH = padded(prompts_of(30, 5, 19))


def patched(family, name, monkeypatch, change):
    """A model, with the result of one of its file's functions changed."""
    model = model_of(family)
    space = type(model).__init__.__globals__
    monkeypatch.setitem(space, name, functools.partial(change, space[name]))
    return model


@pytest.mark.parametrize("family", SPARSE)
def test_the_model_is_never_handed_its_earlier_keys(family, monkeypatch):
    model, (prompt,), longest = model_of(family), prompts_of(200), []
    engine = hal.hf.Engine(model, memory="1MiB", frozen=True)
    engine.cache.add("a", prompt)
    engine.forward({"a": prompt[:-1]})
    space = type(model).__init__.__globals__
    own = space["select_topk_indices"]
    monkeypatch.setitem(space, "select_topk_indices", lambda x, k: (longest.append(x.shape[-1]), own(x, k))[1])
    logits = engine.forward({"a": prompt[-1:]})[0]
    assert set(longest) == {32}, "it scores only a stand-in for each of its heads"
    torch.testing.assert_close(logits, own_logits(model, prompt)[-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("selects", [True, False])
@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text", "deepseek_v4"])
def test_keys_leave_the_pool_only_on_a_backend_without_select(family, selects, monkeypatch):
    model, prompts, backend = model_of(family), prompts_of(29, 5), hal.get_backend("reference")
    monkeypatch.setattr(backend, "capabilities", dataclasses.replace(backend.capabilities, select=selects))
    with mock.patch.object(selection, "read_entries", wraps=selection.read_entries) as read:
        assert hal.hf.generate(model, prompts, 3, backend=backend, max_batch_tokens=13) == own_tokens(model, prompts, 3)
    assert read.called != selects


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_tied_scores_give_the_same_tokens_however_a_prompt_is_split(family):
    model, prompts = tiny_model(family, index_n_heads=1, pad_token_id=None), prompts_of(41, 23)
    with TiesToTheFirst():
        right = own_tokens(model, prompts, 6)
    assert [hal.hf.generate(model, prompts, 6, max_batch_tokens=count) for count in (7, 99)] == [right] * 2


@pytest.mark.parametrize("family", SPARSE)
def test_a_token_whose_embedding_is_zero_gives_the_models_logits(family):
    model, (prompt,) = model_of(family), prompts_of(41)
    engine = hal.hf.Engine(model, memory="1MiB")
    engine.cache.add("a", prompt)
    logits = engine.forward({"a": [*prompt, model.config.pad_token_id]})[0]
    torch.testing.assert_close(logits, own_logits(model, [*prompt, 0])[-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text"])
def test_an_indexer_of_another_kind_chooses_by_its_own_code(family, monkeypatch):
    model = patched(family, "select_topk_indices", monkeypatch, lambda own, x, k: own(x.where(x.isinf(), -x), k))
    prompts = prompts_of(41, 7)
    assert hal.hf.generate(model, prompts, 6, max_batch_tokens=13) == own_tokens(model, prompts, 6)
    with pytest.raises(hal.UnsupportedError, match="by its own code"):
        hal.hf.PagedCache(model)


def test_a_compressor_of_another_kind_is_refused(monkeypatch):
    model = patched("deepseek_v4", "select_topk_indices", monkeypatch, lambda own, x, k: own(x.where(x.isinf(), -x), k))
    with pytest.raises(hal.UnsupportedError, match="other than one key for each token"):
        hal.hf.Engine(model)


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("oldest", [None, 4096])
def test_a_compressor_that_hides_its_first_or_its_distant_rows_is_refused(oldest, layer):
    model = tiny_model("deepseek_v4")
    compressor = model.model.layers[layer].self_attn.compressor
    own = compressor.forward

    @functools.wraps(own)
    def hiding(*args, **kwargs):
        rows, seen = own(*args, **kwargs)
        return rows, seen & (torch.arange(seen.shape[2]) > (seen.shape[2] - oldest if oldest else 0))

    compressor.forward = hiding
    with pytest.raises(hal.UnsupportedError, match=r"differ|other than one key for each token"):
        hal.hf.Engine(model)


def test_real_ratios_with_a_store_and_a_quantised_cache(tmp_path):
    model, (prompt,) = tiny_model("deepseek_v4", compress_rates=None, initializer_range=0.08), prompts_of(300)
    right = own_tokens(model, [prompt], 3)
    assert hal.hf.generate(model, [prompt], 3, max_batch_tokens=77, prefix_store=tmp_path) == right
    engine = hal.hf.Engine(model, prefix_store=tmp_path)
    assert engine.generate([prompt], 3) == right
    assert engine.cache.stats().tiers["store"].hit_tokens == 288

    engine = hal.hf.Engine(model, kv_dtype="int8", memory="1MiB")
    assert [layer.spec.dtype for layer in engine.cache.layers] == ["int8"] * 4 + ["float32", "int8"]
    engine.cache.add("a", prompt)
    done, theirs = [], own_logits(model, prompt)
    ours = engine.forward({"a": prompt}, every_token=True, after_layer=done.append)
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 0.03
    assert sorted(done) == list(range(6))
    with pytest.raises(hal.UnsupportedError, match="Drop evict_to_tokens"):
        hal.hf.Engine(model, evict_to_tokens=64)


@pytest.mark.parametrize("family", SPARSE)
@torch.no_grad()
def test_a_paged_cache_serves_padding_beams_copies_and_saving(family):
    model = model_of(family)
    ours = on_kv_hal(model)
    cache = hal.hf.PagedCache(ours, memory="1MiB", block_size=4)
    assert generated(ours, BATCH, past_key_values=cache, num_beams=2) == generated(model, BATCH, num_beams=2)
    cache.reset()
    ours(
        **{name: each[:, :-3] for name, each in BATCH.items()}, position_ids=_positions()[:, :-3], past_key_values=cache
    )
    for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert generated(ours, BATCH, past_key_values=twin) == generated(model, BATCH)


def _positions():
    return (BATCH["attention_mask"].cumsum(1) - 1).clamp_min(0)


@pytest.mark.parametrize("way", ["prefill in chunks", "prompt lookup", "assisted"])
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_paged_cache_takes_chunks_and_drafts(family, way):
    model, (batch, options) = model_of(family), DECODING[way]()
    ours = on_kv_hal(model)
    cache = hal.hf.PagedCache(ours, memory="4MiB")
    assert generated(ours, batch, past_key_values=cache, **options) == generated(model, batch)


def test_a_paged_cache_refuses_a_mask_that_uncovers_padding():
    ours = on_kv_hal(model_of("deepseek_v32"))
    cache = hal.hf.PagedCache(ours, memory="1MiB")
    ours(**BATCH, past_key_values=cache)
    with pytest.raises(hal.UnsupportedError, match="only a causal mask"):
        ours(BATCH["input_ids"][:, -1:], attention_mask=torch.ones(3, 31).long(), past_key_values=cache)
    assert cache.get_seq_length() == 30


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4_text", "qwen3_next"])
@torch.no_grad()
def test_a_pass_that_finds_the_pool_full_leaves_no_wrong_state(family):
    model, ids = model_of(family), torch.tensor(prompts_of(45))
    ours = on_kv_hal(model)
    cache = hal.hf.PagedCache(ours, memory="256KiB", block_size=4)
    ours(ids[:, :22], past_key_values=cache)
    cache.pool.add("filler", [0])
    while room := cache.pool.room("filler"):  # a window gives pages back
        cache.pool.step({"filler": room}).commit()
    with pytest.raises(hal.OutOfBlocksError):
        ours(ids[:, 22:], past_key_values=cache)
    cache.pool.free("filler")
    if family != "deepseek_v4":
        for use in (lambda: ours(ids[:, 22:], past_key_values=cache), lambda: pickle.dumps(cache)):
            with pytest.raises(hal.HalError, match="Call reset"):
                use()
        cache.reset()
        ours(ids[:, :22], past_key_values=cache)
    logits = ours(ids[:, 22:], past_key_values=cache).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 22:], atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_paged_cache_crops_into_a_group_only_as_far_as_it_has_recorded():
    model, ids = model_of("deepseek_v4"), torch.tensor(prompts_of(45, 45))
    ours = on_kv_hal(model)
    cache = hal.hf.PagedCache(ours, memory="1MiB", max_truncate=9)
    ours(ids[:, :22], past_key_values=cache)
    cache.activate_past_recording()
    ours(ids[:, 22:27], past_key_values=cache)
    with pytest.raises(hal.HalError, match="cannot go back by 6 tokens"):
        cache.crop(-6)
    cache.crop(-4)
    logits = ours(ids[:, 23:], past_key_values=cache).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 23:], atol=1e-3, rtol=0)
    cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(hal.HalError, match="cannot go back"):
        cache.crop(-2)


@pytest.mark.parametrize(("ratio", "block_size"), [(4, 16), (3, 8)])
def test_prefixes_that_were_stored_with_index_keys_in_a_token_field_are_hit(ratio, block_size, tmp_path):
    model, (prompt,) = tiny_model("qwen4_text", indexer_compress_ratio=ratio, indexer_budget=12), prompts_of(99)
    with mock.patch.object(stateful, "recognise", return_value=None):
        old = hal.hf.Engine(model, memory="1MiB", prefix_store=tmp_path)
    assert len(old.cache.layers) == 1
    old.generate([prompt[:83]], 1)
    old.cache.flush()
    engine = hal.hf.Engine(model, memory="1MiB", prefix_store=tmp_path, block_size=block_size)
    assert engine.cache.add("a", prompt) == 80
    logits = engine.forward({"a": prompt[80:]}, every_token=True)
    torch.testing.assert_close(logits, own_logits(model, prompt)[80:], atol=1e-4, rtol=0)
