"""What a listing of a store tells, and the order in which its items go. A record's name says whose it is."""

import json
from collections.abc import Collection, Iterable
from hashlib import sha256
from typing import Literal, NamedTuple

DEFAULT_LIMIT = 10 << 30
NAME = "[0-9a-f]{64}(?:[0-9a-f]{16})?"
"""A group's name, or a record's. The shorter records' names are of version 1, and are nothing but a hash."""
_HASH, _MODEL, _TENANT, _END = slice(48), slice(48, 60), slice(60, 72), slice(72, 80)


class Item(NamedTuple):
    """One thing that a store holds. A leftover is a temporary file, or the count of a record that has expired."""

    kind: Literal["record", "leftover", "group", "folder"]
    name: str
    """A folder's is the first digits of its records' names."""
    used: int
    """Its last use, in nanoseconds since 1970."""
    nbytes: int
    cost: int
    """The bytes that it counts as, towards the limit."""
    address: str
    """Where its backend finds it."""

    @property
    def has_rows(self) -> bool:
        return self.kind in ("record", "leftover")

    @property
    def model(self) -> str:
        """The id of its model, or "" if that cannot be told."""
        if self.has_rows:
            return self.name[_MODEL] if self.name[_END] else ""
        return model_id(self.name) if self.kind == "group" else ""

    @property
    def tenant(self) -> str:
        return self.name[_TENANT]


class Written(NamedTuple):
    kept: int
    """How many of the new records the store took."""
    evicted: int = 0
    evicted_bytes: int = 0


def model_id(group: str) -> str:
    return group[:12]


def tenant_id(model: str, salt: str | None) -> str:
    """Stands for a salt, which is never stored. It differs from model to model."""
    return sha256(json.dumps([model, salt]).encode()).hexdigest()[:12]


def record_name(digits: str, model: str, tenant: str, end: int) -> str:
    return f"{digits[_HASH]}{model}{tenant}{end:08x}"


def shown_name(model: str) -> str:
    """A model's text as a store keeps it for people to read."""
    return model.encode(errors="backslashreplace").decode()[:1000]


def surplus(items: Collection[Item], most: int) -> list[Item]:
    """What must go, in order, for the rest to cost at most `most` bytes.

    The least recently used go first, and among equals the tails. A group or a folder follows its last record.
    """
    latest, excess, going = _last_ranks(items), sum(item.cost for item in items) - most, []

    def rank(item: Item) -> tuple[int, ...]:
        if item.has_rows:
            return _rank(item)
        return *max((item.used, 0), *(latest.get(key, (0, 0)) for key in _contents(item))), 1

    for item in sorted(items, key=rank):
        if excess <= 0:
            break
        going.append(item)
        excess -= item.cost
    return going


def emptied(items: Collection[Item]) -> list[Item]:
    """The groups and folders to which none of these records can belong."""
    latest = _last_ranks(items)
    return [item for item in items if not item.has_rows and not any(key in latest for key in _contents(item))]


def _rank(record: Item) -> tuple[int, int]:
    return record.used, -int(record.name[_END] or "0", 16)


def _last_ranks(items: Iterable[Item]) -> dict[str, tuple[int, int]]:
    """By model and by folder."""
    latest: dict[str, tuple[int, int]] = {}
    for item in (item for item in items if item.has_rows):
        rank = _rank(item)
        for key in (item.model, item.name[:2]):
            latest[key] = max(rank, latest.get(key, rank))
    return latest


def _contents(item: Item) -> tuple[str, ...]:
    return (item.model, "") if item.kind == "group" else (item.name,)  # a record of version 1 may be any group's
