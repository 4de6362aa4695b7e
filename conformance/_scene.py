"""One layer's inputs for one step, and the check of a plan's run over them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance import _oracle as oracle
from hal_conformance._batch import Batch, Lengths, draw_lengths, meta_of
from hal_conformance._cache import Cache
from hal_conformance._clauses import Clause, Declined
from hal_conformance._draw import Setup
from hal_conformance._expected import Operands, expected
from hal_conformance._memory import ROW_FORMS, Guarded, blank, rows_on
from hal_conformance._own_cache import new_cache
from hal_conformance._rules import draw_indices, draw_mask
from hal_conformance._trial import Trial

PLAIN: dict[str, Any] = {
    "q_form": "contiguous",
    "out_form": None,
    "index_form": "int64",
    "storage": "allocated",
    "lse": False,
}
"""The simplest form of every input, so that a case fails only for what it is about."""


def wanted_lengths(trial: Trial, setup: Setup) -> Lengths:
    if "lengths" in trial.want:
        return list(trial.want["lengths"])
    mode = trial.option("mode", "decode", "mixed")
    lengths = draw_lengths(trial.rng, mode, setup.spec.block_size, trial.small)
    if trial.want.get("lean") and not trial.small:  # the longest, a decode and one more
        by_size = sorted(lengths)
        kept = {by_size[-1], min(lengths, key=lambda each: each[1]), trial.rng.choice(by_size)}
        return [each for each in lengths if each in kept]
    return lengths


def draw_operands(trial: Trial, setup: Setup, batch: Batch) -> Operands:
    spec, attention, heads = setup.spec, setup.attention, setup.attention.num_heads
    # Logits spread by about 1.5: enough for the scale to matter, while many keys still have weight.
    gain = trial.want.get("spread", 1.5) / (abs(attention.scale or 0) * math.sqrt(spec.head_dim) or 1)
    seen = max(1, min(batch.longest, *filter(None, (attention.window, attention.chunk, attention.top_k, math.inf))))
    dtype = trial.option("bias_dtype", torch.float32, setup.q_dtype) if attention.sinks or attention.alibi else None
    return Operands(
        q=(trial.randn(batch.tokens, heads, spec.head_dim) * gain).to(setup.q_dtype),
        sinks=(1.5 * trial.randn(heads) + math.log(seen)).to(dtype) if attention.sinks else None,
        slopes=(0.5 * (2 / (seen + 8)) ** trial.rand(heads)).to(dtype) if attention.alibi else None,
        mask=draw_mask(trial, setup, batch.queries) if attention.mask else None,
        indices=draw_indices(trial, attention.top_k, batch.queries) if attention.top_k else None,
    )


class Scene:
    """The inputs of one run. It draws whichever of the `batch`, the `cache` and the operands it is not given."""

    def __init__(
        self,
        trial: Trial,
        setup: Setup,
        batch: Batch | None = None,
        cache: Cache | None = None,
        given: Operands | None = None,
    ) -> None:
        self.trial, self.setup = trial, setup
        self.batch = batch or Batch(trial, setup, wanted_lengths(trial, setup))
        self.cache = cache or new_cache(trial, setup.spec, self.batch.blocks)
        if cache is None:
            self.cache.poison(trial.option("poison", "nan", "nan", "nan", "inf", "large"))
            self.fill()
        self.given = given or draw_operands(trial, setup, self.batch)
        self.check_cache = True
        """Off for a cache too large to copy."""
        self.spoilt: Sequence[int] = ()
        """Sequences whose inputs are not finite, so that their own results may be anything."""

    def fill(self) -> None:
        self.cache.fill(self.cache.by_token(self.batch.slots().unique()))

    def plan(self, **options: Any) -> hal.Plan:
        arguments = self.batch.arguments()
        with expect.unchanged(Clause.INPUTS, **arguments):
            return self.trial.backend.plan(self.setup.spec, self.setup.attention, meta_of(arguments), **options)

    def draw_scored(self) -> torch.Tensor:
        """bool [tokens], for `score_queries`."""
        return self.trial.rand(self.batch.tokens) < 0.6

    def expected(self, scored: torch.Tensor | None = None) -> oracle.Expected:
        return expected(self.batch, self.cache, self.given, scored)

    def arguments(self, form: str = "contiguous") -> tuple[torch.Tensor, dict[str, Any]]:
        """q, and the keywords that the AttentionSpec calls for, on the device and in one of ROW_FORMS."""
        device, given = self.trial.device, self.given
        by_head = {"sinks": given.sinks, "alibi_slopes": given.slopes}
        options = {name: rows_on(device, x[None, None], form)[0, 0] for name, x in by_head.items() if x is not None}
        if given.mask is not None:
            options["mask"] = rows_on(device, given.mask, form)
        if given.indices is not None:
            options["indices"] = rows_on(device, given.indices.int()[:, None], form)[:, 0]
        options = {name: self.trial.place(name, x) for name, x in options.items()}
        return self.trial.place("q", rows_on(device, given.q, form)), options

    def run(self, plan: hal.Plan) -> Any:
        """Runs the plan and checks nothing, so that the backend has something to remember."""
        q, options = self.arguments()
        return plan.run(q, self.cache.layer, **options)

    def check(self, plan: hal.Plan | None = None, clause: Clause | None = None) -> list[torch.Tensor]:
        """Runs the plan, or a new one, against the oracle. Returns the output, and the LSE if it was asked for."""
        chosen = plan or self.plan()
        return self.check_call(lambda q, **options: chosen.run(q, self.cache.layer, **options), clause)

    def check_call(self, run: Callable[..., Any], clause: Clause | None = None) -> list[torch.Tensor]:
        """Does what `check` does, for any function that takes q and `run`'s keywords."""
        trial, clause = self.trial, clause or self.trial.clause
        q, options = self.arguments(trial.option("q_form", "contiguous", "contiguous", *ROW_FORMS))
        guards, scored = self._ask_for_more(q, options)
        self._decline_undeclared(run, q, options)
        want = self.expected(scored)
        earlier = options["scores"].cpu().double() if "scores" in options else None
        inputs = {name: x for name, x in options.items() if name not in guards}
        with expect.unchanged(Clause.INPUTS, q=q, **inputs, **self.cache.contents() if self.check_cache else {}):
            result = run(q, **options)
            trial.backend.check_errors()
        parts = self._check_results(result, options, want, clause)
        if earlier is not None:
            self._check_scores(options["scores"], earlier, want, self._cite(Clause.SCORES, clause))
        for name, guard in guards.items():
            guard.check(Clause.OUTPUT if name == "out" else Clause.SCORES, name)
        self.cache.check_guards(Clause.INPUTS)
        return parts

    def _ask_for_more(self, q: torch.Tensor, options: dict[str, Any]) -> tuple[dict[str, Guarded], torch.Tensor | None]:
        """Adds out, the LSE and scores to `options`. Returns the guards around them, and the queries that score."""
        trial, spec, guards, scored = self.trial, self.setup.spec, {}, None
        if out_form := trial.option("out_form", *[None] * 7, *ROW_FORMS):
            out, guards["out"] = blank((*q.shape[:2], spec.value_dim), q.dtype, q.device, out_form)
            options["out"] = trial.place("out", out)
        if trial.option("lse", False, trial.offer.lse):
            options["return_lse"] = True
        if trial.want.get("scores"):
            extent = len(self.batch.q_lens), spec.num_kv_heads, self._scores_width()
            form = trial.option("scores_form", *ROW_FORMS)
            scores, guards["scores"] = blank(extent, torch.float32, q.device, form)
            options["scores"] = trial.place("scores", scores.copy_(trial.rand(*extent) * self._score_size()))
            scored = torch.ones(len(q), dtype=torch.bool)
            if trial.option("chosen_queries", False, True):
                scored = self.draw_scored()
                options["score_queries"] = trial.place("score_queries", scored.to(q.device, copy=True))
        return guards, scored

    def _scores_width(self) -> int:
        """Wide enough for any bound that the batch may have given in place of its lengths."""
        bounded = self.trial.notes.get("meta_form") == "bounded"
        return self.batch.longest + (20 if bounded else self.trial.option("spare_scores", 0, 5))

    def _score_size(self) -> float:
        """The size of the scores before the run. Larger ones would round a long context's small terms away."""
        return min(1e-3, 100 / max(1, self.batch.longest) ** 2)

    def _check_results(
        self, result: object, options: dict[str, Any], want: oracle.Expected, clause: Clause
    ) -> list[torch.Tensor]:
        device, shape = self.trial.device, tuple(want.out.shape)
        parts = expect.pair(Clause.LSE, "run(return_lse=True)", result) if "return_lse" in options else (result,)
        out = expect.tensor(Clause.OUTPUT, "the output", parts[0], shape, self.given.q.dtype, device)
        if "out" in options:
            expect.equal(Clause.OUTPUT, "the address of the output", options["out"].data_ptr(), out.data_ptr())
            expect.same_bits(Clause.OUTPUT, "out=", out, options["out"])
        spoilt = self.batch.select(self.spoilt) if self.spoilt else None
        expect.close(clause, "out[token, head, column]", want.out, _excused(out, want.out, spoilt), want.out_tolerance)
        if len(parts) == 1:
            return [out]
        lse = expect.tensor(Clause.LSE, "the LSE", parts[1], shape[:2], torch.float32, device)
        expect.close(
            self._cite(Clause.LSE, clause),
            "lse[token, head]",
            want.lse,
            _excused(lse, want.lse, spoilt),
            want.lse_tolerance,
        )
        return [out, lse]

    def _check_scores(self, scores: torch.Tensor, earlier: torch.Tensor, want: oracle.Expected, clause: Clause) -> None:
        total, room, longest = earlier, torch.zeros_like(earlier), self.batch.longest
        total[..., :longest] += want.scores
        room[..., :longest] = want.scores_tolerance + 1e-5 * self._score_size() * (want.scores > 0)
        spoilt = torch.tensor(self.spoilt) if self.spoilt else None
        expect.close(clause, "scores[sequence, head, key]", total, _excused(scores, total, spoilt), room)

    def _cite(self, own: Clause, clause: Clause) -> Clause:
        """Cites the LSE's or the scores' `own` clause, unless the case is about isolation or a plan's reuse."""
        return clause if self.spoilt or clause in (Clause.PLAN_COPY, Clause.PLAN_REUSE, Clause.PLAN_UPDATE) else own

    def _decline_undeclared(self, run: Callable[..., Any], q: torch.Tensor, options: dict[str, Any]) -> None:
        for keyword, feature in (("return_lse", "lse"), ("scores", "scores")):
            if keyword in options and not getattr(self.trial.offer, feature):
                expect.refused(Clause.REFUSAL, f"run({keyword}=)", lambda: run(q, **options))
                raise Declined(f"It does not declare {feature}.")


def _excused(actual: torch.Tensor, right: torch.Tensor, excused: torch.Tensor | None) -> torch.Tensor:
    """`actual`, with the right result at the `excused` indices of its first axis."""
    return actual if excused is None else actual.cpu().double().index_copy(0, excused, right[excused])
