import dataclasses
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import hal
from hal_conformance._cli import main
from hal_conformance._files import ReportFiles
from hal_conformance._report import Report
from hal_conformance._results import Request, RequestError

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


def test_a_sticky_error_fails_one_case_and_its_text_stays_text(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", newline="")
    monkeypatch.setattr(sys, "stdout", stdout)
    cases = [f"--case=write/{name}" for name in ("float32", "float16", "bfloat16", "int8-layer")]
    assert main(["--backend", "sticky", *cases]) == 1
    shown = stdout.buffer.getvalue().decode()
    assert "3 passed, 1 failed" in shown and r"encountered \x1b[2J\x9b ?" in shown and "\x1b" not in shown


def test_a_run_that_is_interrupted_leaves_a_report_to_resume(capsys, tmp_path):
    saved, options = tmp_path / "report.json", "--backend unruly --case probe/mean --case write/bfloat16"
    command = [sys.executable, "-m", "hal_conformance", *options.split(), "--case", "write/float16", "--report", saved]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command,
        env=environment,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        while process.poll() is None and not (saved.exists() and saved.stat().st_size):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C, to the worker too
        assert (process.wait(), process.stderr.read()) == (130, b"")
    first = json.loads(saved.read_text())
    assert (first["verdict"], first["passed"], first["failed"], first["not_run"]) == ("unfinished", 1, 0, 2)
    status, report = run(capsys, f"{options} --report {saved} --resume")
    assert (status, report["resumed"], report["passed"], report["cases"][0]) == (0, 1, 2, first["cases"][0])
    assert json.loads(saved.read_text()) == report


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda report: dataclasses.replace(report, request=Request(seed=1)).as_json_text(), "seed was 1, not 0"),
        (lambda report: dataclasses.replace(report, environment={"driver": "1"}).as_json_text(), "driver was 1, not 2"),
        (lambda report: report.as_json_text()[:-9], "not a conformance report"),
        (lambda report: "[]", "not a conformance report"),
    ],
)
def test_only_the_same_run_is_resumed(tmp_path, change, cause):
    report = Report(
        request=Request(), backend="b", device="cpu", evidence="device", version="1", environment={"driver": "2"}
    )
    (tmp_path / "report.json").write_text(change(report))
    with pytest.raises(RequestError, match=cause):
        ReportFiles(tmp_path / "report.json", None, resume=True).resume_into(report)


def test_a_closed_pipe_is_no_failed_check():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "hal_conformance", "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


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
        ("--resume", "--report"),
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


def install_example(name, folder):
    source = shutil.copytree(ROOT / "examples" / name, folder / "source")
    install = "-m pip install --quiet --no-deps --no-build-isolation --target"
    subprocess.run([sys.executable, *install.split(), folder / "site", source], check=True)
    sys.path.append(str(folder / "site"))


@pytest.mark.full
def test_the_x_packed_plugin_installs_and_conforms(capsys, tmp_path):
    install_example("x_packed_plugin", tmp_path)
    status, report = run(capsys, "--backend x_packed")
    assert (status, report["verdict"]) == (0, "conformant") and report["passed"] > 500


@pytest.mark.full
def test_the_example_plugin_installs_and_conforms(capsys, tmp_path):
    assert sum(len(path.read_text().splitlines()) for path in (ROOT / "examples/vendor_plugin").glob("*.*")) < 60
    install_example("vendor_plugin", tmp_path)
    status, report = run(capsys, "--backend acme")
    assert (status, report["verdict"], report["environment"]["driver"]) == (0, "conformant", "acme 1.0")
    assert report["features"]["window"]["passed"] and not report["features"]["mla"]["passed"]
