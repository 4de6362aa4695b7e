"""Standard streams on which any text is safe to print, whether it came from a config, a model or a plugin."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.table import Table

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_SPELLED_OUT = {code: repr(chr(code))[1:-1] for code in _CONTROLS if chr(code) not in "\n\t"}


class ClosedPipe(BaseException):
    """Nobody reads the output any more. It is no OSError, because rich and argparse would deal with that themselves."""


class _GuardedStream(io.TextIOBase):
    """Spells out control characters, and replaces what the stream cannot encode.

    It never claims to be a terminal, so that libraries send it no escape codes of their own.
    """

    def __init__(self, stream: TextIO) -> None:
        self.unguarded = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.unguarded.encoding or "utf-8"

    def write(self, text: str) -> int:
        shown = text.translate(_SPELLED_OUT).encode(self.encoding, "replace").decode(self.encoding)
        try:
            self.unguarded.write(shown)
            self.unguarded.flush()
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.unguarded.fileno())  # or the flush at exit fails again
            if isinstance(error, BrokenPipeError):
                raise ClosedPipe from None
            raise
        return len(text)


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Guards stdout and stderr. Python makes one None if the process started with it closed."""
    stdout, stderr = (_GuardedStream(stream or io.StringIO()) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        yield


@contextlib.contextmanager
def progress_bars() -> Iterator[bool]:
    """Lends stderr to progress bars, which move the cursor, if it is a terminal. Gives whether it is."""
    stderr = sys.stderr
    if isinstance(stderr, _GuardedStream) and stderr.unguarded.isatty():
        with contextlib.redirect_stderr(stderr.unguarded):
            yield True
    else:
        yield False


def print_table(table: Table, width: int | None = None) -> None:
    """Prints the cells as plain text, with no styles even if the environment forces colour."""
    Console(markup=False, highlight=False, emoji=False, color_system=None, width=width).print(table)
