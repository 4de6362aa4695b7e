"""A run's results as a table, as JSON and as JUnit XML."""

import collections
import json
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from rich import box
from rich.console import Console
from rich.table import Table

from hal_conformance._output import printable
from hal_conformance._results import Request, Result

_STATUSES = ("passed", "failed", "unsupported")
_MOST_SHOWN = 10


@dataclass(kw_only=True)
class Report:
    request: Request
    backend: str
    device: str
    evidence: str
    version: str
    environment: dict[str, str] = field(default_factory=dict)
    selected: int = 1
    partial: bool = False
    """Only some of the cases were asked for."""
    resumed: int = 0
    """How many of the results an earlier process found."""
    seconds: float = 0.0
    results: list[Result] = field(default_factory=list)

    def counts(self, feature: str | None = None) -> dict[str, int]:
        found = collections.Counter(str(result.status) for result in self.results if feature in (None, result.feature))
        return {status: found[status] for status in _STATUSES}

    def features(self) -> dict[str, dict[str, int]]:
        return {feature: self.counts(feature) for feature in dict.fromkeys(result.feature for result in self.results)}

    @property
    def ok(self) -> bool:
        counts = self.counts()
        return not counts["failed"] and len(self.results) == self.selected and (self.partial or counts["passed"] > 0)

    @property
    def verdict(self) -> str:
        if len(self.results) < self.selected and not self.counts()["failed"]:
            return "unfinished"
        if not self.ok:
            return "FAILED"
        if self.evidence == "shapes-only":
            return "shapes and refusals hold; nothing was computed"
        if self.partial:
            return "no failure among the chosen cases"
        return "conformant" if self.evidence == "device" else "passed in emulation; no device was used"

    def as_json(self) -> dict[str, Any]:
        cases = [{name: x for name, x in vars(result).items() if x} for result in self.results]
        return {
            "backend": self.backend,
            "device": self.device,
            "evidence": self.evidence,
            "verdict": self.verdict,
            **self.counts(),
            "not_run": self.selected - len(self.results),
            "resumed": self.resumed,
            "seconds": round(self.seconds, 2),
            "suite_version": self.version,
            "environment": self.environment,
            "request": vars(self.request),
            "features": self.features(),
            "speed": {result.name: result.measured for result in self.results if result.measured},
            "cases": cases,
        }

    def as_json_text(self) -> str:
        return json.dumps(self.as_json(), indent=1)

    def as_junit(self) -> str:
        counts, root = self.counts(), ElementTree.Element("testsuites")
        totals = {
            "tests": len(self.results),
            "failures": counts["failed"],
            "errors": 0,
            "skipped": counts["unsupported"],
        }
        suite = _element(
            root, "testsuite", name=f"hal-conformance {self.backend}", time=f"{self.seconds:.3f}", **totals
        )
        facts = {"suite_version": self.version, "backend": self.backend, "evidence": self.evidence}
        properties = _element(suite, "properties")
        for name, value in {**facts, "torch_device": self.device, **self.environment}.items():
            _element(properties, "property", name=name, value=value)
        for result in self.results:
            case = _element(suite, "testcase", classname=result.feature, name=result.name, time=f"{result.seconds:.3f}")
            if result.status == "failed":
                _element(case, "failure", message=f"clause {result.clause}").text = printable(result.explain())
            elif result.status == "unsupported":
                _element(case, "skipped", message=result.message)
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode", xml_declaration=False)

    def show(self, console: Console) -> None:
        failures = [result for result in self.results if result.status == "failed"]
        # One of each clause comes first, so that a fault that fails many cases hides no other.
        firsts = {result.clause: result for result in reversed(failures)}
        for result in sorted(failures, key=lambda x: firsts[x.clause] is not x)[: max(_MOST_SHOWN, len(firsts))]:
            console.print(printable(f"FAILED {result.name}"), style="bold red")
            console.print("  " + printable(result.explain()).replace("\n", "\n  ") + "\n", soft_wrap=True)
        if len(failures) > max(_MOST_SHOWN, len(firsts)):
            console.print(f"{len(failures)} cases failed in all. --json and --junit list every one.")
        table = _table("feature", *_STATUSES)
        for feature, counts in self.features().items():
            table.add_row(
                printable(feature), *(str(n or "") for n in counts.values()), style="red" if counts["failed"] else None
            )
        console.print(table)
        if timed := [result for result in self.results if result.measured]:
            table = _table("workload", "ms", "rate", "device's limit", "share")
            for result in timed:
                found = result.measured
                rates = (f"{found[name]:,.1f} {found['unit']}" for name in ("rate", "limit"))
                table.add_row(result.name.removeprefix("speed/"), f"{found['ms']:.3f}", *rates, f"{found['share']:.0%}")
            console.print(table)
        console.print(f"The suite of kv-hal {self.version}")
        tally = ", ".join(f"{count} {status}" for status, count in self.counts().items())
        if left := self.selected - len(self.results):
            tally += f", {left} not run"
        line = f"{self.backend} on {self.device} ({self.evidence}): {self.verdict}. {tally}, in {self.seconds:.0f} s."
        console.print(printable(line), style="bold green" if self.ok else "bold red", soft_wrap=True)


def _table(first: str, *numeric: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for name in numeric:
        table.add_column(name, justify="right")
    return table


def _element(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})
