"""The entry point, with no SGLang installed."""

import subprocess
import sys
from unittest import mock

import pytest

import hal
from hal.sglang import register

SGLANG = """
import sys, types
from unittest import mock

for name in "", ".srt.arg_groups", ".srt.arg_groups.resolution_hooks", ".srt.plugins.hook_registry":
    sys.modules["sglang" + name] = mock.Mock(__version__="1.0.1.post2+cpu")
import hal.sglang

hal.sglang.register()
[(_, publish), _] = sys.modules["sglang.srt.plugins.hook_registry"].HookRegistry.register.call_args
phases = dict.fromkeys(f"{phase}_attention_backend" for phase in ("prefill", "decode", "speculative_draft"))
publish(None, types.SimpleNamespace(attention_backend="triton", **phases), role="scheduler")
print(*sorted(name for name in sys.modules if name.startswith(("hal", "torch", "numpy"))))
"""


def test_until_it_is_chosen_the_plugin_imports_nothing():
    assert subprocess.check_output([sys.executable, "-c", SGLANG], text=True).split() == ["hal", "hal.sglang"]


@pytest.mark.parametrize("release", ["0.5.23", "1.0.10", "1.0.2", "1.1.0rc1"])
def test_another_release_is_refused_only_when_kv_hal_is_chosen(monkeypatch, release):
    sglang = mock.Mock(__version__=release)
    for name in "", ".srt.layers.attention.attention_registry", ".srt.server_args":
        monkeypatch.setitem(sys.modules, "sglang" + name, sglang)
    register()
    sglang.add_attention_backend_choices.assert_called_once_with(["kv_hal"])
    [make_backend] = sglang.register_attention_backend("kv_hal").call_args.args
    with pytest.raises(hal.UnsupportedError, match=rf"fits SGLang 1\.0\.1, but this is SGLang {release}"):
        make_backend(None)
