"""The pool of a `PagedCache` and its copies, whose forward passes take turns."""

import sys
import threading
import traceback
import weakref
from collections.abc import Hashable
from typing import Any

from hal._cache.cache import KVCache
from hal.hf._interface import Route
from hal.hf._recipe import spare_memory

_SMALLEST_DEFAULT_POOL = 64 << 20
_SECONDS_BETWEEN_LOOKS = 0.05


class SharedPool:
    """`arguments` are KVCache's keywords. If they give no memory, there is room for `context` tokens a sequence."""

    def __init__(self, arguments: dict[str, Any], context: int) -> None:
        self.arguments, self.context = arguments, context
        self.cache = None if arguments["memory"] is None else KVCache(**arguments)
        self.dropped: list[Hashable] = []
        """The requests of copies that no longer exist. They are freed when the next turn begins."""
        self.turns = threading.Condition()
        self._turn: tuple[weakref.ref[Route], int] | None = None
        """The forward pass that has the turn, and its thread."""

    def for_batch(self, sequences: int) -> KVCache:
        if self.cache is None:
            sizing = {name: self.arguments[name] for name in ("layers", "backend", "max_truncate")}
            whole = KVCache.memory_for(lengths=[self.context] * sequences, **sizing)
            memory = spare_memory(self.arguments["backend"].device, max(whole, _SMALLEST_DEFAULT_POOL))
            self.cache = KVCache(**dict[str, Any](self.arguments, memory=memory))
        return self.cache

    def take_turn(self, route: Route) -> None:
        """Waits until no other copy has a step open. Nothing tells a cache that a forward pass failed, so it looks."""
        with self.turns:
            while self._turn is not None and (holder := self._turn[0]()) is not None and not holder.ended:
                if self._turn[1] == threading.get_ident() or not _runs_a_model(self._turn[1]):
                    holder.abandon()
                else:
                    self.turns.wait(_SECONDS_BETWEEN_LOOKS)
            self._turn = weakref.ref(route), threading.get_ident()
        while self.cache is not None and self.dropped:
            self.cache.free(self.dropped.pop())


def _runs_a_model(thread: int) -> bool:
    top = sys._current_frames().get(thread)  # noqa: SLF001 (it is documented)
    return top is not None and any(frame.f_code.co_name == "forward" for frame, _ in traceback.walk_stack(top))
