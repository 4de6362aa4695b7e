"""The process's and the environment's preferred layout."""

import os

from hal._core.errors import HalError
from hal._core.values import show

_VARIABLE = "HAL_KV_CACHE_LAYOUT"
_preferred: str | None = None


def parse_layout(layout: object, source: str = "layout") -> str:
    name = "".join(layout.split()).upper() if isinstance(layout, str) else None
    if name not in ("NHD", "HND"):
        raise HalError(f"{source} is {show(layout)}, which is no layout. Use 'NHD' or 'HND'.")
    return str(name)


def set_kv_cache_layout(layout: str | None) -> None:
    """Prefer "NHD" or "HND" for layers whose spec names no layout. None clears the preference."""
    global _preferred
    _preferred = None if layout is None else parse_layout(layout)


def get_kv_cache_layout() -> str | None:
    """The process's preference, else HAL_KV_CACHE_LAYOUT's, else None (each backend's default)."""
    if _preferred is not None:
        return _preferred
    text = os.environ.get(_VARIABLE, "")
    return parse_layout(text, _VARIABLE) if text.strip() else None
