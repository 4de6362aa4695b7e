"""Models whose engines saved a request each, before a model's name covered its buffers, classes and code.

To make the files again, run this with that release installed: python -m tests.transfer.saved.engines WAY...
"""

import sys
from pathlib import Path

import torch

import hal.hf
from tests.hf.tiny import prompts_of, tiny_model

(PROMPT,) = prompts_of(20)
WAYS = "plain", "bfloat16", "float16", "int4", "steered", "stretched", "window"
SPARSE_WAYS = "deepseek_v32", "qwen4_text"
"""These are from the last release in which every indexer's keys were a token field."""


def model_for(way):
    """Its weights follow from their places alone, so that they do not depend on torch's generator."""
    if way in SPARSE_WAYS:
        model = tiny_model(way)
    else:
        model = tiny_model("mistral" if way == "window" else "llama", num_key_value_heads=1)
    for index, weight in enumerate(model.parameters()):
        places = torch.arange(weight.numel()) + 1000 * index
        weight.data = ((places * places * 7919 % 1009 - 504) / 1024).view_as(weight)
    if way == "steered":
        model.model.layers[0].register_forward_hook(lambda module, inputs, output: output.roll(1, -1))
    if way == "stretched":
        model.model.rotary_emb.inv_freq /= 4
    return model.to(getattr(torch, way)) if way.endswith("float16") else model


def file_of(way):
    return Path(__file__).with_name(f"engine-{way}.safetensors")


if __name__ == "__main__":
    for way in sys.argv[1:]:
        engine = hal.hf.Engine(model_for(way), memory="1MiB", kv_dtype="int4" if way == "int4" else None)
        engine.cache.add("a", PROMPT)
        engine.forward({"a": PROMPT})
        engine.cache.export_sequence("a").save(file_of(way))
