"""A NaN or an infinity in one request must reach no other sequence, no other token's row and no later call."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from hal_conformance._batch import Batch
from hal_conformance._cases.attention import FEATURES
from hal_conformance._cases.large import VARIANTS
from hal_conformance._cases.rows import draw_slots, start
from hal_conformance._clauses import Clause
from hal_conformance._rows import check_read, check_stored, slot_mapping
from hal_conformance._scene import Scene, draw_operands
from hal_conformance._trial import Recipe, Tier, Trial

_NUMBERS = math.nan, math.inf, -math.inf
_LENGTHS = {
    "decode": ((21, 1), (5, 1), (33, 1), (16, 1), (40, 1)),
    "mixed": ((21, 3), (5, 5), (33, 1), (16, 1), (40, 19)),
    "split": ((1300, 1), (1100, 1), (7, 1), (600, 1)),
}


def _spoil(scene: Scene, part: str, number: float) -> None:
    """Puts the number into the `spoilt` sequences' queries, masks, keys or values."""
    batch, cache, given = scene.batch, scene.cache, scene.given
    if part in cache.widths:
        cache.spoil(part, cache.by_token(batch.slots(torch.tensor(scene.spoilt))), number)
    elif part == "q":
        given.q[batch.select(scene.spoilt), :, 0] = number  # in one column, so that an infinity gives infinite logits
    elif given.mask is not None:
        given.mask[batch.select(scene.spoilt)] = number


def attend(trial: Trial) -> None:
    """Spoils alternate sequences, so that each sound one has a spoilt neighbour."""
    setup = trial.lean()
    scene = Scene(trial, setup, Batch(trial, setup, trial.want["lengths"]))
    plan, parts = scene.plan(), ["q", *scene.cache.widths, *["mask"] * setup.attention.mask]
    spoilings = list(itertools.product(parts, _NUMBERS))
    if not trial.want.get("thorough"):
        spoilings = [(part, trial.rng.choice(_NUMBERS)) for part in parts]
    for turn, (part, number) in enumerate(spoilings):
        scene.spoilt = range(turn % 2, len(scene.batch.q_lens), 2)
        trial.notes["spoilt"] = f"{number} in the {part} of sequences {list(scene.spoilt)}"
        _spoil(scene, part, number)
        scene.check(plan)
        scene.fill()
        scene.given = draw_operands(trial, setup, scene.batch)
    trial.notes["spoilt"], scene.spoilt = "only in earlier runs", ()
    scene.check(plan, Clause.PLAN_REUSE)


def rows(trial: Trial) -> None:
    """Tokens of several requests are written in one call, and read in one."""
    setup = trial.pick()
    cache, tokens = start(trial, setup)
    for turn, number in enumerate(_NUMBERS):
        slots, given = draw_slots(trial, cache, tokens), cache.draw_rows(tokens, setup.q_dtype)
        sound = torch.arange(tokens) % 2 == turn % 2
        trial.notes["spoilt"] = f"{number} in every other token"
        key, *value = (x.masked_fill(~sound[:, None, None], number).to(trial.device) for x in given.values())
        trial.backend.write(cache.layer, key, value[0] if value else None, slot_mapping(cache, slots))
        for name, x in given.items():
            check_stored(cache, name, slots[sound], x[sound], Clause.WRITE)
        check_read(cache, slots, clause=Clause.READ, only=sound)


def recipes() -> Iterator[Recipe]:
    feature, clause = "isolation", Clause.ATTENTION
    variants: dict[str, dict[str, Any]] = {name: {name: True} for name in FEATURES} | VARIANTS
    tier: Tier
    for name, want in VARIANTS.items():
        tier = "small" if name == "token-scales" else "default"
        yield Recipe(f"isolation/rows-{name}", feature, Clause.WRITE, rows, tier, want)
    for mode, lengths in _LENGTHS.items():
        want = {"lengths": lengths, "thorough": True}
        yield Recipe(f"isolation/{mode}", feature, clause, attend, "default", want)
        for name, want in (VARIANTS if mode == "split" else variants).items():
            tier = "small" if name == "bfloat16" and mode != "split" else "default"
            want = want | {"lengths": lengths[:3], "mask_kind": "float", "slim": mode == "split"}
            yield Recipe(f"isolation/{name}-{mode}", feature, clause, attend, tier, want)
