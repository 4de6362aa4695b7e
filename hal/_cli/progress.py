"""Tells the user on stderr what a slow command is doing."""

import sys
import time

from hal._cli.output import status_line

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 5.0


class Progress:
    """A terminal gets one line that is rewritten. A log gets a line for each stage, and a count now and then."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self._line = status_line()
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
