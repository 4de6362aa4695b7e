"""Every case, narrowest first, so that the first failure cites the clause that is really broken."""

from hal_conformance._cases import attention, bad_input, large, layers, plans, probes, rows, shapes, speed, sweeps
from hal_conformance._trial import Recipe, Tier

_MODULES = shapes, layers, probes, rows, attention, plans, bad_input, large, sweeps, speed


def recipes(*, shapes_only: bool = False, small: bool = False, full: bool = False, timed: bool = False) -> list[Recipe]:
    included: dict[Tier, bool] = {
        "shapes": True,
        "small": not shapes_only,
        "default": not shapes_only and not small,
        "full": not shapes_only and full,
        "speed": timed,
    }
    every = [recipe for module in _MODULES for recipe in module.recipes()]
    every.sort(key=lambda recipe: list(included).index(recipe.tier))
    return [recipe for recipe in every if included[recipe.tier] and not (small and recipe.want.get("heavy"))]
