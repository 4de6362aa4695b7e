import json
import subprocess
import sys

import pytest

import hal
from hal._backend.registry import discover
from hal._cli import main

SPEC = hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float32")
PLUGIN = """
import hal
from hal_backends.reference import ReferenceBackend
class Mine(ReferenceBackend):
    name = "mine"
    {body}
@hal.hookimpl
def hal_backends():
    return [Mine]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "mine_plugin.py").write_text(source)
        (tmp_path / "mine-1.dist-info").mkdir()
        (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
        (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[hal]\nmine = mine_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)
        discover.cache_clear()

    yield install
    sys.modules.pop("mine_plugin", None)
    discover.cache_clear()


def test_the_best_backend_that_serves_the_spec_is_chosen(install):
    install(PLUGIN.format(body='priority = 99; capabilities = hal.Capabilities(dtypes=("float16",))'))
    assert hal.get_backend().name == "mine"
    assert hal.get_backend(spec=SPEC, device="cpu").name == "cpu"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import a_missing_driver", "a_missing_driver"),
        ("raise SystemExit('no licence')", "no licence"),
        ("", "offers no backend"),
        (PLUGIN.format(body="contract_version = 2"), "contract version 2"),
        (PLUGIN.format(body="priority = 99; unavailable = lambda self: 1 / 0"), "ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_hides_no_other(install, capsys, source, reason):
    install(source)
    assert hal.get_backend(device="cpu").name == "cpu"
    with pytest.raises(hal.UnavailableError, match=reason):
        hal.get_backend("mine")
    assert main(["backends", "--json"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["backends"]}
    assert rows["cpu"]["available"]
    assert reason in rows["mine"]["reason"]


def test_a_plugin_cannot_take_a_built_in_name(install):
    install(PLUGIN.format(body='name = "cpu"; priority = 99'))
    assert type(hal.get_backend("cpu")).__name__ == "CpuBackend"


def test_falling_back_to_the_reference_warns_with_the_reasons():
    with pytest.warns(UserWarning, match=r"(?s)slow reference.*cpu does not support head_dim 12"):
        assert (
            hal.get_backend(spec=hal.CacheSpec(num_kv_heads=1, head_dim=12, dtype="float32"), device="cpu").name
            == "reference"
        )


def test_when_none_can_serve_each_gives_its_reasons():
    with pytest.raises(hal.UnsupportedError, match=r"(?s)cuda: .*cpu: .*float64.*reference: .*float64"):
        hal.get_backend(spec=hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float64"))


def test_a_named_backend_is_never_swapped(monkeypatch):
    monkeypatch.setenv("HAL_BACKEND", "cpu")
    with pytest.raises(hal.UnsupportedError, match="head_dim 12"):
        hal.get_backend(spec=hal.CacheSpec(num_kv_heads=1, head_dim=12, dtype="float32"))
    assert hal.get_backend("reference").name == "reference"


def test_the_table_lists_every_built_in_backend(capsys):
    assert main(["backends"]) == 0
    assert {"reference", "cpu", "cuda", "rocm", "xpu", "iluvatar"} <= set(capsys.readouterr().out.split())


def test_no_optional_library_is_imported_until_it_is_needed():
    code = (
        "import sys, hal; hal.get_backend(device='cpu'); print({'triton', 'cupy', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
