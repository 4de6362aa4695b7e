"""Quantised caches: a checkpoint's scales, and the measured error."""

import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hal
import hal.hf
from tests.hf.tiny import own_logits, prompts_of, tiny_model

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


def test_a_large_error_is_reported_with_a_remedy_that_works():
    model = with_large_values()
    with pytest.warns(UserWarning, match=r"float8_e4m3fn.* error of \d+%.*Use kv_dtype='int8'") as said:
        hal.hf.Engine(model, kv_dtype="float8_e4m3fn")
    assert said[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        ours, right = logits_with(model, kv_dtype="int8"), own_logits(model, PROMPT)
    assert (ours - right).norm() < 0.05 * right.norm()


def test_one_large_key_channel_is_reported():
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    model.model.layers[0].self_attn.k_proj.bias.data[15::16] = 400
    with pytest.warns(UserWarning, match=r"int8.* error of \d\d+%.*rop kv_dtype"):
        hal.hf.Engine(model, kv_dtype="int8")
