"""A prefix's key is a chained hash of all the tokens up to its end. The pool and the store both find hits by it."""

import json
from array import array
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Protocol

from hal._core.arithmetic import round_up


class Prompt(Protocol):
    """What a request's keys follow from."""

    tokens: "array[int]"
    adapter: str | None
    salt: str | None
    digests: list[bytes]
    """The chain as far as it is known, for one `unit`. `digest` extends it."""


def digest(prompt: Prompt, unit: int, length: int) -> bytes:
    """The hash of its adapter, its salt and its first `length` tokens, which are hashed `unit` at a time."""
    digests, units = prompt.digests, length // unit
    while (known := len(digests)) <= units:
        if known:
            digests.append(sha256(digests[-1] + prompt.tokens[(known - 1) * unit : known * unit]).digest())
        else:
            digests.append(sha256(json.dumps([prompt.adapter, prompt.salt]).encode()).digest())
    return digests[units]


def key_end(column: int, span: int, tokens_per_entry: int, unit: int, length: int) -> int:
    """How many tokens the key covers, for a column of `span` tokens in a hit of `length`.

    A compressed layer's last column may be unfilled. Its key then ends at the first hash that covers its entries.
    """
    end = (column + 1) * span
    return end if tokens_per_entry == 1 else min(end, round_up(length - length % tokens_per_entry, unit))


def longest_without_gap(most: int, unit: int, gaps: Callable[[int], Iterator[int]]) -> int:
    """Finds the longest hit, which is a multiple of `unit` and at most `most`.

    `gaps(length)` yields the positions of the tokens that a hit of that length needs, but that are not stored.
    """
    length = most // unit * unit
    while (gap := next(gaps(length), None)) is not None:
        length = gap // unit * unit
    return length
