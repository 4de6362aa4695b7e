import pytest

import hal
from hal.flash_attn import _route


@pytest.fixture(autouse=True)
def _forget():
    yield
    _route._route.cache_clear()
    _route._backend.cache_clear()


@pytest.fixture
def use(monkeypatch):
    """Makes the calls run on a backend that no name leads to, as if HAL_BACKEND named it."""
    real = hal.get_backend

    def install(backend):
        def get_backend(name=None, *, spec=None, attention=None, device=None):
            if name:
                return real(name, device=device)
            if spec and (reasons := backend.unsupported(spec, attention)):
                raise hal.UnsupportedError(" ".join(reasons))
            return backend

        monkeypatch.setattr(hal, "get_backend", get_backend)
        return backend

    return install
