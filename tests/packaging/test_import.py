"""`import hal` loads its names on first use, and otherwise behaves as any module."""

import subprocess
import sys

import hal


def test_torch_comes_with_the_first_name_and_vllm_never():
    code = """
import sys, hal, hal.vllm
assert "torch" not in sys.modules
from hal import *
assert get_backend is hal.get_backend and "KVCache" in dir(hal) and hal.transfer.Channel
assert "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_patched_name_stays_patched(monkeypatch):
    monkeypatch.setattr(hal, "get_backend", "patched")
    assert not hasattr(hal, "no_such_name")
    assert hal.get_backend == "patched"
