"""The `hal` command. Each subcommand is a module of the same name with `run(args)`, and arguments.py has the flags.

A subcommand only prints, and raises or returns a status. Errors, warnings, Ctrl-C and the standard streams are dealt
with here. Importing torch takes seconds, so nothing imports it before the arguments have been checked.
"""

import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from hal._cli.arguments import parse
from hal._cli.output import ClosedPipe, guarded_streams
from hal._core.errors import HalError, summarise

_WRONG_REQUEST, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141


def run_as_program() -> NoReturn:
    """Runs `main` in a process that does nothing else, and exits with its status."""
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
        args = parse(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"hal: warning: {message}", file=stderr)
            return importlib.import_module(f"{__name__}.{args.command}").run(args) or 0
    except Exception as error:
        print(f"hal: error: {error if isinstance(error, HalError) else summarise(error)}", file=stderr)
        return _WRONG_REQUEST
