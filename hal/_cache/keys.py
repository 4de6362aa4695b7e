"""The keys under which a pool's pages become prefixes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hal._cache.geometry import Geometry, Kind
from hal._cache.retention import Recurrent
from hal._cache.sequence import Sequence
from hal._core.arithmetic import cdiv
from hal._core.prefix_keys import digest, longest_without_gap


class Column(NamedTuple):
    """One page of each of a kind's lanes."""

    kind: Kind
    number: int
    key: bytes | None
    """None if the column is only partly filled."""


class Keys:
    """The keys of a pool's columns, and the columns that a hit needs."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry

    def of(self, sequence: Sequence, kind: Kind, column: int) -> bytes:
        """The sequence's tokens must be known up to the column's end."""
        return digest(sequence, self._geometry.hash_unit, (column + 1) * kind.span) + kind.tag

    def resumable(self, sequence: Sequence, length: int) -> int:
        """Rounds a length down to one at which a hit could end."""
        unit = self._geometry.resume_unit
        return min(length, len(sequence.tokens)) // unit * unit

    def columns(self, kind: Kind, length: int) -> range:
        """The columns that a hit of `length` tokens needs. Of recurrent states, a prefix keeps only the last."""
        margin = 0 if isinstance(kind.retention, Recurrent) else self._geometry.max_truncate
        return range(kind.first_column(length, margin), cdiv(length, kind.span))

    def needed(self, sequence: Sequence, length: int) -> list[Column]:
        def key(kind: Kind, column: int) -> bytes | None:
            end = (column + 1) * kind.span
            return self.of(sequence, kind, column) if end <= length and end % self._geometry.hash_unit == 0 else None

        kinds = self._geometry.kinds
        return [Column(kind, column, key(kind, column)) for kind in kinds for column in self.columns(kind, length)]

    def longest(self, sequence: Sequence, kinds: list[Kind], known: Callable[[bytes], bool], most: int) -> int:
        """The longest hit of up to `most` tokens for which every key that these kinds need is `known`."""

        def gaps(length: int) -> Iterator[int]:
            for kind in kinds:
                for column in self.columns(kind, length):
                    if not known(self.of(sequence, kind, column)):
                        yield column * kind.span

        return longest_without_gap(most, self._geometry.resume_unit, gaps)
