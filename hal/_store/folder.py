"""The storage backend in a folder, which several processes may share."""

import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from hal._core import files
from hal._core.arithmetic import round_up
from hal._store.catalog import DEFAULT_LIMIT, NAME, Item, Written, surplus

ROOT = "kv-hal-prefixes"
_DISK_BLOCK = 4096
_ENTRY_BYTES = 128  # a file's name in its folder
_FIXED_BYTES = 5 * _DISK_BLOCK  # the root, and the two folders and two files in it
_MEMBER = r"[0-9a-f]{64}\.json"
_OR_TEMPORARY = rf"(\.{files.TEMPORARY})?"
_LONGEST_MEMBER = 1 << 20
_KEPT_SHARE = 0.9  # trimming lists every file, so it makes room for many records at once
_locked: set[int] = set()
logger = logging.getLogger(__name__)


class FolderBackend:
    """It keeps within the store's limit by deleting the records that were used longest ago, and no other file.

    limit: becomes the store's at the first write, and again whenever the store has none.
    """

    def __init__(self, folder: str, limit: int | None) -> None:
        self.description, self._chosen, self._limit_is_set = repr(folder), limit, False
        self.folder = os.path.join(os.getcwd(), folder)
        self._root = os.path.join(self.folder, ROOT)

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

    def write(self, names: Sequence[str], parents: Sequence[str | None], records: np.ndarray) -> Written:
        mode, now, nbytes, new = self._make_root(), time.time_ns(), records[0].nbytes, dict[str, Item]()
        for name, parent in zip(names, parents, strict=True):
            with contextlib.suppress(FileNotFoundError):
                # It inherits its parent's last use, so that no write makes a tail outlast its start.
                used = new[parent].used if parent in new else os.stat(self._path(parent)).st_mtime_ns if parent else now
                new[name] = Item("record", name, used, nbytes, _cost(nbytes), self._path(name))
        folders = (self._folder_item(digits) for digits in {name[:2] for name in new})
        going = self._make_room([*new.values(), *(x for x in folders if not os.path.isdir(x.address))], mode)
        refused, kept = {item.name for item in going}, 0
        for name, parent, record in zip(names, parents, records, strict=True):
            if name in refused and parent is None and not kept:
                raise OSError(f"its limit has no room for a record of {nbytes:,} bytes")
            if name in new and name not in refused:
                kept += self._replace(self._path(name), record.data, mode, new[name].used)
        evicted = [item.nbytes for item in going if item.kind == "record" and item.name not in new]
        return Written(kept, len(evicted), sum(evicted))

    def touch(self, names: Sequence[str]) -> list[str]:
        with files.best_effort("choose a record's time"):  # only its owner may
            return [name for name in names if not _mark_used(self._path(name), time.time_ns())]
        with files.best_effort("mark a record as used"):  # the folder may be only ours to read
            # The file system's own clock lags, so it must be used for all of them or none.
            return [name for name in names if not _mark_used(self._path(name), None)]
        return []

    def members(self, group: str, most: int, use: bool = True) -> list[bytes]:
        if use and os.path.isdir(self._root):
            self._close_root()
        return [_text(x.path) for x in itertools.islice(files.named(f"{self._root}/groups/{group}", _MEMBER), most)]

    def join(self, group: str, text: bytes) -> None:
        path = f"{self._root}/groups/{group}/{hashlib.sha256(text).hexdigest()}.json"
        if _text(path) != text:
            with self._usage(mode := self._make_root()) as usage:
                usage.used += _cost(0, len(text))  # the next write makes room
            self._replace(path, memoryview(text), mode, time.time_ns())

    def limit(self) -> int | None:
        return _number(_text(f"{self._root}/limit"))

    def scan(self) -> Iterator[Item]:
        """No link is followed."""
        for records in files.named(self._root, "records", folders=True):
            for folder in files.named(records.path, "[0-9a-f]{2}", folders=True):
                yield self._folder_item(folder.name)
                for entry, status in _listed(folder.path, f"(?={folder.name}){NAME}"):
                    name, temporary, _ = entry.name.partition(".")
                    used, size = status.st_mtime_ns, status.st_size
                    yield Item("leftover" if temporary else "record", name, used, size, _cost(size), entry.path)
        for groups in files.named(self._root, "groups", folders=True):
            for folder in files.named(groups.path, "[0-9a-f]{64}", folders=True):
                members = [status for _, status in _listed(folder.path, _MEMBER)]
                used, sizes = max((x.st_mtime_ns for x in members), default=0), [x.st_size for x in members]
                yield Item("group", folder.name, used, sum(sizes), _cost(0, *sizes), folder.path)

    def remove(self, items: Sequence[Item]) -> None:
        _delete(items)
        with files.best_effort("have the next writer count again"):
            os.close(os.open(f"{self._root}/usage", os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK))

    def _folder_item(self, digits: str) -> Item:
        return Item("folder", digits, 0, 0, _cost(0), f"{self._root}/records/{digits}")

    def _path(self, name: str) -> str:
        return f"{self._root}/records/{name[:2]}/{name}"

    def _make_root(self) -> int:
        """Returns the mode of the store's folders."""
        os.makedirs(self.folder, files.PRIVATE, exist_ok=True)
        if not os.path.isdir(self._root):
            files.make_folder(self._root, files.mode_within(self.folder))
        return self._close_root()

    def _close_root(self) -> int:
        """Everything lies under the root, so this also closes a store that was made open. Returns the folders' mode."""
        mode, found = files.mode_within(self.folder), stat.S_IMODE(os.stat(self._root).st_mode)
        if found & 0o077 & ~mode:
            with files.best_effort("close the store to other users"):
                os.chmod(self._root, found & (mode | ~0o077))
                logger.warning("The prefix store at %s was open to other users, and is now closed.", self.description)
        return mode

    def _replace(self, path: str, data: memoryview, mode: int, used: int) -> bool:
        """Says whether it did, as the store may be emptied meanwhile."""

        def make_folders() -> None:
            inner = os.path.dirname(path)
            for folder in (os.path.dirname(inner), inner) if inner != self._root else ():
                files.make_folder(folder, mode)

        try:
            with files.replacing(path, mode, f"{path}.", make_folders) as file:
                file.write(data)
                file.flush()
                _mark_used(file.name, used)
        except FileNotFoundError:
            return False
        return True

    @contextlib.contextmanager
    def _usage(self, mode: int) -> Iterator[SimpleNamespace]:
        """The bytes that are `used` are counted in one file, under a lock. Each listing corrects that count."""
        with _lock(f"{self._root}/usage", mode) as file:
            counted = _number(os.pread(file, 20, 0))
            yield (usage := SimpleNamespace(used=counted or _FIXED_BYTES + _total(self.scan())))
            os.ftruncate(file, os.pwrite(file, b"%d" % usage.used, 0))

    def _make_room(self, new: list[Item], mode: int) -> list[Item]:
        """Returns what had to go, which may include some of the new items."""
        with self._usage(mode) as usage:
            limit, going = self._settle_limit(usage.used, mode), []
            usage.used += _total(new)
            if usage.used > limit:
                items = {item.address: item for item in (*self.scan(), *new)}.values()
                _delete(going := surplus(items, int(limit * _KEPT_SHARE) - _FIXED_BYTES))
                usage.used = _FIXED_BYTES + _total(items) - _total(going)
        return going

    def _settle_limit(self, used: int, mode: int) -> int:
        limit = known = self.limit()
        if self._chosen and not (known and self._limit_is_set):
            limit = self._chosen
        elif not known and used > DEFAULT_LIMIT:  # a writer of version 1 had a larger one, and did not say
            limit = int(used / _KEPT_SHARE)
        if limit != known:
            self._replace(f"{self._root}/limit", memoryview(str(limit).encode()), mode, time.time_ns())
        self._limit_is_set = True
        return limit or DEFAULT_LIMIT


def _cost(*sizes: int) -> int:
    """The disk space of some files. A folder counts as an empty one."""
    return sum(round_up(size or 1, _DISK_BLOCK) + _ENTRY_BYTES for size in sizes)


def _total(items: Iterable[Item]) -> int:
    return sum(item.cost for item in items)


def _listed(folder: str, pattern: str) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    """The files of such names, and their temporary files."""
    for entry in files.named(folder, pattern + _OR_TEMPORARY):
        try:
            yield entry, entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue


def _delete(items: Iterable[Item]) -> None:
    for item in items:
        if item.has_rows:
            files.remove(item.address)
        elif os.path.isdir(item.address):
            for member, _ in _listed(item.address, _MEMBER) if item.kind == "group" else ():
                files.remove(member.path)
            with files.best_effort("remove a folder"):  # it may hold others' files, or a new record
                os.rmdir(item.address)


def _text(path: str) -> bytes:
    """A small file's contents, or nothing if there is no such file."""
    if os.path.isfile(path):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            return file.read(_LONGEST_MEMBER)
    return b""


def _number(text: bytes) -> int | None:
    return int(text) if len(text) <= 20 and text.strip().isdigit() else None


def _mark_used(path: str, used: int | None) -> bool:
    """Says whether the file is there. The file system's own clock, which None asks for, is coarse."""
    try:
        if used is None:
            os.utime(path, follow_symlinks=False)
        else:
            os.utime(path, ns=(used, used), follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True


@contextlib.contextmanager
def _lock(path: str, mode: int) -> Iterator[int]:
    descriptor = files.open_file(path, os.O_RDWR | os.O_CREAT, mode)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        stack.callback(_locked.discard, descriptor)
        _locked.add(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing is not enough while a child has a copy
        yield descriptor


def _close_inherited_locks() -> None:
    """Or a child would keep the lock of a parent that is killed."""
    while _locked:
        os.close(_locked.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)
