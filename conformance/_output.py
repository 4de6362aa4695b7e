"""Standard streams on which any text is safe to print, whether it came from a backend, its driver or the user."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class ClosedPipe(BaseException):
    """The reader has closed the pipe. This is no OSError, which argparse would catch and rich would exit on."""


def printable(text: object) -> str:
    """Escapes the characters that a terminal would obey, and those that XML cannot hold."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _Stream(io.TextIOBase):
    """Passes on what it can encode, at once. The suite's own styles go through, so callers use `printable`."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding or "utf-8"

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        try:
            self._stream.write(text.encode(self.encoding, "replace").decode(self.encoding))
            self._stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())  # or the flush at exit fails again
            if isinstance(error, BrokenPipeError):
                raise ClosedPipe from None
            raise
        return len(text)


@contextlib.contextmanager
def safe_streams() -> Iterator[None]:
    with contextlib.redirect_stdout(_Stream(sys.stdout)), contextlib.redirect_stderr(_Stream(sys.stderr)):
        yield
