"""A lookup in a prefix store, beside one in a store with ten times the records.

Run `python benchmarks/store.py`, or give it the redis:// URLs of two empty databases.
"""

import sys
import tempfile
from collections.abc import Callable

from timing import show, take_turns

import hal

TOKENS, BLOCK = 2000, 16
LAYERS = [(hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32"), hal.AttentionSpec(num_heads=1))]


def lookup_among(prompts: int, place: str) -> Callable[[], None]:
    """Fills a store with tiny records, so that finding them is what takes the time."""
    cache = hal.KVCache(LAYERS, "16MiB", prefix_store=place, model="benchmark")
    for prompt in range(prompts):
        cache.add(prompt, range(prompt * TOKENS, (prompt + 1) * TOKENS))
        cache.step({prompt: TOKENS}).commit()
        cache.flush()
        cache.free(prompt)
    cache.flush()

    def lookup() -> None:
        reader = hal.KVCache(LAYERS, "1MiB", cache.backend, prefix_store=place, model="benchmark")
        assert (reader.add("hit", range(TOKENS + 1)), reader.add("miss", range(1, TOKENS))) == (TOKENS, 0)

    return lookup


def main() -> None:
    with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as small:
        places = zip((200, 20), sys.argv[1:] or (large, small), strict=True)
        calls = {f"{prompts * TOKENS // BLOCK:,} records": lookup_among(prompts, place) for prompts, place in places}
        show(take_turns(calls, repeats=4), "A hit and a miss", *calls)


if __name__ == "__main__":
    main()
