"""Block tables as one flat run of ids, so that a long list costs the short ones nothing."""

from dataclasses import dataclass

import numpy as np
import torch

from hal._core.errors import HalError


@dataclass(frozen=True, eq=False)
class RaggedTables:
    """List i is `block_ids[offsets[i]:offsets[i + 1]]`, and its last id holds its last key."""

    block_ids: torch.Tensor
    offsets: torch.Tensor
    """[lists + 1], on the host."""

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
