"""Runs transformers' own model on the meta device, and notes what it attends over and caches."""

import contextlib
import importlib
import re
import sys
from unittest import mock

import torch
import transformers
from transformers.initialization import no_init_weights

TOKENS = 37  # a prime that no other axis is as long as
_STATES = "conv_states", "recurrent_states", "linear_cache", "conv1d_state", "rnn_state", "state", "compression_tails"
_MASKS = {
    "create_causal_mask": None,
    "create_sliding_window_causal_mask": "sliding_window",
    "create_chunked_causal_mask": "attention_chunk_size",
}


def trace(config):
    """Each attention call's facts, the elements a token that each layer of the cache holds, and the bytes of state."""
    calls, indexed = [], "indexed_attention" in (getattr(config, "layer_types", None) or ())

    def attend(module, q, key, value, attention_mask=None, scaling=None, **options):
        sparse = indexed and config.layer_types[module.layer_idx] == "indexed_attention"  # it makes its own mask
        calls.append(
            {
                "heads": q.shape[1],
                "kv": (key.shape[1], key.shape[3], value.shape[3]),
                "scale": scaling or q.shape[3] ** -0.5,
                "window": getattr(attention_mask, "window", None if sparse else "unknown"),
                "softcap": options.get("softcap"),
                "sinks": options.get("s_aux") is not None,
            }
        )
        return q.new_empty(1, q.shape[2], q.shape[1], value.shape[3]), None

    with torch.device("meta"), torch.no_grad(), contextlib.ExitStack() as patches:
        model = _build(config)
        for module in {sys.modules[type(part).__module__] for part in model.modules()}:
            for name, field in _MASKS.items():
                if hasattr(module, name):
                    patches.enter_context(mock.patch.object(module, name, _mask_maker(field)))
            if hasattr(module, "eager_attention_forward"):
                patches.enter_context(mock.patch.object(module, "eager_attention_forward", attend))
        output = model(input_ids=torch.zeros(1, TOKENS, dtype=torch.int64), use_cache=True)
    cache = output.get("past_key_values", output.get("cache_params"))
    layers = [vars(layer) for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ())]
    per_token = [sum(x.numel() // TOKENS for x in _tensors(layer) if TOKENS in x.shape) for layer in layers]
    for layer in layers:  # it has a key for each group, and for the unfinished one
        for name, tail in layer.get("compression_tails", {}).items():
            per_token.append(layer["compressed_states"][name].shape[2] / tail.shape[1])
    holders = [output, *layers, *map(vars, model.modules()), vars(cache) if cache is not None else {}]
    states = _tensors([holder.get(name) for holder in holders for name in _STATES])
    return calls, None if cache is None else per_token, sum(x.nbytes for x in states)


def _build(config):
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:  # the text decoder of a multimodal model
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        models = (each for name, each in vars(module).items() if re.search("(?<!PreTrained)Model$", name))
        kind = next(each for each in models if getattr(each, "config_class", None) is type(config))
    with no_init_weights():
        model = kind._from_config(config, attn_implementation="eager", dtype=torch.bfloat16)
    for part in model.modules():
        if re.search("Experts$", type(part).__name__):  # routing needs values, which meta tensors lack
            part.forward = lambda hidden, *_, **__: hidden
    return model.eval()


def _mask_maker(field):
    def make(config, *_, **__):
        mask = torch.zeros(1, 1, TOKENS, TOKENS, dtype=torch.bfloat16)
        mask.window = field and getattr(config, field)
        return mask

    return make


def _tensors(held):
    if isinstance(held, torch.Tensor):
        return [held]
    parts = held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors(part)]
