"""kv-hal in transformers. Importing it makes attn_implementation="kv_hal" work. Needs the extra `hf`."""

from importlib.util import find_spec

from hal._core.errors import UnavailableError


class _MissingExtraError(UnavailableError, ImportError):
    """Both what hal raises and what a guarded import expects."""


if find_spec("transformers") is None:
    raise _MissingExtraError('hal.hf needs transformers. In the folder of kv-hal, run: pip install ".[hf]"')

from hal.hf._engine import Engine, generate  # noqa: E402
from hal.hf._interface import register as _register  # noqa: E402
from hal.hf._paged_cache import PagedCache  # noqa: E402

_register()

__all__ = ["Engine", "PagedCache", "generate"]
