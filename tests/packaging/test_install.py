"""What users install, run outside the checkout."""

import functools
import json
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

import hal
from hal_backends.cpu._native import supported_isas
from tests.backends.cpu.aarch64.build import require

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.full


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def output_of(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree's tracked files, so that nothing built here can stand in for a missing one."""
    folder = tmp_path / "clone"
    folder.mkdir()
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost"
    files = subprocess.check_output("git ls-files -z | tar -c --null -T -", shell=True, cwd=ROOT)
    subprocess.run(["tar", "-x"], input=files, cwd=folder, check=True)
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        output_of(*git, *command, cwd=folder)
    return folder


def install(requirement, folder, **variables):
    """A new environment that borrows this one's dependencies. Its .pth files, and so the checkout, stay out.

    Returns a function that runs its programs with no others on the PATH, and gives their output.
    """
    output_of(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    output_of(*pip, "install", "--no-deps", requirement, env=os.environ | {"PYTHONPATH": ""} | variables)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def installed(*command, **more):
        return output_of(*command, cwd=folder, env=os.environ | {"PATH": str(folder / "bin"), "PYTHONPATH": ""} | more)

    where = installed("python", "-c", "import hal, hal_backends.cpu._native as n; print(hal.__file__, n.__file__)")
    assert all(path.startswith(str(folder)) for path in where.split())
    installed("python", Path(__file__).with_name("shared_threads.py"))
    assert "same tokens" in installed("python", ROOT / "examples/tiny_engine.py")
    return installed


def check_conformance(installed, *patterns):
    cases = [f"--case={pattern}" for pattern in patterns]
    report = json.loads(installed("hal-conformance", "--backend", "cpu", *cases, "--json"))
    assert (report["failed"], report["evidence"], report["suite_version"]) == (0, "device", hal.__version__)


def test_make_wheel_gives_a_wheel_that_holds_everything_and_needs_no_compiler(clone, tmp_path):
    # `make setup` makes g++'s optimised build, from the same setup.py.
    output_of("make", "wheel", f"WHEEL_PYTHON={sys.executable}", "CXXFLAGS=-O0 -g0 -fPIC", cwd=clone)
    wheel, sdist = sorted((clone / "dist").iterdir())
    assert re.fullmatch(rf"kv_hal-{hal.__version__}-.*manylinux_2_\d+_\w+\.whl", wheel.name)
    with tarfile.open(sdist) as archive:
        sources = {each.name.partition("/")[2] for each in archive if each.isfile() and ".egg-info" not in each.name}
    assert sources - set(output_of("git", "ls-files", cwd=clone).split()) == {"PKG-INFO", "setup.cfg"}
    assert {"README.md", "CHANGELOG.md", "docs/index.md"} <= sources

    with zipfile.ZipFile(wheel) as archive:
        shipped = {name: archive.read(name) for name in archive.namelist()}
    for folder, package in {"hal": "hal", "backends": "hal_backends", "conformance": "hal_conformance"}.items():
        for path in output_of("git", "ls-files", cwd=clone / folder).split():
            assert (f"{package}/{path}" in shipped) != path.startswith("cpu/csrc/"), path
    declared = shipped[f"kv_hal-{hal.__version__}.dist-info/entry_points.txt"]
    assert b"[vllm.general_plugins]\nkv_hal = hal.vllm:register" in declared
    assert b"[sglang.srt.plugins]\nkv_hal = hal.sglang:register" in declared
    (native,) = (content for content in shipped.values() if content.startswith(b"\x7fELF"))
    assert not re.search(rb"lib[gi]?omp|libstdc\+\+\.so", native)
    assert f"{sys.base_prefix}/lib".encode() not in native

    installed = install(wheel, tmp_path / "env", PATH="")
    assert installed("hal", "--version").split() == ["kv-hal", hal.__version__]
    assert len(json.loads(installed("hal", "backends", "--json"))["backends"]) == 6
    check_conformance(installed, "write/*", "probe/mean", "bad/*", "refusals/*")
    assert "four" in installed("hal", "generate", "distilbert/distilgpt2", "One, two, three,", "--max-new-tokens", "2")


def test_a_git_url_installs_with_clang(clone, tmp_path):
    """Optimised, since only then does clang meet the kernels' inline assembly, and rely on alignment."""
    require("clang++")
    installed = install(f"git+file://{clone}", tmp_path / "env", CC="clang", CXX="clang++")
    (native,) = (tmp_path / "env").rglob("_native*.so")
    assert b"clang version" in native.read_bytes()
    for isa in supported_isas():
        check_conformance(functools.partial(installed, HAL_CPU_ISA=isa), "prefix/group-*", "sweep/*0", "probe/mean")


def test_a_failed_native_build_fails_the_install_with_its_cause(clone, tmp_path):
    command = "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, clone
    done = run(sys.executable, *command, env=os.environ | {"CC": "no-such-compiler", "CXX": "no-such-compiler"})
    assert done.returncode
    assert "could not build its CPU kernels" in done.stderr
    assert "no-such-compiler" in done.stderr
