"""Layers whose queries see only recent keys, so that earlier pages return to the pool."""

from functools import cached_property

from hal._cache.groups.base import Length, not_negative
from hal._cache.groups.full import FullAttention
from hal._core.arithmetic import cdiv
from hal._core.values import INT32_MAX


class SlidingWindow(FullAttention):
    """A query sees the last `window` tokens, itself among them."""

    expires = True

    @cached_property
    def window(self) -> int:
        return next(iter(self.attentions.values())).window or INT32_MAX

    def first_needed(self, length: Length) -> Length:
        return not_negative(length + (1 - self.window))

    def peak_columns(self, length: int, step_tokens: int) -> int:
        tokens = self.window - 1 + self.max_truncate + step_tokens
        return min(cdiv(length, self.span), pages_touched(tokens, self.span))


class ChunkedAttention(SlidingWindow):
    """A query sees only its own chunk, and of that only its window if it has one."""

    @cached_property
    def chunk(self) -> int:
        return next(iter(self.attentions.values())).chunk or INT32_MAX

    def first_needed(self, length: Length) -> Length:
        start = length // self.chunk * self.chunk
        return start + not_negative(super().first_needed(length) - start)

    def peak_columns(self, length: int, step_tokens: int) -> int:
        tokens = self.chunk - 1 + self.max_truncate + step_tokens
        pages = cdiv(tokens, self.span) if self.chunk % self.span == 0 else pages_touched(tokens, self.span)
        return min(pages, super().peak_columns(length, step_tokens))


def pages_touched(tokens: int, span: int) -> int:
    """The most pages that a run of tokens can lie in, wherever it starts."""
    return cdiv(tokens - 1, span) + 1
