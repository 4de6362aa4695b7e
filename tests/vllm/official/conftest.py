"""These tests need vLLM, and so an environment of their own. `make vllm-check` builds it and runs them.

Greedy tokens must be transformers', with log-probabilities within a tolerance, and calls to our kernels are counted.
Releases after the oldest must take the model runner that GPUs use, whose own kernels Triton interprets. CUDA graphs and
asynchronous scheduling stay off, as on any CPU. The wheels are built for CUDA, so custom operators are off, and
plugin/ stands in for a few native calls outside attention. It cannot sample, so it is of no use for serving.
"""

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
