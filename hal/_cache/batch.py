"""The pool's record of a step: its requests and their tokens, and how far it has come."""

import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch

from hal._cache.buffers import Part
from hal._cache.host import Loading
from hal._cache.request import Request
from hal._cache.tables import runs
from hal._cache.tokens import NewTokens, StepTokens
from hal._core import values
from hal._core.errors import HalError

_ONE = array.array("q", [1])
_ONE_EACH = slice(None), 0


class Batch:
    """Its requests do not change before the commit. Everything that is listed by request has their order."""

    # Set as the step opens.
    owner: Callable[[], object]
    """A weak reference to what could end the step. Once that is gone, the pool abandons the step."""
    thread: int
    interrupt: int
    """What `interrupt_in_hand` returned."""
    pages: list[np.ndarray]
    """The pages that it has taken."""
    loadings: list[Loading]
    """The restores of its requests that may still be running."""
    unwritten: set[Part]
    """What the step is not known to have written."""
    failed: set[int]
    """The layers whose `attend` or `select` raised."""
    given_slots: Sequence[torch.Tensor] = ()
    """Each layer's slots, once the engine has asked for them."""

    is_open = abandoned = is_scrubbed = False
    taken_away = False
    """The pool itself abandoned it, so its `with` block must not end as if it had been committed."""

    def __init__(self, known: Mapping[Hashable, Request], given: object, last: "Batch | None") -> None:
        if type(given) is not dict and not isinstance(given, Mapping):
            raise HalError(f"A step takes a dict from each request to its token ids, not {values.show(given)}.")
        self.names: tuple[Hashable, ...] = tuple(given)
        try:
            self.requests = [known[name] for name in self.names]
        except KeyError as error:
            raise HalError(f"The cache has no request {values.show(error.args[0])}. Add it first.") from None
        self.tokens = StepTokens(given.values())
        self.q_lens = self.tokens.counts
        self.is_decode = decodes = self.q_lens.count(1) == len(self.q_lens)
        if not decodes and 0 in self.q_lens:
            raise HalError(f"Request {values.show(self.names[self.q_lens.index(0)])} has no token. Leave it out.")
        self.repeats = last is not None and last.requests == self.requests
        """It has the requests of the last step, just as that step's commit left them."""
        self.advances = last is not None and self.repeats and decodes and last.is_decode and not last.given_slots
        """Each request is one token further than in the last step, whose plans no engine has had in its hands."""
        self.unsteady = [] if self.repeats else [index for index, x in enumerate(self.requests) if not x.steady]
        """The indices of the requests that may need more than new pages, such as a copy or a restore."""
        for index in self.unsteady:
            self.requests[index].require_resident(self.names[index])
            _require_prompt_goes_on(self.names[index], self.requests[index], self.tokens[index])
        self.counts = np.frombuffer(_ONE * len(self.names) if decodes else array.array("q", self.q_lens), np.int64)
        self.starts = last.ends if last and self.repeats else np.array([x.length for x in self.requests], np.int64)
        self.ends: np.ndarray = self.starts + self.counts
        self.parents: dict[int, list[int]] = {}
        """For each request whose tokens are a tree of drafts, each token's parent."""
        self.on_layer: list[Callable[[int], None]] = []
        """Called with each layer's number once it is attended."""
        self.sent: list[Request] = []
        """Those of its requests that are being sent, and so share their pages."""
        self.incomplete: set[Request] = set()
        """Those whose new rows are not all what the model would compute."""

    def by_token(self) -> tuple[np.ndarray | slice, np.ndarray | int]:
        """An index that gives each token's request, and each token's offset in it. Ask only once the tokens fit."""
        return _ONE_EACH if self.is_decode else self.runs

    @cached_property
    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The same, always as arrays [tokens]."""
        return runs(self.counts)

    @cached_property
    def _indices(self) -> dict[Hashable, int]:
        return {name: index for index, name in enumerate(self.names)}

    def index_of(self, name: Hashable) -> int:
        try:
            return self._indices[name]
        except (KeyError, TypeError):
            raise HalError(f"Request {values.show(name)} is not in this step. Use one of step.requests.") from None

    def require_open(self) -> None:
        if not self.is_open:
            raise HalError("This step has been committed or abandoned. Start another with cache.step(...).")

    def wait_for_restores(self, layer: int | None = None) -> None:
        for loading in self.loadings:
            loading.wait(layer)

    def advance(self, ends: list[int], paths: dict[int, list[int]]) -> None:
        """The commit's task that gives the requests their new tokens: all, or of a tree those on its path."""
        requests, ids = self.requests, self.tokens.single_ids
        for request in self.incomplete:
            request.barred = True
        if ids is not None and not paths:
            for request, end, token in zip(requests, ends, ids, strict=True):
                request.length, known = end, len(request.tokens)
                if known == end - 1:
                    request.tokens.append(token)
                elif known >= end:
                    request.tokens[end - 1] = token
        else:
            for index, (request, start, end) in enumerate(zip(requests, self.starts.tolist(), ends, strict=True)):
                request.length = end
                _record_ids(request, start, self.tokens[index], paths.get(index))
        for index in self.unsteady:
            request = requests[index]
            if request.length >= request.prompt_length:
                request.hit = 0
            request.loading, request.steady = None, not request.hit
        for request in self.sent:
            request.steady = False  # a transfer holds its pages too
        for index in paths:
            requests[index].steady = False  # its last pages hold rejected drafts


def _record_ids(request: Request, start: int, ids: NewTokens, path: list[int] | None) -> None:
    if isinstance(ids, int):
        if path is not None:
            del request.tokens[start:]  # drafts that were only counted need not be the prompt's tokens
    elif len(request.tokens) >= start:
        request.tokens[start : request.length] = ids if path is None else array.array("q", [ids[at] for at in path])


def _require_prompt_goes_on(name: Hashable, request: Request, tokens: NewTokens) -> None:
    """Refuses a caller that ignored a hit and gives the prompt's start again, which would be stored after the hit."""
    if not request.hit:
        return
    start, prompt = request.length, request.tokens
    if isinstance(tokens, int):
        wrong = start == request.hit and tokens == len(prompt)
    else:
        expected = prompt[start : start + len(tokens)]
        wrong = tokens[: len(expected)] != expected or (start == request.hit and tokens == prompt)
    if wrong:
        raise HalError(
            f"Request {values.show(name)} hit a stored prefix and is at token {start}, but these tokens are not "
            "the next of its prompt. Pass prompt[cache.length(request):], or first drop the rest of the prompt "
            "with cache.truncate(request, cache.length(request))."
        )
