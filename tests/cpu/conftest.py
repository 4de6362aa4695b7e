import pytest
import torch

import hal
from hal_backends.cpu import _native


@pytest.fixture(params=_native.supported_isas())
def cpu(request, monkeypatch):
    """The cpu backend on each instruction set that this machine runs."""
    monkeypatch.setenv("HAL_CPU_ISA", request.param)
    threads = torch.get_num_threads()
    yield hal.get_backend("cpu")
    torch.set_num_threads(threads)
