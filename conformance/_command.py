"""One run of the command: it starts the workers, shows progress, and reports."""

import argparse
import contextlib
import fnmatch
import json
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

import hal
from hal_conformance._files import ReportFiles
from hal_conformance._output import printable
from hal_conformance._report import Report
from hal_conformance._results import Request, RequestError, Result
from hal_conformance._runner import Lost, Runner

_SECONDS_BETWEEN_LOG_LINES = 5


def run(request: Request, args: argparse.Namespace) -> bool:
    """Carries out the command, and returns whether it succeeded."""
    files = ReportFiles(args.report, args.junit, args.resume)
    files.prepare()
    with Runner(request, args.jobs, args.timeout) as runner:
        report = _run_cases(runner, files, args)
    if report is None:
        return True
    if args.json:
        print(json.dumps(report.as_json()))
    else:
        report.show(Console(markup=False, highlight=False, emoji=False))
    return report.ok


def _run_cases(runner: Runner, files: ReportFiles, args: argparse.Namespace) -> Report | None:
    """Runs the cases and returns their report, or None if they were only to be listed."""
    started, console = time.monotonic(), Console(stderr=True, markup=False, highlight=False, emoji=False)
    try:
        worker, hello = runner.start()
    except Lost as error:
        report = _stillborn(runner, error)
        if not files.resume:  # the results that were saved are worth more
            files.save(report)
        return report
    for warning in hello.pop("warnings"):
        console.print(printable(f"hal-conformance: warning: {warning}"), soft_wrap=True)
    every = hello.pop("cases")
    cases = _select(every, args.case)
    if args.list:
        print("\n".join(cases))
        return None
    report = Report(request=runner.request, **hello)
    files.resume_into(report)
    done, started = {result.name for result in report.results}, started - report.seconds
    report.selected, report.partial = len(done | cases.keys()), not every.keys() <= done | cases.keys()
    with _progress(console, report) as show_progress:

        def record(result: Result) -> None:
            report.results.append(result)
            report.seconds = time.monotonic() - started
            files.save_if_due(report)
            show_progress()

        try:
            runner.run(worker, {name: x for name, x in cases.items() if name not in done}, args.fail_fast, record)
        finally:
            files.save(report)
    return report


def _stillborn(runner: Runner, error: Lost) -> Report:
    request = runner.request
    return Report(
        request=request,
        backend=request.backend or "the default backend",
        device=request.device or "its device",
        evidence="shapes-only" if request.shapes_only else "emulated" if request.emulate else "device",
        version=hal.__version__,
        results=[runner.lost(None, "start", error)],
    )


def _select(cases: dict[str, str], patterns: list[str] | None) -> dict[str, str]:
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        if not (matches := fnmatch.filter(cases, pattern)):
            raise RequestError(f"No case of this run matches {pattern!r}. --list prints their names.")
        chosen.update(matches)
    return {name: feature for name, feature in cases.items() if name in chosen}


@contextlib.contextmanager
def _progress(console: Console, report: Report) -> Iterator[Callable[[], None]]:
    """A terminal gets a bar, and a log gets a line now and then."""
    columns = TextColumn("{task.description}", markup=False), Progress.get_default_columns()[1], MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, logged_at = bar.add_task(printable(report.backend), total=report.selected), time.monotonic()

        def show() -> None:
            nonlocal logged_at
            bar.update(task, completed=len(report.results))
            if not console.is_terminal and time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_LINES:
                console.print(f"{len(report.results)}/{report.selected} cases, {report.counts()['failed']} failed")
                logged_at = time.monotonic()

        yield show
