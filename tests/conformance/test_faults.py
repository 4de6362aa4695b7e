import dataclasses
import re
from pathlib import Path

import pytest
import torch

import hal
from hal_backends.reference import ReferenceBackend
from hal_conformance._clauses import Clause
from tests.conformance import (  # noqa: F401 (they add to FAULTS)
    broken_biases,
    broken_formats,
    broken_groups,
    broken_inputs,
    broken_limits,
    broken_memory,
    broken_prefixes,
    broken_range,
    broken_rules,
    broken_selection,
    broken_state,
)
from tests.conformance.broken import EVERYTHING, FAULTS
from tests.conformance.running import first_failure, results


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_under_its_clause(name):
    backend_class, clause, cases = FAULTS[name]
    failure = first_failure(backend_class(), cases)
    assert failure is not None
    assert failure.clause == clause.value, failure.explain()


# The other faults lie dormant in all but a few cases, and a whole run for each would take an hour.
BROAD = [
    name
    for name, (backend_class, _, cases) in FAULTS.items()
    if backend_class.__module__.endswith((".broken", "_range", "_state")) and not cases.startswith("large/")
]
ROW_METHODS = "store", "load", "write", "read", "check_slots"


@pytest.mark.full
@pytest.mark.parametrize("name", BROAD)
def test_the_whole_run_cites_that_clause_first(name):
    backend_class, clause, _ = FAULTS[name]
    # These groups never make the call that has the fault.
    blind = ("attend/", "probe/", "large/split") if backend_class.faulty_method in ROW_METHODS else ()
    blind += ("write/", "read/") if hasattr(backend_class.plan_class, backend_class.faulty_method) else ()
    failure = first_failure(backend_class(), without=blind)
    assert failure.clause == clause.value, failure.explain()


@pytest.mark.full
def test_the_full_run_catches_offsets_that_wrap():
    class Wrapping(ReferenceBackend):
        def store(self, layer, key, value, slots):
            super().store(layer, key, value, slots % (2**32 // layer.key[0].numel() * layer.spec.block_size))

    assert first_failure(Wrapping(), "large/offsets-*", full=True).clause == Clause.OFFSETS.value


def test_every_clause_is_in_the_contract_and_has_a_fault():
    text = (Path(__file__).parents[2] / "docs/contract.md").read_text()
    assert re.findall(r"^\*\*(\d+\.\d+ .*?)\.\*\*", text, re.MULTILINE) == [clause.value for clause in Clause]
    # Crashes and hangs need a process of their own: see test_command.py.
    # test_own_layout.py has the faults of layouts that are a backend's own.
    assert {clause for _, clause, _ in FAULTS.values()} == set(Clause) - {Clause.SURVIVES, Clause.OWN_LAYOUT}


def test_a_write_and_a_read_that_agree_on_a_wrong_layout_fail():
    class Mirrored(ReferenceBackend):
        def check_slots(self, layer, slots):
            return super().check_slots(layer, slots).where(slots < 0, slots ^ 1)

    assert first_failure(Mirrored(), "write/*").clause == Clause.WRITE.value
    assert first_failure(Mirrored(), "read/*").clause == Clause.READ.value


def test_a_backend_that_narrows_its_declaration_is_still_checked_by_value():
    class Narrow(ReferenceBackend):
        def unsupported(self, spec, attention=None):
            fits = (spec.dtype, spec.block_size, spec.head_dim) == ("bfloat16", 64, 128) and spec.layout != "NHD"
            fits &= attention is None or not attention.sinks
            return super().unsupported(spec, attention) + ["It is too narrow for that."] * (not fits)

    statuses = {result.name: result.status for x in ("probe/*", "layout/*") for result in results(Narrow(), x)}
    assert "failed" not in statuses.values()
    assert (statuses["probe/window-chunk"], statuses["probe/sink"]) == ("passed", "unsupported")


def test_undeclared_run_options_must_be_refused():
    class Modest(ReferenceBackend):
        capabilities = hal.Capabilities(dtypes=("float32",))

    class Lax(Modest):
        def plan(self, *args):
            return hal.get_backend("reference").plan(*args)

    for case in ("attend/lse-float32-decode", "attend/scores-float32-decode"):
        assert [result.status for result in results(Modest(), case)] == ["unsupported"]
        assert first_failure(Lax(), case).clause == Clause.REFUSAL.value


@pytest.mark.parametrize("exact_lse", [True, False])
def test_a_kernel_may_round_a_rotated_query_except_for_the_lse(exact_lse):
    """It turns the query once and the output once, and rounds both to the queries' dtype in between."""

    class TurningPlan(ReferenceBackend.plan_class):
        def attend(self, call):
            spec, q = self.spec, call.q
            self.spec = dataclasses.replace(spec, rotate=False)
            call.q = spec.rotated(q).to(q.dtype)
            super().attend(call)
            call.out.copy_(spec.unrotated(call.out))
            self.spec = spec
            if exact_lse:
                out, call.out, call.q = call.out, torch.empty_like(call.out), q
                super().attend(call)
                call.out = out

    class Turning(ReferenceBackend):
        capabilities = dataclasses.replace(EVERYTHING, value_dtype=True, rotate=True)
        plan_class = TurningPlan

    failure = first_failure(Turning(), "attend/rotated-*int4*")
    assert (failure and failure.clause) == (None if exact_lse else Clause.LSE.value)


def test_weights_rounded_as_flash_attention_rounds_them_pass():
    class RoundingPlan(ReferenceBackend.plan_class):
        def attend(self, call):
            scale, self.scale = self.scale, 1.0
            call.q = (call.q.float() * scale).to(call.q.dtype)
            super().attend(call)
            self.scale = scale

        def _weights(self, call, *args):
            weights, lse = super()._weights(call, *args)
            largest = weights.amax(-1, keepdim=True).clamp(min=1e-30) if weights.shape[-1] else 1
            return (weights / largest).to(call.q.dtype).to(torch.float32) * largest, lse

    class Rounding(ReferenceBackend):
        capabilities = EVERYTHING
        plan_class = RoundingPlan

    failure = first_failure(Rounding(), "attend/*float16*")
    assert failure is None, failure.explain()


@pytest.mark.parametrize("case", ["one-prefix", "sinks-usual", "alibi-usual", "sharp-usual", "mask-far-wider"])
def test_a_cascade_that_rounds_both_parts_before_it_merges_them_passes(case):
    merged = []

    class CascadePlan(ReferenceBackend.plan_class):
        def attend(self, call):
            end = broken_prefixes.prefix(self) * self.spec.block_size
            merged.append(end)
            broken_prefixes.in_two_parts(self, super().attend, call, end)

    class Cascade(ReferenceBackend):
        capabilities = EVERYTHING
        plan_class = CascadePlan

    failure = first_failure(Cascade(), f"prefix/{case}")
    assert failure is None, failure.explain()
    assert any(merged)
