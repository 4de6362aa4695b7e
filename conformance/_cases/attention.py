"""Attention against the oracle: each feature alone, with each dtype and with each other feature, over many shapes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from hal_conformance._cache import STRIDED
from hal_conformance._cases.rows import BLOCK_SIZES, HEAD_DIMS, KV_HEADS
from hal_conformance._clauses import Clause
from hal_conformance._draw import RULES
from hal_conformance._formats import FLOATS, QUANTISED, bits, grid, numbers_by_byte
from hal_conformance._memory import INDEX_FORMS, ROW_FORMS
from hal_conformance._scene import PLAIN, Scene
from hal_conformance._trial import Recipe, Tier, Trial

FEATURES = {
    "non_causal": Clause.CAUSAL,
    "window": Clause.WINDOW,
    "softcap": Clause.SOFTCAP,
    "alibi": Clause.ALIBI,
    "sinks": Clause.SINKS,
    "lse": Clause.LSE,
    "value_head_dim": Clause.ATTENTION,
    "mla": Clause.MLA,
    "per_head": Clause.PER_HEAD,
    "scores": Clause.SCORES,
    "chunk": Clause.CHUNK,
    "key_ranges": Clause.KEY_RANGES,
    "mask": Clause.MASK,
    "top_k": Clause.TOP_K,
}
EXCLUSIVE = ({"non_causal", "window"}, {"non_causal", "chunk"}, {"mla", "value_head_dim"})
_GROUPS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 32, 48, 64, 71, 128)
_ODD_WIDTHS = [
    *(("value_head_dim", widths) for widths in ((64, 48), (72, 136), (96, 8))),
    *(("mla", widths) for widths in ((72, 24), (200, 8), (256, 32))),
]
_TWO_MODES = ("decode", "mixed")


def attend(trial: Trial) -> None:
    scene = Scene(trial, trial.lean() if trial.want.get("lean") else trial.pick())
    if (sink := trial.want.get("sink")) is not None and scene.given.sinks is not None:
        scene.given.sinks[::2] = sink
    scene.check()


def every_byte(trial: Trial) -> None:
    """Makes each finite byte a value that is alone in its softmax, so that no larger value can hide an error."""
    scene = Scene(trial, trial.pick(kv_heads=2, head_dim=64))
    cache, slots = scene.cache, scene.batch.slots()
    if trial.offer.own_layout:  # each number is the nearest that write comes to it
        shape = len(slots), cache.spec.num_kv_heads, cache.spec.value_dim
        cache.put(slots, value=_cycled(grid(cache.formats["value"]), shape) * cache.scales("value", slots))
    else:
        finite = numbers_by_byte(cache.formats["value"]).isfinite().all(1).nonzero()[:, 0]
        index, value = cache.index(slots), bits(cache.tensors["value"])
        value[index] = _cycled(finite, value[index].shape).to(value)
    scene.check()


def _cycled(numbers: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return numbers[torch.arange(math.prod(shape)) % len(numbers)].view(shape)


def case(name: str, feature: str, clause: Clause, tier: Tier, **want: Any) -> Recipe:
    """Makes an attention case. Mixed batches cost the most, so by default they get few and narrow heads."""
    return Recipe(f"attend/{name}", feature, clause, attend, tier, {"lean": want.get("mode") == "mixed", **want})


def _tier(small: bool) -> Tier:
    return "small" if small else "default"


def _basics() -> Iterator[Recipe]:
    # Other cases may happen to draw as many tokens, and would cite their own clauses.
    yield case(
        "many-tokens", "attention", Clause.ATTENTION, "default", lengths=((270, 270), (9, 2)), lean=True, **PLAIN
    )
    modes = ("decode", "prefill", "chunked", "speculative", "mixed")
    for (index, dtype), layout, mode in itertools.product(enumerate(FLOATS), ("NHD", "HND"), modes):
        tier = _tier(mode == "decode" or (layout == "NHD" and mode in (modes[index + 1], "mixed")))
        yield case(
            f"{dtype}-{layout}-{mode}",
            dtype,
            Clause.ATTENTION,
            tier,
            dtype=dtype,
            layout=layout,
            mode=mode,
            lean=False,
            **PLAIN,
        )
    for mode in _TWO_MODES:
        base = PLAIN | {"mode": mode}
        for storage in STRIDED:
            tier = _tier(mode == "decode" or storage in ("packed", "unlike"))
            yield case(f"{storage}-{mode}", "strided caches", Clause.WRAP, tier, **base | {"storage": storage})
        for field, forms in (("q_form", ROW_FORMS[1:]), ("out_form", ROW_FORMS[1:]), ("index_form", INDEX_FORMS)):
            for form in forms:
                name, clause = (
                    f"{field}-{form.replace(' ', '-')}-{mode}",
                    Clause.OUTPUT if field == "out_form" else Clause.FORMS,
                )
                yield case(name, "input forms", clause, _tier(form == "unaligned"), **base | {field: form})
        for order in ("shared", "rising"):
            yield case(f"{order}-blocks-{mode}", "attention", Clause.ATTENTION, "default", order=order, mode=mode)
        for scale in (1.0, -0.2, 0.004):
            yield case(f"scale-{scale}-{mode}", "attention", Clause.SCALE, _tier(scale < 0), scale=scale, mode=mode)
        for dtype in FLOATS:
            tier = _tier(dtype == "float32")
            yield case(f"sharp-{dtype}-{mode}", dtype, Clause.RANGE, tier, spread=60.0, dtype=dtype, mode=mode)


def _features() -> Iterator[Recipe]:
    want: dict[str, Any]
    for feature, clause in FEATURES.items():
        for dtype, mode in itertools.product(FLOATS, ("decode", "prefill", "mixed")):
            tier = _tier((dtype, mode) in (("bfloat16", "decode"), ("float32", "mixed")))
            yield case(
                f"{feature}-{dtype}-{mode}",
                feature,
                clause,
                tier,
                dtype=dtype,
                mode=mode,
                **{"lse": False, feature: True, "lean": mode == "prefill" or feature in RULES},
            )
    for dtype, scales, mode in itertools.product(QUANTISED, ("layer", "token"), _TWO_MODES):
        for index, q_dtype in enumerate(FLOATS):
            tier = _tier(index == (QUANTISED.index(dtype) + (scales == "token") + (mode == "mixed")) % 3)
            want = {
                "dtype": dtype,
                "scales": scales,
                "q_dtype": q_dtype,
                "mode": mode,
                "lean": mode == "mixed" and index > 0,
            }
            yield case(f"{dtype}-{scales}-{q_dtype}-{mode}", dtype, Clause.DEQUANTISE, tier, **want)
    for (dtype, per_head), mode in itertools.product(zip(QUANTISED, itertools.cycle((False, True))), _TWO_MODES):
        want = {"dtype": dtype, "scales": "head", "kv_heads": [2, 3], "per_head": per_head, "mode": mode}
        yield case(f"{dtype}-head-{mode}", "head scales", Clause.DEQUANTISE, _tier(dtype == "float8_e5m2"), **want)
    for dtype in QUANTISED:
        single = {"dtype": dtype, "lengths": ((1, 1),) * 4}
        yield Recipe(f"attend/{dtype}-every-byte", dtype, Clause.DEQUANTISE, every_byte, "small", single)
    empty = {
        "decode": ((0, 1), (20, 1), (5, 0), (0, 0), (0, 1)),
        "mixed": ((0, 0), (0, 3), (9, 0), (21, 4), (2, 5), (7, 0)),
        "no-keys": ((0, 1), (0, 2)),
        "no-queries": ((4, 0),),
        "no-sequences": (),
    }
    for name, lengths in empty.items():
        yield case(f"empty-{name}", "attention", Clause.EMPTY, "small", lengths=lengths, lse=False)
        for feature in FEATURES if name in _TWO_MODES else ("lse", "per_head"):
            tier = _tier(feature in ("lse", "sinks"))
            yield case(f"empty-{name}-{feature}", feature, Clause.EMPTY, tier, lengths=lengths, **{feature: True})
        yield case(f"empty-{name}-sinks-lse", "sinks", Clause.SINKS, "default", lengths=lengths, sinks=True, lse=True)
    for mode in _TWO_MODES:
        for window in (1, 4, 8, 16, 32, 64, 128, 100_000, 2**31 - 1):
            tier = _tier(window in (1, 2**31 - 1) and mode == "mixed")
            yield case(f"window-{window}-{mode}", "window", Clause.WINDOW, tier, window=window, mode=mode)
        for cap in (30.0, 50.0):
            yield case(
                f"softcap-{cap}-{mode}", "softcap", Clause.SOFTCAP, "default", softcap=cap, spread=12.0, mode=mode
            )
        for sink in (-torch.inf, -200.0, 200.0):
            yield case(
                f"sink-of-{sink}-{mode}", "sinks", Clause.SINKS, _tier(sink < -200), sinks=True, sink=sink, mode=mode
            )
        for form in ("by head", "flat", "cumulative"):
            name = f"per_head-lengths-{form.replace(' ', '-')}-{mode}"
            yield case(
                name, "per_head", Clause.PER_HEAD, _tier(mode == "decode"), per_head=True, lengths_form=form, mode=mode
            )
        want = {"per_head": True, "empty_head": True, "kv_heads": [2, 3], "mode": mode}
        yield case(f"per_head-empty-head-{mode}", "per_head", Clause.EMPTY, "small", **want)
        for feature, widths in _ODD_WIDTHS:
            name, want = f"{feature}-{widths[0]}-{widths[1]}-{mode}", {feature: widths, "mode": mode}
            yield case(name, feature, FEATURES[feature], _tier(widths[1] in (48, 24)), **want)
        for chosen in (False, True):
            want = {"scores": True, "chosen_queries": chosen, "group": [2, 4], "mode": mode}
            yield case(f"scores-{'some' if chosen else 'all'}-{mode}", "scores", Clause.SCORES, _tier(chosen), **want)
        for heads in (16, 128):
            want = {
                "mla": (512, 64),
                "kv_heads": 1,
                "group": heads,
                "lengths": ((70, 1), (33, 1 if mode == "decode" else 3)),
            }
            yield case(f"mla-{heads}-heads-{mode}", "mla", Clause.MLA, _tier(heads == 16), **want)


def _pairs() -> Iterator[Recipe]:
    for index, (first, second) in enumerate(itertools.combinations(FEATURES, 2)):
        for mode in _TWO_MODES if {first, second} not in EXCLUSIVE else ():
            tier = _tier(index % 10 == 5 * (mode == "mixed"))
            want: dict[str, Any] = {first: True, second: True, "mode": mode, "lean": True}
            yield case(f"{first}-{second}-{mode}", "feature pairs", FEATURES[second], tier, **want)
    for feature, dtype in itertools.product(FEATURES, QUANTISED):
        tier = _tier(feature in ("mla", "per_head") and dtype in ("int4", "int8"))
        for mode in _TWO_MODES:
            want = {feature: True, "dtype": dtype, "mode": mode, "lean": True}
            yield case(f"{feature}-{dtype}-{mode}", "feature pairs", FEATURES[feature], tier, **want)
    together = dict.fromkeys(("window", "softcap", "alibi", "sinks", "lse"), True)
    for mode in _TWO_MODES:
        yield case(f"every-option-{mode}", "feature pairs", Clause.ATTENTION, "small", mode=mode, **together)


def _shapes() -> Iterator[Recipe]:
    axes = ("block_size", BLOCK_SIZES), ("head_dim", (*HEAD_DIMS, 33)), ("kv_heads", KV_HEADS), ("group", _GROUPS)
    for field, values in axes:
        feature, clause = ("query groups", Clause.GROUPS) if field == "group" else ("sizes", Clause.ATTENTION)
        for value, mode in itertools.product(values, _TWO_MODES):
            want: dict[str, Any] = {field: value, "mode": mode}
            if field in ("kv_heads", "group") and value > 8:
                want = {"lengths": ((67, 1), (30, 1 if mode == "decode" else 9)), "head_dim": [32, 64, 128]} | want
            tier = _tier(
                (field, value)
                in (("block_size", 1), ("block_size", 5), ("head_dim", 80), ("head_dim", 128), ("group", 7))
            )
            yield case(f"{field}-{value}-{mode}", feature, clause, tier, **want)
    for layout, mode in itertools.product(("NHD", "HND"), _TWO_MODES):
        want = {"kv_heads": 16, "block_size": 16, "group": 1, "layout": layout, "mode": mode}
        yield case(f"square-{layout}-{mode}", "layouts", Clause.SETTLED, "default", **want)
    for dtype, mode in itertools.product((*FLOATS, "int8", "float8_e4m3fn"), _TWO_MODES):
        want = {"kv_heads": 8, "group": 4, "head_dim": 128, "block_size": 16, "dtype": dtype, "mode": mode}
        yield case(f"llama-{dtype}-{mode}", dtype, Clause.ATTENTION, "default", **want)


def recipes() -> Iterator[Recipe]:
    return itertools.chain(_basics(), _features(), _pairs(), _shapes())
