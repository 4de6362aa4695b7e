"""Chunks, key ranges, masks and top-k: by hand, in each form, all together, and with bad input.

attention.py pairs each rule with every other feature.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance._batch import Batch, Lengths, meta_of
from hal_conformance._cases.attention import FEATURES, case
from hal_conformance._cases.bad_input import refused_index
from hal_conformance._cases.probes import expect_rows, known, probe, stage
from hal_conformance._clauses import Clause
from hal_conformance._draw import RULES
from hal_conformance._formats import QUANTISED
from hal_conformance._memory import ROW_FORMS
from hal_conformance._rules import MASK_KINDS, MASK_WIDTHS, RANGE_KINDS
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Tier, Trial

_MODES = ("decode", "mixed")
_LOWEST = torch.finfo(torch.float32).min  # transformers' masks hide with this


def _by_hand(
    lengths: Lengths, rows: Sequence[float], keys: Sequence[float] = (), **rule: Any
) -> Callable[[Trial], None]:
    """Key j's value is j. `rule` gives each query's `ranges`, `mask` or `indices`."""

    def check(trial: Trial) -> None:
        scene = stage(trial, trial.pick(), lengths, range(max(length for length, _ in lengths)), keys)
        if "ranges" in rule:
            scene.batch.ranges = torch.tensor(rule["ranges"])
        if "mask" in rule:
            scene.given.mask = torch.tensor(rule["mask"])[:, None]
        if "indices" in rule:
            scene.given.indices = torch.tensor(rule["indices"])
        expect_rows(scene, rows)

    return check


def shared_mask(trial: Trial) -> None:
    """One row of a mask serves every token and head, through strides of 0."""
    scene = Scene(trial, trial.pick())
    assert scene.given.mask is not None
    row, shape = scene.given.mask[-1:, :1].nan_to_num(0, neginf=-math.inf), (*scene.given.q.shape[:2], -1)
    scene.given.mask, plan = row.expand(shape), scene.plan()
    expanded: dict[str, Any] = {"mask": row.to(trial.device).expand(shape)}
    scene.check_call(lambda q, **options: plan.run(q, scene.cache.layer, **options | expanded))


def draft_tree(trial: Trial) -> None:
    """Each draft sees the context, its ancestors and itself."""
    scene, width = Scene(trial, trial.pick()), max(queries for _, queries in trial.want["lengths"])
    rows = []
    for _, drafts in trial.want["lengths"]:
        seen = torch.eye(drafts, dtype=torch.bool)
        for draft in range(1, drafts):
            seen[draft] |= seen[trial.rng.randrange(draft)]
        rows.append(torch.nn.functional.pad(seen, (width - drafts, 0), value=True))
    scene.given.mask = torch.cat(rows)[:, None]
    scene.check()


def _small_scene(trial: Trial) -> Scene:
    setup = trial.prefer(group=2)
    return Scene(trial, setup, Batch(trial, setup, [(9, 1), (25, trial.want["queries"])]))


def bad_ranges(trial: Trial) -> None:
    scene = _small_scene(trial)
    plan, arguments, setup = scene.plan(), scene.batch.arguments("int64"), scene.setup
    good = arguments["key_ranges"]
    shapes = {
        "no ranges": None,
        "too few ranges": good[1:],
        "flat ranges": good.flatten(),
        "float ranges": good.float(),
    }
    numbers = {
        f"the range {bad} in 9 keys": torch.cat([torch.tensor([bad]), good[1:]])
        for bad in ([-1, 3], [5, 4], [0, 10], [2**16, 2**16 + 3], [0, 2**32 + 3])
    }

    def use(call: Callable[[hal.ForwardMeta], object], ranges: torch.Tensor | None) -> None:
        call(meta_of(arguments | {"key_ranges": ranges}))

    calls = {"plan": functools.partial(trial.backend.plan, setup.spec, setup.attention), "update": plan.update}
    for (what, ranges), (name, call) in itertools.product((shapes | numbers).items(), calls.items()):
        clause = Clause.BAD_INDEX if what in numbers else Clause.BAD_TENSOR
        expect.refused(clause, f"{name} with {what}", functools.partial(use, call, ranges))
    without = functools.partial(trial.backend.plan, setup.spec, dataclasses.replace(setup.attention, key_ranges=False))
    expect.refused(Clause.BAD_TENSOR, "ranges that the spec does not have", functools.partial(use, without, good))
    scene.check(plan, Clause.NO_HARM)


def bad_operand(trial: Trial) -> None:
    """A mask or indices of the wrong shape, dtype or device, and indices that name no key."""
    scene = _small_scene(trial)
    plan, (q, options) = scene.plan(), scene.arguments()
    ((name, good),) = options.items()

    def run(operand: torch.Tensor | None) -> Callable[[], object]:
        return functools.partial(plan.run, q, scene.cache.layer, **{} if operand is None else {name: operand})

    wrong = {"none": None, "too few rows": good[1:], "another rank": good[:, 0], "another device": good.to("meta")}
    if name == "mask":
        heads = good[:, :1].expand(-1, q.shape[1] + 1, -1)
        wrong |= {"too many heads": heads, "whole numbers": torch.ones_like(good, dtype=torch.int32)}
    else:
        wrong |= {"too few columns": good[:, 1:], "floats": good.float()}
    for what, operand in wrong.items():
        expect.refused(Clause.BAD_TENSOR, f"run with {name}: {what}", run(operand))
    for wild, token in (
        itertools.product((-2, 25, 2**16 + 1, 2**31 - 1, -(2**31)), (0, -1)) if name == "indices" else ()
    ):
        indices = good.clone()
        indices[token, -1] = 9 if (wild, token) == (25, 0) else wild
        refused_index(trial, f"run with index {int(indices[token, -1])} for token {token}", run(indices))
    scene.check(plan, Clause.NO_HARM)


def _probes() -> Iterator[Recipe]:
    ramp, hide = range(8), -math.inf
    yield probe("chunk-decode", "chunk", Clause.CHUNK, known([(4, 1), (5, 1), (7, 1)], ramp, [1.5, 4, 5]), chunk=4)
    yield probe("chunk-prefill", "chunk", Clause.CHUNK, known([(8, 4)], ramp, [3.5, 4, 6, 6.5]), chunk=3)
    check = _by_hand([(7, 3)], [2, 0, 5.5], ranges=[[1, 4], [3, 3], [5, 7]])
    yield probe("key_ranges", "key_ranges", Clause.KEY_RANGES, check, key_ranges=True, non_causal=True)
    check = _by_hand([(7, 3)], [3, 0, 3], ranges=[[2, 7], [6, 7], [0, 7]])
    yield probe("key_ranges-causal", "key_ranges", Clause.KEY_RANGES, check, key_ranges=True)
    # The first sequence has keys before the mask's first column, and the second has columns before its first key.
    check = _by_hand([(5, 1), (2, 1)], [4 / 3, 1], mask=[[False, True, False], [True, False, True]])
    yield probe("mask-bool", "mask", Clause.MASK, check, mask=True)
    check = _by_hand([(3, 1), (3, 1)], [1.5, 0], mask=[[0, hide, math.log(3)], [hide] * 3])
    yield probe("mask-float", "mask", Clause.MASK, check, mask=True)
    check = _by_hand([(2, 1)], [0.9526], [0, 4096], mask=[[0.0, 2.0]])
    yield probe("mask-after-softcap", "mask", Clause.MASK, check, mask=True, softcap=1.0, scale=1.0)
    check = _by_hand([(3, 1), (3, 1)], [1, 1], mask=[[_LOWEST, 0, _LOWEST], [_LOWEST] * 3])
    yield probe("mask-lowest", "mask", Clause.RANGE, check, mask=True)
    check = _by_hand([(7, 3)], [3, 0, 4], indices=[[4, -1, 2], [-1, 6, -1], [5, 6, 1]])
    yield probe("top_k", "top_k", Clause.TOP_K, check, top_k=3)


def _forms(mode: str) -> Iterator[Recipe]:
    def rule(name: str, feature: str, tier: Tier = "default", **want: Any) -> Recipe:
        return case(
            f"{name}-{mode}", feature, FEATURES[feature], tier, **{feature: True, "mode": mode, "lean": True} | want
        )

    for chunk in (1, 4, 16, 32, 64, 128, 100_000, 2**31 - 1):
        yield rule(f"chunk-{chunk}", "chunk", chunk=chunk)
    for kind, causal in itertools.product(RANGE_KINDS, (True, False)):
        yield rule(
            f"key_ranges-{kind}{'-both-ways' * (not causal)}", "key_ranges", range_kind=kind, non_causal=not causal
        )
    for kind, width, by_head in itertools.product(MASK_KINDS, MASK_WIDTHS, (False, True)):
        tier: Tier = "small" if (mode, width, by_head) == ("mixed", "tree", kind == "float") else "default"
        name = f"mask-{kind}-{width}{'-by-head' * by_head}"
        yield rule(name, "mask", tier, mask_kind=kind, mask_width=width, mask_by_head=by_head)
    for feature, form in itertools.product(("mask", "top_k"), ROW_FORMS[1:]):
        yield rule(f"{feature}-{form}", feature, q_form=form, mask_by_head=True)
    for top_k in (1, 2, 32, 64, 100, 128, 2048):
        yield rule(f"top_k-{top_k}", "top_k", top_k=top_k)
    for feature in RULES:
        yield rule(f"{feature}-group-16", feature, group=16, kv_heads=1, mask_by_head=True)
    yield Recipe(
        f"attend/mask-shared-{mode}",
        "mask",
        Clause.MASK,
        shared_mask,
        "default",
        {"mask": True, "mode": mode, "mask_kind": "float"},
    )


def _together(mode: str) -> Iterator[Recipe]:
    wide: dict[str, Any] = {"mode": mode, "range_kind": "most", **dict.fromkeys(RULES, True), "chunk": 37, "top_k": 40}
    options = {"window": 33, "softcap": True, "alibi": True, "sinks": True, "lse": True}
    extras: dict[str, dict[str, Any]] = {
        "": {},
        "-every-option": options,
        "-mla": {"mla": True, "dtype": [*QUANTISED], "lse": True},
    }
    for name, more in extras.items():
        tier: Tier = "small" if (name, mode) == ("-every-option", "mixed") else "default"
        yield case(f"every-rule{name}-{mode}", "feature pairs", Clause.ATTENTION, tier, **wide, **more)
    for feature in RULES:
        want = {"mode": mode, feature: True, **options}
        yield case(f"{feature}-every-option-{mode}", "feature pairs", FEATURES[feature], "default", **want)


def recipes() -> Iterator[Recipe]:
    yield from _probes()
    for mode in _MODES:
        yield from _forms(mode)
        yield from _together(mode)
    want: dict[str, Any] = {"mask": True, "lengths": ((2080, 32), (70, 5)), "kv_heads": [1, 2], "group": 4}
    yield Recipe("attend/mask-draft-tree", "mask", Clause.MASK, draft_tree, "default", want)
    want = {"mla": (512, 64), "kv_heads": 1, "group": 16, "top_k": 256, "lengths": ((1500, 1), (200, 2))}
    yield case("top_k-sparse-mla", "top_k", Clause.TOP_K, "default", **want)
    for (feature, check), queries in itertools.product(
        {"key_ranges": bad_ranges, "mask": bad_operand, "top_k": bad_operand}.items(), (1, 3)
    ):
        want = {feature: True, "queries": queries}
        tier: Tier = "small" if queries == 3 else "default"
        yield Recipe(f"bad/{feature}-{queries}", "bad input", Clause.BAD_TENSOR, check, tier, want)
