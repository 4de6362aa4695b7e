"""What a plan and a backend must remember from one call to the next, and what they must not."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

import hal
from hal_conformance import _claims as claims
from hal_conformance import _expect as expect
from hal_conformance._batch import META_FORMS, Batch, draw_lengths, meta_of
from hal_conformance._cases.attention import FEATURES
from hal_conformance._cases.shapes import preferring
from hal_conformance._clauses import Clause, Declined
from hal_conformance._formats import FLOATS, QUANTISED
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_read, check_write
from hal_conformance._scene import PLAIN, Scene
from hal_conformance._trial import Recipe, Tier, Trial


def _overwrite(arguments: dict[str, Any]) -> None:
    for name, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor):
            tensor.copy_(tensor.flip(0) if name == "q_lens" else torch.ones_like(tensor))


def owns_its_batch(trial: Trial) -> None:
    scene = Scene(trial, trial.pick())
    scene.check(clause=Clause.ATTENTION)
    arguments = scene.batch.arguments()
    plan = trial.backend.plan(scene.setup.spec, scene.setup.attention, meta_of(arguments))
    _overwrite(arguments)
    scene.check(plan)


def runs_again(trial: Trial) -> None:
    """Runs one plan on other queries, other contents and other layers, with another plan made in between."""
    trial.want = {"out_form": None, "lse": trial.rng.choice([False, trial.offer.lse]), **trial.want}
    setup = trial.lean()
    scene = Scene(trial, setup)
    plan = scene.plan()
    earlier = scene.check(plan, Clause.ATTENTION)
    with expect.unchanged(trial.clause, **{f"an earlier result ({i})": x for i, x in enumerate(earlier)}):
        scene.fill()
        scene.check(plan)
        Scene(trial, setup, scene.batch, scene.cache).check(plan)
        rival = Scene(trial, setup)
        rival_plan = rival.plan()
        Scene(trial, setup, scene.batch).check(plan)
        rival.check(rival_plan)


def scales_change(trial: Trial) -> None:
    """An engine loads calibrated scales into a layer that it has already run."""
    scene = Scene(trial, trial.pick())
    plan, cache = scene.plan(), scene.cache
    scene.check(plan, Clause.DEQUANTISE)
    for name in cache.widths:
        cache.rescale(name, 0.5)
        scene.check(plan)


def same_lengths(trial: Trial) -> None:
    """Plans that a cache of plans could mistake for one another."""
    setup = trial.pick()
    lengths = draw_lengths(trial.rng, trial.want["mode"], setup.spec.block_size, trial.small)
    scene = Scene(trial, setup, Batch(trial, setup, lengths))
    scene.check(clause=Clause.ATTENTION)
    Scene(trial, setup, Batch(trial, setup, lengths)).check()
    other = dataclasses.replace(setup, attention=dataclasses.replace(setup.attention, scale=0.2))
    if not claims.reasons(trial.backend, other.spec, other.attention):
        Scene(trial, other, scene.batch.under(other), scene.cache).check()


def updates(trial: Trial) -> None:
    """Steps that grow, shrink and change their kind; and one that changes only its tables."""
    setup = trial.lean()
    modes = ("decode", "mixed") if trial.small else ("decode", "mixed", "decode", "chunked")
    steps = trial.want.get("steps") or [draw_lengths(trial.rng, x, setup.spec.block_size, trial.small) for x in modes]
    steps = [steps[0][:1], *steps, steps[-1]]
    capacity = hal.Capacity(
        seqs=max(map(len, steps)),
        tokens=max(sum(q for _, q in step) for step in steps),
        kv_len=max(n for step in steps for n, _ in step),
    )
    plan = None
    for lengths in steps:
        scene = Scene(trial, setup, Batch(trial, setup, lengths))
        if plan is None:
            plan = scene.plan(**{"capacity": capacity} if trial.want["capacity"] else {})
        else:
            arguments = scene.batch.arguments()
            with expect.unchanged(Clause.INPUTS, **arguments):
                plan.update(meta_of(arguments))
            _overwrite(arguments)
        scene.check(plan)


def outgrows_capacity(trial: Trial) -> None:
    setup = trial.pick()
    scene = Scene(trial, setup, Batch(trial, setup, [(20, 1), (9, 3)]))
    plan = scene.plan(capacity=hal.Capacity(seqs=2, tokens=4, kv_len=20))
    for what, lengths in {"seqs": [(3, 1)] * 3, "tokens": [(9, 5)], "kv_len": [(2000, 1)]}.items():
        meta = Batch(trial, setup, lengths).meta()
        expect.refused(trial.clause, f"update beyond the capacity's {what}", lambda: plan.update(meta))  # noqa: B023
    scene.check(plan, Clause.NO_HARM)


def generates(trial: Trial) -> None:
    """As an engine does: write, plan and run a prompt in two chunks, then decode over a block boundary."""
    setup = trial.lean()
    spec, prompt = setup.spec, 2 * setup.spec.block_size - 2
    whole = Batch(trial, setup, [(prompt + 5, prompt + 5)], tidy=True)
    cache = new_cache(trial, spec, whole.blocks)
    cache.poison()
    every, done, plan = whole.slots().view(-1, prompt + 5).T, 0, None
    for count in filter(None, (prompt // 2 + 1, prompt - prompt // 2, 1, 1, 1)):
        slots, done = every[done : done + count], done + count
        rows = cache.draw_rows(count, setup.q_dtype)
        check_write(cache, slots if spec.per_head else slots[:, 0], rows, Clause.WRITE)
        whole.resize(torch.full_like(whole.kv_lens, done), torch.tensor([count]))
        scene = Scene(trial, setup, whole, cache)
        if plan is None or count > 1:
            plan = scene.plan()
        else:
            plan.update(whole.meta())
        scene.check(plan)


def advances(trial: Trial) -> None:
    """Two sequences decode, and one of them comes to the end of a block."""
    setup = trial.lean()
    size = setup.spec.block_size
    batch = Batch(trial, setup, [(2 * size + 1, 2 * size + 1), (2 * size, 2 * size)], tidy=True)
    cache, last = Scene(trial, setup, batch).cache, batch.kv_lens
    batch.resize((last - 3).clamp(min=1), torch.tensor([1, 2]))
    plan = trial.backend.plan(setup.spec, setup.attention, batch.meta())
    expect.equal(trial.clause, "advance() of a step that is no decode", False, plan.advance())
    batch.resize(batch.kv_lens, torch.tensor([1, 1]))
    plan.update(batch.meta())
    while (batch.kv_lens % size).all():
        expect.equal(trial.clause, "advance() within the blocks", True, plan.advance())
        batch.resize(batch.kv_lens + 1, batch.q_lens)
        Scene(trial, setup, batch, cache).check(plan)
    expect.equal(trial.clause, "advance() past the end of a block", False, plan.advance())
    Scene(trial, setup, batch, cache).check(plan)


def writes(trial: Trial) -> None:
    """The run that writes gives what a run after it does, and one that is refused writes nothing."""
    setup = trial.lean()
    scene = Scene(trial, setup, Batch(trial, setup, [(9, 1), (5, 3)]))
    plan, cache, (q, options) = scene.plan(), scene.cache, scene.arguments()
    trial.require_keyword(plan.run, "write")
    scene.check(plan, Clause.ATTENTION)
    slots, results = cache.by_token(scene.batch.slots()[-4:]), []

    def write(layer: hal.LayerCache, *rows: Any) -> None:
        with expect.unchanged(trial.clause, **cache.contents()):
            expect.refused(trial.clause, "a run with too few queries", lambda: plan.run(q[1:], layer, write=rows))
        results.append(plan.run(q, layer, write=rows, **options))

    check_write(cache, slots, cache.draw_rows(len(slots), setup.q_dtype), write=write)
    scene.check_call(lambda *_, **__: results[0])


def in_inference_mode(trial: Trial) -> None:
    with torch.inference_mode():
        generates(trial)


def keeps_its_layout(trial: Trial) -> None:
    """A layer keeps its layout when the preference changes, even under a plan whose spec names none."""
    setup = trial.prefer(kv_heads=4, block_size=4) if trial.want["square"] else trial.pick()
    with preferring(setup.spec.layout):
        scene = Scene(trial, setup)
        scene.check(clause=Clause.ATTENTION)
    cache, slots = scene.cache, scene.batch.slots()[:6]
    with preferring("NHD" if setup.spec.layout == "HND" else "HND"):
        check_write(cache, slots, cache.draw_rows(len(slots), setup.q_dtype))
        check_read(cache, slots)
        scene.check(
            trial.backend.plan(dataclasses.replace(setup.spec, layout=None), setup.attention, scene.batch.meta())
        )


def invariant(trial: Trial) -> None:
    if not trial.offer.batch_invariant:
        raise Declined("It does not declare batch invariance.")
    setup = trial.lean()
    lengths = (
        [(40, 1), (33, 5), (300, 1)] if trial.small else [(700, 1), (90, 37), (5000, 1), (600, 3), *[(50, 1)] * 20]
    )
    scene = Scene(trial, setup, Batch(trial, setup, lengths))
    scene.check(clause=Clause.ATTENTION)
    q, options = scene.arguments()
    options |= {"return_lse": True} if trial.offer.lse else {}
    q_lens = scene.batch.q_lens.tolist()

    def run(seqs: list[int]) -> dict[int, tuple[torch.Tensor, ...]]:
        plan = trial.backend.plan(setup.spec, setup.attention, scene.batch.meta(seqs=seqs))
        tokens = scene.batch.select(seqs).to(trial.device)
        by_token = {name: options[name][tokens] for name in ("mask", "indices") if name in options}
        result = plan.run(q[tokens], scene.cache.layer, **options | by_token)
        parts = (x.split([q_lens[seq] for seq in seqs]) for x in (result if trial.offer.lse else [result]))
        return dict(zip(seqs, zip(*parts, strict=True), strict=True))

    everyone = list(range(len(lengths)))
    together = run(everyone)
    for seqs in ([0], [1], [2], [2, 0], everyone[::-1]):
        for seq, results in run(seqs).items():
            for name, first, second in zip(("out", "lse"), together[seq], results, strict=False):
                expect.same_bits(trial.clause, f"{name} of sequence {seq}, among {len(seqs)},", first, second)


def recipes() -> Iterator[Recipe]:
    want: dict[str, Any]
    feature = "plans"
    tier: Tier
    for mode in ("decode", "mixed"):
        yield Recipe(f"plan/runs-again-{mode}", feature, Clause.PLAN_REUSE, runs_again, "small", {"mode": mode})
        yield Recipe(f"plan/same-lengths-{mode}", feature, Clause.PLAN_REUSE, same_lengths, "default", {"mode": mode})
        scaled = {"mode": mode, "dtype": [*QUANTISED], "scales": "layer"}
        yield Recipe(f"plan/scales-change-{mode}", feature, Clause.PLAN_REUSE, scales_change, "small", scaled)
    for form in ("int32", "int64", "int32 on device", "int64 on device"):
        want = {
            "index_form": form,
            "meta_form": "dense",
            "mode": "decode" if "64" in form else "mixed",
        }
        tier = "small" if "device" in form else "default"
        yield Recipe(f"plan/owns-{form.replace(' ', '-')}", feature, Clause.PLAN_COPY, owns_its_batch, tier, want)
    batches: dict[str, dict[str, Any]] = {form: {"meta_form": form} for form in META_FORMS[1:]}
    for name, want in (batches | {"key_ranges": {"key_ranges": True}}).items():
        want = want | {"index_form": "int32 on device" if name == "bounded" else "int32", "mode": "mixed"}
        yield Recipe(f"plan/owns-{name}", feature, Clause.PLAN_COPY, owns_its_batch, "default", want)
    # The keys are split among a kernel's workers in another way at each step.
    growing = [[(30, 1), (9, 1)], [(1500, 1), (9, 1)], [(300, 1), (4500, 1)], [(20, 1), (40, 1)], [(900, 200), (50, 1)]]
    for name, capacity in (("capacity", True), ("unbounded", False)):
        yield Recipe(f"plan/update-{name}", feature, Clause.PLAN_UPDATE, updates, "small", {"capacity": capacity})
        want = {"capacity": capacity, "steps": tuple(growing)}
        yield Recipe(f"plan/update-{name}-long", feature, Clause.PLAN_UPDATE, updates, "default", want)
    yield Recipe("plan/outgrows-capacity", feature, Clause.PLAN_UPDATE, outgrows_capacity)
    for layout, square in itertools.product(("NHD", "HND"), (False, True)):
        want, tier = {"layout": layout, "square": square}, "default" if square else "small"
        yield Recipe(
            f"layout/kept-{layout}{'-square' * square}", "layouts", Clause.SETTLED, keeps_its_layout, tier, want
        )
    yield Recipe("plan/inference-mode", feature, Clause.FORMS, in_inference_mode)
    variants: dict[str, dict[str, Any]] = {dtype: {"dtype": dtype} for dtype in FLOATS}
    variants |= {f"{scales}-scales": {"dtype": [*QUANTISED], "scales": scales} for scales in ("layer", "token")}
    variants |= {name: {name: True} for name in FEATURES}
    for name, want in variants.items():
        yield Recipe(f"plan/generates-{name}", feature, Clause.ATTENTION, generates, "default", want)
        yield Recipe(
            f"plan/runs-again-{name}", feature, Clause.PLAN_REUSE, runs_again, "default", want | {"lean": True}
        )
        tier = "small" if name == "per_head" else "default"
        yield Recipe(f"plan/update-{name}", feature, Clause.PLAN_UPDATE, updates, tier, want | {"capacity": True})
        if name not in ("lse", "scores"):
            tier = "small" if name == "bfloat16" else "default"
            yield Recipe(f"invariance/{name}", "batch invariance", Clause.INVARIANCE, invariant, tier, want)
    for name in ("bfloat16", "token-scales", "per_head", "mla", "window"):
        tier = "small" if name == "bfloat16" else "default"
        want = PLAIN | variants[name] | {"key_form": "contiguous", "value_form": "contiguous"}
        yield Recipe(f"plan/advances-{name}", feature, Clause.PLAN_ADVANCE, advances, tier, want)
        yield Recipe(f"plan/writes-{name}", feature, Clause.RUN_WRITES, writes, tier, want)
