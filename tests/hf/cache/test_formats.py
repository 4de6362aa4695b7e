"""Quantised caches: a checkpoint's scales, and the measured error."""

import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hal
import hal.hf
from tests.hf.tiny import on_kv_hal, own_logits, prompts_of, tiny_model

(PROMPT,) = prompts_of(50)
LARGE = 2048.0


def logits_with(model, **options):
    engine = hal.hf.Engine(model, memory="1MiB", **options)
    engine.cache.add(0, PROMPT)
    return engine.forward({0: PROMPT}, every_token=True)


def with_large_values():
    """The same function as the plain model, with values beyond fp8's range in layer 1."""
    model = tiny_model("llama", initializer_range=0.05)
    model.model.layers[1].self_attn.v_proj.weight.data *= LARGE
    model.model.layers[1].self_attn.o_proj.weight.data /= LARGE
    return model


@pytest.mark.filterwarnings("ignore:With a cache in")
@pytest.mark.parametrize("spelling", ["v_scale", "v_proj.v_scale", "attn.v_scale", "v_proj.output_scale", "loaded"])
def test_a_checkpoints_scales_are_used(tmp_path, spelling):
    model, scale = with_large_values(), torch.tensor(LARGE)
    if spelling == "loaded":
        model.model.layers[1].self_attn.register_buffer("v_scale", scale)
    else:
        model.save_pretrained(tmp_path)
        weights = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
        (tmp_path / "model.safetensors").unlink()
        weights[f"model.layers.1.self_attn.{spelling}"] = scale
        save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    plain = logits_with(tiny_model("llama", initializer_range=0.05), kv_dtype="float8_e4m3fn")
    torch.testing.assert_close(logits_with(model, kv_dtype="float8_e4m3fn"), plain, atol=1e-5, rtol=0)


def test_scales_are_found_in_a_sharded_checkpoint_and_checked(tmp_path):
    model = with_large_values()
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.register_buffer("k_scale", torch.tensor([0.5, 0.25]))
        layer.self_attn.register_buffer("v_scale", torch.tensor(LARGE**index))
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    layers = hal.hf.Engine(loaded, memory="1MiB", kv_dtype="float8_e4m3fn").cache.layers
    assert [(float(layer.k_scale), float(layer.v_scale)) for layer in layers] == [(0.5, 1.0), (0.5, LARGE)]
    model.model.layers[0].self_attn.v_scale.zero_()
    with pytest.raises(hal.HalError, match=r"layers\.0\.self_attn\.v_scale' must be a positive"):
        hal.hf.Engine(model, kv_dtype="float8_e4m3fn")


def save_with_scale(folder, scale, weights=1.0, **options):
    model = tiny_model("llama", initializer_range=0.05)
    model.model.embed_tokens.weight.data *= weights
    model.model.layers[1].self_attn.register_buffer("v_scale", torch.tensor(scale))
    model.save_pretrained(folder, **options)


def found_scale(model, **options):
    layer = hal.hf.Engine(model, memory="1MiB", kv_dtype="float8_e4m3fn", **options).cache.layers[1]
    return float(layer.v_scale) if layer.spec.scale_kind == "layer" else layer.spec.scale_kind


@pytest.mark.filterwarnings("ignore:With a cache in")
def test_a_subfolder_or_variant_never_gets_the_scales_of_other_weights(tmp_path):
    save_with_scale(tmp_path, 2.0)
    save_with_scale(tmp_path / "deep", 3.0, weights=1.5)
    save_with_scale(tmp_path, 4.0, weights=2.0, variant="big", max_shard_size="100KB")
    ways = {}, {"subfolder": "deep"}, {"variant": "big"}
    models = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **way) for way in ways]
    assert list(map(found_scale, models)) == [2, "token", "token"]
    models[1].name_or_path = str(tmp_path / "deep")
    models[2].name_or_path = str(tmp_path / "model.safetensors.index.big.json")
    assert list(map(found_scale, models)) == [2, 3, 4]
    models[0].model.norm.weight.data[-1] += 1
    assert found_scale(models[0]) == "token"
    with pytest.raises(hal.HalError, match="hold other weights"):
        found_scale(models[0], kv_scales="layer")


@pytest.mark.filterwarnings("ignore:With a cache in")
def test_scales_are_found_in_the_hubs_cache_and_are_not_guessed_elsewhere(tmp_path, monkeypatch):
    repository, revision = tmp_path / "models--some--model", "a" * 40
    save_with_scale(repository / "snapshots" / revision, 2.0)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "some/model", revision=revision, cache_dir=tmp_path, local_files_only=True
    )
    assert found_scale(model) == "token"
    with pytest.raises(hal.HalError, match="no safetensors files"):
        found_scale(model, kv_scales="layer")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert found_scale(model) == 2


def test_a_checkpoints_scales_leave_room_for_rotated_rows():
    model = tiny_model("llama", initializer_range=0.05, attention_bias=True, head_dim=64)
    for layer in model.model.layers:
        layer.self_attn.v_proj.bias.data = 3 * torch.randn(128, generator=torch.Generator().manual_seed(0)).sign()
    for layer, seen in zip(model.model.layers, model(torch.tensor([PROMPT])).past_key_values.layers, strict=True):
        layer.self_attn.register_buffer("k_scale", seen.keys.detach().abs().max() / 448)
        layer.self_attn.register_buffer("v_scale", seen.values.detach().abs().max() / 448)
    ours, right = logits_with(model, kv_dtype="float8_e4m3fn", rotate=True), own_logits(model, PROMPT)
    assert (ours - right).norm() < 0.03 * right.norm()


@pytest.mark.filterwarnings("ignore:With a cache in")
@pytest.mark.parametrize(("declared", "scales"), [("FP8", [2, 2]), ("NVFP4", [12, 2])])
def test_scales_that_were_calibrated_for_nvfp4_are_widened_for_fp8(declared, scales):
    model = tiny_model("llama", kv_cache_quant_algo=declared)
    model.model.layers[1].self_attn.register_buffer("v_scale", torch.tensor(2.0))
    engines = (hal.hf.Engine(model, memory="1MiB", kv_dtype=name) for name in ("fp8", "nvfp4"))
    assert [float(engine.cache.layers[1].v_scale) for engine in engines] == scales


@pytest.mark.filterwarnings("ignore:With a cache in")
@pytest.mark.parametrize(
    ("family", "options", "most"),
    [
        ("llama", {"kv_dtype": "nvfp4", "rotate": True}, 0.1),
        ("llama", {"kv_dtype": "mxfp4", "evict_to_tokens": 64}, 0.15),
        ("llama", {"value_dtype": "nvfp4"}, 0.1),
        ("deepseek_v3", {"kv_dtype": "fp8_ds_mla"}, 0.05),
        ("deepseek_v32", {"kv_dtype": "fp8_ds_mla"}, 0.05),
    ],
)
def test_a_model_runs_on_a_format_with_groups(family, options, most):
    sizes = {"head_dim": 32} if family == "llama" else {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    model = tiny_model(family, initializer_range=0.03, **sizes, **{"index_head_dim": 128} if "v32" in family else {})
    ours, right = logits_with(model, **options), own_logits(model, PROMPT)
    assert 1e-4 < ((ours - right).norm(dim=1) / right.norm(dim=1)).median() < most


def test_a_format_that_does_not_fit_the_model_is_refused():
    with pytest.raises(hal.HalError, match="fp8_ds_mla is only for MLA"):
        hal.hf.Engine(tiny_model("llama"), kv_dtype="fp8_ds_mla")


@pytest.mark.filterwarnings("ignore:With a cache in")
def test_only_a_quantised_side_takes_a_checkpoints_scale():
    model = with_large_values()
    model.model.layers[1].self_attn.register_buffer("kv_scale", torch.tensor(LARGE))
    layer = hal.hf.Engine(model, memory="1MiB", value_dtype="float8_e4m3fnuz", backend="reference").cache.layers[1]
    assert (layer.key.dtype, layer.k_scale, float(layer.v_scale)) == (torch.float32, None, 2 * LARGE)


@pytest.mark.filterwarnings("ignore:With a cache in", "ignore:`past_key_values` is deprecated")
def test_values_take_their_own_dtype_and_rows_can_be_rotated():
    model = on_kv_hal(tiny_model("llama", initializer_range=0.05))
    options = {"kv_dtype": "int8", "value_dtype": "int4", "rotate": True, "backend": "reference"}
    cache = hal.hf.PagedCache(model, **options)
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=3, past_key_values=cache)[0, -3:].tolist()
    spec = cache.pool.layers[0].spec
    assert (spec.dtype, spec.value_dtype, spec.rotate) == ("int8", "int4", True)
    assert hal.hf.generate(model, [PROMPT], 3, **options) == [tokens]
    with pytest.raises(hal.UnsupportedError, match="int4 with 'layer' scales"):
        hal.hf.generate(model, [PROMPT], 3, value_dtype="int4", kv_scales="layer")
    with pytest.raises(hal.HalError, match="rotate must be True or False"):
        hal.hf.generate(model, [PROMPT], 3, rotate="yes")
    with pytest.raises(hal.UnsupportedError, match="Drop value_dtype"):
        hal.hf.Engine(tiny_model("deepseek_v3"), value_dtype="int8")


@pytest.mark.filterwarnings("ignore:With a cache in")
def test_a_store_keeps_formats_apart_and_a_snapshot_converts_between_them(tmp_path):
    model = tiny_model("llama", initializer_range=0.05)
    options = {"memory": "1MiB", "backend": "reference", "prefix_store": tmp_path, "kv_dtype": "int8"}
    formats = {}, {"rotate": True}, {"value_dtype": "float8_e4m3fn"}, {"rotate": True}
    engines = [hal.hf.Engine(model, **options, **each) for each in formats]
    hits = []
    for engine in engines:
        hits.append(engine.cache.add("a", PROMPT))
        engine.forward({"a": PROMPT[hits[-1] : -1]})
        engine.cache.flush()
    assert hits == [0, 0, 0, 48]
    engines[0].cache.import_sequence("b", engines[1].cache.export_sequence("a"))
    own, imported = engines[0].forward({"a": PROMPT[-1:], "b": PROMPT[-1:]})
    assert (own - imported).norm() < 0.02 * own.norm()


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_rotation_alone_changes_no_logit(family):
    model = tiny_model(family)
    rotated = logits_with(model, rotate=True, backend="reference")
    torch.testing.assert_close(rotated, own_logits(model, PROMPT), atol=1e-4, rtol=0)


def test_a_large_error_is_reported_with_a_remedy_that_works():
    model = with_large_values()
    with pytest.warns(UserWarning, match=r"float8_e4m3fn.* error of \d+%.*Use kv_dtype='int8'") as said:
        hal.hf.Engine(model, kv_dtype="float8_e4m3fn")
    assert said[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        ours, right = logits_with(model, kv_dtype="int8"), own_logits(model, PROMPT)
    assert (ours - right).norm() < 0.05 * right.norm()


def test_the_remedy_names_only_the_options_that_were_given():
    with pytest.warns(UserWarning, match=r"[Dd]rop value_dtype( to |\.)"):
        hal.hf.Engine(with_large_values(), value_dtype="float8_e4m3fn")


def test_one_large_key_channel_is_reported():
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    model.model.layers[0].self_attn.k_proj.bias.data[15::16] = 400
    with pytest.warns(UserWarning, match=r"int8.* error of \d\d+%.*rop kv_dtype"):
        hal.hf.Engine(model, kv_dtype="int8")
