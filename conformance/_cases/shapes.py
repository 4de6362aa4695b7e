"""Shapes, layouts and refusals: all that a backend can answer without its device."""

import contextlib
import dataclasses
import itertools
import math
import os
import warnings
from collections.abc import Iterator

import hal
from hal_conformance import _claims as claims
from hal_conformance import _draw as draw
from hal_conformance import _expect as expect
from hal_conformance._clauses import Clause, Violation
from hal_conformance._formats import FLOATS, QUANTISED
from hal_conformance._trial import Recipe, Trial

GEOMETRIES = ("plain", "mla", "per_head", "value_head_dim")
_VARIABLE = "HAL_KV_CACHE_LAYOUT"


@contextlib.contextmanager
def preferring(process: str | None, environment: str | None = None) -> Iterator[None]:
    """Sets the process's and the environment's preferred layouts inside a `with` block."""
    outer_environment = os.environ.pop(_VARIABLE, None)
    outer_process = hal.get_kv_cache_layout()
    hal.set_kv_cache_layout(process)
    os.environ.update({_VARIABLE: environment} if environment else {})
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*layout")
            yield
    finally:
        hal.set_kv_cache_layout(outer_process)
        os.environ.pop(_VARIABLE, None)
        os.environ.update({} if outer_environment is None else {_VARIABLE: outer_environment})


def _check_shape(trial: Trial, clause: Clause, spec: hal.CacheSpec, layout: str | None, blocks: int) -> None:
    what, actual = f"get_kv_cache_shape({spec}, {blocks})", trial.backend.get_kv_cache_shape(spec, blocks)
    documented = claims.shapes(spec, layout, blocks)
    if not trial.offer.own_layout:
        expect.equal(clause, what, documented, actual)
        return
    # Only the first axis is prescribed, so a block's shape must not depend on how many there are.
    one_block = trial.backend.get_kv_cache_shape(spec, 1)
    expect.equal(Clause.OWN_LAYOUT, what, tuple(shape and (blocks, *shape[1:]) for shape in one_block), actual)
    needed, room = (sum(math.prod(shape) for shape in shapes if shape) for shapes in (documented, actual))
    if room < needed:
        raise Violation(Clause.OWN_LAYOUT, what, f"room for {needed} elements", actual)


def serves_something(trial: Trial) -> None:
    if trial.subject.plain is None:
        spec = hal.CacheSpec(num_kv_heads=2, head_dim=64, dtype="bfloat16")
        reasons = claims.reasons(trial.backend, spec, hal.AttentionSpec(num_heads=4))
        raise Violation(Clause.SERVES, "it refuses every ordinary model", "some cache with causal attention", reasons)


def shape(trial: Trial) -> None:
    for blocks in (1, 2, 7, 1000, 2**33 + 1):
        spec = trial.pick(kv_heads=[1, 2, 3, 8, 16], head_dim=[32, 64, 80, 96, 128, 256]).spec
        _check_shape(trial, Clause.SHAPE, spec, spec.layout, blocks)


def bad_block_count(trial: Trial) -> None:
    spec = trial.pick().spec
    for count in (-1, 2.5, "4", None):
        what = f"get_kv_cache_shape for {count!r} blocks"
        expect.refused(Clause.BAD_TENSOR, what, lambda: trial.backend.get_kv_cache_shape(spec, count))  # type: ignore[arg-type]  # noqa: B023


def precedence(trial: Trial) -> None:
    named = trial.prefer(kv_heads=3).spec
    served = [
        name
        for name in trial.offer.layouts
        if not claims.reasons(trial.backend, dataclasses.replace(named, layout=name))
    ]
    for own, process, environment in itertools.product((None, *served), *[(None, "NHD", "HND")] * 2):
        spec, preferred = dataclasses.replace(named, layout=own), own or process or environment
        layout = preferred if preferred in served else served[0]
        trial.notes["preferences"] = f"process {process}, environment {environment}"
        with preferring(process, environment and f" {environment.lower()} "):
            _check_shape(trial, Clause.PRECEDENCE, spec, layout, 3)
            if trial.subject.has_device:
                layer = trial.backend.allocate(spec, 3)
                expected = layout, trial.backend.get_kv_cache_shape(spec, 3)[0]
                expect.equal(
                    Clause.PRECEDENCE,
                    "allocate's layout and shape",
                    expected,
                    (layer.spec.layout, tuple(layer.key.shape)),
                )


def impossible(trial: Trial) -> None:
    """Specs that no backend can serve, singly and together."""
    setup = trial.prefer(kv_heads=2)
    spec, attention = setup.spec, setup.attention
    odd = dataclasses.replace(spec, dtype="complex64", scales=None)
    uneven = dataclasses.replace(attention, num_heads=attention.num_heads + 1)
    foreign = dataclasses.replace(attention, dtype="float64")
    latent = hal.CacheSpec.mla(
        latent_dim=512, rope_dim=64, dtype=spec.dtype, block_size=spec.block_size, layout=spec.layout
    )
    unscaled = dataclasses.replace(attention, scale=None)
    for cache, over in [(odd, None), (spec, uneven), (spec, foreign), (odd, uneven), (latent, unscaled)]:
        if claims.reasons(trial.backend, cache, over):
            claims.check_refusal(trial.backend, cache, over, trial.subject.has_device)


def consistent(trial: Trial) -> None:
    """Over many specs, declared or not: every reason is given, each time, and a refusal holds."""
    rng, backend = trial.rng, trial.backend
    anything = hal.Capabilities(dtypes=(*FLOATS, *QUANTISED))
    for _ in range(40):
        features = rng.sample([*GEOMETRIES[1:], *draw.OPTIONS, *draw.FORMAT_OPTIONS], rng.randint(0, 4))
        if not {"window", "chunk"} & set(features) and rng.random() < 0.3:
            features.append("non_causal")
        want = dict.fromkeys(features, True)
        sizes = {"dtype": [*anything.dtypes], "block_size": [1, 5, 16, 16, 64], "head_dim": [20, 64, 128, 1024]}
        setup = draw.build({name: rng.choice(xs) for name, xs in draw.choices(anything, want | sizes, False).items()})
        alone, both = claims.reasons(backend, setup.spec), claims.reasons(backend, setup.spec, setup.attention)
        again = claims.reasons(backend, setup.spec, setup.attention)
        expect.equal(Clause.REASONS, f"unsupported, asked twice about {setup}", both, again)
        if alone and not both:
            raise Violation(Clause.REASONS, f"unsupported({setup.spec}, {setup.attention})", alone, both)
        if both:
            claims.check_refusal(backend, setup.spec, setup.attention, trial.subject.has_device)
        if not alone:
            _check_shape(trial, Clause.SHAPE, setup.spec, setup.spec.layout, 5)


def recipes() -> Iterator[Recipe]:
    yield Recipe("refusals/serves-something", "refusals", Clause.SERVES, serves_something, "shapes")
    for dtype, layout, geometry in itertools.product((*FLOATS, *QUANTISED), ("NHD", "HND"), GEOMETRIES):
        want = {"dtype": dtype, "layout": layout, geometry: True}
        yield Recipe(f"shape/{dtype}-{layout}-{geometry}", "shapes", Clause.SHAPE, shape, "shapes", want)
    yield Recipe("shape/bad-block-count", "bad input", Clause.BAD_TENSOR, bad_block_count, "shapes")
    yield Recipe("layout/precedence", "layouts", Clause.PRECEDENCE, precedence, "shapes")
    yield Recipe("refusals/impossible", "refusals", Clause.REASONS, impossible, "shapes")
    for index in range(3):
        yield Recipe(f"refusals/consistent-{index}", "refusals", Clause.REASONS, consistent, "shapes")
