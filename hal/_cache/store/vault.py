"""What the store needs of the place where its bytes lie, and how a failure there is reported."""

import contextlib
import time
import warnings
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hal._core.errors import summarise

_PAUSE_SECONDS = 10.0


class Vault(Protocol):
    """Holds records under names of hexadecimal digits. Any call may fail, or never return."""

    description: str
    """Where it is, without any password."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def read(self, names: Sequence[str], into: np.ndarray) -> list[int | None]:
        """Fills the rows of uint8 [names, bytes], and returns each record's true size, or None if it is gone."""

    def write(self, names: Sequence[str], records: np.ndarray) -> None:
        """Stores the rows of uint8 [names, bytes]. A reader sees a record whole or not at all."""

    def touch(self, names: Sequence[str]) -> None:
        """Marks records as used, in this order."""

    def members(self, group: str, most: int) -> list[bytes]:
        """Up to `most` of the texts that `join` has added to a group."""

    def join(self, group: str, text: bytes) -> None: ...


class Health:
    """Warns once of each kind of trouble. After a time-out the store rests, so that each call does not wait again."""

    def __init__(self, description: str, timeout: float) -> None:
        self._description, self.timeout = description, timeout
        self._warned: set[str] = set()
        self._rests_until = 0.0

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rests_until

    def timed_out(self) -> None:
        self._rests_until = time.monotonic() + _PAUSE_SECONDS
        self._warn("failure", f"did not answer within {self.timeout:g} s")

    def failed(self, error: BaseException) -> None:
        if isinstance(error, TimeoutError):
            self.timed_out()
        else:
            self._warn("failure", f"failed ({summarise(error)})")

    def damaged(self) -> None:
        self._warn("damage", "has a damaged record, which will be written again")

    def _warn(self, kind: str, what: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            message = f"The prefix store at {self._description} {what}. Prefixes that it cannot supply are computed."
            with contextlib.suppress(RuntimeWarning):  # even where warnings are errors, this must fail no step
                warnings.warn(message, RuntimeWarning, stacklevel=2)
