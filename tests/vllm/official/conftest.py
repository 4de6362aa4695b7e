"""These tests need vLLM, and so an environment of their own. `make vllm-check` builds it and runs them."""

import collections
import importlib.util
import os

import pytest

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "every_release: the short check, for releases other than the newest")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Gives how often the cpu backend has stored and attended in this test."""
    file = tmp_path / "calls"
    file.touch()
    monkeypatch.setenv("KERNEL_CALLS", os.fspath(file))
    return lambda: collections.Counter(file.read_text().split())
