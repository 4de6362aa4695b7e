"""The native code under the sanitisers, with a software model in place of AMX's tiles.

To run anything else on `amx` without the processor, build with `MODEL` among the CXXFLAGS, which only isa.cpp and
isa_amx.cpp heed. The fixture `sanitised` is such a build: `sanitised.python(...)` runs Python with it. tile_model.h
says how the variable HAL_TILE_MODEL takes the tiles away.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hal_backends.cpu import _native
from tests.backends.cpu import tile_faults

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SANITISE = "-fsanitize=address,undefined -fno-sanitize-recover=all"
# Where the processor lacks the two bf16 instructions, stand-ins let the rest of those paths run.
MODEL = f"-I{HERE} -DHAL_TILE_MODEL=<tile_model.h>" + " -DHAL_EMULATE_BF16" * (
    "avx512_bf16" not in _native.supported_isas()
)
pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


class Build:
    def __init__(self, folder):
        self.lib, self.objects = folder / "lib", folder / "objects"
        shutil.copytree(ROOT / "backends", self.lib / "hal_backends", ignore=shutil.ignore_patterns("*.so"))

    def python(self, *arguments, **variables):
        runtimes = [output_of("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(self.lib), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]),
            "LD_PRELOAD": " ".join(runtimes),
            # It is slow to record who allocated each of torch's small tensors, and to hold back 256 MB of them.
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        }
        return output_of(sys.executable, *arguments, cwd=ROOT, env=env | variables)


@pytest.fixture(scope="module")
def sanitised(tmp_path_factory):
    build = Build(tmp_path_factory.mktemp("sanitised"))
    quick_build = "-Og -g0 --param asan-instrumentation-with-call-threshold=0"
    flags = {"CXXFLAGS": f"{quick_build} -fPIC {SANITISE} {MODEL}", "LDFLAGS": SANITISE}
    folders = "--build-lib", build.lib, "--build-temp", build.objects
    output_of(sys.executable, "setup.py", "build_ext", *folders, cwd=ROOT, env=os.environ | flags)
    return build


def test_the_native_tests_pass_under_asan_and_ubsan(sanitised):
    loaded = sanitised.python("-c", "from hal_backends.cpu import _native; print(_native.__file__)")
    assert b"__asan_load" in Path(loaded.strip()).read_bytes()
    assert " passed" in sanitised.python("-m", "pytest", "-qxs", "-pno:cacheprovider", "tests/backends/cpu")


def test_faults_planted_in_the_amx_kernel_fail(sanitised, tmp_path):
    flags = Path("/proc/cpuinfo").read_text().split()
    if not {"avx512vbmi", "avx512_vnni"} <= set(flags):
        pytest.skip("the kernel around the tiles needs AVX-512 with VBMI and VNNI")
    faulty = Build(tmp_path)
    folder = faulty.lib / "hal_backends/cpu"
    tile_faults.plant(folder / "csrc")
    others = [path for path in sanitised.objects.rglob("*.o") if path.stem != "isa_amx"]
    # Even without instrumentation, ASan sees the model's copies.
    output_of(
        "g++",
        "-std=c++17",
        "-Og",
        "-fPIC",
        "-fno-builtin-memcpy",
        "-w",
        *MODEL.split(),
        "-c",
        "csrc/isa_amx.cpp",
        cwd=folder,
    )
    output_of(
        "g++",
        "-shared",
        *SANITISE.split(),
        "isa_amx.o",
        *others,
        "-o",
        Path(_native.__file__).name,
        cwd=folder,
    )
    endings = json.loads(faulty.python("-m", tile_faults.__name__))
    for name, fault in tile_faults.FAULTS.items():
        status, errors = endings[name]
        assert status != 0 and fault.symptom in errors, f"{name}: {errors}"
