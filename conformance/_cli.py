"""Checks a kv-hal backend against the contract. Exit status: 0 fine, 1 a check failed, 2 a bad request."""

import argparse
import contextlib
import dataclasses
import fnmatch
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from hal_conformance._report import Report
from hal_conformance._results import Request, RequestError, Result
from hal_conformance._runner import Lost, Runner


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hal-conformance", description=__doc__)
    add = parser.add_argument
    add("--version", action="version", version=f"kv-hal {metadata.version('kv-hal')}")
    add("--backend", metavar="NAME", help="by default HAL_BACKEND, or else the best that is available")
    add("--device", help="such as cuda:1")
    add("--arch", help="the chip to assume, such as gfx942")
    add("--emulate", action="store_true", help="run the backend's own kernels on the CPU, on small cases")
    add("--shapes-only", action="store_true", help="check shapes and refusals alone; needs no device")
    add("--full", action="store_true", help="add wide sweeps, and offsets past 2^31 and 2^32")
    add("--speed", action="store_true", help="also time workloads against the device's measured limits")
    add("--case", action="append", metavar="PATTERN", help="run only the cases that match, such as 'write/*'")
    add("--list", action="store_true", help="print the cases' names and run none")
    add("--seed", type=int, default=0, help="draw other inputs")
    add("-x", "--fail-fast", action="store_true", help="stop at the first failure")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes, for kernels that are slow to compile")
    add("--timeout", type=float, metavar="SECONDS", help="for one case (30 in a plain run on a CPU, else 180)")
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--report", type=Path, metavar="FILE", help="write the JSON report to a file")
    add("--junit", type=Path, metavar="FILE", help="write JUnit XML to a file")
    return parser


def _request(args: argparse.Namespace) -> Request:
    clashes = "emulate shapes_only", "emulate speed", "emulate device", "shapes_only speed", "shapes_only full"
    for names in map(str.split, clashes):
        if all(getattr(args, name) for name in names):
            raise RequestError(
                " and ".join(f"--{n.replace('_', '-')}" for n in names) + " do not go together. Drop one."
            )
    if args.jobs < 1 or (args.timeout is not None and not args.timeout > 0):
        raise RequestError("--jobs and --timeout must be positive.")
    if args.speed and args.jobs > 1:
        raise RequestError("--speed needs the device to itself. Drop --jobs.")
    if args.backend is None:
        args.backend = os.environ.get("HAL_BACKEND", "").strip() or None
    if args.backend is None and (args.emulate or args.arch):
        raise RequestError("--emulate and --arch are about one backend. Name it with --backend.")
    for path in filter(None, (args.report, args.junit)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")  # fails now if it cannot be written, and leaves no stale report if the run is cut short
    return Request(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Request)})


def _select(cases: dict[str, str], patterns: list[str] | None) -> dict[str, str]:
    for pattern in patterns or ():
        if not fnmatch.filter(cases, pattern):
            raise RequestError(f"No case of this run matches {pattern!r}. --list prints their names.")
    return {name: x for name, x in cases.items() if any(fnmatch.fnmatchcase(name, p) for p in patterns or ["*"])}


def _run(args: argparse.Namespace) -> Report | None:
    start, request, console = time.monotonic(), _request(args), Console(stderr=True, markup=False, highlight=False)
    with Runner(request, args.jobs, args.timeout) as runner:
        try:
            worker, hello = runner.start()
        except Lost as error:
            evidence = "shapes-only" if request.shapes_only else "emulated" if request.emulate else "device"
            return Report(
                request=request,
                backend=request.backend or "the default backend",
                device=request.device or "its device",
                evidence=evidence,
                version=metadata.version("kv-hal"),
                results=[runner.lost(None, "start", error)],
            )
        for warning in hello.pop("warnings"):
            console.print(f"hal-conformance: warning: {warning}", soft_wrap=True)
        cases = _select(hello.pop("cases"), args.case)
        if args.list:
            print("\n".join(cases))
            return None
        report = Report(request=runner.request, selected=len(cases), partial=bool(args.case), **hello)
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task, said = progress.add_task(report.backend, total=len(cases)), time.monotonic()

            def record(result: Result) -> None:
                nonlocal said
                report.results.append(result)
                progress.advance(task)
                if not console.is_terminal and time.monotonic() - said > 5:  # a log gets a line now and then
                    console.print(f"{len(report.results)}/{len(cases)} cases, {report.counts()['failed']} failed")
                    said = time.monotonic()

            runner.run(worker, cases, args.fail_fast, record)
    report.seconds = time.monotonic() - start
    return report


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that a cancelled CI job leaves no hung worker behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with _unwinding_on_sigterm():
            report = _run(args)
        if report is not None:
            if args.report:
                args.report.write_text(json.dumps(report.as_json(), indent=1), encoding="utf-8")
            if args.junit:
                args.junit.write_text(report.as_junit(), encoding="utf-8")
            if args.json:
                print(json.dumps(report.as_json()))
            else:
                report.show(Console(markup=False, highlight=False, emoji=False))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    except (RequestError, OSError) as error:
        print(f"hal-conformance: error: {error}", file=sys.stderr)
        return 2
    return 0 if report is None or report.ok else 1
