"""What users install, run outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.full


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def output_of(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(autouse=True)
def _quick_builds(monkeypatch):
    """`make setup` makes the optimised build, from the same setup.py."""
    monkeypatch.setenv("CXXFLAGS", "-O0 -g0 -fPIC")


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


def install(requirement, folder):
    """A new environment that borrows this one's dependencies. Its .pth files, and so the checkout, stay out."""
    output_of(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin/python"
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = output_of(
        python, "-c", "import hal, hal_backends.cpu._native as n; print(hal.__file__, n.__file__)", cwd=folder
    )
    assert all(path.startswith(str(folder)) for path in where.split())
    return folder / "bin"


def test_the_sdist_builds_a_wheel_that_holds_everything_and_runs(clone, tmp_path):
    output_of(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=clone)  # the wheel comes from the sdist
    (wheel,) = (tmp_path / "dist").glob("kv_hal-*.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    for folder, package in {"hal": "hal", "backends": "hal_backends", "conformance": "hal_conformance"}.items():
        for path in output_of("git", "ls-files", cwd=clone / folder).split():
            assert (f"{package}/{path}" in shipped) != path.startswith("cpu/csrc/"), path
    entry_points = next(name for name in shipped if name.endswith("/entry_points.txt"))
    declared = zipfile.ZipFile(wheel).read(entry_points)
    assert b"[vllm.general_plugins]\nkv_hal = hal.vllm:register" in declared
    assert b"[sglang.srt.plugins]\nkv_hal = hal.sglang:register" in declared

    scripts, away = install(wheel, tmp_path / "env"), {"cwd": tmp_path}
    assert len(json.loads(output_of(scripts / "hal", "backends", "--json", **away))["backends"]) == 6
    assert "same tokens" in output_of(scripts / "python", clone / "examples/tiny_engine.py", **away)
    cases = "--case", "write/*", "--case", "probe/mean"
    report = json.loads(output_of(scripts / "hal-conformance", "--backend", "cpu", *cases, "--json", **away))
    assert (report["failed"], report["evidence"]) == (0, "device")
    generate = "generate", "distilbert/distilgpt2", "One, two, three,", "--max-new-tokens", "2"
    assert "four" in output_of(scripts / "hal", *generate, **away)


def test_a_git_url_installs(clone, tmp_path):
    scripts = install(f"git+file://{clone}", tmp_path / "env")
    assert "same tokens" in output_of(scripts / "python", clone / "examples/tiny_engine.py", cwd=tmp_path)


def test_a_failed_native_build_fails_the_install_with_its_cause(clone, tmp_path):
    command = "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, clone
    done = run(sys.executable, *command, env=os.environ | {"CC": "no-such-compiler", "CXX": "no-such-compiler"})
    assert done.returncode
    assert "could not build its CPU kernels" in done.stderr
    assert "no-such-compiler" in done.stderr
