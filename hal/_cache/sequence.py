"""What the pool knows of one request."""

import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from hal._cache.counter import LayerCounter
from hal._cache.eviction.policy import Eviction
from hal._cache.geometry import Geometry
from hal._core import values
from hal._core.errors import HalError

TokenIds = Iterable[int] | torch.Tensor


def token_array(tokens: object) -> "array.array[int]":
    listed = tokens.tolist() if isinstance(tokens, torch.Tensor | np.ndarray) else tokens
    try:
        if isinstance(listed, list | tuple | range | array.array):
            return array.array("q", listed)
    except (TypeError, OverflowError):
        pass
    raise HalError(f"tokens must be a flat list or tensor of integer token ids, not {values.show(tokens)}.")


@dataclass(slots=True, eq=False)
class Sequence:
    """Its arrays and tensors are replaced, never changed in place, so a fork may share them."""

    table: np.ndarray
    """int32 [rows, columns]: each row's pages, -1 where there is none. It is as wide as its longest row."""
    first: np.ndarray
    """[rows]: the first entry that a row still holds. Earlier ones fell out of its window."""
    tokens: "array.array[int]"
    """The ids that are known, from the first on: more than `length` within the prompt."""
    adapter: str | None
    salt: str | None
    prompt_length: int
    policy: Eviction | None
    length: int = 0
    digests: list[bytes] = field(default_factory=list)
    publishes: bool = True
    published: int = 0
    """Tokens whose pages have been offered to the prefix cache."""
    may_share_tail: bool = False
    evicted: np.ndarray | None = None
    """[rows]: how many entries each row has lost to eviction."""
    evicted_at: int = 0
    """The length at the last eviction. Entries since then are in token order."""
    positions: np.ndarray | None = None
    """[evictable rows, entries]: the tokens that the last eviction left, padded with -1."""
    scores: torch.Tensor | None = None
    """float32 [evictable rows, entries]; it may stop short of the latest entries."""
    due: bool = False
    """It must be compressed before its next step."""
    offloaded: list[list[torch.Tensor]] | None = None
    """Each layer's blocks in host memory. Meanwhile `table` only says where pages belong."""
    loading: LayerCounter | None = None

    def pages(self) -> np.ndarray:
        """All of them, the last tokens' first: a prefix is useless without its start, which should be evicted last."""
        backwards = self.table.T[::-1]
        pages: np.ndarray = backwards[backwards >= 0]
        return pages

    def entries(self) -> np.ndarray:
        """[rows]: each row's length."""
        return np.full(len(self.table), self.length) if self.evicted is None else self.length - self.evicted

    def slots(self, geometry: Geometry, rows: slice | np.ndarray) -> np.ndarray:
        """[rows, entries] for rows of one span, with -1 where there is no entry."""
        lengths, span = self.entries()[rows], geometry.spans[rows][0]
        indices = np.arange(lengths.max())
        slots = self.table[rows][:, indices // span] * span + indices % span
        return np.where((indices >= self.first[rows, None]) & (indices < lengths[:, None]), slots, -1)

    def token_positions(self, geometry: Geometry) -> np.ndarray:
        """[evictable rows, entries]: each entry's token, padded with -1."""
        lengths = self.entries()[geometry.evictable, None]
        indices = np.arange(lengths.max())
        positions = np.where(indices < lengths, indices + (self.length - lengths), -1)
        if self.positions is not None:
            np.copyto(positions[:, : self.positions.shape[1]], self.positions, where=self.positions >= 0)
        return positions

    def finish_loading(self) -> None:
        if self.loading is not None:
            self.loading.wait()
            self.loading = None
