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
    """Sets the layout that this process prefers for new layers whose spec names none.

    Args:
        layout: `"NHD"` or `"HND"`. None clears the preference.

    Raises:
        HalError: If `layout` is anything else.
    """
    global _preferred
    _preferred = None if layout is None else parse_layout(layout)


def get_kv_cache_layout() -> str | None:
    """Returns the preferred layout: that of `set_kv_cache_layout`, or else that of `HAL_KV_CACHE_LAYOUT`.

    Returns:
        `"NHD"` or `"HND"`, or None if neither is set, in which case each backend uses its own default.

    Raises:
        HalError: If the variable is used and names no layout.
    """
    if _preferred is not None:
        return _preferred
    text = os.environ.get(_VARIABLE, "")
    return parse_layout(text, _VARIABLE) if text.strip() else None
