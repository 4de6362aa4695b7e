"""Hybrid and sparse models in the engine."""

import functools

import pytest
import torch

import hal
import hal.hf
from hal.models import read_model
from tests.hf.tiny import (
    HYBRID,
    SPARSE,
    assert_the_plan_is_what_it_allocates,
    own_logits,
    own_tokens,
    prompts_of,
    tiny_model,
)

model_of = functools.cache(tiny_model)


@pytest.mark.parametrize("family", HYBRID | SPARSE)
def test_greedy_tokens_in_chunks_after_a_hit_and_after_preemption(family):
    model, prompts = model_of(family), prompts_of(1, 30, 7, 17)
    right = own_tokens(model, prompts, 10)
    engine = hal.hf.Engine(model, max_batch_tokens=13, block_size=4)
    assert engine.generate(prompts, 10) == right

    next_turn = [[*prompts[1], *right[1][:3], 5, 6]]
    assert engine.generate(next_turn, 4) == own_tokens(model, next_turn, 4)
    assert engine.cache.stats().hit_tokens >= 28

    engine.cache.add("measured", prompts[1][::-1])
    engine.forward({"measured": prompts[1][::-1]})
    tight = hal.hf.Engine(model, memory=engine.cache.stats().used_bytes * 2, block_size=4)
    long = prompts_of(3, 3, seed=1)
    assert tight.generate(long, 36) == own_tokens(model, long, 36)
    assert tight.cache.stats().prompt_tokens > 6, "nothing was preempted"


@pytest.mark.parametrize("family", ["qwen3_next", "jamba", "nemotron_h", "deepseek_v32", "deepseek_v4"])
def test_bfloat16_gives_the_models_logits(family):
    model, (prompt,) = tiny_model(family, initializer_range=0.08).bfloat16(), prompts_of(30)
    engine = hal.hf.Engine(model, memory="1MiB")
    engine.cache.add(0, prompt)
    ours = torch.cat([engine.forward({0: part}, every_token=True) for part in (prompt[:20], prompt[20:])])
    theirs = own_logits(model, prompt).float()
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 0.03


def test_prompts_of_one_call_share_a_hybrids_prefix():
    model, (first,) = model_of("qwen3_next"), prompts_of(70)
    prompts, engine = [first, [*first[:35], 9], first], hal.hf.Engine(model)
    assert engine.generate(prompts, 3) == own_tokens(model, prompts, 3)
    assert engine.cache.stats().hit_tokens == 32 + 64


@pytest.mark.parametrize("family", ["bamba", "jamba", "deepseek_v32", "qwen4_text", "deepseek_v4"])
def test_truncate_fork_offload_and_snapshots_carry_what_the_model_keeps(family):
    model, (prompt,) = model_of(family), prompts_of(25)
    engine, other = (hal.hf.Engine(model, memory="1MiB", max_truncate=4) for _ in range(2))
    cache = engine.cache
    cache.add("a", prompt[:20])
    engine.forward({"a": prompt[:20]})
    engine.forward({"a": [*prompt[20:22], 1, 1, 1]})
    cache.truncate("a", 22)
    cache.fork("a", "b")
    cache.offload("b")
    cache.restore("b")
    other.cache.import_sequence("c", cache.export_sequence("a"))
    logits = torch.cat([engine.forward(dict.fromkeys("ab", prompt[22:])), other.forward({"c": prompt[22:]})])
    torch.testing.assert_close(logits, own_logits(model, prompt)[-1].expand(3, -1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3_next", "glm_moe_dsa", "qwen4_text", "deepseek_v4"])
def test_the_pool_holds_what_the_plan_says(family, dtype):
    model = tiny_model(family, initializer_range=0.08).to(dtype)
    engine = hal.hf.Engine(model, memory="1MiB")
    assert_the_plan_is_what_it_allocates(model, engine)
    ran, read = engine._pool_config.specs, read_model(model.config, dtype=dtype).specs
    for (spec, attention), (planned, rules) in zip(ran, read, strict=True):
        assert (spec, attention.top_k, attention.window) == (planned, rules.top_k, rules.window)


def test_a_step_that_fails_leaves_the_state_as_it_was():
    model, (prompt,) = model_of("lfm2"), prompts_of(12)
    engine = hal.hf.Engine(model, memory="1MiB")
    engine.cache.add("a", prompt)
    engine.forward({"a": prompt[:11]})
    with pytest.raises(ZeroDivisionError):
        engine.forward({"a": prompt[11:]}, after_layer=lambda _: 1 / 0)
    torch.testing.assert_close(engine.forward({"a": prompt[11:]})[0], own_logits(model, prompt)[-1], atol=1e-4, rtol=0)
