"""Native kernels for x86-64 and aarch64 processors.

In csrc, plan.h and shortcut.h take calls from Python and release the GIL, and schedule.h cuts a batch into tasks for
torch's threads. kernels/narrow.h serves decode, and kernels/wide.h prefill. They share the rules for masks (keys.h,
mask.h and logits.h), and the readers that turn stored rows into operands (read_*.h and slices.h).

Each isa_*.cpp compiles the kernels for one instruction set. To add one, declare it in types.h, detect it in isa.cpp,
and list it in docs/support_table.py. Until it has run on its processor, it also belongs in `UNPROVEN` in _paths.py.
tests/backends/cpu runs AMX on a software model of the tiles, and aarch64 under qemu.

To tune a kernel, use `benchmarks.decode_in_l2` and `benchmarks.inner_loops`. `make peer-speed` races it.
"""

import hal
from hal_backends.cpu import _openmp  # noqa: F401  the native module cannot load before it
from hal_backends.cpu._backend import CpuBackend

__all__ = ["CpuBackend"]


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [CpuBackend]
