"""Closes the holes that eviction leaves, with the fewest moves."""

import numpy as np


def sources(keep: np.ndarray) -> np.ndarray:
    """For keep [heads, entries], the old index of each entry afterwards, or -1 past a head's new length.

    A survivor within the new length stays where it is. The others fill the holes.
    """
    lengths = keep.sum(1)
    indices = np.arange(keep.shape[1])
    inside = indices < lengths[:, None]
    moved: np.ndarray = np.where(inside, indices, -1)
    moved[inside & ~keep] = (keep & ~inside).nonzero()[1]
    return moved[:, : lengths.max()]
