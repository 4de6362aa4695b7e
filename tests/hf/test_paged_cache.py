import copy

import pytest
import torch

import hal
import hal.hf
from tests.hf.tiny import DECODING, FAMILIES, generated, on_kv_hal, own_logits, padded, prompts_of, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

BATCH = padded(prompts_of(30, 5, 19))
# Of the tiny Llama: 2 layers, K and V, 2 heads of 16, in float32.
BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def pair():
    model = tiny_model("llama")
    return model, on_kv_hal(model)


@pytest.mark.parametrize("family", [*FAMILIES, "llama4_text", "gemma4_text", "lfm2", "falcon_h1"])
def test_generate_gives_its_usual_tokens(family):
    model = tiny_model(family)
    ours = on_kv_hal(model)
    cache = hal.hf.PagedCache(ours, memory="1MiB", block_size=4)
    assert generated(ours, BATCH, past_key_values=cache) == generated(model, BATCH)
    cache.reset()
    assert cache.pool.stats().used_blocks == 0
    assert generated(ours, BATCH, past_key_values=cache, num_beams=2) == generated(model, BATCH, num_beams=2)


@pytest.mark.parametrize("way", DECODING)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_every_way_to_decode(family, way):
    model, (batch, options) = tiny_model(family), DECODING[way]()
    ours = on_kv_hal(model)
    cache = hal.hf.PagedCache(ours, block_size=4)
    assert generated(ours, batch, past_key_values=cache, **options) == generated(model, batch, **options)


def test_beams_share_their_prompt_and_padding_takes_no_room(pair):
    model, ours = pair
    batch, cache = padded(prompts_of(160, 16)), hal.hf.PagedCache(ours, memory=(10 + 1 + 2 * 4) * BLOCK_BYTES)
    assert generated(ours, batch, past_key_values=cache, num_beams=4) == generated(model, batch, num_beams=4)


def test_sequences_that_differ_only_in_a_later_layer_are_stored_apart(pair):
    batch, tokens = padded(prompts_of(20) * 2), []
    for model, options in zip(pair, ({}, {"past_key_values": hal.hf.PagedCache(pair[1])}), strict=True):
        signs = torch.tensor([1, -1]).view(2, 1, 1)
        with model.model.layers[0].mlp.register_forward_hook(lambda _, __, out, signs=signs: out * signs):
            tokens.append(generated(model, batch, **options))
    assert tokens[0] == tokens[1]
    assert tokens[0][0] != tokens[0][1]


def test_a_copy_shares_a_prompt_and_goes_on_alone(pair):
    (model, ours), (prompt,) = pair, prompts_of(32)
    cache = hal.hf.PagedCache(ours, memory=4 * BLOCK_BYTES)
    ours(torch.tensor([prompt]), past_key_values=cache)
    for question in range(4):
        batch = padded([[*prompt, question + 5]])
        assert generated(ours, batch, past_key_values=copy.deepcopy(cache)) == generated(model, batch)
    assert cache.get_seq_length() == 32


def test_a_second_turn_with_padding_in_the_middle(pair):
    model, ours = pair
    cache = hal.hf.PagedCache(ours)
    first = torch.tensor(generated(ours, BATCH, past_key_values=cache))
    turn = padded(prompts_of(2, 6, 4))
    batch = {
        "input_ids": torch.cat([first, turn["input_ids"]], 1),
        "attention_mask": torch.cat([BATCH["attention_mask"], torch.ones(3, 8).long(), turn["attention_mask"]], 1),
    }
    with pytest.raises(hal.HalError, match="attention_mask differs"):
        ours(first[:, -1:], past_key_values=cache)
    assert generated(ours, batch, past_key_values=cache) == generated(model, batch)


def test_a_quantised_cache_is_used_and_stays_close(pair):
    (model, ours), (prompt,) = pair, prompts_of(50)
    cache = hal.hf.PagedCache(ours, kv_dtype="int8")
    logits, right = ours(torch.tensor([prompt]), past_key_values=cache).logits[0], own_logits(model, prompt)
    assert 1e-3 < (logits - right).norm() / right.norm() < 0.05
    assert cache.pool.layers[0].key.dtype == torch.int8


def test_eviction_gives_the_engines_tokens(pair):
    prompts = prompts_of(200)
    tokens = generated(pair[1], padded(prompts), past_key_values=hal.hf.PagedCache(pair[1], evict_to_tokens=32))
    assert [tokens[0][200:]] == hal.hf.generate(pair[0], prompts, 8, evict_to_tokens=32)


def test_a_forward_pass_that_fails_changes_nothing(pair):
    (model, ours), (prompt,) = pair, prompts_of(20)
    ids, cache = torch.tensor([prompt]), hal.hf.PagedCache(ours)
    for part in (ids[:, :9], ids[:, 9:]):
        with ours.model.layers[0].mlp.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            ours(part, past_key_values=cache)
        torch.testing.assert_close(own_logits(ours, prompt), own_logits(model, prompt), atol=1e-4, rtol=0)
        logits = ours(part, past_key_values=cache).logits
    torch.testing.assert_close(logits[0], own_logits(model, prompt)[9:], atol=1e-4, rtol=0)


def test_a_model_is_proved_once_for_many_caches(pair):
    hal.hf.PagedCache(pair[1])
    with pair[1].register_forward_hook(lambda *_: 1 / 0):
        assert hal.hf.PagedCache(pair[1], memory="1MiB").pool.stats().used_blocks == 0


def test_what_it_cannot_do_is_refused(pair):
    (model, ours), ids = pair, BATCH["input_ids"]
    with pytest.raises(hal.HalError, match="set_attn_implementation"):
        model(ids, past_key_values=hal.hf.PagedCache(model))
    with pytest.raises(hal.HalError, match="the model that it was made for"):
        model(ids, past_key_values=hal.hf.PagedCache(ours))
    for inputs in ({"attention_mask": torch.zeros(3, 1, 30, 30)}, {"is_causal": False}):
        with pytest.raises(hal.UnsupportedError, match="this mask is another"):
            ours(ids, past_key_values=hal.hf.PagedCache(ours), **inputs)
    with pytest.raises(hal.UnsupportedError, match="finds no prefixes"):
        hal.hf.PagedCache(ours, prefix_caching=True)
    cache = hal.hf.PagedCache(ours, memory=2 * BLOCK_BYTES)
    with pytest.raises(hal.OutOfBlocksError):
        ours(ids, past_key_values=cache)
    ours(ids[:1], past_key_values=cache)
    with pytest.raises(hal.HalError, match="holds 1 sequences, not 3"):
        ours(ids[:, :1], past_key_values=cache)


def test_padding_inside_a_window_is_refused():
    ours = on_kv_hal(tiny_model("mistral"))
    holes = torch.ones(3, 30).long().index_fill(1, torch.tensor([12]), 0)
    with pytest.raises(hal.UnsupportedError, match="this mask is another"):
        ours(BATCH["input_ids"], attention_mask=holes, past_key_values=hal.hf.PagedCache(ours))
