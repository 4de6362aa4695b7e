"""Draft trees: a step whose tokens are several guesses at how a sequence goes on, of which one path is kept."""

from collections.abc import Hashable, Mapping
from collections.abc import Sequence as Items

import numpy as np

from hal._cache.eviction.gathering import writes_scores
from hal._cache.eviction.ranking import needs_positions
from hal._cache.pool import Pool
from hal._cache.retention import Retention
from hal._cache.steps.batch import Batch
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.tensors import index_tensor

ByRequest = Mapping[Hashable, Items[int]]

MOST_DRAFTS = 4096


class Trees:
    """A step's draft trees. By a request's place, `parents` gives each token's parent, or -1 for a root."""

    def __init__(self, pool: Pool, batch: Batch, given: object) -> None:
        self._batch = batch
        self.parents = _by_place(batch, "parents", given)
        _require_served(pool, batch, self.parents)
        self._first_tokens = (batch.counts.cumsum() - batch.counts).tolist()
        owners, offsets = batch.by_token
        depths = offsets.copy()
        self._sees: dict[int, np.ndarray] = {}
        for place, parents in self.parents.items():
            self._sees[place] = _ancestors(batch.requests[place], parents, batch.q_lens[place])
            depths[self._tokens(place)] = self._sees[place].sum(1) - 1
        self.positions: np.ndarray = batch.starts[owners] + depths

    def mask(self, retention: Retention) -> np.ndarray:
        """bool [tokens, 1, the largest tree]: a draft sees those of its ancestors that the layer's rule lets it."""
        mask = np.ones((len(self.positions), 1, max(map(len, self._sees.values()))), dtype=bool)
        for place, sees in self._sees.items():
            positions = self.positions[self._tokens(place)]
            mask[self._tokens(place), 0, -len(sees) :] = sees & (
                positions >= retention.first_needed(positions)[:, None]
            )
        return mask

    def first_keys(self, retention: Retention) -> np.ndarray:
        """[tokens]: the first key that each query may see. Among the drafts themselves, `mask` decides."""
        first = retention.first_needed(self.positions)
        for place in self.parents:
            first[self._tokens(place)] = np.minimum(first[self._tokens(place)], self._batch.starts[place])
        return first

    def paths(self, accepted: object) -> dict[int, list[int]]:
        """Checks the accepted tokens, and returns them by each request's place."""
        paths = _by_place(self._batch, "accepted", {} if accepted is None else accepted)
        if odd := paths.keys() ^ self.parents.keys():
            raise HalError(
                "accepted must name just the requests that have draft trees, but is wrong about "
                f"{values.show(self._batch.requests[min(odd)])}. End the step with commit(accepted={{request: path}})."
            )
        for place, path in paths.items():
            parents = self.parents[place]
            if not all(0 <= token < len(parents) for token in path) or [parents[t] for t in path] != [-1, *path][:-1]:
                raise HalError(
                    f"accepted is {values.show(path)} for request {values.show(self._batch.requests[place])}, which is "
                    "no path in its tree. List a root and then, each time, a child of the token before."
                )
        return paths

    def _tokens(self, place: int) -> slice:
        return slice(self._first_tokens[place], self._first_tokens[place] + self._batch.q_lens[place])


def is_empty(by_request: object) -> bool:
    return by_request is None or (isinstance(by_request, Mapping) and not by_request)


def _by_place(batch: Batch, name: str, given: object) -> dict[int, list[int]]:
    if not isinstance(given, Mapping):
        raise HalError(f"{name} must be a dict from requests to lists of token indices, not {values.show(given)}.")
    listed = {}
    for request, indices in given.items():
        tensor = index_tensor(name, indices)
        if tensor.ndim != 1 or len(tensor) > MOST_DRAFTS:
            raise HalError(f"{name} must give each request a flat list of at most {MOST_DRAFTS:,} token indices.")
        listed[batch.place_of(request)] = tensor.tolist()
    return listed


def _ancestors(request: Hashable, parents: list[int], tokens: int) -> np.ndarray:
    """bool [tokens, tokens]: for each token, itself and its ancestors."""
    if len(parents) != tokens or not all(-1 <= parent < token for token, parent in enumerate(parents)):
        raise HalError(
            f"parents is {values.show(parents)} for request {values.show(request)}, but must give each of its "
            f"{tokens} tokens the index of an earlier one, or -1 if it follows the stored tokens."
        )
    sees = np.eye(tokens, dtype=bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            sees[token] |= sees[parent]
    return sees


def _require_served(pool: Pool, batch: Batch, parents: dict[int, list[int]]) -> None:
    geometry = pool.geometry
    if geometry.states:
        reason = "A recurrent layer takes tokens in one order."
    elif any(needs_positions(each) or not each.causal for each in geometry.attentions):
        reason = "A draft tree needs causal layers without ALiBi, top_k, or masks or key ranges of their own."
    elif any(writes_scores(batch.sequences[place], batch.q_lens[place]) for place in parents):
        reason = "Rejected drafts would add to the scores that eviction keeps."
    else:
        return
    raise UnsupportedError(f"{reason} Verify a single chain of drafts, and truncate the rejected ones.")
