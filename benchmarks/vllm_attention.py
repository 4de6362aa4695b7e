"""vLLM with kv-hal against vLLM with its own attention. `make vllm-speed` runs this with FLAGS, on a CPU build.

Each runs in a process of its own, and they take turns on the same prompts.
"""

import argparse
import multiprocessing
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from benchmarks.timing import note, show_speed

SWITCH = {"vLLM's own": "0", "kv-hal": "1"}
llm = None  # in each contender's process


@dataclass
class Outcome:
    seconds: float
    decode_seconds: float
    """After every prompt has its first new token."""
    tokens: list[list[int]]


def start(switch: str, args: argparse.Namespace) -> None:
    global llm
    os.environ |= {"HAL_VLLM": switch, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    import vllm

    llm = vllm.LLM(
        args.model,
        dtype=args.dtype,
        enforce_eager=args.eager,
        max_model_len=args.length + args.new_tokens,
        kv_cache_memory_bytes=2**30,
        enable_prefix_caching=False,
    )


def generate(prompts: list[list[int]], new_tokens: int) -> Outcome:
    import vllm

    engine, replies = llm.llm_engine, {}
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    began = prefilled = time.perf_counter()
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        prefilling = len(replies) < len(prompts)
        replies |= {int(result.request_id): list(result.outputs[0].token_ids) for result in engine.step()}
        if prefilling:
            prefilled = time.perf_counter()
    ended = time.perf_counter()
    return Outcome(ended - began, ended - prefilled, [replies[index] for index in range(len(prompts))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--eager", action="store_true", help="do not compile the model")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()

    draw = random.Random(0)
    prompts = [draw.choices(range(100, 20_000), k=args.length) for _ in range(args.prompts)]
    spawn = multiprocessing.get_context("spawn")
    processes = {name: ProcessPoolExecutor(1, spawn, start, (switch, args)) for name, switch in SWITCH.items()}
    for warm_up in [process.submit(generate, [each[:64] for each in prompts], 4) for process in processes.values()]:
        warm_up.result()

    outcomes = {name: [] for name in processes}
    for _ in range(args.turns):
        for name, process in processes.items():
            turn = process.submit(generate, prompts, args.new_tokens).result()
            note(f"{name}: {turn.seconds:.2f} s, with {turn.decode_seconds:.2f} s of decode")
            outcomes[name].append(turn)
    for process in processes.values():
        process.shutdown()
    for title, field in {f"vLLM in {args.dtype}": "seconds", "Its decode alone": "decode_seconds"}.items():
        theirs, ours = ([getattr(turn, field) for turn in turns] for turns in outcomes.values())
        show_speed({title: ours, "vLLM's own attention": theirs})
    theirs, ours = (turns[0].tokens for turns in outcomes.values())
    note(f"Equal greedy replies: {sum(a == b for a, b in zip(theirs, ours, strict=True))} of {args.prompts}")


if __name__ == "__main__":
    main()
