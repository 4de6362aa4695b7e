"""Gathers one step's key scores, for those of its sequences that will be evicted from."""

from typing import Any, cast

import numpy as np
import torch

from hal._backend.plan import Plan
from hal._cache.eviction.scores import first_scoring_query
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._core.errors import HalError
from hal._core.layer import LayerCache


class StepScores:
    """Sequences get their scores only on commit, so an abandoned step leaves no trace."""

    def __init__(self, pool: Pool, sequences: list[Sequence], q_lens: tuple[int, ...], kv_lens: np.ndarray) -> None:
        self.by_sequence: dict[int, torch.Tensor] = {}
        """By place in the batch, float32 [evictable rows, entries]."""
        self._geometry, self._kv_lens = pool.geometry, kv_lens
        self._pending: set[int] = set()
        if not pool.geometry.per_head:
            return
        evictable, device = pool.geometry.evictable, pool.backend.device
        chosen, stop = np.zeros(sum(q_lens), dtype=bool), 0
        for index, (sequence, count) in enumerate(zip(sequences, q_lens, strict=True)):
            stop += count
            if sequence.policy is not None:
                end = sequence.length + count
                if scoring := end - first_scoring_query(sequence.policy, sequence.prompt_length, sequence.length, end):
                    chosen[stop - scoring : stop] = True
                    shape = len(evictable), int(kv_lens[index, evictable].max())
                    with torch.inference_mode(False):
                        self.by_sequence[index] = torch.zeros(shape, dtype=torch.float32, device=device)
        if self.by_sequence:
            self._chosen = torch.from_numpy(chosen).to(device)
            self._pending = set(pool.geometry.score_rows)

    def run(self, layer: int, plan: Plan, q: torch.Tensor, cache: LayerCache, options: dict[str, Any]) -> torch.Tensor:
        if not self.by_sequence or layer not in self._geometry.score_rows:
            return cast(torch.Tensor, plan.run(q, cache, **options))
        lengths = self._kv_lens[:, self._geometry.rows[layer]]
        batch = torch.zeros((*lengths.shape, int(lengths.max())), dtype=torch.float32, device=cache.device)
        out: torch.Tensor = plan.run(q, cache, scores=batch, score_queries=self._chosen, **options)
        for index, scores in self.by_sequence.items():
            width = min(scores.shape[1], batch.shape[2])
            scores[self._geometry.score_rows[layer], :width] += batch[index, :, :width]
        self._pending.discard(layer)
        return out

    def require_all(self) -> None:
        if self._pending:
            raise HalError(
                f"Layer {min(self._pending)} gathered no scores, which eviction needs, so the step was abandoned. "
                "Attend every layer with step.attend."
            )
