"""The snapshot file, as docs/transfer.md defines it. Every version ever written must stay readable."""

import hashlib
import json
import os
import stat
from pathlib import Path

import msgspec

from hal._core import files, values
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.memory import allocating
from hal.transfer import _safetensors
from hal.transfer._manifest import Manifest
from hal.transfer._rows import Rows, allocate

_FORMAT = "kv-hal-snapshot"
_NEWEST_VERSION = 3


def save(path: str | os.PathLike[str], manifest: Manifest, rows: list[Rows]) -> None:
    target = _path(path)
    text, tensors = json.dumps(manifest.to_object(), separators=(",", ":")), _named(manifest, rows)
    for name, tensor in tensors.items():
        if tensor.dtype not in _safetensors.DTYPE_CODES:
            raise UnsupportedError(f"A file cannot hold {name}, which is {tensor.dtype}. Declare the field as uint8.")
    metadata = {"format": _FORMAT, "format_version": str(manifest.version), "manifest": text}
    try:
        with files.saving(os.path.realpath(target)) as file:
            _safetensors.write(file, tensors, metadata | {"checksum": _sum(text, tensors)})
    except (OSError, ValueError) as error:
        raise HalError(f"Cannot write {target} ({_cause(error)}). Check its folder and the free space.") from None


def load(path: str | os.PathLike[str]) -> tuple[Manifest, list[Rows]]:
    source = _path(path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):
            raise OSError("it is not a plain file")
        file = source.open("rb")
    except (OSError, ValueError) as error:
        raise HalError(f"Cannot read {source} ({_cause(error)}). Pass the path of a saved snapshot.") from None
    try:
        with file, allocating("loading a snapshot"):
            reader = _safetensors.Reader(file)
            _check_format(source, reader.metadata)
            return _read(source, reader)
    except (OSError, ValueError, RuntimeError, msgspec.ValidationError) as error:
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


def _read(source: Path, reader: _safetensors.Reader) -> tuple[Manifest, list[Rows]]:
    text, version = reader.metadata.get("manifest", ""), reader.metadata.get("format_version")
    try:
        manifest = Manifest.from_object(json.loads(text))
    except HalError as error:
        raise _damaged(source, str(error)) from None
    if version != str(manifest.version):
        raise _damaged(source, f"Its format version is {values.show(version)}.")
    # The table has been held to the file's size, so a manifest that agrees with it is safe to allocate.
    groups = manifest.tensor_counts()
    claimed = {
        f"{prefix}.{x.name}": (_safetensors.DTYPE_CODES.get(x.dtype), [count, *x.shape], count * x.nbytes)
        for prefix, counts in zip(_prefixes(manifest), groups, strict=True)
        for x, count in counts.items()
    }
    found = {name: (x.dtype, x.shape, x.data_offsets[1] - x.data_offsets[0]) for name, x in reader.table.items()}
    for name in claimed | found:
        if claimed.get(name) != found.get(name):
            raise _damaged(source, f"Its manifest gives {name!r} as {claimed.get(name)}, but it is {found.get(name)}.")
    rows = allocate(groups)
    tensors = _named(manifest, rows)
    for name, tensor in tensors.items():
        reader.read_into(name, tensor)
    if _sum(text, tensors) != reader.metadata.get("checksum"):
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
        digest.update(_safetensors.raw_bytes(tensor))
    return f"sha256:{digest.hexdigest()}"


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise HalError(f"path must be a str or a Path, not {values.show(path)}.")
    return Path(os.fsdecode(path))


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or summarise(error)


def _damaged(source: Path, reason: str) -> HalError:
    return HalError(f"{source} is damaged. {reason} Copy or export it again.")
