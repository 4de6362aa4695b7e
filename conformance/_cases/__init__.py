"""Every case, narrowest first, so that the first failure cites the clause that is really broken.

Inputs are made to expose faults: blocks are shuffled, unused slots hold NaN (or large numbers, with
`reads_whole_blocks`), lengths lie around block boundaries, and tensors are strided, unaligned and among sentinels.
"""

import functools

from hal_conformance._cases import (
    attention,
    bad_input,
    biases,
    formats,
    groups,
    inputs,
    isolation,
    large,
    layers,
    limits,
    plans,
    prefixes,
    probes,
    remembered,
    rows,
    rules,
    selection,
    shapes,
    speed,
    steps,
    sweeps,
)
from hal_conformance._trial import Recipe, Tier

_ONE_CALL = shapes, layers, probes, rows, attention, large, limits, rules, selection, inputs, isolation, formats, groups
_MANY_CALLS = plans, remembered, steps
_MODULES = *_ONE_CALL, *_MANY_CALLS, bad_input, biases, prefixes, sweeps, speed
_TIERS: tuple[Tier, ...] = "shapes", "small", "default", "full", "speed"


@functools.cache
def _every_recipe() -> list[Recipe]:
    return sorted((x for module in _MODULES for x in module.recipes()), key=lambda x: _TIERS.index(x.tier))


def recipes(*, shapes_only: bool = False, small: bool = False, full: bool = False, timed: bool = False) -> list[Recipe]:
    included: dict[Tier, bool] = {
        "shapes": True,
        "small": not shapes_only,
        "default": not shapes_only and not small,
        "full": not shapes_only and full,
        "speed": timed,
    }
    return [recipe for recipe in _every_recipe() if included[recipe.tier] and not (small and recipe.want.get("heavy"))]
