"""Races the cpu backend against whichever peers are installed. docs/performance.md gives the method.

`make peer-speed` and `make peer-speed-avx2` install them all, and run this with FLAGS.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from typing import Any

from benchmarks.peers.contenders import CONTENDERS, CONTIGUOUS_PEERS, LIMITS, NO_MLA, PAGED_PEERS, PEERS
from benchmarks.peers.workloads import WORKLOADS, Problem, Run
from benchmarks.timing import note, row

TURNS, SECONDS_A_TURN = 9, 0.05
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "HAL_CPU_ISA": "avx2",
}
# Huge pages, and a malloc that keeps what is freed, so that neither a call nor a workload waits for new pages.
TUNED_MEMORY = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
AVX2_NOTE = "All are held to AVX2, except that on AMD the MKL behind SDPA chooses its instructions for itself."


def seconds_a_call(run: Run) -> float:
    times = [time.perf_counter()]
    while times[-1] - times[0] < SECONDS_A_TURN:
        run()
        times.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(times))


def fastest_way(contender: str, problem: Problem) -> Run | str:
    """Of the ways whose output is right. If there is none, it returns what the last one failed with."""
    fastest, least, failure = None, math.inf, ""
    for prepare in CONTENDERS[contender]:
        try:
            run = prepare(problem)
            out = run()
            if contender not in LIMITS:
                problem.check(out)
            if (seconds := seconds_a_call(run)) < least:
                fastest, least = run, seconds
        except Exception as error:
            failure = " ".join(str(error).split())[-120:]
    return fastest or failure


def serve(contender: str) -> None:
    """Answers a workload's name with why it cannot race, if so, and an empty line with one turn's seconds a call."""
    replies, prepared, run = os.fdopen(os.dup(1), "w"), None, None
    os.dup2(2, 1)  # libraries print
    for name in map(str.strip, sys.stdin):
        if name:
            work = WORKLOADS[name].for_peers() if contender in PEERS else WORKLOADS[name]
            if work != prepared:
                prepared, run = work, None  # frees the last one first
                run = fastest_way(contender, Problem(work))
            reply = None if callable(run) else run
        else:
            reply = seconds_a_call(run)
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


def race(name: str, workers: dict[str, subprocess.Popen[str]], notes: set[str]) -> dict[str, float]:
    """Prints a table row, adds a note for each peer that is left out, and returns kv-hal's speed over the others'."""
    entered = []
    for contender, worker in workers.items():
        if (failure := ask(worker, name)) is None:
            entered.append(contender)
        elif contender in PEERS:
            notes.add(f"Where {contender} is left out: {failure}")
        else:
            sys.exit(f"{contender} failed on {name}: {failure}")
    turns = [{each: ask(workers[each], "") for each in entered} for _ in range(TURNS)]
    for turn in turns:
        turn["limit"] = max(turn[each] for each in LIMITS)
    ratios = {each: statistics.median(turn[each] / turn["kv-hal"] for turn in turns) for each in turns[0]}
    cells = [f"{ratios[each]:.2f}" if each in ratios else "" for each in ("limit", *PEERS)]
    row(name, f"{statistics.median(turn['kv-hal'] for turn in turns) * 1e3:.3g}", *cells)
    return ratios


def draw(results: dict[str, dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7.5, 0.36 * len(results) + 0.9), layout="constrained")
    groups = {
        "the faster of IPEX and OpenVINO, paged": (PAGED_PEERS, "#1f6fb2"),
        "the faster of SDPA and llama.cpp, contiguous": (CONTIGUOUS_PEERS, "#b9c2cc"),
    }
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
    parser.add_argument("--ggml", default="", help="the folder of libggml.so (default: llama-cpp-python's)")
    parser.add_argument("--only", nargs="+", default=[""], help="run the workloads whose name holds one of these")
    parser.add_argument("--skip", nargs="+", default=[], help="leave out those whose name holds one of these")
    parser.add_argument("--avx2", action="store_true", help="hold kv-hal, the limit and the peers to AVX2")
    parser.add_argument("--all-peers", action="store_true", help="fail if a peer is missing or broken")
    parser.add_argument("--chart", help="draw the results in this SVG file")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    wanted = (name for name in WORKLOADS if any(text in name for text in args.only))
    if not (names := [name for name in wanted if not any(text in name for text in args.skip)]):
        parser.error(f"That leaves none of {list(WORKLOADS)}")
    if not shutil.which(args.ipex_python):
        parser.error(f"{args.ipex_python} is no interpreter: `make peer-speed` makes one with IPEX")
    notes: set[str] = set()
    environment = os.environ | {"GGML_FOLDER": args.ggml} | (AVX2_ONLY if args.avx2 else {})
    workers = {
        name: subprocess.Popen(
            [args.ipex_python if name == "IPEX" else sys.executable, "-B", "-m", __spec__.name, "--serve", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment | ({} if name == "kv-hal" else TUNED_MEMORY),
        )
        for name in CONTENDERS
    }
    try:
        row("Workload", "kv-hal, ms", "Of the limit", *PEERS)
        results = {name: race(name, workers, notes) for name in names}
    finally:
        for worker in workers.values():
            worker.kill()
    for each in sorted(notes):
        note(each)
    if args.avx2:
        note(AVX2_NOTE)
    if args.all_peers and not all(each.endswith(NO_MLA) for each in notes):
        sys.exit("Without that peer, these figures would flatter kv-hal.")
    return draw(results, args.chart) if args.chart else None


if __name__ == "__main__":
    main()
