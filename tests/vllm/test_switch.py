"""The entry point, with no vLLM installed."""

import sys
import types
from importlib import metadata

import pytest

import hal


@pytest.fixture
def register():
    return metadata.entry_points(group="vllm.general_plugins")["kv_hal"].load()


@pytest.mark.parametrize("value", [None, "", "0", "False"])
def test_without_the_variable_vllm_is_not_even_imported(register, monkeypatch, value):
    monkeypatch.delenv("HAL_VLLM", raising=False)
    if value is not None:
        monkeypatch.setenv("HAL_VLLM", value)
    register()
    assert "vllm" not in sys.modules


def test_a_value_that_is_neither_on_nor_off(register, monkeypatch):
    monkeypatch.setenv("HAL_VLLM", "cpu")
    with pytest.raises(hal.HalError, match=r"HAL_VLLM is 'cpu'\. Set it to 1"):
        register()


@pytest.mark.parametrize("version", ["0.31.9", "0.4.32+cpu", "0.3.2", "dev"])
def test_an_unfit_release_is_told_those_that_fit(register, monkeypatch, version):
    monkeypatch.setenv("HAL_VLLM", " True ")
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__=version, __file__="vllm/__init__.py"))
    with pytest.raises(hal.UnsupportedError, match=r"fits vLLM 0\.32\.0 to ") as refused:
        register()
    assert version in str(refused.value)
