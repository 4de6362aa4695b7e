"""Draft trees: a step whose tokens are several guesses at how a sequence goes on, of which one path is kept."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from hal._cache.batch import Batch
from hal._cache.geometry import Geometry
from hal._cache.groups.base import CacheGroup
from hal._cache.groups.evicting import needs_positions
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.tensors import index_tensor

ByRequest = Mapping[Hashable, Sequence[int]]

MOST_DRAFTS = 4096


class Trees:
    """A step's draft trees. By a request's index, `parents` gives each token's parent, or -1 for a root."""

    def __init__(self, geometry: Geometry, batch: Batch, given: object) -> None:
        self._batch = batch
        self.parents = batch.parents = _by_index(batch, "parents", given)
        _require_served(geometry, batch, self.parents)
        self._first_tokens = (batch.counts.cumsum() - batch.counts).tolist()
        owners, offsets = batch.runs
        depths = offsets.copy()
        self._sees: dict[int, np.ndarray] = {}
        for index, parents in self.parents.items():
            self._sees[index] = _ancestors(batch.names[index], parents, batch.q_lens[index])
            depths[self._tokens(index)] = self._sees[index].sum(1) - 1
        self.positions: np.ndarray = batch.starts[owners] + depths

    def mask(self, group: CacheGroup) -> np.ndarray:
        """bool [tokens, 1, the largest tree]: a draft sees those of its ancestors that the layer's rule lets it."""
        mask = np.ones((len(self.positions), 1, max(map(len, self._sees.values()))), dtype=bool)
        for index, sees in self._sees.items():
            positions = self.positions[self._tokens(index)]
            mask[self._tokens(index), 0, -len(sees) :] = sees & (positions >= group.first_needed(positions)[:, None])
        return mask

    def first_keys(self, group: CacheGroup) -> np.ndarray:
        """[tokens]: the first key that each query may see. Among the drafts themselves, `mask` decides."""
        first = group.first_needed(self.positions)
        for index in self.parents:
            first[self._tokens(index)] = np.minimum(first[self._tokens(index)], self._batch.starts[index])
        return first

    def paths(self, accepted: object) -> dict[int, list[int]]:
        """Checks the accepted tokens, and returns them by each request's index."""
        paths = _by_index(self._batch, "accepted", {} if accepted is None else accepted)
        if odd := paths.keys() ^ self.parents.keys():
            raise HalError(
                "accepted must name just the requests that have draft trees, but is wrong about "
                f"{values.show(self._batch.names[min(odd)])}. End the step with commit(accepted={{request: path}})."
            )
        for index, path in paths.items():
            parents = self.parents[index]
            if not all(0 <= token < len(parents) for token in path) or [parents[t] for t in path] != [-1, *path][:-1]:
                raise HalError(
                    f"accepted is {values.show(path)} for request {values.show(self._batch.names[index])}, which is "
                    "no path in its tree. List a root and then, each time, a child of the token before."
                )
        return paths

    def _tokens(self, index: int) -> slice:
        return slice(self._first_tokens[index], self._first_tokens[index] + self._batch.q_lens[index])


def is_empty(by_request: object) -> bool:
    return by_request is None or (isinstance(by_request, Mapping) and not by_request)


def _by_index(batch: Batch, name: str, given: object) -> dict[int, list[int]]:
    if not isinstance(given, Mapping):
        raise HalError(f"{name} must be a dict from requests to lists of token indices, not {values.show(given)}.")
    listed = {}
    for request, indices in given.items():
        tensor = index_tensor(name, indices)
        if tensor.ndim != 1 or len(tensor) > MOST_DRAFTS:
            raise HalError(f"{name} must give each request a flat list of at most {MOST_DRAFTS:,} token indices.")
        listed[batch.index_of(request)] = tensor.tolist()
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


def _require_served(geometry: Geometry, batch: Batch, parents: dict[int, list[int]]) -> None:
    requests = ((batch.requests[index], batch.q_lens[index]) for index in parents)
    reasons = [group.refuses_tree(*request) for request in requests for group in geometry.groups]
    if any(needs_positions(each) or not each.causal for each in geometry.attentions):
        reasons.append("A draft tree needs causal layers without ALiBi, top_k, or masks or key ranges of their own.")
    for reason in filter(None, reasons):
        raise UnsupportedError(f"{reason} Verify a single chain of drafts, and truncate the rejected ones.")
