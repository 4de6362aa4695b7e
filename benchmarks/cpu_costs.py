"""What the cpu backend costs beside attention's inner loops, and how its time scales.

python benchmarks/cpu_costs.py
"""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import show, take_turns

import hal

CPU = hal.get_backend("cpu")
SPEC = hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16")
ATTENTION = hal.AttentionSpec(num_heads=32)


def rows(tokens: int, heads: int = 8) -> torch.Tensor:
    return torch.randn(tokens, heads, 128).bfloat16()


def filled(blocks: int) -> hal.LayerCache:
    layer = CPU.allocate(SPEC, blocks)
    for tensor in (layer.key, layer.value):
        tensor.copy_(torch.randn(tensor.shape[1:]))
    return layer


def decode_meta(seqs: int, length: int) -> hal.ForwardMeta:
    table = torch.randperm(seqs * length // 16).int().view(seqs, -1)
    return hal.ForwardMeta(table, torch.full((seqs,), length), torch.ones(seqs, dtype=torch.int32))


def decode(seqs: int, length: int, window: int | None = None) -> Callable[[], object]:
    """It goes round enough layers to read from memory, and not from the processor's caches."""
    meta, q = decode_meta(seqs, length), rows(seqs, 32)
    count = -(-65536 // (seqs * min(length, window or length)))
    layers = itertools.cycle([filled(meta.block_tables.numel()) for _ in range(count)])
    plan = CPU.plan(SPEC, hal.AttentionSpec(num_heads=32, window=window), meta)
    return lambda: plan.run(q, next(layers))


def small_call() -> None:
    q, key, value, slot, layer = rows(1, 32), rows(1), rows(1), torch.tensor([15]), filled(1)
    plan = CPU.plan(SPEC, ATTENTION, hal.ForwardMeta([[0]], [16], [1]))
    keys, values = layer.key.clone(), layer.value.clone()
    folded, new_key, new_value = q.view(1, 8, 4, 128), key[:, :, None], value[:, :, None]

    def ours() -> None:
        CPU.write(layer, key, value, slot)
        plan.run(q, layer)

    def theirs() -> None:
        keys.index_copy_(2, slot, new_key)
        values.index_copy_(2, slot, new_value)
        F.scaled_dot_product_attention(folded, keys, values)

    show(take_turns({"write + run": ours, "torch": theirs}, 21, 300), "16-token context", "write + run", "torch")


def uncached() -> None:
    """Attention with no paged cache: a batch for an encoder, and one short chat's decode."""
    spec, encoder = (
        hal.CacheSpec(num_kv_heads=12, head_dim=64, dtype="bfloat16"),
        hal.AttentionSpec(num_heads=12, causal=False),
    )
    q, key, value = torch.randn(3, 8 * 256, 12, 64).bfloat16()
    plan = CPU.plan_uncached(spec, encoder, hal.ForwardMeta.contiguous([256] * 8, [256] * 8))
    batched = [x.view(8, 256, 12, 64).transpose(1, 2) for x in (q, key, value)]
    calls = {"run": lambda: plan.run(q, key, value), "torch": lambda: F.scaled_dot_product_attention(*batched)}
    show(take_turns(calls, repeats=5), "No cache, 8 x 256 tokens", *calls)
    query, (keys, values) = rows(1, 32), torch.randn(2, 1, 8, 64, 128).bfloat16()
    chat, folded = (
        CPU.plan_uncached(SPEC, ATTENTION, hal.ForwardMeta.contiguous([64], [1]), length=64),
        query.view(1, 8, 4, 128),
    )
    calls = {
        "run": lambda: chat.run(query, keys, values),
        "torch": lambda: F.scaled_dot_product_attention(folded, keys, values),
    }
    show(take_turns(calls, 21, 300), "A contiguous cache of 64 tokens", *calls)


def planning() -> None:
    meta = decode_meta(256, 1024)
    parts = meta.block_tables, meta.kv_lens, meta.q_lens
    calls = {"plan": lambda: CPU.plan(SPEC, ATTENTION, hal.ForwardMeta(*parts)), "run": decode(256, 1024)}
    show(take_turns(calls, repeats=30), "256 x 1,024", "plan", "run")
    show(take_turns(calls), "The same, with the processor's caches cold", "plan", "run")
    plan, ids, offsets = CPU.plan(SPEC, ATTENTION, meta), meta.block_tables.flatten(), torch.arange(257) * 64
    updates = {
        "ragged": lambda: plan.update(hal.ForwardMeta.ragged(ids, offsets, *parts[1:])),
        "dense": lambda: plan.update(hal.ForwardMeta(*parts)),
    }
    show(take_turns(updates, repeats=30), "Updating that plan", *updates)


def large_write(tokens: int = 32768) -> None:
    layer, key, value = filled(tokens // 16), rows(tokens), rows(tokens)
    slots = (torch.randperm(tokens // 16)[:, None] * 16 + torch.arange(16)).flatten()
    calls = {
        "copy": lambda: (layer.key.view(key.shape).copy_(key), layer.value.view(key.shape).copy_(value)),
        "write": lambda: CPU.write(layer, key, value, slots),
    }
    show(take_turns(calls), f"Writing {tokens:,} tokens", "copy", "write")


def scaling() -> None:
    calls = {"32,768 tokens": decode(4, 32768, 1024), "2,048 tokens": decode(4, 2048, 1024)}
    show(take_turns(calls, repeats=16), "A window of 1,024", *calls)
    del calls
    calls = {"40,960 tokens": decode(1, 40960), "4,096 tokens": decode(1, 4096)}
    show(take_turns(calls, repeats=16), "Ten times the context", *calls)


if __name__ == "__main__":
    for measure in (small_call, uncached, planning, large_write, scaling):
        measure()
