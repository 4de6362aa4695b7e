"""What a kernel that has never run on its device is compared with, before its first use there."""

import logging
from collections.abc import Callable

import torch

import hal

_logger = logging.getLogger(__name__)


def attempt(backend: hal.Backend, what: str, compare: Callable[[], str | None]) -> str | None:
    """An error counts against the kernel, and so does a flag that it sets. A lack of memory says nothing about it."""
    try:
        fault = compare()
        backend.check_errors()
    except Exception as error:
        if any(isinstance(each, MemoryError | torch.OutOfMemoryError) for each in (error, error.__context__)):
            raise
        _logger.info("A kernel raised in %s", what, exc_info=True)
        return f"It raised {type(error).__name__} in {what} ({' '.join(str(error).split())})."
    return fault
