"""`make gpu-check` saves each result, goes on past a failure, and resumes where its time ran out."""

import pytest

from tests.backends.gpu import check
from tests.backends.gpu.check import Pieces, Results, Unit, run_pieces


@pytest.fixture
def unit(tmp_path):
    def make(name, then=""):
        note = f"print({name!r}, file=open({str(tmp_path / 'ran')!r}, 'a'), flush=True)"
        return Unit(name, ("-S", "-c", f"import os, time; {note}; {then}"))

    make.ran = lambda: (tmp_path / "ran").read_text().split()
    return make


def test_a_failure_or_a_crash_stops_nothing_and_is_run_again_only_when_asked(unit, tmp_path):
    pieces = [
        ("speed", [unit("missed", "os._exit(1)"), unit("crashed", "os.kill(os.getpid(), 9)")]),
        ("pool", [unit("ok")]),
    ]
    for _ in range(2):
        assert run_pieces(pieces, Results(tmp_path), 100) == check.FAILED
        assert unit.ran() == ["missed", "crashed", "ok"]
    run_pieces(pieces, Results(tmp_path), 100, retry=True)
    assert unit.ran()[3:] == ["missed", "crashed"]


def test_a_unit_that_is_cut_short_runs_next_time_and_one_that_never_fits_fails(unit, tmp_path, monkeypatch):
    results, units, run = Results(tmp_path), [unit("a"), unit("hung", "time.sleep(100)"), unit("b")], check.run_unit
    monkeypatch.setattr(
        check, "run_unit", lambda each, log, seconds: run(each, log, 0.1 if each is units[1] else seconds)
    )
    assert run_pieces([("pool", units)], results, 100) == check.UNFINISHED
    assert [results.verdict("pool", each) for each in units] == ["passed", None, None]
    assert run_pieces([("pool", units)], results, 100) == check.FAILED
    assert [results.verdict("pool", each) for each in units] == ["passed", "timed out", "passed"]
    assert run_pieces([("pool", units[::2])], results, 0) == check.PASSED


def test_the_conformance_pieces_run_every_case_once(monkeypatch):
    default = [f"attend/{number}" for number in range(200)] + ["large/one"]
    full = [*default, "large/two", "sweep/0", "sweep/1"]
    monkeypatch.setattr(Pieces, "_cases", lambda self, *flags: full if flags else default)
    pieces = Pieces(jobs=4, rehearse=False)
    units = [*pieces.short(), *pieces.conformance(), *pieces.large(), *pieces.full()]
    cases = [word.removeprefix("--case=") for unit in units for word in unit.arguments if word.startswith("--case=")]
    assert sorted(cases) == sorted(full)
    assert [unit.arguments[-2] for unit in pieces.large()] == ["1", "1"]
