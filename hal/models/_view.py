"""Checked reads of a config's values."""

from collections.abc import Callable, Sequence
from typing import Any

from hal._core import values
from hal._core.errors import HalError

_MOST_SIZE = 2**20


class View:
    """A config's values. `get` gives a key's value or None, and `declares` says whether the model reads the key."""

    def __init__(self, family: str, get: Callable[[str], Any], declares: Callable[[str], bool]) -> None:
        self.family, self.get, self.declares = family, get, declares

    def option(self, key: str) -> Any:
        """A key's value, or None if the model does not read that key. Files often carry such stray keys."""
        return self.get(key) if self.declares(key) else None

    def size(self, key: str, least: int = 1, most: int = _MOST_SIZE) -> int:
        value = self.get(key)
        if value is None:
            raise HalError(f"The config lacks {key}, which the cache's size depends on. Add it.")
        return values.integer(key, value, least, most)

    def listed(self, key: str, count: int) -> Sequence[Any]:
        """A value with an entry for each layer."""
        items = self.get(key)
        if not isinstance(items, list | tuple) or len(items) != count:
            raise HalError(f"{key} must list each of the {count} layers, but is {values.show(items)}. Mend the config.")
        return items

    def width_of_a_head(self) -> int:
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        if hidden % heads:
            raise HalError(f"hidden_size {hidden} is no multiple of num_attention_heads {heads}. Add head_dim.")
        return hidden // heads
