"""Models inside peft and torch.compile."""

import peft
import pytest
import torch

import hal
import hal.hf
from tests.hf.tiny import own_tokens, prompts_of, tiny_model

PROMPTS = prompts_of(40)
pytestmark = pytest.mark.filterwarnings("ignore:Adapter name")


def with_adapters(family="llama"):
    targets = ["q_proj", "v_proj"] if family == "llama" else ["kv_b_proj"]
    model = peft.get_peft_model(
        tiny_model(family), peft.LoraConfig(target_modules=targets, init_lora_weights=False), "a"
    )
    model.add_adapter("b", peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False, lora_alpha=64))
    return model


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_engine_follows_the_active_adapter(family):
    model = with_adapters(family)
    engine, seen = hal.hf.Engine(model), []

    def check():
        seen.extend(engine.generate(PROMPTS, 8))
        assert seen[-1:] == own_tokens(model, PROMPTS, 8)

    check()
    model.set_adapter("b")
    check()
    with model.disable_adapter():
        check()
    assert len(set(map(tuple, seen))) == 3


def test_each_request_runs_under_the_adapter_that_it_names():
    model, right = with_adapters(), {}
    for name in "ba":
        model.set_adapter(name)
        (right[name],) = own_tokens(model, PROMPTS, 6)
    engine = hal.hf.Engine(model)
    assert engine.generate(PROMPTS * 4, 6, adapter=["b", "a", None, "b"]) == [right[name] for name in "baab"]
    assert (model.active_adapter, engine.cache.stats().hit_tokens) == ("a", 32)
    hit = engine.cache.add("mine", PROMPTS[0], adapter="b")
    assert (hit, engine.forward({"mine": PROMPTS[0][hit:]}).argmax()) == (32, right["b"][0])
    with pytest.raises(hal.HalError, match="no adapter 'c'"):
        engine.generate(PROMPTS, 1, adapter="c")
    model.merge_adapter()
    with pytest.raises(hal.HalError, match="merged"):
        engine.generate(PROMPTS, 1, adapter="b")


def test_virtual_tokens_are_refused():
    model = peft.get_peft_model(
        tiny_model("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(hal.UnsupportedError, match="virtual tokens"):
        hal.hf.Engine(model)


def never(graph, inputs):
    raise AssertionError("the engine must not start the compiler")


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward", "layers", "around peft"])
def test_a_compiled_model_gives_its_own_tokens(how):
    model = with_adapters() if how == "around peft" else tiny_model("llama")
    right = own_tokens(model, PROMPTS, 4)
    if how == "in place":
        model.compile(backend=never)
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend=never)
    elif how == "layers":
        model.model.layers[0] = torch.compile(model.model.layers[0], backend=never)
    else:
        model = torch.compile(model, backend=never)
    assert hal.hf.generate(model, PROMPTS, 4) == right
