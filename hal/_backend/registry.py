"""Chooses a backend."""

import os
import warnings
from collections.abc import Sequence

import torch

from hal._backend.backend import Backend, parse_device
from hal._backend.capabilities import attention_reasons
from hal._backend.plugins import Offer, discover
from hal._core import values
from hal._core.errors import HalError, UnavailableError, UnsupportedError, summarise
from hal._core.specs import AttentionSpec, CacheSpec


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
        return f"Looking for its device failed: {summarise(error)}"


def _named(name: str, origin: str) -> Offer:
    offers = discover()
    for matches in (lambda known: known == name, lambda known: known.lower() == name.strip().lower()):
        for offer in offers:
            if matches(offer.name):  # type: ignore[no-untyped-call]
                return offer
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
        passed_over.append(f"\n  {offer.name}: {' '.join(reasons)}")
    kind = UnsupportedError if any_available else UnavailableError
    raise kind("No backend can serve this request." + ("".join(passed_over) or " None is installed: reinstall kv-hal."))
