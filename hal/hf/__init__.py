"""Runs transformers models on kv-hal. It needs transformers 5.17 or later.

Importing it registers `attn_implementation="kv_hal"`.
"""

from importlib.util import find_spec

from hal._core.errors import UnavailableError


class _MissingExtraError(UnavailableError, ImportError):
    """It is a `HalError`, and also the `ImportError` that a guarded import expects."""


if find_spec("transformers") is None:
    raise _MissingExtraError("hal.hf needs transformers. Run `pip install 'transformers>=5.17'`.")

from hal.hf._cache import PagedCache  # noqa: E402
from hal.hf._engine import Engine, generate  # noqa: E402

__all__ = ["Engine", "PagedCache", "generate"]
