"""Changes attributes of a model's parts for one thread, while every other thread sees them as they were.

An object's class is replaced, while it is needed, by a subclass in which the attribute is a descriptor.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType

Override = tuple[object, str, object]
"""An object, the name of an attribute, and the value that the attribute takes."""

_values: ContextVar[Mapping[tuple[int, str], object]] = ContextVar("hal.hf overrides", default=MappingProxyType({}))
_swapped: dict[int, tuple[type, list[str]]] = {}
"""By an object's id, its own class and the name of each override that some thread holds on it."""
_swapping = threading.Lock()


@contextlib.contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    listed = list(overrides)
    token = _values.set({**_values.get(), **{(id(owner), name): value for owner, name, value in listed}})
    held = []
    try:
        with _swapping:
            for owner, name, _ in listed:
                _swapped.setdefault(id(owner), (type(owner), []))[1].append(name)
                held.append((owner, name))
                _settle_class(owner)
        yield
    finally:
        _values.reset(token)
        with _swapping:
            for owner, name in held:
                _swapped[id(owner)][1].remove(name)
                _settle_class(owner)


def _settle_class(owner: object) -> None:
    own_class, names = _swapped[id(owner)]
    object.__setattr__(owner, "__class__", _subclass(own_class, frozenset(names)) if names else own_class)
    if not names:
        del _swapped[id(owner)]


class _Local:
    """An attribute that has this thread's value if there is one, and is otherwise as in the class `base`."""

    def __init__(self, base: type, name: str) -> None:
        self._base, self._name = base, name

    def __get__(self, owner: object, _subclass: type) -> object:
        if owner is None:
            return getattr(self._base, self._name)
        values, key = _values.get(), (id(owner), self._name)
        if key in values:
            return values[key]
        if self._name in vars(owner):
            return vars(owner)[self._name]
        inherited = inspect.getattr_static(self._base, self._name)
        return inherited.__get__(owner, self._base) if hasattr(inherited, "__get__") else inherited

    def __set__(self, owner: object, value: object) -> None:
        vars(owner)[self._name] = value


@functools.cache
def _subclass(base: type, names: frozenset[str]) -> type:
    # transformers finds some of a class's settings by its name.
    members = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), members | {name: _Local(base, name) for name in names})
