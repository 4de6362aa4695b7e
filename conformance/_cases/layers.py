"""Allocating and wrapping, and the layout that a layer settles on."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from hal_conformance import _claims as claims
from hal_conformance import _expect as expect
from hal_conformance._cache import STRIDED, Cache
from hal_conformance._cases.shapes import GEOMETRIES, preferring
from hal_conformance._clauses import Clause
from hal_conformance._formats import FLOATS, QUANTISED, bits
from hal_conformance._own_cache import new_cache
from hal_conformance._trial import Recipe, Trial


def allocate(trial: Trial) -> None:
    """Layers are zeroed, and no two tensors share memory, in one layer or in two."""
    spec, blocks = trial.pick().spec, trial.rng.choice([1, 3, 17])
    caches: list[Cache] = []
    for _ in range(2):
        caches.append(new_cache(trial, spec, blocks, "allocated", (1.0, 1.0) if not caches else None))
        for name, tensor in caches[-1].tensors.items():
            expect.close(Clause.ALLOCATE, f"the bits of a new layer's {name}", 0, bits(tensor))
            bits(tensor).fill_(1)


def wrap(trial: Trial) -> None:
    spec = trial.pick().spec
    cache = new_cache(trial, spec, 5, trial.option("storage", "contiguous"))
    cache.scramble()
    tensors = dict(cache.tensors)
    with expect.unchanged(Clause.INPUTS, **tensors):
        trial.backend.wrap(spec, tensors.pop("key"), tensors.pop("value", None), **tensors)


def wrap_layout(trial: Trial) -> None:
    """`wrap` takes the layout from the key's shape, whichever layout the process prefers."""
    trial.require_documented_layout()
    spec = trial.prefer(kv_heads=3).spec
    tensors = new_cache(trial, spec, 4, "contiguous").tensors
    key, value = tensors.pop("key"), tensors.pop("value")
    for preferred in (None, "NHD", "HND") if spec.num_kv_heads != spec.block_size else ():
        with preferring(preferred):
            layer = trial.backend.wrap(dataclasses.replace(spec, layout=None), key, value, **tensors)
        expect.equal(
            Clause.WRAP_LAYOUT, f"the layout of a key of shape {tuple(key.shape)}", spec.layout, layer.spec.layout
        )


def square(trial: Trial) -> None:
    """With as many heads as a block has slots, the shape fits both layouts, so `wrap` must refuse to guess."""
    trial.require_documented_layout()
    size = trial.prefer(block_size=[4, 8, 16]).spec.block_size
    spec = trial.pick(block_size=size, kv_heads=size).spec
    tensors = new_cache(trial, spec, 2, "contiguous").tensors
    key, value, unnamed = tensors.pop("key"), tensors.pop("value"), dataclasses.replace(spec, layout=None)
    if size > 1:
        what = "wrap without a layout, where heads = block size"
        with preferring(None):
            expect.refused(Clause.WRAP_LAYOUT, what, lambda: trial.backend.wrap(unnamed, key, value, **tensors))


def copy_blocks(trial: Trial) -> None:
    """A pool copies a block by its first axis, to another place and to another layer."""
    setup = trial.pick()
    source, target = (new_cache(trial, setup.spec, blocks, scales=(0.25, 0.5)) for blocks in (4, 6))
    source.scramble()
    places, size = trial.shuffled(target.blocks)[: source.blocks], setup.spec.block_size
    for name, tensor in source.layer.block_tensors().items():
        bits(target.tensors[name])[places.to(trial.device)] = bits(tensor)
    slots = source.every_slot().clamp(min=0)
    for name in source.widths:
        copied = target.get(name, places[slots // size] * size + slots % size)
        expect.close(trial.clause, f"the {name} in a copied block", source.get(name, slots), copied)


def bad_tensors(trial: Trial) -> None:
    spec, backend = trial.prefer(kv_heads=3).spec, trial.backend
    scales = new_cache(trial, spec, 4, "contiguous").tensors
    key, value = scales.pop("key"), scales.pop("value")
    wide = torch.empty((*key.shape[:-1], 2 * key.shape[-1]), dtype=key.dtype, device=key.device)
    wrong = {
        "a key of another width": (wide, value),
        "a key of another dtype": (torch.empty_like(key, dtype=torch.float64), value),
        "a value of another dtype": (key, torch.empty_like(value, dtype=torch.float64)),
        "a value with fewer blocks": (key, value[:3]),
        "a key of the wrong rank": (key[0], value),
        "no value": (key, None),
        "one tensor as key and value": (key, key),
        "a strided last axis": (wide[..., ::2], value),
        "a key whose blocks overlap": (key[:1].expand_as(key), value),
        "a key on another device": (torch.empty_like(key, device="meta"), value),
    }
    for what, (k, v) in wrong.items():
        expect.refused(Clause.BAD_TENSOR, f"wrap of {what}", lambda: backend.wrap(spec, k, v, **scales))  # noqa: B023
    for count in (-1, 1.5):
        expect.refused(Clause.BAD_TENSOR, f"allocate of {count} blocks", lambda: backend.allocate(spec, count))  # type: ignore[arg-type]  # noqa: B023
    for scale in (0.0, -1.0, float("nan")) if claims.scale_kind(spec) == "layer" else (0.5,):
        what = f"allocate(k_scale={scale}) of {spec}"
        expect.refused(Clause.BAD_TENSOR, what, lambda: backend.allocate(spec, 2, k_scale=scale))  # noqa: B023


def recipes() -> Iterator[Recipe]:
    want: dict[str, Any]
    for dtype, geometry in itertools.product((*FLOATS, *QUANTISED), GEOMETRIES):
        want = {"dtype": dtype, geometry: True}
        yield Recipe(f"allocate/{dtype}-{geometry}", "layers", Clause.ALLOCATE, allocate, "small", want)
    kinds: dict[str, dict[str, Any]] = {
        "float": {},
        "quantised": {"dtype": [*QUANTISED]},
        "per_head": {"per_head": True},
    }
    for name, want in kinds.items():
        yield Recipe(f"layout/copied-blocks-{name}", "layouts", Clause.OWN_LAYOUT, copy_blocks, "small", want)
    for storage, dtype in itertools.product(("contiguous", *STRIDED), ("float", "quantised")):
        want = {"storage": storage, "dtype": [*(FLOATS if dtype == "float" else QUANTISED)]}
        yield Recipe(f"wrap/{storage}-{dtype}", "layers", Clause.WRAP, wrap, "small", want)
    for layout in ("NHD", "HND"):
        yield Recipe(f"layout/wrap-{layout}", "layouts", Clause.WRAP_LAYOUT, wrap_layout, "small", {"layout": layout})
    yield Recipe("layout/wrap-square", "layouts", Clause.WRAP_LAYOUT, square)
    for name, kind in {"float": {}, **{s: {"dtype": [*QUANTISED], "scales": s} for s in ("layer", "token")}}.items():
        yield Recipe(f"bad/layer-{name}", "bad input", Clause.BAD_TENSOR, bad_tensors, "small", kind)
