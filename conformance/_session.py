"""Opens the backend that a request names, and runs cases on it in this process."""

import contextlib
import dataclasses
import platform
import time
import traceback
from importlib import metadata
from pathlib import Path

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance._cases import recipes
from hal_conformance._clauses import Clause, Declined, Violation
from hal_conformance._results import Request, Result
from hal_conformance._trial import Recipe, Subject, Trial


def _open(request: Request) -> hal.Backend:
    if request.emulate:
        kind = type(hal.get_backend(request.backend, require_device=False, arch=request.arch))
        return kind.emulator(request.arch)
    needs_device = not request.shapes_only or request.backend is None
    return hal.get_backend(request.backend, device=request.device, require_device=needs_device, arch=request.arch)


def _settings() -> dict[str, object]:
    return {
        "default dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "grad mode": torch.is_grad_enabled(),
        "layout preference": hal.get_kv_cache_layout(),
    }


class Session:
    def __init__(self, request: Request, backend: hal.Backend | None = None) -> None:
        hal.get_kv_cache_layout()  # a misspelt variable is the request's fault, not the backend's
        self.backend = backend or _open(request)
        self.backend.proves_kernels = False  # or a wrong kernel would be passed over, and its fault not reported
        self._facts = {} if request.shapes_only else self.backend.describe()
        emulated = request.emulate or self.backend.emulated or self._facts.get("device") == "emulated"
        self.request = dataclasses.replace(request, backend=request.backend or self.backend.name)
        self.evidence = "shapes-only" if request.shapes_only else "emulated" if emulated else "device"
        self.subject = Subject(
            self.backend, has_device=not request.shapes_only, small=request.emulate, seed=request.seed
        )
        found = recipes(shapes_only=request.shapes_only, small=request.emulate, full=request.full, timed=request.speed)
        self.recipes = {recipe.name: recipe for recipe in found}
        self._last_passed: Recipe | None = None

    def environment(self) -> dict[str, str]:
        facts = {"python": platform.python_version(), "platform": platform.platform()}
        facts |= {name: metadata.version(name) for name in ("torch", "numpy")}
        if self.evidence == "device" and self.backend.device.type in ("cuda", "xpu"):
            facts["device"] = getattr(torch, self.backend.device.type).get_device_name(self.backend.device)
        return facts | {str(name): str(fact) for name, fact in self._facts.items()}

    def still_works(self) -> bool:
        """Whether it is worth going on in this process. After some errors, a device fails every later call."""
        if not self.subject.has_device:
            return True
        try:
            torch.zeros(1, device=self.backend.device).item()
            with contextlib.suppress(hal.HalError):  # a flag that the failed case left set
                self.backend.check_errors()
            self.backend.check_errors()
        except Exception:
            return False
        return self._last_passed is None or self.run(self._last_passed).status == "passed"

    def run(self, recipe: Recipe) -> Result:
        result = Result(name=recipe.name, feature=recipe.feature, clause=recipe.clause.value)
        trial, start, threads = Trial(self.subject, recipe), time.perf_counter(), torch.get_num_threads()
        # Small cases are quicker on one thread, and a CPU kernel may take another path there.
        if not recipe.name.startswith(("large/", "invariance/", "speed/")) and trial.rng.random() < 0.75:
            torch.set_num_threads(1)
        trial.notes["threads"], settings = str(torch.get_num_threads()), _settings()
        violation = None
        try:
            recipe.check(trial)
            expect.equal(Clause.INPUTS, "the process's settings", settings, _settings())
            result.measured, self._last_passed = trial.measured, recipe
        except Declined as declined:
            result.status, result.message = "unsupported", str(declined)
        except Violation as error:
            violation = error
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"raised in {frame.name}, {Path(frame.filename).name}:{frame.lineno}"
            violation = Violation(recipe.clause, f"a valid call {where}", "a result", expect.summary(error))
        finally:
            torch.set_num_threads(threads)
        if violation is not None:
            result.status, result.clause, result.message = "failed", violation.clause.value, violation.what
            result.expected, result.actual, result.inputs = violation.expected, violation.actual, trial.notes
            result.rerun = self.request.command(recipe.name)
        result.seconds = time.perf_counter() - start
        return result
