"""Memory for caches and snapshots."""

import collections
import contextlib
import errno
import logging
import math
import mmap
import weakref
from collections.abc import Iterator

import numpy as np
import torch

from hal._core.errors import HalError, summarise

_logger = logging.getLogger(__name__)
_HUGE_PAGE = 2 << 20
_spare_pages: collections.deque[mmap.mmap] = collections.deque(maxlen=1)


OUT_OF_MEMORY_TYPES = MemoryError, RuntimeError, OSError
"""The exceptions by which Python, torch and the system may say that memory ran out."""
_OUT_OF_MEMORY_WORDS = "can't allocate memory", "not enough memory", "out of memory", "bad_alloc"


def raise_if_out_of_memory(error: BaseException, what: str) -> None:
    """Raises a `HalError` if `error` says that memory ran out. Hot paths use this, as `allocating` costs more."""
    if (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or any(words in str(error) for words in _OUT_OF_MEMORY_WORDS)
    ):
        raise HalError(f"Cannot allocate memory for {what} ({summarise(error)}). Free some, or ask for less.") from None


@contextlib.contextmanager
def allocating(what: str) -> Iterator[None]:
    """Turns running out of memory, on the host or a device, into a `HalError`. It is also a decorator."""
    try:
        yield
    except OUT_OF_MEMORY_TYPES as error:
        raise_if_out_of_memory(error, what)
        raise


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    nbytes = math.prod(shape) * dtype.itemsize
    with _for_a_cache(nbytes, device):
        if device.type != "cpu" or not _is_mapped(nbytes):
            return torch.zeros(shape, dtype=dtype, device=device)
        return torch.frombuffer(_aligned(_new_pages(nbytes), nbytes), dtype=dtype).view(shape)


def recycled_bytes(nbytes: int) -> torch.Tensor:
    """Returns `nbytes` of host memory with any contents. Freed pages are reused, since fresh ones are slow."""
    if not _is_mapped(nbytes):
        return zeros((nbytes,), torch.uint8, torch.device("cpu"))
    with _for_a_cache(nbytes, torch.device("cpu")):
        pages = _take_spare(nbytes) or _new_pages(nbytes)
        owner = _aligned(pages, nbytes)
        weakref.finalize(owner, _keep, pages).atexit = False
        return torch.frombuffer(owner, dtype=torch.uint8)


@contextlib.contextmanager
def _for_a_cache(nbytes: int, device: torch.device) -> Iterator[None]:
    try:
        # An inference tensor would refuse the engine's own writes outside inference mode.
        with torch.inference_mode(False):
            yield
    except (OSError, OverflowError, MemoryError, RuntimeError, TypeError) as error:
        raise HalError(
            f"Cannot allocate {nbytes:,} bytes on {device} ({summarise(error)}). Ask for fewer blocks."
        ) from None


def _is_mapped(nbytes: int) -> bool:
    return nbytes >= _HUGE_PAGE and hasattr(mmap, "MAP_ANONYMOUS")


def _new_pages(nbytes: int) -> mmap.mmap:
    """Maps pages that cost nothing until they are touched. They are huge if possible, to spare the TLB."""
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _advise(pages, "MADV_HUGEPAGE")
    return pages


def _aligned(pages: mmap.mmap, nbytes: int) -> np.ndarray:
    offset = -np.frombuffer(pages, np.uint8, 1).ctypes.data % _HUGE_PAGE
    return np.frombuffer(pages, np.uint8, nbytes, offset)


def _take_spare(nbytes: int) -> mmap.mmap | None:
    """The freed pages, if they hold `nbytes` and waste no more than that."""
    try:
        pages = _spare_pages.pop()
    except IndexError:
        return None
    return pages if nbytes <= len(pages) - _HUGE_PAGE <= 2 * nbytes else None


def _keep(pages: mmap.mmap) -> None:
    """Keeps freed pages for reuse, but only if the system can still take them back when it runs short."""
    if _advise(pages, "MADV_FREE"):
        _spare_pages.append(pages)


def _advise(pages: mmap.mmap, advice: str) -> bool:
    try:
        pages.madvise(getattr(mmap, advice))
    except (AttributeError, OSError) as error:
        _logger.debug("The system does not take %s: %s", advice, error)
        return False
    return True
