"""The native code built for aarch64."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.full


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_the_portable_path_builds_and_runs_on_aarch64(tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    if not (shutil.which(compiler) and shutil.which("qemu-aarch64")):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    folder = ROOT / "backends/cpu/csrc"
    sources = [path for path in folder.glob("*.cpp") if path.stem not in ("module", "nanobind")]
    flags = "-std=c++17", "-O2", "-fopenmp", "-fno-strict-aliasing", "-static", f"-I{folder}"
    output_of(compiler, *flags, Path(__file__).with_name("standalone.cpp"), *sources, "-o", tmp_path / "check")
    results = [line.split() for line in output_of("qemu-aarch64", tmp_path / "check").splitlines()]
    assert [name for name, _ in results] == ["portable"] * 16
    assert all(float(error) < 1e-5 for _, error in results)
