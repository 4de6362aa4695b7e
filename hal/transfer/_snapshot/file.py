"""The snapshot file, as this package's docstring defines it."""

import hashlib
import json
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import safetensors.torch
import torch

from hal._core import files, values
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.memory import allocating
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.packed import CPU, Rows, as_bytes, new_bytes

_FORMAT = "kv-hal-snapshot"
_NEWEST_VERSION = 4
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_DTYPE_CODES = {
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


def save(path: str | os.PathLike[str], manifest: Manifest, rows: list[Rows]) -> None:
    target = _path(path)
    text, tensors = json.dumps(manifest.to_object(), separators=(",", ":")), _named(manifest, rows)
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPE_CODES:
            raise UnsupportedError(f"A file cannot hold {name}, which is {tensor.dtype}. Declare the field as uint8.")
    metadata = {"format": _FORMAT, "format_version": str(manifest.version), "manifest": text}
    try:
        with files.saving(os.path.realpath(target)) as file:
            _write(file, tensors, metadata | {"checksum": _sum(text, tensors)})
    except (OSError, ValueError) as error:
        raise HalError(f"Cannot write {target} ({_cause(error)}). Check its folder and the free space.") from None


def _write(file: BinaryIO, tensors: Rows, metadata: dict[str, str]) -> None:
    """The library would either copy all the tensors, or save through temporary files of its own."""
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # which keeps each aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in widest_first:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": (start, end)}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(f"its description takes {len(text):,} bytes, and the format allows {_LONGEST_HEADER:,}")
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(as_bytes(tensor).numpy().data for _, tensor in widest_first)


class _Header(msgspec.Struct):
    """The library gives the metadata only of a file that it maps, and one that shrank meanwhile would be fatal."""

    metadata: dict[str, str] = msgspec.field(name="__metadata__", default_factory=dict)


def load(path: str | os.PathLike[str]) -> tuple[Manifest, list[Rows]]:
    source = _path(path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):
            raise OSError("it is not a plain file")
        file = source.open("rb")
    except (OSError, ValueError) as error:
        raise HalError(f"Cannot read {source} ({_cause(error)}). Pass the path of a saved snapshot.") from None
    try:
        with file, allocating("loading a snapshot"), CPU:
            return _read(source, file)
    except OSError as error:
        raise HalError(f"Cannot read {source} ({error}). Check its disk.") from None
    except (ValueError, KeyError, RuntimeError, msgspec.DecodeError, safetensors.SafetensorError) as error:
        raise HalError(
            f"{source} is truncated, damaged or no snapshot ({_cause(error)}). Copy or export it again."
        ) from None


def _check_format(source: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != _FORMAT:
        raise HalError(f"{source} is a safetensors file, but not a kv-hal snapshot. Pass what Snapshot.save wrote.")
    version = metadata.get("format_version", "")
    if version.isdecimal() and int(version) > _NEWEST_VERSION:
        raise UnsupportedError(
            f"{source} has format version {values.show(int(version))}, which is newer than this release's "
            f"{_NEWEST_VERSION}. Upgrade kv-hal to open it."
        )


def _read(source: Path, file: BinaryIO) -> tuple[Manifest, list[Rows]]:
    size, header_bytes = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    metadata = msgspec.json.decode(file.read(min(header_bytes, size, _LONGEST_HEADER)), type=_Header).metadata
    _check_format(source, metadata)
    text, version = metadata.get("manifest", ""), metadata.get("format_version")
    try:
        manifest = Manifest.from_object(json.loads(text))
    except HalError as error:
        raise _damaged(source, str(error)) from None
    if version != str(manifest.version):
        raise _damaged(source, f"Its format version is {values.show(version)}.")
    groups = list(zip(_prefixes(manifest), manifest.tensor_counts(), strict=True))
    if size != (stated := 8 + header_bytes + sum(x.nbytes * count for _, own in groups for x, count in own.items())):
        raise ValueError(f"it has {size:,} bytes, and its header gives {stated:,}")
    file.seek(0)
    data = file.read(size)
    new_bytes(size, CPU)  # only to see that there is room, as the library panics if it cannot copy the tensors
    tensors = safetensors.torch.load(data)
    claimed = {f"{prefix}.{x.name}": (x.dtype, (count, *x.shape)) for prefix, own in groups for x, count in own.items()}
    found = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    for name in claimed | found:
        if claimed.get(name) != found.get(name):
            raise _damaged(source, f"Its manifest gives {name!r} as {claimed.get(name)}, but it is {found.get(name)}.")
    rows = [{x.name: tensors[f"{prefix}.{x.name}"] for x in own} for prefix, own in groups]
    if _sum(text, _named(manifest, rows)) != metadata.get("checksum"):
        raise _damaged(source, "Its checksum does not match its contents.")
    return manifest, rows


def _prefixes(manifest: Manifest) -> list[str]:
    groups = {"layers": manifest.layers, "states": manifest.states}
    return [f"{kind}.{index}" for kind, group in groups.items() for index in range(len(group))]


def _named(manifest: Manifest, rows: list[Rows]) -> Rows:
    groups = zip(_prefixes(manifest), rows, strict=True)
    return {f"{prefix}.{name}": tensor for prefix, group in groups for name, tensor in group.items()}


def _sum(manifest: str, tensors: Rows) -> str:
    digest = hashlib.sha256(manifest.encode())
    for tensor in tensors.values():
        digest.update(as_bytes(tensor).numpy().data)
    return f"sha256:{digest.hexdigest()}"


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise HalError(f"path must be a str or a Path, not {values.show(path)}.")
    return Path(os.fsdecode(path))


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or summarise(error)


def _damaged(source: Path, reason: str) -> HalError:
    return HalError(f"{source} is damaged. {reason} Copy or export it again.")
