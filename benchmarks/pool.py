"""A decode step's bookkeeping beside one layer's attention, on Llama-3-8B's geometry.

It touches about 1.3 GiB; the rest of each pool is only address space.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch

import hal
from benchmarks.timing import show_time, take_turns

SEQS, TOKENS, BLOCK = 256, 1024, 16
SPEC = hal.CacheSpec(num_kv_heads=8, head_dim=128, block_size=BLOCK, dtype="bfloat16")
LAYERS = [(SPEC, hal.AttentionSpec(num_heads=32))] * 32


def commit(step: hal.CacheStep) -> None:
    """Commits a step as if every layer had been written, since a step with rows missing would publish nothing."""
    step._batch.unwritten.clear()  # noqa: SLF001
    step.commit()


def filled(memory: int, seqs: int = SEQS) -> hal.KVCache:
    """The lengths differ a little, so that some sequences fill a block in every step."""
    cache = hal.KVCache(LAYERS, memory, "cpu")
    for request in range(seqs):
        length = TOKENS - request % BLOCK
        cache.add(request, range(request * TOKENS, request * TOKENS + length))
        commit(cache.step({request: length}))
    return cache


def decode_step(cache: hal.KVCache, seqs: int = SEQS) -> None:
    """All that is not a kernel: blocks, slots, positions and plans, then hashing and publishing."""
    commit(cache.step({request: [7] for request in range(seqs)}))


def long_sequence(length: int, window: int | None) -> Callable[[], None]:
    """The whole decode step of one tiny head, which has a window or else evicts continually."""
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32", per_head=window is None)
    cache, rows = hal.KVCache([(spec, hal.AttentionSpec(num_heads=1, window=window))], "1MiB"), torch.randn(1000, 1, 8)
    cache.add("a", range(length), eviction=None if window else hal.Eviction(128, when="continual"))

    def run(tokens: int = 1) -> None:
        with cache.step({"a": range(cache.length("a"), cache.length("a") + tokens)}) as step:
            step.attend(0, *[rows[:tokens]] * 3)

    while cache.length("a") < length:
        run(len(rows))
    return run


def compressed_layer(length: int) -> Callable[[], None]:
    """A decode step's bookkeeping in one of DeepSeek-V4's layers with an indexer: all but the kernels and the model."""
    rows, keys = (hal.CacheSpec.mla(latent_dim=width, rope_dim=0, dtype="bfloat16") for width in (512, 128))
    chosen = hal.AttentionSpec(num_heads=64, scale=1.0, top_k=512)
    layers = [(rows, hal.AttentionSpec(num_heads=64, scale=1.0, window=128, sinks=True))]
    layers += [(dataclasses.replace(spec, tokens_per_entry=4), chosen) for spec in (rows, keys)]
    tails = {"compressor_tail": torch.zeros(8, 2048), "tail": torch.zeros(8, 512)}
    states = [[hal.Field(name, tail.dtype, tuple(tail.shape), per="sequence") for name, tail in tails.items()]]
    cache = hal.KVCache(layers, "256MiB", "cpu", states=states)
    cache.add("a", range(length))

    def run(tokens: int = 1) -> None:
        step = cache.step({"a": range(cache.length("a"), cache.length("a") + tokens)})
        step.set_state(0, "a", step.get_state(0, "a"))
        commit(step)

    while cache.length("a") < length:
        run(1000)
    return run


def main() -> None:
    memory = hal.KVCache.memory_for(LAYERS, [TOKENS + 10 * BLOCK] * SEQS)
    cache, larger, attended = filled(memory), filled(10 * memory), filled(memory)
    step = attended.step(dict.fromkeys(range(SEQS), 1))
    for tensor in attended.get_kv_buffer(0):
        tensor.copy_(torch.randn(tensor.shape[1:]))
    q = torch.randn(SEQS, 32, 128).bfloat16()
    bookkeeping = {
        f"A pool's step for {SEQS} × {TOKENS:,} tokens": lambda: decode_step(cache),
        "The same with ten times the blocks": lambda: decode_step(larger),
    }
    attention = {"one layer's attention": lambda: step.plans[0].run(q, attended.layers[0])}
    turns = take_turns(bookkeeping | attention, turns=7, repeats=BLOCK)
    for each in bookkeeping:
        show_time(turns, each, *attention)
    one = filled(memory, seqs=1)
    meta = [list(range(TOKENS // BLOCK))], [TOKENS], [1]
    calls = {
        "A pool's step for one sequence": lambda: decode_step(one, 1),
        "making one plan": lambda: one.backend.plan(*LAYERS[0], hal.ForwardMeta(*meta)),
    }
    show_time(take_turns(calls, turns=25, repeats=4 * BLOCK))  # whole blocks, as one step in 16 allocates and hashes
    for title, make, length in (
        ("One tiny head's windowed step", functools.partial(long_sequence, window=128), 1_000_000),
        ("Its evicting step", functools.partial(long_sequence, window=None), 1_000_000),
        ("A DeepSeek-V4 layer's step", compressed_layer, 100_000),
    ):
        steps = {f"{title} at {length:,} tokens": make(length), "at 10,000": make(10_000)}
        show_time(take_turns(steps, turns=15, repeats=4 * BLOCK))


if __name__ == "__main__":
    main()
