"""Memory for caches and snapshots."""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Iterator

import numpy as np
import torch

from hal._core.errors import HalError, summarise

_HUGE_PAGE = 2 << 20
_spare_pages: collections.deque[mmap.mmap] = collections.deque(maxlen=1)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    nbytes = math.prod(shape) * dtype.itemsize
    with _allocating(nbytes, device):
        if device.type != "cpu" or not _is_mapped(nbytes):
            return torch.zeros(shape, dtype=dtype, device=device)
        return torch.frombuffer(_aligned(_new_pages(nbytes), nbytes), dtype=dtype).view(shape)


def recycled_bytes(nbytes: int) -> torch.Tensor:
    """uint8 [nbytes] on the host, with any contents. Fresh pages cost more than a copy, so freed ones are reused."""
    if not _is_mapped(nbytes):
        return zeros((nbytes,), torch.uint8, torch.device("cpu"))
    with _allocating(nbytes, torch.device("cpu")):
        pages = _take_spare(nbytes) or _new_pages(nbytes)
        owner = _aligned(pages, nbytes)
        weakref.finalize(owner, _keep, pages).atexit = False
        return torch.frombuffer(owner, dtype=torch.uint8)


@contextlib.contextmanager
def _allocating(nbytes: int, device: torch.device) -> Iterator[None]:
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
    """Pages that cost nothing until touched, and are huge if possible: shuffled blocks thrash the TLB."""
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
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
    """Only where the system can still take the pages back when it runs short."""
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_FREE)
        _spare_pages.append(pages)
