"""What is refused, and that nothing changes for those who do not choose kv-hal."""

import pkgutil
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt import models
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.server_args import ServerArgs

import hal
from hal.sglang import _options
from hal.sglang._backend import Attention, _kept_in_charge
from hal.sglang._layers import _TIED, layers_of
from hal_backends.cpu import CpuBackend
from tests.sglang.official.engines import (
    FORK,
    NEW_TOKENS,
    Calls,
    assert_follows,
    generate,
    in_engine,
    options_for,
    random_prompts,
    save_tiny,
)


def one_reply(engine):
    return generate(engine, random_prompts(9))


def resolved(folder, **options):
    save_tiny(folder, "llama")
    args = ServerArgs(**options_for(folder, **options))
    args.resolve_once()
    return args


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"decode_attention_backend": "torch_native"}, "prefill would run on kv_hal, and decode on torch_native"),
        ({"attention_backend": "torch_native", "prefill_attention_backend": "kv_hal"}, "only a part"),
        ({"enable_torch_compile": True}, "--enable-torch-compile"),
        ({"tp_size": 2, "attn_dp_size": 2}, "--attn-dp-size"),
        ({"cuda_graph_backend_decode": "full"}, "CUDA graphs that were asked for in decode"),
    ],
)
def test_an_option_is_refused_before_any_worker_starts(tmp_path, options, reason):
    with pytest.raises(hal.UnsupportedError, match=reason):
        resolved(tmp_path, **options)


@pytest.mark.parametrize(("option", "value"), [("kv_cache_dtype", "nvfp4"), ("speculative_algorithm", "DFLASH")])
def test_a_choice_that_sglang_offers_only_on_a_gpu(tmp_path, option, value):
    args = resolved(tmp_path)
    declare_resolution(args, "a GPU", **{option: value})
    with pytest.raises(hal.UnsupportedError, match=f"{value}. It takes"):
        _options.settle(args)


def test_by_default_no_refused_option_is_on_and_graphs_are_off(tmp_path):
    options = resolving_view(resolved(tmp_path))
    assert {getattr(options, name) for name in _options._REFUSED} == {None, False, 1}
    assert options.cuda_graph_config.decode.backend == options.cuda_graph_config.prefill.backend == Backend.DISABLED


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        ({"head_dim": 12}, {}, "attn. cpu does not support head_dim 12"),
        ({}, {"xai_temperature_len": 1024}, "attn, which has xai_temperature_len=1024"),
        ({}, {"attn_type": "encoder_only"}, "Pass --disable-radix-cache --chunked-prefill-size -1"),
    ],
)
def test_a_layer_is_refused_at_start_up(tmp_path, monkeypatch, capfd, config, settings, reason):
    save_tiny(tmp_path, "llama", **config)
    for name, value in settings.items():
        monkeypatch.setattr(RadixAttention, name, property(lambda _, value=value: value, lambda *_: None), False)
    with pytest.raises(BrokenProcessPool):
        in_engine(tmp_path, lambda engine: None)
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("baichuan.BaiChuanAttention", {"position_embedding": "ALIBI"}, "ALiBi"),
        ("iquest_q1.IQuestQ1Attention", {"enable_sink_attention": True}, "sinks"),
        ("llama4.Llama4Attention", {}, "rotary"),
        ("nemotron_decision.NemotronDecisionRadixAttention", {}, "tied to SGLang's own kernels"),
        ("unlimited_ocr_v2.UnlimitedOCRV2Attention", {}, "tied to SGLang's own kernels"),
        ("gemma3_mm.Gemma3ForConditionalGeneration", {}, "images"),
        ("gemma4_unified.Gemma4UnifiedForConditionalGeneration", {}, "images"),
    ],
)
def test_a_model_that_would_lose_a_feature_in_silence(name, settings, reason):
    with mock.patch.object(torch.ops, "sgl_kernel"):
        model = object.__new__(pkgutil.resolve_name(f"sglang.srt.models.{name}"))
    torch.nn.Module.__init__(model)
    vars(model).update(settings)
    images = SimpleNamespace(is_multimodal=True)
    with pytest.raises(hal.UnsupportedError, match=reason):
        layers_of(SimpleNamespace(model=model, model_config=images, device="cpu", prefill_aware_swa=False), None)


def test_the_tied_modules_exist():
    sources = "".join(file.read_text() for file in Path(models.__path__[0]).rglob("*.py"))
    assert [name for name in _TIED if f"class {name}(" not in sources] == []


def test_a_model_for_which_sglang_drops_our_backend(tmp_path, monkeypatch, capfd):
    """As it does for Qwen's and Nemotron's sparse layers, whose kernels need a GPU."""
    save_tiny(tmp_path, "llama")
    monkeypatch.setattr(attention_backend_setup, "attn_backend_wrapper", lambda run, _: TorchNativeAttnBackend(run))
    with pytest.raises(BrokenProcessPool):
        in_engine(tmp_path, lambda engine: None)
    assert "SGLang gives its attention to TorchNativeAttnBackend" in capfd.readouterr().err

    hybrid = object.__new__(HybridLinearAttnBackend)
    hybrid.full_attn_backend = object.__new__(TorchNativeAttnBackend)
    with pytest.raises(hal.UnsupportedError, match="to TorchNativeAttnBackend"):
        _kept_in_charge(lambda *_: hybrid)(None, object.__new__(Attention))


def test_a_flag_on_the_device_stops_the_step_that_set_it(tmp_path, monkeypatch, capfd):
    save_tiny(tmp_path, "llama")
    calls, checks = Calls(monkeypatch), FORK.Value("i")

    def check_errors(_backend):
        checks.value += 1
        if calls()["store"] == 2 * NEW_TOKENS:  # the last layer of the last step
            raise hal.HalError("A slot is out of range.")

    monkeypatch.setattr(CpuBackend, "check_errors", check_errors)
    with pytest.raises(BrokenProcessPool):
        in_engine(tmp_path, one_reply)
    assert checks.value == NEW_TOKENS
    assert "A slot is out of range." in capfd.readouterr().err


def test_another_attention_backend_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("hal.sglang._backend.install", None)
    monkeypatch.setattr(_options, "settle", None)
    model, calls = save_tiny(tmp_path, "llama"), Calls(monkeypatch)
    assert_follows(model, in_engine(tmp_path, one_reply, attention_backend="torch_native"))
    assert not calls()
