"""The formats with a scale for each group of numbers: nvfp4, mxfp4 and fp8_ds_mla."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from hal_conformance import _expect as expect
from hal_conformance._arithmetic import cdiv
from hal_conformance._cache import STRIDED, Cache
from hal_conformance._cases import isolation, layers, rows, shapes
from hal_conformance._cases.attention import FEATURES, case
from hal_conformance._clauses import Clause
from hal_conformance._formats import FLOATS, FOUR_BIT_FLOATS, GROUPED, LATENT, QUANTISED, grid, numbers_by_byte
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_read, check_write, slot_mapping
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Tier, Trial

_CLAUSES = {"nvfp4": Clause.FOUR_BIT_FLOATS, "mxfp4": Clause.FOUR_BIT_FLOATS, "fp8_ds_mla": Clause.DS_MLA}
_COMMON_PAIRS = (("float8_e4m3fn", "nvfp4"), ("nvfp4", "mxfp4"))
_USUAL_PAIRS = (("int8", "nvfp4"), ("bfloat16", "mxfp4"), ("mxfp4", "nvfp4"), ("nvfp4", "int4"), ("mxfp4", "float16"))
_SHORT = {"decode": ((37, 1), (70, 1)), "mixed": ((21, 19), (40, 1), (35, 3))}


def _extreme_groups(name: str) -> torch.Tensor:
    """[groups, size]: every number and tie under several scales, and then groups of every size that there is."""
    points, size = grid(GROUPED[name].numbers), GROUPED[name].size
    numbers = torch.cat([points, *(points[:-1] + points.diff() * share for share in (0.45, 0.5, 0.55))])
    groups = torch.nn.functional.pad(numbers, (0, -len(numbers) % (size - 1))).view(-1, size - 1)
    groups = torch.nn.functional.pad(groups, (1, 0), value=float(points[-1]))
    gains = [0, 1e-30, 1e-7, 1e-4, 3e-4, 0.0021, 0.0029, 0.01, 2 / 3, 1.03, 1.0625, 1.33, 440, 460, 1e4, 1e30]
    largest = torch.zeros(1, size).index_fill(1, torch.tensor([size - 1]), -math.inf)
    return torch.cat([groups, groups.flip(1) / 8, groups * 1.5, *(groups[:1] * gain for gain in gains), largest])


def write_extremes(trial: Trial) -> None:
    setup = trial.pick(q_dtype=["float32", "float32", "bfloat16"], scales="layer")
    spec, numbers = setup.spec, _extreme_groups(str(setup.spec.dtype)).flatten()
    grouped = LATENT if spec.latent_dim else spec.head_dim
    tokens = cdiv(len(numbers), spec.num_kv_heads * grouped)
    cache = new_cache(trial, spec, tokens // spec.block_size + 4, scales=(1.0, 0.25))
    cache.scramble()
    given = cache.draw_rows(tokens)
    for x in given.values():
        part = x[..., :grouped]
        part.copy_(numbers[torch.arange(part.numel()) % len(numbers)].view(part.shape))
    slots = rows.draw_slots(trial, cache, tokens)
    check_write(cache, slots, {name: x.to(setup.q_dtype) for name, x in given.items()})
    check_read(cache, slots)


def write_nan(trial: Trial) -> None:
    """e2m1 has no NaN, and a maximum may drop one, but it must not turn into a number."""
    setup = trial.pick()
    cache, tokens = rows.start(trial, setup)
    slots, given = rows.draw_slots(trial, cache, tokens), cache.draw_rows(tokens, setup.q_dtype)
    for x in given.values():
        x.scatter_(2, trial.randint(x.shape[2], *x.shape[:2], 1), math.nan)
    key, *value = (x.to(trial.device) for x in given.values())
    trial.backend.write(cache.layer, key, value[0] if value else None, slot_mapping(cache, slots))
    for name, x in given.items():
        expect.close(trial.clause, f"the {name} stored for a NaN", math.nan, cache.get(name, slots)[x.isnan()])


def _put_every_code(cache: Cache, name: str, slots: torch.Tensor, exponents: range) -> None:
    """Gives the rows every finite byte of numbers, and every scale that fits a byte: for mxfp4, these `exponents`."""
    stored_as, raw = cache.formats[name], cache.raw(name, slots)
    finite = numbers_by_byte(GROUPED[stored_as].numbers).isfinite().all(1).nonzero()[:, 0]
    if stored_as in FOUR_BIT_FLOATS:
        scales = torch.arange(127) if stored_as == "nvfp4" else torch.tensor(exponents) + 127
        parts = zip(raw.tensor_split([cache.widths[name] // 2], -1), (finite, scales), strict=True)
    else:
        parts = zip([raw[..., :LATENT]], [finite], strict=True)
    for part, codes in parts:
        part.copy_(codes[torch.arange(part.numel()) % len(codes)].view(part.shape))
    cache.tensors[name][cache.index(slots)] = raw.to(cache.trial.device)


def read_every_code(trial: Trial) -> None:
    trial.require_documented_layout()
    spec = trial.pick(kv_heads=2, head_dim=128).spec
    cache = new_cache(trial, spec, cdiv(32, spec.block_size))
    cache.scramble()
    for name in cache.widths:
        _put_every_code(cache, name, cache.every_slot(), range(-125, 126))
    check_read(cache, cache.every_slot())


def attend_every_code(trial: Trial) -> None:
    """Each value is alone in its softmax, so that no larger value can hide an error."""
    trial.require_documented_layout()
    scene = Scene(trial, trial.pick(kv_heads=2, head_dim=128))
    _put_every_code(scene.cache, [*scene.cache.widths][-1], scene.batch.slots(), range(-12, 12))
    scene.check()


def attend_far_scales(trial: Trial) -> None:
    """The groups' scales lie beyond float16's range, and the queries make up for that."""
    scene = Scene(trial, trial.lean(q_dtype=["bfloat16", "float32"]))
    slots = scene.batch.slots().unique()
    scene.cache.put(slots, **{name: x * 2.0**30 for name, x in scene.cache.draw_rows(len(slots)).items()})
    scene.given.q *= 2.0**-30
    scene.check()


def _calls(name: str, feature: str, clause: Clause, tier: Tier, **want: Any) -> Iterator[Recipe]:
    yield Recipe(f"write/{name}", feature, clause, rows.write, tier, {"padding": 0.2, **want})
    yield Recipe(f"read/{name}", feature, clause, rows.read, tier, {"padding": 0.2, **want})
    for mode in _SHORT:
        yield case(f"{name}-{mode}", feature, clause, tier, **_short(**want, mode=mode))


def _short(**want: Any) -> dict[str, Any]:
    return {"lengths": _SHORT[want["mode"]], "lean": "head_dim" not in want} | want


def _one_format(dtype: str, clause: Clause) -> Iterator[Recipe]:
    want: dict[str, Any] = {"dtype": dtype}
    yield Recipe(f"shape/{dtype}", dtype, clause, shapes.shape, "shapes", want)
    yield Recipe(f"allocate/{dtype}", dtype, Clause.ALLOCATE, layers.allocate, "small", want)
    plain = want | {"storage": "allocated", "scales": "layer"}
    yield from _calls(dtype, dtype, clause, "small", **plain)
    yield Recipe(f"write/{dtype}-extremes", dtype, clause, write_extremes, "small", plain)
    yield Recipe(f"write/{dtype}-nan", dtype, clause, write_nan, "small", plain)
    yield Recipe(f"write/{dtype}-again", dtype, clause, rows.rewrite, "default", want)
    yield Recipe(f"read/{dtype}-every-code", dtype, clause, read_every_code, "small", plain)
    single = plain | {"lengths": ((1, 1),) * 8}
    yield Recipe(f"attend/{dtype}-every-code", dtype, clause, attend_every_code, "small", single)
    for index, (q_dtype, mode) in enumerate(itertools.product(FLOATS, _SHORT)):
        tier: Tier = "small" if index in (2, 5) else "default"
        yield case(f"{dtype}-{q_dtype}-{mode}", dtype, clause, tier, **_short(**want, q_dtype=q_dtype, mode=mode))
        if dtype != "nvfp4" and q_dtype == "bfloat16":
            far = _short(**want, mode=mode)
            yield Recipe(f"attend/{dtype}-far-scales-{mode}", dtype, clause, attend_far_scales, tier, far)
    for storage in STRIDED:
        tier = "default" if storage in ("interleaved", "unaligned") else "full"
        yield from _calls(f"{dtype}-{storage}", dtype, Clause.WRAP, tier, **want, storage=storage)
    rotated = Clause.ROTATED_NVFP4 if dtype == "nvfp4" else Clause.ROTATE
    yield from _calls(f"{dtype}-rotated", "rotate", rotated, "small", **want, rotate=True)
    yield from _calls(f"{dtype}-per_head", dtype, Clause.PER_HEAD, "default", **want, per_head=True)
    for mode, lengths in (("decode", ((1100, 1), (300, 1))), ("prefill", ((200, 150),))):
        long = want | {"lengths": lengths, "kv_heads": 1, "group": 4, "head_dim": 128, "q_dtype": "bfloat16"}
        yield case(f"{dtype}-long-{mode}", dtype, clause, "default", **long)
    yield Recipe(f"isolation/rows-{dtype}", "isolation", Clause.WRITE, isolation.rows, "default", want)
    spoilt = want | {"lengths": ((21, 3), (5, 1), (33, 1))}
    yield Recipe(f"isolation/{dtype}", "isolation", Clause.ATTENTION, isolation.attend, "default", spoilt)
    for (index, feature), mode in itertools.product(enumerate(FEATURES), _SHORT):
        is_usual = mode == [*_SHORT][(index + [*GROUPED].index(dtype)) % 2]
        tier = "small" if (dtype, feature) == ("fp8_ds_mla", "top_k") else "default" if is_usual else "full"
        more = _short(**want, mode=mode, **{feature: True})
        yield case(f"{dtype}-with-{feature}-{mode}", "feature pairs", FEATURES[feature], tier, **more)


def _four_bits() -> Iterator[Recipe]:
    clause = Clause.FOUR_BIT_FLOATS
    for scales in ("token", "head"):
        yield from _calls(f"nvfp4-{scales}", "nvfp4", clause, "default", dtype="nvfp4", scales=scales, kv_heads=2)
    want: dict[str, Any] = {"dtype": "nvfp4", "scales": "token"}
    yield Recipe("write/nvfp4-token-scales", "nvfp4", clause, rows.write_token_scales, "default", want)
    # An odd number of groups, and a latent that ends inside a group.
    sizes = [("head_dim", 16), ("head_dim", 80), ("head_dim", 256), ("value_head_dim", (192, 128))]
    sizes += [("mla", (64, 32)), ("mla", (72, 24)), ("mla", (512, 64))]
    for (index, (field, size)), dtype in itertools.product(enumerate(sizes), FOUR_BIT_FLOATS):
        name = f"{dtype}-{field}-{size[0] if isinstance(size, tuple) else size}"
        tier: Tier = "small" if size == 80 else "default" if dtype == FOUR_BIT_FLOATS[index % 2] else "full"
        yield from _calls(name, dtype, clause, tier, dtype=dtype, **{field: size})
    for pair in itertools.permutations((*FLOATS, *QUANTISED, *FOUR_BIT_FLOATS), 2):
        if set(pair) & set(FOUR_BIT_FLOATS):
            tier = "small" if pair in _COMMON_PAIRS else "default" if pair in _USUAL_PAIRS else "full"
            want = {"dtype": pair[0], "value_dtype": pair[1], "scales": [None, "layer", "token", "head"]}
            yield from _calls(f"{pair[0]}-keys-{pair[1]}-values", "value_dtype", Clause.VALUE_DTYPE, tier, **want)


def recipes() -> Iterator[Recipe]:
    return itertools.chain(*itertools.starmap(_one_format, _CLAUSES.items()), _four_bits())
