"""Per-head eviction (KV-Compress, arXiv 2410.00161)."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hal._backend.operands import joined
from hal._backend.plan import Plan
from hal._cache.batch import Batch
from hal._cache.blocks import BlockPool
from hal._cache.eviction import Eviction, protected
from hal._cache.groups.base import Deferred, State
from hal._cache.groups.compaction import Compaction
from hal._cache.groups.full import FullAttention, Tally
from hal._cache.groups.scores import Gathering, Scores, first_scoring_query, longest_hit, start_scores
from hal._cache.groups.windows import pages_touched
from hal._cache.request import Request, Task
from hal._cache.tables import BlockTable, pages_of, runs
from hal._core import values
from hal._core.errors import HalError
from hal._core.fields import SCORE_FIELDS, Field
from hal._core.layer import LayerCache
from hal._core.meta import ForwardMeta
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.tensors import require_dense
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import LayerMatch

_MOST_PADDING = 16  # as a multiple of the entries
_SMALL_BATCH = 1 << 20  # entries, up to which padding does not matter


def needs_positions(attention: AttentionSpec) -> bool:
    """Whether the attention assumes that a key's index is its token's position, which eviction makes untrue."""
    return attention.alibi or attention.mask or attention.key_ranges or attention.top_k is not None


class _Progress(NamedTuple):
    """How far a request's eviction has come."""

    has_scores: bool = False
    """The score fields of its pages are its own, and valid."""
    lost: np.ndarray | int = 0
    """[width]: how many entries each list has lost."""
    evicted_at: int = 0
    """Its length at the last eviction. Entries since then are in token order."""
    due: np.ndarray | None = None
    """The survivors of an eviction that is chosen, but waits for room."""


_UNTOUCHED = _Progress()


class Evicting(FullAttention):
    """Each head keeps the entries that a request's `Eviction` chooses, and every token if it has none."""

    grows_evenly = False

    def __init__(
        self, layers: dict[int, tuple[CacheSpec, AttentionSpec]], lists: dict[int, range], size: int, max_truncate: int
    ):
        super().__init__(layers, lists, size, max_truncate)
        self._progress: dict[Request, _Progress] = {}
        self._gathering: dict[int, Gathering] = {}

    def keep_scores(self) -> None:
        """Gives its pages room for scores. Without them it cannot evict, but takes requests that were evicted from."""
        self.fields = SCORE_FIELDS

    def _of(self, request: Request) -> _Progress:
        return self._progress.get(request, _UNTOUCHED)

    def _record(self, request: Request, **changes: Any) -> Task:
        return partial(self._progress.__setitem__, request, self._of(request)._replace(**changes))

    def _scores(self, blocks: BlockPool, request: Request, table: BlockTable, length: int) -> Scores:
        return Scores(blocks.buffers, self.lists, table, self.lengths(request, length), length)

    def peaks(self, prompt: int, new: int, chunk: int, eviction: Eviction | None) -> tuple[int, int]:
        during_prompt, afterwards = super().peaks(prompt, new, chunk, eviction)
        if eviction is None or eviction.when == "manual":
            return during_prompt, afterwards
        # Heads that keep only their protected blocks cannot make up for a budget that is smaller still.
        kept = max(eviction.evict_to_tokens + eviction.slack, protected(eviction) + self.span - 1)
        most = pages_touched(kept + (chunk if eviction.when == "continual" else new), self.span)
        return min(during_prompt, most) if eviction.when == "continual" else during_prompt, min(afterwards, most)

    def longest_hit(self, request: Request) -> int:
        most = super().longest_hit(request)
        return most if request.eviction is None else min(most, longest_hit(request.eviction, request.prompt_length))

    # Requests.

    def lengths(self, request: Request, length: int) -> np.ndarray:
        lengths: np.ndarray = np.full(self.width, length) - self._of(request).lost
        return lengths

    def fork(self, blocks: BlockPool, parent: Request, child: Request) -> None:
        super().fork(blocks, parent, child)
        self._progress[child] = self._of(parent)

    def forget(self, request: Request) -> None:
        self._progress.pop(request, None)

    def truncate(self, blocks: BlockPool, request: Request, length: int, prompt_length: int) -> Task:
        progress = self._of(request)
        if length < progress.evicted_at:
            raise HalError(
                f"Eviction reordered the first {progress.evicted_at} tokens, so they cannot be cut to {length}. "
                "Use Eviction(when='manual'), and compress after truncating."
            )
        due, has_scores = None, progress.has_scores and length > 0
        if request.eviction is not None and progress.due is not None and has_scores:
            scores = self._scores(blocks, request, self.tables[request], length)
            due, has_scores = scores.outcome(request.eviction, prompt_length, *scores.read())
        cut = super().truncate(blocks, request, length, prompt_length)
        record = self._record(request, due=due, has_scores=has_scores)
        return lambda: (cut(), record())

    def compress(self, blocks: BlockPool, request: Request, name: Hashable, budget: int | None) -> Sequence[Task]:
        policy = request.eviction
        if policy is None or policy.when == "prompt":
            raise no_running_scores(name)
        if not self._of(request).has_scores or (policy.when == "manual" and request.length < request.prompt_length):
            raise HalError(f"Request {values.show(name)} has no scores yet. Run the rest of its prompt first.")
        if budget is not None:
            policy = dataclasses.replace(policy, evict_to_tokens=budget)
        scores = self._scores(blocks, request, self.tables[request], request.length)
        sources = scores.survivors(policy, *scores.read())
        return [self._record(request, due=None)] if sources is None else self._compact(blocks, request, sources)

    def behind(self, batch: Batch) -> Sequence[Request]:
        return [request for request in batch.requests if self._of(request).due is not None]

    def catch_up(self, blocks: BlockPool, request: Request) -> Sequence[Task]:
        due = self._of(request).due
        return () if due is None else self._compact(blocks, request, due)

    def _compact(self, blocks: BlockPool, request: Request, sources: np.ndarray) -> list[Task]:
        compaction = Compaction(blocks, self.tables[request], sources)
        table, writes = compaction.prepare(self.lists)
        keeps_scores = request.eviction is not None and request.eviction.when != "prompt"
        progress = _Progress(keeps_scores, request.length - compaction.lengths, request.length)

        def record() -> None:
            self._progress[request], request.barred, request.steady = progress, True, False
            self.assign(blocks, {request: table})

        return [*map(request.writing, writes), record]

    # Sharing. Writing scores changes all of a request's pages, even those that it hit.

    def _scoring_queries(self, request: Request, tokens: int) -> int:
        """How many of the last queries of its next step score its keys."""
        if request.eviction is None:
            return 0
        end = request.length + tokens
        return end - first_scoring_query(request.eviction, request.prompt_length, request.length, end)

    def _may_copy(self, request: Request, tokens: int) -> bool:
        may_begin = not self._of(request).has_scores or request.length <= request.prompt_length
        return not request.steady or (may_begin and self._scoring_queries(request, tokens) > 0)

    def _careful(self, batch: Batch) -> list[int]:
        return [index for index, request in enumerate(batch.requests) if self._may_copy(request, batch.q_lens[index])]

    def _to_copy(
        self, blocks: BlockPool, request: Request, table: BlockTable, held: np.ndarray, tokens: int, tally: Tally
    ) -> np.ndarray:
        """It also copies the pages in which another holder keeps scores. Other holders do not mind a change."""
        tails, pages = super()._to_copy(blocks, request, table, held, tokens, tally), table.pages.ravel()
        if not self._scoring_queries(request, tokens):
            return tails

        def scores(holder: Request) -> bool:
            may_begin = holder.eviction is not None and holder.length < holder.prompt_length
            return self._of(holder).has_scores or (tally.at_worst and may_begin)

        shared, contested = np.flatnonzero((pages >= 0) & (blocks.holders[pages] > 1)), []
        for index, page in zip(shared.tolist(), pages[shared].tolist(), strict=True):
            if tally.writers is None:
                tally.writers = Counter(pages_of(own for each, own in self.tables.items() if scores(each)).tolist())
            tally.writers[page] -= scores(request)
            if tally.writers[page] > 0:
                contested.append(index)
            elif index not in tails:
                tally.writers[page] += 1
        return np.union1d(tails, np.array(contested, dtype=np.int64))

    def demand(self, blocks: BlockPool, request: Request, table: BlockTable, at_worst: bool) -> Callable[[int], int]:
        if (due := self._of(request).due) is None:
            return super().demand(blocks, request, table, at_worst)
        if request.offloaded is not None:
            return partial(self._growth, request, (due >= 0).sum(1))
        after = Compaction(blocks, table, due)

        def pages(tokens: int) -> int:
            copied = self._to_copy(blocks, request, after.table, after.lengths, tokens, Tally(at_worst))
            copies = int((~after.shared_written.ravel()[copied]).sum()) if tokens else 0
            return after.cost + self._growth(request, after.lengths, tokens) + copies

        return pages

    # The open step.

    def _step_lengths(self, batch: Batch, lengths: np.ndarray) -> np.ndarray:
        lost = [self._of(request).lost for request in batch.requests]
        if all(isinstance(each, int) for each in lost):
            return lengths[None]
        by_list: np.ndarray = lengths - np.stack([np.broadcast_to(each, self.width) for each in lost], 1)
        return by_list

    def _grow(self, growing: list[int], pages: np.ndarray) -> None:
        if len(self.columns) == 1:
            return super()._grow(growing, pages)
        for index in growing:
            old, ends, counts = self.step_tables[index].pages, self.columns[:, index], self._new_pages[:, index]
            grown, (lists, offsets) = np.full((ends.max(), self.width), -1, np.int32), runs(counts)
            grown[: len(old)] = old
            grown[(ends - counts)[lists] + offsets, lists], pages = pages[: len(lists)], pages[len(lists) :]
            self.step_tables[index] = self.step_tables[index].with_pages(grown)
        return None

    def reserve(self, blocks: BlockPool, batch: Batch) -> None:
        super().reserve(blocks, batch)
        self._gathering, self._backend, stop = {}, blocks.buffers.backend, 0
        chosen = np.zeros(self.slots.shape[1], dtype=bool)
        for index, (request, tokens) in enumerate(zip(batch.requests, batch.q_lens, strict=True)):
            stop += tokens
            if request.eviction is not None and (count := self._scoring_queries(request, tokens)):
                request.finish_loading()
                queries = slice(stop - count, stop)
                chosen[queries] = True
                stored = self._scores(blocks, request, self.step_tables[index], request.length + tokens)
                self._gathering[index] = Gathering(
                    stored,
                    request.eviction,
                    request.prompt_length,
                    request.length,
                    self._of(request).has_scores,
                    queries,
                )
        self.scored_queries = torch.from_numpy(chosen).to(blocks.buffers.device) if chosen.any() else None
        self._unscored = set() if self.scored_queries is None else set(self.lists)

    def refuses_tree(self, request: Request, tokens: int) -> str | None:
        has_scores, _, _, due = self._of(request)
        keeps_scores = request.eviction and has_scores and (due is None or request.eviction.when != "prompt")
        if keeps_scores or self._scoring_queries(request, tokens):
            return "Rejected drafts would add to the scores that eviction keeps."
        return None

    def attend(self, layer: int, plan: Plan, q: torch.Tensor, cache: LayerCache, **options: Any) -> Any:
        lengths = self.layer_lengths(layer)
        width = int(lengths.max())
        if lengths.size * width <= _MOST_PADDING * lengths.sum() + _SMALL_BATCH:
            scores = torch.zeros((*lengths.shape, width), dtype=torch.float32, device=cache.device)
            out = super().attend(layer, plan, q, cache, scores=scores, score_queries=self.scored_queries, **options)
            for index, gathering in self._gathering.items():
                gathering.add(self.lists[layer], scores[index])
        else:
            # A plan pads every request's scores to the longest's, so here each is scored by a plan of its own.
            q = joined(cache.spec, "q", q, None) if isinstance(q, tuple | list) else require_dense("q", q)
            if (write := options.pop("write")) is not None:
                self._backend.write(cache, *write)
            for index, gathering in self._gathering.items():
                own = q[gathering.queries]
                gathering.add(self.lists[layer], self._score_alone(layer, index, own, cache, options))
            out = super().attend(layer, plan, q, cache, **options)
        self._unscored.discard(layer)
        return out

    def _score_alone(
        self, layer: int, index: int, q: torch.Tensor, cache: LayerCache, options: dict[str, Any]
    ) -> torch.Tensor:
        lengths = self.layer_lengths(layer)[index, None]
        meta = ForwardMeta(
            self.step_tables[index].blocks(self.lists[layer], cache.spec.block_size)[None], lengths, [len(q)]
        )
        scores = torch.zeros((*lengths.shape, int(lengths.max())), dtype=torch.float32, device=cache.device)
        plan = self._backend.plan(cache.spec, self.attentions[layer], meta)
        plan.run(q, cache, scores=scores, sinks=options["sinks"], q_scale=options["q_scale"])
        return scores[0]

    def commit(
        self, blocks: BlockPool, batch: Batch, ends: np.ndarray, paths: dict[int, list[int]]
    ) -> tuple[list[Task], dict[Request, BlockTable], list[Deferred]]:
        if self._unscored:
            raise HalError(
                f"Layer {min(self._unscored)} gathered no scores, which eviction needs, so the step was abandoned. "
                "Attend every layer with step.attend."
            )
        writes, kept, evictions = super().commit(blocks, batch, ends, paths)
        for index, gathering in self._gathering.items():
            request, totals = batch.requests[index], gathering.totals()
            due, has_scores = gathering.outcome(totals)
            writes += (
                request.writing(partial(gathering.store, totals)),
                self._record(request, due=due, has_scores=has_scores),
            )
            evictions.append(partial(self.catch_up, blocks, request))
        waiting = [self._of(each).has_scores and at not in self._gathering for at, each in enumerate(batch.requests)]
        if any(waiting):  # for the last queries of a further prompt. The slots are theirs, even if the commit fails.
            owners, offsets = batch.runs
            new = np.array(waiting)[owners]
            start_scores(blocks.buffers, min(self.lists), self.slots[:, new], (batch.starts[owners] + offsets)[new])
        return writes, kept, evictions

    def abandon(self, batch: Batch) -> list[Task]:
        return [batch.requests[index].writing(gathering.undo) for index, gathering in self._gathering.items()]

    def close(self) -> None:
        self.step_tables, self._gathering = [], {}

    # Transfers.

    def fork_step(self, blocks: BlockPool, batch: Batch, index: int, child: Request) -> None:
        super().fork_step(blocks, batch, index, child)
        self._progress[child] = self._of(batch.requests[index])
        if (gathering := self._gathering.get(index)) is not None:
            self._record(child, has_scores=True)()
            batch.on_layer.append(
                lambda layer: gathering.store_early(self.lists[layer]) if layer in self.lists else None
            )

    def sent_fields(self, request: Request) -> tuple[Field, ...]:
        return self.fields if self._of(request).has_scores else ()

    def require_can_leave(self, request: Request) -> None:
        if request.eviction and request.eviction.when != "continual" and request.length < request.prompt_length:
            raise HalError(
                "The request is within its prompt, and its eviction needs the prompt's end. Run the rest of it first."
            )

    def _takes_evicted(self, layer: int) -> bool:
        return not needs_positions(self.attentions[layer])

    def arrive(self, request: Request, manifests: Sequence[Manifest], matches: Sequence[LayerMatch]) -> int:
        start, policy, progress = super().arrive(request, manifests, matches), request.eviction, _UNTOUCHED
        if (lost := request.length - np.concatenate([matches[layer].lengths for layer in self.lists])).any():
            progress, request.barred = _Progress(lost=lost, evicted_at=request.length), True
        if policy is not None and all(each.layers[layer].scores for each in manifests for layer in self.lists):
            progress = progress._replace(has_scores=True)
        elif policy is not None and policy.when == "prompt":
            if not progress.evicted_at and request.length > policy.evict_to_tokens:
                raise HalError(
                    "The source has no scores from its prompt to evict by. "
                    "Give the sending side the eviction too, or use when='continual' here."
                )
        elif policy is not None and progress.evicted_at:
            raise HalError(
                "The source was evicted from and has dropped its scores, so eviction cannot go on. "
                "Use when='continual' or 'manual' on the sending side too."
            )
        self._progress[request] = progress
        return start

    def admit(self, blocks: BlockPool, request: Request, states: Sequence[State]) -> None:
        if request.eviction is not None and self._of(request).has_scores:
            scores = self._scores(blocks, request, self.tables[request], request.length)
            due, has_scores = scores.outcome(request.eviction, request.length, *scores.read())
            self._record(request, due=due, has_scores=has_scores)()


def no_running_scores(name: Hashable) -> HalError:
    return HalError(
        f"Request {values.show(name)} keeps no running scores. "
        "Add it with eviction=hal.Eviction(tokens, when='manual') or 'continual'."
    )
