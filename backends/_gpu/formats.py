"""A `hal.Format` as compile-time constants, from which the kernels' one reader and one writer are specialised."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

import hal


@dataclass(frozen=True)
class Numbers:
    """How one number is stored: as an integer, as a float of 16 bits or more, or as a smaller float."""

    name: str
    bits: int
    largest: float
    integer: bool = False
    mantissa: int = 0
    """A float's stored bits of mantissa. With none, it is a power of two, and has no sign."""
    bias: int = 0
    """The bias of a small float's exponent."""
    nan: int = 0
    """A small float's code for NaN, or 0 if it has none."""

    @classmethod
    def of(cls, stored: hal.Format) -> "Numbers":
        if stored.integer:
            return cls(stored.name, stored.bits, stored.largest, integer=True)
        if stored.bits > 8:
            limits = torch.finfo(stored.dtype)
            return cls(stored.name, stored.bits, limits.max, mantissa=-int(math.log2(limits.eps)))
        # A small float's fields show in what its codes stand for.
        codes = torch.arange(1 << stored.bits, dtype=torch.uint8, device="cpu")[:, None]
        numbers = stored.decode(codes, 8 // stored.bits)[:, 0].tolist()
        one, two = numbers.index(1.0), numbers.index(2.0)
        nans = [code for code, number in enumerate(numbers) if math.isnan(number)]
        mantissa, nan = (two - one).bit_length() - 1, max((code for code in nans if code < 128), default=sum(nans))
        return cls(stored.name, stored.bits, stored.largest, mantissa=mantissa, bias=one >> mantissa, nan=nan)


@dataclass(frozen=True)
class Fit:
    """A group's scale is its largest magnitude over `divisor`, kept from `least` to `most`, and then rounded."""

    divisor: float
    least: float
    most: float
    rounding: int
    """1 is up to a power of two, -1 is down to one, and 0 is to the nearest that the scale's format has."""

    @classmethod
    def of(cls, rule: Callable[[torch.Tensor], torch.Tensor], largest: float) -> "Fit":
        """Reads these off a format's rule. A kernel's proof fails if the rule is of another kind."""
        probes = torch.tensor([0, math.inf, 1, 1.25 * largest], dtype=torch.float32, device="cpu")
        least, most, of_one, between = rule(probes).tolist()
        rounding = 0 if math.log2(between) % 1 else 1 if between > 1.25 else -1
        return cls(
            1 / of_one if rounding < 0 else largest if rounding else 1.25 * largest / between, least, most, rounding
        )


@dataclass(frozen=True)
class Run:
    """Columns [start, end) of a row. No tile straddles two runs, because `start` is a multiple of any tile's width."""

    numbers: Numbers
    start: int
    end: int
    offset: int = 0
    """Where its numbers begin in the row, in bytes."""
    group: int = 0
    """How many numbers share a scale, or 0 if the row holds none for them."""
    scale: Numbers | None = None
    scales_offset: int = 0
    fits: tuple[Fit, ...] = ()
    """A group takes the scale that gives it the least squared error, and of equal ones the first."""


@dataclass(frozen=True)
class Rows:
    """A cache's keys, or its values."""

    runs: tuple[Run, ...]
    dim: int
    scales: str
    """One of "none", "token", or "fixed" for those of a whole layer or head."""
    largest: float
    """The magnitude that a "token" scale gives a row's largest number."""
    fitted: bool
    """Its "token" scales follow clause 5.7 of the contract."""
    turned: tuple[tuple[int, int], ...]
    """The columns [start, end) that are rotated together."""
    alignment: int = 16
    """The bytes on which each row starts. Triton finds out for itself only whether that is 16."""

    @classmethod
    def of(cls, spec: hal.CacheSpec, side: str) -> "Rows":
        """MLA's values are the leading columns of its keys."""
        tensor = side if side in spec.formats else "key"
        stored, dim = spec.formats[tensor], spec.width(side)
        scales = "none" if not stored.scales else "token" if spec.scale_kind == "token" else "fixed"
        edges = sorted({0, spec.latent_dim or dim, dim}) if spec.rotate else []
        fitted = spec.rotate and scales == "token" and stored.fit_rotated is not None
        runs = tuple(
            replace(run, end=min(run.end, dim))
            for run in _runs(stored, spec.width(tensor), spec.rotate)
            if run.start < dim
        )
        return cls(runs, dim, scales, stored.largest, fitted, tuple(itertools.pairwise(edges)))

    @property
    def fits_float16(self) -> bool:
        """Whether its numbers, times their groups' scales, are within float16's range."""
        return all(run.numbers.largest * (run.scale.largest if run.scale else 1) <= 65504 for run in self.runs)

    @property
    def fits_bfloat16(self) -> bool:
        """Whether bfloat16 holds them exactly."""
        return all(run.numbers.mantissa + (run.scale.mantissa if run.scale else 0) <= 7 for run in self.runs)


@functools.lru_cache(maxsize=256)
def _runs(stored: hal.Format, width: int, rotated: bool) -> tuple[Run, ...]:
    if not stored.parts:
        return (Run(Numbers.of(stored), 0, width),)
    runs, start, offset = [], 0, 0
    for part in stored.parts:
        count = part.width or width - sum(each.width for each in stored.parts)
        run = Run(Numbers.of(part.numbers), start, start + count, offset)
        if part.scale and part.fit:
            rules = (part.fit, part.refit) if rotated and part.refit else (part.fit,)
            fits, scales_offset = (
                tuple(Fit.of(rule, run.numbers.largest) for rule in rules),
                offset + part.numbers.row_bytes(count),
            )
            run = replace(run, group=part.group, scale=Numbers.of(part.scale), scales_offset=scales_offset, fits=fits)
        runs.append(run)
        start, offset = start + count, offset + part.nbytes(count)
    return tuple(runs)


@dataclass(frozen=True)
class Casts:
    """How stored numbers become the operands of a dot product."""

    dtype: str
    fp8: tuple[str, ...] = ()
    """The formats that the chip converts. Any other is decoded with integer arithmetic."""
    truncate: bool = False
    """Numbers that bfloat16 holds exactly become that by dropping bits that are zero, and not by rounding."""
