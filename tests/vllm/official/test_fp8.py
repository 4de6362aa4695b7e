"""fp8 caches, against transformers over a cache that rounds its rows in the same way."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.vllm.official.engines import MLA, assert_follows, generate, random_prompts, save_tiny, started


class RoundingCache(transformers.DynamicCache):
    def __init__(self, dtype, scales=(1.0, 1.0)):
        super().__init__()
        self.stored, self.scales = dtype, [torch.tensor(scale).view(-1, 1, 1) for scale in scales]

    def update(self, key, value, *rest):
        rounded = (
            (x / scale).to(self.stored).float() * scale for x, scale in zip((key, value), self.scales, strict=True)
        )
        return super().update(*rounded, *rest)


def add_scales(folder, strategy, k_scale, v_scale):
    """Calibrates the checkpoint as llm-compressor does."""
    config = json.loads((folder / "config.json").read_text())
    scheme = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True, "dynamic": False}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "config_groups": {},
        "kv_cache_scheme": scheme,
    }
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    for layer in range(config["num_hidden_layers"]):
        for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
            weights[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(("strategy", "scales"), [("tensor", ([0.3], [0.7])), ("attn_head", ([0.3, 1.7], [0.7, 0.1]))])
def test_a_checkpoints_scales(tmp_path, calls, strategy, scales):
    model = save_tiny(tmp_path, "llama")
    add_scales(tmp_path, strategy, *scales)
    with started(tmp_path, kv_cache_dtype="fp8") as llm:
        for result in generate(llm, random_prompts(20, 3)):
            assert_follows(model, result, past_key_values=RoundingCache(torch.float8_e4m3fn, scales))


def test_mla(tmp_path, calls):
    model = save_tiny(tmp_path, "deepseek_v2", **MLA)
    with started(tmp_path, kv_cache_dtype="fp8_e5m2") as llm:
        for result in generate(llm, random_prompts(20, 3)):
            assert_follows(model, result, past_key_values=RoundingCache(torch.float8_e5m2))
