"""Writes files that hold users' rows: whole or not at all, and closed to other users.

A writer holds a lock on its temporary file, which the system releases however the process ends.
"""

import contextlib
import fcntl
import logging
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

TEMPORARY = r"[0-9a-f]{16}\.partial"
"""How the name of a temporary file ends."""
PRIVATE = 0o700
_SHARED = stat.S_ISGID | 0o770
_ATTEMPTS = 100  # each fails only if another writer tidies up within microseconds of it
logger = logging.getLogger(__name__)


def mode_within(folder: str) -> int:
    """The mode of our folders in `folder`. They are private unless it has `g+ws`, which no umask gives by itself."""
    prepared = stat.S_ISGID | stat.S_IWGRP
    return _SHARED if os.stat(folder).st_mode & prepared == prepared else PRIVATE


def make_folder(path: str, mode: int) -> None:
    """A link or a file of that name is someone else's, so it is refused."""
    try:
        os.mkdir(path, mode)
    except FileExistsError:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            raise NotADirectoryError(f"{path!r} is not a plain folder") from None
    else:
        if mode != PRIVATE:
            with best_effort("open a folder to its group"):
                os.chmod(path, mode)


def open_file(path: str, flags: int, mode: int) -> int:
    """An `opener` that follows no link. A new file gets the access that its folder's `mode` gives, for any umask."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW, mode & 0o666)
    if mode != PRIVATE:
        with best_effort("open a file to its group"):
            os.fchmod(descriptor, mode & 0o666)
    return descriptor


def named(folder: str, pattern: str, folders: bool = False) -> Iterator[os.DirEntry[str]]:
    """The plain files, or else the plain folders, whose whole names match. A folder that is gone has none."""
    matches = re.compile(pattern).fullmatch
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if matches(entry.name) and (entry.is_dir if folders else entry.is_file)(follow_symlinks=False):
                yield entry


@contextlib.contextmanager
def best_effort(what: str) -> Iterator[None]:
    """For a call that some file systems lack, or that only the owner may make."""
    try:
        yield
    except OSError as error:
        logger.debug("Could not %s: %s", what, error)


@contextlib.contextmanager
def replacing(target: str, mode: int, stem: str, prepare: Callable[[], None]) -> Iterator[BinaryIO]:
    """A temporary file, whose path starts with `stem`, and which becomes `target` if the block ends without an error.

    mode: as for `open_file`.
    prepare: makes the temporary file's folder, if that is missing.
    """
    for _ in range(_ATTEMPTS):
        path = f"{stem}{secrets.token_hex(8)}.partial"
        with contextlib.ExitStack() as stack:
            try:
                prepare()
                file = stack.enter_context(open(path, "xb", opener=partial(open_file, mode=mode)))
            except FileNotFoundError as error:
                missing = error
                continue
            stack.callback(remove, path)
            with best_effort("lock a temporary file"):  # without locks, no other writer removes it either
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.exists(path):
                yield file
                file.flush()
                os.replace(path, target)
                return
            missing = FileNotFoundError(f"{path!r} was removed")
    raise missing


@contextlib.contextmanager
def saving(target: str) -> Iterator[BinaryIO]:
    """`replacing` for a file among the user's own, which must survive a power cut.

    The temporary file lies in a hidden folder, so that finding those of killed writers does not list the user's files.
    """
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError("it is not a plain file")
    folder = os.path.dirname(target)
    hidden = os.path.join(folder, f".kv-hal-{os.getuid()}.partial")
    while os.path.islink(hidden) or os.path.isfile(hidden):  # someone else's
        hidden += "_"
    _tidy(hidden)
    try:
        with replacing(target, mode_within(folder), f"{hidden}/", partial(make_folder, hidden, PRIVATE)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    finally:
        _tidy(hidden)
    with best_effort("flush a folder"):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _tidy(hidden: str) -> None:
    """Removes the temporary files that nobody is writing, and the folder if that empties it."""
    with best_effort("remove the folder of temporary files"):
        for entry in named(hidden, TEMPORARY):
            with best_effort("remove a temporary file"), open(entry, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(entry)
        if os.path.isdir(hidden):
            os.rmdir(hidden)
