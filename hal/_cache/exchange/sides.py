"""The pool's tensors and a sequence's slots, as a transfer takes them."""

import numpy as np
import torch

from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._core.fields import SCORE_FIELDS
from hal.transfer._rows.side import Shards, Side


def side_of(pool: Pool, shard: Shards, with_scores: bool) -> Side:
    extras = [
        {field: tensor for field, tensor in own.items() if with_scores or field not in SCORE_FIELDS}
        for own in pool.storage.extras
    ]
    return Side(pool.backend, pool.storage.layers, shard, extras, pool.geometry.states)


def slot_mappings(pool: Pool, sequence: Sequence, skipped: np.ndarray | None = None) -> list[torch.Tensor]:
    """Each layer's slots on the host, [entries] or [entries, kv_heads]. Layers with the same lanes get one tensor.

    skipped: [lanes], how many leading entries to leave out, as slot -1.
    """
    by_lanes: dict[range, torch.Tensor] = {}
    for lanes in dict.fromkeys(pool.geometry.lanes):
        slots = pool.slots(sequence, lanes)
        if skipped is not None:
            slots[:, : skipped[lanes.start]] = -1
        by_lanes[lanes] = torch.from_numpy(slots.T if pool.geometry.per_head else slots[0])
    return [by_lanes[lanes] for lanes in pool.geometry.lanes]
