"""Progress, tables, and standard streams on which any text is safe, be it a config's, a model's or a plugin's."""

import contextlib
import io
import os
import shutil
import sys
import time
from collections.abc import Iterator
from typing import TextIO

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_SPELLED_OUT = {code: repr(chr(code))[1:-1] for code in _CONTROLS if chr(code) not in "\n\t"}
_ERASE_LINE = "\r\x1b[K"
_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 5.0


class ClosedPipe(BaseException):
    """Nobody reads the output any more. It is no OSError, because rich and argparse would deal with that themselves."""


class _StatusLine:
    """A line on a terminal that stays only until the next one, or until anything else is printed."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self._shown = terminal, False

    def show(self, text: str) -> None:
        width = shutil.get_terminal_size().columns - 1  # a line that wraps could not be erased
        self._send(_ERASE_LINE + text.encode("unicode_escape").decode()[:width])
        self._shown = True

    def erase(self) -> None:
        if self._shown:
            self._shown = False
            self._send(_ERASE_LINE)

    def _send(self, text: str) -> None:
        self._terminal.write(text)
        self._terminal.flush()


class _GuardedStream(io.TextIOBase):
    """Spells out control characters, and replaces what the stream cannot encode.

    It never claims to be a terminal, so that libraries send it no escape codes of their own.
    """

    def __init__(self, stream: TextIO, status_line: _StatusLine | None) -> None:
        self.unguarded, self.status_line = stream, status_line

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.unguarded.encoding or "utf-8"

    def write(self, text: str) -> int:
        shown = text.translate(_SPELLED_OUT).encode(self.encoding, "replace").decode(self.encoding)
        if text and self.status_line is not None:
            self.status_line.erase()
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
    """Guards stdout and stderr."""
    # Python makes a stream None if the process started with it closed.
    stdout, stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))
    line = _StatusLine(stderr) if stderr.isatty() and os.environ.get("TERM") != "dumb" else None
    with (
        contextlib.redirect_stdout(_GuardedStream(stdout, line)),
        contextlib.redirect_stderr(_GuardedStream(stderr, line)),
    ):
        yield


@contextlib.contextmanager
def progress_bars() -> Iterator[bool]:
    """Lends stderr to progress bars, which move the cursor, if it is a terminal. Yields whether it is."""
    stderr = sys.stderr
    if isinstance(stderr, _GuardedStream) and stderr.status_line is not None:
        with contextlib.redirect_stderr(stderr.unguarded):
            yield True
    else:
        yield False


class Progress:
    """A terminal gets one line that is rewritten. A log gets a line for each stage, and a count now and then."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self._line = sys.stderr.status_line if isinstance(sys.stderr, _GuardedStream) else None
        self._shown_at = time.monotonic()

    def stage(self, text: str) -> None:
        self._shown_at = time.monotonic()
        if self.quiet:
            return
        if self._line is None:
            print(f"hal: {text}", file=sys.stderr)
        else:
            self._line.show(f"hal: {text}...")

    def count(self, text: str) -> None:
        """Shows how far a stage has come, unless something was shown a moment ago."""
        pause = _SECONDS_BETWEEN_LOG_LINES if self._line is None else _SECONDS_BETWEEN_REDRAWS
        if time.monotonic() - self._shown_at >= pause:
            self.stage(text)

    def result(self, text: str) -> None:
        """Prints a line that stays."""
        if not self.quiet:
            print(text, file=sys.stderr)


def counted(number: int, noun: str) -> str:
    """For example "1 token" or "2,048 tokens"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: int) -> str:
    """It is rounded up, so that it is enough when it is given back as --memory."""
    unit, name = next(((1 << bits, name) for bits, name in ((30, "GiB"), (20, "MiB")) if size >> bits), (1024, "KiB"))
    hundredths = (100 * size + unit - 1) // unit
    return f"{hundredths // 100}.{hundredths % 100:02} {name}"


def print_table(table: object, width: int | None = None) -> None:
    """Prints the cells as they are, with no markup, and with no styles even if the environment forces colour."""
    from rich.console import Console

    Console(markup=False, highlight=False, emoji=False, color_system=None, width=width).print(table)
