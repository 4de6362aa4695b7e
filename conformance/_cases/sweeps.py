"""Seeded draws over everything at once, for the combinations that nobody thought to list."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from hal_conformance._batch import META_FORMS
from hal_conformance._cases.attention import EXCLUSIVE, FEATURES, attend
from hal_conformance._cases.rows import BLOCK_SIZES, HEAD_DIMS, read, write
from hal_conformance._clauses import Clause, Declined
from hal_conformance._draw import FORMAT_OPTIONS
from hal_conformance._formats import FLOATS, GROUPED, QUANTISED
from hal_conformance._trial import Recipe, Trial


def _anything(trial: Trial, rng: random.Random) -> dict[str, Any]:
    declared = [name for name in (*FEATURES, *FORMAT_OPTIONS) if getattr(trial.offer, name)]
    want: dict[str, Any] = {name: True for name in declared if rng.random() < 0.25}
    for pair in EXCLUSIVE:
        if pair <= want.keys():
            del want[rng.choice(sorted(pair))]
    want |= {"dtype": [*FLOATS, *FLOATS, *QUANTISED, *GROUPED]}
    want |= {"mode": ["decode", "decode", "prefill", "speculative", "mixed"]}
    want |= {"meta_form": ["dense", *META_FORMS], "scales": [None, "layer", "token", "head"]}
    if not trial.small:
        sizes = [*(trial.offer.block_sizes or BLOCK_SIZES)]
        want |= {
            "block_size": sizes,
            "head_dim": [*HEAD_DIMS[:-3]],
            "group": [1, 1, 2, 3, 4, 5, 7, 8],
            "kv_heads": [1, 2, 3],
        }
    return want | {"padding": rng.choice([0, 0.2])}


def _swept(check: Callable[[Trial], None]) -> Callable[[Trial], None]:
    def sweep(trial: Trial) -> None:
        for attempts_left in reversed(range(4)):
            trial.want = _anything(trial, trial.rng)
            try:
                return check(trial)
            except Declined:
                if not attempts_left:
                    raise
        return None

    return sweep


def recipes() -> Iterator[Recipe]:
    kinds = (
        ("attend", attend, Clause.ATTENTION, 60),
        ("write", write, Clause.WRITE, 30),
        ("read", read, Clause.READ, 20),
    )
    for name, check, clause, count in kinds:
        for index in range(20 * count):
            tier = "default" if index < count else "full"
            yield Recipe(f"sweep/{name}-{index}", "sweeps", clause, _swept(check), tier, {"heavy": index >= 2 * count})  # type: ignore[arg-type]
