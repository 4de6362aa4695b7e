"""The conformance suite. Run `hal-conformance`, or put `cases` under pytest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hal_conformance._results import Request, Result

__all__ = ["Case", "cases"]


@dataclass(frozen=True)
class Case:
    """One check of one backend. `str(case)` is its name."""

    name: str
    _run: Callable[[], Result] = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def run(self) -> None:
        """Raises AssertionError if a clause is broken, and unittest.SkipTest if the backend rightly refuses."""
        result = self._run()
        if result.status == "failed":
            raise AssertionError(result.explain())
        if result.status == "unsupported":
            import unittest  # the command starts sooner without it

            raise unittest.SkipTest(result.message)


def cases(
    backend: str | None = None,
    *,
    device: str | None = None,
    arch: str | None = None,
    emulate: bool = False,
    full: bool = False,
) -> list[Case]:
    """The cases that `hal-conformance` runs with the same options. An absent device is a `hal.HalError`."""
    from hal_conformance._session import Session  # the command's own process does without torch

    session = Session(Request(backend=backend, device=device, arch=arch, emulate=emulate, full=full))
    return [Case(name, partial(session.run, recipe)) for name, recipe in session.recipes.items()]
