"""Replaces a file whole or not at all, and clears away what killed writers left.

A draft lies in a hidden folder beside its target, so finding old ones does not list the user's files. Its writer holds
a lock on it, which the system releases however the process ends.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_ATTEMPTS = 100  # each fails only if another writer tidies up within microseconds of it


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file that takes the target's place, and its permissions, if the block ends without an error."""
    if target.exists() and not target.is_file():
        raise OSError("it is not a plain file")
    drafts = target.with_name(f".kv-hal-{os.getuid()}.partial")
    _tidy(drafts)
    try:
        with _new_draft(drafts) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, file.name)
            os.replace(file.name, target)
    finally:
        _tidy(drafts)
    with contextlib.suppress(OSError):  # not every file system can flush a folder
        _flush_folder(target.parent)


@contextlib.contextmanager
def _new_draft(drafts: Path) -> Iterator[BinaryIO]:
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(FileExistsError):
            drafts.mkdir()
        draft = drafts / f"{secrets.token_hex(8)}.partial"
        try:
            file = draft.open("xb")
        except FileNotFoundError:
            continue
        try:
            with file:
                with contextlib.suppress(OSError):  # on a file system without locks, no other writer removes it
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():
                    yield file
                    return
        finally:
            draft.unlink(missing_ok=True)
    raise OSError(f"no draft could be made in {drafts}")


def _tidy(drafts: Path) -> None:
    """Removes the drafts that nobody is writing, and the folder if that empties it."""
    with contextlib.suppress(OSError):
        for draft in () if drafts.is_symlink() else drafts.glob("*.partial"):
            with contextlib.suppress(OSError), draft.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()
        drafts.rmdir()


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
