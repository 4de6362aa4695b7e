"""A vault in a folder, which several processes may share."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hal._core.arithmetic import round_up

_DISK_BLOCK = 4096
_LONGEST_MEMBER = 1 << 20
_KEPT_SHARE = 0.9  # trimming lists every file, so it makes room for many records at once


class FolderVault:
    """It keeps within `limit` bytes by deleting the records that were used longest ago, and no other file."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.description, self._limit = repr(str(folder)), limit
        self._root = folder.absolute() / "kv-hal-prefixes"

    def has(self, names: Sequence[str]) -> list[bool]:
        return [os.path.isfile(self._path(name)) for name in names]

    def read(self, names: Sequence[str], into: np.ndarray) -> list[int | None]:
        sizes: list[int | None] = []
        for name, row in zip(names, into, strict=True):
            try:
                with open(self._path(name), "rb") as file:
                    file.readinto(row.data)
                    sizes.append(os.fstat(file.fileno()).st_size)
            except FileNotFoundError:
                sizes.append(None)
        return sizes

    def write(self, names: Sequence[str], records: np.ndarray) -> None:
        for name, record in zip(names, records, strict=True):
            self._make_room(round_up(record.nbytes, _DISK_BLOCK))
            _replace(self._path(name), record.data)

    def touch(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # it is gone, or the folder is only ours to read
                _mark_used(self._path(name))

    def members(self, group: str, most: int) -> list[bytes]:
        texts = []
        for path in itertools.islice((self._root / "groups" / group).glob("*.json"), most):
            with path.open("rb") as file:
                texts.append(file.read(_LONGEST_MEMBER))
        return texts

    def join(self, group: str, text: bytes) -> None:
        path = self._root / "groups" / group / f"{hashlib.sha256(text).hexdigest()}.json"
        if not path.is_file() or path.read_bytes() != text:
            _replace(str(path), memoryview(text))

    def _path(self, name: str) -> str:
        return f"{self._root}/records/{name[:2]}/{name}"

    def _make_room(self, nbytes: int) -> None:
        """The bytes in use are counted in one file, under a lock. Trimming corrects that count."""
        if nbytes > self._limit:
            raise OSError(f"a record of {nbytes:,} bytes is larger than its limit of {self._limit:,}")
        self._root.mkdir(parents=True, exist_ok=True)
        with open(self._root / "usage", "a+b") as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            usage.seek(0)
            counted = usage.read(20)
            used = int(counted) if counted.isdigit() else self._trim(self._limit)
            if used + nbytes > self._limit:
                used = self._trim(int(self._limit * _KEPT_SHARE) - nbytes)
            usage.truncate(0)
            usage.write(b"%d" % (used + nbytes))

    def _trim(self, most: int) -> int:
        """Deletes the oldest records, and drafts that killed writers left, down to `most` bytes. Returns the rest."""
        files = []
        for path in self._root.glob("records/??/*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, round_up(status.st_size, _DISK_BLOCK), path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= most:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _replace(path: str, data: memoryview) -> None:
    draft = Path(f"{path}.{secrets.token_hex(8)}.partial")
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(data)
        _mark_used(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _mark_used(path: str | Path) -> None:
    now = time.time_ns()  # the file system's own clock is too coarse to order records
    os.utime(path, ns=(now, now))
