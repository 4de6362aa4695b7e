"""Long contexts, large batches and large caches: where splits, tiles and narrow integers go wrong."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from hal_conformance import _expect as expect
from hal_conformance._batch import Batch
from hal_conformance._cases.attention import FEATURES, case
from hal_conformance._cases.probes import range_recipes
from hal_conformance._cases.rows import read, write
from hal_conformance._clauses import Clause
from hal_conformance._formats import FLOATS, QUANTISED, bits
from hal_conformance._memory import rows_on
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_read, check_stored
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Tier, Trial

VARIANTS: dict[str, dict[str, Any]] = {
    **{dtype: {"dtype": dtype} for dtype in FLOATS},
    **{f"{scales}-scales": {"dtype": [*QUANTISED], "scales": scales} for scales in ("layer", "token", "head")},
    "per_head": {"per_head": True, "kv_heads": 2},
    "mla": {"mla": (32, 32)},
}
"""The kinds of cache, each of which may have kernels of its own."""
PAST_FLOAT16: dict[str, Any] = {"dtype": ["bfloat16"], "row_size": 2.0**30, "spread": 1.5 * 2.0**-30}
"""Ordinary logits from rows and queries that float16 cannot hold, which a path's scratch may be made of."""


def _edges(scene: Scene, seq: int, index: int) -> torch.Tensor:
    """The positions in a list at which an error of one key, or a narrow integer, would show."""
    batch, attention, size = scene.batch, scene.setup.attention, scene.setup.spec.block_size
    first, length = int(batch.first[seq, index]), int(batch.kv_lens[seq, index])
    bounds = [first, first + 1, length - 1, length, (length - 1) // size * size, length // 2]
    bounds += [x for power in range(17, 4, -1) for x in (2**power, length - 2**power)]
    bounds += [length - attention.window] if attention.window else []
    bounds += [length - scene.given.mask.shape[2]] if scene.given.mask is not None else []
    if batch.ranges is not None:
        bounds += batch.ranges[batch.owners == seq][-2:].flatten().tolist()
    edges = torch.tensor([bound + side for bound in bounds for side in (-1, 0)])
    return edges[(edges >= first) & (edges < length)]


def needles(trial: Trial) -> None:
    """Values are 0 except at a few edge positions, since a key lost among thousands would pass any tolerance."""
    scene = Scene(trial, trial.lean())
    batch, cache, spec = scene.batch, scene.cache, scene.setup.spec
    name, lists = list(cache.widths)[-1], batch.kv_lens.shape[1]
    if not spec.latent_dim:  # there the values are the keys, so the needles go among the numbers that it has
        slots = cache.by_token(batch.slots())
        cache.put(slots, value=torch.zeros(len(slots), spec.num_kv_heads, spec.value_dim))
    for seq, index in itertools.product(range(len(batch.q_lens)), range(lists)):
        slots = cache.by_token(batch.slots_at(seq * lists + index, _edges(scene, seq, index).unique()))
        rows = torch.zeros(len(slots) * spec.num_kv_heads, cache.widths[name])
        rows[torch.arange(len(rows)), trial.shuffled(len(rows)) % spec.value_dim] = 8 if spec.latent_dim else 512
        cache.put(slots, **{name: rows.view(len(slots), spec.num_kv_heads, -1)})
    scene.check()


def lean(trial: Trial) -> None:
    Scene(trial, trial.lean()).check()


def far_blocks(trial: Trial) -> None:
    """Writes, reads and attends in the blocks around `marks`. Untouched pages cost no memory on a CPU."""
    setup = trial.pick() if "head_dim" in trial.want else trial.lean()
    spec, marks, size = setup.spec, trial.want["marks"], setup.spec.block_size
    total = marks[-1] + 64
    cache = new_cache(trial, spec, total, "allocated")
    for lengths in ([(4 * size + 1, 1), (size, 1), (2 * size, 1)], [(5 * size + 2, 2), (2 * size + 1, 2)]):
        batch = Batch(trial, setup, lengths, tidy=True)
        near = [mark + shift for shift in (0, -1, 1, *range(2, 60)) for mark in marks]
        used, renamed = (batch.slots() // size).unique(), torch.ones(batch.blocks, dtype=torch.int64)
        renamed[used] = torch.tensor([total - 1, *near][: len(used)])
        batch.move(renamed, total)
        slots = cache.by_token(batch.slots())
        rows = cache.draw_rows(len(slots), setup.q_dtype)
        given = {name: rows_on(trial.device, x) for name, x in rows.items()}
        trial.backend.write(cache.layer, given["key"], given.get("value"), slots.to(trial.device))
        for name, x in rows.items():
            check_stored(cache, name, slots, x, trial.clause)
        for name, tensor in cache.tensors.items():
            expect.close(trial.clause, f"the bits of the {name} in block 0, never written,", 0, bits(tensor[0]))
        check_read(cache, slots, large=True)
        scene = Scene(trial, setup, batch, cache)
        scene.check_cache = False
        scene.check()


def _long(name: str, tier: Tier, *lengths: tuple[int, int], clause: Clause = Clause.ATTENTION, **want: Any) -> Recipe:
    feature = "large batches" if len(lengths) > 8 else "long contexts"
    return Recipe(f"large/{name}", feature, clause, lean, tier, {"lengths": lengths, "heavy": tier == "full", **want})


def _contexts() -> Iterator[Recipe]:
    yield _long("split", "small", (1100, 1), (3, 1), kv_heads=1)
    yield _long(
        "split-sinks-lse", "small", (700, 1), (0, 1), kv_heads=1, group=4, sinks=True, lse=True, clause=Clause.SINKS
    )
    yield _long("split-window", "small", (1500, 1), kv_heads=1, window=600, clause=Clause.WINDOW)
    yield _long("tiles", "small", (200, 140), kv_heads=1)
    for dtype in FLOATS:
        powers = [(2**power + side, 1) for power in (8, 9, 10, 11) for side in (0, 1)]
        yield _long(f"decode-{dtype}", "default", *powers, dtype=dtype)
        yield _long(f"skewed-{dtype}", "default", (3, 1), (8300, 1), (1, 1), (4097, 3), dtype=dtype)
        yield _long(f"prefill-{dtype}", "default", (1100, 1100), (257, 257), dtype=dtype, kv_heads=1)
        yield _long(f"chunk-{dtype}", "default", (4200, 130), dtype=dtype)
        for name, lengths in (("decode", ((4200, 1), (1025, 1))), ("chunk", ((2100, 5),)), ("longest", ((33000, 1),))):
            want = {"lengths": lengths, "dtype": dtype, "spread": 0.5, "slim": name == "longest"}
            yield Recipe(f"large/needles-{name}-{dtype}", "long contexts", Clause.ATTENTION, needles, "default", want)
        yield _long(f"longest-{dtype}", "full", (140_000, 1), (70_000, 9), dtype=dtype)
        yield _long(f"longest-prefill-{dtype}", "full", (4200, 4200), dtype=dtype)
    yield _long("past-65536", "default", (66_000, 1), slim=True)
    yield _long("long-prefill", "default", (2100, 2100), kv_heads=1, group=1)
    yield _long("sharp", "default", (5000, 1), (3000, 9), spread=60.0, clause=Clause.RANGE)
    yield _long("past-float16-decode", "default", (8300, 1), (1100, 1), **PAST_FLOAT16)
    yield _long("past-float16-chunk", "default", (2100, 140), kv_heads=1, **PAST_FLOAT16)
    yield _long("tiny-blocks", "default", (2200, 1), (1100, 3), block_size=1)
    for dtype in QUANTISED:
        yield _long(f"decode-{dtype}", "default", (4200, 1), (600, 1), dtype=dtype, clause=Clause.DEQUANTISE)
        yield _long(f"chunk-{dtype}", "default", (1100, 140), dtype=dtype, clause=Clause.DEQUANTISE)
    for feature, clause in FEATURES.items():
        on: dict[str, Any] = {feature: [300, 1024] if feature in ("window", "chunk", "top_k") else True}
        on["clause"] = clause
        yield _long(f"decode-{feature}", "default", (4200, 1), (1030, 1), **on)
        yield _long(f"chunk-{feature}", "default", (1300, 270), **on)
        yield _long(f"many-{feature}", "default", *((1 + 7 * i % 45, 1) for i in range(70)), **on)
    yield _long("wide-window", "default", (9000, 1), (4300, 20), window=4096, clause=Clause.WINDOW)


def recipes() -> Iterator[Recipe]:
    yield from _contexts()
    yield from range_recipes()
    for dtype in FLOATS:
        yield _long(f"every-length-{dtype}", "default", *((n, 1) for n in range(1, 131)), dtype=dtype)
    yield _long("every-query-count", "default", *((n + 3 * n % 17, n) for n in range(1, 67)))
    yield _long("many-mixed", "default", *((3 + 5 * i % 38, 1 + i % 3) for i in range(270)))
    yield _long("most-sequences", "default", *((1 + i % 19, 1) for i in range(1030)), kv_heads=1)
    yield _long("thousands-of-sequences", "full", *((2 + i % 40, 1 + i % 2) for i in range(4200)))
    yield case("equal-lengths", "large batches", Clause.ATTENTION, "default", lengths=((64, 1),) * 16)
    yield case("equal-prompts", "large batches", Clause.ATTENTION, "default", lengths=((32, 32),) * 4)
    most = {"tokens": 66_000, "kv_heads": 1, "head_dim": [8, 16]}
    yield Recipe("write/most-tokens", "large batches", Clause.WRITE, write, "default", most)
    yield Recipe("read/most-tokens", "large batches", Clause.READ, read, "default", most)
    feature, small = "large caches", {"marks": (2**8, 2**15, 2**16), "slim": True, "short_blocks": True}
    for layout in ("NHD", "HND"):
        want: dict[str, Any] = small | {"layout": layout}
        yield Recipe(f"large/block-ids-{layout}", feature, Clause.OFFSETS, far_blocks, "default", want)
    for name, want in VARIANTS.items():
        want = want | small
        yield Recipe(f"large/block-ids-{name}", feature, Clause.OFFSETS, far_blocks, "default", want)
    # Blocks of 16 x 8 x 128 elements: 2^31 of them end at block 131,072.
    llama = {"kv_heads": 8, "head_dim": 128, "block_size": 16, "heavy": True}
    for layout, (name, dtypes) in itertools.product(("NHD", "HND"), (("16-bit", FLOATS[1:]), ("8-bit", QUANTISED[:4]))):
        want = llama | {"marks": (2**16, 2**17, 2**18), "layout": layout, "dtype": [*dtypes]}
        yield Recipe(f"large/offsets-{name}-{layout}", feature, Clause.OFFSETS, far_blocks, "full", want)
    want = llama | {"marks": (2**20, 2**21), "kv_heads": 2, "per_head": True, "dtype": [*FLOATS[1:]]}
    yield Recipe("large/offsets-per_head", feature, Clause.OFFSETS, far_blocks, "full", want)
