"""The native code under the sanitisers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hal_backends.cpu import _native

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.full


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.timeout(1500)
def test_the_native_tests_pass_under_asan_and_ubsan(tmp_path):
    sanitise = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    # Where the processor lacks the two bf16 instructions, stand-ins let the rest of that path run.
    emulate = "" if "avx512_bf16" in _native.supported_isas() else "-DHAL_EMULATE_BF16"
    quick_build = "-Og -g0 --param asan-instrumentation-with-call-threshold=0"
    flags = {"CXXFLAGS": f"{quick_build} -fPIC {sanitise} {emulate}", "LDFLAGS": sanitise}
    shutil.copytree(ROOT / "backends", tmp_path / "lib/hal_backends", ignore=shutil.ignore_patterns("*.so"))
    build = "build_ext", "--build-lib", tmp_path / "lib", "--build-temp", tmp_path / "objects"
    output_of(sys.executable, "setup.py", *build, cwd=ROOT, env=os.environ | flags)

    runtimes = [output_of("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    env = os.environ | {
        "PYTHONPATH": str(tmp_path / "lib"),
        "LD_PRELOAD": " ".join(runtimes),
        # It is slow to record who allocated each of torch's small tensors, and to hold back 256 MB of them.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }
    loaded = output_of(sys.executable, "-c", "from hal_backends.cpu import _native; print(_native.__file__)", env=env)
    assert b"__asan_load" in Path(loaded.strip()).read_bytes()
    assert " passed" in output_of(
        sys.executable, "-m", "pytest", "-qxs", "-pno:cacheprovider", "tests/backends/cpu", cwd=ROOT, env=env
    )
