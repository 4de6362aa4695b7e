"""Runs a fixed sample of the conformance cases on the cpu backend, and prints a line of JSON for each.

The whole suite is too slow under qemu. Arguments are patterns that narrow the sample.
"""

import dataclasses
import fnmatch
import json
import sys
import zlib

from hal_conformance._draw import FEATURES
from hal_conformance._results import Request
from hal_conformance._session import Session

# Most cases of these kinds are slow in an emulator, so quick ones are named.
NAMED = {
    "large": ["split-sinks-lse", "tiles", "needles-decode-bfloat16", "decode-int8", "block-ids-NHD"],
    "prefix": ["9-share-256", "9-share-256-options", "high-block-ids"],
    "steps": ["few"],
    "plan": ["update-unbounded", "advances-bfloat16", "writes-bfloat16", "scales-change-decode"],
    "invariance": ["float32", "bfloat16", "token-scales", "mla"],
    "select": ["float32-mixed", "bfloat16-mixed", "bfloat16-decode", "int8-mixed", "groups-mixed", "ties-bfloat16"],
}
# Decode, drafts, and enough queries for the wide kernel, as pairs of keys and queries.
STEP = {"lengths": ((150, 1), (37, 3), (45, 19)), "kv_heads": 1, "group": 4}


def every_kind(recipes):
    """A kind is a folder of names, and a row of the report. A sixteenth of all the cases comes too."""
    drawn = sorted(recipes.values(), key=lambda recipe: zlib.crc32(recipe.name.encode()))
    kinds = {(recipe.name.split("/")[0], recipe.feature): recipe for recipe in drawn}
    names = sorted({recipe.name for recipe in (*kinds.values(), *drawn[::16])})
    yield from (recipes[name] for name in names if name.split("/")[0] not in NAMED)
    yield from (recipes[f"{folder}/{name}"] for folder, names in NAMED.items() for name in names)


def grid(recipes, offer):
    """Each pair of format and query dtype, which together choose the arithmetic, and each rule in each arithmetic."""
    wants = [
        {"dtype": cache, "q_dtype": queries}
        for cache in offer.dtypes
        for queries in ([cache] if cache in offer.query_dtypes else offer.query_dtypes)
    ]
    wants += [
        {"dtype": cache, "q_dtype": "bfloat16", rule: True}
        for cache in ("float32", "bfloat16", "int8")
        for rule in (*FEATURES, "scores", "lse")
    ]
    for want in wants:
        name = "grid/" + "-".join(field if value is True else value for field, value in want.items())
        yield dataclasses.replace(recipes["attend/bfloat16-NHD-mixed"], name=name, want=STEP | want)


if __name__ == "__main__":
    session = Session(Request(backend="cpu"))
    print(json.dumps(session.environment() | {"evidence": session.evidence}))
    for recipe in (*grid(session.recipes, session.backend.capabilities), *every_kind(session.recipes)):
        if any(fnmatch.fnmatch(recipe.name, pattern) for pattern in sys.argv[1:] or ["*"]):
            print(json.dumps(dataclasses.asdict(session.run(recipe))), flush=True)
