"""Runs the checks that need an NVIDIA GPU, the most valuable first, for a limited time. Run it again to go on.

Each unit of work is a process of its own, so a sticky CUDA error or a missed target fails only that unit. Its result is
saved as it ends, and holds until the sources change. Exit status: 0 all passed, 1 a unit failed, 3 there is more to do.

`make gpu-check` runs this offline, with the machine's own torch (2.11 or newer), Triton, CuPy 14, pytest and
transformers. GPU_FLAGS passes options, as in GPU_FLAGS="--piece speed --seconds 3600 --retry". Verdicts and logs go
under build/gpu/results. How long the whole takes on a device is not known. The pieces are:

    proof        the kernels' proofs for four pairs of specs; it fails if a kernel is passed over, or if a pair takes
                 a second beyond compiling
    short        every fifth case of the default conformance run
    speed        timings beside torch's SDPA and FlexAttention, and of `select`; it fails if decode is under 90% of
                 copy bandwidth, or if prefill is slower than SDPA
    pool         the pool, a request's transfer to and from the host, and a tiny model
    device       graph capture, streams, several devices, and the rules for masks
    conformance  the rest of the default conformance run
    sweep        many tile sizes; it prints the best as lines to paste into backends/cuda/_backend.py
    flashinfer   the attention cases with HAL_KERNEL=flashinfer, if that library is installed
    large, full  the cases that --full adds
"""

import argparse
import contextlib
import hashlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
SOURCE_FOLDERS = "hal", "backends", "conformance", "benchmarks", "tests/backends/gpu"
PIECES = "proof", "short", "speed", "pool", "device", "conformance", "sweep", "flashinfer", "large", "full"
SHORT_STRIDE = 5
PASSED, FAILED, UNFINISHED = 0, 1, 3


@dataclass(frozen=True)
class Unit:
    name: str
    arguments: tuple
    """Of Python."""
    environment: dict = field(default_factory=dict)
    shows_output: bool = False


@dataclass(frozen=True)
class Pieces:
    """A method for each of PIECES gives its units."""

    jobs: int
    rehearse: bool

    @property
    def emulate(self):
        return ("--emulate",) if self.rehearse else ()

    def proof(self):
        return self._parts("benchmarks.gpu_proof")

    def short(self):
        return self._batches(self._default_cases()[::SHORT_STRIDE])

    def speed(self):
        return self._parts("benchmarks.gpu") + self._parts("benchmarks.gpu_select")

    def pool(self):
        return self._tests("tests/backends/gpu/test_device_pool.py")

    def device(self):
        return self._tests("tests/backends/gpu/test_device.py")

    def conformance(self):
        return self._batches([name for place, name in enumerate(self._default_cases()) if place % SHORT_STRIDE])

    def sweep(self):
        return self._parts("benchmarks.gpu_tiles")

    def flashinfer(self):
        if importlib.util.find_spec("flashinfer") is None:
            return []
        attending = [name for name in self._default_cases() if name.startswith(("attend/", "probe/", "plan/"))]
        # It compiles each variant with nvcc, for about a minute.
        return self._batches(attending, "--timeout", "400", environment={"HAL_KERNEL": "flashinfer"})

    def large(self):
        """One at a time: side by side they would take most of a GPU's memory."""
        return self._batches([name for name in self._cases("--full") if name.startswith("large/")], "--full", size=1)

    def full(self):
        done = set(self._default_cases())
        rest = [name for name in self._cases("--full") if name not in done and not name.startswith("large/")]
        return self._batches(rest, "--full")

    def _default_cases(self):
        return [name for name in self._cases() if not name.startswith("large/")]

    def _cases(self, *flags):
        return _output("-m", "hal_conformance", "--backend", "cuda", *self.emulate, *flags, "--list").splitlines()

    def _batches(self, cases, *flags, size=None, environment=None):
        size, units = size or 8 * self.jobs, []
        for first in range(0, len(cases), size):
            batch = cases[first : first + size]
            options = "--backend", "cuda", *self.emulate, *flags, "--jobs", str(min(self.jobs, len(batch)))
            arguments = "-m", "hal_conformance", *options, *(f"--case={name}" for name in batch)
            units.append(Unit(f"{len(batch)} cases from {batch[0]}", arguments, environment or {}))
        return units

    def _parts(self, module):
        names = _output("-m", module, "--list").splitlines()
        return [Unit(name, ("-m", module, *self.emulate, name), shows_output=True) for name in names]

    def _tests(self, file):
        names = re.findall(r"^def (test_\w+)", (ROOT / file).read_text(), re.MULTILINE)
        return [
            Unit(name, ("-m", "pytest", "-q", "--confcutdir=tests/backends/gpu", "-m", "full", f"{file}::{name}"))
            for name in names
        ]


def _output(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def sources_digest():
    digest = hashlib.sha256()
    for folder in SOURCE_FOLDERS:
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class Results:
    """A folder with a log for each unit, and a JSON file for each that has ended."""

    def __init__(self, folder):
        self.folder = folder

    def log(self, piece, unit):
        path = self.folder / piece / f"{re.sub(r'[^A-Za-z0-9]+', '-', unit.name)}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def verdict(self, piece, unit):
        with contextlib.suppress(FileNotFoundError):
            return json.loads(self.log(piece, unit).with_suffix(".json").read_text())["verdict"]

    def save(self, piece, unit, verdict, seconds):
        draft = self.log(piece, unit).with_suffix(".draft")
        draft.write_text(json.dumps({"unit": unit.name, "verdict": verdict, "seconds": round(seconds, 1)}))
        draft.replace(draft.with_suffix(".json"))


def run_unit(unit, log, seconds):
    """Its exit status, or None if the time ran out."""
    with log.open("w") as file:
        command, environment = [sys.executable, *unit.arguments], os.environ | unit.environment
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, process_group=0)
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()


def run_pieces(pieces, results, seconds, retry=False):
    """pieces: pairs of a name and its units. With `retry`, units that failed before run again."""
    deadline, has_run, status = time.monotonic() + seconds, False, PASSED
    for piece, units in pieces:
        for unit in units:
            verdict, log, start = results.verdict(piece, unit), results.log(piece, unit), time.monotonic()
            if verdict is None or (retry and verdict != "passed"):
                code = run_unit(unit, log, deadline - start) if start < deadline else None
                # A unit that had all the time to itself would not fit the next run either.
                if code is None and (has_run or start >= deadline):
                    print(f"Out of time at {piece}: {unit.name}. Run this again to go on.")
                    return UNFINISHED
                verdict, has_run = {0: "passed", None: "timed out"}.get(code, "failed"), True
                results.save(piece, unit, verdict, time.monotonic() - start)
            print(f"{piece}: {unit.name}: {verdict}" + ("" if verdict == "passed" else f" ({log})"), flush=True)
            if unit.shows_output:
                print(log.read_text(), end="", flush=True)
            status = status if verdict == "passed" else FAILED
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--piece", action="append", choices=PIECES, help="by default all, in this order")
    parser.add_argument("--seconds", type=float, default=450, help="stop after this long")
    parser.add_argument("--jobs", type=int, default=12, help="conformance workers")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu/results")
    parser.add_argument("--retry", action="store_true", help="run failed units again")
    parser.add_argument("--rehearse", action="store_true", help="run the first unit of each piece, emulated")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running unit is stopped too
    if not args.rehearse:  # or, without a GPU, tests would skip or emulate and count as passed
        print(_output("-c", "import hal; print(hal.get_backend('cuda').describe())"), end="")
    source = Pieces(args.jobs, args.rehearse)
    pieces = ((name, getattr(source, name)()[: 1 if args.rehearse else None]) for name in args.piece or PIECES)
    results = Results(args.results / (sources_digest() + "-rehearsal" * args.rehearse))
    print(f"Results are kept in {results.folder}.")
    return run_pieces(pieces, results, args.seconds, args.retry)


if __name__ == "__main__":
    sys.exit(main())
