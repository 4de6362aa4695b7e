"""fp8 caches. The oracle is transformers, over a cache that loses the same bits."""

import functools
import json

import torch
import transformers
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

from tests.sglang.official.engines import MLA, assert_follows, chunks_and_a_hit, in_engine, save_tiny

# float32's own rounding now and then tips a number into the next fp8 code. A wrong scale moves them all.
TOLERANCE = 1e-2


class Quantised(transformers.DynamicCache):
    def __init__(self, dtype, scales):
        super().__init__()
        self._round = lambda rows, layer: (rows / scales[layer]).to(dtype).float() * scales[layer]

    def update(self, key, value, layer, *rest):
        return super().update(self._round(key, layer), self._round(value, layer), layer, *rest)


def test_scales_from_a_file(tmp_path):
    model, scales = save_tiny(tmp_path, "llama"), [0.3, 0.07]
    cache = {"dtype": "float8_e4m3fn", "scaling_factor": {0: dict(enumerate(scales))}}
    (tmp_path / "scales.json").write_text(json.dumps({"model_type": "llama", "kv_cache": cache}))
    options = {"kv_cache_dtype": "fp8_e4m3", "quantization_param_path": str(tmp_path / "scales.json")}
    results = in_engine(tmp_path, chunks_and_a_hit, **options)
    assert_follows(model, results, TOLERANCE, cache=functools.partial(Quantised, torch.float8_e4m3fn, scales))


def test_mla_with_a_scale(tmp_path, monkeypatch):
    build = DeepseekV2AttentionMLA.__init__

    @functools.wraps(build)
    def calibrated(attention, *args, **kwargs):
        build(attention, *args, **kwargs)
        attention.attn_mqa.k_scale = torch.tensor(0.3)  # where SGLang loads a checkpoint's

    monkeypatch.setattr(DeepseekV2AttentionMLA, "__init__", calibrated)
    model = save_tiny(tmp_path, "deepseek_v2", **MLA)
    results = in_engine(tmp_path, chunks_and_a_hit, kv_cache_dtype="fp8_e5m2", page_size=16)
    assert_follows(model, results, TOLERANCE, cache=functools.partial(Quantised, torch.float8_e5m2, [0.3, 0.3]))
