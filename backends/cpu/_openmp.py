"""Offers torch's OpenMP runtime to the native module, which links to none, so that the two share their threads.

The runtime's file has another name in each kind of torch build, and not every build makes its symbols global.
"""

import ctypes
import os
from typing import cast

import torch


def _runtime_path() -> str:
    if not torch.backends.openmp.is_available():
        return "libgomp.so.1"  # the system's is then the only one
    function = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # noqa: SLF001
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the path
    ctypes.CDLL(None).dladdr(function, found)
    return os.fsdecode(cast(bytes, found[0]))


ctypes.CDLL(_runtime_path(), mode=os.RTLD_GLOBAL)
