"""attn_implementation="kv_hal", over transformers' own caches."""

import copy

import pytest
import torch
import transformers
from transformers import masking_utils

import hal
import hal.hf
from hal._backend.uncached import UncachedPlan
from hal.hf import _attention
from hal_backends.cpu import _native
from tests.hf.tiny import DECODING, FAMILIES, SIZES, generated, on_kv_hal, padded, prompts_of, tiny_model

BATCH = padded(prompts_of(30, 5, 19))


@pytest.fixture(scope="module")
def pair():
    model = tiny_model("llama")
    return model, on_kv_hal(model)


@pytest.fixture
def runs(monkeypatch):
    """The AttentionSpec of each of our plans' runs."""
    seen, run = [], UncachedPlan.run
    monkeypatch.setattr(UncachedPlan, "run", lambda x, *a, **k: seen.append(x._plan.attention) or run(x, *a, **k))
    return seen


@pytest.mark.parametrize("family", [*FAMILIES, "llama4_text", "gemma4_text", "doge", "lfm2", "deepseek_v32"])
def test_generate_gives_its_usual_tokens(family, runs):
    model = tiny_model(family)
    ours = on_kv_hal(model)
    for batch in (BATCH, padded(prompts_of(20))):
        assert generated(ours, batch) == generated(model, batch)
    assert runs


@pytest.mark.parametrize("way", [*DECODING, "static"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_every_way_to_decode(family, way):
    model = tiny_model(family)
    batch, options = DECODING.get(way, lambda: (BATCH, {"cache_implementation": "static"}))()
    assert generated(on_kv_hal(model), batch, **options) == generated(model, batch, **options)


def test_plain_masks_are_never_built(runs, monkeypatch):
    model = on_kv_hal(tiny_model("gemma4_text"))
    monkeypatch.setattr(masking_utils, "eager_mask", None)
    generated(model, BATCH)
    assert {(each.key_ranges, each.mask) for each in runs} == {(True, False)}


def custom_masks():
    seen = (torch.rand(3, 1, 30, 30) < 0.5) | torch.eye(30, dtype=torch.bool)
    holes = torch.rand(3, 30) < 0.7
    holes[:, 0] = True
    return {
        "holes": {"attention_mask": holes.long()},
        "right padding": {"attention_mask": BATCH["attention_mask"].flip(1)},
        "packed": {"position_ids": torch.arange(30)[None] % 11, "use_cache": False},
        "additive": {"attention_mask": torch.where(seen, torch.randn(3, 4, 30, 30), torch.finfo(torch.float32).min)},
        "bidirectional": {"is_causal": False},
    }


@pytest.mark.parametrize("kind", list(custom_masks()))
def test_any_mask_is_honoured(pair, kind, monkeypatch):
    monkeypatch.setattr("hal.hf._attention.masks._MOST_CELLS_AT_ONCE", 700)
    inputs = custom_masks()[kind]
    right, ours = (model(BATCH["input_ids"], **inputs).logits for model in pair)
    torch.testing.assert_close(ours, right, atol=1e-4, rtol=0)


def test_a_mask_that_the_model_changes_in_place_is_honoured(pair):
    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][..., 1] = -1e30

    logits = []
    for model in pair:
        with model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True):
            logits.append(model(BATCH["input_ids"]).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_encoders(family, runs):
    sizes = {name: SIZES[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "initializer_range")}
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_attention_heads=4, num_hidden_layers=2, pad_token_id=0, local_attention=8
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for batch in ({name: each.flip(1) for name, each in BATCH.items()}, padded(prompts_of(20))):
        right, ours = (each(**batch).last_hidden_state for each in (model, on_kv_hal(model)))
        real = batch["attention_mask"].bool()
        torch.testing.assert_close(ours[real], right[real], atol=1e-4, rtol=0)
    assert len(runs) == 4


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_encoder_decoders(family, runs):
    sizes = {"vocab_size": 211, "d_model": 32, "d_kv": 8, "num_layers": 1, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, decoder_start_token_id=0, init_std=0.3)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    ours = transformers.AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), attn_implementation="kv_hal").eval()
    ours.load_state_dict(model.state_dict())
    inputs = {**BATCH, "decoder_input_ids": BATCH["input_ids"][:, -4:]}
    torch.testing.assert_close(ours(**inputs).logits, model(**inputs).logits, atol=1e-3, rtol=0)
    assert len(runs) == 3
    assert generated(ours, BATCH, num_beams=2) == generated(model, BATCH, num_beams=2)


def test_it_works_under_autocast_and_torch_compile(pair):
    model, ours = pair
    with torch.no_grad():
        right = model(**BATCH).logits[:, -1]
        torch.testing.assert_close(torch.compile(ours, backend="eager")(**BATCH).logits[:, -1], right)
        with torch.autocast("cpu"):
            assert (ours(**BATCH).logits[:, -1] - right).norm() < 0.1 * right.norm()


def test_what_it_cannot_do_is_refused(pair, monkeypatch):
    ours, ids = pair[1], BATCH["input_ids"]
    with pytest.raises(hal.UnsupportedError, match="no backward pass"):
        ours(ids, labels=ids).loss.backward()
    with pytest.raises(hal.UnsupportedError, match="no dropout"):
        on_kv_hal(tiny_model("llama", attention_dropout=0.1)).train()(ids)
    with pytest.raises(hal.UnsupportedError, match="attention weights"):
        ours(ids, output_attentions=True)
    with pytest.raises(hal.UnsupportedError, match="passes head_mask="):
        ours(ids, head_mask=torch.ones(4))
    with pytest.raises(hal.UnsupportedError, match="broadcasts to"):
        ours(ids, attention_mask=torch.ones(3, 1, 30, 7))
    module = transformers.models.llama.modeling_llama
    plain = module.eager_attention_forward
    monkeypatch.setattr(module, "eager_attention_forward", lambda m, q, *a, **k: plain(m, q.clamp(-30, 30), *a, **k))
    with pytest.raises(hal.UnsupportedError, match="does more than its arguments say"):
        on_kv_hal(tiny_model("llama"))(ids)


@pytest.mark.full
def test_real_models_in_pipelines(runs):
    def both(task, name, inputs, **options):
        for implementation in ("sdpa", "kv_hal"):
            settings = {"model_kwargs": {"attn_implementation": implementation}, "dtype": "float32"}
            pipeline = transformers.pipeline(task, name, **settings)
            yield pipeline(inputs, **options)
        if task == "text-generation":
            yield pipeline(inputs, past_key_values=hal.hf.PagedCache(pipeline.model), **options)

    right, *ours = both("text-generation", "distilbert/distilgpt2", "Once upon a", do_sample=False, max_new_tokens=8)
    assert ours == [right] * 2
    runs.clear()
    right, ours = both(
        "feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", "A cat sat.", return_tensors=True
    )
    torch.testing.assert_close(ours, right, atol=1e-4, rtol=0)
    assert len(runs) == 6


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.skipif(not _native.has_shortcut, reason="this torch lacks DLPack's exchange API")
def test_decode_steps_advance_their_plans(family, lengths, paged, monkeypatch):
    model = tiny_model(family, **{"sliding_window": 64} if family != "llama" else {})
    ours, batch, planned, update = on_kv_hal(model), padded(prompts_of(*lengths)), [], hal.BasePlan._move_to
    options = {"past_key_values": hal.hf.PagedCache(ours, memory="4MiB", block_size=64)} if paged else {}
    monkeypatch.setattr(hal.BasePlan, "_move_to", lambda x, step: planned.append(step.max_kv_len) or update(x, step))
    assert generated(ours, batch, **options) == generated(model, batch)
    assert max(planned) <= 10


def test_a_mask_that_is_still_in_use_keeps_its_plan(pair):
    module, q = pair[1].model.layers[0].self_attn, torch.randn(1, 4, 1, 16)
    attend, make_mask = transformers.AttentionInterface()["kv_hal"], transformers.AttentionMaskInterface()["kv_hal"]
    masks = {n: make_mask(batch_size=1, q_length=1, kv_length=n, q_offset=n - 1) for n in (5, 6)}
    for keys in (5, 6, 5):
        key = torch.randn(1, 2, keys, 16)
        right = torch.nn.functional.scaled_dot_product_attention(q, key, key, enable_gqa=True).transpose(1, 2)
        torch.testing.assert_close(attend(module, q, key, key, masks[keys], scaling=0.25)[0], right)


def test_a_scale_that_changes_in_place_between_steps_is_followed(pair):
    module, q, scale = pair[1].model.layers[0].self_attn, torch.randn(1, 4, 1, 16), torch.tensor(0.25)
    attend, make_mask = transformers.AttentionInterface()["kv_hal"], transformers.AttentionMaskInterface()["kv_hal"]
    for keys in (5, 6):
        key, mask = torch.randn(1, 2, keys, 16), make_mask(batch_size=1, q_length=1, kv_length=keys, q_offset=keys - 1)
        right = torch.nn.functional.scaled_dot_product_attention(q, key, key, scale=scale, enable_gqa=True)
        torch.testing.assert_close(attend(module, q, key, key, mask, scaling=scale)[0], right.transpose(1, 2))
        scale *= 2


def hide_a_key(_module, _args, options):
    options["attention_mask"][..., -2] = torch.finfo(torch.float32).min


UNLIKE = {
    "not at all": lambda module: None,
    "scale": lambda module: setattr(module, "scaling", 0.9),
    "mask": lambda module: module.register_forward_pre_hook(hide_a_key, with_kwargs=True),
    "positions": lambda module: module.register_forward_pre_hook(
        lambda _, args, options: (args, options | {"position_ids": options["position_ids"].clone()}), with_kwargs=True
    ),
}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("unlike", UNLIKE)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_layer_repeats_the_call_before_only_if_it_is_alike(family, unlike, paged, monkeypatch):
    types = {"layer_types": ["sliding_attention", "full_attention"] * 3} if family == "gemma2" else {}
    model = tiny_model(family, num_hidden_layers=6, **types)
    ours, batch, calls, attend = on_kv_hal(model), padded(prompts_of(12, 7)), [], _attention._attend
    model.set_attn_implementation("eager")
    if unlike == "scale":  # a cache refuses a change that it has not seen
        UNLIKE[unlike](ours.model.layers[2].self_attn)
    cache = {"past_key_values": hal.hf.PagedCache(ours, memory="4MiB")} if paged else {}
    for each in (model, ours):
        UNLIKE[unlike](each.model.layers[2].self_attn)
    monkeypatch.setattr(_attention, "_attend", lambda call, route: calls.append(call) or attend(call, route))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    found, right = ours.generate(**batch, **options, **cache), model.generate(**batch, **options)
    torch.testing.assert_close(found.logits, right.logits, atol=1e-4, rtol=0)
    assert unlike != "not at all" or len(calls) <= 6 + 3 * 3
