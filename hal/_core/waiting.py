"""Waits that a deadline or Ctrl-C can end. Neither reaches a thread that is inside a library's native call."""

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from hal._core.errors import HalError, summarise

_T = TypeVar("_T")
_SIGNAL_CHECK_SECONDS = 0.2  # a signal that another thread receives does not wake the main one


def in_background(call: Callable[[], _T], future: Future[_T], name: str) -> None:
    """Runs `call` in a thread that the process does not wait for at its exit, unlike an executor's.

    The caller makes the future, so that it can still cancel or await the call if Ctrl-C lands in here.
    """

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError as error:
        raise HalError(f"Cannot start a thread for a transfer ({summarise(error)}). Free some memory.") from None


def wait_for_any(*futures: Future[Any], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not any(future.done() for future in futures) and (left := deadline - time.monotonic()) > 0:
        concurrent.futures.wait(futures, min(left, _SIGNAL_CHECK_SECONDS), concurrent.futures.FIRST_COMPLETED)
