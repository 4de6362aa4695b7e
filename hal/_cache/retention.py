"""Which tokens a kind of layer must keep. Lengths are integers, or numpy arrays of them."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
import numpy.typing as npt

from hal._core.arithmetic import cdiv
from hal._core.specs import AttentionSpec, CacheSpec

Length = TypeVar("Length", int, npt.NDArray[np.int64])


@dataclass(frozen=True)
class Retention:
    """The rule of a layer with full attention, which keeps every token. The other rules derive from it."""

    expires: ClassVar[bool] = False
    """Old tokens stop being needed as a sequence grows."""

    def first_needed(self, length: Length) -> Length:
        """The first token that the sequence needs in order to go on from `length` tokens."""
        return length * 0

    def peak_pages(self, length: int, span: int, step_tokens: int, margin: int) -> int:
        """The most pages of `span` tokens that a lane holds as it grows to `length`, `step_tokens` at a time.

        It keeps what it would need if it were `margin` tokens shorter.
        """
        return cdiv(length, span)


@dataclass(frozen=True)
class Evicting(Retention):
    """Each head keeps the entries that a request's `Eviction` chooses, and every token if it has none."""


@dataclass(frozen=True)
class Window(Retention):
    """A query sees the last `size` tokens, itself among them."""

    size: int
    expires = True

    def first_needed(self, length: Length) -> Length:
        return _not_negative(length + 1 - self.size)

    def peak_pages(self, length: int, span: int, step_tokens: int, margin: int) -> int:
        return min(cdiv(length, span), pages_touched(self.size - 1 + margin + step_tokens, span))


@dataclass(frozen=True)
class Chunk(Retention):
    """A query sees only its own chunk of `size` tokens, and of those only the ones that `within` keeps."""

    size: int
    within: Retention = Retention()
    expires = True

    def first_needed(self, length: Length) -> Length:
        start = length // self.size * self.size
        return start + _not_negative(self.within.first_needed(length) - start)

    def peak_pages(self, length: int, span: int, step_tokens: int, margin: int) -> int:
        tokens = self.size - 1 + margin + step_tokens
        pages = cdiv(tokens, span) if self.size % span == 0 else pages_touched(tokens, span)
        return min(pages, self.within.peak_pages(length, span, step_tokens, margin))


@dataclass(frozen=True)
class Recurrent(Retention):
    """The state after a token stands for every token before it. Its lanes have a span of one token."""

    expires = True

    def first_needed(self, length: Length) -> Length:
        return _not_negative(length - 1)

    def peak_pages(self, length: int, span: int, step_tokens: int, margin: int) -> int:
        return min(length, margin + 1)  # a step's new state replaces the old one when it is committed


def retention_of(spec: CacheSpec, attention: AttentionSpec) -> Retention:
    rule = Retention() if attention.window is None else Window(attention.window)
    if attention.chunk is not None:
        return Chunk(attention.chunk, rule)
    # Windows and chunks find their keys by their order, which eviction does not keep.
    return Evicting() if spec.per_head and not rule.expires else rule


def pages_touched(tokens: int, span: int) -> int:
    """The most pages that a run of tokens can lie in, wherever it starts."""
    return cdiv(tokens - 1, span) + 1


def _not_negative(number: Length) -> Length:
    return number * (number > 0)
