"""AMX's instructions in the real build, and their software model. Neither needs AMX or AVX-512."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hal_backends.cpu import _native
from tests.backends.cpu.test_amx import COUNTS
from tests.backends.cpu.test_sanitisers import HERE, MODEL, ROOT, SANITISE, output_of

pytestmark = [pytest.mark.full, pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86-64's")]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    if "avx2" not in _native.supported_isas():
        pytest.skip("the model needs AVX2")
    program = tmp_path_factory.mktemp("tiles") / "check"
    flags = "-std=c++17", "-Og", "-w", *SANITISE.split(), *MODEL.split(), f"-I{ROOT / 'backends/cpu/csrc'}"
    output_of("g++", *flags, HERE / "tile_checks.cpp", "-o", program)
    return lambda name: subprocess.run(
        [program, name], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )


@pytest.mark.parametrize("name", ["products", "arithmetic", "no misuse"])
def test_the_model_gives_right_answers(check, name):
    done = check(name)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        ("permission", "no permission"),
        ("configuration", "not configured"),
        ("palette", "no such palette"),
        ("reserved", "reserved byte"),
        ("rows", "outside the palette"),
        ("shape", "do not match"),
        ("unused", "has no shape"),
        ("twice", "names a tile twice"),
        ("overrun", "heap-buffer-overflow"),
        ("release", "left configured"),
    ],
)
def test_the_model_refuses(check, misuse, reason):
    done = check(misuse)
    assert done.returncode != 0 and reason in done.stderr


@pytest.mark.skipif(not shutil.which("objdump") or COUNTS is not None, reason="needs objdump, and the real build")
def test_the_real_build_has_the_instructions_that_the_model_stands_for():
    code = output_of("objdump", "-d", "-Mintel", "--no-show-raw-insn", _native.__file__)
    # In the manual's order: the sums, the left factor and the right one.
    products = {tuple(map(int, tiles)) for tiles in re.findall(r"tdpbf16ps tmm(\d),tmm(\d),tmm(\d)", code)}
    assert products == {(0, 4, 6), (1, 4, 7), (2, 5, 6), (3, 5, 7), (1, 5, 6)}
    rows = r"\[\w+\+\w+\*1(?:[+-]\w+)?\]"  # a base, and a stride in bytes
    assert set(re.findall(rf"tileloadd tmm(\d),{rows}", code)) == set("01234567")
    assert set(re.findall(rf"tileloaddt1 tmm(\d),{rows}", code)) == set("4567")
    assert (
        set(re.findall(rf"tilestored {rows},tmm(\d)", code))
        == set(re.findall(r"tilezero tmm(\d)", code))
        == set("0123")
    )

    functions = [text for text in code.split("\n\n") if "ldtilecfg" in text]
    assert functions and all("tilerelease" in text for text in functions)
    # Read-only data lies in the file at its own address.
    library = Path(_native.__file__).read_bytes()
    configs = {library[int(at, 16) :][:64] for at in re.findall(r"ldtilecfg \[rip\S+ +# (\w+)", code)}
    assert configs == {bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])}
