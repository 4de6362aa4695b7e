"""Tile sizes: a chip's settings for common heads, and how they shrink for wider ones."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from hal_backends._gpu.formats import Casts
from hal_backends._gpu.layouts import CacheShape, Options

_LEAST = 16  # the smallest side of a matrix instruction


class Setting(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    """Pipeline stages. Loading a block id and then its keys needs 5 of them to fetch keys an iteration ahead."""


@dataclass(frozen=True, kw_only=True)
class Chip:
    """What the kernels need to know of an architecture."""

    shared_bytes: int
    """Shared memory that one program may take."""
    fp8: tuple[str, ...] = ()
    """The fp8 formats that it converts in hardware."""
    narrow: Setting
    """For decode, with 16-bit heads of up to 128."""
    wide: Setting
    """For prefill, with 16-bit heads of up to 128."""
    quantised: Setting
    """For prefill over a quantised cache, whose conversions and scales take registers."""
    large: Setting
    """For heads of up to 256."""
    latent: Setting
    """For MLA, with a latent part of up to 512."""
    few_registers: bool = False
    """It cannot hold queries wider than 128, nor afford a second loop for unmasked keys."""
    slow_bfloat16: bool = False
    """It rounds to bfloat16 in software."""
    options: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The vendor's own launch options for attention."""


@dataclass(frozen=True)
class Tile:
    """The shape of one program's work, as a kernel's compile-time constant."""

    rows: int
    keys: int
    warps: int
    stages: int
    main: int
    tail: int
    """Keys are taken as `main` columns and `tail` more, so that 80, 192 and 576 are not padded to a power of two."""
    values: int
    """The output columns of one program. A wider output is divided among several."""
    casts: Casts
    split_queries: bool = False
    """Queries have more bits than `casts.dtype`, so what rounding leaves of them gets a dot product too."""
    split_weights: bool = False
    """So do the weights."""
    streamed: bool = False
    """Queries are not held, but read again `main` columns at a time. It serves any width."""
    unmasked: bool = False
    """The keys that all rows see get a loop of their own."""
    crowded: bool = False
    """Registers are short, so addresses are computed again in each turn of the loop, and not held."""

    def frugal(self) -> "Tile":
        """The tile of the same rows that takes the least shared memory."""
        narrowed = replace(self, main=min(self.main, 64), tail=0, values=min(self.values, 128))
        return replace(narrowed, keys=_LEAST, stages=1, streamed=True, unmasked=False)


def power_of_two(size: int) -> int:
    """The smallest tile side that holds `size`."""
    return max(_LEAST, 1 << (size - 1).bit_length())


@functools.cache
def attention_tiles(chip: Chip, cache: CacheShape, options: Options) -> Mapping[tuple[bool, torch.dtype], Tile]:
    """The tile for each pair (wide, the queries' dtype), where wide means prefill."""
    return {
        (wide, dtype): _choose(chip, cache, options, dtype, wide=wide)
        for wide in (False, True)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    }


def scoring_tile(chip: Chip, cache: CacheShape, options: Options, dtype: torch.dtype) -> Tile:
    """The tile for scoring keys. Queries are read again for each tile of keys, so few are held at once."""
    tile = attention_tiles(chip, cache, replace(options, group=1, top_k=False))[False, dtype]
    tile = replace(tile, stages=min(tile.stages, 3))  # its inner loop reads no table
    return tile.frugal() if tile.main > 256 else tile  # a whole latent row of each query and key would spill


@functools.cache
def rating_tile(chip: Chip, cache: CacheShape, options: Options, dtype: torch.dtype) -> Tile:
    """The tile for `select`, whose rows are one query's heads. No step changes it, or with it a score's bits."""
    tile = attention_tiles(chip, cache, replace(options, mask=False, top_k=False))[False, dtype]
    if tile.main > 256 or tile.casts.dtype == "float32":  # held, such queries would spill
        return tile.frugal()
    return tile if options.group <= tile.rows else scoring_tile(chip, cache, options, dtype)


def _operand_dtype(cache: CacheShape, queries: torch.dtype) -> torch.dtype:
    """The dtype of the dot products' operands. It is the queries' own, if that has the range of the stored numbers."""
    sides = cache.keys, cache.values
    if any(run.numbers.bits > 16 for rows in sides for run in rows.runs):
        return torch.float32
    if queries != torch.float16 or all(rows.fits_float16 for rows in sides):
        return queries
    return torch.bfloat16 if all(rows.fits_bfloat16 for rows in sides) else torch.float32


def _choose(chip: Chip, cache: CacheShape, options: Options, queries: torch.dtype, *, wide: bool) -> Tile:
    dtype = _operand_dtype(cache, queries)
    single, casts = dtype == torch.float32, Casts(str(dtype).removeprefix("torch."), chip.fp8, chip.slow_bfloat16)
    split_weights = not single and dtype != queries  # float16's precision takes two bfloat16 terms
    split_queries = split_weights or (not single and bool(cache.keys.turned))
    token_scales = "token" in (cache.keys.scales, cache.values.scales)
    quantised = any(run.numbers.bits < 16 for run in cache.keys.runs + cache.values.runs)
    values = power_of_two(cache.values.dim)
    main = max(power_of_two(cache.keys.dim + 1) // 2, _LEAST, values if cache.mla else 0)
    tail = power_of_two(cache.keys.dim - main) if cache.keys.dim > main else 0
    width = max(main + tail, values)
    latent = cache.mla and values == main and 256 < width <= 576
    if width > 128:
        setting = chip.latent if latent else chip.large
        setting = setting._replace(keys=_LEAST) if quantised or split_queries else setting
        setting = setting._replace(rows=max(setting.rows // 2, _LEAST)) if split_queries else setting
    else:
        setting = chip.quantised if quantised else chip.wide
    rows = power_of_two(options.group)
    if not wide and rows <= setting.rows:
        setting = chip.narrow if width <= 128 and rows == _LEAST else setting._replace(rows=rows)
    crowded = latent and setting.rows >= 64
    unmasked = wide and width <= 256 and not token_scales and not chip.few_registers
    if options.top_k and latent and not crowded and cache.keys.runs[0].group:
        setting = setting._replace(rows=_LEAST)  # with the loads of groups' scales, more rows or stages would spill
    elif options.top_k and setting.stages > 2:
        setting = setting._replace(stages=setting.stages + setting.stages // 2)  # the index is a third dependent load
    if (options.mask and setting.rows >= 64) or (options.top_k and crowded):  # their loads take registers too
        setting = setting._replace(keys=max(setting.keys // 2, _LEAST))
    tile = Tile(*setting, main, tail, values, casts, split_queries, split_weights, unmasked=unmasked, crowded=crowded)
    if single:
        # Without matrix instructions for float32, large tiles only spill.
        tile = replace(tile, rows=min(tile.rows, 32), keys=32, warps=4, stages=1, unmasked=False)
    held = 128 if single or chip.few_registers else 576 if latent else 256
    if width * (1 + (split_queries and chip.few_registers)) > held:
        values = min(values, 128 if single or quantised else 256)
        return replace(tile.frugal(), keys=_LEAST if split_queries else 32, values=values)
    return tile
