"""What the pool knows of one request, apart from what its cache groups keep for it."""

import dataclasses
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from hal._cache.eviction import Eviction
from hal._cache.host import HostPages, Loading
from hal._cache.tables import BlockTable
from hal._cache.tokens import TokenArray
from hal._core import values
from hal._core.errors import HalError, summarise

Task = Callable[[], object]
"""A part of a change to the pool. It cannot fail, and running it twice does no harm."""

_log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Request:
    tokens: TokenArray
    """The token ids that are known. Until the prompt has run, there are more of them than `length`."""
    adapter: str | None
    salt: str | None
    model: str | None
    """What identified the weights when it entered the pool."""
    prompt_length: int
    eviction: Eviction | None
    length: int = 0
    steady: bool = False
    """Nothing has happened to it since a plain commit, so its last pages are its own, and hold no dropped token."""

    # Prefixes.
    barred: bool = False
    """Its pages are not what the model would compute for its tokens, so they must never become a prefix."""
    digests: list[bytes] = field(default_factory=list)
    published: int = 0
    """Tokens whose pages have been offered as a prefix."""
    hit: int = 0
    """The length of its prefix hit, or 0 once the prompt has run. Until then, steps must follow the prompt."""
    resume_points: tuple[int, ...] = ()
    """Lengths from which another request is likely to go on."""

    # Where it is.
    offloaded: tuple[HostPages, list[BlockTable]] | None = None
    """Its pages on the host, and each group's table, whose page numbers are stale."""
    loading: Loading | None = None
    fault: str | None = None
    """Why its data cannot be trusted. It can only be freed."""

    def copy(self) -> "Request":
        return dataclasses.replace(self, tokens=self.tokens[:], digests=self.digests[:])

    def require_resident(self, name: Hashable) -> None:
        if self.offloaded is not None:
            raise HalError(f"Request {values.show(name)} is offloaded. Restore it first.")
        if self.fault is not None:
            raise HalError(f"Storing request {values.show(name)} failed ({self.fault}). Free it.")

    def finish_loading(self) -> None:
        if self.loading is not None:
            self.loading.wait()
            self.loading = None

    def writing(self, write: Callable[[], object]) -> Task:
        """Makes a task of a write to its pages. By then a change cannot be undone, so a failure marks it as faulty."""

        def task() -> None:
            try:
                write()
            except Exception as error:
                self.fault, self.barred, self.steady = summarise(error), True, False
                _log.warning("A request's data could not be stored, so it can only be freed.", exc_info=True)

        return task
