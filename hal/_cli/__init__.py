"""The `hal` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from hal import __version__
from hal._cli import backends, generate, plan
from hal._core.errors import HalError, summarise

_COMMANDS = {"backends": backends, "generate": generate, "plan": plan}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hal", description="A paged KV cache and attention, on any device.")
    parser.add_argument("--version", action="version", version=f"kv-hal {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"hal: warning: {message}", file=sys.stderr)
            status = int(_COMMANDS[args.command].run(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    except Exception as error:
        print(f"hal: error: {error if isinstance(error, HalError) else summarise(error)}", file=sys.stderr)
        return 2
    return status
