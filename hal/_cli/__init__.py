"""The `hal` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`.

Subcommands just print and raise: errors, warnings, Ctrl-C and the standard streams are dealt with here.
"""

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from hal import __version__
from hal._cli.output import ClosedPipe, guarded_streams
from hal._core.errors import HalError, summarise

_COMMANDS = ("backends", "generate", "plan")
_WRONG_REQUEST, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141


def run_as_program() -> NoReturn:
    """`main`, for a process that does nothing else."""
    # A KeyboardInterrupt can be swallowed by a library's import, abort its native code, or wait for its download
    # threads. The commands have nothing to clean up, so they leave at once.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    sys.exit(main())


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with guarded_streams():
            return _run(argv)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except ClosedPipe:
        return _CLOSED_PIPE


def _run(argv: Sequence[str] | None) -> int:
    stderr = sys.stderr  # the guarded one, even while progress bars have the terminal
    try:
        args = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"hal: warning: {message}", file=stderr)
            return int(args.run(args))
    except Exception as error:
        print(f"hal: error: {error if isinstance(error, HalError) else summarise(error)}", file=stderr)
        return _WRONG_REQUEST


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hal", description="A paged KV cache and attention, on any device.")
    parser.add_argument("--version", action="version", version=f"kv-hal {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")  # only now, because it imports torch
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=module.run)
    return parser
