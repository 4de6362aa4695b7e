"""SGLang with kv-hal against SGLang with torch_native. `make sglang-speed` runs this with FLAGS.

Each runs in a process of its own, and they take turns on the same prompts.
"""

import argparse
import itertools
import multiprocessing
import random
import socket
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.timing import note, show_speed

CONTENDERS = "torch_native", "kv_hal"
engine = None  # in each contender's process


def start(backend: str, dtype: str, args: argparse.Namespace) -> None:
    global engine
    import sglang

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    engine = sglang.Engine(
        model_path=args.model,
        attention_backend=backend,
        dtype=dtype,
        page_size=args.page_size,
        device=args.device,
        max_total_tokens=2 * args.prompts * (args.length + args.new_tokens),
        mem_fraction_static=0.5,
        disable_radix_cache=True,
        disable_overlap_schedule=True,
        sleep_on_idle=True,  # or the contender that waits would spin on a core
        skip_tokenizer_init=True,
        grammar_backend="none",
        watchdog_timeout=3600,
        dist_init_addr=f"127.0.0.1:{port}",
    )


def generate(prompts: list[list[int]], new_tokens: int) -> tuple[float, list[list[int]]]:
    """The seconds, and the replies."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    began = time.perf_counter()
    replies = engine.generate(input_ids=prompts, sampling_params=sampling)
    return time.perf_counter() - began, [reply["output_ids"] for reply in replies]


def stop() -> None:
    engine.shutdown()


def compare(dtype: str, prompts: list[list[int]], args: argparse.Namespace) -> None:
    spawn = multiprocessing.get_context("spawn")
    processes = {name: ProcessPoolExecutor(1, spawn, start, (name, dtype, args)) for name in CONTENDERS}
    clock, replies = {name: [] for name in CONTENDERS}, {}
    for process in processes.values():
        process.submit(generate, [prompt[:64] for prompt in prompts], 4).result()
    for _, (name, process) in itertools.product(range(args.turns), processes.items()):
        seconds, replies[name] = process.submit(generate, prompts, args.new_tokens).result()
        clock[name].append(seconds)
    for process in processes.values():
        process.submit(stop).result()
        process.shutdown()
    show_speed({f"SGLang in {dtype}": clock["kv_hal"], "`torch_native`": clock["torch_native"]})
    note(f"Equal greedy replies: {sum(a == b for a, b in zip(*replies.values(), strict=True))} of {args.prompts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--page-size", type=int, default=1)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()

    draw = random.Random(0)
    prompts = [draw.choices(range(100, 20_000), k=args.length) for _ in range(args.prompts)]
    for dtype in args.dtype:
        compare(dtype, prompts, args)


if __name__ == "__main__":
    main()
