"""Block tables as one flat run of ids, so that a long list costs the short ones nothing."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from hal._core.errors import HalError
from hal._core.tensors import index_tensor, too_many
from hal._core.values import MOST_INDICES

_MOST_PADDING = 1 << 16


@dataclass(frozen=True, eq=False)
class RaggedTables:
    """List i is `block_ids[offsets[i]:offsets[i + 1]]`, and its last id holds its last key."""

    block_ids: torch.Tensor
    offsets: torch.Tensor
    """[lists + 1], on the host."""
    from_first: bool = False
    """If set, each list starts at its first key and may go on past its last, as the rows of a dense table do."""

    @classmethod
    def if_uneven(cls, tables: object) -> Self | None:
        """Flattens a Python list of each sequence's ids, if a dense table of them would be mostly padding."""
        if not isinstance(tables, list | tuple) or not all(isinstance(ids, list | tuple | range) for ids in tables):
            return None
        if any(isinstance(ids, range) and ids[MOST_INDICES:] for ids in tables):  # `len` may overflow
            raise too_many("block_tables")
        counts = [len(ids) for ids in tables]
        if len(counts) * max(counts, default=0) <= 2 * sum(counts) + _MOST_PADDING:
            return None
        if sum(counts) > MOST_INDICES:
            raise too_many("block_tables")
        block_ids = index_tensor("block_tables", list(itertools.chain.from_iterable(tables)), padding=-1)
        return (
            cls(block_ids, torch.from_numpy(np.cumsum([0, *counts])), from_first=True) if block_ids.ndim == 1 else None
        )

    def cut_to(self, counts: np.ndarray) -> Self:
        """The first `counts[i]` ids of each list i, which has at least that many."""
        offsets = np.concatenate([[0], np.cumsum(counts)])
        places = np.repeat(self.offsets.numpy()[:-1] - offsets[:-1], counts) + np.arange(offsets[-1])
        return type(self)(self.block_ids[torch.from_numpy(places)], torch.from_numpy(offsets))

    def checked_offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """An int64 copy of the offsets, and how many ids each list has."""
        offsets = self.offsets.numpy().astype(np.int64)
        counts = offsets[1:] - offsets[:-1]
        if offsets[0] != 0 or offsets[-1] != len(self.block_ids) or min(offsets.min(), counts.min(initial=0)) < 0:
            raise HalError(
                f"table_offsets must start at 0, never decrease, and end at the {len(self.block_ids)} block_ids."
            )
        return offsets, counts

    def dense(self, ends: np.ndarray | None, padding: int) -> torch.Tensor:
        """[lists, the largest end], with list i in the columns before `ends[i]`. By default lists start at 0."""
        offsets, counts = self.checked_offsets()
        ends = counts if ends is None else np.maximum(ends, counts)
        width = int(ends.max(initial=0))
        shifts = np.arange(len(counts)) * width + ends - offsets[1:]
        places = torch.from_numpy(np.repeat(shifts, counts) + np.arange(offsets[-1]))
        tables = self.block_ids.new_full((len(counts), width), padding)
        tables.view(-1)[places.to(tables.device)] = self.block_ids
        return tables
