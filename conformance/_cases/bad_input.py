"""Bad input gets a HalError, changes nothing, and leaves the backend working."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hal
from hal_conformance import _claims as claims
from hal_conformance import _expect as expect
from hal_conformance._batch import Batch
from hal_conformance._cache import Cache
from hal_conformance._clauses import Clause
from hal_conformance._formats import QUANTISED
from hal_conformance._memory import blank
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_read
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Trial, takes


def refused_index(trial: Trial, what: str, call: Callable[[], object]) -> bool:
    """Whether the refusal came late, from `check_errors`, as it may where kernels check the indices."""
    returned = False

    def call_and_check() -> None:
        nonlocal returned
        call()
        returned = True
        if trial.device.type != "cpu" or trial.backend.emulated:
            trial.backend.check_errors()

    expect.refused(Clause.BAD_INDEX, what, call_and_check)
    trial.backend.check_errors()  # raising clears the flag
    return returned


def _other_dtype(cache: Cache, dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if cache.kind else torch.float16 if dtype is torch.float32 else torch.float32


def bad_rows(trial: Trial) -> None:
    setup, backend, device = trial.prefer(kv_heads=2), trial.backend, trial.device
    spec, cache = setup.spec, new_cache(trial, setup.spec, 8)
    cache.scramble()
    rows = {name: cache.random_rows(name, 3).to(device, setup.q_dtype) for name in cache.widths}
    key, value = rows["key"], rows.get("value")
    slots = torch.arange(3 * spec.num_kv_heads).view(3, -1) if spec.per_head else torch.arange(3)
    wrong: dict[str, tuple[Any, Any, Any]] = {
        "a wider key": (key.repeat(1, 1, 2), value, slots),
        "a narrower key": (key[..., : spec.head_dim // 2], value, slots),
        "more heads": (key.repeat(1, 2, 1), value, slots),
        "one key for three slots": (key[:1], value, slots),
        "fewer slots than tokens": (key, value, slots[:2]),
        "rows of another dtype": (
            *(x if x is None else x.to(_other_dtype(cache, x.dtype)) for x in (key, value)),
            slots,
        ),
        "a key on another device": (key.to("meta"), value, slots),
        "float slots": (key, value, slots.float()),
        "slots of the wrong rank": (key, value, slots[:, 0] if spec.per_head else slots[:, None, None]),
        "a value for MLA" if value is None else "no value": (key, key if value is None else None, slots),
    }
    if value is not None:
        wrong["a value of another width"] = key, value[..., :1], slots
        wrong["a value of another dtype"] = key, value.double(), slots
    for what, arguments in wrong.items():
        with expect.unchanged(Clause.NO_HARM, **cache.contents()):
            expect.refused(
                Clause.BAD_TENSOR, f"write of {what}", functools.partial(backend.write, cache.layer, *arguments)
            )
    expect.refused(Clause.BAD_TENSOR, "read of float slots", lambda: backend.read(cache.layer, slots.float()))
    expect.refused(Clause.BAD_TENSOR, "read as int32", lambda: backend.read(cache.layer, slots, dtype=torch.int32))
    check_read(cache, slots, clause=Clause.NO_HARM)


def bad_slots(trial: Trial) -> None:
    setup, backend, device = trial.pick(), trial.backend, trial.device
    spec, cache = setup.spec, new_cache(trial, setup.spec, 16, "contiguous")
    cache.scramble()
    rows = {name: cache.random_rows(name, 3).to(device, setup.q_dtype) for name in cache.widths}
    good = 1 + (torch.arange(3 * spec.num_kv_heads).view(3, -1) if spec.per_head else torch.arange(3))
    total = cache.blocks * spec.block_size
    wraps_to_a_good_one = (2**bits + 1 for bits in (8, 16, 32) if 2**bits >= total)
    wild_slots = total, total + 5, -2, -total, -(2**16) - 1, 2**31 - 1, *wraps_to_a_good_one
    for wild, place in itertools.product(wild_slots, {torch.device("cpu"), device}):
        slots = good.clone()
        slots.view(-1)[trial.rng.choice([1, -1])] = wild
        mapping = slots.to(place, torch.int32 if wild == 2**31 - 1 else torch.int64)
        check_rest = cache.watch()
        write = functools.partial(backend.write, cache.layer, rows["key"], rows.get("value"), mapping)
        late = refused_index(trial, f"write to slot {wild} of {total}", write)
        check_rest(slots.masked_fill((slots == wild) | (not late), -1), Clause.NO_HARM)
        refused_index(trial, f"read of slot {wild} of {total}", functools.partial(backend.read, cache.layer, mapping))
    check_read(cache, good, clause=Clause.NO_HARM)


def bad_tables(trial: Trial) -> None:
    setup, backend = trial.pick(), trial.backend
    size, queries = setup.spec.block_size, trial.want["queries"]
    scene = Scene(trial, setup, Batch(trial, setup, [(3, 1), (size + 3, queries)], tidy=True))
    batch, (q, options) = scene.batch, scene.arguments()
    good = batch.tables.clone()

    def run(meta: hal.ForwardMeta) -> None:
        backend.plan(setup.spec, setup.attention, meta).run(q, scene.cache.layer, **options)

    for wild, form in (
        (batch.blocks, "int32"),
        (-1, "int64"),
        (batch.blocks, "int32 on device"),
        (-1, "int64 on device"),
        (2**16, "int32 on device"),
        (2**32, "int64 on device"),
    ):
        batch.tables = good.clone()
        batch.tables[1, -1, trial.rng.choice([0, (int(batch.kv_lens[1, -1]) - 1) // size])] = wild
        with expect.unchanged(Clause.NO_HARM, **scene.cache.contents()):
            refused_index(
                trial, f"attention over block {wild} of {batch.blocks}", functools.partial(run, batch.meta(form))
            )
    batch.tables = good
    plan, fine = scene.plan(), batch.meta("int64")
    too_long = hal.ForwardMeta(fine.block_tables, torch.full_like(fine.kv_lens, good.shape[2] * size + 1), fine.q_lens)
    other_rank = (
        (good[:, 0], fine.q_lens + 2)
        if setup.spec.per_head
        else (good.expand(-1, 2, -1), fine.kv_lens[:, None].expand(-1, 2))
    )
    for what, meta in (
        ("a length beyond its table", too_long),
        ("a table of the wrong rank", hal.ForwardMeta(*other_rank, fine.q_lens)),
    ):
        expect.refused(Clause.BAD_INDEX, f"attention with {what}", functools.partial(run, meta))
        expect.refused(Clause.BAD_INDEX, f"update with {what}", functools.partial(plan.update, meta))
    scene.check(plan, Clause.NO_HARM)
    fewer = new_cache(trial, setup.spec, 1, "contiguous")
    refused_index(trial, "a run on a layer with too few blocks", lambda: plan.run(q, fewer.layer, **options))


def bad_run(trial: Trial) -> None:
    setup, device = trial.pick(), trial.device
    scene = Scene(trial, setup, Batch(trial, setup, [(9, 1), (5, 3)]))
    plan, layer, (q, options) = scene.plan(), scene.cache.layer, scene.arguments()
    out, guard = blank((*q.shape[:2], setup.spec.value_dim), q.dtype, device, "contiguous")
    per_head = torch.zeros(q.shape[1], device=device)
    wrong: dict[str, dict[str, Any]] = {
        "too few queries": {"q": q[:-1]},
        "too many queries": {"q": q.repeat(2, 1, 1)},
        "more heads": {"q": q.repeat(1, 2, 1)},
        "another width": {"q": q.repeat(1, 1, 2)},
        "q of another dtype": {"q": q.to(_other_dtype(scene.cache, q.dtype))},
        "q on another device": {"q": q.to("meta")},
        "too small an out": {"out": out[:-1]},
        "an out of another dtype": {"out": out.double()},
    }
    for name in ("sinks", "alibi_slopes"):
        if name in options:
            wrong |= {f"no {name}": {name: None}, f"too many {name}": {name: per_head.repeat(2)}}
        else:
            wrong[f"{name} that the plan does not have"] = {name: per_head}
    unplanned = {"mask": torch.ones(len(q), 1, 4, dtype=torch.bool), "indices": torch.zeros(len(q), 1).int()}
    for name, operand in unplanned.items():
        if takes(plan.run, name):
            wrong[f"{name} that the plan does not have"] = {name: operand.to(device)}
    if trial.offer.scores:
        wrong["too short scores"] = {"scores": torch.zeros(2, setup.spec.num_kv_heads, 1, device=device)}
    for field in ("block_size", "head_dim"):
        other = dataclasses.replace(setup.spec, **{field: 2 * getattr(setup.spec, field)})
        if not claims.reasons(trial.backend, other):
            wrong[f"a layer of another {field}"] = {
                "layer": new_cache(trial, other, scene.batch.blocks, "allocated").layer
            }
    for what, change in wrong.items():
        given = {name: x for name, x in (options | change).items() if x is not None}
        run = functools.partial(plan.run, given.pop("q", q), given.pop("layer", layer), **given)
        with expect.unchanged(Clause.NO_HARM, out=out, **scene.cache.contents()):
            expect.refused(Clause.BAD_TENSOR, f"run with {what}", run)
    guard.check(Clause.NO_HARM, "out")
    scene.check(plan, Clause.NO_HARM)


def recipes() -> Iterator[Recipe]:
    kinds: dict[str, dict[str, Any]] = {"plain": {}, "quantised": {"dtype": [*QUANTISED]}}
    for name, want in (kinds | {feature: {feature: True} for feature in ("mla", "per_head")}).items():
        yield Recipe(f"bad/rows-{name}", "bad input", Clause.BAD_TENSOR, bad_rows, "small", want)
        yield Recipe(f"bad/slots-{name}", "bad input", Clause.BAD_INDEX, bad_slots, "small", want)
    for name, want in (kinds | {feature: {feature: True} for feature in ("sinks", "alibi")}).items():
        yield Recipe(f"bad/run-{name}", "bad input", Clause.BAD_TENSOR, bad_run, "small", want)
    for name, queries in itertools.product(("plain", "per_head"), (1, 3)):
        want = {name: True, "queries": queries, "lengths_form": "by head"}
        yield Recipe(f"bad/tables-{name}-{queries}", "bad input", Clause.BAD_INDEX, bad_tables, "small", want)
