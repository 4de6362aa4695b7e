"""Finds backend classes through entry points in the group `hal`, and chooses among them."""

import functools
import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

import pluggy
import torch

from hal._backend.backend import Backend, parse_device
from hal._backend.capabilities import attention_reasons
from hal._core import values
from hal._core.errors import HalError, UnavailableError, UnsupportedError, summarise
from hal._core.specs import AttentionSpec, CacheSpec

_logger = logging.getLogger(__name__)

CONTRACT_VERSION = 1

hookimpl = pluggy.HookimplMarker("hal")
"""Marks a plugin's `hal_backends()` function, which returns the list of `Backend` classes that it offers."""
_hookspec = pluggy.HookspecMarker("hal")


class _Hooks:
    @_hookspec
    def hal_backends(self) -> list[type[Backend]] | None:
        """The backend classes that a plugin offers."""


@dataclass(frozen=True)
class Offer:
    """A backend class, or the reason why a plugin could not give one."""

    name: str
    source: str
    backend_class: type[Backend] | None = None
    error: str | None = None


@functools.cache
def discover() -> tuple[Offer, ...]:
    """Every offer, best first. Each plugin is loaded by itself, so a broken one hides no other."""
    offers: list[Offer] = []
    # Ours come first, so that no plugin can take over a built-in name.
    for entry in sorted(metadata.entry_points(group="hal"), key=lambda e: (_package(e) != "kv-hal", e.name, e.value)):
        source = f"{entry.value} ({_package(entry)})"
        try:
            classes = _load(entry)
        except (Exception, SystemExit) as error:
            _logger.info("Plugin %s failed to load", source, exc_info=True)
            reason = f"Plugin {source} failed to load: {summarise(error)}. Mend or uninstall it."
            offers.append(Offer(entry.name, source, error=reason))
            continue
        for offered in classes:
            if not any(offer.backend_class is offered for offer in offers):
                offers.append(_vet(offered, entry.name, source, offers))
    return tuple(sorted(offers, key=_rank))


def _package(entry: metadata.EntryPoint) -> str:
    return str(entry.dist.name).replace("_", "-") if entry.dist else "unknown package"


def _load(entry: metadata.EntryPoint) -> list[object]:
    manager = pluggy.PluginManager("hal")
    manager.add_hookspecs(_Hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    classes = [offered for result in manager.hook.hal_backends() for offered in result]
    if not classes:
        raise HalError("it offers no backend through `@hal.hookimpl def hal_backends()`")
    return classes


def _vet(offered: object, entry_name: str, source: str, earlier: list[Offer]) -> Offer:
    if not (isinstance(offered, type) and issubclass(offered, Backend)):
        return Offer(entry_name, source, error=f"Plugin {source} offers {offered!r}. Offer a subclass of hal.Backend.")
    name = getattr(offered, "name", None)
    if not isinstance(name, str) or not name:
        return Offer(entry_name, source, error=f"{offered.__name__} in {source} needs a class attribute `name`.")
    if offered.contract_version != CONTRACT_VERSION:
        error = (
            f"It was written for plugin contract version {offered.contract_version}, and this kv-hal has version "
            f"{CONTRACT_VERSION}. Install matching releases of the two."
        )
    elif not isinstance(offered.priority, int):
        error = f"Its priority is {offered.priority!r}. Make it an integer."
    elif owner := next((offer for offer in earlier if offer.name == name and offer.backend_class), None):
        error = f"The name {name!r} belongs to {owner.source}. Give the backend in {source} another."
    else:
        return Offer(name, source, offered)
    return Offer(name, source, error=error)


def _rank(offer: Offer) -> tuple[bool, int, int, str]:
    if offer.backend_class is None:
        return True, 0, 0, offer.name
    # A subclass that merely inherits a priority does not displace its parent.
    return False, -offer.backend_class.priority, len(offer.backend_class.__mro__), offer.name


def get_backend(
    name: str | None = None,
    *,
    spec: CacheSpec | None = None,
    attention: AttentionSpec | None = None,
    device: str | torch.device | None = None,
    require_device: bool = True,
    arch: str | None = None,
) -> Backend:
    """Returns the best available backend that serves the specs, or the one that is named.

    A backend that is named is never swapped for another. Falling back to the slow `reference` backend gives a warning.

    Args:
        name: A backend's name, such as `"cpu"` or `"cuda"`. The default is that in `HAL_BACKEND`, if it is set.
        spec: A cache that the backend must serve.
        attention: Attention that the backend must serve.
        device: The device to run on. By default each backend uses its own.
        require_device: With False, the named backend is returned even if its device is absent. It can then answer
            `unsupported` and `get_kv_cache_shape`.
        arch: The chip that the named backend answers for, such as `"gfx942"`.

    Raises:
        UnavailableError: If the named backend does not exist or cannot run here, or if no backend can.
        UnsupportedError: If the named backend cannot serve the specs, or if none can. The message gives the reasons.
        HalError: If `arch` or `require_device=False` is given without a name.
    """
    if spec is not None:
        values.instance("spec", spec, CacheSpec)
    if attention is not None:
        values.instance("attention", attention, AttentionSpec)
    values.flag("require_device", require_device)
    options: dict[str, object] = {}
    if device is not None:
        options["device"] = parse_device(device)
    if arch is not None:
        options["arch"] = values.instance("arch", arch, str)
    origin = "name"
    if name is None and (chosen := os.environ.get("HAL_BACKEND", "").strip()):
        name, origin = chosen, "HAL_BACKEND"
    if name is None:
        if arch is not None or not require_device:
            raise HalError("arch and require_device=False describe one backend. Name it too: get_backend('rocm', ...).")
        return _best(options, spec, attention)
    backend = construct(_named(values.instance("name", name, str), origin), options)
    if require_device and (reason := why_unavailable(backend)):
        raise UnavailableError(f"Backend {backend.name} is unavailable. {reason}")
    if reasons := _reasons(backend, spec, attention):
        raise UnsupportedError(" ".join(reasons))
    return backend


def backend_for(
    layers: Sequence[tuple[CacheSpec, AttentionSpec]],
    backend: Backend | str | None = None,
    device: torch.device | None = None,
) -> Backend:
    """One backend that serves all of a model's layers: the given or named one, or else the best."""
    distinct = list(dict.fromkeys(layers))
    if backend is None:
        # The layer that is hardest to serve decides.
        candidates = [get_backend(spec=spec, attention=attention, device=device) for spec, attention in distinct]
        backend = min(candidates, key=lambda each: (any(each.unsupported(*pair) for pair in distinct), -each.priority))
    elif isinstance(backend, str):
        backend = get_backend(backend, device=device)
    values.instance("backend", backend, Backend)
    if device is not None and backend.device != device:
        raise HalError(f"The model is on {device}, but the backend is on {backend.device}. Move the model with .to().")
    for pair in distinct:
        if reasons := backend.unsupported(*pair):
            raise UnsupportedError(f"Layer {layers.index(pair)}: {' '.join(reasons)}")
    return backend


def construct(offer: Offer, options: dict[str, object]) -> Backend:
    if offer.backend_class is None:
        raise UnavailableError(f"Backend {offer.name} is unavailable. {offer.error}")
    try:
        return offer.backend_class(**options)  # type: ignore[arg-type]
    except HalError:
        raise
    except Exception as error:
        raise UnavailableError(f"Backend {offer.name} of {offer.source} failed to start: {summarise(error)}") from error


def why_unavailable(backend: Backend) -> str | None:
    try:
        return backend.unavailable()
    except Exception as error:
        _logger.info("Backend %s failed to look for its device", backend.name, exc_info=True)
        return f"Looking for its device failed: {summarise(error)}"


def _named(name: str, origin: str) -> Offer:
    offers = discover()
    found = [offer for offer in offers if offer.name.lower() == name.strip().lower() or offer.name == name]
    if found:
        return min(found, key=lambda offer: offer.name != name)
    known = ", ".join(offer.name for offer in offers if offer.backend_class) or "none: install kv-hal with pip"
    broken = "".join(f" {offer.error}" for offer in offers if offer.error)
    raise UnavailableError(f"There is no backend with {origin} {values.show(name)}. Installed: {known}.{broken}")


def _reasons(backend: Backend, spec: CacheSpec | None, attention: AttentionSpec | None) -> list[str]:
    if spec is not None:
        return backend.unsupported(spec, attention)
    if attention is None:
        return []
    offer = backend.capabilities
    reasons = attention_reasons(backend.name, offer, attention)
    if attention.dtype is not None and attention.dtype not in (*offer.query_dtypes, *offer.dtypes):
        reasons.append(f"{backend.name} does not support query dtype {attention.dtype}.")
    return reasons


def _best(options: dict[str, object], spec: CacheSpec | None, attention: AttentionSpec | None) -> Backend:
    passed_over: list[str] = []
    any_available = False
    for offer in discover():
        try:
            backend = construct(offer, options)
            if reason := why_unavailable(backend):
                raise UnavailableError(reason)
            if backend.emulated:
                raise UnavailableError(f"It only emulates its device on {backend.device}.")
            any_available = True
            reasons = _reasons(backend, spec, attention) if backend.capabilities.dtypes else ["It declares no dtype."]
        except Exception as error:  # a plugin's fault must not hide the candidates after it
            reasons = [summarise(error)]
        if not reasons:
            if backend.priority <= 0:
                listed = "".join(passed_over)
                warnings.warn(f"Falling back to the slow {backend.name} backend.{listed}", stacklevel=3)
            return backend
        _logger.debug("Backend %s is passed over: %s", offer.name, " ".join(reasons))
        passed_over.append(f"\n  {offer.name}: {' '.join(reasons)}")
    kind = UnsupportedError if any_available else UnavailableError
    raise kind("No backend can serve this request." + ("".join(passed_over) or " None is installed: reinstall kv-hal."))
