"""Writing and reading are each checked against the raw cache, so that a fault in one cannot hide one in the other."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from hal_conformance import _expect as expect
from hal_conformance._arithmetic import cdiv
from hal_conformance._cache import STRIDED, Cache
from hal_conformance._cases.shapes import GEOMETRIES
from hal_conformance._clauses import Clause
from hal_conformance._draw import Setup
from hal_conformance._formats import FLOATS, LARGEST, QUANTISED, bits, grid
from hal_conformance._memory import INDEX_FORMS, ROW_FORMS
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_read, check_write
from hal_conformance._trial import Recipe, Tier, Trial

BLOCK_SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 32, 48, 64, 128, 256)
HEAD_DIMS = (2, 8, 16, 20, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 160, 192, 256, 320, 512, 576)
KV_HEADS = (1, 2, 3, 5, 6, 8, 12, 16, 32, 40)


def draw_slots(trial: Trial, cache: Cache, tokens: int) -> torch.Tensor:
    """Distinct slots: shuffled (the first and the last among them), in a run, or in what only looks like a run."""
    spec = cache.spec
    lists, total = spec.num_kv_heads if spec.per_head else 1, cache.blocks * spec.block_size
    order = trial.option("order", "shuffled", "shuffled", "run", "almost a run")
    if order == "shuffled":
        slots = torch.cat([torch.tensor([total - 1, 0]), trial.shuffled(total - 2) + 1])[: tokens * lists]
        slots = slots[trial.shuffled(len(slots))]
    else:
        slots = torch.arange(tokens * lists) + trial.rng.choice([0, 1, spec.block_size])
        if order != "run" and len(slots) > 3:
            slots[1:-1] = slots[1:-1].flip(0)
    slots = slots.view(lists, tokens).T.contiguous()
    if share := trial.want.get("padding"):
        padding = trial.rand(tokens, lists) < share
        padding[trial.rng.choice([0, -1]), 0] = True
        # Padding that wraps round or is clamped lands in the last slot or the first: both must stay unwritten.
        slots[padding | (slots == 0) | (slots == total - 1)] = -1
    return slots if spec.per_head else slots[:, 0]


def start(trial: Trial, setup: Setup) -> tuple[Cache, int]:
    """A scrambled cache, and a number of tokens that it has room for."""
    spec = setup.spec
    tokens = trial.option("tokens", *([5, 9] if trial.small else [7, 19, 33, 70]))
    blocks = cdiv(tokens * (spec.num_kv_heads if spec.per_head else 1), spec.block_size) + 3
    cache = new_cache(trial, spec, blocks)
    cache.scramble()
    return cache, tokens


def write(trial: Trial) -> None:
    setup = trial.pick()
    cache, tokens = start(trial, setup)
    slots = draw_slots(trial, cache, tokens)
    rows = cache.draw_rows(tokens, setup.q_dtype)
    for x in rows.values():
        x[slots < 0] = math.nan
    check_write(cache, slots, rows)


def rewrite(trial: Trial) -> None:
    """Writes the same slots of two layers in turn: over NaN, then with smaller numbers, and then with zeros."""
    setup = trial.pick()
    first, tokens = start(trial, setup)
    second = new_cache(trial, setup.spec, first.blocks)
    second.poison()
    slots = draw_slots(trial, first, tokens)
    for cache, other, gain in ((first, second, 1), (second, first, 1), (first, second, 0.01), (first, second, 0)):
        with expect.unchanged(Clause.WRITE_ONLY, **other.contents()):
            check_write(cache, slots, {name: x * gain for name, x in cache.draw_rows(tokens, setup.q_dtype).items()})
        check_read(cache, slots, clause=Clause.READ)


def write_twice(trial: Trial) -> None:
    setup = trial.pick()
    cache, tokens = start(trial, setup)
    slots, rows = draw_slots(trial, cache, tokens), cache.draw_rows(2 * tokens, setup.q_dtype)
    if cache.kind:  # so that one write's numbers with the other's scale are neither
        rows = {name: torch.cat([x[:tokens], x[:tokens] * -4]) for name, x in rows.items()}
    check_rest = cache.watch()
    key, value = (rows[name].to(trial.device, copy=True) for name in ("key", "value"))
    trial.backend.write(cache.layer, key, value, torch.cat([slots, slots]).to(trial.device))
    for name, x in rows.items():
        held, (first, second) = cache.get(name, slots), x.double().split(tokens)
        nearer = first.where((held - first).abs() <= (held - second).abs(), second)
        room = 0.15 * second.abs().amax(-1, keepdim=True) if cache.kind else 0  # a step of the coarsest format
        expect.close(trial.clause, f"the stored {name}, which must be one of the two,", nearer, held, room)
    check_rest(slots, Clause.WRITE_ONLY)


def write_extremes(trial: Trial) -> None:
    """Floats must be kept bit for bit. Quantised formats get every tie, their limits, and numbers far beyond."""
    setup = trial.pick(q_dtype=["float32", "float32", "bfloat16", "float16"])
    spec, limits, dtype = setup.spec, torch.finfo(setup.q_dtype), str(setup.spec.dtype)
    if dtype in LARGEST:
        points, top = grid(dtype), LARGEST[dtype]
        between = [points[:-1] + points.diff() * share for share in (0.45, 0.5, 0.55)]
        beyond = [top * 1.01, top * 1.2, 1000, top * 4, min(limits.max, 1e30)]
        beyond += [math.inf] if trial.want["scales"] == "layer" else []
        numbers = torch.cat([points, *between, torch.tensor(beyond), -torch.tensor(beyond)])
        numbers = numbers.where(numbers.isinf(), numbers.clamp(limits.min, limits.max))
    else:
        special = [0.0, limits.max, limits.tiny, limits.tiny / 4, 1 + limits.eps, 1e-6, 6e4, math.inf]
        numbers = torch.tensor([*special, *(-x for x in special), math.nan], dtype=torch.float64)
    width = spec.num_kv_heads * spec.head_dim
    tokens = cdiv(len(numbers), width) + 1
    cache = new_cache(trial, spec, tokens // spec.block_size + 4, scales=(1.0, 1.0))
    cache.scramble()
    x = numbers[torch.arange(tokens * width) % len(numbers)].view(tokens, spec.num_kv_heads, -1).to(setup.q_dtype)
    slots = draw_slots(trial, cache, tokens)
    check_write(cache, slots, {"key": x, "value": x.flip(0, 2)})
    check_read(cache, slots, clause=Clause.READ)


def write_token_scales(trial: Trial) -> None:
    """Writes rows that are zero, of one sign, tiny or huge, and one with an outlier in its last column."""
    setup = trial.pick(q_dtype=["float32", "bfloat16"])
    cache, tokens = start(trial, setup)
    rows = cache.draw_rows(tokens, setup.q_dtype)
    for x in rows.values():
        x[0], x[1], x[2, :, -1] = 0, -x[1].abs(), -40
        x[3] *= 1e-3 if setup.q_dtype is torch.float16 else 1e-12
        x[4] *= 1e3 if setup.q_dtype is torch.float16 else 1e12
    check_write(cache, draw_slots(trial, cache, tokens), rows)


def read(trial: Trial) -> None:
    cache, tokens = start(trial, trial.pick())
    slots = draw_slots(trial, cache, tokens)
    if trial.want.get("padding"):  # padding that is read and then multiplied by 0 gives NaN
        cache.poison()
        cache.fill(slots)
    if trial.notes["order"] == "shuffled":
        slots = torch.cat([slots, slots[:2]])
    check_read(cache, slots, trial.want.get("read_dtype"))


def read_copies(trial: Trial) -> None:
    """A result is neither a view of the cache nor a buffer that the next read uses again."""
    cache, tokens = start(trial, trial.pick())
    slots = draw_slots(trial, cache, tokens)
    key, value = check_read(cache, slots, clause=Clause.READ)
    with expect.unchanged(trial.clause, earlier_key=key, earlier_value=value):
        cache.scramble()
        check_read(cache, slots, clause=Clause.READ)


def read_every_byte(trial: Trial) -> None:
    trial.require_documented_layout()
    spec = trial.pick().spec
    cache = new_cache(trial, spec, cdiv(512, spec.block_size * spec.num_kv_heads * spec.head_dim))
    cache.scramble()
    for name in cache.widths:
        tensor = cache.tensors[name]
        bits(tensor).copy_((torch.arange(tensor.numel()) % 256).view(tensor.shape))
    check_read(cache, torch.arange(cache.blocks * spec.block_size))


def _both(name: str, feature: str, tier: Tier, clause: Clause | None = None, **want: Any) -> Iterator[Recipe]:
    yield Recipe(f"write/{name}", feature, clause or Clause.WRITE, write, tier, want)
    yield Recipe(f"read/{name}", feature, clause or Clause.READ, read, tier, want)


def _formats() -> Iterator[tuple[str, dict[str, Any]]]:
    yield from ((dtype, {"dtype": dtype}) for dtype in FLOATS)
    for dtype, scales in itertools.product(QUANTISED, ("layer", "token")):
        yield f"{dtype}-{scales}", {"dtype": dtype, "scales": scales}


def recipes() -> Iterator[Recipe]:
    want: dict[str, Any]
    more: dict[str, Any]
    plain: dict[str, Any] = {
        "key_form": "contiguous",
        "value_form": "contiguous",
        "index_form": "int64",
        "storage": "allocated",
    }
    for layout in ("NHD", "HND"):
        yield from _both(f"plain-{layout}", "write and read", "small", layout=layout, kv_heads=[2, 3], **plain)
        square = {"kv_heads": 16, "block_size": 16, "tokens": 5, "layout": layout}
        yield from _both(f"square-{layout}", "layouts", "small", None, **plain | square)
    for order in ("run", "almost a run"):
        yield from _both(order.replace(" ", "-"), "write and read", "small", order=order, **plain)
    for storage in STRIDED:
        yield from _both(storage, "strided caches", "small", Clause.WRAP, **plain | {"storage": storage})
    for form in ROW_FORMS[1:]:
        want = plain | {"key_form": form, "value_form": [*ROW_FORMS]}
        yield Recipe(f"write/{form}-rows", "input forms", Clause.FORMS, write, "small", want)
    for form in INDEX_FORMS:
        yield from _both(
            f"slots-{form.replace(' ', '-')}", "input forms", "small", Clause.FORMS, **plain | {"index_form": form}
        )
    for name, want in _formats():
        dtype = want["dtype"]
        yield from _both(name, dtype, "small", None if dtype in FLOATS else Clause.DEQUANTISE, **want)
        padded = want | {"padding": 0.3}
        yield Recipe(f"write/{name}-padding", dtype, Clause.WRITE_PADDING, write, "small", padded)
        yield Recipe(f"read/{name}-padding", dtype, Clause.READ_PADDING, read, "small", padded)
        yield Recipe(f"write/{name}-extremes", dtype, Clause.WRITE, write_extremes, "small", want)
        yield Recipe(f"write/{name}-again", dtype, Clause.WRITE, rewrite, "default", want)
        if want.get("scales") == "token":
            yield Recipe(f"write/{name}-scales", dtype, Clause.TOKEN_SCALES, write_token_scales, "small", want)
        if dtype in QUANTISED:
            yield Recipe(f"read/{name}-every-byte", dtype, Clause.DEQUANTISE, read_every_byte, "small", want)
        for geometry, layout in itertools.product(GEOMETRIES, ("NHD", "HND")):
            tier: Tier = "small" if name in ("bfloat16", "int4-token") and layout == "NHD" else "default"
            feature, more = (
                dtype if geometry == "plain" else geometry,
                {geometry: True, "padding": 0.2 * (layout == "NHD")},
            )
            yield from _both(f"{name}-{geometry}-{layout}", feature, tier, layout=layout, **want, **more)
    for dtype, geometry in itertools.product(QUANTISED, GEOMETRIES[:3]):
        tier = "small" if (dtype, geometry) == ("int8", "plain") else "default"
        want = {"dtype": dtype, "scales": "head", "kv_heads": [2, 3], geometry: True}
        yield from _both(f"{dtype}-head-{geometry}", "head scales", tier, Clause.DEQUANTISE, **want)
    feature = "write and read"
    for index in range(2):
        yield Recipe(f"write/twice-{index}", feature, Clause.WRITE_TWICE, write_twice)
        want = {"dtype": [*QUANTISED], "scales": "token"}
        yield Recipe(f"write/twice-quantised-{index}", feature, Clause.WRITE_TWICE, write_twice, "small", want)
    for kind, dtypes in (("float", FLOATS), ("quantised", QUANTISED)):
        for result in FLOATS:
            want = {"dtype": [*dtypes], "read_dtype": result}
            yield Recipe(f"read/{kind}-as-{result}", feature, Clause.READ_RESULT, read, "small", want)
    for layout, tokens in itertools.product(("NHD", "HND"), (1, 3)):
        want = {"layout": layout, "tokens": tokens, "order": "run"}
        yield Recipe(f"read/copies-{layout}-{tokens}", feature, Clause.READ_RESULT, read_copies, "small", want)
    yield from _both("no-tokens", feature, "small", tokens=0)
    yield from _both("one-token", feature, "small", tokens=1)
    yield from _both("only-padding", feature, "small", padding=1.0)
    anything = [*FLOATS, *FLOATS, *QUANTISED]
    for field, values in (("block_size", BLOCK_SIZES), ("head_dim", HEAD_DIMS), ("kv_heads", KV_HEADS)):
        for value, layout in itertools.product(values, ("NHD", "HND")):
            tier = "small" if value in (3, 80) and layout == "NHD" else "default"
            want = {field: value, "layout": layout, "dtype": anything if layout == "HND" else [*FLOATS]}
            yield from _both(f"{field}-{value}-{layout}", feature, tier, **want)
    for tokens, dtype in itertools.product((300, 1100, 4200), (*FLOATS, "int8")):
        yield from _both(
            f"{tokens}-tokens-{dtype}", feature, "default", tokens=tokens, dtype=dtype, kv_heads=[1, 2], padding=0.02
        )
