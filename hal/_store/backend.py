"""What the store needs of the place where its records lie. Neither this nor any storage backend imports torch."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from hal._core.errors import HalError
from hal._core.values import parse_bytes
from hal._store.catalog import Item, Written
from hal._store.folder import FolderBackend
from hal._store.redis import SCHEMES, RedisBackend


class StorageBackend(Protocol):
    """Holds records under names of hexadecimal digits. Any call may fail, or never return."""

    description: str
    """Where it is, without any password."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def read(self, names: Sequence[str], into: np.ndarray) -> list[int | None]:
        """Fills the rows of uint8 [names, bytes], and returns each record's true size, or None if it is gone."""

    def write(self, names: Sequence[str], parents: Sequence[str | None], records: np.ndarray) -> Written:
        """Stores the rows of uint8 [names, bytes]. A reader sees a record whole or not at all.

        A record is useless without its parent. So it is evicted before it, and is not stored if that is gone.
        """

    def touch(self, names: Sequence[str]) -> list[str]:
        """Marks records as used, in this order. Returns those that are gone."""

    def members(self, group: str, most: int, use: bool = True) -> list[bytes]:
        """Up to `most` of the texts that `join` has added to a group. Without `use`, it changes nothing."""

    def join(self, group: str, text: bytes) -> None: ...

    def limit(self) -> int | None:
        """The limit that the store was given, if any."""

    def scan(self) -> Iterator[Item]:
        """All that is ours. It changes nothing."""

    def remove(self, items: Sequence[Item]) -> None: ...


def open_backend(place: object, limit: int | str | None, timeout: float) -> StorageBackend:
    """It neither connects nor writes. Errors never quote a URL, which may hold a password."""
    if not isinstance(place, str | os.PathLike) or not (text := os.fsdecode(place)) or "\0" in text:
        raise HalError("prefix_store must be a folder's path or a redis:// URL.")
    nbytes = None if limit is None else parse_bytes("store_limit", limit)
    if url := re.match(r"\s*([\w+]+):/+(.*?)\s*\Z", text, re.DOTALL):  # a Path drops one of a URL's slashes
        scheme = f"{url[1].lower()}://"
        if scheme not in SCHEMES:
            raise HalError(f"prefix_store has the scheme {url[1]!r}. Use a folder, or one of {', '.join(SCHEMES)}.")
        bare_path = scheme == "unix://" and "@" not in url[2]
        return RedisBackend(f"{scheme}/{url[2]}" if bare_path else scheme + url[2], nbytes, timeout)
    folder = os.path.expanduser(text)
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise HalError(f"prefix_store is {text!r}, which is a file. Pass a folder.")
    return FolderBackend(folder, nbytes)
