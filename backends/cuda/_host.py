"""Runs the CUDA C++ kernels on the CPU, built by the host's compiler against csrc/host_shim.h.

Thread blocks run one at a time. NVRTC and CuPy are not used, and C++ stands in for the inline PTX and the intrinsics.
"""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import hal
from hal_backends.cuda._launches import SOURCES, THREADS, Launch, Program

_one_at_a_time = threading.Lock()  # shared memory and the fibers are globals


class HostLauncher:
    """CXX and CXXFLAGS choose the compiler, and add to its flags."""

    def __init__(self) -> None:
        compiler = shlex.split(os.environ.get("CXX") or "g++")
        if not compiler or shutil.which(compiler[0]) is None:
            raise hal.UnavailableError("Emulating CUDA C++ needs a C++ compiler. Install g++, or name one in CXX.")
        flags = "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"
        self._command = *compiler, *flags, *shlex.split(os.environ.get("CXXFLAGS", ""))

    def launch(self, launch: Launch) -> None:
        with _one_at_a_time:
            run = _build(launch.program, self._command).hal_emulate
            run.restype = ctypes.c_char_p
            fault = run(launch.blocks, THREADS, launch.args, len(launch.args))
        if fault:
            raise RuntimeError(f"{launch.program.name}.cu would fail on a GPU: {fault.decode()}")

    def describe(self) -> dict[str, str]:
        return {"host compiler": self._command[0]}


@functools.cache
def _build(program: Program, command: tuple[str, ...]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="hal-") as folder:
        library = Path(folder, "kernel.so")
        defines = f'SOURCE="{program.name}.cu"', f"KERNEL=hal_{program.name}", *program.defines
        arguments = [*(f"-D{define}" for define in defines), str(SOURCES / "host_main.cpp"), "-o", str(library)]
        built = subprocess.run([*command, *arguments], capture_output=True, text=True)
        if built.returncode:
            raise hal.UnavailableError(
                f"{command[0]} failed on {program.name}.cu. Use g++ 12 or newer.\n{built.stderr}"
            )
        return ctypes.CDLL(str(library))
