"""Element formats, known by name so that specs are plain JSON."""

import torch

from hal._core.errors import HalError
from hal._core.values import show

FLOATS = ("float32", "float16", "bfloat16")

# The magnitude at which each quantised format saturates.
QUANTISED_MAX = {
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
    "float8_e4m3fnuz": 240.0,
    "int8": 127.0,
    "int4": 7.0,
}

_BY_NAME = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_ALIASES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


def dtype_name(dtype: object) -> str:
    """The canonical name of a torch dtype, of one of its names or aliases, or of "int4"."""
    if isinstance(dtype, torch.dtype):
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, str):
        name = dtype.strip().lower().removeprefix("torch.")
        name = _ALIASES.get(name, name)
        if name == "int4":
            return name
        if name in _BY_NAME:
            return dtype_name(_BY_NAME[name])
    known = ", ".join((*FLOATS, *QUANTISED_MAX))
    raise HalError(f"Unknown dtype {show(dtype)}. Use a torch dtype or one of: {known}.")


def storage_dtype(name: str) -> torch.dtype:
    return torch.uint8 if name == "int4" else _BY_NAME[name]
