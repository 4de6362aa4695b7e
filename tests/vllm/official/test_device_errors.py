"""What only a device knows: whether a kernel met a bad index."""

import pytest
import torch

import hal
from hal_backends.cpu import CpuBackend
from tests.vllm.official.engines import NEW_TOKENS, connected, generate, random_prompts, records, save_tiny, started

pytestmark = pytest.mark.usefixtures("calls")


class Device:
    """Makes the cpu backend behave as a GPU's: a write can set a flag, of which only `check_errors` tells."""

    def __init__(self, monkeypatch):
        self.checks, self.writes_until_bad, self.flag = 0, -1, False
        store = CpuBackend.store

        def flagging_store(*arguments):
            self.writes_until_bad -= 1
            self.flag |= self.writes_until_bad == 0
            store(*arguments)

        def check_errors(_backend):
            self.checks += 1
            flag, self.flag = self.flag, False
            if flag:
                raise hal.HalError("A slot is out of range.")

        monkeypatch.setattr(CpuBackend, "store", flagging_store)
        monkeypatch.setattr(CpuBackend, "check_errors", check_errors)


def test_a_flag_stops_the_very_step_that_set_it(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    with started(tmp_path) as llm:
        device = Device(monkeypatch)
        generate(llm, random_prompts(20))
        assert NEW_TOKENS <= device.checks <= NEW_TOKENS + 1
        device.writes_until_bad = 2 * NEW_TOKENS  # in the last layer of the last step
        with pytest.raises(hal.HalError, match="slot is out of range"):
            generate(llm, random_prompts(21))


@pytest.mark.parametrize("reported", ["by a flag", "at once", "before the worker has it"])
def test_nothing_is_saved_from_a_failed_step_or_after_it(tmp_path, monkeypatch, reported):
    def refuse(*_, **__):
        raise hal.HalError("A slot is out of range.")

    save_tiny(tmp_path, "llama")
    with connected(tmp_path, "kv_producer") as llm:
        with monkeypatch.context() as patch:
            Device(patch).writes_until_bad = 1
            if reported == "at once":
                patch.setattr(CpuBackend, "store", refuse)
            elif reported != "by a flag":
                patch.setattr(llm.llm_engine.model_executor, "execute_model", refuse)
            with pytest.raises(hal.HalError, match="slot is out of range"):
                generate(llm, random_prompts(40))
        llm.llm_engine.abort_request(list(llm.llm_engine.output_processor.request_states), internal=True)
        [again] = generate(llm, random_prompts(40))
        assert again.num_cached_tokens == 32  # vLLM's own hit, on blocks that nothing filled
    assert not records(tmp_path)


def test_keys_that_are_not_finite_are_not_saved(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    store, spoil = CpuBackend.store, iter([True])

    def spoiling_store(backend, layer, key, value, slots):
        store(backend, layer, key * torch.nan if next(spoil, False) else key, value, slots)

    with connected(tmp_path, "kv_producer") as llm:
        monkeypatch.setattr(CpuBackend, "store", spoiling_store)
        generate(llm, random_prompts(40))
        generate(llm, random_prompts(40))  # a hit in vLLM's own cache
        assert not records(tmp_path)
        generate(llm, random_prompts(41))
        assert len(records(tmp_path)) == 2
