"""The prefix store, in a new folder or on a Redis server.

python benchmarks/store.py hit [URL]        # SmolLM2's first token in a new process, against computing the prompt
python benchmarks/store.py storing [URL]    # its prefill and decode while storing, against not storing
python benchmarks/store.py lookup [URL URL] # a lookup with ten times the records. The URLs are of empty databases
python benchmarks/store.py wipe             # chats' hits after a wipe and one more turn each, against those before it
python benchmarks/store.py info [URL URL]   # `hal store info` on 100,000 records, against 10,000
"""

import multiprocessing
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from timing import seconds, show, take_turns

import hal
from hal._store.backend import open_backend
from hal._store.catalog import record_name

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, BLOCK = 2000, 16
LAYERS = [(hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32"), hal.AttentionSpec(num_heads=1))]


def engines(*places: str | None) -> list[Any]:
    import transformers

    import hal.hf

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model.generation_config.eos_token_id = None  # so that every run makes as many tokens
    return [hal.hf.Engine(model, memory="256MiB", prefix_store=place) for place in places]


def new_prompt() -> list[int]:
    return random.SystemRandom().choices(range(100, 40000), k=TOKENS + 8)  # a server may hold an earlier run's


def store_prompt(place: str, prompt: list[int]) -> list[list[int]]:
    [engine] = engines(place)
    first_token = engine.generate([prompt], 1)
    engine.cache.flush()
    return first_token


def hit(place: str) -> None:
    """Another process stores the prompt. The hit is the first request that this process serves."""
    prompt = new_prompt()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        stored = other.submit(store_prompt, place, prompt)
        plain, reader = engines(None, place)
        expected = stored.result()
    found = []
    times = {"stored": [seconds(lambda: found.extend(reader.generate([prompt], 1)))]}
    times["computed"] = [seconds(lambda: plain.generate([prompt], 1))]
    assert found == expected and reader.cache.stats().tiers["store"].hit_tokens == TOKENS
    show(times, f"The first token after {TOKENS:,}", "computed", "stored")


def storing(place: str) -> None:
    def run(engine: Any, length: int = TOKENS + 8) -> None:
        engine.generate([new_prompt()[:length]], 32)
        engine.cache.flush()

    plain, writer = engines(None, place)
    run(writer, 64)  # to warm up
    turns = [(seconds(lambda: run(writer)), seconds(lambda: run(plain))) for _ in range(3)]
    times = dict(zip(("storing", "not storing"), map(list, zip(*turns, strict=True)), strict=True))
    show(times, f"A prefill of {TOKENS + 8:,} tokens and 32 new ones, all stored", *times)


def lookup_among(prompts: int, place: str) -> Callable[[], None]:
    """Fills a store with tiny records, so that finding them is what takes the time."""
    cache = hal.KVCache(LAYERS, "16MiB", prefix_store=place, model="benchmark")
    for prompt in range(prompts):
        cache.add(prompt, range(prompt * TOKENS, (prompt + 1) * TOKENS))
        with cache.step({prompt: TOKENS}) as step:
            for layer, (spec, _) in enumerate(LAYERS):
                rows = torch.ones(TOKENS, spec.num_kv_heads, spec.head_dim)
                cache.set_kv_buffer(layer, step.slots[layer], rows, rows)
        cache.flush()
        cache.free(prompt)
    cache.flush()

    def hit_and_miss() -> None:
        reader = hal.KVCache(LAYERS, "1MiB", cache.backend, prefix_store=place, model="benchmark")
        assert (reader.add("hit", range(TOKENS + 1)), reader.add("miss", range(1, TOKENS))) == (TOKENS, 0)

    return hit_and_miss


def lookup(*places: str) -> None:
    sizes = zip((200, 20), places, strict=True)
    calls = {f"{prompts * TOKENS // BLOCK:,} records": lookup_among(prompts, place) for prompts, place in sizes}
    show(take_turns(calls, repeats=4), "A hit and a miss", *calls)


def wipe(folder: str) -> None:
    [server], system = engines(folder), new_prompt()[:200]
    chats = [system] * 8

    def turn() -> None:
        prompts = [chat + new_prompt()[:40] for chat in chats]
        chats[:] = [prompt + reply for prompt, reply in zip(prompts, server.generate(prompts, 8), strict=True)]
        server.cache.flush()

    def hits(prompts: list[list[int]]) -> int:
        [reader] = engines(folder)
        return sum(reader.cache.add(number, prompt) for number, prompt in enumerate(prompts))

    turn()
    turn()
    before = hits(asked := list(chats))
    shutil.rmtree(folder)
    turn()
    print(f"Hit tokens: {(after := hits(asked)):,} after the wipe / {before:,} before it = {after / before:.0%}")


def info_on(records: int, place: str) -> Callable[[], object]:
    """Fills a store with tiny records of ten models."""
    backend, rows = open_backend(place, None, 60), np.zeros((100, 64), np.uint8)
    for first in range(0, records, len(rows)):
        group = str(first // len(rows) % 10) * 64
        backend.join(group, b'{"model": "model %s"}' % group[:1].encode())
        names = [record_name(random.randbytes(32).hex(), group[:12], "0" * 12, BLOCK) for _ in rows]
        backend.write(names, [None] * len(rows), rows)
    command = [sys.executable, "-m", "hal", "store", "info", place]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def info(*places: str) -> None:
    calls = {f"{count:,} records": info_on(count, x) for count, x in zip((100_000, 10_000), places, strict=True)}
    show(take_turns(calls, turns=3), "hal store info", *calls)


def main() -> None:
    # Each comes with its number of stores.
    benchmarks = {"hit": (hit, 1), "storing": (storing, 1), "lookup": (lookup, 2), "wipe": (wipe, 1), "info": (info, 2)}
    name, *urls = sys.argv[1:] or [""]
    if name not in benchmarks or len(urls) not in (0, benchmarks[name][1]) or (name == "wipe" and urls):
        sys.exit(__doc__)
    run, count = benchmarks[name]
    with tempfile.TemporaryDirectory() as folder:
        run(*urls or [f"{folder}/{number}" for number in range(count)])


if __name__ == "__main__":
    main()
