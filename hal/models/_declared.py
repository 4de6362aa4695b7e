"""The cache format that a quantised checkpoint's config declares. Each tool that makes one has its own key."""

from collections.abc import Iterator, Mapping
from typing import Any

from hal._core import values

KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_dtype", "kv_cache_quant_config")
_PARENTS = ("text_config", "quantization_config", "compression_config", "quantization")
_MOST_DEPTH = 3
_FORMATS = {"fp8": "fp8", "float8": "fp8", "int8": "int8", "int4": "int4"}


def declared_format(config: Mapping[str, Any]) -> str | None:
    """A note for the user that names the declared format, or None if the config declares none."""
    for key, declared in _declarations(config, _MOST_DEPTH):
        if isinstance(declared, Mapping) and "num_bits" in declared:
            declared = f"{declared.get('type', 'int')}{declared['num_bits']}"
        name = next((name for word, name in _FORMATS.items() if word in str(declared).lower()), None)
        if name is None:
            return f"The config declares a cache format of {values.show(declared)} in {key}, which is not applied."
        return f"The config declares an {name} cache in {key}. That format is used only if you ask for it by dtype."
    return None


def _declarations(part: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    yield from ((key, part[key]) for key in KEYS if part.get(key) and part[key] != "auto")
    for parent in _PARENTS if depth else ():
        if isinstance(part.get(parent), Mapping):
            yield from _declarations(part[parent], depth - 1)
