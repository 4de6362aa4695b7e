"""What a run is asked for and what it finds. Plain data: the command's own process never loads a backend."""

import shlex
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Request:
    backend: str | None = None
    device: str | None = None
    arch: str | None = None
    emulate: bool = False
    shapes_only: bool = False
    full: bool = False
    speed: bool = False
    seed: int = 0

    def command(self, case: str | None) -> str:
        """The command that runs one case of this request again."""
        words = ["hal-conformance"]
        for name, value in {**vars(self), "case": case}.items():
            if value:
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return shlex.join(words)


@dataclass(kw_only=True)
class Result:
    name: str
    feature: str
    clause: str
    status: Literal["passed", "failed", "unsupported"] = "passed"
    seconds: float = 0.0
    message: str = ""
    expected: str = ""
    actual: str = ""
    inputs: dict[str, str] = field(default_factory=dict)
    rerun: str = ""
    measured: dict[str, float | str] = field(default_factory=dict)

    def explain(self) -> str:
        lines = [f"clause {self.clause}: {self.message}", f"expected: {self.expected}", f"actual:   {self.actual}"]
        lines += [f"{name}: {value}" for name, value in self.inputs.items()]
        return "\n".join([*lines, f"rerun: {self.rerun}"])


class RequestError(Exception):
    """The run cannot start: the backend, its device or an option is missing or wrong."""
