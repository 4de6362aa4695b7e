"""Decides which layers share a block table, so that all tables' pages are equally large and any can use any."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from hal._backend.backend import Backend
from hal._core.arithmetic import round_up
from hal._core.fields import attention_fields, scale_names
from hal._core.specs import CacheSpec

Place = tuple[CacheSpec, int]
"""A layer's block shape, and how many layers of that shape precede it among those that share its table.

Layers of different tables that have the same place are views of the same tensors.
"""

ALIGNMENT = 16
_SCALE_BYTES = 4
_REPEATS = (1, 2, 4)
_WORTH_AN_ARENA = 0.02
_CLOSE_FIT = 0.001


@dataclass(frozen=True)
class Packing:
    """How layers share pages.

    Attributes:
        tables: The layers that share each block table.
        repeats: For each table, how many blocks of each of its layers a page holds.
        arena: If it is set, the pool is one tensor of bytes, and layers are strided views of it. Otherwise each `Place`
            has its own tensors, and a page is one block of each.
    """

    tables: list[list[int]]
    repeats: list[int]
    page_bytes: int
    arena: bool = False


def tensor_bytes(spec: CacheSpec) -> dict[str, int]:
    """One block's bytes in each of the fields that attention reads."""
    entries = spec.block_size * (1 if spec.per_head else spec.num_kv_heads)
    return {field.name: entries * field.nbytes for field in attention_fields(spec)}


def layer_scale_bytes(spec: CacheSpec) -> int:
    return _SCALE_BYTES * len(scale_names(spec)) if spec.scale_kind == "layer" else 0


def places(specs: Sequence[CacheSpec]) -> list[Place]:
    """The place of each of the layers that share one table."""
    found, counts = [], Counter[CacheSpec]()
    for shape in map(_block_shape, specs):
        found.append((shape, counts[shape]))
        counts[shape] += 1
    return found


def pack(specs: Sequence[CacheSpec], kind_of: Sequence[Hashable], backend: Backend | None, state_bytes: int) -> Packing:
    """Chooses the packing that wastes least. Only layers of one kind share a table.

    An arena needs a backend that takes strided, standard tensors.
    """
    own_layout = backend is not None and backend.capabilities.own_layout
    may_share_bytes = backend is None or (backend.capabilities.strided and not own_layout)
    kinds = _finest_tables(specs, kind_of)
    most = 1 if specs[0].per_head else math.gcd(*map(len, kinds))
    # Each table needs its own plan, so prefer large tables, unless smaller pages fit a recurrent state more closely.
    candidates = (_pack_places(specs, kinds, merge, backend) for merge in range(most, 0, -1) if most % merge == 0)
    fitting = (each for each in candidates if -state_bytes % each.page_bytes <= state_bytes * _CLOSE_FIT)
    plain = next(fitting, None) or _pack_places(specs, kinds, most, backend)
    waste = _waste(specs, plain)
    if may_share_bytes and waste > _WORTH_AN_ARENA:
        arena = _pack_arena(specs, kinds)
        if _waste(specs, arena) < waste:
            return arena
    return plain


def _block_shape(spec: CacheSpec) -> CacheSpec:
    return dataclasses.replace(spec, num_kv_heads=1) if spec.per_head else spec


def _finest_tables(specs: Sequence[CacheSpec], kind_of: Sequence[Hashable]) -> list[list[list[int]]]:
    """Sorts the layers into kinds that could share a block table, and gives each kind as many tables as it can.

    All tables of a kind have equally many layers of each block shape. The result is indexed by kind and then by table.
    """
    kinds: dict[object, dict[CacheSpec, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, spec in enumerate(specs):
        kind = kind_of[index], _block_shape(spec) if spec.per_head else spec.block_size
        kinds[kind][_block_shape(spec)].append(index)
    split = []
    for by_shape in kinds.values():
        count = math.gcd(*map(len, by_shape.values()))
        split.append([[index for alike in by_shape.values() for index in alike[part::count]] for part in range(count)])
    return split


def _merged(tables: list[list[int]], count: int) -> list[list[int]]:
    runs = (tables[start : start + count] for start in range(0, len(tables), count))
    return [sorted(index for table in run for index in table) for run in runs]


def _waste(specs: Sequence[CacheSpec], packing: Packing) -> float:
    """The share of a page that the worst table leaves empty."""
    used = (
        repeat * sum(sum(tensor_bytes(specs[index]).values()) for index in table)
        for table, repeat in zip(packing.tables, packing.repeats, strict=True)
    )
    return 1 - min(used) / packing.page_bytes


def _pack_places(
    specs: Sequence[CacheSpec], kinds: list[list[list[int]]], merge: int, backend: Backend | None
) -> Packing:
    tables = [table for kind in kinds for table in _merged(kind, merge)]
    shared = {place for table in tables for place in places([specs[index] for index in table])}
    return Packing(tables, [1] * len(tables), sum(_block_bytes(shape, backend) for shape, _ in shared))


def _block_bytes(spec: CacheSpec, backend: Backend | None) -> int:
    """One block's bytes as the backend stores it, since a layout of its own may pad the rows."""
    sizes = tensor_bytes(spec)
    if backend is not None and backend.capabilities.own_layout:
        shapes = dict(zip(("key", "value"), backend.get_kv_cache_shape(spec, 1), strict=True))
        rows = (field for field in attention_fields(spec) if field.name in shapes)
        sizes |= {field.name: math.prod(shapes[field.name]) * field.dtype.itemsize for field in rows}
    return sum(sizes.values())


def _pack_arena(specs: Sequence[CacheSpec], kinds: list[list[list[int]]]) -> Packing:
    options = []  # for each kind, (bytes, -repeat, merge)
    for kind in kinds:
        unit = sum(round_up(size, ALIGNMENT) for index in kind[0] for size in tensor_bytes(specs[index]).values())
        merges = [1] if specs[0].per_head else [count for count in range(1, len(kind) + 1) if len(kind) % count == 0]
        options.append([(unit * merge * repeat, -repeat, merge) for merge in merges for repeat in _REPEATS])
    packings, least = [], max(min(each)[0] for each in options)
    for size in sorted({size for kind in options for size, _, _ in kind if size >= least})[:128]:  # to stay linear
        tables: list[list[int]] = []
        repeats: list[int] = []
        for kind, choices in zip(kinds, options, strict=True):
            _, repeat, merge = max(choice for choice in choices if choice[0] <= size)
            tables += _merged(kind, merge)
            repeats += [-repeat] * (len(kind) // merge)
        packings.append(Packing(tables, repeats, round_up(size, ALIGNMENT * max(repeats)), arena=True))
    # Where the waste is about equal, prefer fewer repeats, which give finer prefix hits, and then fewer plans.
    return min(packings, key=lambda p: (_waste(specs, p) // 0.01, max(p.repeats), len(p.tables), p.page_bytes))
