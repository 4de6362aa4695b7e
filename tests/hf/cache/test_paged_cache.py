import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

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


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_second_turn_with_padding_in_the_middle(family):
    model = tiny_model(family)
    ours = on_kv_hal(model)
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
    with pytest.raises(hal.UnsupportedError, match="finds no prefixes"):
        hal.hf.PagedCache(ours, prefix_caching=True)
    cache = hal.hf.PagedCache(ours, memory=2 * BLOCK_BYTES)
    with pytest.raises(hal.OutOfBlocksError):
        ours(ids, past_key_values=cache)
    ours(ids[:1], past_key_values=cache)
    with pytest.raises(hal.HalError, match="holds 1 sequences, not 3"):
        ours(ids[:, :1], past_key_values=cache)


def close(ours, right):
    torch.testing.assert_close(ours, right, atol=2e-4, rtol=0)


def test_its_methods_have_the_arguments_of_transformers():
    for name, method in vars(hal.hf.PagedCache).items():
        is_too_new = name == "update_compressed_states" and not hasattr(transformers.Cache, name)
        if inspect.isfunction(method) and not name.startswith("_") and not is_too_new:
            ours, theirs = (inspect.signature(each).parameters for each in (method, getattr(transformers.Cache, name)))
            assert list(ours) == list(theirs) or (name, list(theirs)) == ("activate_past_recording", ["self"])


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gpt_oss"])
def test_any_mask_is_honoured_in_any_step(family):
    model = tiny_model(family)
    ours, ids = on_kv_hal(model), BATCH["input_ids"]
    caches = transformers.DynamicCache(), hal.hf.PagedCache(ours, block_size=4, max_truncate=30)
    holes = torch.ones(3, 30).long().index_fill(1, torch.tensor([3, 20]), 0)
    steps = [
        (0, 9, {"is_causal": False}),
        (9, 15, {"attention_mask": torch.randn(3, 4, 6, 15)}),
        (15, 22, {"attention_mask": holes[:, :22]}),
        (22, 23, {"attention_mask": holes[:, :23]}),
    ]
    for begin, end, inputs in steps:
        right, found = (
            each(ids[:, begin:end], past_key_values=cache, **inputs).logits[:, holes[0, begin:end].bool()]
            for each, cache in zip((model, ours), caches, strict=True)
        )
        close(found, right)


def test_a_mask_that_shows_dropped_keys_is_refused():
    ours, ids = on_kv_hal(tiny_model("mistral")), BATCH["input_ids"]
    ours(ids, past_key_values=(cache := hal.hf.PagedCache(ours, block_size=4)))
    with pytest.raises(hal.UnsupportedError, match="behind a window"):
        ours(ids[:, :1], attention_mask=torch.zeros(3, 1, 1, 31), past_key_values=cache)
    assert cache.get_seq_length() == 30


@pytest.fixture(scope="module")
def with_images():
    torch.manual_seed(0)
    text = tiny_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=210
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    return model, on_kv_hal(model)


def test_the_tokens_of_an_image_see_each_other_in_every_turn(with_images):
    (model, ours), ids = with_images, torch.tensor(prompts_of(70))
    ids[:, 3:7] = ids[:, 60:64] = 210
    pixels, kinds = torch.randn(2, 1, 3, 16, 16), ids.eq(210).long()

    def turns(model, cache):
        model(ids[:, :50], pixel_values=pixels[0], token_type_ids=kinds[:, :50], past_key_values=cache)
        return model(ids[:, 50:], pixel_values=pixels[1], token_type_ids=kinds, past_key_values=cache).logits

    right = turns(model, transformers.DynamicCache())
    close(turns(ours, hal.hf.PagedCache(ours, block_size=4)), right)
    close(turns(ours, hal.hf.PagedCache(ours, evict_to_tokens=80)), right)
    batch = {"input_ids": ids[:, :20], "pixel_values": pixels[0], "token_type_ids": kinds[:, :20], "num_beams": 2}
    assert generated(ours, batch, past_key_values=hal.hf.PagedCache(ours)) == generated(model, batch)


def test_a_mask_over_evicted_keys(pair):
    ours, ids = pair[1], torch.tensor(prompts_of(110))
    ours(ids[:, :100], past_key_values=(cache := hal.hf.PagedCache(ours, evict_to_tokens=24, block_size=4)))
    causal = torch.full((1, 1, 10, 110), -torch.inf).triu(101)
    right = ours(ids[:, 100:], past_key_values=copy.deepcopy(cache)).logits
    close(ours(ids[:, 100:], attention_mask=causal, past_key_values=copy.deepcopy(cache)).logits, right)
    with pytest.raises(hal.UnsupportedError, match="Eviction has reordered"):
        ours(ids[:, 100:], attention_mask=causal.index_fill(3, torch.tensor([5]), -1e9), past_key_values=cache)


SEEN = []


def by_position(layer, scores, positions, slots):
    SEEN.append(positions)
    return positions.float()


def entries(cache):
    """How many entries a head holds on average, in the sequence that has the most."""
    pool = cache.pool
    return max(sum(pool.slots(each, layer).ge(0).sum() for layer in (0, 1)) / 4 for each in pool.requests)


@pytest.mark.parametrize("when", ["prompt", "continual"])
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 50}, {"prefill_chunk_size": 7}, {"num_beams": 2}])
def test_the_budget_holds_over_chunks_and_turns(pair, when, options):
    ours, batch = pair[1], padded(prompts_of(120, 60))
    cache = hal.hf.PagedCache(ours, evict_to_tokens=hal.Eviction(32, when=when))
    for _ in range(1 if "num_beams" in options else 3):
        ids = torch.tensor(generated(ours, batch, past_key_values=cache, **options))
        assert 16 <= entries(cache) <= 32 + 8
        ids = torch.cat([ids, torch.tensor(prompts_of(45, 45))], 1)
        batch = {"input_ids": ids, "attention_mask": ids.cummax(1).values.ne(0).long()}


@pytest.mark.parametrize("lengths", [(121,), (121, 60)])
def test_chunks_change_no_eviction_unless_the_prompt_does_not_fit(pair, lengths):
    ours, batch = pair[1], padded(prompts_of(*lengths))
    whole, chunked = (hal.hf.PagedCache(ours, evict_to_tokens=32) for _ in range(2))
    right = generated(ours, batch, past_key_values=whole)
    assert generated(ours, batch, past_key_values=chunked, prefill_chunk_size=20) == right
    small = hal.hf.PagedCache(ours, evict_to_tokens=32, memory=len(lengths) * 6 * BLOCK_BYTES)
    with pytest.raises(hal.OutOfBlocksError):
        generated(ours, batch, past_key_values=small)
    generated(ours, batch, past_key_values=small, prefill_chunk_size=20)
    assert entries(small) <= 32 + 8


def test_beams_share_what_an_eviction_has_left(pair):
    used = []
    for beams in (1, 4):
        cache = hal.hf.PagedCache(pair[1], evict_to_tokens=128)
        generated(pair[1], padded(prompts_of(200)), past_key_values=cache, num_beams=beams)
        used.append(cache.pool.stats().used_blocks)
    assert used[0] >= 4 * 128 // 16 and used[1] <= used[0] + 3 * 4  # one more block for each beam and head


@pytest.mark.parametrize("saved", [False, True])
def test_generated_tokens_score_no_keys_and_keep_their_positions(pair, saved):
    ours, ids = pair[1], torch.tensor(prompts_of(150))
    cache = hal.hf.PagedCache(ours, evict_to_tokens=hal.Eviction(48, scorer=by_position), block_size=4)
    ours(ids[:, :100], past_key_values=cache)
    for at in range(100, 110):
        ours(ids[:, at : at + 1], past_key_values=cache)
    before = cache.pool.export_sequence(*cache.pool.requests).rows[0]
    twin = pickle.loads(pickle.dumps(cache)) if saved else copy.deepcopy(cache)
    for part in (ids[:, 110:111], ids[:, 111:]):
        ours(part, past_key_values=twin)
    assert [each[each >= 0].sort().values.tolist() for each in SEEN[-1]] == [list(range(52, 150))] * 2
    ours(ids[:, 110:111], past_key_values=cache)
    after = cache.pool.export_sequence(*cache.pool.requests[:1]).rows[0]
    assert after["scores"].view(2, -1)[:, :-1].equal(before["scores"].view(2, -1))


def test_a_later_turn_is_scored_as_a_prompt(pair):
    ours, ids = pair[1], torch.tensor(prompts_of(140))
    whole, in_turns = (hal.hf.PagedCache(ours, evict_to_tokens=hal.Eviction(64, queries=8)) for _ in range(2))
    ours(ids[:, :1], past_key_values=in_turns)
    kept = []
    for cache in (whole, in_turns):
        ours(ids[:, cache.get_seq_length() : 139], past_key_values=cache)
        kept.append([layer.lengths for layer in cache.pool.export_sequence(*cache.pool.requests).layers])
    assert kept[0] == kept[1]


@pytest.mark.parametrize("when", ["prompt", "continual"])
@pytest.mark.parametrize("way", ["prompt lookup", "assisted"])
def test_drafts_beside_eviction(pair, way, when):
    (model, ours), (batch, options) = pair, DECODING[way]()
    roomy, tight = (hal.hf.PagedCache(ours, evict_to_tokens=hal.Eviction(each, when=when)) for each in (500, 16))
    assert generated(ours, batch, past_key_values=roomy, **options) == generated(model, batch, **options)
    (tokens,) = generated(ours, batch, past_key_values=tight, **options)
    assert tight.pool.length(*tight.pool.requests) == len(tokens) - 1
    assert entries(tight) <= 16 + 8


@pytest.mark.parametrize("eviction", [None, hal.Eviction(32, when="continual")])
def test_drafts_may_begin_in_a_later_turn(eviction):
    ours, ids = on_kv_hal(tiny_model("gemma3_text")), torch.tensor(prompts_of(80))
    ours(ids[:, :50], past_key_values=(cache := hal.hf.PagedCache(ours, block_size=4, evict_to_tokens=eviction)))
    twin = copy.deepcopy(cache)
    right = ours(ids[:, 50:53], past_key_values=twin).logits
    with pytest.raises(hal.UnsupportedError, match="max_truncate=256"):
        cache.activate_past_recording()
    twin.reset()
    cache.activate_past_recording()
    ours(ids[:, 20:50], past_key_values=cache)
    cache.crop(-30)
    close(ours(ids[:, 50:53], past_key_values=cache).logits, right)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_it_works_under_autocast(family):
    model, ids = tiny_model(family), BATCH["input_ids"][:1]
    ours = on_kv_hal(model)
    with torch.autocast("cpu"):
        ours(ids[:, :20], past_key_values=(cache := hal.hf.PagedCache(ours)))
        logits = ours(ids[:, 20:], past_key_values=cache).logits
    right = model(ids).logits[:, 20:]
    assert (logits - right).norm() < 0.1 * right.norm()


def test_it_works_under_torch_compile(pair):
    ours = on_kv_hal(pair[0])
    ours.forward = torch.compile(ours.forward, backend="eager")
    assert generated(ours, BATCH, past_key_values=hal.hf.PagedCache(ours)) == generated(pair[0], BATCH)


def test_copies_run_in_threads_even_after_one_has_failed(pair):
    (model, ours), (prompt,) = pair, prompts_of(60)
    ours(torch.tensor([prompt[:40]]), past_key_values=(cache := hal.hf.PagedCache(ours)))
    batches, failed = [padded([prompt[:end]]) for end in range(45, 60, 2)], copy.deepcopy(cache)
    with ThreadPoolExecutor(1) as other, ThreadPoolExecutor(4) as threads:
        with ours.model.layers[0].mlp.register_forward_hook(lambda *_: 1 / 0):
            failure = other.submit(generated, ours, batches[0], past_key_values=failed)
            assert isinstance(failure.exception(), ZeroDivisionError)
        replies = threads.map(lambda batch: generated(ours, batch, past_key_values=copy.deepcopy(cache)), batches)
        assert list(replies) == [generated(model, batch) for batch in batches]
    assert generated(ours, batches[0], past_key_values=failed) == generated(model, batches[0])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"evict_to_tokens": 16, "block_size": 4}),
        ("llama", {"kv_dtype": "int8", "memory": "1MiB", "capacity": hal.Capacity(seqs=8, tokens=99, kv_len=99)}),
        *((family, {"block_size": 4}) for family in ("gemma4_text", "deepseek_v3", "llama4_text", "falcon_h1")),
    ],
)
def test_a_saved_cache_goes_on_as_the_original_does(family, options):
    ours, file = on_kv_hal(tiny_model(family)), io.BytesIO()
    cache = hal.hf.PagedCache(ours, **options)
    with torch.no_grad():
        ours(**{name: each[:, :24] for name, each in BATCH.items()}, past_key_values=cache)
    torch.save(cache, file)
    loaded = copy.deepcopy(pickle.loads(pickle.dumps(torch.load(io.BytesIO(file.getvalue()), weights_only=False))))
    again = on_kv_hal(tiny_model(family))
    assert generated(again, BATCH, past_key_values=loaded) == generated(ours, BATCH, past_key_values=cache)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[0].mlp.up_proj.weight.data[0, :1].add_(1),
        lambda model: model.rotary_emb.inv_freq.div_(4),
        lambda model: setattr(model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
        lambda model: model.embed_tokens.register_forward_hook(lambda _, __, output: output * 3),
    ],
)
def test_a_saved_cache_serves_no_other_model(pair, change, monkeypatch):
    ours, ids = on_kv_hal(pair[0]), BATCH["input_ids"]
    ours(ids, past_key_values=(cache := hal.hf.PagedCache(ours)))
    saved = pickle.dumps(cache)
    assert b"hal.hf._" not in saved and b"hal._" not in saved
    change(ours.model)
    monkeypatch.setattr(hal, "__version__", "9.0.0")
    with pytest.raises(hal.HalError, match="keys of another model"):
        ours(ids, past_key_values=pickle.loads(saved))


def test_a_cache_that_was_saved_in_version_1_still_opens(pair):
    """The file is never regenerated. It holds the first 27 columns of the last two prompts."""
    cache = torch.load(Path(__file__).with_name("paged-cache-1.pt"), weights_only=False)
    batch = {name: each[1:] for name, each in BATCH.items()}
    assert cache.get_seq_length() == 27
    assert generated(pair[1], batch, past_key_values=cache) == generated(pair[0], batch)
