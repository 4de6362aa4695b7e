"""Sorts layers into groups whose blocks are equally large, so that any group can use any page."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hal._core.layer import cache_shapes
from hal._core.specs import AttentionSpec, CacheSpec

LayerSpec = tuple[CacheSpec, AttentionSpec]
Lane = tuple[CacheSpec, int]
"""Tensors that one layer of every group shares: their spec, and a count among those of that spec."""

ALIGNMENT = 16
SCALE_BYTES = 4
_REPEATS = (1, 2, 4)
_WORTH_AN_ARENA = 0.02


@dataclass(frozen=True)
class Packing:
    """groups: the layers that share each block table. repeats: how many of each group's blocks a page holds.

    With `arena`, a page is a run of bytes, and layers are strided views. Otherwise it is a block of every lane.
    """

    groups: list[list[int]]
    repeats: list[int]
    page_bytes: int
    arena: bool = False


def tensor_bytes(spec: CacheSpec) -> dict[str, int]:
    """One block's bytes in each of a layer's `block_tensors`."""
    sizes = {}
    for name, scale, shape in zip(("key", "value"), ("k_scale", "v_scale"), cache_shapes(spec, "NHD", 1), strict=True):
        if shape:
            sizes[name] = math.prod(shape) * spec.storage_dtype.itemsize
            if spec.scale_kind == "token":
                sizes[scale] = math.prod(shape[:-1]) * SCALE_BYTES
    return sizes


def layer_scale_bytes(spec: CacheSpec) -> int:
    return SCALE_BYTES * len(tensor_bytes(spec)) if spec.scale_kind == "layer" else 0


def aligned(size: int, to: int = ALIGNMENT) -> int:
    return size + -size % to


def lanes(specs: Sequence[CacheSpec]) -> list[Lane]:
    """The lane of each of one group's layers."""
    shapes = [_shape(spec) for spec in specs]
    return [(shape, shapes[:index].count(shape)) for index, shape in enumerate(shapes)]


def pack(layers: Sequence[LayerSpec], strided: bool) -> Packing:
    """The packing that wastes least. Without `strided` tensors, layers of unlike shapes cannot share bytes."""
    specs = [spec for spec, _ in layers]
    kinds = _finest_groups(layers)
    merge = 1 if specs[0].per_head else math.gcd(*map(len, kinds))
    groups = [group for kind in kinds for group in _merged(kind, merge)]
    shared = {lane for group in groups for lane in lanes([specs[index] for index in group])}
    plain = Packing(groups, [1] * len(groups), sum(sum(tensor_bytes(shape).values()) for shape, _ in shared))
    waste = _waste(specs, plain)
    if strided and waste > _WORTH_AN_ARENA:
        arena = _pack_arena(specs, kinds)
        if _waste(specs, arena) < waste:
            return arena
    return plain


def _shape(spec: CacheSpec) -> CacheSpec:
    return dataclasses.replace(spec, num_kv_heads=1) if spec.per_head else spec


def _finest_groups(layers: Sequence[LayerSpec]) -> list[list[list[int]]]:
    """For each kind of layer that can share a table, the most groups of equal make-up that it splits into."""
    kinds: dict[object, dict[CacheSpec, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (spec, attention) in enumerate(layers):
        kinds[attention.window, _shape(spec) if spec.per_head else spec.block_size][_shape(spec)].append(index)
    split = []
    for by_shape in kinds.values():
        count = math.gcd(*map(len, by_shape.values()))
        split.append([[index for alike in by_shape.values() for index in alike[part::count]] for part in range(count)])
    return split


def _merged(groups: list[list[int]], count: int) -> list[list[int]]:
    runs = (groups[start : start + count] for start in range(0, len(groups), count))
    return [sorted(index for group in run for index in group) for run in runs]


def _waste(specs: Sequence[CacheSpec], packing: Packing) -> float:
    """The share of a page that the worst group leaves empty."""
    used = (
        repeat * sum(sum(tensor_bytes(specs[index]).values()) for index in group)
        for group, repeat in zip(packing.groups, packing.repeats, strict=True)
    )
    return 1 - min(used) / packing.page_bytes


def _pack_arena(specs: Sequence[CacheSpec], kinds: list[list[list[int]]]) -> Packing:
    options = []  # for each kind, (bytes, -repeat, merge)
    for kind in kinds:
        unit = sum(aligned(size) for index in kind[0] for size in tensor_bytes(specs[index]).values())
        merges = [1] if specs[0].per_head else [count for count in range(1, len(kind) + 1) if len(kind) % count == 0]
        options.append([(unit * merge * repeat, -repeat, merge) for merge in merges for repeat in _REPEATS])
    packings = []
    for size in {size for kind in options for size, _, _ in kind if size >= max(min(each)[0] for each in options)}:
        groups: list[list[int]] = []
        repeats: list[int] = []
        for kind, choices in zip(kinds, options, strict=True):
            _, repeat, merge = max(choice for choice in choices if choice[0] <= size)
            groups += _merged(kind, merge)
            repeats += [-repeat] * (len(kind) // merge)
        packings.append(Packing(groups, repeats, aligned(size, ALIGNMENT * max(repeats)), arena=True))
    # Repeats coarsen prefix hits and each group costs a plan a step, so they break ties.
    return min(packings, key=lambda p: (_waste(specs, p) // 0.01, max(p.repeats), len(p.groups), p.page_bytes))
