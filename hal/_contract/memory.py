"""Zeroed memory for caches."""

import contextlib
import math
import mmap

import torch

from hal._contract.errors import HalError, summarise

_HUGE_PAGE = 2 << 20


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        # An inference tensor would refuse the engine's own writes outside inference mode.
        with torch.inference_mode(False):
            if device.type == "cpu" and nbytes >= _HUGE_PAGE and hasattr(mmap, "MAP_ANONYMOUS"):
                return _mapped(nbytes, dtype).view(shape)
            return torch.zeros(shape, dtype=dtype, device=device)
    except (OSError, OverflowError, MemoryError, RuntimeError, TypeError) as error:
        raise HalError(
            f"Cannot allocate {nbytes:,} bytes on {device} ({summarise(error)}). Ask for fewer blocks."
        ) from None


def _mapped(nbytes: int, dtype: torch.dtype) -> torch.Tensor:
    """Pages that cost nothing until touched, and are huge if possible: shuffled blocks thrash the TLB."""
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    offset = -torch.frombuffer(pages, dtype=torch.uint8, count=1).data_ptr() % _HUGE_PAGE
    return torch.frombuffer(pages, dtype=dtype, count=nbytes // dtype.itemsize, offset=offset)
