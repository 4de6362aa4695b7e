"""The number formats, worked out from their bit fields, so that no backend's conversion is trusted."""

import functools
import math
from typing import NamedTuple

import torch

FLOATS = ("float32", "float16", "bfloat16")
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "float8_e4m3fnuz": 240.0, "int8": 127.0, "int4": 7.0}
QUANTISED = tuple(LARGEST)
"""The formats with one scale for a row. `LARGEST` has every format that takes the scales of clause 5.1."""
LARGEST["nvfp4"] = 6 * 448.0


class Grouping(NamedTuple):
    numbers: str
    size: int


GROUPED = {
    "nvfp4": Grouping("e2m1", 16),
    "mxfp4": Grouping("e2m1", 32),
    "fp8_ds_mla": Grouping("float8_e4m3fn", 128),
}
FOUR_BIT_FLOATS = ("nvfp4", "mxfp4")
LATENT, ROPE = 512, 64
"""The widths of fp8_ds_mla."""

# Mantissa bits and exponent bias.
_FP8 = {"float8_e4m3fn": (3, 7), "float8_e5m2": (2, 15), "float8_e4m3fnuz": (3, 8)}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = torch.uint8 if name == "int4" or name in GROUPED else getattr(torch, name)
    return dtype


def row_length(name: str, width: int) -> int:
    """The last axis of a tensor whose rows have `width` numbers."""
    if name in FOUR_BIT_FLOATS:
        return width // 2 + width // GROUPED[name].size
    return 656 if name == "fp8_ds_mla" else width // 2 if name == "int4" else width


def largest(name: str) -> float:
    """The largest magnitude that a format holds, before the scale of clause 5.1."""
    unscaled = {"e2m1": 6.0, "mxfp4": 6 * 2.0**125, "fp8_ds_mla": 448 * 2.0**119}
    return (LARGEST | unscaled).get(name) or torch.finfo(torch_dtype(name)).max


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every device can index and compare."""
    return tensor.detach().view(_SAME_WIDTH[tensor.element_size()])


def _fp8_number(name: str, byte: int) -> float:
    width, bias = _FP8[name]
    sign, exponent, mantissa = -1.0 if byte & 0x80 else 1.0, (byte & 0x7F) >> width, byte & ((1 << width) - 1)
    if name == "float8_e5m2" and exponent == 31:
        return math.nan if mantissa else sign * math.inf
    if (name == "float8_e4m3fn" and byte & 0x7F == 0x7F) or (name == "float8_e4m3fnuz" and byte == 0x80):
        return math.nan
    return sign * math.ldexp(mantissa + (1 << width if exponent else 0), max(exponent, 1) - bias - width)


def _e2m1_number(code: int) -> float:
    exponent, mantissa = code >> 1 & 3, code & 1
    return (-1.0 if code & 8 else 1.0) * math.ldexp(mantissa + 2 * bool(exponent), max(exponent, 1) - 2)


@functools.cache
def numbers_by_byte(name: str) -> torch.Tensor:
    """float64 [256, elements in a byte]."""
    if name in _FP8:
        rows = [[_fp8_number(name, byte)] for byte in range(256)]
    elif name == "e2m1":
        rows = [[_e2m1_number(byte & 15), _e2m1_number(byte >> 4)] for byte in range(256)]
    elif name == "e8m0":
        rows = [[2.0 ** (byte - 127) if byte < 255 else math.nan] for byte in range(256)]
    elif name == "int8":
        rows = [[(byte ^ 128) - 128] for byte in range(256)]
    else:
        rows = [[((byte & 15) ^ 8) - 8, ((byte >> 4) ^ 8) - 8] for byte in range(256)]
    return torch.tensor(rows, dtype=torch.float64)


def decode(name: str, stored: torch.Tensor) -> torch.Tensor:
    """float64 [..., dim] from the `bits` of stored rows, before the scale of clause 5.1."""
    if name in GROUPED:
        numbers, scales, rest = unpacked(name, stored)
        return torch.cat([(numbers * scales).flatten(-2), rest], -1)
    if name in FLOATS:
        return stored.view(torch_dtype(name)).double()
    return numbers_by_byte(name)[stored.long()].flatten(-2)


def unpacked(name: str, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Grouped rows as float64 numbers [..., groups, size], scales [..., groups, 1], and the columns in no group."""
    size = GROUPED[name].size
    if name == "fp8_ds_mla":
        numbers, scales, rest = stored.contiguous().split([LATENT, 16, 2 * ROPE], -1)
        scales, rest = decode("float32", scales), decode("bfloat16", rest)
    else:
        groups = stored.shape[-1] // (size // 2 + 1)
        numbers, scales, rest = stored.split([groups * size // 2, groups, 0], -1)
        scales = decode("e8m0" if name == "mxfp4" else "float8_e4m3fn", scales)
    return decode(GROUPED[name].numbers, numbers).unflatten(-1, (-1, size)), scales[..., None], rest.double()


def in_groups(name: str, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows [..., dim] as [..., groups, size], and the columns in no group."""
    end = LATENT if name == "fp8_ds_mla" else rows.shape[-1]
    return rows[..., :end].unflatten(-1, (-1, GROUPED[name].size)), rows[..., end:]


def group_scale(name: str, most: torch.Tensor, top: int = 6) -> torch.Tensor:
    """The scale that `write` gives to groups whose largest magnitudes are `most`, in float64."""
    if name == "nvfp4":
        return nearest("float8_e4m3fn", (most / top).clamp(min=2.0**-9))
    if name == "mxfp4":
        return 2 ** (most.clamp(2.0**-125, 2.0**127).frexp().exponent.double() - 3)
    mantissa, exponent = (most / 448).clamp(1e-4, 2.0**119).frexp()
    return 2 ** (exponent.double() - (mantissa == 0.5).double())


def _encode_groups(name: str, rows: torch.Tensor) -> torch.Tensor:
    groups, rest = in_groups(name, rows)
    most = groups.abs().amax(-1, keepdim=True).double()
    if name == "fp8_ds_mla":  # SGLang's scales, which are not powers of two
        scales = (most / 448).clamp(min=1e-30).float()
        parts = encode("float8_e4m3fn", groups / scales).flatten(-2), scales[..., 0], rest.bfloat16()
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
    scales = group_scale(name, most)
    steps = (_nearest_index("e2m1", groups / scales) - 7).flatten(-2)
    codes = steps.abs() + 8 * (steps < 0)
    scale_bytes = encode("float8_e4m3fn", scales) if name == "nvfp4" else scales.log2().round() + 127
    return torch.cat([(codes[..., 0::2] | codes[..., 1::2] << 4).byte(), scale_bytes[..., 0].byte()], -1)


def encode(name: str, numbers: torch.Tensor, all_levels: bool = False) -> torch.Tensor:
    """The `bits` of rows near `numbers` [..., dim]. It only makes inputs: checks go by `decode`.

    With `all_levels`, an integer format also uses its most negative number.
    """
    if name in GROUPED:
        return _encode_groups(name, numbers)
    if name in LARGEST:
        numbers = numbers.float().clamp(-LARGEST[name] - all_levels, LARGEST[name])
    if name not in ("int8", "int4"):
        return bits(numbers.to(torch_dtype(name)))
    whole = numbers.round().long()
    return (whole & 255 if name == "int8" else (whole[..., 0::2] & 15) | (whole[..., 1::2] & 15) << 4).to(torch.uint8)


@functools.cache
def grid(name: str) -> torch.Tensor:
    """Every number that a write may store in a quantised format, in rising order."""
    numbers = numbers_by_byte(name).flatten()
    points: torch.Tensor = numbers[numbers.abs() <= largest(name)].unique()
    return points


def spacing(name: str, numbers: torch.Tensor, scale: torch.Tensor | float = 1.0) -> torch.Tensor | float:
    """A little more than the gap between the format's numbers, times `scale`, around each of `numbers`."""
    if name in FLOATS:
        limits = torch.finfo(torch_dtype(name))
        return (numbers.abs() + limits.tiny) * limits.eps
    if name in GROUPED:  # in a row that may have any scales
        return numbers.abs().amax(-1, keepdim=True) * (0.35 if name in FOUR_BIT_FLOATS else 0.07) + scale * 2.0**-9
    if name == "e2m1":
        return numbers.abs() * 0.51 + scale * 0.51
    return scale * 1.01 if name.startswith("int") else numbers.abs() * 0.26 + scale * 2.0**-9


def nearest(name: str, numbers: torch.Tensor) -> torch.Tensor:
    """float64 `numbers`, rounded to the format and saturated."""
    if name in FLOATS:
        return numbers.clamp(-largest(name), largest(name)).to(torch_dtype(name)).double()
    return grid(name)[_nearest_index(name, numbers)]


def _nearest_index(name: str, numbers: torch.Tensor) -> torch.Tensor:
    points = grid(name)
    return torch.bucketize(numbers.contiguous(), (points[1:] + points[:-1]) / 2)
