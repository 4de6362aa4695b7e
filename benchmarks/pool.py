"""A decode step's bookkeeping beside one layer's attention, on Llama-3-8B's geometry.

Run `python benchmarks/pool.py`. It touches about 1.3 GiB; the rest of each pool is only address space.
"""

import torch
from timing import show, take_turns

import hal

SEQS, TOKENS, BLOCK = 256, 1024, 16
SPEC = hal.CacheSpec(num_kv_heads=8, head_dim=128, block_size=BLOCK, dtype="bfloat16")
LAYERS = [(SPEC, hal.AttentionSpec(num_heads=32))] * 32


def filled(memory: int) -> hal.KVCache:
    cache = hal.KVCache(LAYERS, memory, "cpu")
    for request in range(SEQS):
        cache.add(request, range(request * TOKENS, (request + 1) * TOKENS))
        cache.step({request: TOKENS}).commit()
    return cache


def decode_step(cache: hal.KVCache) -> None:
    """All that is not a kernel: blocks, slots, positions and plans, then hashing and publishing."""
    cache.step({request: [7] for request in range(SEQS)}).commit()


def main() -> None:
    memory = hal.KVCache.memory_for(LAYERS, [TOKENS + 10 * BLOCK] * SEQS)
    cache, larger, attended = filled(memory), filled(10 * memory), filled(memory)
    step = attended.step(dict.fromkeys(range(SEQS), 1))
    for tensor in attended.get_kv_buffer(0):
        tensor.copy_(torch.randn(tensor.shape[1:]))
    q = torch.randn(SEQS, 32, 128).bfloat16()
    calls = {
        "bookkeeping": lambda: decode_step(cache),
        "with 10x the blocks": lambda: decode_step(larger),
        "one layer's attention": lambda: step.plans[0].run(q, attended.layers[0]),
    }
    turns = take_turns(calls, turns=7, repeats=BLOCK)  # a whole block, as one step in 16 allocates and one hashes
    show(turns, f"{SEQS} sequences of {TOKENS} tokens", "bookkeeping", "one layer's attention")
    show(turns, "Pool size", "with 10x the blocks", "bookkeeping")


if __name__ == "__main__":
    main()
