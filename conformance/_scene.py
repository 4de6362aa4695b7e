"""One layer's inputs for one step, and the check of a plan's run over them."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance import _oracle as oracle
from hal_conformance._batch import Batch, Lengths, draw_lengths
from hal_conformance._cache import Cache
from hal_conformance._clauses import Clause, Declined
from hal_conformance._draw import Setup
from hal_conformance._memory import ROW_FORMS, blank, rows_on
from hal_conformance._trial import Trial


def wanted_lengths(trial: Trial, setup: Setup) -> Lengths:
    if "lengths" in trial.want:
        return list(trial.want["lengths"])
    mode = trial.option("mode", "decode", "mixed")
    return draw_lengths(trial.rng, mode, setup.spec.block_size, trial.small)


class Scene:
    """q, sinks and slopes are on the host, and may be replaced before a run. Without a `cache`, it fills a new one."""

    def __init__(self, trial: Trial, setup: Setup, batch: Batch | None = None, cache: Cache | None = None) -> None:
        self.trial, self.setup = trial, setup
        spec, attention = setup.spec, setup.attention
        self.batch = batch or Batch(trial, setup, wanted_lengths(trial, setup))
        self.cache = cache or Cache(trial, spec, self.batch.blocks)
        if cache is None:
            self.cache.poison(trial.option("poison", "nan", "nan", "nan", "inf", "large"))
            self.fill()
        # Logits spread by about 1.5: enough for the scale to matter, while many keys still have weight.
        gain = trial.want.get("spread", 1.5) / (abs(attention.scale or 0) * math.sqrt(spec.head_dim) or 1)
        heads, self.longest = attention.num_heads, max((max(n) for n in self.batch.kv_lens), default=0)
        self.q = (trial.randn(sum(self.batch.q_lens), heads, spec.head_dim) * gain).to(setup.q_dtype)
        seen = max(min(self.longest, attention.window or self.longest), 1)
        dtype = trial.rng.choice([torch.float32, setup.q_dtype])
        self.sinks = (1.5 * trial.randn(heads) + math.log(seen)).to(dtype) if attention.sinks else None
        self.slopes = (0.5 * (2 / (seen + 8)) ** trial.rand(heads)).to(dtype) if attention.alibi else None
        self.check_cache = True
        """Off for a cache too large to copy."""

    def fill(self) -> None:
        slots, spec = self.batch.live_slots(), self.setup.spec
        if spec.per_head:  # rows go in by the headful, so the last is repeated to make up the number
            slots = torch.cat([slots, slots[-1:].repeat(-len(slots) % spec.num_kv_heads)]).view(-1, spec.num_kv_heads)
        self.cache.fill(slots)

    def plan(self, **options: Any) -> hal.Plan:
        meta = self.batch.meta()
        with expect.unchanged(Clause.INPUTS, **vars(meta)):
            return self.trial.backend.plan(self.setup.spec, self.setup.attention, meta, **options)

    def expected(self, scored: torch.Tensor | None = None) -> oracle.Expected:
        """For the whole batch; its scores are [seqs, kv_heads, longest]."""
        batch, spec, attention = self.batch, self.setup.spec, self.setup.attention
        shapes = (
            (*self.q.shape[:2], spec.value_dim),
            self.q.shape[:2],
            (len(batch.q_lens), spec.num_kv_heads, self.longest),
        )
        whole = oracle.Expected(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes for _ in range(2)))
        start = 0
        for seq, q_len in enumerate(batch.q_lens):
            tokens, start = slice(start, start + q_len), start + q_len
            for index, slots in enumerate(batch.slots[seq] if q_len else ()):
                group, end = attention.num_heads // spec.num_kv_heads, batch.kv_lens[seq][index]
                kv = slice(index, index + 1) if spec.per_head else slice(None)
                heads = slice(index * group, (index + 1) * group) if spec.per_head else slice(None)
                keys, values = (self.cache.get(name, slots)[:, kv] for name in ("key", "value"))
                sinks, slopes = (None if x is None else x[heads] for x in (self.sinks, self.slopes))
                chosen = None if scored is None else scored[tokens]
                part = oracle.attend(attention, self.q[tokens, heads], keys, values, sinks, slopes, chosen)
                for name, tensor in vars(part).items():
                    at = (seq, kv, slice(end - len(slots), end)) if name.startswith("scores") else (tokens, heads)
                    getattr(whole, name)[at] = tensor
        return whole

    def arguments(self, form: str = "contiguous") -> tuple[torch.Tensor, dict[str, Any]]:
        """q, and the keywords that the AttentionSpec calls for, on the device."""
        device, named = self.trial.device, {"sinks": self.sinks, "alibi_slopes": self.slopes}
        options = {name: rows_on(device, x[None, None], form)[0, 0] for name, x in named.items() if x is not None}
        return rows_on(device, self.q, form), options

    def check(self, plan: hal.Plan | None = None, clause: Clause | None = None) -> list[torch.Tensor]:
        """Runs the plan, or a new one, against the oracle. Returns the output, and the LSE if it was asked for."""
        trial, clause = self.trial, clause or self.trial.clause
        plan, layer, device = plan or self.plan(), self.cache.layer, trial.device
        q, options = self.arguments(trial.option("q_form", "contiguous", "contiguous", *ROW_FORMS))
        shape, guards = (*q.shape[:2], self.setup.spec.value_dim), {}
        if out_form := trial.option("out_form", *[None] * 7, *ROW_FORMS):
            options["out"], guards["out"] = blank(shape, q.dtype, device, out_form)
        if trial.option("lse", False, trial.offer.lse):
            options["return_lse"] = True
        scored = None
        if trial.want.get("scores"):
            extent = len(self.batch.q_lens), self.setup.spec.num_kv_heads, self.longest + trial.rng.choice([0, 5])
            options["scores"], guards["scores"] = blank(extent, torch.float32, device, trial.rng.choice(ROW_FORMS))
            earlier = trial.rand(*extent) * 1e-3
            options["scores"].copy_(earlier)
            if trial.option("chosen_queries", False, True):
                scored = trial.rand(len(q)) < 0.6
                options["score_queries"] = scored.to(device, copy=True)
        self._decline_undeclared(plan, q, options)
        want = self.expected(scored)
        inputs = {name: x for name, x in options.items() if name not in guards}
        with contextlib.ExitStack() as stack:
            stack.enter_context(expect.unchanged(Clause.INPUTS, q=q, **inputs))
            stack.enter_context(expect.unchanged(Clause.INPUTS, **self.cache.contents() if self.check_cache else {}))
            result: Any = plan.run(q, layer, **options)
            trial.backend.check_errors()
        parts: Sequence[Any] = (
            expect.pair(Clause.LSE, "run(return_lse=True)", result) if "return_lse" in options else [result]
        )
        out = expect.tensor(Clause.OUTPUT, "the output", parts[0], shape, q.dtype, device)
        if "out" in options:
            expect.equal(Clause.OUTPUT, "the address of the output", options["out"].data_ptr(), out.data_ptr())
            expect.same_bits(Clause.OUTPUT, "out=", out, options["out"])
        expect.close(clause, "out[token, head, column]", want.out, out, want.out_tolerance)
        if len(parts) == 2:
            lse = expect.tensor(Clause.LSE, "the LSE", parts[1], shape[:2], torch.float32, device)
            expect.close(Clause.LSE, "lse[token, head]", want.lse, lse, want.lse_tolerance)
        if "scores" in options:
            total, room = earlier.double(), torch.zeros(extent, dtype=torch.float64)
            total[..., : self.longest] += want.scores
            room[..., : self.longest] = want.scores_tolerance + 1e-8 * (want.scores > 0)
            expect.close(Clause.SCORES, "scores[sequence, head, key]", total, options["scores"], room)
        for name, guard in guards.items():
            guard.check(Clause.OUTPUT if name == "out" else Clause.SCORES, name)
        self.cache.check_guards(Clause.INPUTS)
        return list(parts)

    def _decline_undeclared(self, plan: hal.Plan, q: torch.Tensor, options: dict[str, Any]) -> None:
        for keyword, feature in (("return_lse", "lse"), ("scores", "scores")):
            if keyword in options and not getattr(self.trial.offer, feature):
                expect.refused(Clause.REFUSAL, f"run({keyword}=)", lambda: plan.run(q, self.cache.layer, **options))
                raise Declined(f"It does not declare {feature}.")
