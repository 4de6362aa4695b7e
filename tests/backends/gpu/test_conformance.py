"""The conformance suite on each GPU backend, emulated, and proof that it notices a broken kernel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hal_backends

pytestmark = pytest.mark.full


def conformance(*arguments, **environment):
    command = [sys.executable, "-m", "hal_conformance", "--json", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, json.loads(done.stdout)


def assert_passes(least, evidence, *arguments, **environment):
    status, report = conformance(*arguments, **environment)
    assert (status, report["failed"], report["evidence"]) == (0, 0, evidence), report
    assert report["passed"] >= least


@pytest.mark.parametrize("name", ["rocm", "xpu"])
def test_emulated(name):
    """`cuda` runs the same cases below, under the sanitisers."""
    assert_passes(300, "emulated", "--backend", name, "--emulate")


def test_iluvatars_whole_suite_on_cpu_tensors():
    assert_passes(300, "emulated", "--backend", "iluvatar", "--device", "cpu")


@pytest.mark.parametrize("name", ["cuda", "rocm", "xpu", "iluvatar"])
def test_shapes_only(name):
    assert_passes(5, "shapes-only", "--backend", name, "--shapes-only")


@pytest.fixture(scope="module")
def sanitised():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "CXX": "g++",
        "CXXFLAGS": "-fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(library.strip() for library in libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }


def test_cuda_cpp_under_asan_and_ubsan(sanitised):
    assert_passes(300, "emulated", "--backend", "cuda", "--emulate", **sanitised)


def plant(folder, file, right, wrong):
    """Copies the backends with one fault, and returns the environment that picks up the copy."""
    copy = folder / "hal_backends"
    shutil.copytree(Path(hal_backends.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    source = (copy / file).read_text()
    assert source.count(right) == 1
    (copy / file).write_text(source.replace(right, wrong))
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path[1:]])}


def assert_fails(name, cases, **environment):
    status, report = conformance("--backend", name, "--emulate", "-x", "--case", cases, **environment)
    assert (status, report["failed"]) == (1, 1)
    return json.dumps(report)


FAULTS = {
    "triton-window": ("rocm", "attend/*window*", "_gpu/kernels/sight.py", ") - rules.window", ") - rules.window - 1"),
    "triton-merge": ("rocm", "attend/*", "_gpu/kernels/states.py", "tl.sum(shares, 1)", "tl.sum(totals, 1)"),
    "triton-nibbles": (
        "xpu",
        "write/*",
        "_gpu/kernels/encoding.py",
        "(even & 0xF) | (odd << 4)",
        "(odd & 0xF) | (even << 4)",
    ),
    "triton-scores": ("xpu", "*scores*", "_gpu/kernels/scores.py", "weight_of(2 * ", "weight_of(1 * "),
    "cuda-barrier": ("cuda", "attend/*", "cuda/csrc/decode.cu", "  __syncthreads();\n", ""),
    "cuda-divergence": (
        "cuda",
        "attend/*",
        "cuda/csrc/decode.cu",
        "__syncthreads();",
        "if (threadIdx.x) __syncthreads();",
    ),
    "cuda-stale-keys": ("cuda", "attend/*", "cuda/csrc/decode.cu", "index < end && ", ""),
    "cuda-saturation": ("cuda", "write/*", "cuda/csrc/write.cu", "fminf(fabsf(scaled), largest)", "fabsf(scaled)"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_run(fault, tmp_path):
    name, cases, *change = FAULTS[fault]
    assert_fails(name, cases, **plant(tmp_path, *change))


def test_a_stray_read_that_changes_no_value_fails_under_asan(tmp_path, sanitised):
    right = "    block = own < end ? table[own / block_size] : 0;"
    environment = plant(tmp_path, "cuda/csrc/decode.cu", right, "    block = table[own / block_size];")
    assert "AddressSanitizer" in assert_fails("cuda", "attend/*", **environment, **sanitised)
