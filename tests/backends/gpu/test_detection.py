"""Each vendor's machine, as torch describes it, gets that vendor's backend and no other."""

import sys
from types import SimpleNamespace

import pytest
import torch

import hal

VENDORS = "cuda", "rocm", "xpu", "iluvatar"


@pytest.fixture
def machine(monkeypatch):
    def become(vendor, chips=((9, 0),), gpus=None):
        count = len(chips) if gpus is None else gpus
        for module, present in ((torch.cuda, vendor in ("cuda", "rocm", "iluvatar")), (torch.xpu, vendor == "xpu")):
            monkeypatch.setattr(module, "is_available", lambda present=present: present and count > 0)
            monkeypatch.setattr(module, "device_count", lambda present=present: present * count)
            monkeypatch.setattr(module, "get_device_name", lambda device: "a GPU")
        monkeypatch.setattr(torch.version, "cuda", {"cuda": "13.0", "iluvatar": "10.2"}.get(vendor))
        monkeypatch.setattr(torch.version, "hip", "7.1" if vendor == "rocm" else None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: chips[device.index])
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda d: SimpleNamespace(gcnArchName=chips[d.index]))
        if vendor == "iluvatar":
            monkeypatch.setattr(torch, "corex", object(), raising=False)
        if vendor == "xpu":
            monkeypatch.setitem(pytest.importorskip("triton.backends").backends, "intel", object())

    return become


def spec(dtype, **options):
    return hal.CacheSpec(num_kv_heads=2, head_dim=64, dtype=dtype, **options)


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_machine_gets_its_own_vendor_only(machine, vendor):
    machine(vendor, ["gfx942:sramecc+:xnack-" if vendor == "rocm" else (9, 0)])
    backend = hal.get_backend()
    assert (backend.name, backend.device) == (vendor, torch.device("xpu:0" if vendor == "xpu" else "cuda:0"))
    assert hal.get_backend(device="cpu").name == "cpu"
    for other in set(VENDORS) - {vendor}:
        with pytest.raises(hal.UnavailableError):
            hal.get_backend(other)


@pytest.mark.parametrize(
    ("vendor", "asked", "message"),
    [
        (None, "cuda", "not built for CUDA.*Install"),
        (None, "rocm", "not built for ROCm.*Install"),
        (None, "xpu", "no Intel GPU.*Install"),
        (None, "iluvatar", "not Iluvatar's build.*Install"),
        ("rocm", "cuda", "AMD GPU.*Use the rocm backend"),
        ("iluvatar", "cuda", "Iluvatar GPU.*Use the iluvatar backend"),
        ("cuda", "cuda", "no NVIDIA GPU.*nvidia-smi"),
        ("rocm", "rocm", "no AMD GPU.*amd-smi"),
        ("iluvatar", "iluvatar", "no Iluvatar GPU.*ixsmi"),
    ],
)
def test_an_absent_vendor_says_what_is_missing(machine, vendor, asked, message):
    machine(vendor, gpus=0)
    with pytest.raises(hal.UnavailableError, match=message):
        hal.get_backend(asked)


def test_each_device_is_judged_by_its_own_chip(machine):
    machine("cuda", [(8, 0), (9, 0), (7, 5), (13, 0)])
    assert "float8_e4m3fn" not in hal.get_backend("cuda", device="cuda:0").chip.fp8
    assert "float8_e4m3fn" in hal.get_backend("cuda", device="cuda:1").chip.fp8
    assert hal.get_backend("cuda", device="cuda:3").arch == "sm_130"
    for options, message in [
        ({"device": "cuda:2"}, "is a sm_75"),
        ({"device": "cuda:4"}, "no NVIDIA GPU at cuda:4"),
        ({"arch": "sm_90"}, "is a sm_80, not a sm_90"),
    ]:
        with pytest.raises(hal.UnavailableError, match=message):
            hal.get_backend("cuda", **options)


def test_an_amd_chip_without_settings_is_refused(machine):
    machine("rocm", ["gfx1030"])
    with pytest.raises(hal.UnavailableError, match=r"gfx1030.*gfx942"):
        hal.get_backend("rocm")


@pytest.mark.parametrize("name", ["cuda", "rocm", "xpu"])
def test_every_chip_takes_every_format(name):
    for arch in hal.get_backend(name, require_device=False).archs:
        backend = hal.get_backend(name, require_device=False, arch=arch)
        for dtype in hal.Format.names():
            assert backend.unsupported(hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype=dtype, rotate=True)) == []


@pytest.mark.parametrize(
    ("triton", "message"), [(None, "needs Triton"), (SimpleNamespace(__version__="3.5.1"), "not 3.5.1")]
)
def test_triton_must_be_there_and_new_enough(machine, monkeypatch, triton, message):
    machine("cuda")
    monkeypatch.setitem(sys.modules, "triton", triton)
    with pytest.raises(hal.UnavailableError, match=rf"{message}.*pip install 'triton.*cupy"):
        hal.get_backend("cuda")
    with pytest.raises(hal.UnavailableError, match=rf"{message}.*pip install 'triton[^ ]*`"):
        type(hal.get_backend("rocm", require_device=False)).emulator()


def test_xpu_refuses_a_triton_without_its_target(machine, monkeypatch):
    machine("xpu")
    monkeypatch.delitem(sys.modules["triton.backends"].backends, "intel")
    with pytest.raises(hal.UnavailableError, match="cannot compile for Intel"):
        hal.get_backend("xpu")


def test_cuda_says_when_it_runs_without_cupy(machine, monkeypatch):
    machine("cuda")
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert hal.get_backend("cuda").describe()["kernels"].startswith("Triton alone, as CuPy is missing")


@pytest.mark.parametrize(("name", "own", "other"), [("xpu", "NHD", "HND"), ("iluvatar", "HND", "NHD")])
def test_a_single_layout_is_forced(monkeypatch, name, own, other):
    monkeypatch.setattr("hal._backend.storage._warned_layouts", set())
    backend = hal.get_backend(name, require_device=False)
    hal.set_kv_cache_layout(other)
    with pytest.warns(UserWarning, match=f"only the {own} layout"):
        shape, _ = backend.get_kv_cache_shape(spec("float16"), 5)
    assert shape == ((5, 16, 2, 64) if own == "NHD" else (5, 2, 16, 64))
    assert backend.unsupported(spec("float16", layout=other))


def test_iluvatar_on_the_cpu_is_had_only_by_name(monkeypatch):
    assert hal.get_backend("iluvatar", device="cpu").emulated
    assert hal.get_backend(device="cpu", spec=spec("float16")).name != "iluvatar"
