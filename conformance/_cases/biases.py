"""Masks, sinks and ALiBi slopes whose numbers need all the range and the precision of float32."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from hal_conformance import _expect as expect
from hal_conformance._cases.attention import FEATURES, attend
from hal_conformance._cases.probes import stage
from hal_conformance._clauses import Clause
from hal_conformance._formats import FLOATS, QUANTISED, torch_dtype
from hal_conformance._oracle import ROUNDING
from hal_conformance._rules import far_numbers
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Tier, Trial

_QUERIES = {"decode": 1, "chunk": 20}
_BIAS_DTYPES = (*FLOATS, "float64")
_FIRST, _REST = 1.0, 3.0


def _expect_everywhere(scene: Scene, number: float) -> None:
    """The oracle's tolerance grows with the logits, but where one side wins by far the result is exact."""
    room = 3 * ROUNDING[scene.setup.q_dtype] * number + 1e-6
    expect.close(scene.trial.clause, "out[token, head, column]", number, scene.check()[0], room)


def against_logits(trial: Trial) -> None:
    """A huge bias meets logits that are half or twice as large. It must be neither cut short nor taken for infinite.

    The logits and the mask are those of the first keys, which fill whole tiles.
    """
    queries, first = trial.want["queries"], 256
    length = first + queries + 3
    for size, sign in itertools.product((2.0**8, 2.0**17, 2.0**31, 2.0**100), (1, -1)):
        setup = trial.lean(scale=size, kv_heads=1)
        for ratio in (0.5, 2):
            trial.notes["bias"] = f"{sign * size:g}, against {ratio} times as much"
            bias_wins = (ratio < 1) == (sign > 0)
            if setup.attention.sinks:
                scene = stage(trial, setup, [(length, queries)], [_REST] * length, [sign * ratio] * length)
                scene.given.sinks = torch.full((setup.attention.num_heads,), sign * size)
                _expect_everywhere(scene, 0 if bias_wins else _REST)
                continue
            values, keys = ([a] * first + [b] * (length - first) for a, b in ((_FIRST, _REST), (-sign * ratio, 0)))
            scene = stage(trial, setup, [(length, queries)], values, keys)
            scene.given.mask = (sign * size * (torch.arange(length) < first)).expand(queries, 1, -1)
            _expect_everywhere(scene, _FIRST if bias_wins else _REST)


def hidden_logits(trial: Trial) -> None:
    """What is hidden stays so, however far its logit lies above those that are seen."""
    queries, setup = trial.want["queries"], trial.lean(scale=2.0**127, kv_heads=1)
    seen = torch.arange(40 + queries) % 3 == 0
    values, keys = (torch.where(seen, a, b).tolist() for a, b in ((_REST, _FIRST), (-1.0, 1.0)))
    scene = stage(trial, setup, [(len(seen), queries)], values, keys)
    for mask in (seen, seen.float().log()):
        trial.notes["mask"] = str(mask.dtype)
        scene.given.mask = mask.expand(queries, 1, -1)
        _expect_everywhere(scene, _REST)


def slopes_against_logits(trial: Trial) -> None:
    """The key before the query's own has a logit of half or twice a huge slope."""
    queries = trial.want["queries"]
    for size, ratio in itertools.product((2.0**8, 2.0**17, 2.0**100), (0.5, 2)):
        setup = trial.lean(scale=size, kv_heads=1)
        trial.notes["slope"] = f"{size:g}, against {ratio} times as much"
        scene = stage(trial, setup, [(queries + 1, queries)], [_FIRST] + [_REST] * queries, [ratio] + [0] * queries)
        scene.given.slopes = torch.full((setup.attention.num_heads,), size)
        expect.close(trial.clause, "out[0, head, column]", _FIRST if ratio > 1 else _REST, scene.check()[0][0], 0.1)


def fine_sinks(trial: Trial) -> None:
    """Sinks that outweigh the keys, and lie nearly midway between two numbers of bfloat16 or of float16."""
    queries = trial.want["queries"]
    scene = stage(trial, trial.lean(group=2), [(256 + queries, queries)], [_REST] * (256 + queries))
    scene.given.sinks = 8 + 0.49 * 2.0 ** (-4 - 3 * (torch.arange(scene.given.q.shape[1]) % 2))
    scene.check()


def far_sinks(trial: Trial) -> None:
    """A huge sink is the LSE, and so is any sink where there is no key."""
    scene, dtype = Scene(trial, trial.lean(kv_heads=2, group=4)), trial.want["bias_dtype"]
    plan, heads, numbers = scene.plan(), scene.given.q.shape[1], far_numbers(dtype)
    for start in range(0, len(numbers), heads):
        scene.given.sinks = numbers.roll(-start)[torch.arange(heads) % len(numbers)].to(dtype)
        trial.notes["sinks"] = str(scene.given.sinks.tolist())
        scene.check(plan)


def far_slopes(trial: Trial) -> None:
    """A negative slope favours the first key, so the LSE is about the slope times the whole length."""
    scene = Scene(trial, trial.lean(kv_heads=2, group=2))
    heads = scene.given.q.shape[1]
    slopes = (1 + trial.rand(heads)) * torch.tensor([-0.5, -math.pi, -1e-3, 100]).repeat(heads)[:heads]
    scene.given.slopes = slopes.to(trial.want["bias_dtype"])
    scene.check()


def _masks(mode: str, queries: int) -> Iterator[Recipe]:
    def far(name: str, tier: Tier = "default", **want: Any) -> Recipe:
        # There are more queries than there are sizes of number to try.
        lengths = tuple((22 + 3 * seq % 19, queries) for seq in range(24 // queries + 1))
        usual = {"mask": True, "mask_kind": "far", "mask_width": "whole", "bias_dtype": torch.float32}
        want = usual | {"lengths": lengths, "lean": True} | want
        return Recipe(f"bias/far-mask-{name}-{mode}", "mask", Clause.MASK, attend, tier, want)

    for dtype, bias_dtype in itertools.product(FLOATS, _BIAS_DTYPES):
        tier: Tier = "small" if (dtype, bias_dtype) == ("float16", "float32") else "default"
        yield far(f"{bias_dtype}-over-{dtype}", tier=tier, dtype=dtype, bias_dtype=torch_dtype(bias_dtype))
    want: dict[str, Any]
    for dtype in FLOATS:
        yield far(f"offset-{dtype}", dtype=dtype, mask_kind="offset")
        yield far(f"quantised-{dtype}", dtype=[*QUANTISED], q_dtype=dtype)
        yield far(f"tree-{dtype}", dtype=dtype, mask_width="tree")
        want = {"lengths": ((2100, queries), (600, 1)), "mask_by_head": True, "group": 8, "kv_heads": 1}
        yield far(f"long-{dtype}", dtype=dtype, **want)
        want = {"lengths": ((8300, 1), (4100, 1)) if queries == 1 else ((300, 270),), "mask_by_head": True}
        yield far(f"many-{dtype}", dtype=dtype, lengths=tuple((22 + i % 19, min(queries, 3)) for i in range(132)))
        yield far(f"larger-{dtype}", dtype=dtype, **want, group=8 if queries == 1 else 1, kv_heads=1)
    for feature in [name for name in FEATURES if name != "mask"]:
        want = {feature: (64, 32) if feature == "mla" else True, "dtype": "float16"}
        yield far(feature, **want)


def recipes() -> Iterator[Recipe]:
    for mode, queries in _QUERIES.items():
        yield from _masks(mode, queries)
        for dtype in FLOATS:
            probes = [("mask", "huge-mask", against_logits), ("sinks", "huge-sinks", against_logits)]
            probes += [("mask", "hidden-logits", hidden_logits)]
            probes += [("sinks", "fine-sinks", fine_sinks), ("alibi", "huge-slopes", slopes_against_logits)]
            for feature, name, check in probes:
                want: dict[str, Any] = {feature: True, "dtype": dtype, "queries": queries, "lse": False}
                yield Recipe(f"bias/{name}-{dtype}-{mode}", feature, FEATURES[feature], check, "default", want)
        for dtype, bias_dtype in itertools.product(FLOATS, _BIAS_DTYPES):
            want = {"dtype": dtype, "bias_dtype": torch_dtype(bias_dtype), "lse": True}
            for feature, name, check in (("sinks", "far-sinks", far_sinks), ("alibi", "far-slopes", far_slopes)):
                more = {feature: True, "lengths": ((40 if feature == "sinks" else 701, queries), (0, 1))}
                name = f"bias/{name}-{bias_dtype}-over-{dtype}-{mode}"
                small = (feature, dtype, bias_dtype) == ("sinks", "float16", "float32")
                yield Recipe(name, feature, FEATURES[feature], check, "small" if small else "default", want | more)
