"""Checks a kv-hal backend against the contract. It exits with 1 if a check fails, and 2 for a bad request."""

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import hal
from hal_conformance._output import ClosedPipe, printable, safe_streams
from hal_conformance._results import Request, RequestError

_CHECK_FAILED, _WRONG_REQUEST, _INTERRUPTED, _CLOSED_PIPE, _TERMINATED = 1, 2, 130, 141, 143
_CLASHES = "emulate shapes_only", "emulate speed", "emulate device", "shapes_only speed", "shapes_only full"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hal-conformance", description=__doc__)
    add = parser.add_argument
    add("--version", action="version", version=f"kv-hal {hal.__version__}")
    add("--backend", metavar="NAME", help="by default HAL_BACKEND, or else the best that is available")
    add("--device", help="such as cuda:1")
    add("--arch", help="the chip to assume, such as gfx942")
    add("--emulate", action="store_true", help="run the backend's own kernels on the CPU, on small cases")
    add("--shapes-only", action="store_true", help="check shapes and refusals alone; needs no device")
    add("--full", action="store_true", help="add wide sweeps, and offsets past 2^31 and 2^32, which map 17 GB")
    add("--speed", action="store_true", help="also time workloads against the device's measured limits")
    add("--case", action="append", metavar="PATTERN", help="run only the cases that match, such as 'write/*'")
    add("--list", action="store_true", help="print the cases' names and run none")
    add("--seed", type=int, default=0, help="draw other inputs")
    add("-x", "--fail-fast", action="store_true", help="stop at the first failure")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes, for kernels that are slow to compile")
    add("--timeout", type=float, metavar="SECONDS", help="for one case (30 in a plain run on a CPU, else 180)")
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--report", type=Path, metavar="FILE", help="write the JSON report to a file as the run goes")
    add("--resume", action="store_true", help="keep the results in --report's file, and run the other cases")
    add("--junit", type=Path, metavar="FILE", help="write JUnit XML to a file")
    return parser


def _request(args: argparse.Namespace) -> Request:
    for names in map(str.split, _CLASHES):
        if all(getattr(args, name) for name in names):
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in names)
            raise RequestError(f"{flags} do not go together. Drop one.")
    if args.jobs < 1 or (args.timeout is not None and not args.timeout > 0):
        raise RequestError("--jobs and --timeout must be positive.")
    if args.speed and args.jobs > 1:
        raise RequestError("--speed needs the device to itself. Drop --jobs.")
    if args.resume and args.report is None:
        raise RequestError("--resume goes on with a saved report. Name its file with --report.")
    if args.backend is None:
        args.backend = os.environ.get("HAL_BACKEND", "").strip() or None
    if args.backend is None and (args.emulate or args.arch):
        raise RequestError("--emulate and --arch are about one backend. Name it with --backend.")
    return Request(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Request)})


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into an orderly exit, so that a cancelled CI job leaves no worker behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = _parser().parse_args(argv)
        request = _request(args)
        from hal_conformance import _command  # only now, so that help and usage errors do not wait for its imports

        return 0 if _command.run(request, args) else _CHECK_FAILED
    except (RequestError, OSError) as error:
        print(printable(f"hal-conformance: error: {error}"), file=sys.stderr)
        return _WRONG_REQUEST


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with safe_streams(), _unwinding_on_sigterm():
            return _run(argv)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except ClosedPipe:
        return _CLOSED_PIPE
