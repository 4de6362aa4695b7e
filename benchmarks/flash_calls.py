"""What `flash_attn_with_kvcache` costs beside `write` and `plan.run`, for 16 sequences of 2,048 tokens.

Both sides decode over the same tensors, and the lengths advance in each step. The direct side is given its layers,
slots and a plan for each step, all made beforehand, so that its time holds nothing but the two calls.
"""

import argparse
import itertools

import torch

import hal
from benchmarks.timing import show_time, take_turns
from hal.flash_attn import flash_attn_with_kvcache

SEQS, LENGTH, STEPS = 16, 2048, 16
SHAPES = (32, 8, 128), (9, 3, 64)  # Llama-3-8B's and SmolLM2-135M's heads, KV heads and head size


def compare(heads: int, kv_heads: int, dim: int, dtype: torch.dtype, block_size: int, layers: int, turns: int) -> None:
    backend, paged, blocks = hal.get_backend(device="cpu"), block_size < LENGTH, SEQS * LENGTH // block_size
    spec = hal.CacheSpec(num_kv_heads=kv_heads, head_dim=dim, block_size=block_size, dtype=dtype, layout="NHD")
    caches = [torch.randn(2, blocks, block_size, kv_heads, dim, dtype=dtype).unbind() for _ in range(layers)]
    table = (torch.randperm(blocks) if paged else torch.arange(blocks)).int().view(SEQS, -1)
    q, k, v = (torch.randn(SEQS, count, dim, dtype=dtype) for count in (heads, kv_heads, kv_heads))
    wrapped, attention = [backend.wrap(spec, *cache) for cache in caches], hal.AttentionSpec(num_heads=heads)

    def prepared(length: int) -> tuple[torch.Tensor, hal.Plan]:
        slots = table[:, length // block_size].long() * block_size + length % block_size
        return slots, backend.plan(spec, attention, hal.ForwardMeta(table, [length + 1] * SEQS, [1] * SEQS))

    lengths = range(LENGTH - STEPS, LENGTH)
    steps = itertools.cycle([prepared(length) for length in lengths])
    cached = itertools.cycle([torch.full((SEQS,), length, dtype=torch.int32) for length in lengths])
    queries, options = q[:, None], {"k": k[:, None], "v": v[:, None], "block_table": table if paged else None}

    def direct() -> None:
        slots, plan = next(steps)
        for layer in wrapped:
            backend.write(layer, k, v, slots)
            plan.run(q, layer)

    def flash() -> None:
        cache_seqlens = next(cached)
        for cache in caches:
            flash_attn_with_kvcache(queries, *cache, cache_seqlens=cache_seqlens, causal=True, **options)

    title = f"`flash_attn_with_kvcache`, {heads} heads of {dim}, {layers} layer{'s' * (layers > 1)}"
    show_time(take_turns({title: flash, "`write` and `run`": direct}, turns, max(8 // layers, 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 1])
    parser.add_argument("--block-size", type=int, default=16, help=f"{LENGTH} gives contiguous caches")
    parser.add_argument("--turns", type=int, default=21)
    options = parser.parse_args()
    for shape, layers in itertools.product(SHAPES, options.layers):
        compare(*shape, getattr(torch, options.dtype), options.block_size, layers, options.turns)


if __name__ == "__main__":
    main()
