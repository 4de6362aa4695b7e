"""Runs a transformers causal model on a paged cache. Needs the extra `hf`."""

from importlib.util import find_spec

from hal._core.errors import UnavailableError


class _MissingExtraError(UnavailableError, ImportError):
    """Both what hal raises and what a guarded import expects."""


if find_spec("transformers") is None:
    raise _MissingExtraError("hal.hf needs transformers. Install it with: pip install 'kv-hal[hf]'")

from hal.hf._engine import Engine, generate  # noqa: E402

__all__ = ["Engine", "generate"]
