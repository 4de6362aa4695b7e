"""Runs cases in fresh interpreters, so that a crash or a hang costs one case and not the report."""

import collections
import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hal_conformance._clauses import Clause
from hal_conformance._results import Request, RequestError, Result

_START_SECONDS = 90
_QUICK_SETTINGS = {
    "OMP_WAIT_POLICY": "passive",  # spinning is slow on a busy machine
    # glibc would otherwise hand each case's tensors back to the system, and fault their pages in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_MOST_LOSSES = 3
_SIGNAL_SECONDS = 0.1  # for a signal that a worker has had to reach this process too


class Lost(Exception):
    """The worker crashed or hung."""


class Worker:
    def __init__(self, request: Request, threads: int | None = None) -> None:
        defaults = {} if request.speed else dict(_QUICK_SETTINGS)
        defaults |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        self.spent = False
        """Its last case left the device unable to run any other."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hal_conformance._worker", json.dumps(vars(request))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # The worker finds the plugins that this process would.
            env={**defaults, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # what a library printed as it was imported
                    if isinstance(answer := json.loads(line), dict):
                        self._answers.put(answer)

    def receive(self, seconds: float) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        while True:
            code = self._process.poll()
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=0.1)
            if code is not None:
                cause = (
                    f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
                )
                raise Lost(f"the process {cause}{self._last_words()}")
            if time.monotonic() > deadline:
                raise Lost(f"no answer in {seconds:g} s (--timeout sets the limit){self._last_words()}")

    def run(self, name: str, seconds: float) -> Result:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # `receive` says how it died
            os.write(self._process.stdin.fileno(), f"{name}\n".encode())
        answer = self.receive(seconds)
        self.spent = answer.pop("spent")
        return Result(**answer)

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 20_000))
        text = self._log.read().decode(errors="replace").split("\nExtension modules:")[0]
        lines = [line[:200] for line in text.splitlines() if line.strip()]
        reports = [i for i, line in enumerate(lines) if "Fatal Python error" in line or "Sanitizer:" in line]
        return "".join(f"\n  | {line}" for line in (lines[reports[0] :][:10] if reports else lines[-6:]))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot be killed
            self._process.wait(10)
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._log.close()


class Runner:
    """Runs cases in worker processes. Use it as a context manager, so that no worker outlives it."""

    def __init__(self, request: Request, jobs: int = 1, timeout: float | None = None) -> None:
        self.request, self._jobs, self._timeout = request, jobs, timeout
        self._workers: list[Worker] = []
        self._stop, self._lock, self._losses = threading.Event(), threading.Lock(), 0
        self._interrupted = threading.Event()
        self._slow = request.full or request.speed

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()

    def start(self) -> tuple[Worker, dict[str, Any]]:
        """Starts a worker, and returns it with its description of the backend and of the cases."""
        worker = Worker(self.request, max(1, (os.cpu_count() or 1) // self._jobs) if self._jobs > 1 else None)
        self._workers.append(worker)
        hello = worker.receive(max(_START_SECONDS, self._timeout or 0))
        if "refused" in hello:
            raise RequestError(hello["refused"])
        if "broken" in hello:
            raise Lost(hello["broken"])
        self.request = dataclasses.replace(self.request, backend=self.request.backend or hello["backend"])
        self._slow |= hello["device"] != "cpu" or hello["evidence"] == "emulated"  # kernels compile as they are met
        return worker, hello

    def lost(self, name: str | None, feature: str, cause: Exception) -> Result:
        return Result(
            name=name or "start",
            feature=feature,
            clause=Clause.SURVIVES.value,
            status="failed",
            message="the backend crashed or hung",
            expected="every call returns or raises",
            actual=str(cause),
            rerun=self.request.command(name),
        )

    def run(self, first: Worker, cases: Mapping[str, str], fail_fast: bool, report: Callable[[Result], None]) -> None:
        """Runs `cases`, which maps names to features. A broken worker is replaced, but several crashes end the run."""
        waiting = collections.deque(cases)

        def work(worker: Worker | None) -> None:
            while not self._stop.is_set():
                try:
                    name = waiting.popleft()
                except IndexError:
                    return
                try:
                    worker = worker or self.start()[0]
                    result = worker.run(name, self._timeout or (180 if self._slow else 30))
                except (Lost, RequestError) as error:
                    if worker is not None:
                        worker.kill()
                    worker, result = None, self.lost(name, cases[name], error)
                with self._lock:
                    if worker is None and self._interrupted.wait(_SIGNAL_SECONDS):
                        return  # Ctrl-C or `run` itself ended the worker, so the case is still to be run
                    self._losses += worker is None
                    report(result)
                    if self._losses >= _MOST_LOSSES or (fail_fast and result.status == "failed"):
                        self._stop.set()
                if worker is not None and worker.spent:
                    worker.kill()
                    worker = None

        with ThreadPoolExecutor(self._jobs) as pool:
            try:
                for job in [pool.submit(work, None if index else first) for index in range(self._jobs)]:
                    job.result()
            finally:
                self._stop.set()
                self._interrupted.set()
                for worker in self._workers:
                    worker.kill()
