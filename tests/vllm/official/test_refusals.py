"""What cannot be served stops vLLM as it starts."""

import dataclasses
import types

import pytest
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

import hal
from tests.vllm.official.engines import save_tiny, started

REFUSED = {
    "cpu does not support head_dim 20": ({"head_dim": 20}, {}),
    "zero points.*Ours is kv_hal_int4_rotated": ({}, {"kv_cache_dtype": "int4_per_token_head"}),
    "fp8_ds_mla is only for MLA": ({}, {"kv_cache_dtype": "fp8_ds_mla"}),
    "backend is set to FLASH_ATTN": ({}, {"attention_backend": "FLASH_ATTN"}),
    "R-SWA not supported": ({"rswa_window": 16}, {}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_with_the_reason(tmp_path, reason):
    config, options = REFUSED[reason]
    save_tiny(tmp_path, "llama", **config)
    with pytest.raises(hal.UnsupportedError, match=f"{reason}.*Unset HAL_VLLM"), started(tmp_path, **options):
        pass


def test_a_build_without_native_code_for_cpus(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    load_general_plugins()  # before the stand-ins are taken away
    monkeypatch.setattr(torch.ops, "_C", types.SimpleNamespace())
    with pytest.raises(hal.UnsupportedError, match="Install a CPU build of vLLM"), started(tmp_path):
        pass


def test_a_backend_that_cannot_work_in_vllms_memory(tmp_path, monkeypatch):
    backend = hal.get_backend("cpu")
    backend.capabilities = dataclasses.replace(backend.capabilities, strided=False)
    monkeypatch.setattr("hal.vllm._support._backend_on", lambda device, name: backend)
    save_tiny(tmp_path, "llama")
    with pytest.raises(hal.UnsupportedError, match=r"in vLLM's cache.*not contiguous"), started(tmp_path):
        pass


def test_a_layer_that_is_tied_to_a_kernel_of_vllms(tmp_path, monkeypatch):
    monkeypatch.setattr(Attention, "get_attn_backend", lambda self: CPUAttentionBackend)
    save_tiny(tmp_path, "llama")
    with pytest.raises(hal.UnsupportedError, match=r"layers\.0.*CPUAttentionBackend"), started(tmp_path):
        pass
