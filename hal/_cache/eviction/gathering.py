"""Gathers one step's key scores, for those of its sequences that will be evicted from."""

from typing import Any, cast

import numpy as np
import torch

from hal._backend.plan import Plan
from hal._cache.eviction.ranking import Entries
from hal._cache.eviction.scores import add_step, first_scoring_query
from hal._cache.lists import PageLists
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._core.errors import HalError
from hal._core.layer import LayerCache
from hal._core.meta import ForwardMeta
from hal._core.tensors import require_dense

_MOST_PADDING = 16  # as a multiple of the entries
_SMALL_BATCH = 1 << 20  # entries, up to which padding does not matter


def scoring_queries(sequence: Sequence, tokens: int) -> int:
    """How many of the last queries of its next step score its keys."""
    if sequence.policy is None:
        return 0
    end = sequence.length + tokens
    return end - first_scoring_query(sequence.policy, sequence.prompt_length, sequence.length, end)


def writes_scores(sequence: Sequence, tokens: int) -> bool:
    """Whether its next step writes the score fields of all its evictable pages."""
    if sequence.policy is None:
        return False
    keeps_scores = sequence.has_scores and (sequence.due is None or sequence.policy.when != "prompt")
    return keeps_scores or scoring_queries(sequence, tokens) > 0


class SequenceScores:
    """One sequence's scores during a step. They reach its pages on commit, or sooner if it is being sent."""

    def __init__(self, pool: Pool, sequence: Sequence, lists: PageLists, counts: np.ndarray, tokens: int) -> None:
        assert sequence.policy is not None
        self.sequence, self._policy, self._start = sequence, sequence.policy, sequence.length
        self._entries = Entries(pool, lists, counts, sequence.length + tokens)
        self._earlier, self._positions = self._entries.read(tokens if sequence.has_scores else self._entries.length)
        with torch.inference_mode(False):
            self.gathered = torch.zeros(self._earlier.shape, dtype=torch.float32, device=self._earlier.device)
        self._score_lanes, self._stored_early = pool.geometry.score_lanes, False

    def store_early(self, layer: int) -> None:
        if (lanes := self._score_lanes.get(layer)) is not None:
            self._stored_early = True
            self.store(self.totals(lanes), lanes)

    def undo(self) -> None:
        if self._stored_early:
            self.store(self._earlier)

    def totals(self, lanes: slice = slice(None)) -> torch.Tensor:
        prompt = self.sequence.prompt_length
        positions = self._positions[lanes] if self._start < prompt else None
        ends_prompt = self._entries.length >= prompt
        return add_step(self._policy, self._earlier[lanes], self.gathered[lanes], positions, ends_prompt)

    def store(self, totals: torch.Tensor, lanes: slice = slice(None)) -> None:
        self._entries.write(totals, self._positions[lanes], lanes)

    def outcome(self, totals: torch.Tensor) -> tuple[np.ndarray | None, bool]:
        """The survivors of an eviction that the step makes due, and whether the sequence then has scores."""
        return self._entries.outcome(self._policy, self.sequence.prompt_length, totals, self._positions)


class StepScores:
    """The scores of one step. `by_place` holds them for each sequence whose scores the step writes."""

    def __init__(
        self, pool: Pool, sequences: list[Sequence], q_lens: tuple[int, ...], lists: PageLists, kv_lens: np.ndarray
    ) -> None:
        self.by_place: dict[int, SequenceScores] = {}
        self._backend, self._geometry, self._lists, self._kv_lens = pool.backend, pool.geometry, lists, kv_lens
        self._queries: dict[int, slice] = {}  # by place, those of the step's queries that score
        self._pending: set[int] = set()
        if not pool.geometry.score_span:
            return
        chosen, stop, lanes = np.zeros(sum(q_lens), dtype=bool), 0, np.arange(kv_lens.shape[1])
        for place, (sequence, tokens) in enumerate(zip(sequences, q_lens, strict=True)):
            stop += tokens
            if writes_scores(sequence, tokens):
                self._queries[place] = slice(stop - scoring_queries(sequence, tokens), stop)
                chosen[self._queries[place]] = True
                own = lists.select(lanes + place * len(lanes))
                self.by_place[place] = SequenceScores(pool, sequence, own, kv_lens[place], tokens)
        if chosen.any():
            self._chosen = torch.from_numpy(chosen).to(pool.backend.device)
            self._pending = set(pool.geometry.score_lanes)
        self._scored_layers = set(self._pending)

    def run(self, layer: int, plan: Plan, q: torch.Tensor, cache: LayerCache, options: dict[str, Any]) -> torch.Tensor:
        if not self.by_place or layer not in self._scored_layers:
            return cast(torch.Tensor, plan.run(q, cache, **options))
        lengths = self._kv_lens[:, self._geometry.lanes[layer]]
        width = int(lengths.max())
        if lengths.size * width <= _MOST_PADDING * lengths.sum() + _SMALL_BATCH:
            batch = torch.zeros((*lengths.shape, width), dtype=torch.float32, device=cache.device)
            out: torch.Tensor = plan.run(q, cache, scores=batch, score_queries=self._chosen, **options)
            for place in self.by_place:
                self._add(layer, place, batch[place])
        else:
            # A plan pads every sequence's scores to the longest's, so here each is scored by a plan of its own.
            for place in self.by_place:
                self._add(layer, place, self._score_alone(layer, place, q, cache, options.get("sinks")))
            out = plan.run(q, cache, **options)
        self._pending.discard(layer)
        return out

    def _add(self, layer: int, place: int, scores: torch.Tensor) -> None:
        gathered = self.by_place[place].gathered
        width = min(gathered.shape[1], scores.shape[1])
        gathered[self._geometry.score_lanes[layer], :width] += scores[:, :width]

    def _score_alone(
        self, layer: int, place: int, q: torch.Tensor, cache: LayerCache, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        geometry, queries = self._geometry, self._queries[place]
        lengths = self._kv_lens[place, geometry.lanes[layer]][None]
        lists = self._lists.select(geometry.list_numbers(np.array([place]), geometry.lanes[layer])[0])
        blocks, q = geometry.blocks(layer, lists, lengths[0]), require_dense("q", q)[queries]
        parts = map(torch.from_numpy, (blocks.pages, blocks.offsets, lengths, np.array([len(q)])))
        meta = ForwardMeta.ragged(*parts, block_size=cache.spec.block_size)
        scores = torch.zeros((*lengths.shape, int(lengths.max())), dtype=torch.float32, device=cache.device)
        self._backend.plan(cache.spec, geometry.attentions[layer], meta).run(q, cache, scores=scores, sinks=sinks)
        return scores[0]

    def require_all(self) -> None:
        if self._pending:
            raise HalError(
                f"Layer {min(self._pending)} gathered no scores, which eviction needs, so the step was abandoned. "
                "Attend every layer with step.attend."
            )
