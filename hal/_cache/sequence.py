"""What the pool knows of one request, apart from its pages."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hal._cache.host import HostPages
from hal._cache.lists import PageLists
from hal._cache.loading import Loading
from hal._cache.policy import Eviction
from hal._cache.tokens import TokenArray


class Offloaded(NamedTuple):
    """A sequence's pages on the host. Only the columns of `lists` matter, as its page numbers are stale."""

    host: HostPages
    lists: PageLists


@dataclass(slots=True, eq=False)
class Sequence:
    """One request's record. Its numpy arrays are replaced, never changed, so a fork may share them."""

    tokens: TokenArray
    """The token ids that are known. Until the prompt has run, there are more of them than `length`."""
    adapter: str | None
    salt: str | None
    model: str | None
    """What identified the weights when it entered the pool."""
    prompt_length: int
    policy: Eviction | None
    length: int = 0
    received_from: np.ndarray | int = 0
    """[lanes]: the first token that an import brought, which may lie within a page."""
    may_share: bool = False
    """A page that its next step writes may have another holder, be published, or hold dropped tokens."""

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

    # Eviction.
    has_scores: bool = False
    """The score fields of its evictable pages are its own, and valid."""
    evicted: np.ndarray | int = 0
    """[lanes]: how many entries each lane has lost."""
    evicted_at: int = 0
    """The length at the last eviction. Entries since then are in token order."""
    due: np.ndarray | None = None
    """The survivors of an eviction that is chosen, but waits for room. See `moves.sources`."""

    # Where it is.
    offloaded: Offloaded | None = None
    loading: Loading | None = None
    fault: str | None = None
    """Why its data cannot be trusted. It can only be freed."""

    def copy(self) -> "Sequence":
        return dataclasses.replace(self, tokens=self.tokens[:], digests=self.digests[:])

    def finish_loading(self) -> None:
        if self.loading is not None:
            self.loading.wait()
            self.loading = None
