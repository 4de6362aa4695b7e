"""Requests whose exports release 0.1.0 saved. Their numbers follow from their positions alone."""

import torch

import hal

PROMPT, STEPS = 40, 12
EXPORTS = {
    "windows": {"spec": {"dtype": "float32"}, "eviction": None},
    "scores": {"spec": {"dtype": "float32", "per_head": True}, "eviction": {"when": "manual"}},
    "evicted": {"spec": {"dtype": "int8", "per_head": True}, "eviction": {"when": "continual"}},
}


def pool(name):
    """A full layer, and one with a window."""
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, **EXPORTS[name]["spec"])
    return hal.KVCache([(spec, hal.AttentionSpec(num_heads=4, window=x)) for x in (None, 6)], "64KiB", "reference")


def policy(name):
    options = EXPORTS[name]["eviction"]
    return options and hal.Eviction(16, recent=4, queries=8, pool_width=3, **options)


def forward(cache, tokens):
    """Each layer's output, [layers, tokens, heads, head_dim]."""
    with cache.step({"a": list(tokens)}) as step:
        angles = (step.positions[:, None, None, None] + 1) ** 2 * torch.linspace(0.1, 1.7, 64).view(8, 8).double()
        q, key, value = (2 * angles[:, 0].sin()).float().split([4, 2, 2], 1)
        return torch.stack([step.attend(layer, q, key + layer, value - layer) for layer in range(2)])


def prefilled(name):
    cache = pool(name)
    cache.add("a", range(PROMPT), adapter="lora", salt="tenant", eviction=policy(name))
    forward(cache, range(PROMPT))
    return cache


def decoded(name, cache):
    """The outputs of the next steps. They depend on the keys that are kept, and so on the scores."""
    if name == "scores":
        cache.compress("a")
    return torch.cat([forward(cache, [PROMPT + index]) for index in range(STEPS)], 1)
