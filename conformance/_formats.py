"""The number formats, worked out from their bit fields, so that no backend's conversion is trusted."""

import functools
import math

import torch

FLOATS = ("float32", "float16", "bfloat16")
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "float8_e4m3fnuz": 240.0, "int8": 127.0, "int4": 7.0}
QUANTISED = tuple(LARGEST)

# Mantissa bits and exponent bias.
_FP8 = {"float8_e4m3fn": (3, 7), "float8_e5m2": (2, 15), "float8_e4m3fnuz": (3, 8)}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = torch.uint8 if name == "int4" else getattr(torch, name)
    return dtype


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


@functools.cache
def numbers_by_byte(name: str) -> torch.Tensor:
    """float64 [256, elements in a byte]."""
    if name in _FP8:
        rows = [[_fp8_number(name, byte)] for byte in range(256)]
    elif name == "int8":
        rows = [[(byte ^ 128) - 128] for byte in range(256)]
    else:
        rows = [[((byte & 15) ^ 8) - 8, ((byte >> 4) ^ 8) - 8] for byte in range(256)]
    return torch.tensor(rows, dtype=torch.float64)


def decode(name: str, stored: torch.Tensor) -> torch.Tensor:
    """float64 [..., dim] from the `bits` of stored rows, before any scale."""
    if name in LARGEST:
        return numbers_by_byte(name)[stored.long()].flatten(-2)
    return stored.view(torch_dtype(name)).double()


def encode(name: str, numbers: torch.Tensor, all_levels: bool = False) -> torch.Tensor:
    """The `bits` of rows near `numbers` [..., dim]. It only makes inputs: checks go by `decode`.

    With `all_levels`, an integer format also uses its most negative number.
    """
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
    points: torch.Tensor = numbers[numbers.abs() <= LARGEST[name]].unique()
    return points


def spacing(name: str, numbers: torch.Tensor, scale: torch.Tensor | float = 1.0) -> torch.Tensor | float:
    """A little more than the gap between the format's numbers, times `scale`, around each of `numbers`."""
    if name in FLOATS:
        limits = torch.finfo(torch_dtype(name))
        return (numbers.abs() + limits.tiny) * limits.eps
    return scale * 1.01 if name.startswith("int") else numbers.abs() * 0.26 + scale * 2.0**-9


def nearest(name: str, numbers: torch.Tensor) -> torch.Tensor:
    """float64 `numbers`, rounded to the format and saturated."""
    if name in FLOATS:
        largest = torch.finfo(torch_dtype(name)).max
        return numbers.clamp(-largest, largest).to(torch_dtype(name)).double()
    points = grid(name)
    return points[torch.bucketize(numbers.contiguous(), (points[1:] + points[:-1]) / 2)]
