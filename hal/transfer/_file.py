"""The snapshot file, as docs/transfer.md defines it. Every version ever written must stay readable."""

import contextlib
import hashlib
import json
import os
import secrets
import stat
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from hal._core import values
from hal._core.errors import HalError, UnsupportedError, summarise
from hal.transfer._manifest import Manifest
from hal.transfer._rows import Rows, allocate

_FORMAT = "kv-hal-snapshot"
_VERSION = 1
_DTYPE_CODES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.uint8: "U8",
    torch.int32: "I32",
}


def save(path: str | os.PathLike[str], manifest: Manifest, rows: list[Rows]) -> None:
    target = _path(path)
    text, tensors = json.dumps(manifest.to_object(), separators=(",", ":")), _named(rows)
    metadata = {"format": _FORMAT, "format_version": str(_VERSION), "manifest": text, "checksum": _sum(text, tensors)}
    try:
        _write(Path(os.path.realpath(target)), tensors, metadata)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise HalError(f"Cannot write {target} ({_cause(error)}). Check its folder and the free space.") from None


def _write(target: Path, tensors: Rows, metadata: dict[str, str]) -> None:
    if target.exists() and not target.is_file():
        raise OSError("it is not a plain file")
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        draft.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        safetensors.torch.save_file(tensors, draft, metadata)
        _flush(draft)
        draft.chmod(mode)  # safetensors may replace the draft with a private file of its own
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can flush a folder
        _flush(target.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load(path: str | os.PathLike[str]) -> tuple[Manifest, list[Rows]]:
    source = _path(path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):
            raise OSError("it is not a plain file")
        source.open("rb").close()  # safetensors reports a file that it may not read as missing
    except (OSError, ValueError) as error:
        raise HalError(f"Cannot read {source} ({_cause(error)}). Pass the path of a saved snapshot.") from None
    try:
        with safetensors.safe_open(source, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(source, metadata)
            return _read(source, file, metadata)
    except (OSError, ValueError, RuntimeError, MemoryError, safetensors.SafetensorError) as error:
        raise HalError(
            f"{source} is truncated, damaged or no snapshot ({_cause(error)}). Copy or export it again."
        ) from None


def _check_format(source: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != _FORMAT:
        raise HalError(f"{source} is a safetensors file, but not a kv-hal snapshot. Pass what Snapshot.save wrote.")
    version = metadata.get("format_version", "")
    if version.isdecimal() and int(version) > _VERSION:
        raise UnsupportedError(
            f"{source} has format version {values.show(int(version))}, which is newer than this release's "
            f"{_VERSION}. Upgrade kv-hal to open it."
        )
    if version != str(_VERSION):
        raise _damaged(source, f"Its format version is {values.show(version)}.")


def _read(source: Path, file: Any, metadata: dict[str, str]) -> tuple[Manifest, list[Rows]]:
    text = metadata.get("manifest", "")
    try:
        manifest = Manifest.from_object(json.loads(text))
    except HalError as error:
        raise _damaged(source, str(error)) from None
    # safetensors has held its own table to the file's size, so a manifest that agrees with it is safe to allocate.
    claimed = {
        f"layers.{index}.{name}": (_DTYPE_CODES[column.dtype], [layer._starts[-1], *column.shape])
        for index, layer in enumerate(manifest.layers)
        for name, column in layer._columns.items()
    }
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    found = {name: (held.get_dtype(), held.get_shape()) for name, held in slices.items()}
    for name in claimed | found:
        if claimed.get(name) != found.get(name):
            raise _damaged(source, f"Its manifest gives {name} as {claimed.get(name)}, but it is {found.get(name)}.")
    rows = allocate([(layer._columns, layer._starts[-1]) for layer in manifest.layers])
    tensors = _named(rows)
    for name, tensor in tensors.items():
        if tensor.numel():
            tensor.copy_(file.get_tensor(name))  # a copy, as the mapped file could change after the check
    if _sum(text, tensors) != metadata.get("checksum"):
        raise _damaged(source, "Its checksum does not match its contents.")
    return manifest, rows


def _named(rows: list[Rows]) -> Rows:
    return {f"layers.{index}.{name}": tensor for index, layer in enumerate(rows) for name, tensor in layer.items()}


def _sum(manifest: str, tensors: Rows) -> str:
    digest = hashlib.sha256(manifest.encode())
    for tensor in tensors.values():
        if tensor.numel():
            digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise HalError(f"path must be a str or a Path, not {values.show(path)}.")
    return Path(os.fsdecode(path))


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or summarise(error)


def _damaged(source: Path, reason: str) -> HalError:
    return HalError(f"{source} is damaged. {reason} Copy or export it again.")
