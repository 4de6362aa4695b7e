"""One thing changes between two calls, and all else is the same, down to the addresses of the buffers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hal_conformance import _claims as claims
from hal_conformance import _expect as expect
from hal_conformance._batch import Batch
from hal_conformance._cache import STRIDED, Cache
from hal_conformance._cases.attention import FEATURES
from hal_conformance._cases.bad_input import refused_index
from hal_conformance._cases.large import VARIANTS
from hal_conformance._cases.rows import draw_slots, start
from hal_conformance._cases.steps import MANY_CALLS
from hal_conformance._clauses import Clause
from hal_conformance._draw import Setup
from hal_conformance._formats import FLOATS, QUANTISED, bits, torch_dtype
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_read, check_stored, check_write, slot_mapping
from hal_conformance._scene import PLAIN, Scene, draw_operands
from hal_conformance._trial import Recipe, Tier, Trial

_LENGTHS = {"decode": ((37, 1), (20, 1)), "mixed": ((37, 5), (20, 1))}
_WITH_OPERANDS = ("alibi", "sinks", "lse", "scores", "mask", "top_k")
_OTHER_OPTIONS: tuple[dict[str, Any], ...] = (
    {"scale": 0.2},
    {"causal": False},
    {"window": 9},
    {"window": 17},
    {"softcap": 1.5},
    {"softcap": 3.0},
    {"sinks": True},
    {"alibi": True},
    {"chunk": 8},
    {"chunk": 24},
    {"mask": True},
    {"top_k": 8},
    {"top_k": 21},
)


def _other_layers(cache: Cache) -> Iterator[tuple[str, Cache]]:
    """Empty layers that the same plan and the same slots serve."""
    trial, spec = cache.trial, cache.spec
    yield "another layer", new_cache(trial, spec, cache.blocks, "allocated")
    yield "a layer with more blocks", new_cache(trial, spec, cache.blocks + 3, "allocated")
    if trial.offer.strided:
        yield "a layer with other strides", new_cache(trial, spec, cache.blocks, trial.rng.choice(STRIDED))
    other = dataclasses.replace(spec, layout="NHD" if spec.layout == "HND" else "HND")
    if not claims.reasons(trial.backend, other):
        yield "a layer of the other layout", new_cache(trial, other, cache.blocks, "allocated")


def rewrites(cache: Cache, slots: torch.Tensor, dtype: torch.dtype) -> Iterator[str]:
    """Changes what the slots hold in one way at a time, and names it."""
    for name in cache.widths:
        cache.put(slots, **{name: cache.random_rows(name, len(slots))})
        yield f"the {name}s, changed by the engine itself"
        if name in cache.scaled:
            cache.rescale(name, 0.5)
            yield f"the {name}s' scales"
    check_write(cache, slots, cache.draw_rows(len(slots), dtype), Clause.WRITE)
    yield "the rows, changed by write"


def _changes_to_a_run(scene: Scene) -> Iterator[str]:
    """Makes one change at a time, and names it."""
    trial, setup, cache = scene.trial, scene.setup, scene.cache
    for name, operand in vars(draw_operands(trial, setup, scene.batch)).items():
        if operand is not None:
            setattr(scene.given, name, operand)
            yield f"other {name}"
    yield from rewrites(cache, cache.by_token(scene.batch.slots()), setup.q_dtype)
    for name, other in _other_layers(cache):
        scene.cache = other
        scene.fill()
        yield name
    scene.cache = cache
    yield "the first layer again"


def one_change_to_a_run(trial: Trial) -> None:
    scene = Scene(trial, trial.lean())
    plan = scene.plan()
    scene.check(plan, FEATURES.get(trial.want["variant"], Clause.ATTENTION))
    for change in _changes_to_a_run(scene):
        trial.notes["changed"] = change
        scene.check(plan)


def other_query_dtypes(trial: Trial) -> None:
    """A plan for a quantised cache that names no dtype takes queries of any."""
    setup = trial.pick()
    served = [name for name in FLOATS if _serves(trial, setup, dtype=name)]
    scene = Scene(trial, setup)
    if _serves(trial, setup, dtype=None) and set(served) >= set(trial.offer.query_dtypes):
        scene.setup = dataclasses.replace(setup, attention=dataclasses.replace(setup.attention, dtype=None))
    else:
        served = [str(setup.attention.dtype)]
    plan = scene.plan()
    for name in (*served, *served[:1]):
        trial.notes["q"], scene.given.q = name, scene.given.q.to(torch_dtype(name))
        scene.check(plan)


def _serves(trial: Trial, setup: Setup, **options: Any) -> bool:
    return not claims.reasons(trial.backend, setup.spec, dataclasses.replace(setup.attention, **options))


def other_options(trial: Trial) -> None:
    """Plans for one batch whose specs differ in one field, as a model's layers do. All are made before any runs."""
    setup = trial.lean()
    first, scenes = Scene(trial, setup), []
    meta = first.batch.meta()
    for options in ({}, {"num_heads": 2 * setup.attention.num_heads}, *_OTHER_OPTIONS, {}):
        if _serves(trial, setup, **options):
            other = dataclasses.replace(setup, attention=dataclasses.replace(setup.attention, **options))
            scene = Scene(trial, other, first.batch.under(other), first.cache)
            scenes.append((scene, trial.backend.plan(other.spec, other.attention, meta)))
    for scene, plan in scenes:
        trial.notes["attention"] = str(scene.setup.attention)
        scene.check(plan)


def other_caches(trial: Trial) -> None:
    """The same tables and lengths, over caches that differ in one field."""
    setup = trial.lean()
    first, spec = Scene(trial, setup), setup.spec
    first.check(clause=Clause.ATTENTION)
    changes: list[dict[str, Any]] = [{"dtype": name} for name in FLOATS if name != spec.dtype]
    changes += [{"head_dim": 2 * spec.head_dim}, {"block_size": 2 * spec.block_size}, {"num_kv_heads": 1}]
    for change in changes:
        other = dataclasses.replace(setup, spec=dataclasses.replace(spec, **change))
        other = dataclasses.replace(other, q_dtype=torch_dtype(change["dtype"])) if "dtype" in change else other
        if not claims.reasons(trial.backend, other.spec, other.attention):
            trial.notes["spec"] = str(other.spec)
            Scene(trial, other, first.batch.under(other)).check()


def one_change_to_rows(trial: Trial) -> None:
    """Repeats a write or a read, whichever the case's clause is about, with one thing changed each time."""
    setup = trial.pick()
    cache, tokens = start(trial, setup)
    slots, rows = draw_slots(trial, cache, tokens), cache.draw_rows(tokens, setup.q_dtype)

    def check(changed: str, layer: Cache = cache) -> None:
        trial.notes["changed"] = changed
        if trial.clause is Clause.WRITE:
            check_write(layer, slots, rows)
        else:
            check_read(layer, slots)

    check("nothing yet")
    cache.scramble()
    check("the cache, by the engine itself")
    rows = cache.draw_rows(tokens, setup.q_dtype)
    trial.backend.write(
        cache.layer, *_on_device(cache, cache.draw_rows(tokens, setup.q_dtype)), slot_mapping(cache, slots)
    )
    check("the rows")
    slots[1:3] = slots[1:3].flip(0)
    check("the order of two slots")
    slots = (slots + 1) % (cache.blocks * setup.spec.block_size)
    check("every slot, by one")
    for name in cache.fixed_scales:
        cache.rescale(name, 0.5)
        check(f"the {name}s' scales")
    for name, other in _other_layers(cache):
        other.scramble()
        check(name, other)
    longer = dataclasses.replace(setup.spec, block_size=2 * setup.spec.block_size)
    if not claims.reasons(trial.backend, longer):
        other = new_cache(trial, longer, cache.blocks, "allocated")
        other.scramble()
        check("a layer with longer blocks", other)
    slots[2] = -1
    check("one slot, to padding")


def _on_device(cache: Cache, rows: dict[str, torch.Tensor]) -> tuple[Any, Any]:
    key, *value = (x.to(cache.trial.device) for x in rows.values())
    return key, value[0] if value else None


def checks_are_not_kept(trial: Trial) -> None:
    """Indices that were good in the last call may be bad in this one, or too large for this layer."""
    setup, backend = trial.pick(), trial.backend
    scene = Scene(trial, setup, Batch(trial, setup, _LENGTHS["decode"], tidy=True))
    batch, cache, plan = scene.batch, scene.cache, scene.plan()
    slots = cache.by_token(batch.slots().sort().values[-3:])
    rows, smaller = cache.draw_rows(len(slots), setup.q_dtype), new_cache(trial, setup.spec, 1, "allocated")
    wild = slots.index_fill(0, torch.tensor([1]), cache.blocks * setup.spec.block_size)
    for what, layer, bad in (("slots that have changed", cache, wild), ("a smaller layer", smaller, slots)):
        check_write(cache, slots, rows, Clause.WRITE)
        write = functools.partial(backend.write, layer.layer, *_on_device(cache, rows), slot_mapping(cache, bad))
        refused_index(trial, f"a second write, with {what}", write)
        check_read(cache, slots, clause=Clause.READ)
        read = functools.partial(backend.read, layer.layer, slot_mapping(cache, bad))
        refused_index(trial, f"a second read, with {what}", read)
    scene.check(plan, Clause.ATTENTION)
    batch.tables[0, 0, 0] = batch.blocks

    def update_and_run() -> None:
        plan.update(batch.meta())
        scene.run(plan)

    refused_index(trial, f"an update to block {batch.blocks} of {batch.blocks}", update_and_run)


def layers_come_and_go(trial: Trial) -> None:
    """A new layer may get a freed one's address, or its `id`, but none of its numbers, scales or strides."""
    setup = trial.lean()
    batch = Batch(trial, setup, _LENGTHS["decode"])
    slots, plan = batch.slots()[:5], trial.backend.plan(setup.spec, setup.attention, batch.meta())
    for turn in range(6):
        cache = new_cache(trial, setup.spec, batch.blocks, "allocated" if turn < 3 else None)
        for name, tensor in cache.tensors.items() if turn < 3 else ():
            expect.close(Clause.ALLOCATE, f"the bits of a new layer's {name}", 0, bits(tensor))
        scene = Scene(trial, setup, batch, cache)
        cache.scramble()
        check_write(cache, slots, cache.draw_rows(len(slots), setup.q_dtype), Clause.WRITE)
        check_read(cache, slots, clause=Clause.READ)
        scene.check(plan)
        del scene, cache


def wrapped_again(trial: Trial) -> None:
    """The same memory is wrapped with other scales, and then with its key and its value changed round."""
    scene = Scene(trial, trial.lean())
    cache, plan, slots = scene.cache, scene.plan(), scene.batch.slots()[:5]
    for turn in range(3):
        scene.check(plan, Clause.PLAN_REUSE if turn else Clause.ATTENTION)
        check_read(cache, slots, clause=Clause.READ)
        check_write(cache, slots, cache.draw_rows(len(slots), scene.setup.q_dtype), Clause.WRITE)
        cache.wrap_again(swapped=turn == 1 and not trial.offer.own_layout)


def many_runs(trial: Trial) -> None:
    """Two layers in any order, each with its own queries. No run may disturb an earlier one's result."""
    setup = trial.lean()
    batch = Batch(trial, setup, [(19, 1)])
    scenes = [Scene(trial, setup, batch) for _ in range(2)]
    plan, wants = scenes[0].plan(), [scene.expected() for scene in scenes]
    order = [trial.rng.randrange(2) for _ in range(trial.want["calls"])]
    queries = [scene.arguments()[0] for scene in scenes]
    outputs = torch.cat([plan.run(queries[turn], scenes[turn].cache.layer) for turn in order])
    out, room = (torch.cat([getattr(want, name) for want in wants])[order] for name in ("out", "out_tolerance"))
    expect.close(trial.clause, "out[run, head, column]", out, outputs, room)


def many_writes_and_reads(trial: Trial) -> None:
    setup = trial.lean()
    cache, tokens = start(trial, setup)
    slots, rows = draw_slots(trial, cache, tokens), cache.draw_rows(tokens, setup.q_dtype)
    (key, value), each = _on_device(cache, rows), slots.to(trial.device).split(1)
    for token, slot in enumerate(each):
        trial.backend.write(cache.layer, key[token : token + 1], value[token : token + 1], slot)
    for name, x in rows.items():
        check_stored(cache, name, slots, x, Clause.WRITE)
    singly = zip(*(trial.backend.read(cache.layer, slot) for slot in each), strict=True)
    for name, parts, together in zip(rows, singly, check_read(cache, slots, clause=Clause.READ), strict=True):
        expect.close(Clause.READ, f"the {name} read, [call, head, column],", together.cpu(), torch.cat(parts))


def _case(name: str, clause: Clause, check: Callable[[Trial], None], tier: Tier = "default", **want: Any) -> Recipe:
    return Recipe(f"again/{name}", "repeated calls", clause, check, tier, {"lengths": _LENGTHS["decode"], **want})


def recipes() -> Iterator[Recipe]:
    in_place: dict[str, Any] = {"in_place": True, "index_form": "int32 on device"}
    want: dict[str, Any]
    for (name, want), (call, clause) in itertools.product(
        VARIANTS.items(), (("write", Clause.WRITE), ("read", Clause.READ))
    ):
        yield _case(f"{call}-{name}", clause, one_change_to_rows, **want, **in_place)
    for call, clause in (("write", Clause.WRITE), ("read", Clause.READ)):
        tier: Tier = "small" if call == "write" else "default"
        yield _case(f"{call}-host-slots", clause, one_change_to_rows, tier, in_place=True, index_form="int64")
    for mode, lengths in _LENGTHS.items():
        for name, want in ({feature: {feature: True} for feature in _WITH_OPERANDS} | VARIANTS).items():
            want = want | {"variant": name, "lengths": lengths, "mask_width": "whole", "mask_kind": "float"}
            fixed: dict[str, Any] = PLAIN | {"in_place": True, "out_form": [None, "contiguous"], "lse": name == "lse"}
            fixed |= {"bias_dtype": torch.float32, "chosen_queries": True}  # these reach a kernel uncopied
            yield _case(f"run-{name}-{mode}", Clause.PLAN_REUSE, one_change_to_a_run, **fixed | want)
        want = {"variant": "plain", "lengths": lengths}
        yield _case(f"run-new-buffers-{mode}", Clause.PLAN_REUSE, one_change_to_a_run, **want)
        yield _case(f"options-{mode}", Clause.PLAN_REUSE, other_options, lengths=lengths)
        yield _case(f"caches-{mode}", Clause.PLAN_REUSE, other_caches, lengths=lengths, names_dtype=False, **in_place)
        yield _case(f"query-dtypes-{mode}", Clause.PLAN_REUSE, other_query_dtypes, lengths=lengths, dtype=[*QUANTISED])
    for name in ("plain", "layer-scales", "token-scales"):
        want = VARIANTS.get(name, {})
        yield _case(f"new-layers-{name}", Clause.PLAN_REUSE, layers_come_and_go, **want)
        yield _case(f"wrap-{name}", Clause.WRAP, wrapped_again, **want)
    for form in ("int64", "int32 on device"):
        want = in_place | {"index_form": form}
        yield _case(f"checks-{form.replace(' ', '-')}", Clause.BAD_INDEX, checks_are_not_kept, **want)
    yield _case("many-runs", Clause.PLAN_REUSE, many_runs, calls=MANY_CALLS)
    yield _case("most-runs", Clause.PLAN_REUSE, many_runs, "full", calls=2**16 + 9, heavy=True)
    yield _case("many-writes-and-reads", Clause.WRITE, many_writes_and_reads, tokens=MANY_CALLS)
