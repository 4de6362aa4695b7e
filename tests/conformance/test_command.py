import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import hal
from hal_conformance._cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _plugin(tmp_path, monkeypatch):
    record = tmp_path / "misfits-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: misfits\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[hal]\nmisfits = tests.conformance.plugin\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path), str(ROOT)])


def run(capsys, line):
    status = main([*shlex.split(line), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_a_failure_shows_its_clause_its_values_and_a_command_that_repeats_it(capsys, tmp_path):
    junit, saved = tmp_path / "new/report.xml", tmp_path / "report.json"
    assert (
        main(
            ["--backend", "window_off_by_one", "-x", "--case", "probe/*", "--junit", str(junit), "--report", str(saved)]
        )
        == 1
    )
    shown = capsys.readouterr().out
    assert "clause 6.5 Window" in shown and "expected:" in shown and "actual:" in shown and "conformant" not in shown
    report = json.loads(saved.read_text())
    assert report["failed"] == 1 and report["not_run"] > 0 and report["suite_version"] == hal.__version__
    assert {"torch", "python", "kernels"} <= report["environment"].keys()
    suite = ElementTree.parse(junit).find("testsuite")
    assert (len(suite.findall("testcase")), len(suite.findall("*/failure"))) == (report["passed"] + 1, 1)
    status, again = run(capsys, shown.partition("rerun: hal-conformance")[2].splitlines()[0])
    assert (status, [case["actual"] for case in again["cases"]]) == (1, [report["cases"][-1]["actual"]])


def test_crashes_and_hangs_fail_their_cases_and_the_run_still_reports(capsys, tmp_path):
    cases = " ".join(f"--case write/{name}" for name in ("float32", "float16", "bfloat16", "int8-layer", "int4-layer"))
    status, report = run(capsys, f"--backend unruly --timeout 3 --junit {tmp_path}/out.xml {cases}")
    assert (status, report["passed"], report["failed"], report["not_run"]) == (1, 1, 3, 1)
    crash, hang, _, quiet_exit = report["cases"]
    assert crash["clause"] == "8.3 Calls return" and "signal 11" in crash["actual"] and "in store" in crash["actual"]
    assert "no answer in 3 s" in hang["actual"] and "exited with 0" in quiet_exit["actual"]
    assert len(ElementTree.parse(tmp_path / "out.xml").findall(".//failure")) == 3


def test_a_crash_at_the_start_is_a_failure(capsys):
    status, report = run(capsys, "--backend stillborn")
    assert (status, report["passed"], report["failed"]) == (1, 0, 1)


def test_an_absent_device_is_an_error_and_shapes_only_never_says_conformant(capsys):
    assert main(["--backend", "absent"]) == 2
    assert "Plug the card in." in capsys.readouterr().err
    status, report = run(capsys, "--backend absent --shapes-only")
    assert (status, report["evidence"], report["failed"]) == (0, "shapes-only", 0) and report["passed"] > 50
    assert "conformant" not in json.dumps(report)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--backend reference --case nothing", "--list"),
        ("--backend reference --emulate", "no emulator"),
        ("--emulate", "--backend"),
        ("--shapes-only --speed", "do not go together"),
        ("--jobs 0", "positive"),
        ("--junit .", "directory"),
    ],
)
def test_bad_requests(capsys, line, cause):
    assert main(line.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize("line", ["--backend reference --jobs 2", "--backend cpu --full --case 'large/offsets-*'"])
def test_sound_backends_pass(capsys, line):
    status, report = run(capsys, line)
    assert (status, report["failed"], report["not_run"], report["evidence"]) == (0, 0, 0, "device")
    assert report["passed"] >= 5


@pytest.mark.full
def test_speed_sets_each_workload_against_a_limit(capsys):
    status, report = run(capsys, "--speed --case speed/decode-16x2048 --case speed/prefill-1024")
    assert status == 0 and [found["unit"] for found in report["speed"].values()] == ["GB/s", "GFLOP/s"]
    assert all(found["share"] == pytest.approx(found["rate"] / found["limit"]) for found in report["speed"].values())


def test_the_cases_run_under_pytest(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import pytest, hal_conformance\n"
        "@pytest.mark.parametrize('case', hal_conformance.cases('window_off_by_one'), ids=str)\n"
        "def test_conformance(case):\n    case.run()\n"
    )
    chosen = "probe/mean or probe/window-chunk or invariance/float32"
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen]
    shown = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed, 1 skipped" in shown and "clause 6.5 Window" in shown


@pytest.mark.full
def test_the_example_plugin_installs_and_conforms(capsys, tmp_path):
    source = shutil.copytree(ROOT / "examples/vendor_plugin", tmp_path / "source")
    assert sum(len(path.read_text().splitlines()) for path in source.glob("*.*")) < 60
    install = "-m pip install --quiet --no-deps --no-build-isolation --target"
    subprocess.run([sys.executable, *install.split(), tmp_path / "site", source], check=True)
    sys.path.append(str(tmp_path / "site"))
    status, report = run(capsys, "--backend acme")
    assert (status, report["verdict"], report["environment"]["driver"]) == (0, "conformant", "acme 1.0")
    assert report["features"]["window"]["passed"] and not report["features"]["mla"]["passed"]
