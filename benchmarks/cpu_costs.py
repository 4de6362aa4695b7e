"""What the cpu backend costs beside attention's inner loops, and how its time scales.

python -m benchmarks.cpu_costs [MEASURE]
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F

import hal
from benchmarks.timing import multiple, ratio, row, run_named, seconds, show_speed, show_time, take_turns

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

    show_time(take_turns({"`write` and `run` on 16 tokens": ours, "`index_copy_` and SDPA": theirs}, 21, 300))


def uncached() -> None:
    """Attention with no paged cache: a batch for an encoder, and one short chat's decode."""
    spec, encoder = (
        hal.CacheSpec(num_kv_heads=12, head_dim=64, dtype="bfloat16"),
        hal.AttentionSpec(num_heads=12, causal=False),
    )
    q, key, value = torch.randn(3, 8 * 256, 12, 64).bfloat16()
    plan = CPU.plan_uncached(spec, encoder, hal.ForwardMeta.contiguous([256] * 8, [256] * 8))
    batched = [x.view(8, 256, 12, 64).transpose(1, 2) for x in (q, key, value)]
    calls = {
        "An encoder's 8 × 256 tokens, 12 heads of 64": lambda: plan.run(q, key, value),
        "SDPA": lambda: F.scaled_dot_product_attention(*batched),
    }
    show_time(take_turns(calls, repeats=5))
    query, (keys, values) = rows(1, 32), torch.randn(2, 1, 8, 64, 128).bfloat16()
    chat, folded = (
        CPU.plan_uncached(SPEC, ATTENTION, hal.ForwardMeta.contiguous([64], [1]), length=64),
        query.view(1, 8, 4, 128),
    )
    calls = {
        "A contiguous cache of 64 tokens": lambda: chat.run(query, keys, values),
        "SDPA": lambda: F.scaled_dot_product_attention(folded, keys, values),
    }
    show_time(take_turns(calls, 21, 300))


def planning() -> None:
    meta = decode_meta(256, 1024)
    parts = meta.block_tables, meta.kv_lens, meta.q_lens
    calls = {
        "Planning 256 × 1,024 tokens": lambda: CPU.plan(SPEC, ATTENTION, hal.ForwardMeta(*parts)),
        "one layer's attention": decode(256, 1024),
    }
    show_time(take_turns(calls))  # in turns of one, so the processor's caches are cold
    plan, ids, offsets = CPU.plan(SPEC, ATTENTION, meta), meta.block_tables.flatten(), torch.arange(257) * 64
    updates = {
        "Updating that plan from ragged tables": lambda: plan.update(hal.ForwardMeta.ragged(ids, offsets, *parts[1:])),
        "from dense ones": lambda: plan.update(hal.ForwardMeta(*parts)),
    }
    show_time(take_turns(updates, repeats=30))


def large_write(tokens: int = 32768) -> None:
    layer, key, value = filled(tokens // 16), rows(tokens), rows(tokens)
    slots = (torch.randperm(tokens // 16)[:, None] * 16 + torch.arange(16)).flatten()
    calls = {
        f"Writing {tokens:,} tokens": lambda: CPU.write(layer, key, value, slots),
        "a plain copy": lambda: (layer.key.view(key.shape).copy_(key), layer.value.view(key.shape).copy_(value)),
    }
    show_time(take_turns(calls))


def scaling() -> None:
    calls = {"A window of 1,024 in 32,768 tokens": decode(4, 32768, 1024), "in 2,048": decode(4, 2048, 1024)}
    show_time(take_turns(calls, repeats=16))
    del calls
    calls = {"Decode over 40,960 tokens": decode(1, 40960), "over 4,096": decode(1, 4096)}
    show_time(take_turns(calls, repeats=16))


def formats() -> None:
    """Decode of 16 × 2,048 tokens in each format, with the rotation of queries and outputs included."""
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
        row(name, multiple(ratio(turns, "bfloat16", name)))


def mla_formats() -> None:
    """MLA decode of 8 × 2,048 tokens."""
    names = "bfloat16", "float8_e4m3fn", "fp8_ds_mla"
    specs = {name: hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype=name) for name in names}
    for heads in (16, 128):
        turns = take_turns({name: decode(8, 2048, spec=spec, heads=heads) for name, spec in specs.items()}, 21, 8)
        for name in names[1:]:
            row(f"{name}, MLA with {heads} heads", multiple(ratio(turns, "bfloat16", name)))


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

    calls = {
        f"Decode of {seqs} sequences that share {shared:,} tokens": lambda: together.run(q, next(layers)),
        "the same one by one": one_by_one,
        "a batch that shares nothing": decode(seqs, shared + own),
    }
    show_speed(take_turns(calls, 21, 3))


def scheduling(seqs: int = 256, length: int = 1024) -> None:
    """A plan's first run searches for shared prefixes and makes its schedule. Tiny heads let that time be seen."""
    spec, meta = dataclasses.replace(SPEC, num_kv_heads=1, head_dim=8), decode_meta(seqs, 128)
    layer, q = CPU.allocate(spec, meta.block_tables.numel()), torch.zeros(seqs, 1, 8).bfloat16()

    def first_runs_extra_seconds() -> float:
        plan = CPU.plan(spec, hal.AttentionSpec(num_heads=1), meta)
        return seconds(lambda: plan.run(q, layer)) - seconds(lambda: plan.run(q, layer))

    extra, attend = statistics.median(first_runs_extra_seconds() for _ in range(501)), decode(seqs, length)
    one_layer = statistics.median(seconds(attend) for _ in range(9))
    against = f"one layer's attention at {length:,} tokens"
    row(f"Scheduling {seqs} short sequences", against, f"{extra / one_layer:.1%} of the time")


if __name__ == "__main__":
    run_named(small_call, uncached, planning, large_write, scaling, formats, mla_formats, shared_prefix, scheduling)
