"""Draws specs that a backend claims, keeping the fields that a case insists on."""

import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import hal
from hal_conformance import _claims as claims
from hal_conformance._formats import FLOATS, FOUR_BIT_FLOATS, GROUPED, LARGEST, LATENT, QUANTISED, ROPE, torch_dtype

Want = Mapping[str, Any]
"""By field: a value, a list to draw from, or True for any value that turns the feature on."""

_FREE: dict[str, list[Any]] = {
    "dtype": [*FLOATS],
    "scales": [None, "layer", "token"],
    "q_dtype": [*FLOATS],
    "layout": ["NHD", "HND"],
    "block_size": [4, 8, 16, 16, 16, 32, 64],
    "head_dim": [32, 64, 64, 128],
    "kv_heads": [1, 2, 2, 3, 4],
    "group": [1, 2, 3, 4],
    "scale": [None, None, 0.11, 0.3],
    "names_dtype": [False, True],
}
_FREE_WHEN_SMALL = {"block_size": [8, 16, 16], "head_dim": [64], "kv_heads": [2], "group": [1, 4]}
_TURNED_ON: dict[str, list[Any]] = {
    "mla": [(64, 16), (128, 64), (32, 32), (512, 64)],
    "value_head_dim": [(192, 128), (64, 32), (32, 64), (128, 64)],
    "window": [2, 3, 7, 15, 16, 17, 33],
    "softcap": [1.5, 3.0],
    "chunk": [3, 8, 16, 24, 37],
    "top_k": [3, 8, 16, 21, 40],
    "value_dtype": [*FLOATS, *QUANTISED, *FOUR_BIT_FLOATS],
}
_ON_WHEN_SMALL = {"mla": [(64, 32), (64, 32), (512, 64)], "value_head_dim": [(64, 32), (192, 128)], "top_k": [21]}
RULES = ("chunk", "key_ranges", "mask", "top_k")
OPTIONS = ("window", "softcap", "sinks", "alibi", *RULES)
"""The fields of an AttentionSpec that are also capabilities."""
FORMAT_OPTIONS = ("value_dtype", "rotate")
FEATURES = ("mla", "value_head_dim", "per_head", "non_causal", *OPTIONS, *FORMAT_OPTIONS)
"""What is drawn only if a case asks for it."""
LEAN = {"kv_heads": [1, 2], "group": [1, 2], "head_dim": [32, 64]}
SLIM = {"kv_heads": [1], "group": [1], "head_dim": [8]}


@dataclass(frozen=True)
class Setup:
    spec: hal.CacheSpec
    attention: hal.AttentionSpec
    q_dtype: torch.dtype


def _fitted(width: int, dtype: str) -> int:
    """The least width from `width` up that is made of the format's whole groups."""
    return width + -width % (GROUPED[dtype].size if dtype in FOUR_BIT_FLOATS else 1)


def build(fields: Want) -> Setup:
    if fields["dtype"] == "fp8_ds_mla":
        fields = {**fields, "mla": (LATENT, ROPE)}
    dtype, value_dtype = fields["dtype"], None if "mla" in fields else fields.get("value_dtype")
    scaled = dtype in LARGEST or value_dtype in LARGEST
    common = {name: fields[name] for name in ("dtype", "block_size", "layout", "rotate") if name in fields}
    common |= {"per_head": fields.get("per_head", False), "scales": fields["scales"] if scaled else None}
    scale, group = fields["scale"], fields["group"]
    if "mla" in fields:
        latent, width = fields["mla"][0], _fitted(sum(fields["mla"]), dtype)
        spec = hal.CacheSpec.mla(latent_dim=latent, rope_dim=width - latent, **common)
        scale, group = 0.135 if scale is None else scale, group * fields["kv_heads"]
    else:
        key_dim, value_dim = fields.get("value_head_dim", (fields["head_dim"], None))
        if value_dim is None:
            key_dim = _fitted(_fitted(key_dim, dtype), value_dtype or dtype)
        else:
            key_dim, value_dim = _fitted(key_dim, dtype), _fitted(value_dim, value_dtype or dtype)
        common |= {"value_head_dim": value_dim, "value_dtype": value_dtype}
        spec = hal.CacheSpec(num_kv_heads=fields["kv_heads"], head_dim=key_dim, **common)
    converts = dtype not in FLOATS or spec.value_dtype or spec.rotate
    q_dtype = fields["q_dtype"] if converts else dtype
    attention = hal.AttentionSpec(
        num_heads=spec.num_kv_heads * group,
        scale=scale,
        causal=not fields.get("non_causal"),
        dtype=q_dtype if fields["names_dtype"] or converts else None,
        **{name: fields[name] for name in OPTIONS if name in fields},
    )
    return Setup(spec, attention, torch_dtype(q_dtype))


def _declared(offer: hal.Capabilities, name: str, options: list[Any]) -> list[Any]:
    if name == "scales":
        return [kind for kind in options if kind != "head" or offer.head_scales]
    listed = {
        "dtype": offer.dtypes,
        "value_dtype": offer.dtypes,
        "q_dtype": offer.query_dtypes,
        "layout": offer.layouts,
        "block_size": offer.block_sizes,
    }.get(name)
    if name == "head_dim":
        return [width for width in options if claims.width_declared(offer, width)]
    return [option for option in options if listed is None or option in listed]


def choices(offer: hal.Capabilities, want: Want, small: bool) -> dict[str, list[Any]]:
    """Lists the candidates for each field. Only declared ones are kept, unless that would leave none."""
    free = _FREE | (_FREE_WHEN_SMALL if small else {})
    others = {"dtype": offer.dtypes, "block_size": offer.block_sizes, "head_dim": [offer.head_dim_multiple]}
    found = {name: _declared(offer, name, xs) or list(others.get(name) or xs) for name, xs in free.items()}
    for name, value in want.items():
        if value is True:
            value = (_TURNED_ON | (_ON_WHEN_SMALL if small else {})).get(name, True)
        options = value if isinstance(value, list) else [value]
        found[name] = _declared(offer, name, options) or options
    return found


def _plain_fields(offer: hal.Capabilities) -> Iterator[dict[str, Any]]:
    axes = {
        "group": [2, 1, 4, 8],
        "kv_heads": [2, 1, 8],
        "head_dim": [64, 128, 32, 256, 16, 80, 96, offer.head_dim_multiple],
        "block_size": offer.block_sizes or [16, 32, 64, 128, 256, 8, 1],
        "dtype": offer.dtypes,
        "layout": offer.layouts,
    }
    for values in itertools.product(*axes.values()):
        fields = dict(zip(axes, values, strict=True)) | {"scale": None, "names_dtype": True}
        if fields["dtype"] in FLOATS:
            yield fields | {"scales": None, "q_dtype": fields["dtype"]}
            continue
        for scales, q_dtype in itertools.product(offer.scales, offer.query_dtypes):
            yield fields | {"scales": scales, "q_dtype": q_dtype}


def serves(backend: hal.Backend, fields: Want) -> bool:
    setup = build(fields)
    return not claims.reasons(backend, setup.spec, setup.attention)


def find_plain(backend: hal.Backend) -> Want | None:
    """Some ordinary model's fields that the backend serves."""
    return next((fields for fields in _plain_fields(backend.capabilities) if serves(backend, fields)), None)


def search(backend: hal.Backend, options: dict[str, list[Any]], start: Want, rng: random.Random) -> Want | None:
    """Looks for fields that the backend serves. When random draws fail, it takes more of them from `start`."""
    for attempt in range(48):
        fields = {name: rng.choice(values) for name, values in options.items()}
        if attempt >= 4:
            fields |= {name: value for name, value in start.items() if attempt < 12 or rng.random() < 0.6}
        if serves(backend, fields):
            for name, values in options.items() if attempt >= 4 else ():
                varied = fields | {name: rng.choice(values)}
                fields = varied if serves(backend, varied) else fields
            return fields
    return None
