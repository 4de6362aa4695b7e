"""Speculative decoding. The wheel has no CPU operators for it, so SGLang's Triton kernels run in the interpreter."""

import dataclasses
import functools

import pytest
import torch
from safetensors.torch import save_file
from sglang.kernels.ops.kvcache import cache_move
from sglang.kernels.ops.speculative import cache_locs, eagle, reconstruct_tree, spec_tree
from sglang.srt.mem_cache import allocation
from sglang.srt.speculative import eagle_utils
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder
from triton.runtime.jit import JITFunction

from hal.sglang._backend import Attention
from tests.sglang.official.engines import GEMMA, MLA, assert_follows, generate, in_engine, random_prompts, save_tiny

TOKENS = 12
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 2, "speculative_num_draft_tokens": 6}
CHAIN = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    interpreted = functools.cache(InterpretedFunction)
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *args, **kwargs: interpreted(kernel.fn).run(*args, **kwargs))
    monkeypatch.setattr(
        JITFunction, "__call__", lambda kernel, *args, **kwargs: interpreted(kernel.fn)(*args, **kwargs)
    )
    # The interpreter would work out a test for overflow after each sum, and drop the result.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
    for module in allocation, cache_move, cache_locs, eagle, spec_tree:
        monkeypatch.setattr(module, "_is_cpu", False)
    for module in cache_locs, reconstruct_tree, spec_tree:
        monkeypatch.setattr(module, "_is_xpu", True)


@pytest.fixture(autouse=True)
def tables_end_at_the_new_rows(monkeypatch):
    """A wrong draft is only rejected, so the replies would not show a wrong table in the draft model's steps."""
    plan = Attention._plan

    def checked(backend, layer, attention, slots):
        result, mask, slots = plan(backend, layer, attention, slots)
        if not layer.expanded:
            step, size = result.step, layer.spec.block_size
            last = step.kv_lens[:, 0] - 1
            pages = step.block_ids[step.table_starts[:, 0] + last // size]
            assert (pages * size + last % size).tolist() == slots[step.q_lens.cumsum(0) - 1].tolist()
        return result, mask, slots

    monkeypatch.setattr(Attention, "_plan", checked)


def long_replies(engine):
    return generate(engine, random_prompts(40, 7), new_tokens=TOKENS)


def assert_sped_up(model, results):
    assert_follows(model, results)
    assert all(0 < reply["meta_info"]["spec_verify_ct"] < TOKENS - 2 for _, reply in results)


@pytest.mark.parametrize(
    ("family", "config", "options", "gpu_mask"),
    [
        ("llama", {}, TREE, True),
        ("gemma2", GEMMA | {"sliding_window": 6}, TREE, False),
        ("deepseek_v2", MLA, CHAIN | {"page_size": 16}, False),
    ],
    ids=["a tree with a GPU's mask", "a tree in a window", "a chain with MLA"],
)
def test_a_model_that_drafts_for_itself(tmp_path, monkeypatch, family, config, options, gpu_mask):
    monkeypatch.setattr(eagle_utils, "_is_cpu", not gpu_mask)
    model = save_tiny(tmp_path, family, **config)
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tmp_path)}
    assert_sped_up(model, in_engine(tmp_path, long_replies, **drafting, **options))


def test_eagle(tmp_path):
    model, head = save_tiny(tmp_path, "llama"), tmp_path / "head"
    draft = save_tiny(head, "llama", num_hidden_layers=1)
    weights = {name: weight for name, weight in draft.model.state_dict().items() if "input_layernorm" not in name}
    del weights["norm.weight"]
    save_file(weights | {"fc.weight": torch.eye(128, 256), "fc.bias": torch.zeros(128)}, head / "model.safetensors")
    draft.config.architectures = ["LlamaForCausalLMEagle"]
    draft.config.save_pretrained(head)
    drafting = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(head)}
    assert_follows(
        model, in_engine(tmp_path, lambda engine: generate(engine, random_prompts(9), 4), **drafting, **TREE)
    )


@pytest.mark.full  # SGLang first compiles its corpus from C++
def test_ngrams(tmp_path):
    model = save_tiny(tmp_path, "gemma2", **GEMMA)
    drafting = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 6}
    results = in_engine(tmp_path, lambda engine: long_replies(engine) + long_replies(engine), **drafting)
    assert_follows(model, results[:2])
    assert_sped_up(model, results[2:])
