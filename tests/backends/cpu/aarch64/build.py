"""Builds the kernels for aarch64, and a native module that has qemu run them. Python and torch stay native.

python tests/backends/cpu/aarch64/build.py CPU COMMAND...

runs a command, such as `hal-conformance` or `pytest tests/backends/cpu`, on the kernels that `qemu-aarch64 -cpu CPU`
can run. For the whole suite, try `neoverse-n1 hal-conformance --backend cpu --timeout 600`. Each file is compiled once
for all processes, and kept in build/aarch64 until its preprocessed text changes.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
SOURCES = ROOT / "backends/cpu/csrc"
BUILD = ROOT / "build/aarch64"
CROSS, NATIVE, QEMU = "aarch64-linux-gnu-g++", "g++", "qemu-aarch64"
BINDINGS = "module", "nanobind"


def require(*programs):
    """Skips the test if a program is missing, but not under .ci/run, which installs them all."""
    if missing := [name for name in programs if not shutil.which(name)]:
        (pytest.fail if os.environ.get("HAL_CI") else pytest.skip)(f"needs {', '.join(missing)}")


@functools.cache
def flags():
    """Those with which setup.py compiles on aarch64."""
    with (
        contextlib.chdir(ROOT),
        mock.patch("platform.machine", return_value="aarch64"),
        mock.patch("setuptools.setup"),
    ):
        native = runpy.run_path("setup.py")["native"]
    macros = [f"-D{name}={value or 1}" for name, value in native.define_macros]
    folders = [f"-I{folder}" for folder in (SOURCES, *native.include_dirs, sysconfig.get_path("include"))]
    # Python's own flags come first. The rest of its CFLAGS may be for x86 alone.
    return [*sysconfig.get_config_var("OPT").split(), "-fPIC", *macros, *folders, *native.extra_compile_args]


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def _made(name, command, inputs=""):
    """The file that the command writes, given `-o`. Its path says what it was made from."""
    path = BUILD / hashlib.sha1(f"{command}{inputs}".encode()).hexdigest() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            output_of(*command, "-o", partial := path.with_name("partial"))
            partial.rename(path)
    return path


def _compiled(name, *command):
    return _made(name, command, output_of(*command, "-E", "-P"))


def assembly(source):
    """The file of aarch64 assembly for a C++ file, such as `SOURCES / "isa_portable.cpp"`."""
    return _compiled(f"{source.stem}.s", CROSS, *flags(), "-S", source)


def _each(make, sources):
    flags()  # its patches are not for threads
    with ThreadPoolExecutor(min(os.cpu_count(), 4)) as pool:
        return list(pool.map(make, sources))


def kernel_assemblies():
    return _each(assembly, [path for path in sorted(SOURCES.glob("*.cpp")) if path.stem not in BINDINGS])


def server(assemblies):
    objects = _each(
        lambda path: _made(f"{path.stem}.o", [CROSS, "-c", path], path.read_text()),
        [assembly(HERE / "server.cpp"), *assemblies],
    )
    return _made("server", [CROSS, "-static", "-fopenmp", *objects])


@functools.cache
def _client():
    sources = [
        HERE / "client.cpp",
        *(SOURCES / f"{name}.cpp" for name in (*BINDINGS, "rotation", "schedule", "sharing")),
    ]
    options = "-O0", "-DHAL_EMULATED_KERNELS", "-c"
    objects = _each(lambda path: _compiled(f"{path.stem}.o", NATIVE, *flags(), *options, path), sources)
    return _made("_native.so", [NATIVE, "-shared", *objects])


def environment(cpu, program=None):
    """That in which the cpu backend runs its kernels on this model of processor. `program` is another `server`."""
    client = _client()
    package = client.with_name("hal_backends")
    with open(client.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (package / "cpu").mkdir(parents=True, exist_ok=True)
        links = {package / path.name: path for path in (ROOT / "backends").iterdir()}
        links |= {package / "cpu" / path.name: path for path in (client, *(ROOT / "backends/cpu").glob("*.py"))}
        for link, target in links.items():
            if not os.path.lexists(link):
                link.symlink_to(target)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")])),
        "HAL_KERNEL_SERVER": shlex.join([QEMU, "-cpu", cpu, str(program or server(kernel_assemblies()))]),
        "OMP_WAIT_POLICY": "passive",
    }


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    os.execvpe(sys.argv[2], sys.argv[2:], environment(sys.argv[1]))
