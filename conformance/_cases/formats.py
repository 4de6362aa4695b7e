"""Values in a format of their own, and rotated rows: with each format, each geometry and each feature."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from hal_conformance import _expect as expect
from hal_conformance._cache import STRIDED
from hal_conformance._cases import isolation, layers, rows, shapes
from hal_conformance._cases.attention import FEATURES, case
from hal_conformance._clauses import Clause
from hal_conformance._formats import FLOATS, QUANTISED
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_write
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Tier, Trial

_ALL = (*FLOATS, *QUANTISED)
_COMMON_PAIRS = (("int8", "int4"), ("bfloat16", "int4"), ("float8_e4m3fn", "float16"))
_HEAD_DIMS = (8, 24, 30, 33, 72, 80, 96, 112, 128, 192, 256)
_ROTATED_INT4 = {"dtype": "int4", "scales": "token", "rotate": True}
_EIGHT_AND_FOUR = {"dtype": "int8", "value_dtype": "int4", "scales": "token", "rotate": True}


def write_too_large(trial: Trial) -> None:
    """Finite numbers beyond float16's range saturate there."""
    setup = trial.pick()
    cache, tokens = rows.start(trial, setup)
    huge = {name: (x * 1e5).to(setup.q_dtype) for name, x in cache.draw_rows(tokens).items()}
    check_write(cache, rows.draw_slots(trial, cache, tokens), huge)


def other_layer(trial: Trial) -> None:
    """A plan refuses a layer that differs from its spec only by the option, although their shapes may agree."""
    setup = trial.pick()
    scene = Scene(trial, setup)
    plain = dataclasses.replace(setup.spec, value_dtype=None, rotate=False)
    if not trial.backend.unsupported(plain):
        plan, scene.cache = scene.plan(), new_cache(trial, plain, scene.batch.blocks)
        expect.refused(trial.clause, f"a run on a layer of {plain}", lambda: scene.run(plan))


def _each_call(name: str, feature: str, clause: Clause, tier: Tier, **want: Any) -> Iterator[Recipe]:
    yield Recipe(f"write/{name}", feature, clause, rows.write, tier, {"padding": 0.2, **want})
    yield Recipe(f"read/{name}", feature, clause, rows.read, tier, {"padding": 0.2, **want})
    for mode in ("decode", "mixed"):
        yield case(f"{name}-{mode}", feature, clause, tier, **{"mode": mode, "lean": "head_dim" not in want, **want})


def _value_dtypes() -> Iterator[Recipe]:
    feature, clause = "value_dtype", Clause.VALUE_DTYPE
    # The default run has every format once for keys and once for values.
    usual = {*_COMMON_PAIRS, *zip(_ALL, _ALL[2:] + _ALL[:2], strict=True), ("float16", "bfloat16")}
    for pair in itertools.permutations(_ALL, 2):
        name, want = f"{pair[0]}-keys-{pair[1]}-values", {"dtype": pair[0], "value_dtype": pair[1]}
        tier: Tier = "small" if pair in _COMMON_PAIRS else "default" if pair in usual else "full"
        if pair[1] == "int4":  # the one format that changes a shape
            yield Recipe(f"shape/{name}", feature, clause, shapes.shape, "shapes", want)
        if pair in _COMMON_PAIRS:
            yield Recipe(f"allocate/{name}", feature, clause, layers.allocate, tier, want)
        yield from _each_call(name, feature, clause, tier, **want, scales=[None, "layer", "token", "head"])
    for storage, (dtype, value_dtype) in zip(STRIDED, itertools.cycle(_COMMON_PAIRS)):
        pair_of = {"dtype": dtype, "value_dtype": value_dtype, "storage": storage}
        yield Recipe(f"write/value_dtype-{storage}", feature, clause, rows.write, "default", pair_of)
        yield case(f"value_dtype-{storage}", feature, clause, "default", mode="decode", lean=True, **pair_of)
    narrowed = {"dtype": "bfloat16", "value_dtype": "float16", "q_dtype": ["float32", "bfloat16"]}
    yield Recipe("write/value_dtype-too-large", feature, Clause.SATURATE, write_too_large, "small", narrowed)
    alike = {"dtype": "bfloat16", "value_dtype": "float16", "q_dtype": "bfloat16", "lean": True}
    yield Recipe("bad/layer-without-value_dtype", feature, Clause.BAD_TENSOR, other_layer, "small", alike)


def _rotations() -> Iterator[Recipe]:
    feature, clause = "rotate", Clause.ROTATE
    want: dict[str, Any]
    for dtype in _ALL:
        tier: Tier = "small" if dtype == "float32" else "default"
        want = {"dtype": dtype, "rotate": True, "scales": ["layer", "head"] if dtype == "int4" else [None, "token"]}
        yield from _each_call(f"rotated-{dtype}", feature, clause, tier, **want)
    # In float32 throughout, the least error in the rotation shows.
    exact = {"dtype": ["float32", "int8"], "q_dtype": ["float32"], "rotate": True}
    for width in _HEAD_DIMS:
        tier = "small" if width == 80 else "default"
        yield from _each_call(f"rotated-head_dim-{width}", feature, clause, tier, head_dim=width, **exact)
    for geometry, widths in (("mla", (72, 24)), ("mla", (512, 64)), ("value_head_dim", (192, 128))):
        want = exact | {geometry: widths}
        yield from _each_call(f"rotated-{geometry}-{widths[0]}-{widths[1]}", feature, clause, "default", **want)
    want = {"dtype": "float16", "q_dtype": ["float32", "bfloat16"], "rotate": True}
    yield Recipe("write/rotated-too-large", feature, Clause.SATURATE, write_too_large, "small", want)
    want = {"dtype": [*QUANTISED], "rotate": True, "lean": True}
    yield Recipe("bad/layer-without-rotate", feature, Clause.BAD_TENSOR, other_layer, "small", want)


def _four_bits() -> Iterator[Recipe]:
    """Tries the two recommended four-bit formats with a huge channel, with extreme rows and with each feature."""
    clause = Clause.ROTATED_INT4
    want: dict[str, Any]
    for name, want in (("rotated-int4-token", _ROTATED_INT4), ("rotated-int8-int4", _EIGHT_AND_FOUR)):
        yield from _each_call(name, "rotate", clause, "small", **want)
        huge_channel = want | {"outlier": 30, "head_dim": [64, 96]}
        yield from _each_call(f"{name}-outlier", "rotate", clause, "default", **huge_channel)
        yield Recipe(f"write/{name}-scales", "rotate", clause, rows.write_token_scales, "small", want)
        yield Recipe(f"write/{name}-again", "rotate", clause, rows.rewrite, "default", want)
        yield Recipe(f"isolation/rows-{name}", "isolation", Clause.WRITE, isolation.rows, "default", want)
        spoilt = want | {"lengths": ((21, 3), (5, 1), (33, 1))}
        yield Recipe(f"isolation/{name}", "isolation", Clause.ATTENTION, isolation.attend, "default", spoilt)
    yield from _each_call("rotated-int4-mla", "rotate", clause, "default", mla=(64, 32), **_ROTATED_INT4)
    for feature, mode in itertools.product(FEATURES, ("decode", "mixed")):
        want = _EIGHT_AND_FOUR if mode == "decode" and feature != "mla" else _ROTATED_INT4
        name, more = f"rotated-{feature}-{mode}", {feature: True, "mode": mode, "lean": True}
        yield case(name, "feature pairs", FEATURES[feature], "default", **want | more)


def recipes() -> Iterator[Recipe]:
    return itertools.chain(_value_dtypes(), _rotations(), _four_bits())
