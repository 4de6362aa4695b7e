"""Checks one `write` or one `read` against the raw cache."""

from typing import Any

import torch

from hal_conformance import _expect as expect
from hal_conformance._cache import SCALE_OF, Cache
from hal_conformance._clauses import Clause
from hal_conformance._formats import LARGEST, nearest, torch_dtype
from hal_conformance._memory import INDEX_FORMS, ROW_FORMS, indices_on, rows_on

_DIVISION = 2.0**-21  # a kernel may multiply by a reciprocal, and so fall on the other side of a tie


def slot_mapping(cache: Cache, slots: torch.Tensor) -> Any:
    """The slots as an engine would pass them."""
    trial = cache.trial
    return trial.place("slots", indices_on(trial.device, slots, trial.option("index_form", *INDEX_FORMS)))


def check_stored(cache: Cache, name: str, slots: torch.Tensor, rows: torch.Tensor, clause: Clause) -> None:
    """The slots that are not padding hold `rows`, as the format has them."""
    real, safe = (cache.by_head(slots) >= 0)[..., None], slots.clamp(min=0)
    what, numbers = f"the stored {name}[token, head, column]", rows.double()
    if cache.kind is None:
        held = cache.raw(name, safe).view(rows.dtype)
        expect.same_bits(clause, what, rows, torch.where(real, held, rows))
        return
    numbers = torch.where(real, numbers, 0)
    scales, largest = cache.scales(name, safe), LARGEST[cache.dtype]
    if cache.kind == "token":
        wanted = numbers.abs().amax(-1, keepdim=True) / largest
        # A row of zeros may have any finite scale.
        found = torch.where(real & ((wanted > 0) | ~scales.isfinite()), scales, wanted)
        expect.close(Clause.TOKEN_SCALES, f"{SCALE_OF[name]}[token, head]", wanted, found, wanted * _DIVISION)
        scales = torch.where(wanted > 0, scales, 1)
    stored, exact = torch.where(real, cache.stored(name, safe), 0), numbers / scales
    below, above = (nearest(cache.dtype, exact * (1 + side * _DIVISION)) for side in (-1, 1))
    wanted, inside = torch.where(stored == below, below, above), exact.abs() <= largest * (1 + _DIVISION)
    # A number that is not even a neighbour of the right one was misplaced or mis-scaled, not misrounded.
    step = 1.01 if cache.dtype.startswith("int") else exact.abs() * 0.26 + 2.0**-9
    expect.close(clause, what, wanted, torch.where(inside & ~((stored - exact).abs() <= step), stored, wanted))
    expect.close(Clause.ROUND, what, wanted, torch.where(inside, stored, wanted))
    expect.close(Clause.SATURATE, what, wanted, stored)


def check_write(cache: Cache, slots: torch.Tensor, rows: dict[str, torch.Tensor], clause: Clause | None = None) -> None:
    """rows: "key" and, unless the cache is MLA, "value"; on the host. The slots are distinct."""
    trial, device, clause = cache.trial, cache.trial.device, clause or cache.trial.clause
    forms = {name: trial.option(f"{name}_form", "contiguous", *ROW_FORMS) for name in rows}
    given = {name: trial.place(name, rows_on(device, x, forms[name])) for name, x in rows.items()}
    mapping = slot_mapping(cache, slots)
    check_rest = cache.watch()
    with expect.unchanged(Clause.INPUTS, slot_mapping=mapping, **given):
        trial.backend.write(cache.layer, given["key"], given.get("value"), mapping)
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
    """Returns what was read. A `large` cache is not copied to see that it stays the same.

    only: bool [tokens], the tokens whose numbers are checked.
    """
    trial, device, clause = cache.trial, cache.trial.device, clause or cache.trial.clause
    mapping = slot_mapping(cache, slots)
    options: dict[str, Any] = {} if dtype is None else {"dtype": torch_dtype(dtype)}
    result = torch_dtype(dtype or ("float32" if cache.kind else cache.dtype))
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
        room = (wanted.abs() + limits.tiny) * (limits.eps / 2 + 2.0**-22) if cache.kind or dtype else 0
        expect.close(clause, what, wanted, torch.where(real, actual, 0), room)
        expect.close(Clause.READ_PADDING, what, 0, torch.where(real, 0, actual))
    return found
