"""The engine's pool, which checks the model's identity whenever a request enters, leaves or runs."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Collection, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from hal._cache.cache import KVCache
from hal._core import values
from hal._core.errors import HalError
from hal._store.stats import StoreStats
from hal.hf._cache.config import PoolConfig
from hal.hf._engine import old_snapshots
from hal.hf._engine.old_prefixes import OldPrefixes
from hal.hf._inspect.identity import Identity
from hal.hf._inspect.runner import ModelRunner
from hal.transfer import HeadShard, Snapshot
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import ModelRule
from hal.transfer._snapshot.snapshot import snapshot_list

_ON_TRUST = ":on trust"
"""Ends the name with which a request leaves, if it arrived under another name than the model's own."""


@dataclasses.dataclass(frozen=True)
class _Origin:
    """Where a request's keys came from."""

    digest: str
    """That of the model under which it may go on."""
    is_foreign: bool = False
    """It arrived under another name than the model's own."""
    is_mixed: bool = False
    """The model changed in the course of one of its steps."""
    is_announced: bool = False
    """A peer has been told its model, perhaps before it had any keys."""


class _Rule(ModelRule):
    """Takes the name that the caller gave, or else any name of this model. It shares only exactly this model's keys."""

    identity: Identity
    is_given: bool
    offered: str | None = None

    def takes(self, source: Manifest) -> bool:
        name = self.offered = source.model
        if self.is_given:
            return name == self
        return (
            name is None
            or self.identity.is_named_by(name)
            or self.identity.is_rounding_of(name, source.num_tokens or 0)
        )

    def shares(self, name: str | None) -> bool:
        return self.identity.is_named_by(name) and not str(name).endswith(_ON_TRUST)


class EngineCache(KVCache):
    """It drops stale prefixes before a request enters, and knows which model made each request."""

    def __init__(
        self,
        runner: ModelRunner,
        pool_config: PoolConfig,
        identity: Identity,
        frozen: bool,
        store_stats: StoreStats | None = None,
        **arguments: Any,
    ) -> None:
        self._runner, self._pool_config, self._identity, self._frozen = runner, pool_config, identity, frozen
        self._has_store = arguments["prefix_store"] is not None
        self._origins: dict[Hashable, _Origin] = {}
        self._prefix_digests: dict[str | None, str] = {}
        """For each adapter, the digest of the model that made its prefixes."""
        self._store_digest: str | None = None
        # A rank that holds a part of a model has other weights than its peers, and so another name.
        shard = [HeadShard(spec.num_kv_heads) for spec, _ in pool_config.specs]
        super().__init__(**pool_config.arguments, **arguments, model="hal.hf" if self._has_store else None, shard=shard)
        if self._store is not None:
            self._store.label = getattr(runner.model, "name_or_path", "") or type(runner.model).__name__
            self._store.records.add(**vars(store_stats) if store_stats else {})
            if pool_config.info.compressed and not pool_config.info.extends_masks:
                self._store.older_layouts.append(partial(OldPrefixes, pool_config.info))
            self.reset_prefixes()

    def add(self, request: Hashable, tokens: Any, *, adapter: str | None = None, **options: Any) -> int:
        self.check_model([adapter])
        return self.add_unchecked(request, tokens, adapter=adapter, **options)

    def add_unchecked(self, request: Hashable, tokens: Any, **options: Any) -> int:
        """For the engine's own loop, when none of the caller's code has run since `check_model`."""
        hit = super().add(request, tokens, **options)
        self._origins[request] = _Origin(self.model_digest)
        return hit

    def import_sequence(self, request: Hashable, snapshots: Any, *arguments: Any, **options: Any) -> int:
        listed = [old_snapshots.without_copies(each, self._pool_config) for each in snapshot_list(snapshots)]
        listed = [old_snapshots.with_index_layers(each, self._pool_config) for each in listed]
        self.check_model([None, *self._prefix_digests])
        if options.get("model") is None and listed and old_snapshots.is_old_name(listed[0].model):
            has_own_code = self._identity.description.has_own_code
            if old_snapshots.came_from(self._runner, self._pool_config, listed, has_own_code):
                options["model"] = listed[0].model
        return self._arrive(super().import_sequence, request, listed, *arguments, **options)

    def receive_sequence(self, request: Hashable, *arguments: Any, **options: Any) -> int:
        self.check_model([None, *self._prefix_digests])
        return self._arrive(super().receive_sequence, request, *arguments, **options)

    def export_sequence(self, request: Hashable, *arguments: Any, **options: Any) -> Snapshot:
        return super().export_sequence(request, *arguments, **self._named(request, options))

    def send_sequence(self, request: Hashable, *arguments: Any, **options: Any) -> None:
        super().send_sequence(request, *arguments, **self._named(request, options))

    def stream_sequence(self, request: Hashable, *arguments: Any, **options: Any) -> AbstractContextManager[None]:
        return super().stream_sequence(request, *arguments, **self._named(request, options))

    def reset_prefixes(self, *, model: str | None = None) -> None:
        self._forget_prefixes(model)  # first, so that nothing stale stays if naming the model is interrupted
        if self._has_store or self._frozen:
            self._identity.read()
        if model is None:
            self._name_in_store()
        else:
            self._store_digest = self.model_digest

    def fork(self, parent: Hashable, child: Hashable) -> None:
        super().fork(parent, child)
        self._origins[child] = self._origins[parent]

    def free(self, request: Hashable) -> None:
        super().free(request)
        self._origins.pop(request, None)

    def check_model(self, adapters: Collection[str | None]) -> str:
        """Returns the model's digest. It drops all prefixes if another model made those of these adapters."""
        for adapter in adapters:
            self._runner.adapters.resolve(adapter)
        if self._frozen:
            return self.model_digest
        digest = self._identity.read()
        is_stale = any(self._prefix_digests.get(adapter, digest) != digest for adapter in adapters)
        if is_stale or self._identity.description.unreadable or (self._has_store and self._store_digest != digest):
            self._forget_prefixes()
            self._name_in_store()
        self._prefix_digests |= dict.fromkeys(adapters, digest)
        return digest

    def require_fresh(self, requests: Collection[Hashable]) -> None:
        """Refuses requests that hold keys from a model that has since changed."""
        digest = self.check_model({self.adapter(request) for request in requests})
        for request in requests:
            origin = self._origins.get(request, _Origin(""))
            if origin.digest != digest:
                if self.length(request) or origin.is_announced:
                    raise HalError(
                        f"The model has changed since request {values.show(request)} got its keys. "
                        "Free the request, and add it again."
                    )
                self._origins[request] = _Origin(digest)

    def note_own_changes(self, read_all: bool) -> None:
        """Before a step commits: if its forward pass changed the model, its requests go on, but share nothing."""
        before, adapters = self.model_digest, list(self._prefix_digests)
        if self._frozen or (not read_all and self._identity.description.is_current()):
            return
        if self._identity.read() != before:
            logging.getLogger(__name__).info("A step changed the model, so its keys are not shared.")
            self._forget_prefixes()
            self._prefix_digests = dict.fromkeys(adapters, "")  # for requests that enter before the next check
            for request, origin in self._origins.items():
                if origin.digest == before:
                    self._origins[request] = dataclasses.replace(origin, digest=self.model_digest, is_mixed=True)

    @property
    def model_digest(self) -> str:
        """That of the model when it was last checked."""
        return "" if self._frozen else self._identity.digest

    def _forget_prefixes(self, model: str | None = None) -> None:
        super().reset_prefixes(model=model)
        self._prefix_digests.clear()
        self._store_digest = None

    def _name_in_store(self) -> None:
        if not self._has_store:
            return
        if unreadable := self._identity.description.unreadable:
            message = f"The model cannot be named, as it uses {unreadable}. It does not use the prefix store."
            warnings.warn(message, stacklevel=1)
        else:
            super().reset_prefixes(model=self._identity.name())
            self._store_digest = self.model_digest

    def _named(self, request: Hashable, options: dict[str, Any]) -> dict[str, Any]:
        """The options of a transfer, with the name of the request's model unless the caller gives one."""
        if options.get("model") is not None or request not in self:
            return options
        self.require_fresh([request])
        origin = self._origins[request]
        if cause := "state that changes as it runs" if origin.is_mixed else self._identity.description.unreadable:
            raise HalError(f"The model cannot be named, as it uses {cause}. Pass the same model= on both sides.")
        self._origins[request] = dataclasses.replace(origin, is_announced=True)
        return options | {"model": self._identity.name() + (_ON_TRUST if origin.is_foreign else "")}

    def _arrive(self, enter: Callable[..., int], request: Hashable, *arguments: Any, **options: Any) -> int:
        identity, given = self._identity, options.get("model")
        if given is None:
            unreadable = identity.description.unreadable
            rule = _Rule(f"a model that cannot be named, as it uses {unreadable}" if unreadable else identity.name())
        else:
            values.instance("model", given, str)
            rule = _Rule(given)
        rule.identity, rule.is_given, digest = identity, given is not None, self.model_digest
        length = enter(request, *arguments, **options | {"model": rule})
        try:
            self._runner.adapters.resolve(adapter := self.adapter(request))
        except HalError:  # it came from an adapter that this model lacks
            self.free(request)
            raise
        self._prefix_digests.setdefault(adapter, digest)
        self._origins[request] = _Origin(digest, is_foreign=not rule.shares(rule.offered))
        return length
