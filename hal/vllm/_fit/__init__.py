"""Decides whether the adapter fits a release of vLLM. It reads the source of both, and imports neither."""

import logging
import re
from pathlib import Path

import hal
from hal.vllm._fit.checks import misfits
from hal.vllm._fit.source import Package

KNOWN = ("0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0")
"""The releases on which the adapter has run."""


def release_of(version: str) -> tuple[int, int]:
    """The first two numbers of a version, which must not be older than those that we know."""
    numbers = re.match(r"(\d{1,9})\.(\d{1,9})", version)
    if not numbers or (release := (int(numbers[1]), int(numbers[2]))) < (0, 32):
        raise _refusal(f"kv-hal's adapter fits vLLM {KNOWN[0]} to {KNOWN[-1]}, but this is vLLM {version!r}.")
    return release


def require_fit(package: Package, version: str) -> None:
    """Raises an `UnsupportedError` that lists what does not fit."""
    try:
        found = misfits(package, release_of(version))
    except RecursionError:
        raise hal.HalError(f"The source in {str(package.root)!r} is nested too deeply to be checked.") from None
    if found:
        raise _refusal("\n  ".join((f"kv-hal's adapter does not fit vLLM {version}:", *found)))


def admit(version: str, folder: Path) -> None:
    """Runs as vLLM starts. `folder` is its package."""
    if version.partition("+")[0] not in KNOWN:
        release_of(version)
        require_fit(Package.at(folder), version)
        logging.getLogger(__name__).warning(
            "kv-hal has not been tested with vLLM %s. It goes on, as every name and signature that it relies on fits.",
            version,
        )


def _refusal(reason: str) -> hal.UnsupportedError:
    return hal.UnsupportedError(
        f"{reason}\nInstall vLLM {KNOWN[-1]} or a newer kv-hal, or unset HAL_VLLM to use vLLM's own attention."
    )
