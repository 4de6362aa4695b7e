"""A bad index that a device only flags must reach the caller, at the cost of one wait for each forward pass."""

import pytest
import torch

import hal
import hal.hf
from tests.hf.tiny import on_kv_hal, own_logits, prompts_of, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

IDS = torch.tensor(prompts_of(12))


class Device:
    checks, flagged = 0, False

    def check_errors(self):
        self.checks, flagged, self.flagged = self.checks + 1, self.flagged, False
        if flagged:
            raise hal.HalError("A kernel met a bad block.")

    def flags_in(self, module):
        return module.register_forward_pre_hook(lambda *_: setattr(self, "flagged", True))


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(type(hal.get_backend(device="cpu")), "check_errors", lambda _: device.check_errors())
    return device


@pytest.mark.parametrize("inputs", [{}, {"attention_mask": torch.zeros(1, 1, 12, 12)}])
def test_attention_in_place(device, inputs):
    ours = on_kv_hal(tiny_model("llama", num_hidden_layers=3))
    for _ in range(2):  # the first pass does not know yet which layer is the last
        with device.flags_in(ours.model.layers[2]), pytest.raises(hal.HalError, match="bad block"):
            ours(IDS, **inputs)
    device.checks = 0
    ours(IDS, **inputs)
    assert device.checks == 1


def test_nothing_waits_in_a_capture(device, monkeypatch):
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    on_kv_hal(tiny_model("llama"))(IDS)
    assert device.checks == 0


def test_a_paged_cache_keeps_nothing_of_the_step(device):
    ours = on_kv_hal(tiny_model("llama"))
    ours(IDS[:, :8], past_key_values=(cache := hal.hf.PagedCache(ours)))
    with device.flags_in(ours.model.layers[1]), pytest.raises(hal.HalError, match="bad block"):
        ours(IDS[:, 8:], past_key_values=cache)
    device.checks = 0
    logits = ours(IDS[:, 8:], past_key_values=cache).logits[0]
    assert device.checks == 1
    torch.testing.assert_close(logits, own_logits(ours, IDS[0].tolist())[8:], atol=1e-4, rtol=0)


def test_an_engine_keeps_nothing_of_the_step(device):
    engine = hal.hf.Engine(tiny_model("llama"), memory="1MiB")
    engine.cache.add("a", IDS[0])
    with pytest.raises(hal.HalError, match="bad block"):
        engine.forward({"a": IDS[0]}, after_layer=lambda _: setattr(device, "flagged", True))
    assert engine.cache.length("a") == 0
