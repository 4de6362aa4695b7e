"""Maps the folders to packages, and builds the cpu backend's native module."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError, ExecError, PlatformError

FOLDERS = {"hal": "hal", "hal_backends": "backends", "hal_conformance": "conformance"}
SOURCES = Path("backends/cpu/csrc")
DEBUGGING = bool({"-O0", "-Og"} & set(os.environ.get("CXXFLAGS", "").split()))
# `make wheel` sets it. The module then asks nothing of a system's libraries that only new releases have.
MANYLINUX = bool(os.environ.get("HAL_MANYLINUX"))
FLAGS = [
    "-std=c++17",
    *([] if DEBUGGING else ["-O3", "-g0"]),
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-trapping-math",
    # A fused multiply-add is used only where the source asks for one, so equal work gives equal bits.
    "-ffp-contract=off",
    # Under its generic tuning, g++ keeps addresses in vector registers, where they wait behind the multiply-adds.
    *(["-mtune=icelake-server"] if platform.machine() == "x86_64" else []),
    "-Wno-psabi",
    # g++ 12 warns of its own AVX-512 headers, in tens of thousands of lines.
    "-Wno-maybe-uninitialized",
    "-Wno-uninitialized",
    "-Wno-unknown-warning-option",  # clang lacks some of these
]


class BuildNative(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
                return list(pool.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        try:
            super().build_extension(ext)
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            raise CompileError(
                f"kv-hal could not build its CPU kernels: {error}. "
                "They need a C++17 compiler, such as g++ 11 or clang 14, and Python's headers."
            ) from error


native = Extension(
    "hal_backends.cpu._native",
    sources=sorted(map(str, [*SOURCES.glob("*.cpp"), *(SOURCES.glob("manylinux/*.cpp") if MANYLINUX else [])])),
    depends=sorted(map(str, SOURCES.rglob("*.h"))),
    include_dirs=[
        nanobind.include_dir(),
        nanobind.source_dir(),
        str(Path(nanobind.include_dir()).parent / "ext/robin_map/include"),
    ],
    # In a domain of its own, nanobind hands no exception to other modules, whose C++ runtime may be another one.
    define_macros=[("NB_COMPACT_ASSERTIONS", None), ("NB_DOMAIN", "kv_hal")],
    extra_compile_args=FLAGS,
    extra_link_args=["-static-libstdc++", "-Wl,--gc-sections,--exclude-libs=ALL,--strip-all"] if MANYLINUX else [],
    language="c++",
)

setup(
    package_dir=FOLDERS,
    packages=[
        name for root, folder in FOLDERS.items() for name in (root, *(f"{root}.{p}" for p in find_packages(folder)))
    ],
    include_package_data=False,
    package_data={"": ["py.typed", "*.pyi", *(f"**/*.{kind}" for kind in ("cu", "cuh", "h", "cpp"))]},
    exclude_package_data={"hal_backends": ["cpu/csrc/*"], "hal_backends.cpu": ["csrc/*"]},
    ext_modules=[native],
    cmdclass={"build_ext": BuildNative},
)
