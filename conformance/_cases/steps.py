"""Steps that look like the one before, so that a backend is tempted to keep some of what it prepared for that."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance._batch import META_FORMS, Batch
from hal_conformance._cases.large import VARIANTS
from hal_conformance._clauses import Clause
from hal_conformance._own_cache import new_cache
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Tier, Trial

MANY_CALLS = 300
"""More than an 8-bit counter holds."""

_LENGTHS = {
    "beams": ((37, 1),) * 4,
    "decode": ((37, 1), (50, 1), (21, 1), (46, 1)),
    "drafts": ((37, 3), (50, 3), (21, 3)),
    "mixed": ((37, 1), (50, 6), (21, 2)),
}
_GROWTH = 40  # more than any list grows by in one case


def _one_more(lengths: torch.Tensor, change: int) -> torch.Tensor:
    return lengths.index_add(0, torch.tensor([1]), torch.full_like(lengths[:1], change))


_Resize = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
_RESIZES: dict[str, _Resize] = {
    "all go on": lambda kv_lens, q_lens: (kv_lens + q_lens[:, None], q_lens),
    "all stay": lambda kv_lens, q_lens: (kv_lens, q_lens),
    "all go back by one": lambda kv_lens, q_lens: ((kv_lens - 1).clamp(min=0), q_lens),
    "they are passed round": lambda kv_lens, q_lens: (kv_lens.roll(1, 0), q_lens),
    "the heads' are passed round": lambda kv_lens, q_lens: (kv_lens.roll(1, 1), q_lens),
    "the queries' are passed round": lambda kv_lens, q_lens: (kv_lens, q_lens.roll(1)),
    "one grows by many": lambda kv_lens, q_lens: (_one_more(kv_lens, 17), q_lens),
    "one is cut back": lambda kv_lens, q_lens: (_one_more(kv_lens, -19).clamp(min=0), q_lens),
    "one is emptied": lambda kv_lens, q_lens: (_one_more(kv_lens, -999).clamp(min=0), q_lens),
    "one rests": lambda kv_lens, q_lens: (kv_lens, _one_more(q_lens, -999).clamp(min=0)),
    "one has more queries": lambda kv_lens, q_lens: (kv_lens, _one_more(q_lens, 1)),
}
"""How the lengths change, from kv_lens [seqs, lists] and q_lens [seqs]."""

_TABLE_CHANGES = ("none", "sequences swap", "first id", "middle id", "last id", "two ids swap", "all ids")


def _retable(batch: Batch, change: str) -> None:
    trial, size = batch.trial, batch.spec.block_size
    seq, index = (trial.rng.randrange(count) for count in batch.kv_lens.shape)
    first, last = int(batch.first[seq, index]) // size, max(0, int(batch.kv_lens[seq, index]) - 1) // size
    ids = batch.tables[seq, index]
    if change == "sequences swap":
        batch.tables = batch.tables.roll(1, 0)
    elif change == "two ids swap":
        ids[[first, last]] = ids[[last, first]]
    elif change == "all ids":
        batch.tables = (batch.tables + 1) % batch.blocks
    elif change != "none":
        column = {"first id": first, "middle id": (first + last) // 2, "last id": last}[change]
        ids[column] = (ids[column] + 1) % batch.blocks


class _Engine:
    """A batch and a plan that is kept up to date with it. Every slot holds numbers, so that any table is valid."""

    def __init__(self, trial: Trial, lengths: list[tuple[int, int]], growth: int) -> None:
        self.trial, self.setup = trial, trial.lean(block_size=[4, 8, 16])
        longest = max(length for length, _ in lengths) + growth
        self.batch = Batch(trial, self.setup, [(longest, longest)] * len(lengths), tidy=True)
        self.cache = new_cache(trial, self.setup.spec, self.batch.blocks)
        self.cache.fill(self.cache.every_slot())
        drawn = Batch(trial, self.setup, lengths)
        self.start = drawn.kv_lens, drawn.q_lens
        self.batch.resize(*self.start)
        self._meta = self.batch.meta()
        capacity = hal.Capacity(seqs=len(lengths), tokens=self.batch.tokens + 1, kv_len=longest + 20)
        self._options = {"capacity": capacity} if trial.want.get("capacity") else {}
        self.plan = trial.backend.plan(self.setup.spec, self.setup.attention, self._meta, **self._options)

    def advance(self) -> Scene:
        """Gives the plan the batch as it is now."""
        meta, how = self.batch.meta(), self.trial.want.get("how")
        if how == "same meta":
            for name in ("block_tables", "kv_lens", "q_lens"):
                getattr(self._meta, name).data.copy_(getattr(meta, name))
            meta = self._meta
        if how == "new plans":
            self.plan = self.trial.backend.plan(self.setup.spec, self.setup.attention, meta, **self._options)
        else:
            self.plan.update(meta)
        return Scene(self.trial, self.setup, self.batch, self.cache)


def alike_steps(trial: Trial) -> None:
    """Makes each change after some ordinary steps. The step before it may have been planned but never run."""
    engine, go_on = _Engine(trial, list(trial.want["lengths"]), _GROWTH), _RESIZES["all go on"]
    batch, resizes = engine.batch, list(_RESIZES)
    changes = [(resizes[0], x) for x in _TABLE_CHANGES] + [(resizes[1], x) for x in ("none", "middle id")]
    if trial.want.get("thorough"):
        changes += [*itertools.product(resizes[:2], _TABLE_CHANGES[1:]), *((x, "none") for x in resizes[2:])]
        changes += [(x, "sequences swap") for x in trial.rng.sample(resizes[2:], 3)]
    else:
        changes += [(x, "none") for x in trial.want.get("resizes") or trial.rng.sample(resizes[2:], 3)]
    for resize, table_change in changes[1:3] if trial.small else changes:
        trial.notes["this step"] = f"lengths: {resize}; tables: {table_change}"
        batch.resize(engine.start[0] + trial.rng.randrange(8), engine.start[1])
        engine.advance().run(engine.plan)
        batch.resize(*go_on(batch.kv_lens, batch.q_lens))
        scene = engine.advance()
        if trial.rng.random() < 0.8:
            scene.run(engine.plan)
        ranges = batch.ranges
        batch.resize(*_RESIZES[resize](batch.kv_lens, batch.q_lens))
        if resize == "all stay" and table_change != "none":
            batch.ranges = ranges
        _retable(batch, table_change)
        engine.advance().check(engine.plan)
    if trial.want.get("thorough"):
        _leave_and_join(engine)


def _leave_and_join(engine: _Engine) -> None:
    """The sequences that stay are as they were, but in other places of the batch."""
    batch, tables, (kv_lens, q_lens) = engine.batch, engine.batch.tables, engine.start
    for what, first in (("all are there", 0), ("the first leaves", 1), ("it joins", 0)):
        engine.trial.notes["this step"] = what
        batch.tables = tables[first:]
        batch.resize(kv_lens[first:], q_lens[first:])
        engine.advance().check(engine.plan)


def long_decode(trial: Trial) -> None:
    """A token at a time, with one plan. Together the steps give what one prefill of those tokens gives."""
    engine = _Engine(trial, [(MANY_CALLS, MANY_CALLS)], 0)
    whole = engine.advance()
    (q, options), want, outputs = whole.arguments(), whole.expected(), []
    for token in range(MANY_CALLS):
        engine.plan.update(hal.ForwardMeta(engine.batch.tables[:, 0], [token + 1], [1]))
        outputs.append(engine.plan.run(q[token : token + 1], engine.cache.layer, **options))
    expect.close(trial.clause, "out[step, head, column]", want.out, torch.cat(outputs), want.out_tolerance)


def _steps(name: str, clause: Clause = Clause.PLAN_UPDATE, tier: Tier = "default", **want: Any) -> Recipe:
    usual = {"lengths_form": "by head", "lengths": _LENGTHS["decode"]}
    return Recipe(f"steps/{name}", "steps", clause, alike_steps, tier, usual | want)


def recipes() -> Iterator[Recipe]:
    in_place: dict[str, Any] = {"in_place": True, "index_form": "int32 on device"}
    yield _steps("few", tier="small", capacity=True)
    for name, lengths in _LENGTHS.items():
        yield _steps(name, lengths=lengths, thorough=True, index_form=["int32", "int64", "list"])
        yield _steps(f"{name}-capacity", lengths=lengths, capacity=True, thorough=name == "decode", **in_place)
    yield _steps("long-contexts", lengths=((4500, 1), (1100, 1)), slim=True)
    yield _steps("same-meta", how="same meta", index_form="int32")
    for form in META_FORMS[1:]:
        yield _steps(form, meta_form=form, **in_place)
    features = {name: VARIANTS[name] for name in ("token-scales", "per_head", "mla")}
    features["per_head"] = features["per_head"] | {"resizes": ("the heads' are passed round", "one is emptied")}
    backwards = "all go back by one", "one is cut back", "one has more queries"
    features |= {name: {name: 24, "resizes": backwards} for name in ("window", "chunk")}
    features |= {name: {name: True, **in_place} for name in ("alibi", "scores", "key_ranges", "mask", "top_k")}
    for name, want in features.items():
        yield _steps(name, **want)
    for name in ("decode", "mixed"):
        yield _steps(f"new-plans-{name}", Clause.PLAN_REUSE, how="new plans", lengths=_LENGTHS[name], **in_place)
    yield Recipe("steps/long-plain", "steps", Clause.PLAN_UPDATE, long_decode, "default")
    want = {"window": 21, "capacity": True}
    yield Recipe("steps/long-window", "steps", Clause.PLAN_UPDATE, long_decode, "default", want)
