"""`select`, and indices that differ for each KV head."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance import _oracle as oracle
from hal_conformance._batch import META_FORMS
from hal_conformance._clauses import Clause, Declined, Violation
from hal_conformance._draw import Setup
from hal_conformance._formats import FLOATS, QUANTISED
from hal_conformance._memory import ROW_FORMS, rows_on
from hal_conformance._rules import draw_indices
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Tier, Trial


class Selection(Scene):
    """An indexer's step. It declines the case if the backend refuses `select`, as it then must."""

    def __init__(self, trial: Trial, setup: Setup | None = None) -> None:
        super().__init__(trial, setup or trial.pick())
        self.weights = trial.randn(*self.given.q.shape[:2]).to(
            trial.option("weights", torch.float32, self.setup.q_dtype)
        )
        if not trial.offer.select:
            expect.refused(Clause.REFUSAL, "select", lambda: self.select(self.plan()))
            raise Declined("It does not declare select.")

    def operands(self, form: str = "contiguous") -> dict[str, torch.Tensor]:
        q, options = self.arguments(form)
        weights = self.trial.place("weights", rows_on(self.trial.device, self.weights[:, None], form)[:, 0])
        return {"q": q, "weights": weights} | ({"mask": options["mask"]} if "mask" in options else {})

    def select(self, plan: hal.Plan, clause: Clause = Clause.SELECT) -> torch.Tensor:
        """bool [tokens, longest]: the keys that were chosen, once the result is known to have the right form."""
        trial, given = self.trial, self.operands(self.trial.option("q_form", "contiguous", *ROW_FORMS))
        with expect.unchanged(Clause.INPUTS, **given, **self.cache.contents()):
            result = plan.select(layer=self.cache.layer, **given)
            trial.backend.check_errors()
        shape = self.batch.tokens, self.setup.attention.top_k or 0
        indices = expect.tensor(clause, "select's result", result, shape, torch.int32, trial.device).cpu().long()
        real = indices >= 0
        if (indices < -1).any() or (indices >= self.batch.longest).any() or (real[:, 1:] & ~real[:, :-1]).any():
            raise Violation(clause, "select's result", "positions within the sequence, and then -1", indices)
        counts = indices.new_zeros(len(indices), self.batch.longest + 1).scatter_add_(1, indices + 1, real.long())
        expect.close(clause, "how often [token, position + 1] is chosen", counts.clamp(max=1), counts)
        return counts[:, 1:] > 0

    def scores(self, seq: int) -> tuple[torch.Tensor, ...]:
        """The sequence's tokens, its keys' positions, and what `oracle.key_scores` gives for them."""
        batch, tokens = self.batch, self.batch.select([seq])
        positions = torch.arange(int(batch.first[seq]), int(batch.kv_lens[seq]))
        keys = self.cache.get("key", self.cache.by_token(batch.slots_at(seq, positions)))[:, 0]
        ranges, mask = (None if x is None else x[tokens] for x in (batch.ranges, self.given.mask))
        rules = oracle.Rules(positions, torch.ones_like(positions, dtype=torch.bool), ranges, mask)
        q, weights = self.given.q[tokens], self.weights[tokens]
        return tokens, positions, *oracle.key_scores(self.setup.attention, q, keys, weights, rules, self.setup.spec)

    def check_choice(self, plan: hal.Plan | None = None, clause: Clause = Clause.SELECT) -> torch.Tensor:
        everyone = self.select(plan or self.plan(), clause)
        for seq in self.batch.q_lens.nonzero().flatten().tolist():
            tokens, positions, scores, room, seen = self.scores(seq)
            wanted, chosen = seen.sum(1).clamp(max=self.setup.attention.top_k), everyone[tokens][:, positions]
            expect.close(clause, f"sequence {seq}: the number of keys chosen", wanted, everyone[tokens].sum(1))
            expect.close(clause, f"sequence {seq}: the number of visible keys chosen", wanted, (chosen & seen).sum(1))
            if len(positions) and seq not in self.spoilt:
                worst = (scores + room).masked_fill(~chosen, math.inf).amin(1)
                best_left = (scores - room).masked_fill(chosen | ~seen, -math.inf).amax(1)
                expect.close(clause, f"sequence {seq}: the worst score chosen", worst.maximum(best_left), worst)
        return everyone

    def repeat_keys(self, kinds: int) -> None:
        """Makes key j of every sequence the same row as key j % kinds."""
        rows = self.cache.draw_rows(kinds)
        for seq, length in enumerate(self.batch.kv_lens[:, 0].tolist()):
            positions = torch.arange(int(self.batch.first[seq]), length)
            slots = self.cache.by_token(self.batch.slots_at(seq, positions))
            self.cache.put(slots, **{name: x[positions % kinds] for name, x in rows.items()})


def chooses(trial: Trial) -> None:
    Selection(trial).check_choice()


def plan_moves_on(trial: Trial) -> None:
    """One plan sees other keys, weights and queries in the same buffers, and then another step."""
    scene = Selection(trial)
    plan = scene.plan(capacity=hal.Capacity(seqs=8, tokens=400, kv_len=400) if trial.want["capacity"] else None)
    scene.check_choice(plan)
    scene.fill()
    scene.weights, scene.given.q = -scene.weights, scene.given.q.flip(0)
    scene.check_choice(plan, Clause.PLAN_REUSE)
    later = Selection(trial, scene.setup)
    plan.update(later.batch.meta())
    later.check_choice(plan, Clause.PLAN_UPDATE)


def ties(trial: Trial) -> None:
    """Equal keys must tie, wherever they lie. So must all keys, for a query whose scores are all 0, -0 or NaN."""
    scene, kinds = Selection(trial), 3
    scene.repeat_keys(kinds)
    scene.weights[0], scene.weights[-1], scene.given.q[-1] = math.nan, -1, 0
    scene.spoilt = [0]
    chosen = scene.check_choice()
    ordered = torch.arange(chosen.shape[1]) < chosen.sum(1, keepdim=True)
    expect.close(Clause.SELECT_TIES, "whether [token, key] is chosen", ordered[[0, -1]], chosen[[0, -1]])
    earlier, later = chosen[:, :-kinds], chosen[:, kinds:]
    expect.close(Clause.SELECT_TIES, f"whether [token, key] is chosen, if key + {kinds} is", earlier | later, earlier)


def splits(trial: Trial) -> None:
    """The scores differ only by their roundings, so any change in the order of additions changes the choice."""
    scene = Selection(trial)
    batch, q = scene.batch, scene.given.q
    slots = scene.cache.by_token(batch.slots().unique())
    row = scene.cache.random_rows("key", 1)[0, 0]
    scene.cache.put(slots, key=row[trial.rand(len(slots), 1, len(row)).argsort()] + 1)
    scene.given.q = q = (q[..., :1].abs() + 0.1).expand_as(q).contiguous()
    whole, weights, starts = scene.check_choice(), scene.weights, batch.q_lens.cumsum(0) - batch.q_lens
    kv_len, q_len = int(batch.kv_lens[-1]), int(batch.q_lens[-1])
    tables = batch.tables[-1:]
    for begin, end in ((0, 1), (1, 4), (4, q_len - 1), (q_len - 1, q_len)):
        tokens = slice(int(starts[-1]) + begin, int(starts[-1]) + end)
        batch.tables, scene.given.q, scene.weights = tables, q[tokens], weights[tokens]
        batch.resize(torch.tensor([[kv_len - q_len + end]]), torch.tensor([end - begin]))
        part = scene.select(scene.plan())
        what = f"whether [query, key] is chosen in a step of only queries {begin} to {end}"
        expect.close(Clause.SELECT_TIES, what, whole[tokens, : part.shape[1]], part)


def bad_operands(trial: Trial) -> None:
    scene = Selection(trial)
    plan, good, (spec, attention) = scene.plan(), scene.operands(), (scene.setup.spec, scene.setup.attention)
    q, weights = good["q"], good["weights"]
    wrong: dict[str, dict[str, Any]] = {
        "too few queries": {"q": q[1:]},
        "too few weights": {"weights": weights[1:]},
        "one weight for each head": {"weights": weights[0]},
        "whole weights": {"weights": weights.int()},
        "weights on another device": {"weights": weights.to("meta")},
        "a mask that was not planned": {"mask": weights[:, None]},
    }
    for what, change in wrong.items():
        call = functools.partial(plan.select, layer=scene.cache.layer, **good | change)
        expect.refused(Clause.BAD_TENSOR, f"select with {what}", call)

    def select_under(other: hal.AttentionSpec) -> None:
        trial.backend.plan(spec, other, scene.batch.meta()).select(layer=scene.cache.layer, **good)

    changes: list[dict[str, Any]] = [{"top_k": None}, {"softcap": 3.0}, {"alibi": True}, {"sinks": True}]
    for change in changes:
        other = dataclasses.replace(attention, **change)
        expect.refused(Clause.SELECT, f"select with {change}", functools.partial(select_under, other))
    scene.check_choice(plan, Clause.NO_HARM)


class _ByHead(Scene):
    """Its `indices` are [tokens, kv_heads, top_k]. The oracle answers once for each head's choice."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial, trial.pick())
        heads, top_k = self.setup.spec.num_kv_heads, self.setup.attention.top_k or 0
        self.indices = torch.stack([draw_indices(trial, top_k, self.batch.queries) for _ in range(heads)], 1)

    def arguments(self, form: str = "contiguous") -> tuple[torch.Tensor, dict[str, Any]]:
        q, options = super().arguments(form)
        return q, options | {"indices": rows_on(self.trial.device, self.indices.int(), form)}

    def expected(self, scored: torch.Tensor | None = None) -> oracle.Expected:
        parts, heads = [], self.indices.shape[1]
        for head in range(heads):
            self.given.indices = self.indices[:, head]
            parts.append([each.chunk(heads, 1)[head] for each in vars(super().expected(scored)).values()])
        return oracle.Expected(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


def indices_by_head(trial: Trial) -> None:
    scene = _ByHead(trial)
    if not trial.offer.head_indices:
        expect.refused(Clause.REFUSAL, "run with indices for each head", lambda: scene.run(scene.plan()))
        raise Declined("It does not declare head_indices.")
    scene.check()


_INDEXER: dict[str, Any] = {"mla": [(32, 0), (64, 0), (128, 0)], "kv_heads": 1, "group": [1, 3, 4, 8], "top_k": True}
_INDEXER |= {"mask_by_head": False}


def _select(name: str, check: Any = chooses, tier: Tier = "default", **want: Any) -> Recipe:
    clause = Clause.SELECT_TIES if check in (ties, splits) else Clause.SELECT
    fields = {field: value for field, value in (_INDEXER | want).items() if value is not None}
    return Recipe(f"select/{name}", "select", clause, check, tier, fields)


def recipes() -> Iterator[Recipe]:
    fp8: dict[str, Any] = {"dtype": "float8_e4m3fn", "scales": "token"}
    wants: dict[str, dict[str, Any]] = {dtype: {"dtype": dtype} for dtype in (*FLOATS, *QUANTISED)}
    wants |= {rule: {rule: True} for rule in ("non_causal", "window", "chunk", "key_ranges", "per_head", "rotate")}
    wants |= {f"mask-{kind}": {"mask": True, "mask_kind": kind} for kind in ("bool", "float")}
    wants |= {f"meta-{form}": {"meta_form": form, "window": 33} for form in META_FORMS[1:]}
    wants |= {f"top-{count}": {"top_k": count} for count in (1, 64, 2048)}
    wants |= {f"heads-{count}": {"group": count} for count in (16, 33, 64)}
    wants |= {"fp8-token-scales": fp8, "negative-scale": {"scale": -0.2}, "rope": {"mla": (64, 16)}}
    wants |= {"with-values": {"mla": None}, "groups": {"non_causal": True, "key_ranges": True}}
    quick = ("bfloat16", "mixed"), ("fp8-token-scales", "decode"), ("groups", "mixed"), ("meta-bounded", "mixed")
    for (name, want), mode in itertools.product(wants.items(), ("decode", "mixed")):
        yield _select(f"{name}-{mode}", chooses, "small" if (name, mode) in quick else "default", mode=mode, **want)
    yield _select("empty", lengths=((0, 0), (0, 3), (9, 0), (21, 4), (2, 5), (40, 1)))
    yield _select("long", lengths=((70_000, 1), (9000, 5)), top_k=2048, mla=(32, 0), group=2)
    yield _select("many-queries", lengths=((1100, 300), (700, 1)), top_k=512, mla=(32, 0), group=4)
    for capacity in (False, True):
        yield _select(f"plan{'-with-capacity' * capacity}", plan_moves_on, top_k=8, in_place=True, capacity=capacity)
    for name in ("float32", "bfloat16", "float16", "fp8-token-scales"):
        tier: Tier = "small" if name == "bfloat16" else "default"
        lengths = ((45, 1), (150, 1), (90, 40)) if tier == "small" else ((45, 1), (2300, 1), (1100, 70))
        yield _select(f"ties-{name}", ties, tier, lengths=lengths, top_k=21, **wants[name])
        yield _select(f"splits-{name}", splits, tier, lengths=lengths, top_k=21, group=[4, 64], **wants[name])
    yield _select("bad", bad_operands, "small", lengths=((9, 1), (25, 3)), group=4)
    by_head: dict[str, dict[str, Any]] = {
        name: {name: True} for name in ("lse", "scores", "per_head", "window", "mask")
    }
    for (name, want), mode in itertools.product((by_head | {"fp8": fp8}).items(), ("decode", "mixed")):
        want = want | {"top_k": True, "kv_heads": [2, 3], "mode": mode, "lean": True}
        tier = "small" if (name, mode) in (("lse", "mixed"), ("scores", "decode")) else "default"
        yield Recipe(f"attend/head_indices-{name}-{mode}", "top_k", Clause.HEAD_INDICES, indices_by_head, tier, want)
