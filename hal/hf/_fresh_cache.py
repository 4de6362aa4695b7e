"""The engine's pool, which checks that the model has not changed whenever a request enters, leaves or runs."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from hal._cache.cache import KVCache
from hal._core import values
from hal._core.errors import HalError
from hal.hf._freshness import Freshness, Version
from hal.transfer import Snapshot
from hal.transfer._match import DefaultModel
from hal.transfer._snapshot import snapshot_list


class FreshCache(KVCache):
    """It drops stale prefixes before a request enters, and knows which model made each request."""

    def __init__(self, freshness: Freshness, stores: list[bool], **arguments: Any) -> None:
        """`stores` says which of the model's attention layers are the pool's, and which read an earlier one's keys."""
        self._stores = stores
        self._has_store = arguments["prefix_store"] is not None
        super().__init__(**arguments, model=freshness.identity(exact=True) if self._has_store else None)
        self._freshness = freshness
        freshness.pools.add(self)
        self._made_by: dict[Hashable, Version | None] = {}

    def add(self, request: Hashable, tokens: Any, *, adapter: str | None = None, **options: Any) -> int:
        version = self._checked_version(adapter)
        hit = super().add(request, tokens, adapter=adapter, **options)
        self._made_by[request] = version
        return hit

    def import_sequence(self, request: Hashable, snapshots: Any, *arguments: Any, **options: Any) -> int:
        current = [self._without_copies(snapshot) for snapshot in snapshot_list(snapshots)]
        return self._arrive(super().import_sequence, request, current, *arguments, **options)

    def receive_sequence(self, request: Hashable, *arguments: Any, **options: Any) -> int:
        return self._arrive(super().receive_sequence, request, *arguments, **options)

    def export_sequence(self, request: Hashable, *arguments: Any, **options: Any) -> Snapshot:
        return super().export_sequence(request, *arguments, **self._stamped(request, options))

    def send_sequence(self, request: Hashable, *arguments: Any, **options: Any) -> None:
        super().send_sequence(request, *arguments, **self._stamped(request, options))

    def stream_sequence(self, request: Hashable, *arguments: Any, **options: Any) -> AbstractContextManager[None]:
        return super().stream_sequence(request, *arguments, **self._stamped(request, options))

    def reset_prefixes(self, *, model: str | None = None) -> None:
        super().reset_prefixes(model=model)  # first, so that nothing stale stays if naming the model is interrupted
        self._freshness.forget_identity()
        if self._has_store and model is None:
            super().reset_prefixes(model=self._freshness.identity(exact=True))

    def fork(self, parent: Hashable, child: Hashable) -> None:
        super().fork(parent, child)
        self._made_by[child] = self._made_by.get(parent)

    def free(self, request: Hashable) -> None:
        super().free(request)
        self._made_by.pop(request, None)

    def require_fresh(self, counts: Mapping[Hashable, int]) -> None:
        """Refuses a step, given as each request's count of tokens, if a request holds keys from a changed model."""
        size = self.layers[0].spec.block_size
        lengths = {request: self.length(request) for request in counts}
        # A step that follows a hit starts a block, and one that makes a prefix fills a block.
        if any(length % size == 0 or length % size + counts[request] >= size for request, length in lengths.items()):
            self._freshness.doubt()
        current = self._freshness.versions({self.adapter(request) for request in counts})
        for request in counts:
            self._require_made_by(request, current[self.adapter(request)])

    def _without_copies(self, snapshot: Snapshot) -> Snapshot:
        """Release 0.1.0 stored the layers that read an earlier one's keys too, and its snapshots have them."""
        if all(self._stores) or len(snapshot.layers) != len(self._stores):
            return snapshot
        layers = tuple(itertools.compress(snapshot.layers, self._stores))
        rows = list(itertools.compress(snapshot.rows, self._stores))
        return Snapshot(msgspec.structs.replace(snapshot.manifest, layers=layers), rows)

    def _require_made_by(self, request: Hashable, version: Version) -> None:
        if self.length(request) and self._made_by.get(request) is not version:
            raise HalError(
                f"The model has changed since request {values.show(request)} got its keys. "
                "Free the request, and add it again."
            )
        self._made_by[request] = version

    def _stamped(self, request: Hashable, options: dict[str, Any]) -> dict[str, Any]:
        """The options of a transfer, with the model's identity unless the caller names the model."""
        if options.get("model") is not None or request not in self:
            return options
        self._require_made_by(request, self._checked_version(self.adapter(request)))
        return options | {"model": self._freshness.identity(exact=False)}

    def _checked_version(self, adapter: str | None) -> Version:
        if self._freshness.idle:
            self._freshness.doubt()
        return self._freshness.versions([adapter])[adapter]

    def _arrive(self, enter: Callable[..., int], request: Hashable, *arguments: Any, **options: Any) -> int:
        self._checked_version(None)
        if options.get("model") is None:
            options["model"] = DefaultModel(self._freshness.identity(exact=False))
        length = enter(request, *arguments, **options)
        try:
            self._made_by[request] = self._freshness.last_version(self.adapter(request))
        except HalError:  # it came from an adapter that this model lacks
            self.free(request)
            raise
        return length
