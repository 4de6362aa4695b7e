"""The safetensors container, through plain reads and writes of an open file.

The library maps a file, so that overwriting it kills the reader, and it saves through temporary files of its own.
"""

import json
import os
from typing import Annotated, Any, BinaryIO

import msgspec
import torch

_LONGEST_HEADER = 100_000_000  # the format's own limit
_ALIGNMENT = 8
DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

_Offset = Annotated[int, msgspec.Meta(ge=0)]


class Stored(msgspec.Struct, forbid_unknown_fields=True):
    """Where a tensor lies, counted from the end of the header."""

    dtype: str
    shape: list[_Offset]
    data_offsets: tuple[_Offset, _Offset]


def write(file: BinaryIO, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    """The tensors are contiguous and on the host."""
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # which keeps each aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, tensor in widest_first:
        header[name] = Stored(DTYPE_CODES[tensor.dtype], list(tensor.shape), (start, start + tensor.nbytes))
        start += tensor.nbytes
    text = msgspec.json.encode(header)
    if len(text) > _LONGEST_HEADER - _ALIGNMENT:
        raise ValueError(f"its description takes {len(text):,} bytes, and the format allows {_LONGEST_HEADER:,}")
    text += b" " * (-len(text) % _ALIGNMENT)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in widest_first:
        file.write(raw_bytes(tensor))


class Reader:
    """Raises ValueError for what is no whole safetensors file. `table` has been held to the file's size."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, size = file, os.fstat(file.fileno()).st_size
        header_bytes = int.from_bytes(file.read(8), "little")
        self._data_start = 8 + header_bytes
        if header_bytes > _LONGEST_HEADER or self._data_start > size:
            raise ValueError("its header does not fit in it")
        header = msgspec.convert(json.loads(file.read(header_bytes)), dict[str, Any])
        self.metadata = msgspec.convert(header.pop("__metadata__", None) or {}, dict[str, str])
        self.table = msgspec.convert(header, dict[str, Stored])
        end = 0
        for start, stop in sorted(stored.data_offsets for stored in self.table.values()):
            if start != end or stop < start:
                raise ValueError("its tensors do not follow one another")
            end = stop
        if self._data_start + end != size:
            raise ValueError(f"it has {size:,} bytes, but its header describes {self._data_start + end:,}")

    def read_into(self, name: str, tensor: torch.Tensor) -> None:
        self._file.seek(self._data_start + self.table[name].data_offsets[0])
        if self._file.readinto(raw_bytes(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
            raise ValueError("it shrank while it was being read")


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor on the host."""
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
