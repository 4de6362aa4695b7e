"""Times the commands' help, versions and usage errors in new processes. It fails if one takes 0.3 s or more."""

import functools
import statistics
import subprocess
import sys

from benchmarks.timing import take_turns

TARGET_SECONDS = 0.3
COMMAND_LINES = {
    "hal": [
        *("--help", "--version", "backends --help", "generate --help", "plan --help"),
        *("nonsense", "generate", "plan config.json --memory lots"),
    ],
    "hal_conformance": ["--help", "--version", "--nonsense", "--jobs 0"],
}


def run_python(*arguments: str) -> None:
    done = subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode not in (0, 2):
        sys.exit(done.stderr)


def main() -> None:
    calls = {"Python alone": functools.partial(run_python, "-c", "")}
    for module, lines in COMMAND_LINES.items():
        for line in lines:
            calls[f"{module.replace('_', '-')} {line}"] = functools.partial(run_python, "-m", module, *line.split())
    medians = {name: statistics.median(seconds) for name, seconds in take_turns(calls, turns=5).items()}
    for name, seconds in medians.items():
        print(f"{seconds:6.3f} s  {name}")
    if max(medians.values()) >= TARGET_SECONDS:
        sys.exit(f"The target is under {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
