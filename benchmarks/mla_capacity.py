"""Blocks and 8,192-token sequences in 40 GiB, for ways to cache DeepSeek-V3 on one of 8 ranks."""

import hal
from benchmarks.timing import row

MEMORY, CONTEXT, LAYERS, HEADS = 40 << 30, 8192, 61, 128 // 8
WAYS = {
    "The latent alone": hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype="bfloat16"),
    "With a value tensor of 512": hal.CacheSpec(num_kv_heads=1, head_dim=576, value_head_dim=512, dtype="bfloat16"),
    "With a value tensor shaped like the key": hal.CacheSpec(num_kv_heads=1, head_dim=576, dtype="bfloat16"),
    "Expanded keys and values": hal.CacheSpec(num_kv_heads=HEADS, head_dim=192, value_head_dim=128, dtype="bfloat16"),
}

if __name__ == "__main__":
    row("Cache", "Bytes per token", "Blocks", "Sequences", "The latent's gain")
    least = None
    for name, spec in WAYS.items():
        layers = [(spec, hal.AttentionSpec(num_heads=HEADS, scale=192**-0.5))] * LAYERS
        block, sequence = (hal.KVCache.memory_for(layers, [tokens]) for tokens in (spec.block_size, CONTEXT))
        least = least or block
        counts = (f"{count:,}" for count in (block // spec.block_size, MEMORY // block, MEMORY // sequence))
        row(name, *counts, f"{block / least:.2f}×")
