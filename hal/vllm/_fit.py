"""Decides whether the adapter fits a release of vLLM."""

import re

import hal

KNOWN = ("0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0")


def release_of(version: str) -> tuple[int, int]:
    """The first two numbers of a version. It is refused if it is older than any that we know."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if not numbers or (release := (int(numbers[1]), int(numbers[2]))) < (0, 32):
        raise hal.UnsupportedError(f"kv-hal's adapter needs vLLM {KNOWN[0]} or newer, but this is vLLM {version}.")
    return release
