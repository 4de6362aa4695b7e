"""The peer benchmark measures against the right limit, and races nothing whose output is wrong."""

import pytest
import torch

from benchmarks.peers import compare, contenders, workloads


def small_problem(**options):
    return workloads.Problem(workloads.Workload(8, 2, 64, (200, 311), queries=16, **options))


def test_the_limit_reads_the_caches_own_format_and_multiplies_only_what_is_seen(monkeypatch):
    problem, done = small_problem(cache_dtype="int4"), []
    monkeypatch.setattr(torch.Tensor, "sum", lambda buffer: done.append(buffer.nbytes))
    monkeypatch.setattr(torch.nn.functional, "linear", lambda rows, weights: done.append(len(rows) * weights.numel()))
    contenders.read(problem)()
    contenders.products(problem, torch.float32, width=16)()
    seen = sum(length - later for length in (200, 311) for later in range(16))
    assert done[0] == 511 * 2 * 64
    assert sum(done[1:]) == pytest.approx(seen * 8 * 128, rel=1e-3)


def test_a_wrong_way_never_races(monkeypatch):
    problem = small_problem()
    right, wrong = contenders.sdpa(problem, torch.float32), lambda: problem.q
    monkeypatch.setattr(compare, "seconds_a_call", lambda run: 2.0 if run is right else 1.0)
    monkeypatch.setattr(compare, "CONTENDERS", {"one": [lambda _: wrong, lambda _: right], "none": [lambda _: wrong]})
    assert compare.fastest_way("one", problem) is right
    assert "against float64" in compare.fastest_way("none", problem)


def test_a_row_gives_the_share_of_the_slower_plain_job(monkeypatch, capsys):
    seconds = {"kv-hal": 0.004, "read": 0.001, "products": 0.003, "SDPA": 0.02, "llama.cpp": 0.01, "IPEX": None}
    monkeypatch.setattr(compare, "ask", lambda worker, line: (None if worker else "no MLA") if line else worker)
    notes = set()
    compare.race("MLA decode", seconds, notes)
    assert capsys.readouterr().out == "| MLA decode | 4 | 0.75 | 5.00 | 2.50 |  |  |\n"
    assert notes == {"Where IPEX is left out: no MLA"}
