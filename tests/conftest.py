import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import hal

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever modules are loaded, which would make examples depend on test order.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(autouse=True)
def _clean_settings(monkeypatch):
    for variable in ("HAL_BACKEND", "HAL_KV_CACHE_LAYOUT"):
        monkeypatch.delenv(variable, raising=False)
    # On Arm or with AMX, the proofs would repeat for every test's specs, and show up in tests that count calls.
    monkeypatch.setattr("hal_backends.cpu.CpuBackend.proves_kernels", False)
    torch.manual_seed(0)
    yield
    hal.set_kv_cache_layout(None)


@pytest.fixture(params=[0o000, 0o022, 0o077])
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    return hal.get_backend(request.param)
