import pytest


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


@pytest.fixture(params=["torch", "nixl"])
def transport(request):
    if request.param == "nixl":
        pytest.importorskip("nixl")
    return request.param
