"""Checks one `write` or one `read` against the raw cache."""

from collections.abc import Callable
from typing import Any

import torch

from hal_conformance import _expect as expect
from hal_conformance import _rotation as rotation
from hal_conformance._cache import SCALE_OF, Cache
from hal_conformance._clauses import Clause
from hal_conformance._formats import (
    FLOATS,
    GROUPED,
    grid,
    group_scale,
    in_groups,
    largest,
    nearest,
    spacing,
    torch_dtype,
    unpacked,
)
from hal_conformance._memory import INDEX_FORMS, ROW_FORMS, indices_on, rows_on

_DIVISION = 2.0**-21  # a kernel may multiply by a reciprocal, and so fall on the other side of a tie
_FLOAT32_MAX = torch.finfo(torch.float32).max
_FITTED_SCALE = 2.0**-16  # it is a ratio of two float32 sums over a row


def slot_mapping(cache: Cache, slots: torch.Tensor) -> Any:
    """The slots as an engine would pass them."""
    trial = cache.trial
    return trial.place("slots", indices_on(trial.device, slots, trial.option("index_form", *INDEX_FORMS)))


def check_stored(cache: Cache, name: str, slots: torch.Tensor, rows: torch.Tensor, clause: Clause) -> None:
    """Checks that the slots, other than padding, hold `rows` as the format should store them."""
    real, safe = (cache.by_head(slots) >= 0)[..., None], slots.clamp(min=0)
    what, stored_as = f"the stored {name}[token, head, column]", cache.formats[name]
    if cache.keeps_bits(name, rows.dtype):
        held = cache.raw(name, safe).view(rows.dtype)
        expect.same_bits(clause, what, rows, torch.where(real, held, rows))
        return
    if (cache.spec.rotate or stored_as in GROUPED) and cache.trial.offer.own_layout:
        return  # `read` does not give the stored numbers exactly, so `check_arrived` has checked all that can be
    numbers = rotation.turned(cache.spec, torch.where(real, rows.double(), 0))
    stored, slack = torch.where(real, cache.stored(name, safe), 0), rotation.slack(cache.spec, numbers)
    scales = torch.where(real, cache.scales(name, safe), 1) if name in cache.scaled else torch.ones(1)
    if cache.is_fitted(name):
        _check_fitted(name, numbers, slack, stored, scales)
        return
    if name in cache.scaled and cache.kind == "token":
        wanted = numbers.abs().amax(-1, keepdim=True) / largest(stored_as)
        cited = clause if cache.spec.rotate else Clause.TOKEN_SCALES  # a wrong rotation shows here first
        _check_scales(cited, name, wanted, scales, wanted * _DIVISION + slack / largest(stored_as))
        scales = torch.where(wanted > 0, scales, 1)
    if stored_as not in GROUPED:
        _check_rounding(clause, what, stored_as, numbers / scales, slack / scales, stored)
        return
    # Only a division by a power of two is exact.
    slack = (slack + numbers.abs() * _DIVISION * (scales.frexp().mantissa != 0.5)) / scales
    rows = real[..., 0]
    _check_groups(cache, name, (numbers / scales)[rows], slack[rows], cache.raw(name, safe)[rows], clause)


def _check_groups(
    cache: Cache, name: str, exact: torch.Tensor, slack: torch.Tensor, raw: torch.Tensor, clause: Clause
) -> None:
    """Checks clauses 5.8 to 5.10 for rows [n, dim] that have been divided by the scale of 5.1."""
    stored_as, (numbers, scales, rest) = cache.formats[name], unpacked(cache.formats[name], raw)
    exact, slack = exact.clamp(-_FLOAT32_MAX, _FLOAT32_MAX), slack.nan_to_num(0, 0)
    (groups, exact_rest), (room, rest_room) = in_groups(stored_as, exact), in_groups(stored_as, slack)
    numbers_as, what = GROUPED[stored_as].numbers, f"the stored {name}'s"
    most, doubt = groups.abs().amax(-1, keepdim=True), room.amax(-1, keepdim=True)
    doubt = doubt + most * _DIVISION * (stored_as == "nvfp4")
    tops = (6, 4) if stored_as == "nvfp4" and cache.spec.rotate else (6,)
    bounds = [(group_scale(stored_as, most - doubt, top), group_scale(stored_as, most + doubt, top)) for top in tops]
    allowed = torch.stack([(low <= scales) & (scales <= high) for low, high in bounds]).any(0)
    expect.close(clause, f"{what} scales [row, group]", scales.where(allowed, bounds[0][0]), scales)
    what_numbers, quotients = f"{what} numbers [row, group, column]", groups / scales
    _check_rounding(clause, what_numbers, numbers_as, quotients, room / scales, numbers)
    points = grid(numbers_as)
    is_tie = torch.isin(quotients, (points[1:] + points[:-1]) / 2) & (room == 0) & (scales.frexp().mantissa == 0.5)
    is_odd = is_tie & (torch.searchsorted(points[points >= 0], numbers.abs()) % 2 == 1)
    expect.close(clause, f"{what_numbers}, at a tie,", numbers.where(~is_odd, 2 * quotients - numbers), numbers)
    _check_rounding(clause, f"{what} rotary part [row, column]", "bfloat16", exact_rest, rest_room, rest)
    if len(tops) > 1:

        def error(scale: torch.Tensor) -> torch.Tensor:
            return (nearest(numbers_as, groups / scale) * scale - groups).square().sum(-1, keepdim=True).sqrt()

        least = torch.minimum(*(error(low).maximum(error(high)) for low, high in bounds))
        found, what = error(scales), f"the length of the error in {what} group [row, group]"
        expect.close(Clause.ROTATED_NVFP4, what, least.minimum(found), found, least * _FITTED_SCALE + 8 * doubt)


def _check_scales(clause: Clause, name: str, wanted: torch.Tensor, scales: torch.Tensor, room: torch.Tensor) -> None:
    found = torch.where((wanted != 0) | ~scales.isfinite(), scales, wanted)  # a row of zeros may have any finite scale
    expect.close(clause, f"{SCALE_OF[name]}[token, head]", wanted, found, room)


def _check_rounding(
    clause: Clause, what: str, stored_as: str, exact: torch.Tensor, slack: torch.Tensor, stored: torch.Tensor
) -> None:
    """Checks that `stored` is the format's nearest number to one that lies within `slack` of `exact`."""
    ends = exact * (1 - _DIVISION), exact * (1 + _DIVISION)
    below, above = nearest(stored_as, torch.minimum(*ends) - slack), nearest(stored_as, torch.maximum(*ends) + slack)
    wanted = torch.where((below <= stored) & (stored <= above), stored, above)
    inside = exact.abs() <= largest(stored_as) * (1 + _DIVISION)
    # A number that is not even a neighbour of the right one was misplaced or mis-scaled, not misrounded.
    is_near = (stored - exact).abs() <= spacing(stored_as, exact) + slack
    expect.close(clause, what, wanted, torch.where(inside & ~is_near, stored, wanted))
    expect.close(Clause.ROUND, what, wanted, torch.where(inside, stored, wanted))
    expect.close(Clause.SATURATE, what, wanted, stored)


def _check_fitted(
    name: str, numbers: torch.Tensor, slack: torch.Tensor | float, stored: torch.Tensor, scales: torch.Tensor
) -> None:
    """Checks clause 5.7. Where both signs give nearly the same unit, the backend may take either."""
    above, below = numbers.amax(-1, keepdim=True), -numbers.amin(-1, keepdim=True)
    positive, negative = torch.maximum(above / 7, below / 8), torch.maximum(below / 7, above / 8)
    is_negative = torch.where((positive - negative).abs() <= slack, scales < 0, negative < positive)
    unit = torch.where(is_negative, -negative, positive)
    divisor = unit.where(unit != 0, 1)
    exact, error = numbers / divisor, 3 * slack / divisor.abs()  # the unit has an error of its own
    expect.close(Clause.ROTATED_INT4, f"the stored {name}[token, head, column]", exact, stored, 0.5 + error)
    wanted = unit * exact.square().sum(-1, keepdim=True) / (exact * stored).sum(-1, keepdim=True).clamp(min=1)
    _check_scales(Clause.ROTATED_INT4, name, wanted, scales, wanted.abs() * _FITTED_SCALE)


def check_write(
    cache: Cache,
    slots: torch.Tensor,
    rows: dict[str, torch.Tensor],
    clause: Clause | None = None,
    write: Callable[..., object] | None = None,
) -> None:
    """Writes host `rows` ("key", and "value" unless the cache is MLA) to distinct slots, and checks the cache.

    `write` stands in for the backend's.
    """
    trial, device, clause = cache.trial, cache.trial.device, clause or cache.trial.clause
    forms = {name: trial.option(f"{name}_form", "contiguous", *ROW_FORMS) for name in rows}
    given = {name: trial.place(name, rows_on(device, x, forms[name])) for name, x in rows.items()}
    mapping = slot_mapping(cache, slots)
    check_rest = cache.watch()
    with expect.unchanged(Clause.INPUTS, slot_mapping=mapping, **given):
        (write or trial.backend.write)(cache.layer, given["key"], given.get("value"), mapping)
        trial.backend.check_errors()
    cache.check_arrived(slots, rows)
    for name, x in rows.items():
        check_stored(cache, name, slots, x, clause)
    check_rest(slots, Clause.WRITE_PADDING if clause is Clause.WRITE_PADDING else Clause.WRITE_ONLY)


def check_read(
    cache: Cache,
    slots: torch.Tensor,
    dtype: str | None = None,
    clause: Clause | None = None,
    *,
    large: bool = False,
    only: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """Reads the slots, and checks and returns the result. A `large` cache is not checked for changes.

    only: bool [tokens], the tokens whose numbers are checked.
    """
    trial, device, clause = cache.trial, cache.trial.device, clause or cache.trial.clause
    mapping = slot_mapping(cache, slots)
    options: dict[str, Any] = {} if dtype is None else {"dtype": torch_dtype(dtype)}
    is_plain = cache.formats["key"] in FLOATS and not cache.spec.value_dtype
    result = torch_dtype(dtype or (cache.formats["key"] if is_plain else "float32"))
    with expect.unchanged(Clause.INPUTS, slot_mapping=mapping, **{} if large else cache.contents()):
        pair = expect.pair(Clause.READ_RESULT, "read's result", trial.backend.read(cache.layer, mapping, **options))
        trial.backend.check_errors()
    if "value" not in cache.widths:
        expect.equal(Clause.READ_RESULT, "the value of an MLA cache", "NoneType", type(pair[1]).__name__)
    real, found = (cache.by_head(slots) >= 0)[..., None], []
    for (name, width), returned in zip(cache.widths.items(), pair, strict=False):
        shape = len(slots), cache.spec.num_kv_heads, width
        found.append(expect.tensor(Clause.READ_RESULT, f"the {name} read", returned, shape, result, device))
        actual, wanted = found[-1].cpu().double(), torch.where(real, cache.get(name, slots.clamp(min=0)), 0)
        actual = actual if only is None else actual.where(only[:, None, None], wanted)
        limits, what = torch.finfo(result), f"the {name} read, [token, head, column],"
        is_rounded = cache.formats[name] not in FLOATS or dtype or cache.spec.rotate
        room = (wanted.abs() + limits.tiny) * (limits.eps / 2 + 2.0**-22) if is_rounded else 0
        expect.close(clause, what, wanted, torch.where(real, actual, 0), room + rotation.slack(cache.spec, wanted))
        expect.close(Clause.READ_PADDING, what, 0, torch.where(real, 0, actual))
    return found
