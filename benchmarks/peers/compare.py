"""Races the cpu backend against whichever peers are installed. docs/performance.md gives the method.

python benchmarks/peers/compare.py [--ipex-python PATH] [--only TEXT ...] [--avx2] [--chart FILE.svg]
"""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from contenders import CONTENDERS, PAGED_PEERS
from workloads import WORKLOADS, Problem, Run

TURNS, SECONDS_A_TURN = 9, 0.15
LARGEST_ERROR = {"bfloat16": 5e-3, "int8": 2e-2, "float8_e4m3fn": 6e-2}
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "HAL_CPU_ISA": "avx2",
}


def seconds_a_call(run: Run, copies: Iterator[int], least_calls: int = 2) -> float:
    times = [time.perf_counter()]
    while len(times) <= least_calls or times[-1] - times[0] < SECONDS_A_TURN:
        run(next(copies))
        times.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(times))


def fastest_way(contender: str, problem: Problem, copies: Iterator[int]) -> Run:
    """Raises the last way's error if none runs."""
    timed, failure = [], None
    for prepare in CONTENDERS[contender]:
        try:
            run = prepare(problem)
            run(0)
            timed.append((seconds_a_call(run, copies, least_calls=1), run))
        except Exception as error:
            failure = str(error)
    if not timed:
        raise RuntimeError(failure)
    return min(timed, key=lambda way: way[0])[1]


def serve(contender: str) -> None:
    """Answers a workload's name with its error, and an empty line with one turn's seconds a call."""
    replies, run, copies = os.fdopen(os.dup(1), "w"), None, iter(())
    os.dup2(2, 1)  # libraries print
    for line in sys.stdin:
        reply: float | str
        if line.strip():
            run, problem = None, Problem(WORKLOADS[line.strip()])
            copies = itertools.cycle(range(problem.copies))
            try:
                run = fastest_way(contender, problem, copies)
                out = [run(i) for i in range(problem.copies)][-1]
                reply = 0.0 if out is None else problem.error(out)
            except RuntimeError as error:
                reply = " ".join(str(error).split())[-120:]
        else:
            reply = seconds_a_call(run, copies)
        print(json.dumps(reply), file=replies, flush=True)


def ask(worker: subprocess.Popen[str], line: str) -> Any:
    """A worker is stopped between its turns, or its idle threads would spin on the others' cores."""
    worker.send_signal(signal.SIGCONT)
    if worker.poll() is not None:
        return "its process ended"
    print(line, file=worker.stdin, flush=True)
    reply = worker.stdout.readline()
    worker.send_signal(signal.SIGSTOP)
    return json.loads(reply) if reply else "its process ended"


def race(name: str, workers: dict[str, subprocess.Popen[str]]) -> dict[str, float]:
    """Prints a table row, and returns kv-hal's speed over each contender's."""
    entered = []
    for contender, worker in workers.items():
        error = ask(worker, name)
        if isinstance(error, float) and error <= LARGEST_ERROR[WORKLOADS[name].cache_dtype]:
            entered.append(contender)
        elif contender == "kv-hal":
            sys.exit(f"kv-hal failed on {name}: {error}")
        else:
            print(f"{contender} is left out of {name}: {error}", file=sys.stderr)
    turns = [{each: ask(workers[each], "") for each in entered} for _ in range(TURNS)]
    ratios = {each: statistics.median(turn[each] / turn["kv-hal"] for turn in turns) for each in entered}
    if WORKLOADS[name].queries > 1:
        del ratios["read"]
    cells = [f"{ratios[each]:.2f}" if each in ratios else "" for each in list(workers)[1:]]
    print(
        "", name, f"{statistics.median(turn['kv-hal'] for turn in turns) * 1e3:.3g}", *cells, "", sep=" | ", flush=True
    )
    return ratios


def draw(results: dict[str, dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7.5, 0.36 * len(results) + 0.9), layout="constrained")
    groups = {"the fastest paged peer": (PAGED_PEERS, "#1f6fb2"), "torch SDPA, contiguous": (("SDPA",), "#b9c2cc")}
    for offset, (label, (peers, colour)) in zip((-0.2, 0.2), groups.items(), strict=True):
        widths = [min((row[peer] for peer in peers if peer in row), default=0) for row in results.values()]
        bars = axes.barh([index + offset for index in range(len(results))], widths, 0.4, label=label, color=colour)
        axes.bar_label(bars, [f"{width:.1f}" if width else "" for width in widths], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(yticks=range(len(results)), yticklabels=list(results), ylim=(len(results) - 0.5, -0.6))
    axes.set_xlabel("kv-hal's speed as a multiple of the peer's (cpu backend, block size 16)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ipex-python", default=sys.executable, help="an interpreter with torch 2.8 and IPEX")
    parser.add_argument("--only", nargs="+", default=[""], help="run the workloads whose name holds one of these")
    parser.add_argument("--avx2", action="store_true", help="hold kv-hal, torch and oneDNN to AVX2")
    parser.add_argument("--chart", help="draw the results in this SVG file")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    environment = os.environ | (AVX2_ONLY if args.avx2 else {})
    workers = {
        name: subprocess.Popen(
            [args.ipex_python if name == "IPEX" else sys.executable, "-B", __file__, "--serve", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment | ({} if name == "kv-hal" else {"THP_MEM_ALLOC_ENABLE": "1"}),
        )
        for name in CONTENDERS
    }
    try:
        print("", "Workload", "kv-hal, ms", *(f"x {name}" for name in list(workers)[1:]), "", sep=" | ")
        results = {name: race(name, workers) for name in WORKLOADS if any(text in name for text in args.only)}
    finally:
        for worker in workers.values():
            worker.kill()
    return draw(results, args.chart) if args.chart else None


if __name__ == "__main__":
    main()
