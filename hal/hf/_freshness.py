"""Notices when a model stops computing what it did, so that nothing cached outlives it."""

import itertools
import operator
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hal._cache.cache import KVCache
from hal._core.errors import HalError
from hal.hf._call import Call, token_local
from hal.hf._hooks import HookedModel
from hal.hf._identity import identity, switches
from hal.hf._overrides import Override
from hal.hf._stateful import Stateful, from_zero_state

_PROBE_POSITION = 3  # at 0, RoPE does nothing
_LEAST_TOLERANCE = 1e-6
_HOOKS = "_forward_hooks", "_forward_pre_hooks"


@dataclass(eq=False)
class Version:
    """The model, under one adapter, for as long as it computes the same thing. Versions compare by identity."""

    probe: torch.Tensor
    switches: list[str]


class Freshness:
    """Watches a model, and drops the prefixes of its `pools` when it has changed.

    Its modules' attributes are cheap to compare, so they are compared every time. When one differs, or after
    `doubt`, the weights are stamped and one token is run as a probe.
    """

    def __init__(self, hooked: HookedModel, stateful: Sequence[Stateful], has_store: bool) -> None:
        self._decoding = from_zero_state(stateful, hooked.device)
        self._hooked, self._has_store = hooked, has_store
        self._identities: dict[bool, str] = {}
        self._unexplained = False
        """The probe has changed though no attribute or weight did, as when the model reads a global variable."""
        self.pools: weakref.WeakSet[KVCache] = weakref.WeakSet()
        self._versions: dict[str | None, Version] = {}
        self._probes: dict[str | None, torch.Tensor] = {}
        self._stamp, self._switches = _weights_stamp(hooked.model), switches(hooked.modules)
        self._attributes = _Attributes(hooked)
        self.idle = False
        """Whether a call of the engine has ended since the last probe. Many requests in a row need only one."""
        self._tolerance = _LEAST_TOLERANCE
        if hooked.device.type != "cpu":  # on a GPU, two runs need not round alike
            self._tolerance += 4 * _distance(self._probe(None), self._probe(None))

    def doubt(self) -> None:
        """Makes the next call of `versions` look at the weights and run the probe again."""
        self._probes.clear()
        self.idle = False

    def versions(self, adapters: Iterable[str | None]) -> dict[str | None, Version]:
        """The model's current version under each adapter. If one has changed, all prefixes are dropped."""
        if self._attributes.changed():
            self._hooked.find_parts()
            self.doubt()
        if not self._probes:
            self._check_weights()
        if self._has_store or self._identities:  # the model's name describes it under its active adapter
            self._version(None)
        return {adapter: self._version(adapter) for adapter in adapters}

    def identity(self, *, exact: bool) -> str:
        """The model's name in a store (`exact`) or in a transfer. It reads every weight, so it is kept."""
        if exact not in self._identities:
            modules = self._hooked.modules
            no_hooks: list[Override] = [
                (module, name, {}) for module in modules for name in _HOOKS if vars(module)[name]
            ]
            probe = self._probe(None)
            hooks_matter = bool(no_hooks) and _distance(self._probe(None, no_hooks), probe) > self._tolerance
            behaviour = probe if hooks_matter or self._unexplained else None
            self._identities[exact] = identity(self._hooked.model, behaviour, exact=exact)
            self._versions.setdefault(None, Version(probe, switches(modules)))
        return self._identities[exact]

    def forget_identity(self) -> None:
        self._identities.clear()

    def last_version(self, adapter: str | None) -> Version:
        return self._versions.get(adapter) or self.versions([adapter])[adapter]

    def _version(self, adapter: str | None) -> Version:
        runs_under = self._hooked.adapters.resolve(adapter)
        if runs_under not in self._probes:
            self._probes[runs_under] = self._probe(runs_under)
            self._attributes, self._switches = _Attributes(self._hooked), switches(self._hooked.modules)
        probe, known = self._probes[runs_under], self._versions.get(adapter)
        if known is not None:
            same_probe = known.probe is probe or _distance(probe, known.probe) <= self._tolerance
            if same_probe and known.switches == self._switches:
                return known
            before = dict(self._identities)
            self._drop_prefixes()
            if adapter is None and any(self.identity(exact=exact) == name for exact, name in before.items()):
                self._unexplained = True
                self._drop_prefixes()
        self._versions[adapter] = Version(probe, self._switches)
        return self._versions[adapter]

    def _drop_prefixes(self) -> None:
        self.forget_identity()
        for pool in self.pools:
            pool.reset_prefixes()

    def _check_weights(self) -> None:
        stamp = _weights_stamp(self._hooked.model)
        if [each[:2] for each in stamp] != [each[:2] for each in self._stamp]:
            raise HalError("The model's weights have changed in number, dtype or device. Make a new Engine for it.")
        if stamp != self._stamp:
            self._versions.clear()
            self._drop_prefixes()
            self._stamp = stamp

    def _probe(self, adapter: str | None, changes: Iterable[Override] = ()) -> torch.Tensor:
        """A digest of every layer's queries, keys and values, and of the logits, for one token."""
        hooked = self._hooked
        digests: list[torch.Tensor] = []

        def attend(call: Call) -> torch.Tensor:
            digests.extend(each.sum(-1, dtype=torch.float32).flatten() for each in (call.q, call.key, call.value))
            return token_local(call)

        # Programs hook the embedding to watch the tokens that run, and must not see the probe's.
        unhooked = hooked.embedding, "_call_impl", hooked.embedding.forward
        overrides = [unhooked, *self._decoding, *changes, *hooked.adapters.switched_to(adapter)]
        logits, _ = hooked.logits(hooked.trial_tokens(1), [_PROBE_POSITION], attend, overrides=overrides)
        return torch.cat([*digests, logits[0, :256]]).cpu().double().nan_to_num(0.0, 0.0, 0.0)


def _distance(probe: torch.Tensor, known: torch.Tensor) -> float:
    return float((probe - known).norm() / known.norm().clamp_min(1e-300)) if probe.shape == known.shape else 1.0


def _weights_stamp(model: Any) -> list[tuple[object, ...]]:
    """Each weight's dtype and device, then what changes when the weight does."""
    return [(each.dtype, each.device, each.data_ptr(), _writes(each), _sample(each)) for each in model.parameters()]


def _writes(weight: torch.Tensor) -> int:
    return 0 if weight.is_inference() else weight._version  # noqa: SLF001 (torch has no public counter)


def _sample(weight: torch.Tensor) -> str:
    """Its first numbers, because torch does not track changes through `.data`, by which adapters are merged."""
    if type(weight) is not torch.nn.Parameter or weight.is_meta or not weight.numel():
        return ""
    first = weight.detach()[None][(0,) * weight.ndim]
    return repr(first.reshape(-1)[:8].tolist())  # as text, so that a NaN equals itself


class _Attributes:
    """Which object each module's attribute is, down to the entries of its dicts, and each weight's count of writes."""

    def __init__(self, hooked: HookedModel) -> None:
        own = [vars(module) for module in hooked.modules]
        self._dicts = own + [value for each in own for value in each.values() if isinstance(value, dict)]
        self._weights = list(hooked.model.parameters())
        self._objects, self._writes = self._read()

    def changed(self) -> bool:
        objects, writes = self._read()
        same_objects = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return not same_objects or writes != self._writes

    def _read(self) -> tuple[list[object], list[int]]:
        objects = itertools.chain.from_iterable(map(dict.values, filter(None, self._dicts)))
        return list(objects), list(map(_writes, self._weights))
