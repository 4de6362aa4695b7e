import pytest
import torch

import hal
from hal_backends.cpu import _native


@pytest.fixture(autouse=True)
def _same_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=_native.supported_isas())
def cpu(request, monkeypatch):
    """The cpu backend on each instruction set that this machine runs."""
    monkeypatch.setenv("HAL_CPU_ISA", request.param)
    return hal.get_backend("cpu")


@pytest.fixture
def each_cpu(monkeypatch):
    """All of them by name, for a test whose data or answer costs more than the kernels do."""
    backends = {}
    for isa in _native.supported_isas():
        monkeypatch.setenv("HAL_CPU_ISA", isa)
        backends[isa] = hal.get_backend("cpu")
        assert backends[isa].describe()["kernels"] == f"C++, {isa}"
    return backends
