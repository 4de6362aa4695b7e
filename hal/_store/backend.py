"""What the store needs of the place where its records lie. Neither this nor any storage backend imports torch."""

import os
import re
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hal._core.errors import HalError
from hal._core.values import parse_bytes
from hal._store.folder import FolderBackend
from hal._store.redis import SCHEMES, RedisBackend

_DEFAULT_LIMIT = "10GiB"


class StorageBackend(Protocol):
    """Holds records under names of hexadecimal digits. Any call may fail, or never return."""

    description: str
    """Where it is, without any password."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def read(self, names: Sequence[str], into: np.ndarray) -> list[int | None]:
        """Fills the rows of uint8 [names, bytes], and returns each record's true size, or None if it is gone."""

    def write(self, names: Sequence[str], records: np.ndarray) -> None:
        """Stores the rows of uint8 [names, bytes] in order. A reader sees a record whole or not at all."""

    def touch(self, names: Sequence[str]) -> None:
        """Marks records as used, in this order."""

    def members(self, group: str, most: int) -> list[bytes]:
        """Up to `most` of the texts that `join` has added to a group."""

    def join(self, group: str, text: bytes) -> None: ...


def open_backend(place: object, limit: int | str | None, timeout: float) -> StorageBackend:
    """It neither connects nor writes. Errors never quote a URL, which may hold a password."""
    if not isinstance(place, str | os.PathLike) or not (text := os.fsdecode(place)) or "\0" in text:
        raise HalError("prefix_store must be a folder's path or a redis:// URL.")
    nbytes = parse_bytes("store_limit", _DEFAULT_LIMIT if limit is None else limit)
    if url := re.match(r"\s*([\w+]+):/+(.*?)\s*\Z", text, re.DOTALL):  # a Path drops one of a URL's slashes
        scheme = f"{url[1].lower()}://"
        if scheme not in SCHEMES:
            raise HalError(f"prefix_store has the scheme {url[1]!r}. Use a folder, or one of {', '.join(SCHEMES)}.")
        bare_path = scheme == "unix://" and "@" not in url[2]
        return RedisBackend(f"{scheme}/{url[2]}" if bare_path else scheme + url[2], nbytes, limit is not None, timeout)
    folder = os.path.expanduser(text)
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise HalError(f"prefix_store is {text!r}, which is a file. Pass a folder.")
    return FolderBackend(folder, nbytes)
