"""A message that says what to install works from a wheel, and asks for what pyproject.toml does."""

import re
import shlex
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_hints_name_the_requirements_of_an_extra():
    """kv-hal is not on PyPI, so neither `.[hf]` nor `kv-hal[hf]` would do."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    del extras["dev"]
    sources = [path for folder in ("hal", "backends", "conformance") for path in (ROOT / folder).rglob("*.py")]
    hints = {hint for path in sources for hint in re.findall(r"pip install ([^`\n]*)", path.read_text())} - {"vllm"}
    named = [set(shlex.split(hint)) for hint in hints]
    assert [each for each in named if not any(each <= set(extra) for extra in extras.values())] == []
    assert [name for name, extra in extras.items() if extra and set(extra) not in named] == []
