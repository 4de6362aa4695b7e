"""A run's report files. They are written as it goes, so that a run that is cut short can be resumed."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from hal_conformance._report import Report
from hal_conformance._results import Request, RequestError, Result

_SECONDS_BETWEEN_SAVES = 2


class _Saved(msgspec.Struct):
    """What resuming needs of a JSON report."""

    request: Request
    suite_version: str
    environment: dict[str, str]
    seconds: float
    cases: list[Result]


@dataclass
class ReportFiles:
    json: Path | None
    junit: Path | None
    resume: bool = False
    _saved_at: float = field(default=0.0, init=False)

    def prepare(self) -> None:
        """Fails now if a file cannot be written, and leaves no stale report unless the run resumes it."""
        for path in filter(None, (self.json, self.junit)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a" if self.resume else "w").close()

    def resume_into(self, report: Report) -> None:
        """Gives the report the results that the JSON file already holds."""
        if not (self.resume and self.json and self.json.stat().st_size):
            return
        advice = "Drop --resume to start again, or name another file."
        try:
            saved = msgspec.json.decode(self.json.read_bytes(), type=_Saved)
        except msgspec.MsgspecError as error:
            raise RequestError(f"{self.json} is not a conformance report ({error}). {advice}") from None
        if not saved.environment:  # its backend never started
            return
        then = vars(saved.request) | {"suite_version": saved.suite_version} | saved.environment
        now = vars(report.request) | {"suite_version": report.version} | report.environment
        for name, value in then.items():
            if name != "platform" and now.get(name) != value:  # another machine of the same kind may go on with it
                raise RequestError(f"{self.json} is of a run whose {name} was {value}, not {now.get(name)}. {advice}")
        report.results, report.seconds, report.resumed = saved.cases, saved.seconds, len(saved.cases)

    def save_if_due(self, report: Report) -> None:
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save(report, finished=False)

    def save(self, report: Report, finished: bool = True) -> None:
        for path, text in ((self.json, report.as_json_text), (self.junit, report.as_junit)):
            if path is not None and path.is_file():
                _replace(path.resolve(), text())
            elif path is not None and finished:  # a pipe or a device can be written only once
                path.write_text(text(), encoding="utf-8")
        self._saved_at = time.monotonic()


def _replace(path: Path, text: str) -> None:
    """Replaces the file atomically, so that a kill at any moment leaves a whole report."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)
