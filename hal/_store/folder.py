"""The storage backend in a folder, which several processes may share."""

import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import stat
import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from hal._core import files
from hal._core.arithmetic import round_up

_DISK_BLOCK = 4096
_LONGEST_MEMBER = 1 << 20
_KEPT_SHARE = 0.9  # trimming lists every file, so it makes room for many records at once
logger = logging.getLogger(__name__)


class FolderBackend:
    """It keeps within `limit` bytes by deleting the records that were used longest ago, and no other file."""

    def __init__(self, folder: str, limit: int) -> None:
        self.description, self._limit = repr(folder), limit
        self._folder = os.path.join(os.getcwd(), folder)
        self._root = os.path.join(self._folder, "kv-hal-prefixes")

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
        mode = self._make_root()
        for name, record in zip(names, records, strict=True):
            self._make_room(round_up(record.nbytes, _DISK_BLOCK), mode)
            self._replace(self._path(name), record.data, mode)

    def touch(self, names: Sequence[str]) -> None:
        for name in names:
            with files.best_effort("mark a record as used"):  # it is gone, or the folder is only ours to read
                _mark_used(self._path(name))

    def members(self, group: str, most: int) -> list[bytes]:
        if os.path.isdir(self._root):
            self._close_root()
        texts = []
        for entry in itertools.islice(files.named(f"{self._root}/groups/{group}", r"[0-9a-f]{64}\.json"), most):
            with open(entry, "rb") as file:
                texts.append(file.read(_LONGEST_MEMBER))
        return texts

    def join(self, group: str, text: bytes) -> None:
        path = f"{self._root}/groups/{group}/{hashlib.sha256(text).hexdigest()}.json"
        if os.path.isfile(path):
            with open(path, "rb") as file:
                if file.read(_LONGEST_MEMBER) == text:
                    return
        self._replace(path, memoryview(text), self._make_root())

    def _path(self, name: str) -> str:
        return f"{self._root}/records/{name[:2]}/{name}"

    def _make_root(self) -> int:
        """Returns the mode of the store's folders."""
        os.makedirs(self._folder, files.PRIVATE, exist_ok=True)
        if not os.path.isdir(self._root):
            files.make_folder(self._root, files.mode_within(self._folder))
        return self._close_root()

    def _close_root(self) -> int:
        """Everything lies under the root, so this also closes a store that was made open. Returns the folders' mode."""
        mode, found = files.mode_within(self._folder), stat.S_IMODE(os.stat(self._root).st_mode)
        if found & 0o077 & ~mode:
            with files.best_effort("close the store to other users"):
                os.chmod(self._root, found & (mode | ~0o077))
                logger.warning("The prefix store at %s was open to other users, and is now closed.", self.description)
        return mode

    def _replace(self, path: str, data: memoryview, mode: int) -> None:
        def make_folders() -> None:
            inner = os.path.dirname(path)
            for folder in (os.path.dirname(inner), inner):
                files.make_folder(folder, mode)

        with files.replacing(path, mode, f"{path}.", make_folders) as file:
            file.write(data)
            file.flush()
            _mark_used(file.name)

    def _make_room(self, nbytes: int, mode: int) -> None:
        """The bytes in use are counted in one file, under a lock. Trimming corrects that count."""
        if nbytes > self._limit:
            raise OSError(f"a record of {nbytes:,} bytes is larger than its limit of {self._limit:,}")
        with open(f"{self._root}/usage", "a+b", opener=partial(files.open_file, mode=mode)) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            usage.seek(0)
            counted = usage.read(20)
            used = int(counted) if counted.isdigit() else self._trim(self._limit)
            if used + nbytes > self._limit:
                used = self._trim(int(self._limit * _KEPT_SHARE) - nbytes)
            usage.truncate(0)
            usage.write(b"%d" % (used + nbytes))

    def _trim(self, most: int) -> int:
        """Deletes the oldest records and temporary files, down to `most` bytes. Returns the bytes that are left."""
        found = sorted(self._records())
        used = sum(size for _, size, _ in found)
        for _, size, path in found:
            if used <= most:
                break
            files.remove(path)
            used -= size
        return used

    def _records(self) -> Iterator[tuple[int, int, str]]:
        """The last use, the size and the path of each record and temporary file. No link is followed."""
        for records in files.named(self._root, "records", folders=True):
            for folder in files.named(records.path, "[0-9a-f]{2}", folders=True):
                for entry in files.named(folder.path, rf"{folder.name}[0-9a-f]{{62}}(\.{files.TEMPORARY})?"):
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        yield status.st_mtime_ns, round_up(status.st_size, _DISK_BLOCK), entry.path


def _mark_used(path: str) -> None:
    now = time.time_ns()  # the file system's own clock is too coarse to order records
    try:
        os.utime(path, ns=(now, now), follow_symlinks=False)
    except PermissionError:  # only the owner may choose the time
        os.utime(path, follow_symlinks=False)
