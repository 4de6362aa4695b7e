"""What the cpu backend costs beside attention's inner loops, and how its time scales.

python benchmarks/cpu_costs.py [NAME ...]
"""

import dataclasses
import itertools
import math
import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import seconds, show, take_turns

import hal

CPU = hal.get_backend("cpu")
SPEC = hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16")
ATTENTION = hal.AttentionSpec(num_heads=32)
MEMORY_READ = 256 << 20  # bytes, well beyond the processor's caches


def rows(tokens: int, heads: int = 8) -> torch.Tensor:
    return torch.randn(tokens, heads, 128).bfloat16()


def filled(blocks: int, spec: hal.CacheSpec = SPEC) -> hal.LayerCache:
    layer = CPU.allocate(spec, blocks)
    key, value = torch.randn(2, 16, spec.num_kv_heads, spec.head_dim).bfloat16()
    CPU.write(layer, key, None if spec.latent_dim else value, range(16))
    for tensor in layer.block_tensors().values():
        tensor[1:] = tensor[0]
    return layer


def decode_meta(seqs: int, length: int) -> hal.ForwardMeta:
    table = torch.randperm(seqs * length // 16).int().view(seqs, -1)
    return hal.ForwardMeta(table, torch.full((seqs,), length), torch.ones(seqs, dtype=torch.int32))


def decode(
    seqs: int, length: int, window: int | None = None, spec: hal.CacheSpec = SPEC, heads: int = 32
) -> Callable[[], object]:
    """It goes round enough layers to read from memory, and not from the processor's caches."""
    meta, q = decode_meta(seqs, length), torch.randn(seqs, heads, spec.head_dim).bfloat16()
    count = math.ceil(MEMORY_READ / (seqs * min(length, window or length) * filled(1, spec).nbytes / 16))
    layers = itertools.cycle([filled(meta.block_tables.numel(), spec) for _ in range(count)])
    plan = CPU.plan(spec, hal.AttentionSpec(num_heads=heads, scale=spec.head_dim**-0.5, window=window), meta)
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


def formats() -> None:
    """Decode of 16 x 2,048 tokens in each format, with the rotation of queries and outputs included."""
    choices = {
        "float8_e4m3fn": {"dtype": "float8_e4m3fn"},
        "int8": {"dtype": "int8"},
        "int8 keys, int4 values, rotated": {"dtype": "int8", "value_dtype": "int4", "rotate": True},
        "int4": {"dtype": "int4"},
        "int4, rotated": {"dtype": "int4", "rotate": True},
        "nvfp4": {"dtype": "nvfp4"},
        "nvfp4, rotated": {"dtype": "nvfp4", "rotate": True},
        "mxfp4": {"dtype": "mxfp4"},
        "mxfp4, rotated": {"dtype": "mxfp4", "rotate": True},
    }
    calls = {name: decode(16, 2048, spec=dataclasses.replace(SPEC, **options)) for name, options in choices.items()}
    turns = take_turns({"bfloat16": decode(16, 2048), **calls}, 21, 8)
    for name in calls:
        show(turns, "Decode", "bfloat16", name)
    for name in ("nvfp4", "mxfp4"):
        show(turns, "Decode", "int4", name)


def mla_formats() -> None:
    """MLA decode of 8 x 2,048 tokens."""
    names = "bfloat16", "float8_e4m3fn", "fp8_ds_mla"
    specs = {name: hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype=name) for name in names}
    for heads in (16, 128):
        turns = take_turns({name: decode(8, 2048, spec=spec, heads=heads) for name, spec in specs.items()}, 21, 8)
        for name in names[:2]:
            show(turns, f"MLA decode, {heads} heads", name, "fp8_ds_mla")


def shared_prefix(seqs: int = 32, shared: int = 4096, own: int = 128) -> None:
    """A batch that shares a prompt, against its sequences one by one and against a batch that shares nothing."""
    blocks = torch.randperm((shared + seqs * own) // 16).int()
    table = torch.cat([blocks[: shared // 16].expand(seqs, -1), blocks[shared // 16 :].view(seqs, -1)], 1)
    layers, q = itertools.cycle([filled(len(blocks)) for _ in range(8)]), rows(seqs, 32)
    together = CPU.plan(SPEC, ATTENTION, hal.ForwardMeta(table, [shared + own] * seqs, [1] * seqs))
    apart = [CPU.plan(SPEC, ATTENTION, hal.ForwardMeta(row[None], [shared + own], [1])) for row in table]

    def one_by_one() -> None:
        layer = next(layers)
        for plan, query in zip(apart, q.split(1), strict=True):
            plan.run(query, layer)

    calls = {"one by one": one_by_one, "nothing shared": decode(seqs, shared + own)}
    turns = take_turns({"together": lambda: together.run(q, next(layers)), **calls}, 21, 3)
    for name in calls:
        show(turns, f"{seqs} sequences that share {shared:,} tokens", name, "together")


def scheduling(seqs: int = 256, length: int = 1024) -> None:
    """A plan's first run searches for shared prefixes and makes its schedule. Tiny heads let that time be seen."""
    spec, meta = dataclasses.replace(SPEC, num_kv_heads=1, head_dim=8), decode_meta(seqs, 128)
    layer, q = CPU.allocate(spec, meta.block_tables.numel()), torch.zeros(seqs, 1, 8).bfloat16()

    def first_runs_extra_seconds() -> float:
        plan = CPU.plan(spec, hal.AttentionSpec(num_heads=1), meta)
        return seconds(lambda: plan.run(q, layer)) - seconds(lambda: plan.run(q, layer))

    extra, attend = statistics.median(first_runs_extra_seconds() for _ in range(501)), decode(seqs, length)
    one_layer = statistics.median(seconds(attend) for _ in range(9))
    print(f"Scheduling {seqs} sequences: {extra * 1e6:.0f} us, {extra / one_layer:.2%} of a layer at {length:,} tokens")


MEASURES = small_call, uncached, planning, large_write, scaling, formats, mla_formats, shared_prefix, scheduling

if __name__ == "__main__":
    by_name = {measure.__name__: measure for measure in MEASURES}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
