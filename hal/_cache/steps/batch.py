"""Checks what a step is asked to do."""

from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np

from hal._cache.lists import runs
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._cache.tokens import NewTokens, StepTokens
from hal._core import values
from hal._core.errors import HalError


class Batch:
    """A step's requests, in order. A request's *place* is its index in that order."""

    def __init__(self, pool: Pool, given: object) -> None:
        if not isinstance(given, Mapping):
            raise HalError(f"A step takes a dict from each request to its token ids, not {values.show(given)}.")
        self.requests: tuple[Hashable, ...] = tuple(given)
        try:
            self.sequences = list(map(pool.sequences.__getitem__, self.requests))
        except KeyError:
            self.sequences = list(map(pool.find, self.requests))
        self.steady = pool.steady if pool.steady is not None and pool.steady.sequences == self.sequences else None
        self.unusual = [] if self.steady else _unusual_places(self.sequences)
        """The places of the sequences that may need more work than new pages, such as a copy or an eviction."""
        self.tokens = StepTokens(given.values())
        self.q_lens = self.tokens.counts
        if 0 in self.q_lens:
            raise HalError(f"Request {values.show(self.requests[self.q_lens.index(0)])} has no token. Leave it out.")
        for place in self.unusual:
            if (sequence := pool.resident(self.requests[place])).hit:
                _require_prompt_goes_on(self.requests[place], sequence, self.tokens[place])
        self.counts = np.fromiter(self.q_lens, np.int64, len(self.q_lens))
        self.starts = self.steady.lengths if self.steady else np.array([x.length for x in self.sequences], np.int64)

    @cached_property
    def by_token(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's place, and its index within its request. It is large, so ask only once the tokens fit."""
        return runs(self.counts)

    @cached_property
    def _places(self) -> dict[Hashable, int]:
        return {request: place for place, request in enumerate(self.requests)}

    def place_of(self, request: Hashable) -> int:
        try:
            return self._places[request]
        except (KeyError, TypeError):
            raise HalError(f"Request {values.show(request)} is not in this step. Use one of step.requests.") from None


def _unusual_places(sequences: list[Sequence]) -> list[int]:
    return [
        place
        for place, each in enumerate(sequences)
        if each.may_share or each.hit or each.policy or each.loading or each.offloaded or each.fault
    ]


def _require_prompt_goes_on(request: Hashable, sequence: Sequence, tokens: NewTokens) -> None:
    """Refuses a caller that ignored a hit and gives the prompt's start again, which would be stored after the hit."""
    start, prompt = sequence.length, sequence.tokens
    if isinstance(tokens, int):
        wrong = start == sequence.hit and tokens == len(prompt)
    else:
        expected = prompt[start : start + len(tokens)]
        wrong = tokens[: len(expected)] != expected or (start == sequence.hit and tokens == prompt)
    if wrong:
        raise HalError(
            f"Request {values.show(request)} hit a stored prefix and is at token {start}, but these tokens are not "
            "the next of its prompt. Pass prompt[cache.length(request):], or first drop the rest of the prompt "
            "with cache.truncate(request, cache.length(request))."
        )
