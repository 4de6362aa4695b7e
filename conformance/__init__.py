"""The conformance suite. Run `hal-conformance`, or put `cases` under pytest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hal_conformance._results import Request, Result

__all__ = ["Case", "cases"]


@dataclass(frozen=True)
class Case:
    """One check of one backend.

    Attributes:
        name: The name that `hal-conformance --list` prints, such as "write/bfloat16". `str(case)` gives it too.
    """

    name: str
    _run: Callable[[], Result] = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def run(self) -> None:
        """Runs the check in this process.

        Raises:
            AssertionError: If the backend breaks a clause of the contract.
            unittest.SkipTest: If the backend rightly refuses the case. pytest counts that as a skip.
        """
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
    """Lists the cases that `hal-conformance` runs with the same options.

    Args:
        backend: The backend's name. The default is `HAL_BACKEND`, or else the best that is available.
        device: The device to run on, such as "cuda:1".
        arch: The chip to assume, such as "gfx942".
        emulate: Whether to run the backend's own kernels on the CPU, on small cases.
        full: Whether to add the wide sweeps, and offsets past 2^31 and 2^32.

    Returns:
        The cases, none of which has run yet.

    Raises:
        HalError: If the backend is unknown or its device is absent.
    """
    from hal_conformance._session import Session  # the command's own process does without torch

    session = Session(Request(backend=backend, device=device, arch=arch, emulate=emulate, full=full))
    return [Case(name, partial(session.run, recipe)) for name, recipe in session.recipes.items()]
