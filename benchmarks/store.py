"""The prefix store, in new folders or on a Redis server that this starts on loopback.

python -m benchmarks.store [MEASURE [redis]]
"""

import contextlib
import multiprocessing
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

import hal
from benchmarks.timing import run_named, seconds, show_speed, show_time, take_turns
from hal._store.backend import open_backend
from hal._store.catalog import record_name

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, BLOCK = 2000, 16
LAYERS = [(hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32"), hal.AttentionSpec(num_heads=1))]


@contextlib.contextmanager
def stores(kind: str) -> Iterator[list[str]]:
    """Two empty stores."""
    with tempfile.TemporaryDirectory() as folder:
        if kind == "folder":
            yield [f"{folder}/{number}" for number in range(2)]
            return
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = ["timeout", "600", f"{kind}-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
            try:
                next(line for line in server.stdout if "Ready to accept" in line)
                yield [f"redis://127.0.0.1:{port}/{number}" for number in range(2)]
            finally:
                server.terminate()


def engines(*places: str | None) -> list[Any]:
    import transformers

    import hal.hf

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model.generation_config.eos_token_id = None  # so that every run makes as many tokens
    return [hal.hf.Engine(model, memory="256MiB", prefix_store=place) for place in places]


def new_prompt() -> list[int]:
    return random.choices(range(100, 40000), k=TOKENS + 8)


def store_prompt(place: str, prompt: list[int]) -> list[list[int]]:
    [engine] = engines(place)
    first_token = engine.generate([prompt], 1)
    engine.cache.flush()
    return first_token


def hit(kind: str = "folder") -> None:
    """Another process stores the prompt. The hit is the first request that this process serves."""
    prompt, found = new_prompt(), []
    with stores(kind) as (place, _):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
            stored = other.submit(store_prompt, place, prompt)
            plain, reader = engines(None, place)
            expected = stored.result()
        calls = {
            f"The first token after {TOKENS:,} stored ones": lambda: found.extend(reader.generate([prompt], 1)),
            "computing them": lambda: plain.generate([prompt], 1),
        }
        show_speed({name: [seconds(call)] for name, call in calls.items()})
        assert found == expected and reader.cache.stats().tiers["store"].hit_tokens == TOKENS


def storing(kind: str = "folder") -> None:
    def run(engine: Any) -> None:
        engine.generate([new_prompt()], 32)
        engine.cache.flush()

    with stores(kind) as (place, _):
        plain, writer = engines(None, place)
        calls = {f"Storing a request of {TOKENS:,} + 32 tokens": lambda: run(writer), "not storing": lambda: run(plain)}
        show_time(take_turns(calls, turns=3))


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


def lookup(kind: str = "folder") -> None:
    with stores(kind) as (large, small):
        calls = {
            "A hit and a miss among 25,000 records": lookup_among(200, large),
            "among 2,500": lookup_among(20, small),
        }
        show_time(take_turns(calls, repeats=4))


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


def info(kind: str = "folder") -> None:
    with stores(kind) as (large, small):
        calls = {"`hal store info` on 100,000 records": info_on(100_000, large), "on 10,000": info_on(10_000, small)}
        show_time(take_turns(calls, turns=3))


if __name__ == "__main__":
    run_named(hit, storing, lookup, info)
