"""Finds backend classes through entry points in the group `hal`."""

import functools
from dataclasses import dataclass
from importlib import metadata

import pluggy

from hal._backend.backend import Backend
from hal._core.errors import HalError, summarise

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
