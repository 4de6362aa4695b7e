"""One contract for the paged KV cache and attention, on any device. Start at `get_backend`."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# The public names load on first use. They need torch, which takes seconds to import, and the `hal` command
# must be in charge of Ctrl-C before then.
if TYPE_CHECKING:
    from hal._public import *  # noqa: F403
else:

    def _load() -> dict[str, object]:
        public = importlib.import_module("hal._public")
        for name in ("__all__", *public.__all__):
            globals().setdefault(name, getattr(public, name))  # a name that a program has patched stays so
        return globals()

    def __getattr__(name: str) -> object:
        if (name == "__all__" or not name.startswith("_")) and name in _load():
            return globals()[name]
        raise AttributeError(f"module 'hal' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(_load())
